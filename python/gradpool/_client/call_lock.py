"""How a client's calls take turns, time out and are cancelled."""

import threading
from time import monotonic
from types import TracebackType

from .._base import checks
from .._base.wording import printable
from .._transport import Cancelled, Deadline, Expired
from .._transport.deadline import SLICE
from ..errors import TimeoutError
from .backend import GRACE_SECONDS, WaitExpired


class _CancelScope(threading.local):
    """Calls made on a thread end early once its `current` deadline passes or is cancelled."""

    current: Deadline | None = None


cancel_scope = _CancelScope()


class CallLock:
    """Serialises calls, gives each its deadline, and words the ways in which one can end early."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        # Reentrant, or a thread would wait for itself: in a signal handler that uses the client,
        # and after a Ctrl-C that came just before the release.
        self._lock = threading.RLock()
        self._calls: list[Deadline] = []  # in progress
        self._closed = False

    def __enter__(self) -> Deadline:
        scope, seconds = cancel_scope.current, self._timeout + GRACE_SECONDS
        deadline = Deadline(seconds) if scope is None else scope.within(seconds)
        if not self._lock.acquire(blocking=False):
            while not self._lock.acquire(timeout=SLICE):
                if monotonic() > deadline.at - GRACE_SECONDS:
                    raise self._timed_out("another thread's call on this client is in the way")
        self._calls.append(deadline)
        if self._closed:
            self._calls.pop()
            self._lock.release()
            raise checks.ClosedError("this client is closed")
        return deadline

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        del self._calls[-1]
        self._lock.release()
        if kind is WaitExpired or kind is Expired:
            timed_out = self._timed_out(str(error) or "the server did not answer")
            for note in getattr(error, "__notes__", ()):
                timed_out.add_note(note)
            raise timed_out from None
        if kind is Cancelled and self._closed:
            raise checks.ClosedError("this client was closed during the call") from None

    def close(self) -> bool:
        """Ends the call in progress and refuses later ones. Returns False if it was closed."""
        was_closed, self._closed = self._closed, True
        for deadline in self._calls.copy():
            deadline.cancelled = True
        with self._lock:
            return not was_closed

    def _timed_out(self, reason: str) -> TimeoutError:
        reason = printable(reason)
        return TimeoutError(f"the call took more than its timeout of {self._timeout:g} s: {reason}")
