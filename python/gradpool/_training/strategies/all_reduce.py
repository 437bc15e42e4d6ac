"""All-reduce: the ranks average their gradients, and each takes the same step on its own copy.

The hierarchical strategy is this one, with an averager that reduces inside each host first.
"""

from collections.abc import Callable

import msgspec

from ..._tensors.layout import Output
from ..._update.state import State, StateRecord, join_state, split_state, state_layout
from ..._update.stepper import Stepper
from ..averager import GradientAverager
from ..gradients import RankGradients
from ..options import StrategyOptions
from ..replica import Replica, copy_from
from ..team import RollCall, Team
from .strategy import Strategy


class AllReduce(Strategy):
    def __init__(self, team: Team, replica: Replica, options: StrategyOptions) -> None:
        super().__init__(team, replica, options)
        self._averager = GradientAverager(team, replica.layout, options)
        self._stepper = Stepper(replica.layout, options.clip_grad_norm)

    def start(self) -> None:
        self._catch_up(0)

    def step(self, contribute: Callable[[], RankGradients]) -> None:
        averager, layout = self._averager, self.replica.layout
        outputs: list[Output] = []

        def contribute_and_bind() -> RankGradients:
            own = contribute()
            outputs.append(self.replica.bind())  # here, so that a bad array raises on every rank
            return own

        mean = averager.average(contribute_and_bind)
        if mean.refusal is not None:
            raise mean.refusal
        if mean.optimizers is None:
            raise ValueError("there is no optimizer; give one to the constructor or to step()")
        self._stepper.check(mean.optimizers, mean.indices)
        tensors = averager.means
        if len(mean.indices) < len(layout.specs):
            arrays = {layout.names[i]: averager.mean_arrays[i] for i in mean.indices}
            tensors = layout.read(arrays, "mean {}", partial=True)
        self._stepper.step([(tensors, 1.0, 1.0)], mean.optimizers, outputs)

    def join(self) -> int | None:
        # Copying at the end, unlike stepping along, also brings the edits made between steps.
        ahead = self._averager.join()
        if ahead is not None:
            self._catch_up(ahead)
        return ahead

    def state(self) -> State:
        return self._stepper.export()

    def load(self, read_state: Callable[[], State]) -> None:
        with RollCall(self.team, "load_state_dict()", everyone=True):
            stepper = self._stepper.restored(read_state())
        self._stepper = stepper
        self._catch_up(0)

    def restore(self, state: State) -> None:
        """Takes up a state on this rank alone."""
        self._stepper.restore(state)

    def finish(self) -> None:
        pass

    def release(self, failed: bool) -> None:
        self._averager.release()

    def _catch_up(self, root: int) -> None:
        """Gives every rank the root's parameters and optimizer state."""
        team, communicator = self.team, self.team.communicator
        if team.size == 1 or team.already_equal:
            return
        copy_from(team, self.replica, None, root)
        with RollCall(team, "the description of the state", everyone=True) as roll:
            if team.rank == root:
                records, arrays = split_state(self.state())
                roll.note = msgspec.msgpack.encode(records)
        records = msgspec.msgpack.decode(roll.notes[root], type=list[StateRecord])
        layout = state_layout(self.replica.layout, records)
        if team.rank == root:
            communicator.broadcast(layout, layout.read(arrays, "state array {}"), root)
        else:
            received = layout.native.empty(None)
            communicator.broadcast(layout, received, root)
            self._stepper.restore(join_state(records, received.arrays()))
