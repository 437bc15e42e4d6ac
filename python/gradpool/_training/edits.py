"""Notices that a tensor has been edited, for far less than it costs to read all of it.

Arrays do not record their edits, and torch misses those made through `.data` or by a fused kernel.
So a tensor's fingerprint includes a sample of its elements, which is all of a small one.
"""

import abc

from .._tensors.arrays import Array
from .._tensors.layout import Indices, Layout

_SAMPLE = 1024  # elements, to within a factor of two


def sample_stride(size: int) -> int:
    """It is odd, so that it does not keep to one column of a matrix."""
    return size // _SAMPLE | 1


def sample(array: Array, turn: int = 0) -> bytes:
    """Evenly spaced elements. Successive `turn`s take different ones, until all have been taken."""
    stride = sample_stride(array.size)
    return array.reshape(-1)[turn % stride :: stride].tobytes()


def changed(before: dict[int, object], now: dict[int, object]) -> list[int]:
    """The tensors whose fingerprints are new, or not what they were."""
    if now.items() <= before.items():
        return []
    return [index for index, fingerprint in now.items() if before.get(index) != fingerprint]


class WatchesEdits(abc.ABC):
    """The part of a `Replica` that remembers its parameters as gradpool last left them."""

    layout: Layout
    _unedited: dict[int, object]

    @abc.abstractmethod
    def fingerprints(self, indices: Indices) -> dict[int, object]: ...

    def mark_unedited(self, indices: Indices) -> None:
        self._unedited.update(self._of_parameters(indices))

    def edited(self, indices: Indices) -> list[int]:
        return changed(self._unedited, self._of_parameters(indices))

    def _of_parameters(self, indices: Indices) -> dict[int, object]:
        if buffers := self.layout.buffers:
            chosen = range(len(self.layout)) if indices is None else indices
            indices = [index for index in chosen if index not in buffers]
        return self.fingerprints(indices)
