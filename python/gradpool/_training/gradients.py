"""One rank's part in a step, and what the ranks must agree on before they exchange their parts."""

import functools
from collections.abc import Collection, Iterable

import msgspec
import numpy as np

from .._base import checks
from .._native import Tensors
from .._tensors.arrays import Array
from .._tensors.layout import Indices, Layout
from .._update.optimizers import OptimizerMap
from ..errors import NonFiniteError
from .reducers.sparse import SparseGradient
from .roll_call import Notes


class Subset:
    """Some of a layout's tensors. Immutable, and cached, since a step usually repeats the last.

    Attributes:
        members: The tensors' indices.
        indices: The same as layouts take them: increasing, or None for all.
        mask: One bit for each of the layout's tensors, for messages.
    """

    __slots__ = ("indices", "mask", "members")

    def __init__(self, flags: bytes) -> None:
        chosen = [index for index, flag in enumerate(flags) if flag]
        self.members = frozenset(chosen)
        self.indices: Indices = None if len(chosen) == len(flags) else chosen
        self.mask = np.packbits(np.frombuffer(flags, np.uint8)).tobytes()

    @staticmethod
    @functools.lru_cache(maxsize=32)
    def flagged(flags: bytes) -> "Subset":
        """The tensors whose byte in `flags` is not zero."""
        return Subset(flags)

    @staticmethod
    def of(count: int, members: Iterable[int]) -> "Subset":
        """Some of `count` tensors, by index."""
        flags = bytearray(count)
        for index in members:
            flags[index] = 1
        return Subset.flagged(bytes(flags))

    @staticmethod
    def union(count: int, masks: Iterable[bytes]) -> "Subset":
        """Those of `count` tensors that are in any of the masks."""
        bits = np.bitwise_or.reduce([np.frombuffer(mask, np.uint8) for mask in masks])
        return Subset.flagged(np.unpackbits(bits, count=count).tobytes())


class _Proposal(msgspec.Struct, array_like=True):
    """What a rank tells the others of its `RankGradients`."""

    synced: bytes
    has_buffers: bool
    optimizers: bytes
    chosen: bool
    sparse: list[int]
    has_weight: bool


_decoder = msgspec.msgpack.Decoder(_Proposal)


class RankGradients(msgspec.Struct):
    """One rank's part in a step.

    Attributes:
        tensors: Its gradients, and its buffers' values. Any may be missing.
        weight: Its share of the mean.
        synced: The tensors that the step may send and write, which frozen ones are not among.
        optimizers: What it would step with, unless a torch optimizer takes the step.
        chosen: Whether `optimizers` was given for this step, and so outranks a default.
        targets: Where the means of some tensors are to go, in place of the averager's memory.
        has_buffers: False if it withholds some of its buffers.
        sparse: Its sparse gradients, by tensor. Those travel apart from the others.
    """

    tensors: Tensors
    weight: float
    synced: Subset
    optimizers: OptimizerMap | None = None
    chosen: bool = False
    targets: dict[int, Array] = {}
    has_buffers: bool = True
    sparse: dict[int, SparseGradient] = {}

    def proposal(self) -> bytes:
        """This rank's note in the roll call that precedes the exchange."""
        encoded = b"" if self.optimizers is None else self.optimizers.encoded
        mask, has_weight = self.synced.mask, self.weight > 0
        has_buffers = self.has_buffers and has_weight
        return msgspec.msgpack.encode(
            _Proposal(mask, has_buffers, encoded, self.chosen, list(self.sparse), has_weight)
        )

    def agree(self, notes: Notes, rank: int, layout: Layout, unaveraged: Collection[int]) -> None:
        """Changes this part to what all ranks conclude from their proposals.

        A tensor that any rank syncs is synced on all. The optimizers are those of the lowest rank
        that chose some for this step, or else of the lowest that has any. Only the lowest
        rank that has its buffers gives those that are `unaveraged`.
        """
        if not unaveraged and len(set(notes.values())) == 1:
            return
        proposals = {r: _decoder.decode(note) for r, note in notes.items()}
        self.synced = synced_in(notes, layout)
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


def synced_in(notes: Notes, layout: Layout) -> Subset:
    """The tensors that a step with these proposals syncs, apart from the sparse ones."""
    proposals = list(map(_decoder.decode, set(notes.values())))
    dense = Subset.union(len(layout), {each.synced for each in proposals})
    sparse = {index for each in proposals for index in each.sparse}
    return Subset.of(len(layout), dense.members - sparse) if sparse else dense


def all_push(notes: Notes, ranks: int) -> bool:
    """Whether that many ranks have made these proposals, and each has some weight."""
    return len(notes) == ranks and all(_decoder.decode(n).has_weight for n in set(notes.values()))


def sparse_in(notes: Notes) -> set[int]:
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


def by_index(tensors: Tensors) -> dict[int, Array]:
    arrays = tensors.arrays()
    indices = range(len(arrays)) if tensors.indices is None else tensors.indices
    return dict(zip(indices, arrays, strict=True))
