"""The changes that a server's state can undergo, one class for each.

The coordinator makes a record once it has decided, and `ServerState.apply` carries it out without
judging anything again. Times are the server's monotonic clock.
"""

from typing import Literal, TypeAlias

import msgspec

from .._native import Tensors
from .._protocol.messages import Accepted, Done, Shard
from .._update.stepper import Stepper
from .clients import KnownClient, Numbered
from .contribution import Contribution
from .model import ServedModel
from .progress import JobProgress


class Receipt(msgspec.Struct, gc=False):
    """The numbered request that caused a change, and the reply that a resend of it will get."""

    client: KnownClient
    sequence: int
    outcome: Accepted | Done


def receipt_for(request: Numbered | None, outcome: Accepted | Done) -> Receipt | None:
    return None if request is None else Receipt(request[0].client, request[1], outcome)


class Initialized(msgspec.Struct):
    """The server has its model."""

    model: ServedModel
    receipt: Receipt | None
    lineages: list[int]


class Restored(msgspec.Struct):
    """Version 0 and the optimizer state were replaced, as `load_state_dict()` does."""

    values: Tensors
    stepper: Stepper
    receipt: Receipt | None
    shard: Shard | None = None  # the new one, if this replaces an unfinished initialisation


class HandedBack(msgspec.Struct):
    """A worker's newer model became `version`. The open round was of the old one, and is void."""

    values: Tensors
    version: int
    keeps_state: bool  # the optimizer's, which otherwise begins anew
    progress: JobProgress
    receipt: Receipt | None


class JobChanged(msgspec.Struct):
    """A DiLoCo worker has named the job or said what it began with, or is the first to come."""

    progress: JobProgress
    sets_quorum: bool  # to "all"


class Contributed(msgspec.Struct):
    """A contribution joined the open round, which stays open."""

    contribution: Contribution
    number: int  # among its node's contributions, from 1
    target_version: int
    position: int  # among the round's, from 0
    at: float
    receipt: Receipt | None


class RoundClosed(msgspec.Struct):
    """The open round became `version`.

    The contribution that closed it, if one did, is part of the same record, since it counts only
    if the commit succeeds.
    """

    version: int
    last: Contributed | None
    combined: Tensors | None  # what a custom rule made of the contributions
    at: float
    receipt: Receipt | None


class Answered(msgspec.Struct):
    """A numbered request found nothing to do, and must not find more when it is resent."""

    receipt: Receipt


class Refused(msgspec.Struct):
    """A contribution was refused, which changes only counters."""

    node: int | None
    total: int  # the server's refusals, with this one
    reason: str
    at: float
    push: tuple[KnownClient, int] | None  # its client and sequence number


class MemberChanged(msgspec.Struct):
    """A node came or went. "closed" is a clean disconnection, after which rounds still wait.

    "excused" lets the open round, and no other, close without it.
    """

    node: int
    change: Literal["joined", "left", "closed", "dropped", "lost", "excused"]
    at: float


class WeightSet(msgspec.Struct):
    """A node's later contributions have this weight, unless they give their own."""

    node: int
    weight: float


class Forgotten(msgspec.Struct):
    """Nodes that are long gone were taken out of the tables."""

    nodes: list[int]


class Followed(msgspec.Struct):
    """These tensors' rounded copies, for pulls of changes, move with each round from now on."""

    kind: str  # of the encoding
    indices: list[int]
    values: Tensors | None  # to begin from; None is the current version


RareRecord: TypeAlias = (
    Initialized
    | Restored
    | HandedBack
    | JobChanged
    | Answered
    | Refused
    | MemberChanged
    | WeightSet
    | Forgotten
    | Followed
)
Record: TypeAlias = Contributed | RoundClosed | RareRecord
