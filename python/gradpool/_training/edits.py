"""Notices that a tensor has been edited, for far less than it costs to read all of it.

Arrays do not record their edits, and torch misses those made through `.data` or by a fused kernel.
So a tensor's fingerprint includes a sample of its elements, which is all of a small one.
"""

from typing import Any, TypeVar, cast

from .._tensors.arrays import Array

WHOLE = 2048  # elements; a tensor of up to this many is its own sample
_RUNS, _RUN = 31, 16  # a larger one's is this many runs, each of about a cache line

_Flat = TypeVar("_Flat")  # a NumPy array or a torch tensor, of one dimension


def sample_of(flat: _Flat, turn: int = 0) -> _Flat:
    """Evenly spaced runs. Successive `turn`s take different ones, until all have been taken."""
    elements: Any = flat
    if (size := len(elements)) <= WHOLE:
        return flat
    width, spare = divmod(size, _RUNS)
    # Every other sweep of the rows ends at the last element, to reach what division leaves over.
    sweep, run = divmod(turn, -(-width // _RUN))
    start = sweep % 2 * spare
    rows = elements[start : start + _RUNS * width].reshape(_RUNS, width)
    return cast(_Flat, rows[:, run * _RUN : (run + 1) * _RUN])


def sample(array: Array, turn: int = 0) -> bytes:
    return sample_of(array.reshape(-1), turn).tobytes()


def changed(before: dict[int, object], now: dict[int, object]) -> list[int]:
    """The tensors whose fingerprints are new, or not what they were."""
    if now.items() <= before.items():  # the usual case, and far quicker
        return []
    return [index for index, fingerprint in now.items() if before.get(index) != fingerprint]
