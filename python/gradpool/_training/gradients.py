"""One rank's part in a step, and what the ranks must agree on before they exchange their parts."""

import dataclasses
from collections.abc import Collection

import msgspec

from .._base import checks
from .._native import Tensors
from .._tensors.arrays import Array
from .._tensors.layout import Layout
from .._update.optimizers import OptimizerMap
from ..errors import NonFiniteError
from .reducers.sparse import SparseGradient
from .subset import Subset
from .team import Notes


class _Proposal(msgspec.Struct, array_like=True):
    """What a rank tells the others of its `RankGradients`."""

    travelling: bytes
    has_buffers: bool
    optimizers: bytes
    chosen: bool
    sparse: list[int]


_decoder = msgspec.msgpack.Decoder(_Proposal)


@dataclasses.dataclass(slots=True)
class RankGradients:
    """One rank's part in a step.

    Attributes:
        tensors: Its gradients, and its buffers' values. Any may be missing.
        weight: Its share of the mean.
        travelling: The tensors that the step may send and write, which frozen ones are not among.
        optimizers: What it would step with, unless a torch optimizer takes the step.
        chosen: Whether `optimizers` was given for this step, and so outranks a default.
        targets: Where the means of some tensors are to go, in place of the averager's memory.
        has_buffers: False if it withholds some of its buffers.
        sparse: Its sparse gradients, by tensor. Those travel apart from the others.
    """

    tensors: Tensors
    weight: float
    travelling: Subset
    optimizers: OptimizerMap | None = None
    chosen: bool = False
    targets: dict[int, Array] = dataclasses.field(default_factory=dict)
    has_buffers: bool = True
    sparse: dict[int, SparseGradient] = dataclasses.field(default_factory=dict)

    def proposal(self) -> bytes:
        """This rank's note in the roll call that precedes the exchange."""
        encoded = b"" if self.optimizers is None else self.optimizers.encoded
        has_buffers = self.has_buffers and self.weight > 0
        return msgspec.msgpack.encode(
            _Proposal(self.travelling.mask, has_buffers, encoded, self.chosen, list(self.sparse))
        )

    def agree(self, notes: Notes, rank: int, layout: Layout, unaveraged: Collection[int]) -> None:
        """Changes this part to what all ranks conclude from their proposals.

        Whatever travels on any rank travels on all. The optimizers are those of the lowest rank
        that chose some for this step, or else of the lowest that has any. Only the lowest
        rank that has its buffers gives those that are `unaveraged`.
        """
        if not unaveraged and len(set(notes.values())) == 1:
            return
        proposals = {r: _decoder.decode(note) for r, note in notes.items()}
        self.travelling = travelling_of(notes, layout)
        offers = [each for each in proposals.values() if each.optimizers]
        best = max(offers, key=lambda each: each.chosen, default=None)
        if best is not None and best.optimizers != proposals[rank].optimizers:
            self.optimizers = OptimizerMap.decode(best.optimizers)
        if unaveraged and rank != max(proposals, key=lambda r: proposals[r].has_buffers):
            self.withhold_buffers(layout, unaveraged)

    def withhold_buffers(self, layout: Layout, indices: Collection[int]) -> None:
        held = layout.by_name(self.tensors.arrays(), self.tensors.indices)
        kept = {name: array for name, array in held.items() if layout.index[name] not in indices}
        self.tensors = layout.read(kept, "gradient {}", partial=True)


def travelling_of(notes: Notes, layout: Layout) -> Subset:
    """The tensors that travel in a step with these proposals."""
    proposals = list(map(_decoder.decode, set(notes.values())))
    dense = Subset.union(len(layout), {each.travelling for each in proposals})
    sparse = {index for each in proposals for index in each.sparse}
    return Subset.of(len(layout), dense.members - sparse) if sparse else dense


def sparse_of(notes: Notes) -> set[int]:
    """The tensors whose gradient is sparse on any rank, in a step with these proposals."""
    return {index for note in set(notes.values()) for index in _decoder.decode(note).sparse}


def checked_weight(weight: object) -> float:
    return 1.0 if weight is None else checks.number("weight", weight)


def gradient_label(rank: int) -> str:
    """How errors name one of a rank's gradients."""
    return f"gradient {{}} from rank {rank}"


def non_finite(layout: Layout, rank: int, index: int) -> NonFiniteError:
    kind = "buffer" if layout.specs[index].buffer else "gradient"
    return layout.non_finite(index, f"{kind} {{}} from rank {rank}")
