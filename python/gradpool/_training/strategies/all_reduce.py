"""All-reduce: the ranks average their gradients, and each takes the same step on its own copy.

The hierarchical strategy is this one, with an averager that reduces inside each host first.
"""

import weakref
import zlib
from collections.abc import Callable

import msgspec

from ..._tensors.layout import Output
from ..._update.state import State, StateRecord, join_state, split_state, state_layout
from ..._update.stepper import Stepper
from ..edits import sample
from ..gradients import RankGradients
from ..options import StrategyOptions
from ..reducers.averager import GradientAverager
from ..replica import Replica, copy_from, edited_differently, make_equal
from ..team import Notes, RollCall, Team
from .strategy import Strategy

_STEP = "the averaging of gradients"


class AllReduce(Strategy):
    def __init__(self, team: Team, replica: Replica, options: StrategyOptions) -> None:
        super().__init__(team, replica, options)
        self._averager = GradientAverager(team, replica, options)
        team.attend = weakref.WeakMethod(self._attend)
        self._steps = 0  # since the last join
        self._stepper = Stepper(replica.layout, options.clip_grad_norm)

    def start(self) -> None:
        self._catch_up(0)

    def step(self, contribute: Callable[[], RankGradients]) -> None:
        team, averager, layout = self.team, self._averager, self.replica.layout
        with RollCall(team, _STEP) as roll:
            own = contribute()
            output = self.replica.bind()  # here, so that a bad array raises on every rank
            roll.note = msgspec.msgpack.encode((averager.offer(own), self._checksums(output)))
        offers, unequal = _read_notes(roll.notes)
        if unequal and not team.regrouped:
            raise edited_differently(layout, unequal)
        mean, team.regrouped = averager.exchange(own, offers), False
        if unequal:
            copy_from(team, self.replica, unequal, 0)
            output = self.replica.bind()
        means, arrays = averager.means, averager.mean_arrays  # which a lost generation releases
        self._steps += 1

        def apply() -> None:
            if mean.refusal is not None:
                raise mean.refusal
            if mean.optimizers is None:
                raise ValueError("there is no optimizer; give one to the constructor or to step()")
            self._stepper.check(mean.optimizers, mean.indices)
            tensors = means
            if len(mean.indices) < len(layout.specs):
                present = {layout.names[index]: arrays[index] for index in mean.indices}
                tensors = layout.read(present, "mean {}", partial=True)
            self._stepper.step([(tensors, 1.0, 1.0)], mean.optimizers, [output])

        team.commit(apply)

    def join(self) -> int | None:
        # Copying at the end, unlike stepping along, also brings the edits made between steps.
        ahead, self._steps = self.team.wait_for_all(self._steps), 0
        if ahead is None:
            make_equal(self.team, self.replica, None, 0)
        else:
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

    def _checksums(self, output: Output) -> list[int]:
        """Of a sample of each parameter, a different one at each step."""
        if self.team.size == 1:
            return []
        buffers, arrays = self.replica.layout.buffers, enumerate(output.tensors.arrays())
        return [0 if i in buffers else zlib.crc32(sample(each, self._steps)) for i, each in arrays]

    def _attend(self, topic: str, notes: Notes) -> None:
        if topic == _STEP:
            offers, unequal = _read_notes(notes)
            if not unequal:
                self._averager.exchange(None, offers)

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
            if not team.keeps_own:
                self._stepper.restore(join_state(records, received.arrays()))


def _read_notes(notes: Notes) -> tuple[Notes, list[int]]:
    """The ranks' offers to the averager, and the parameters in which the ranks differ."""
    heard = {note: msgspec.msgpack.decode(note) for note in set(notes.values())}
    by_tensor = zip(*(checksums for _, checksums in heard.values()), strict=True)
    unequal = (
        [] if len(heard) == 1 else [i for i, each in enumerate(by_tensor) if len(set(each)) > 1]
    )
    return {rank: heard[note][0] for rank, note in notes.items()}, unequal
