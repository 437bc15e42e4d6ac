"""How a client's calls take turns, time out and are cancelled."""

import threading
from time import monotonic
from types import TracebackType
from typing import Self

from .._base import checks
from .._base.stopwatch import COMPUTE, TRANSFER, WAIT
from .._base.wording import printable
from .._transport import Cancelled, Deadline, Expired
from .._transport.deadline import SLICE
from ..errors import GradpoolError, TimeoutError
from .backend import GRACE_SECONDS, WaitExpired
from .meters import Meters


class CallLock:
    """Lets one thread at a time use a client, until it is closed."""

    def __init__(self, timeout: float, meters: Meters) -> None:
        self.timeout, self.meters = timeout, meters
        # Reentrant, or a thread would wait for itself: in a signal handler that uses the client,
        # and after a Ctrl-C that came just before the release.
        self.lock = threading.RLock()
        self.calls: list[Call] = []  # in progress
        self.closed = False

    def close(self) -> bool:
        """Ends the call in progress and refuses later ones. Returns False if it was closed."""
        was_closed, self.closed = self.closed, True
        for call in self.calls.copy():
            call.cancelled = True
        with self.lock:
            return not was_closed


class QueuedCall(Deadline):
    """The scope of a call whose `timeout` begins to run before the call does."""

    __slots__ = ()

    def __init__(self, owner: CallLock) -> None:
        super().__init__(owner.timeout + GRACE_SECONDS)


class Call(Deadline):
    """One call's deadline. As a context manager, it holds the client's lock, and turns the ways in
    which a call can end early into the errors that users see.

    The call also ends when `scope` does, by its time or by cancellation.
    """

    __slots__ = ("_began", "_owner", "_timeout")

    def __init__(self, owner: CallLock, scope: Deadline | None) -> None:
        self._owner, self._timeout = owner, owner.timeout  # the limit that an error names
        now = monotonic()
        # The fields of `Deadline` are set here, since a call of its constructor shows in a step.
        self.at, self.cancelled, self._parent = now + owner.timeout + GRACE_SECONDS, False, scope
        if scope is not None and scope.at < self.at:
            self.at = scope.at
            if not isinstance(scope, QueuedCall):
                self._timeout = round(max(scope.at - now, 0), 2)

    def __enter__(self) -> Self:
        owner = self._owner
        if not owner.lock.acquire(False):
            while not owner.lock.acquire(timeout=SLICE):
                self.check_cancelled()
                if monotonic() > self.at - GRACE_SECONDS:
                    raise self._timed_out("another thread's call on this client is in the way")
        self._began = monotonic()
        owner.calls.append(self)
        if owner.closed:
            owner.calls.pop()
            owner.lock.release()
            raise checks.ClosedError("this client is closed")
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        owner = self._owner
        del owner.calls[-1]
        owner.lock.release()
        if not owner.calls:  # inline, since calls of the stopwatch would show in a small step
            meters, passed = owner.meters, monotonic() - self._began
            waited, meters.waited = meters.waited / meters.servers, 0.0
            waited = waited if waited < passed else passed
            seconds = meters.calls.seconds
            seconds[COMPUTE] -= passed
            seconds[TRANSFER] += passed - waited
            seconds[WAIT] += waited
        if error is None:
            return
        worded: GradpoolError
        if isinstance(error, WaitExpired | Expired):
            worded = self._timed_out(str(error) or "the server did not answer")
        elif isinstance(error, Cancelled) and owner.closed:
            worded = checks.ClosedError("this client was closed during the call")
        else:
            return
        for note in getattr(error, "__notes__", ()):
            worded.add_note(note)
        raise worded from None

    def _timed_out(self, reason: str) -> TimeoutError:
        return TimeoutError(
            f"the call took more than its timeout of {self._timeout:g} s: {printable(reason)}"
        )
