"""All-reduce: the ranks average their gradients, and each takes the same step on its own copy.

The hierarchical strategy is this one, with an averager that reduces inside each host first.
"""

import weakref
import zlib
from typing import Any, TypeVar

import msgspec

from ..._tensors.arrays import Array
from ..._tensors.layout import Output
from ..array_replica import ArrayReplica, ArrayStep
from ..edits import sample
from ..options import Options
from ..reducers.averager import Averager
from ..replica import Replica, copy_from, edited_differently, make_equal
from ..roll_call import Notes, RollCall, Team
from .strategy import Strategy

_Replica = TypeVar("_Replica", bound=Replica)

_STEP = "the averaging of gradients"


class AllReduce(Strategy[_Replica]):
    """All but the step, which for a torch module begins in `backward()`."""

    def start(self) -> None:
        copy_from(self.team, self.replica, None, 0)
        self._share_state(0)

    def join(self, *, closing: bool = False) -> None:
        ahead, self._steps = self.team.join(self._steps), 0
        # Copying at the end, unlike stepping along, also brings the edits made between steps.
        make_equal(self.team, self.replica, self.replica.shared, ahead or 0)
        if ahead is not None:
            self.replica.share_hyperparameters(self.team, ahead)
            self._share_state(ahead)

    def state_dict(self) -> dict[str, Any]:
        saved = self.replica.state_dict()
        if self.options.compression is None:
            return saved
        return saved | {"residuals": self.options.residuals.export(self.team.rank, self._stored)}

    def load_state_dict(self, saved: Any) -> None:
        put_back = self.replica.snapshot_state()
        try:
            with RollCall(self.team, "load_state_dict()", everyone=True):
                self.replica.load_state_dict(saved)
                residuals = saved.get("residuals") if self.options.compression else None
                load = self.options.residuals.loader(residuals, self.team.rank, self.replica.layout)
        except Exception:  # perhaps another rank's, which must not be left with a different state
            put_back()
            raise
        load()
        make_equal(self.team, self.replica, self.replica.shared, 0)
        self._share_state(0)

    def _stored(self, array: Array) -> Any:
        """An array as this kind of replica's `state_dict()` holds them."""
        return array

    def _share_state(self, root: int) -> None:
        if self.team.size > 1 and not self.team.already_equal:
            self.replica.share_state(self.team, root)


class ArrayAllReduce(AllReduce[ArrayReplica]):
    def __init__(self, team: Team, replica: ArrayReplica, options: Options) -> None:
        super().__init__(team, replica, options)
        self._averager = Averager(team, replica, options)
        options.residuals.clipped = options.clip_grad_norm is not None
        team.shadow = weakref.WeakMethod(self._shadow)

    def step(self, call: ArrayStep, weight: float | None) -> None:
        team, averager, layout = self.team, self._averager, self.replica.layout
        with RollCall(team, _STEP) as roll:
            own = self.replica.contribute(call, weight)
            output = self.replica.bind()  # here, so that a bad array raises on every rank
            roll.note = msgspec.msgpack.encode((averager.offer(own), self._checksums(output)))
        offers, unequal = _read_notes(roll.notes)
        if unequal and not team.has_newcomer:
            raise edited_differently(layout, unequal)
        mean, team.has_newcomer = averager.exchange(own, offers), False
        if unequal:
            copy_from(team, self.replica, unequal, 0)
            output = self.replica.bind()
        means, arrays = averager.means, averager.mean_arrays  # which a lost generation releases
        self._steps += 1

        def apply() -> None:
            if mean.non_finite is not None:
                raise mean.non_finite
            if mean.optimizers is None:
                raise ValueError("there is no optimizer; give one to the constructor or to step()")
            self.replica.stepper.check(mean.optimizers, mean.indices)
            tensors = means
            if len(mean.indices) < len(layout.specs):
                present = {layout.names[index]: arrays[index] for index in mean.indices}
                tensors = layout.read(present, "mean {}", partial=True)
            self.replica.stepper.step([(tensors, 1.0, 1.0)], mean.optimizers, [output])
            if self.options.compression is not None:
                self.options.residuals.commit()

        team.commit(apply)

    def release(self, failed: bool) -> None:
        self._averager.release()

    def _checksums(self, output: Output) -> list[int]:
        """Of a sample of each parameter, a different one at each step."""
        if self.team.size == 1:
            return []
        buffers, arrays = self.replica.layout.buffers, enumerate(output.tensors.arrays())
        return [0 if i in buffers else zlib.crc32(sample(each, self._steps)) for i, each in arrays]

    def _shadow(self, topic: str, notes: Notes) -> None:
        if topic == _STEP:
            offers, unequal = _read_notes(notes)
            if not unequal:
                self._averager.exchange(None, offers)


def _read_notes(notes: Notes) -> tuple[Notes, list[int]]:
    """The ranks' offers to the averager, and the parameters in which the ranks differ."""
    heard = {note: msgspec.msgpack.decode(note) for note in set(notes.values())}
    by_tensor = zip(*(checksums for _, checksums in heard.values()), strict=True)
    unequal = (
        [] if len(heard) == 1 else [i for i, each in enumerate(by_tensor) if len(set(each)) > 1]
    )
    return {rank: heard[note][0] for rank, note in notes.items()}, unequal
