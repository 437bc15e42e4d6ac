"""Brings the ranks of a new generation to one state: rank 0's, which has the most steps.

A rank that has that state, or can reach it by a step of its own, keeps what it has. Any rank may
die in the middle of the handover. So a rank that is being overwritten keeps a copy of what it
had, and puts that back unless the whole handover succeeds.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Generic, TypeAlias, TypeVar

import msgspec

from ..._base.wording import printable
from ..._collective import Group
from ..._protocol.elastic import Standing
from ...errors import TensorMismatchError
from ..job import Job
from ..replica import Replica, broadcast_tree, snapshot
from ..roll_call import RollCall
from .carry import Stateful, states_of, take_states
from .rewind import Rewind

_Replica = TypeVar("_Replica", bound=Replica)

# Makes a job from its group and its `before_start`.
StartJob: TypeAlias = Callable[[Group, Callable[[Job[_Replica]], None]], Job[_Replica]]

# The count, size, epochs and seed given to `batches`, or nothing in a loop that does not call it.
Plan = tuple[int, ...]


class RankPosition(msgspec.Struct, array_like=True):
    """Where one rank stands as a generation begins."""

    standing: Standing
    history: str  # changes whenever the job takes up a state that did not follow from its own
    steps: int
    prepared: bool  # whether it could take the next one by itself
    edited: bool  # whether it has loaded a state since the last
    carried: int  # how many objects its `carry` has
    construction: tuple[str, str]  # see `Replica`
    resumed: bool  # whether it began from a checkpoint
    plan: Plan | None  # of its coming step, if it knows

    def check_fits(self, first: "RankPosition") -> None:
        """Raises if this rank would not train as the first does."""
        pairs = [(f"{self.carried} objects in carry", f"{first.carried} objects in carry")]
        pairs += zip(self.construction, first.construction, strict=True)
        for own, jobs in pairs[: 2 if self.resumed or first.resumed else 3]:
            if own != jobs:
                raise TensorMismatchError(
                    printable(f"this rank has {own}, but the elastic job has {jobs}")
                )

    def follows(self, first: "RankPosition") -> bool:
        """Whether this rank lacks at most the end of the step that it is in.

        Its own loop then goes on to step its scheduler, so it must not be given the `carry` too.
        """
        members = self.standing == first.standing == "member"
        related = self.history == first.history and not (first.edited or self.edited)
        return members and related and first.steps - self.steps in (0, self.prepared)


class Handover(Generic[_Replica]):
    """One attempt, on one rank. `last` is its job of the last generation, if it had one.

    Attributes:
        first: Rank 0's position, which is this rank's once `run` has returned.
        jumped: Whether this rank was given a state that does not follow from its own.
    """

    def __init__(
        self,
        last: Job[_Replica] | None,
        carried: Sequence[Stateful],
        rewind: Rewind,
        own: RankPosition,
    ) -> None:
        self.first = self._own = own
        self.jumped = False
        self._last = last
        self._carried = carried
        self._rewind = rewind
        self._any_jumps = False
        self._on_failure = contextlib.ExitStack()

    def run(self, start_job: StartJob[_Replica], group: Group) -> Job[_Replica]:
        with self._on_failure:
            job = start_job(group, self._compare_positions)
            self._on_failure.callback(job.discard)
            job.team.already_equal = job.team.keeps_own_state = False
            if self._any_jumps:
                states, hyperparameters = broadcast_tree(
                    job.team, 0, lambda: (states_of(self._carried), job.replica.hyperparameters())
                )
                if self.jumped:
                    job.replica.take_hyperparameters(hyperparameters)
                    take_states(self._carried, states)
            self._on_failure.pop_all()
        return job

    def _compare_positions(self, job: Job[_Replica]) -> None:
        """Decides who is overwritten, before the job's start copies the model and its state."""
        team, own = job.team, self._own
        with RollCall(team, "the comparison of steps", everyone=True) as roll:
            roll.note = msgspec.msgpack.encode(own)
        first, *others = (msgspec.msgpack.decode(n, type=RankPosition) for n in roll.notes.values())
        own.check_fits(first)  # the others then lose this rank, and try again without it
        self.first = first
        self.jumped = team.rank != 0 and not own.follows(first)
        self._any_jumps = not all(other.follows(first) for other in others)
        team.already_equal, team.has_newcomer = not self._any_jumps, self._any_jumps
        team.keeps_own_state = team.rank != 0 and not self.jumped
        if own.steps == first.steps:  # so the batch that it has begun, if any, is lost
            self._rewind.undo_before_step()
        # A newcomer without steps has nothing to lose, unless it might yet begin the job.
        if self.jumped and (own.standing != "new" or own.steps or first.standing == "new"):
            self._on_failure.callback(snapshot(job.replica, None))
            self._on_failure.callback(job.replica.snapshot_state())
        if self._last is not None and not self.jumped:
            job.replica.inherit(self._last.replica)
