"""The changes that a server can undergo, one class for each.

A journal stores these as they are, so their tags and the order of their fields are a file format.
A new field goes last, with a default. The bounds on their types are checked when they are read.
"""

import sys
from typing import Annotated, Literal, TypeAlias

import msgspec

from ..._protocol.messages import (
    MOST_FRAGMENTS,
    Count,
    Digests,
    Identity,
    Index,
    Kind,
    PushId,
    Shard,
    SyncNote,
)
from ..._protocol.settings import Staleness
from ..._tensors.layout import Indices, Spec
from ..._tensors.row_payload import RowSet
from ..._update.optimizers import OptimizerMap
from ..._update.state import StateRecord

Amount = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]  # a weight, or seconds
# The reply to a request: the fields of `Accepted`, or the one of `Done`.
Outcome: TypeAlias = tuple[Count, bool, Count] | bool
# The client that has a node id. One that came from an earlier run also has the time when it was
# created, and gives way to any such client that is younger.
Owner: TypeAlias = tuple[Identity, int | None]
Parting: TypeAlias = Literal["goodbye", "dropped", "cut"]


class Stored(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The base of the structs that are written to files."""


class Receipt(Stored, array_like=True, gc=False):
    """The request that caused a change, and the reply that a resend of it will get."""

    client: Identity
    sequence: Count
    outcome: Outcome


class Contribution(Stored, array_like=True, gc=False):
    """What one node gives to a round, but for the tensors.

    `decide.push` fills in the number, the staleness, the damping, and the weight if none was given.
    """

    node: Count
    number: Count = 0  # among its node's contributions, from 1
    kind: Kind = "gradient"
    indices: list[Index] | None = None  # of the tensors that it holds whole; None is all
    weight: Amount | None = None
    staleness: Count = 0
    damping: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0
    optimizers: OptimizerMap | None = None  # for this step alone
    push: PushId | None = None  # the request that brought it, unless it came by a method call
    compressed: bool = False  # on its way here
    sync: SyncNote | None = None  # from a DiLoCo worker
    rows: list[RowSet] | None = None  # of other tensors than `indices`
    base: Count | None = None  # the version that it was computed on
    policy: Staleness | None = None  # for this contribution alone

    def held(self) -> Indices:
        """The tensors that it holds, whole or in rows."""
        if not self.rows:
            return self.indices
        return sorted({*(self.indices or ()), *(each.tensor for each in self.rows)})


class JobState(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What the server knows of its job, beside the model."""

    steps: Count  # the highest of any DiLoCo worker in a closed round
    plan: Count = 0  # stands for the way the model is cut into fragments; 0 if it is not
    due: Annotated[int, msgspec.Meta(ge=0, lt=MOST_FRAGMENTS)] = 0  # the next round's fragment
    name: str = ""
    began: Digests = {}  # of the parameters that a DiLoCo job began with, where those are known
    replaced_at: Count = 0  # the version that a worker last handed back; older bases are void
    publisher: Count | None = None  # the first node to send parameters, while there is no quorum
    lineages: list[Count] = []  # as in messages.py; files from before 0.2 have none
    rows: Count = 0  # of the data, that DiLoCo's loaders have been handed
    # What earlier rounds have settled, and a worker's token cannot change.
    kind: Kind | None = None  # of the last round
    row_skips: dict[Index, Count] = {}  # by table, its `RowSet.skip`


class _Record(Stored, array_like=True, gc=False):
    pass


class Observation(_Record):
    """A record of what has happened anyway, as a dropped line has. A full disk cannot refuse it."""


# The model


class Initialized(_Record, tag="initialized"):
    """The server has its model, which is the payload."""

    tensors: list[Spec]
    shard: Shard | None
    receipt: Receipt | None
    lineages: list[Count] = []
    origin: Count | None = None  # the model's fingerprint


class Restored(_Record, tag="restored"):
    """The payload replaced version 0 and the optimizer state, as `load_state_dict()` does."""

    state: list[StateRecord]
    shard: Shard | None  # the new one, if this replaces an unfinished initialisation
    receipt: Receipt | None


class HandedBack(_Record, tag="handed back"):
    """A worker's newer model, the payload, became `version`. The open round is void."""

    version: Count
    keeps_state: bool  # the optimizer's, which otherwise begins anew
    job: JobState
    receipt: Receipt | None


class JobChanged(_Record, tag="job"):
    """A DiLoCo worker has named the job or said what it began with, or is the first to come."""

    job: JobState
    sets_quorum: bool  # to "all"


class DeltaPullsStarted(Observation, tag="followed"):
    """Update these tensors' quantised copy at every commit, so that a replay reproduces it.

    That copy is what int8 and int4 pulls are given. It begins as the payload, if there is one, and
    otherwise as the current version.
    """

    kind: Annotated[str, msgspec.Meta(pattern=r"^int[48]\Z")]
    indices: Annotated[list[Index], msgspec.Meta(min_length=1)]


# Rounds


class Contributed(_Record, tag="contributed"):
    """A contribution, whose tensors are the payload, joined the open round, which stays open."""

    contribution: Contribution
    at: Amount
    receipt: Receipt | None


class RoundClosed(_Record, tag="closed"):
    """The open round became `version`.

    The contribution that closed it, if one did, is part of the same record, since it counts only
    if the commit succeeds. Its tensors are the payload.
    """

    version: Count
    last: Contribution | None
    sample: Count  # a journal's checksum of a little of the version before
    at: Amount
    receipt: Receipt | None


class RoundCombined(RoundClosed, tag="combined"):
    """A round that a custom rule closed. The payload is the rule's result, not `last`'s tensors."""

    indices: list[Index] | None  # of the tensors in that result


class Excused(_Record, tag="excused"):
    """The open round, and no other, may close without this node."""

    node: Count


class Withdrawn(_Record, tag="withdrawn"):
    """A denied node's contributions were taken out of the open round."""

    node: Count


class Answered(_Record, tag="answered"):
    """A request found nothing to do, and must not find more when it is resent."""

    receipt: Receipt


class Refused(Observation, tag="refused"):
    """A contribution was refused, which changes only counters."""

    node: Count | None
    total: Count  # the server's refusals, with this one
    reason: str
    at: Amount
    push: PushId | None


# Nodes and their clients


class Joined(Observation, tag="joined"):
    """A client connected under a node id, or took back its leaving."""

    node: Count
    owner: Owner
    at: Amount


class Left(_Record, tag="left"):
    """Rounds no longer wait for a node, though its client is connected."""

    node: Count
    owner: Owner
    at: Amount


class Disconnected(Observation, tag="disconnected"):
    """A client said goodbye, or its connection dropped, or the server cut it so as to stop."""

    client: Identity
    attempt: Count  # the number of that connection
    node: Count | None  # that this leaves without a connection
    how: Parting
    at: Amount


class Lost(Observation, tag="lost"):
    """A member whose connection dropped has not come back in time."""

    node: Count
    at: Amount


class Resumed(Observation, tag="resumed"):
    """The server is back from an outage, which was no worker's fault, so deadlines begin anew."""

    grace: dict[Count, Amount]  # by absent node, the seconds before its `lost_after` begins
    at: Amount


class IdReserved(Observation, tag="reserved"):
    """A node id is kept for a new worker, which has yet to connect under it."""

    node: Count
    client: Identity
    at: Amount


class WeightSet(_Record, tag="weight"):
    """A node's later contributions have this weight, unless they give their own."""

    node: Count
    weight: Amount


class Forgotten(Observation, tag="forgotten"):
    """Nodes and clients that are long gone were taken out of the tables."""

    nodes: list[Count]
    clients: list[Identity] = []


MemberRecord: TypeAlias = (
    Joined | Left | Disconnected | Lost | Resumed | IdReserved | WeightSet | Forgotten
)
Record: TypeAlias = (
    Initialized
    | Restored
    | HandedBack
    | JobChanged
    | DeltaPullsStarted
    | Contributed
    | RoundClosed
    | RoundCombined
    | Excused
    | Withdrawn
    | Answered
    | Refused
    | MemberRecord
)
