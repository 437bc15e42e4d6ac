"""Where a worker's time goes."""

import contextlib
from collections.abc import Iterator
from time import monotonic
from typing import TypeAlias

KINDS = ("compute", "transfer", "wait")
COMPUTE, TRANSFER, WAIT, STOPPED = range(4)

Spent: TypeAlias = tuple[float, float, float]  # seconds, in the order of KINDS


class Stopwatch:
    """Gives each moment of a training loop to one kind of work. Any thread may read it.

    Transfer is the time that the loop is held up by its own messages, and wait the time that it is
    held up by other workers. All else is compute, including what overlaps a transfer.

    Attributes:
        seconds: By kind, up to the last switch. Whoever finds afterwards that some were of another
            kind moves them there.
    """

    __slots__ = ("_kind", "_since", "seconds")

    def __init__(self) -> None:
        self.seconds = [0.0] * 4
        self._kind, self._since = COMPUTE, monotonic()

    def switch(self, kind: int) -> int:
        """Returns the kind that ends now. Once it is `STOPPED`, it stays so."""
        now = monotonic()  # the last call, so no other thread or signal handler runs in the rest
        if (ended := self._kind) != STOPPED:
            self.seconds[ended] += now - self._since
            self._kind, self._since = kind, now
        return ended

    @contextlib.contextmanager
    def held_up(self, kind: int) -> Iterator[None]:
        before = self.switch(kind)
        try:
            yield
        finally:
            self.switch(before)

    def read(self) -> Spent:
        seconds, kind, since = [*self.seconds], self._kind, self._since
        seconds[kind] += monotonic() - since
        return max(seconds[COMPUTE], 0.0), max(seconds[TRANSFER], 0.0), max(seconds[WAIT], 0.0)


def by_kind(spent: Spent) -> dict[str, float]:
    return dict(zip(KINDS, spent, strict=True))
