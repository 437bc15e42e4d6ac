"""Bounds the memory that uploads in progress can take."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from time import monotonic

from ..._transport.segments import LARGE_BYTES

_BUDGET_BYTES = 256 << 20
_ALWAYS_ROOM_FOR = 2  # so that one upload can overlap another's commit, however large
_STALL_SECONDS = 0.5


def within_budget(sizes: list[int]) -> bool:
    """Whether payloads of these sizes may be in memory together."""
    return len(sizes) <= _ALWAYS_ROOM_FOR or sum(sizes) <= _BUDGET_BYTES


@dataclasses.dataclass(eq=False)
class _Upload:
    """An upload that has its turn. It counts against the budget while it keeps moving."""

    size: int
    alive_until: float
    moved: int = 0

    def progress(self, count: int) -> None:
        self.moved += count
        if self.moved >= LARGE_BYTES:
            self.moved, self.alive_until = 0, monotonic() + _STALL_SECONDS


class Uploads:
    """Large uploads take turns within a budget, unless a round will hold them anyway. Thread-safe.

    One that stalls or only trickles stops counting against the budget, so it holds nobody up. It
    keeps just the pages it has filled, until its connection's deadline drops it.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._active: set[_Upload] = set()
        self._queue: list[_Upload] = []

    @contextlib.contextmanager
    def turn(self, size: int, check: Callable[[], None]) -> Iterator[Callable[[int], None]]:
        """Waits for room, first come first served, and gives a function to report progress to.

        `check` is called during the wait, and raises if the upload is no longer wanted.
        """
        upload = _Upload(size, 0.0)
        with self._changed:
            self._queue.append(upload)
            try:
                while self._queue[0] is not upload or not self._has_room(size):
                    self._changed.wait(_STALL_SECONDS / (4 if self._queue[0] is upload else 1))
                    check()
            finally:
                self._queue.remove(upload)
                self._changed.notify_all()
            upload.alive_until = monotonic() + _STALL_SECONDS
            self._active.add(upload)
        try:
            yield upload.progress
        finally:
            with self._changed:
                self._active.remove(upload)
                self._changed.notify_all()

    def _has_room(self, size: int) -> bool:
        now = monotonic()
        moving = [upload.size for upload in self._active if upload.alive_until > now]
        return within_budget([*moving, size])
