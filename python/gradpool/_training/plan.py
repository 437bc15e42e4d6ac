"""Which rows are in each batch, and in each rank's share of it.

A share is a pure function of the plan, the step, the rank and the number of ranks. So it can be
computed ahead of its step, or cut anew for other ranks, and nothing needs saving but the step.
"""

import dataclasses
import functools
import math

import numpy as np
from numpy.typing import NDArray

from .._base import checks

Rows = NDArray[np.int64]

_MOST_LISTED = 1 << 20  # rows whose order is kept in memory; a longer one is computed as needed
_FEISTEL_ROUNDS = 6


@dataclasses.dataclass(frozen=True)
class BatchPlan:
    """The arguments of `batches()` or `loader()`.

    Attributes:
        count, size: The rows in the data, and in a whole batch.
        pads: Whether it is a loader's, whose shares are never empty nor needlessly of one row.
    """

    count: int
    size: int
    epochs: int
    seed: int
    shuffle: bool = True
    drop_last: bool = False
    pads: bool = False

    def __post_init__(self) -> None:
        for name in ("count", "size", "epochs", "seed"):
            checked = checks.integer(name, getattr(self, name), at_least=int(name == "size"))
            object.__setattr__(self, name, checked)
        for name in ("shuffle", "drop_last"):
            object.__setattr__(self, name, checks.flag(name, getattr(self, name)))

    @functools.cached_property
    def per_epoch(self) -> int:
        return self.count // self.size if self.drop_last else -(-self.count // self.size)

    @property
    def end(self) -> int:
        """The number of steps in all."""
        return self.epochs * self.per_epoch

    @property
    def order(self) -> tuple[int, int, int, bool, bool]:
        """All that decides which rows a step has."""
        return self.count, self.size, self.seed, self.shuffle, self.drop_last

    def described(self, *, with_epochs: bool = True) -> str:
        epochs = f"epochs={self.epochs}, " * with_epochs
        if not self.pads:
            return f"batches({self.count}, {self.size}, {epochs}seed={self.seed})"
        return (
            f"loader({self.count} rows, {self.size}, {epochs}seed={self.seed}, "
            f"shuffle={self.shuffle}, drop_last={self.drop_last})"
        )

    def weight(self, step: int, rank: int, ranks: int) -> int:
        """How many rows of a rank's share count."""
        share, counts = self._share(step, rank, ranks)
        return len(share) * counts

    def rows(self, step: int, rank: int, ranks: int) -> Rows:
        share, _ = self._share(step, rank, ranks)
        if not self.shuffle:
            return np.arange(share.start, share.stop, dtype=np.int64)
        return shuffled(share, self.count, self.seed, step // self.per_epoch)

    def _share(self, step: int, rank: int, ranks: int) -> tuple[range, bool]:
        """Its positions in the epoch's order, and whether it is this rank's own."""
        first = step % self.per_epoch * self.size
        length = min(self.size, self.count - first)
        sharers = min(ranks, max(length // 2, 1)) if self.pads else ranks
        # Rounding up gives the lowest ranks the rows of a batch that is too short to go round.
        begin, end = (-(-length * (rank % sharers + edge) // sharers) for edge in (0, 1))
        return range(first + begin, first + end), rank < sharers


def shuffled(positions: range, count: int, seed: int, epoch: int) -> Rows:
    """The rows at some positions of an epoch's order, which is a permutation of `range(count)`."""
    if count <= _MOST_LISTED:
        return _listed_order(count, seed, epoch)[positions.start : positions.stop].copy()
    # A Feistel network permutes the cells of a square. Applied again wherever it lands past the
    # last row ("cycle walking", Black and Rogaway 2002), it permutes just the rows.
    side = np.uint64(math.isqrt(count - 1) + 1)
    rows = np.arange(positions.start, positions.stop, dtype=np.uint64)
    walking = np.arange(len(rows))
    while len(walking):
        high, low = np.divmod(rows[walking], side)
        for key in _round_keys(seed, epoch):
            high, low = low, (high + _mixed(low ^ key) % side) % side
        rows[walking] = high * side + low
        walking = walking[rows[walking] >= count]
    return rows.astype(np.int64)


def _generator(seed: int, epoch: int) -> np.random.RandomState:
    """RandomState, unlike Generator, gives the same numbers in every NumPy release."""
    return np.random.RandomState([*divmod(seed, 1 << 32), *divmod(epoch, 1 << 32)])


@functools.lru_cache(maxsize=2)
def _listed_order(count: int, seed: int, epoch: int) -> Rows:
    return _generator(seed, epoch).permutation(np.arange(count, dtype=np.int64))


@functools.lru_cache(maxsize=2)
def _round_keys(seed: int, epoch: int) -> NDArray[np.uint64]:
    return _generator(seed, epoch).randint(1 << 64, size=_FEISTEL_ROUNDS, dtype=np.uint64)


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A hash, by the finaliser of SplitMix64."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    values ^= values >> 31
    return values
