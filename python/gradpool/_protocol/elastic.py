"""What the ranks of an elastic job and their server say to each other.

A rank keeps a connection of its own for this. Several times a second it sends a `RankReport`, which
says all that the server needs to know of it, and gets a `JobView` back. So a lost message needs no
resend, and a restarted server learns the job from the first reports.
"""

from typing import Annotated, Literal, TypeAlias

import msgspec

from .._base import limits
from .._base.checks import LARGEST_ID
from .pulse import Pulse, Seconds

_Count = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_ID)]
_Text = Annotated[str, msgspec.Meta(max_length=256)]
_Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]

# What a rank's model is worth to the job:
#   member      it is the job's model, as of the rank's steps
#   new         it is the rank's own: random, or from a checkpoint if the rank has steps
#   returning   it was the job's, but the job has since had a generation without this rank
Standing: TypeAlias = Literal["member", "new", "returning"]


class Generation(msgspec.Struct, frozen=True):
    """One fixed set of ranks. Every change of membership makes the next."""

    job: _Text
    number: _Count
    key: _Text  # random: it tells generations apart, and is the secret of their group
    # The ranks' ids, in rank order. Rank 0 has the state that the others take.
    members: Annotated[list[_Text], msgspec.Meta(min_length=1, max_length=limits.RANKS)]
    ip: _Text  # where rank 0 listens; empty for every interface of the server's machine
    port: _Port


class RankAddress(msgspec.Struct, frozen=True, array_like=True):
    """Where the other ranks would dial one."""

    host: _Text
    port: _Port


class Application(msgspec.Struct, frozen=True):
    """A rank's request for a place in the next generation."""

    edited: bool = False  # it has loaded a state, which the others are to take
    closing: bool = False  # it only wants to bring the others up to date before it leaves
    admits: bool = True  # it is at a point of its program where a newcomer could begin


class RankReport(msgspec.Struct, tag=True, array_like=True):
    id: _Text  # random, and the same for the life of an optimizer
    host: _Text
    pid: _Count
    min_size: _Count
    lost_after: Annotated[float, msgspec.Meta(gt=0)]
    replacement: bool  # a launcher started it in a dead rank's place, so it starts no further job
    standing: Standing
    steps: _Count
    generation: Generation | None = None  # the last that it was given a place in
    application: Application | None = None
    farewell: Literal["left", "finished"] | None = None  # "finished": all ranks left together
    name: _Text = ""  # the job's, if the user gave it one
    pulse: Pulse | None = None
    bytes_sent: _Count = 0  # to other ranks, so far
    saved: tuple[_Count, Seconds] | None = None  # the steps and the age of its last checkpoint
    address: RankAddress = RankAddress("", 0)
    answers: bool = False  # probes of that address, which it cannot while its group forms
    # The probes that have ended, by the other rank's id: why it was not reached, or "" if it was.
    probed: Annotated[dict[_Text, _Text], msgspec.Meta(max_length=limits.RANKS)] = {}


class JobView(msgspec.Struct):
    """The server's answer to a report."""

    generation: Generation | None = None  # the current one, if this rank is in it
    excluded: bool = False  # the job has gone on without this rank
    newcomers: bool = False  # some rank is waiting to be admitted
    broken: bool = False  # some member is silent or gone, or has given this generation up
    waiting_for: str = ""  # why there is no next generation yet
    refusal: str = ""  # why this rank will never be admitted
    misfit: bool = False  # the refusal is because it belongs to another job, or is out of reach
    probes: dict[str, RankAddress] = {}  # to try, by id. An empty host is the server's machine.
    probed: bool = False  # some rank is to probe this one
