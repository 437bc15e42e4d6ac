"""Deadlines: when a call must end, and a way for another thread to cancel it sooner."""

import math
from time import monotonic

# The longest single wait, in seconds, so that Ctrl-C and cancellation are prompt on any thread.
SLICE = 0.1


class Expired(Exception):
    """A deadline passed. Callers turn this into an error that says what was awaited."""


class Cancelled(Exception):
    """Another thread cancelled the call."""


class Deadline:
    """The moment by which a call must end. Whoever waits does so in steps of `slice()`."""

    __slots__ = ("_parent", "at", "cancelled")

    def __init__(self, seconds: float = math.inf, parent: "Deadline | None" = None) -> None:
        """Ends after `seconds`, or when it or its parent is cancelled."""
        self.at = monotonic() + seconds
        self.cancelled = False  # any thread may set it
        self._parent = parent

    def remaining(self) -> float:
        return max(self.at - monotonic(), 0.0)

    def within(self, seconds: float) -> "Deadline":
        """A deadline that ends with this one, or after `seconds` if that is sooner."""
        return Deadline(min(seconds, self.remaining()), self)

    def renew(self) -> None:
        """The peer has shown that it lives, which matters only to a `Patience`."""

    def check_cancelled(self) -> None:
        if self.cancelled:
            raise Cancelled
        if self._parent is not None:
            self._parent.check_cancelled()

    def slice(self) -> float:
        """How long the next wait may last. Raises Cancelled or Expired when it is over."""
        self.check_cancelled()
        left = self.at - monotonic()
        if left <= 0:
            raise Expired
        return min(left, SLICE)


class Patience(Deadline):
    """A limit on a peer's silence, which each `renew` starts again. It ends with its parent."""

    __slots__ = ("_seconds",)
    _parent: Deadline

    def __init__(self, seconds: float, parent: Deadline) -> None:
        super().__init__(min(seconds, parent.remaining()), parent)
        self._seconds = seconds

    def renew(self) -> None:
        self._parent.renew()
        self.at = min(monotonic() + self._seconds, self._parent.at)
