"""Brings the ranks of a new generation to one state: rank 0's, which has the most steps.

A rank may die in the middle of that. So a rank that is being overwritten keeps a copy of what it
had, and puts that back unless the whole handover succeeds.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import msgspec
import numpy as np

from ..._collective import Group
from ..._protocol.elastic import Standing
from ..._tensors.layout import Indices, Layout
from ...errors import TensorMismatchError
from ..job import Job
from ..replica import Replica
from ..team import RollCall, Team
from .carry import Stateful, encode_states, load_states

_Job = TypeVar("_Job", bound=Job[Any, Any])


class Trainee(Protocol[_Job]):
    """What an elastic job needs of the wrapper whose model it trains."""

    def start_job(self, group: Group, prepare: Callable[[_Job], None], last: _Job | None) -> _Job:
        """A job on this group that goes on from the `last`, and calls `prepare` first."""

    def keep_state(self) -> Callable[[], object]:
        """Returns a function that undoes a job's replacement of the optimizer's state."""

    def keep_gradients(self, job: _Job) -> Callable[[], object]:
        """Returns a function that puts the gradients back as they are now."""

    def unstepped(self, job: _Job) -> list[int]:
        """The parameters that a step leaves alone, such as a teacher that the user's loop moves."""

    def hyperparameters(self) -> bytes:
        """The optimizer's settings that change as it trains, such as its learning rate."""

    def take_hyperparameters(self, encoded: bytes) -> None: ...


class RankPosition(msgspec.Struct, array_like=True):
    """Where one rank stands as a generation begins."""

    standing: Standing
    history: str  # changes whenever the job takes up a state that did not follow from its own
    steps: int
    stepped: bool  # whether the last of those steps changed the model
    edited: bool  # whether it has loaded a state since
    carried: int  # how many objects its `carry` has

    def follows(self, first: "RankPosition") -> bool:
        """Whether this rank lacks at most the end of the step that it is in.

        Its own loop then goes on to step its scheduler, so it must not be given the `carry` too.
        """
        members = self.standing == first.standing == "member"
        related = self.history == first.history and not (first.edited or self.edited)
        return members and related and first.steps - self.steps in (0, 1)


class Handover(Generic[_Job]):
    """One attempt, on one rank.

    Attributes:
        first: Rank 0's position, which is this rank's once `run` has returned.
        jumped: Whether this rank was given a state that does not follow from its own.
    """

    def __init__(
        self, trainee: Trainee[_Job], carried: Sequence[Stateful], own: RankPosition
    ) -> None:
        self.first = self._own = own
        self.jumped = False
        self._trainee = trainee
        self._carried = carried
        self._any_jumps = False
        self._on_failure = contextlib.ExitStack()
        self._on_success = contextlib.ExitStack()

    def run(self, group: Group, last: _Job | None) -> _Job:
        with self._on_failure:
            job = self._trainee.start_job(group, self._prepare, last)
            self._on_failure.callback(job.discard)
            job.team.already_equal = False
            if self._any_jumps:
                states, hyperparameters = self._from_first(job.team)
                if self.jumped:
                    self._trainee.take_hyperparameters(hyperparameters)
                    load_states(self._carried, states)
            self._on_failure.pop_all()
        self._on_success.close()
        return job

    def _prepare(self, job: _Job) -> None:
        """Compares positions, before the job's start copies the model and the optimizer's state."""
        team, own = job.team, self._own
        with RollCall(team, "the comparison of steps", everyone=True) as roll:
            roll.note = msgspec.msgpack.encode(own)
        first, *others = (msgspec.msgpack.decode(n, type=RankPosition) for n in roll.notes.values())
        for rank, other in enumerate(others, 1):
            if other.carried != first.carried:
                raise TensorMismatchError(
                    f"rank {rank} has {other.carried} objects in carry, but rank 0 has "
                    f"{first.carried}"
                )
        self.first = first
        self.jumped = team.rank != 0 and not own.follows(first)
        self._any_jumps = not all(other.follows(first) for other in others)
        team.already_equal = not self._any_jumps and all(o.steps == first.steps for o in others)
        if team.rank == 0 or team.already_equal:
            return
        replica = job.replica
        # A rank at rank 0's step is overwritten with the same bits, so it has nothing to lose.
        # Nor has a newcomer without steps, unless no job has begun, which it might yet begin.
        may_lead = own.standing != "new" or own.steps or first.standing == "new"
        if (self.jumped or own.steps != first.steps) and may_lead:
            self._on_failure.callback(_keep_tensors(replica, None))
            self._on_failure.callback(self._trainee.keep_state())
        if self.jumped:
            return
        # A rank that goes on with its own loop keeps what no step would have written.
        local = set(self._trainee.unstepped(job) if own.steps != first.steps else ())
        if replica.shared is not None:  # buffer_sync="local"
            local |= set(range(len(replica.layout))).difference(replica.shared)
        if local:
            put_back = _keep_tensors(replica, sorted(local))
            self._on_failure.callback(put_back)
            self._on_success.callback(put_back)

    def _from_first(self, team: Team) -> tuple[bytes, bytes]:
        """Rank 0's carried states and hyperparameters. They may be too long for a roll call."""
        with RollCall(team, "the description of the carry", everyone=True) as roll:
            if team.rank == 0:
                parts = encode_states(self._carried), self._trainee.hyperparameters()
                data = np.frombuffer(bytearray(msgspec.msgpack.encode(parts)), np.uint8)
                roll.note = len(data).to_bytes(8)
        if team.rank != 0:
            data = np.empty(int.from_bytes(roll.notes[0]), np.uint8)
        layout, _ = Layout.of([data])
        team.communicator.broadcast(layout, layout.write([data], "carry {}").tensors)
        return msgspec.msgpack.decode(data.data, type=tuple[bytes, bytes])


def _keep_tensors(replica: Replica, indices: Indices) -> Callable[[], None]:
    """Returns a function that puts some or all of a model's tensors back as they are now."""
    copies = [array.copy() for array in replica.bind(indices).tensors.arrays()]

    def put_back() -> None:
        output = replica.bind(indices)
        for array, copy in zip(output.tensors.arrays(), copies, strict=True):
            np.copyto(array, copy)
        output.finish()

    return put_back
