"""How a model is spread over shards: as one run of bytes, cut into equal parts."""

import math
from typing import NamedTuple

import numpy as np

from ..._native import Tensors
from ..._tensors.arrays import Array, numpy_dtype, unwrap
from ..._tensors.layout import Layout, Spec
from ..._update.state import State, TensorState

_BLOCK = 256  # large parts are cut between int8's blocks, so that they round as on one server
_LARGE_SHARE_BYTES = 64 << 10


class Piece(NamedTuple):
    """The part of one tensor that one shard holds."""

    tensor: int  # its index in the whole model
    elements: slice | None  # of the flattened tensor; None is all of it, in its own shape

    def of(self, array: Array) -> Array:
        return array if self.elements is None else array.reshape(-1)[self.elements]


class Part:
    """One shard's pieces, at most one of each tensor and under that tensor's name."""

    def __init__(self, whole: Layout, pieces: list[Piece]) -> None:
        self.pieces = pieces
        self.tensors = [piece.tensor for piece in pieces]
        self.layout = Layout(_spec(whole.specs[piece.tensor], piece.elements) for piece in pieces)
        self.positions = {piece.tensor: position for position, piece in enumerate(pieces)}

    def select(self, indices: list[int] | None, arrays: list[Array], writable: bool) -> Tensors:
        """This shard's views of contiguous arrays, which are the whole model's at `indices`."""
        if indices is None:
            positions, views = None, [piece.of(arrays[piece.tensor]) for piece in self.pieces]
        else:
            held = [
                (self.positions[i], a)
                for i, a in zip(indices, arrays, strict=True)
                if i in self.positions
            ]
            positions = [position for position, _ in held]
            views = [self.pieces[position].of(array) for position, array in held]
        return self.layout.native.bind(views, positions, unwrap, lambda _, array: array, writable)

    def select_state(self, state: State) -> State:
        """This shard's share of the whole model's optimizer state."""
        selected = {}
        for piece, name in zip(self.pieces, self.layout.names, strict=True):
            if (saved := state.get(name)) is not None:
                arrays = {key: piece.of(array) for key, array in saved.arrays.items()}
                selected[name] = TensorState(saved.optimizer, saved.steps, arrays)
        return selected

    def merge_state(self, own: State, whole: Layout, state: State) -> None:
        """The inverse of `select_state`: writes this shard's share into `state`."""
        for name, saved in own.items():
            piece = self.pieces[self.layout.index[name]]
            merged = state.setdefault(name, TensorState(saved.optimizer, saved.steps, {}))
            for key, array in saved.arrays.items():
                if key not in merged.arrays:
                    merged.arrays[key] = np.zeros(whole.specs[piece.tensor].shape, array.dtype)
                piece.of(merged.arrays[key])[...] = array


def partition(whole: Layout, count: int) -> list[Part]:
    """Cuts a model into `count` parts of nearly equal bytes.

    Every client computes this for itself, and checkpoints hold the parts, so it must give the same
    ones in every release.
    """
    sizes = [(math.prod(spec.shape), numpy_dtype(spec.dtype).itemsize) for spec in whole.specs]
    total = sum(elements * itemsize for elements, itemsize in sizes)
    block = _BLOCK if total >= count * _LARGE_SHARE_BYTES else 1
    pieces: list[list[Piece]] = [[] for _ in range(count)]
    shard = start = 0  # the shard being filled, and the byte at which this tensor starts
    for index, (elements, itemsize) in enumerate(sizes):
        taken = 0
        while shard < count - 1:
            cut = (total * (shard + 1) // count - start) // itemsize
            if cut >= elements:
                break
            cut -= cut % block
            if cut > taken:
                pieces[shard].append(Piece(index, slice(taken, cut)))
                taken = cut
            shard += 1
        pieces[shard].append(Piece(index, slice(taken, elements) if taken else None))
        start += elements * itemsize
    return [Part(whole, own) for own in pieces]


def _spec(spec: Spec, elements: slice | None) -> Spec:
    if elements is None:
        return spec
    return Spec(spec.name, spec.dtype, (elements.stop - elements.start,), spec.buffer)
