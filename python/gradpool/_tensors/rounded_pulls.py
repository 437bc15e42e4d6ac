"""A server's copies of its model, from which it serves pulls of changes (see changes.py)."""

import contextlib
import functools
from collections.abc import Callable, Iterable

import numpy as np

from .. import _native
from .._native import Pinned, Tensors
from .arrays import Array
from .changes import CatchUp, HeldMoves, changes_for, new_history
from .compression import LOSSLESS, Encoding
from .layout import Indices, Layout


class RoundedCopies:
    """One copy for each encoding that has been pulled. The lossless one needs only `pull`.

    A rounded tensor normally moves when it is next pulled, so its bits depend on the timing of
    pulls, which a journal cannot replay. Under a journal it is *followed* from its first pull on:
    it moves as each round closes. A move reads the whole tensor, so a round that holds rows of it
    *pauses* that until its next pull, which the journal records as it did the first.

    Any thread may `pull`. The rest needs the lock of the server's state.

    Attributes:
        followed: By kind of encoding, those tensors.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._copies: dict[str, _native.RoundedModel | _native.LosslessModel] = {}
        self.followed: dict[str, frozenset[int]] = {}
        self._moving: dict[str, frozenset[int]] = {}  # the followed tensors that are not paused
        self._reached: dict[str, HeldMoves] = {}  # by those, at the last round

    @property
    def nbytes(self) -> int:
        return sum(copy.resident_bytes for copy in list(self._copies.values()))

    def note_round(self, version: int, written: Array) -> None:
        """Says that the round which made `version` held only some tensors.

        `written` is true for each of them.
        """
        if self._copies:
            with contextlib.suppress(MemoryError):  # without the note, pulls only carry more
                indices = np.flatnonzero(written).tolist()
                for copy in list(self._copies.values()):
                    if isinstance(copy, _native.RoundedModel):
                        copy.note_round(version, indices)

    def pull(
        self, encoding: Encoding, held: HeldMoves | None, pin: Callable[[], Pinned]
    ) -> tuple[int, CatchUp, Tensors]:
        """The version, plan and payload that bring a client up to the tensors that `pin` gives."""
        kind = encoding.kind
        copy = self._copies.get(kind) or self._copies.setdefault(kind, self._new_copy(kind))
        while True:  # again if another client's pull of a later version gets there first
            pinned = pin()
            if (changes := changes_for(held, copy, pinned, pinned.version)) is not None:
                return pinned.version, *changes

    def unfollowed(self, kind: str, indices: Indices) -> list[int]:
        """Those of these tensors that are not followed yet, or are paused."""
        followed = self._moving.get(kind, frozenset())
        if len(followed) == len(self._layout):
            return []
        return sorted(set(range(len(self._layout)) if indices is None else indices) - followed)

    def follow(self, kind: str, indices: list[int], values: Tensors, version: int) -> None:
        """Begins to follow more tensors, from these values. `version` is the current one."""
        copy = self._copies[kind] if kind in self.followed else self._new_copy(kind)
        copy.pull(values, version, 0, [])
        self._copies[kind] = copy
        self._set_moving(kind, self._moving.get(kind, frozenset()).union(indices))
        self.followed[kind] = self.followed.get(kind, frozenset()).union(indices)

    def pause(self, tables: Iterable[int]) -> None:
        """Says that the last round held rows of these tensors."""
        if self._moving:
            paused = frozenset(tables)
            for kind, moving in self._moving.items():
                if not paused.isdisjoint(moving):
                    self._set_moving(kind, moving - paused)

    def advance(self, store: _native.Store) -> None:
        """Moves the followed tensors after a round."""
        with contextlib.suppress(MemoryError):  # the next pull then does it
            for kind, indices in self._moving.items():
                pin = functools.partial(store.pin, sorted(indices))
                _, catch_up, _ = self.pull(Encoding(kind), self._reached.get(kind), pin)
                self._reached[kind] = catch_up.reached

    def export(self, kind: str, store: _native.Store) -> Tensors:
        """The followed tensors' rounded values. It ends pauses, since a replay of them does."""
        self._set_moving(kind, self.followed[kind])
        encoding, indices = Encoding(kind), sorted(self.followed[kind])
        _, _, whole = self.pull(encoding, None, functools.partial(store.pin, indices))
        values, rest = self._layout.native.empty(indices), whole.arrays()[0]
        for array in values.arrays():
            array.reshape(-1).view(np.uint8)[:], rest = rest[: array.nbytes], rest[array.nbytes :]
        return values

    def _set_moving(self, kind: str, indices: frozenset[int]) -> None:
        self._reached.pop(kind, None)
        self._moving[kind] = indices

    def _new_copy(self, kind: str) -> _native.RoundedModel | _native.LosslessModel:
        if kind == LOSSLESS.kind:
            return _native.LosslessModel(self._layout.native, new_history())
        return _native.RoundedModel(self._layout.native, Encoding(kind).codec(), new_history())
