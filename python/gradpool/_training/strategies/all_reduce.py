"""All-reduce: the ranks average their gradients, and each takes the same step on its own copy."""

from collections.abc import Callable
from typing import ClassVar

import msgspec

from ..._collective import Communicator
from ..._native import Reduced, Tensors
from ..._update.state import State, StateRecord, join_state, split_state, state_layout
from ..._update.stepper import Stepper
from ..roll_call import RollCall, wait_for_all
from .strategy import RankGradients, Replica, Strategy, StrategyOptions

_AVERAGING = "the averaging of gradients"


class AllReduce(Strategy):
    uses_server = False
    hierarchical: ClassVar[bool] = False

    def __init__(
        self, communicator: Communicator, replica: Replica, options: StrategyOptions
    ) -> None:
        super().__init__(communicator, replica, options)
        self._stepper = Stepper(self.layout, options.clip_grad_norm)
        self._mean = self.layout.native.empty(None)  # costs nothing until it is written
        self.spare = self._mean.arrays()

    def start(self) -> None:
        self._catch_up(0)

    def step(self, contribute: Callable[[], RankGradients]) -> None:
        with self.before_averaging() as roll:
            own = contribute()
            parameters = self.replica.bind()
            roll.note = own.proposal()
        reduced = self.average(own.tensors, self._mean, own.weight)
        if reduced.refused is not None:
            raise self.non_finite(*reduced.refused)
        groups, indices = own.deciding(roll.notes.values()), reduced.indices
        if groups is None:
            raise ValueError("there is no optimizer; give one to the constructor or to step()")
        self._stepper.check(groups, indices)
        mean = self._mean
        if len(indices) < len(self.layout):
            mean = self.layout.read(
                {self.layout.names[i]: self.spare[i] for i in indices}, "mean {}", partial=True
            )
        self._stepper.step([(mean, 1.0, 1.0)], groups, [parameters])

    def before_averaging(self) -> RollCall:
        """The roll call that must come right before `average`."""
        return RollCall(self.communicator, _AVERAGING)

    def average(self, source: Tensors, target: Tensors, weight: float) -> Reduced:
        """Writes the ranks' weighted mean to `target`, even if the result is `refused`."""
        self._steps += 1
        return self._reduce(source, target, weight)

    def join(self) -> int | None:
        def attend(topic: str) -> None:
            if topic == _AVERAGING:
                self._reduce(self.layout.native.empty([]), self._mean, 0.0)

        # Copying at the end, unlike stepping along, also brings the edits made between steps.
        ahead = wait_for_all(self.communicator, self._steps, attend)
        if ahead is not None:
            self._catch_up(ahead)
        self._steps = 0
        return ahead

    def state(self) -> State:
        return self._stepper.export()

    def load(self, read_state: Callable[[], State]) -> None:
        with RollCall(self.communicator, "load_state_dict()", everyone=True):
            stepper = self._stepper.restored(read_state())
        self._stepper = stepper
        self._catch_up(0)

    def release(self, failed: bool) -> None:
        self._mean, self.spare = self.layout.native.empty([]), []

    def _reduce(self, source: Tensors, target: Tensors, weight: float) -> Reduced:
        return self.communicator.reduce(
            self.layout,
            source,
            target,
            weight=weight,
            hierarchical=self.hierarchical,
            check=True,
            call="step",
        )

    def _catch_up(self, root: int) -> None:
        """Gives every rank the root's parameters and state."""
        communicator = self.communicator
        if communicator.world_size == 1:
            return
        with RollCall(communicator, "the copying of parameters", everyone=True) as roll:
            parameters = self.replica.bind()
            if communicator.rank == root:
                records, arrays = split_state(self.state())
                roll.note = msgspec.msgpack.encode(records)
        communicator.broadcast(self.layout, parameters.tensors, root)
        parameters.finish()

        records = msgspec.msgpack.decode(roll.notes[root], type=list[StateRecord])
        layout = state_layout(self.layout, records)
        if communicator.rank == root:
            communicator.broadcast(layout, layout.read(arrays, "state array {}"), root)
        else:
            received = layout.native.empty(None)
            communicator.broadcast(layout, received, root)
            self._stepper.restore(join_state(records, received.arrays()))
