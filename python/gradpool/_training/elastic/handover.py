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
from ..roll_call import RollCall, Stop
from .carry import Stateful, states_of, take_states
from .checkpoint import Course, JobCheckpoint

_Replica = TypeVar("_Replica", bound=Replica)

# Makes a job from its group and its `before_start`.
StartJob: TypeAlias = Callable[[Group, Callable[[Job[_Replica]], None]], Job[_Replica]]


class Setup(msgspec.Struct, array_like=True):
    """What a rank was constructed with."""

    carried: int  # how many objects its `carry` has
    saves: bool  # whether it has a `checkpoint`
    construction: tuple[str, str]  # see `Replica`
    steps: int  # as given to `Elastic`
    min_size: int

    def check_fits(self, first: "Setup") -> None:
        """Raises if this rank would not train as the first does."""
        with_groups = not (self.steps or first.steps)  # whose settings a loaded state may change
        for own, jobs in zip(self._phrases(with_groups), first._phrases(with_groups), strict=True):
            if own != jobs:
                raise TensorMismatchError(
                    printable(f"this rank has {own}, but the elastic job has {jobs}")
                )

    def _phrases(self, with_groups: bool) -> list[str]:
        saves = "a checkpoint=" if self.saves else "no checkpoint="
        return [f"{self.carried} objects in carry", saves, *self.construction[: 1 + with_groups]]


class Place(msgspec.Struct, array_like=True):
    """Where a rank is in its program."""

    plan: str = ""  # of its batches or the lack of any, in words, once it has come to its loop
    has_share: bool = False  # of a batch that it has not stepped on
    collectives: int = 0  # how many of the program's it has finished
    poll_due: bool = False  # see `TrainingLoop`
    stopping: Stop = Stop.NO
    admits: bool = True  # see `Application`
    edited: bool = False  # whether it has just loaded a state
    closing: bool = False
    resumed: Course | None = None  # of the job's checkpoint, until the first batch after it


class RankPosition(msgspec.Struct, array_like=True):
    """Where one rank stands as a generation begins."""

    setup: Setup
    place: Place
    standing: Standing
    history: str  # changes whenever the job takes up a state that did not follow from its own
    steps: int
    prepared: bool  # whether it could take the next one by itself

    def follows(self, first: "RankPosition") -> bool:
        """Whether this rank lacks at most the end of the step that it is in.

        Its own loop then goes on to step its scheduler, so it must not be given the `carry` too.
        """
        members = self.standing == first.standing == "member"
        related = self.history == first.history and not (first.place.edited or self.place.edited)
        return members and related and first.steps - self.steps in (0, self.prepared)


class Handover(Generic[_Replica]):
    """One attempt, on one rank.

    Args:
        last: Its job of the last generation, if it had one.
        undo_batch: Called if the batch that this rank has begun is lost.

    Attributes:
        positions: Every rank's. Rank 0's state is this rank's once `run` has returned.
        jumped: Whether this rank was given a state that does not follow from its own.
    """

    def __init__(
        self,
        last: Job[_Replica] | None,
        own: RankPosition,
        carried: Sequence[Stateful],
        checkpoint: JobCheckpoint | None,
        undo_batch: Callable[[], None],
    ) -> None:
        self.own, self.positions = own, [own]
        self.jumped = False
        self._last = last
        self._carried = carried
        self._checkpoint = checkpoint
        self._undo_batch = undo_batch
        self._on_failure = contextlib.ExitStack()

    @property
    def first(self) -> RankPosition:
        return self.positions[0]

    @property
    def continuing(self) -> list[RankPosition]:
        """The positions of the ranks that keep their state, rank 0's among them."""
        return [self.first, *(each for each in self.positions[1:] if each.follows(self.first))]

    @property
    def any_jumps(self) -> bool:
        return len(self.continuing) < len(self.positions)

    def run(self, start_job: StartJob[_Replica], group: Group) -> Job[_Replica]:
        with self._on_failure:
            job = start_job(group, self._compare_positions)
            self._on_failure.callback(job.discard)
            job.team.already_equal = job.team.keeps_own_state = False
            if self.any_jumps:
                states, hyperparameters = broadcast_tree(
                    job.team, 0, lambda: (states_of(self._carried), job.replica.hyperparameters())
                )
                if self.jumped and job.team.rank != 0:
                    job.replica.take_hyperparameters(hyperparameters)
                    take_states(self._carried, states)
            self._on_failure.pop_all()
        return job

    def _compare_positions(self, job: Job[_Replica]) -> None:
        """Decides who is overwritten, before the job's start copies the model and its state."""
        team, own = job.team, self.own
        with RollCall(team, "the comparison of steps", everyone=True) as roll:
            resumed = team.rank == 0 and own.standing != "member" and self._resume(job.replica)
            roll.note = msgspec.msgpack.encode(own)
        self.positions = [msgspec.msgpack.decode(n, type=RankPosition) for n in roll.notes.values()]
        first = self.first
        own.setup.check_fits(first.setup)  # the others then lose this rank, and try without it
        self.jumped = resumed or (team.rank != 0 and not own.follows(first))
        team.already_equal, team.has_newcomer = not self.any_jumps, self.any_jumps
        team.keeps_own_state = team.rank != 0 and not self.jumped
        if self.jumped or first.place.edited:  # so what it owes is of steps that no longer count
            job.options.residuals.clear()
        if own.steps == first.steps and not resumed:
            self._undo_batch()
        # A newcomer without steps has nothing to lose, unless it might yet begin the job.
        at_stake = own.standing != "new" or own.setup.steps or first.standing == "new"
        if self.jumped and at_stake and not resumed:
            self._on_failure.callback(snapshot(job.replica, None))
            self._on_failure.callback(job.replica.snapshot_state())
        if self._last is not None and not self.jumped:
            job.replica.inherit(self._last.replica)

    def _resume(self, replica: Replica) -> bool:
        """For a job with no live rank: loads the checkpoint, if that is beyond this rank."""
        own = self.own
        if own.standing == "new":  # whose claim was the file's steps, as they were some time ago
            own.steps = own.setup.steps
        if self._checkpoint is None or not (manifest := self._checkpoint.load(replica, own.steps)):
            return False
        own.steps, own.place.resumed = manifest.steps, manifest.course
        return True
