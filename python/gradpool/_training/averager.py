"""Averages the ranks' gradients over their group, for the NumPy and the PyTorch wrappers alike."""

import dataclasses
import weakref
from collections.abc import Callable, Collection

from .._native import Reduced, Tensors
from .._tensors.arrays import Array
from .._tensors.layout import Layout
from .._update.optimizers import OptimizerMap
from ..errors import NonFiniteError
from .gradients import RankGradients, non_finite, sparse_of, travelling_of
from .options import StrategyOptions
from .sparse import SparseGradient, average_sparse
from .subset import Subset
from .team import Notes, RollCall, Team

_AVERAGING = "the averaging of gradients"


@dataclasses.dataclass(slots=True)
class Mean:
    """The outcome of one averaging. All but `in_place` is the same on every rank.

    Attributes:
        indices: The tensors that have a mean. The others had no weight behind them.
        weights: Each rank's weight, which is 0 for a rank in `join()`.
        refusal: The error to raise if some rank's tensors were not finite. The mean is then spoilt.
        optimizers: The ones that the ranks agreed on.
        in_place: This rank's tensors that now hold their mean. The others' is in `means`.
        sparse: The means of sparse gradients, which are not among `indices`.
    """

    indices: list[int]
    weights: list[float]
    refusal: NonFiniteError | None
    optimizers: OptimizerMap | None
    in_place: Collection[int]
    sparse: dict[int, SparseGradient] = dataclasses.field(default_factory=dict)


class GradientAverager:
    """Takes the weighted mean of the stepping ranks' gradients and buffers.

    It knows nothing of who steps on the mean, or of the model's values. A rank in `join()` takes
    part with no weight.

    Attributes:
        means: Where each tensor's mean is left, unless it was averaged in place.
    """

    def __init__(self, team: Team, layout: Layout, options: StrategyOptions) -> None:
        self._team = team
        self._layout = layout
        self._options = options
        self._steps = 0  # since the last join
        self.means = layout.native.empty(None)  # costs nothing until it is written
        self.mean_arrays = self.means.arrays()
        self._bucket: Bucket | None = None
        team.attend = weakref.WeakMethod(self._attend)

    def average(self, contribute: Callable[[], RankGradients]) -> Mean:
        """Averages what `contribute` returns. If it raises on any rank, this does on all."""
        with RollCall(self._team, _AVERAGING) as roll:
            own = contribute()
            roll.note = self._note(own)
        self._steps += 1
        return self._exchange(own, roll.notes)

    def join(self) -> int | None:
        """Waits for every rank. Returns the one that has averaged most often, or None in a tie."""
        ahead = self._team.wait_for_all(self._steps)
        self._steps = 0
        return ahead

    def release(self) -> None:
        self.means, self.mean_arrays, self._bucket = self._layout.native.empty([]), [], None

    def _attend(self, topic: str, notes: Notes) -> None:
        if topic == _AVERAGING:
            self._exchange(None, notes)

    def _note(self, own: RankGradients) -> bytes:
        """This rank's note in the roll call."""
        return own.proposal()

    def _exchange(self, own: RankGradients | None, notes: Notes) -> Mean:
        """Follows the roll call. `own` is None on a rank in `join()`."""
        if own is None:
            travelling = travelling_of(notes, self._layout)
        else:
            own.agree(notes, self._team.rank, self._layout, self._options.buffer_sync)
            travelling = own.travelling
        mean = self._mean_of(own, [self._reduce_now(own, travelling)])
        if own is None or own.sparse or len(set(notes.values())) > 1:
            self._add_sparse(mean, own, notes)
        return mean

    def _add_sparse(self, mean: Mean, own: RankGradients | None, proposals: Notes) -> None:
        """Averages the sparse gradients, if any rank has some."""
        if not (tables := sparse_of(proposals)):
            return
        held = [] if own is None else own.tensors.indices
        mean.sparse, refused = average_sparse(
            self._team.communicator,
            self._layout,
            {} if own is None else own.sparse,
            tables if held is None else tables.intersection(held),
            mean.weights,
        )
        if refused is not None and mean.refusal is None:
            mean.refusal = non_finite(self._layout, *refused)

    def _reduce_now(self, own: RankGradients | None, tensors: Subset) -> tuple["Bucket", Reduced]:
        """Reduces some tensors in one call, on the team's communicator."""
        if (bucket := self._bucket) is None or bucket.mask != tensors.mask:
            bucket = self._bucket = Bucket(self._layout, tensors, self.means)
        if own is None:
            source, target = bucket.layout.native.empty([]), bucket.means
        else:
            source, target = bucket.bind(own.tensors, own.in_place)
        return bucket, self._team.communicator.reduce(
            bucket.layout,
            source,
            target,
            weight=0.0 if own is None else own.weight,
            hierarchical=self._options.hierarchical,
            check=True,
            call="step",
        )

    def _mean_of(self, own: RankGradients | None, parts: list[tuple["Bucket", Reduced]]) -> Mean:
        """Puts together the reductions of buckets that have no tensor in common."""
        indices: list[int] = []
        refused = []
        for bucket, reduced in parts:
            whole = bucket.layout is self._layout
            indices += (
                reduced.indices if whole else map(bucket.indices.__getitem__, reduced.indices)
            )
            if reduced.refused is not None:
                refused.append((reduced.refused[0], bucket.indices[reduced.refused[1]]))
        if len(parts) > 1:
            indices.sort()
        return Mean(
            indices,
            parts[0][1].weights,
            non_finite(self._layout, *min(refused)) if refused else None,
            None if own is None else own.optimizers,
            () if own is None else own.in_place,
        )


class Bucket:
    """Tensors that are reduced in one call, with a layout of their own.

    A reduction sends as many bytes as its layout has, whichever tensors the ranks hold.
    """

    def __init__(self, model: Layout, tensors: Subset, means: Tensors) -> None:
        self.mask = tensors.mask
        self._whole = tensors.indices is None
        arrays = means.arrays()
        # With nothing to send, the ranks still need a reduction to learn each other's weights.
        self.indices = sorted(tensors.members) or [
            min(range(len(model)), key=lambda index: arrays[index].nbytes)
        ]
        self._mean_arrays = [arrays[index] for index in self.indices]
        self.layout, self.means = model, means
        if not self._whole:
            self.layout = Layout(model.specs[index] for index in self.indices)
            self.means = self.layout.write(self._mean_arrays, "mean {}").tensors

    def bind(self, given: Tensors, in_place: Collection[int]) -> tuple[Tensors, Tensors]:
        """The source and the target of a reduction of the model's `given` tensors."""
        if self._whole and not in_place:
            return given, self.means
        if self._whole and len(in_place) == len(given) == len(self.indices):
            return given, self.layout.write(given.arrays(), "gradient {}").tensors
        arrays = given.arrays()
        held: dict[int, Array] = dict(zip(given.indices or range(len(arrays)), arrays, strict=True))
        if not self._whole:
            given = self.layout.read(list(map(held.get, self.indices)), "gradient {}", partial=True)
        targets = [
            held[index] if index in in_place else mean
            for index, mean in zip(self.indices, self._mean_arrays, strict=True)
        ]
        return given, self.layout.write(targets, "gradient {}").tensors
