"""Which rounds wrote which tensors. Staleness is counted by it, and so is what a pull may skip."""

import bisect
import collections
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from ..._native import Store
from ..._tensors.arrays import Array
from ..._tensors.layout import Indices, Layout

# Rounds that wrote only some tensors: a bit for each tensor, and the versions made with just those.
PartialRounds: TypeAlias = list[tuple[bytes, list[int]]]

_MOST_ROUNDS = 1 << 15
_MOST_BITS = 1 << 27  # of their masks, which is the tighter bound above 4,096 tensors


class WriteHistory:
    """Knows each tensor's last write, and what the latest partial rounds wrote.

    A round that it has forgotten counts as a write of every tensor that was written then or later.
    """

    def __init__(self, layout: Layout, store: Store) -> None:
        self._store = store
        self._count = len(layout)
        self._not_buffer = ~self._flags([sorted(layout.buffers)])
        self._most = min(_MOST_ROUNDS, _MOST_BITS // max(self._count, 1))
        self._all_written_at = store.version
        self._written_at = np.zeros(self._count, np.int64)  # by the partial rounds
        self._last_partial = 0
        # By mask, the versions in order. The mask of the latest round comes last.
        self._partial = collections.OrderedDict[int, list[int]]()
        self._kept = 0
        self._expected: tuple[int, Array | None] | None = None

    def expect(self, version: int, held: list[Indices]) -> Array | None:
        """Says which tensors each contribution holds, in the round that is to make `version`.

        It comes before the commit, so that a Ctrl-C just after that loses nothing, and counts only
        if the commit succeeds. Returns a flag for each tensor that is written, or None for all.
        """
        if self._expected is not None:
            self._settle()
        flags = None if None in held else self._flags(held)
        self._expected = version, None if flags is None or flags.all() else flags
        return self._expected[1]

    def rounds_since(self, base: int, indices: Indices) -> int:
        """How many rounds after version `base` wrote any of these tensors.

        Buffers are left out, since their values are never damped. A future `base` gives below 0.
        """
        current = self._settle()
        if base >= current or (base >= self._last_partial and indices != []):
            return current - base
        flags = self._flags([indices])
        if (trained := flags & self._not_buffer).any():
            flags = trained
        last = max(self._all_written_at, int(self._written_at[flags].max(initial=0)))
        if last <= base or not (mask := self._mask(flags)):
            return 0
        rounds = last - base
        for written, versions in reversed(self._partial.items()):
            if versions[-1] <= base:
                break
            if not written & mask:
                rounds -= bisect.bisect(versions, last) - bisect.bisect(versions, base)
        return rounds

    def written_since(self, version: int) -> Indices:
        """The tensors that rounds after `version` may have changed."""
        self._settle()
        if self._all_written_at > version:
            return None
        return [int(index) for index in np.flatnonzero(self._written_at > version)]

    def last_writes(self) -> list[int]:
        """By tensor, the last version that may have changed it."""
        self._settle()
        return [int(version) for version in np.maximum(self._written_at, self._all_written_at)]

    def partial_rounds(self) -> PartialRounds:
        self._settle()
        size = (self._count + 7) // 8
        return [(mask.to_bytes(size, "little"), v.copy()) for mask, v in self._partial.items()]

    def restore(self, last_writes: list[int], partial: PartialRounds) -> None:
        """The inverse of `last_writes` and `partial_rounds`."""
        self._written_at[:] = last_writes
        self._all_written_at, self._last_partial = min(last_writes), self._store.version
        self._keep((int.from_bytes(mask, "little"), versions) for mask, versions in partial)

    def _settle(self) -> int:
        """Takes in the expected round if it has happened, and returns the current version."""
        current: int = self._store.version
        if self._expected is None or self._expected[0] != current:
            return current
        if (flags := self._expected[1]) is None:
            self._all_written_at = current
        else:
            self._written_at[flags], self._last_partial = current, current
            versions = self._partial.setdefault(mask := self._mask(flags), [current])
            if versions[-1] != current:  # all of this may be repeated, after a Ctrl-C
                versions.append(current)
            self._partial.move_to_end(mask)
            self._kept += 1
            if self._kept > self._most:
                self._forget(current - self._most // 2)
        self._expected = None
        return current

    def _forget(self, version: int) -> None:
        """Drops the rounds up to that version."""
        self._keep((mask, v[bisect.bisect(v, version) :]) for mask, v in self._partial.items())

    def _keep(self, partial: Iterable[tuple[int, list[int]]]) -> None:
        self._partial = collections.OrderedDict(each for each in partial if each[1])
        self._kept = sum(map(len, self._partial.values()))

    def _flags(self, held: Iterable[Indices]) -> Array:
        flags = np.zeros(self._count, bool)
        for indices in held:
            flags[slice(None) if indices is None else indices] = True
        return flags

    @staticmethod
    def _mask(flags: Array) -> int:
        return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")
