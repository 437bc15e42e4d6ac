"""Averages the ranks' gradients over their group, for the NumPy and the PyTorch wrappers alike."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from ..._base.stopwatch import TRANSFER
from ..._collective import Communicator
from ..._native import Reduced, Tensors
from ..._tensors.arrays import Array
from ..._tensors.compression import Encoding
from ..._tensors.layout import Layout
from ..._update.optimizers import OptimizerMap
from ...errors import NonFiniteError
from ..gradients import RankGradients, Subset, by_index, non_finite, sparse_in, synced_in
from ..options import Options
from ..replica import Replica
from ..roll_call import Notes, RollCall, Team
from .compressed import CompressedMean, CompressedReducer
from .sparse import SparseGradient, average_sparse

_MOST_COMPRESSED_BYTES = 32 << 20  # in one call, which works on about five copies of them

Outcome: TypeAlias = Reduced | CompressedMean
Part: TypeAlias = tuple["Bucket", Outcome]


@dataclasses.dataclass(slots=True)
class Mean:
    """The outcome of one averaging. All but `targets` is the same on every rank.

    Attributes:
        indices: The tensors that have a mean. The others had no weight behind them.
        weights: Each rank's weight, which is 0 for a rank in `join()`.
        non_finite: What to raise if some rank's tensors were not finite. The mean is then useless.
        optimizers: The ones that the ranks agreed on.
        targets: Where this rank had some means written. The others are in `means`.
        sparse: The means of sparse gradients, which are not among `indices`.
    """

    indices: list[int]
    weights: list[float]
    non_finite: NonFiniteError | None
    optimizers: OptimizerMap | None
    targets: Mapping[int, Array]
    sparse: dict[int, SparseGradient] = dataclasses.field(default_factory=dict)


class Averager:
    """Takes the weighted mean of the stepping ranks' gradients and buffers.

    It knows nothing of who steps on the mean, or of the model's values. A rank in `join()` takes
    part with no weight.

    Attributes:
        means: Where each tensor's mean is left, unless it was given a target.
    """

    def __init__(
        self,
        team: Team,
        replica: Replica,
        options: Options,
        topic: str = "the averaging of gradients",
    ) -> None:
        self._team = team
        self._layout, self._unaveraged = replica.layout, replica.unaveraged
        self._hierarchical = options.hierarchical
        self._topic = topic
        self.means = self._layout.native.empty(None)  # costs nothing until it is written
        self.mean_arrays = self.means.arrays()
        self._cut: list[Bucket] = []
        self._cut_for: bytes | None = None  # the mask of the tensors in those
        self._residuals, self._compressed = options.residuals, None
        if isinstance(options.compression, str) and len(set(team.communicator.hosts)) > 1:
            self._compressed = CompressedReducer(
                team.communicator, self._layout, Encoding(options.compression), self._residuals
            )

    def average(self, contribute: Callable[[], RankGradients]) -> Mean:
        """Averages what `contribute` returns. If it raises on any rank, this does on all."""
        with RollCall(self._team, self._topic) as roll:
            own = contribute()
            roll.note = self.offer(own)
        return self.exchange(own, roll.notes)

    def shadow(self, topic: str, notes: Notes) -> None:
        """The part in `average` of a rank in `join()`. See `Team.shadow`."""
        if topic == self._topic:
            self.exchange(None, notes)

    def release(self) -> None:
        self.means, self.mean_arrays = self._layout.native.empty([]), []
        self._cut, self._cut_for = [], None

    def offer(self, own: RankGradients) -> bytes:
        """What this rank must tell the others before the `exchange`."""
        return own.proposal()

    def exchange(self, own: RankGradients | None, notes: Notes) -> Mean:
        """Follows a roll call with the ranks' offers. `own` is None on a rank in `join()`."""
        if own is None:
            synced = synced_in(notes, self._layout)
        else:
            unaveraged = self._unaveraged and self._unaveraged & own.synced.members
            own.agree(notes, self._team.rank, self._layout, unaveraged)
            synced = own.synced
        mean = self._mean_of(own, self._reduce_now(own, synced))
        if own is None or own.sparse or len(set(notes.values())) > 1:
            self._add_sparse(mean, own, notes)
        return mean

    def _add_sparse(self, mean: Mean, own: RankGradients | None, proposals: Notes) -> None:
        """Averages the sparse gradients, if any rank has some."""
        if not (tables := sparse_in(proposals)):
            return
        held = [] if own is None else own.tensors.indices
        with self._team.stopwatch.held_up(TRANSFER):
            mean.sparse, refused = average_sparse(
                self._team.communicator,
                self._layout,
                {} if own is None else own.sparse,
                tables if held is None else tables.intersection(held),
                mean.weights,
            )
        if refused is not None and mean.non_finite is None:
            mean.non_finite = non_finite(self._layout, *refused)

    def _reduce_now(self, own: RankGradients | None, tensors: Subset) -> list[Part]:
        """Reduces some tensors on the team's communicator."""
        if self._cut_for != tensors.mask:
            self._cut = [Bucket(self._layout, each, self.means) for each in self._groups(tensors)]
            self._cut_for = tensors.mask
        self._before_sending()
        parts, communicator = [], self._team.communicator
        for bucket in self._cut:
            if own is None:
                source, target = bucket.layout.native.empty([]), bucket.means
            else:
                source, target = bucket.bind(own.tensors, own.targets)
            weight = 0.0 if own is None else own.weight
            with self._team.stopwatch.held_up(TRANSFER):
                parts.append((bucket, self._reduce(communicator, bucket, source, target, weight)))
        return parts

    def _groups(self, tensors: Subset) -> list[Subset]:
        """The tensors to reduce in each call. Compression leaves out buffers, and takes memory."""
        if self._compressed is None:
            return [tensors]
        layout = self._layout
        gradients = sorted(tensors.members - layout.buffers)
        groups = cut_into_buckets(layout, gradients, _MOST_COMPRESSED_BYTES)
        groups.append(sorted(tensors.members & layout.buffers))
        return [Subset.of(len(layout), group) for group in groups if group] or [tensors]

    def _before_sending(self) -> None:
        if self._compressed is not None:
            self._residuals.follow_scale()

    def _reduce(
        self,
        communicator: Communicator,
        bucket: "Bucket",
        source: Tensors,
        target: Tensors,
        weight: float,
    ) -> Outcome:
        """The one place where dense gradients cross the group, with overlap or without."""
        compressed = self._compressed
        if compressed is not None and bucket.compressible:
            gradients, targets = by_index(source), target.arrays()
            if mean := compressed.reduce(communicator, bucket.indices, gradients, targets, weight):
                return mean
        # Gradients that are huge or not finite travel exactly, so that all ranks see an overflow.
        return communicator.reduce(
            bucket.layout,
            source,
            target,
            weight=weight,
            hierarchical=self._hierarchical,
            check=True,
            call="step",
        )

    def _mean_of(self, own: RankGradients | None, parts: list[Part]) -> Mean:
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
        if self._compressed is not None:
            means = [mean for _, mean in parts if isinstance(mean, CompressedMean)]
            pending = {name: left for mean in means for name, left in mean.residuals.items()}
            self._residuals.propose(pending, means[0].share if means else 0.0)
            if own is None:
                self._residuals.commit(unseen=True)
        return Mean(
            indices,
            parts[0][1].weights,
            non_finite(self._layout, *min(refused)) if refused else None,
            None if own is None else own.optimizers,
            {} if own is None else own.targets,
        )


class Bucket:
    """Tensors that are reduced in one call, with a layout of their own.

    A reduction sends as many bytes as its layout has, whichever tensors the ranks hold.
    """

    def __init__(self, model: Layout, tensors: Subset, means: Tensors) -> None:
        self.mask = tensors.mask
        self._whole = tensors.indices is None
        arrays = means.arrays()
        self.indices = sorted(tensors.members)
        self._mean_arrays = [arrays[index] for index in self.indices]
        self.compressible = model.buffers.isdisjoint(self.indices) and any(
            array.size for array in self._mean_arrays
        )
        self.layout, self.means = model, means
        if not self._whole:
            self.layout = Layout(model.specs[index] for index in self.indices)
            self.means = self.layout.write(self._mean_arrays, "mean {}").tensors

    def bind(self, given: Tensors, targets: Mapping[int, Array]) -> tuple[Tensors, Tensors]:
        """The source and the target of a reduction of the model's `given` tensors."""
        source = given if self._whole else self.source(by_index(given))
        return source, self.target(targets)

    def source(self, arrays: Mapping[int, Array]) -> Tensors:
        held = list(map(arrays.get, self.indices))
        return self.layout.read(held, "gradient {}", partial=True)

    def target(self, targets: Mapping[int, Array]) -> Tensors:
        if not targets:
            return self.means
        arrays = list(map(targets.get, self.indices, self._mean_arrays))
        return self.layout.write(arrays, "gradient {}").tensors


def cut_into_buckets(layout: Layout, order: Sequence[int], size: float) -> list[list[int]]:
    """Groups tensors that become ready in `order`, about `size` bytes at a time.

    It fills the last bucket first, so that only small tensors share the one that nothing can hide.
    """
    buckets: list[list[int]] = []
    room = 0.0
    for index in reversed(order):
        if room <= 0:
            buckets.append([])
            room = size
        buckets[-1].append(index)
        room -= layout.native.packed_bytes([index])
    return buckets[::-1]
