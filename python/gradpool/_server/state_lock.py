"""The lock around a server's state, which also copes with Ctrl-C and signal handlers."""

import collections
import logging
import threading
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from .state import ServerState

_log = logging.getLogger("gradpool.server")

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


class StateLock:
    """Lets one change, or one look, at the state happen at a time.

    A signal handler runs on the thread that it interrupts, so it cannot wait for that thread's
    change to end. It may look at the state. A change of its own is put off until the other is
    complete, or refused if its caller needs the result.
    """

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self._lock = threading.RLock()
        self._busy = False  # only ever seen as True by the thread that holds the lock
        self.postponed: collections.deque[Callable[[], object]] = collections.deque()

    def change(self, decide: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        """Calls a function that may apply records."""
        with self._lock:
            if self._busy:
                raise RuntimeError(
                    "a signal handler cannot push to, or initialise, a server that it has "
                    "interrupted; have it set a flag, and make the call from the loop"
                )
            try:
                self._busy = True
                if self._state.in_flight is not None:  # a second Ctrl-C cut the `finish` below
                    self._state.finish(abandoned=True)
                if self.postponed:
                    self._catch_up()
                return decide(*arguments)
            except BaseException:
                self._state.finish(abandoned=True)
                raise
            finally:
                try:
                    if self.postponed:
                        self._catch_up()
                finally:
                    self._busy = False

    def change_soon(self, decide: Callable[[], object]) -> None:
        """`change`, or in a signal handler that has interrupted one, right after it."""
        with self._lock:
            if self._busy:
                self.postponed.append(decide)
                return
        self.change(decide)  # outside the `with`, since `released` undoes only one hold

    def read(self, look: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        """Calls a function that applies no record, with no change half made."""
        with self._lock:
            nested = self._busy
            try:
                self._busy = True
                if self._state.in_flight is not None:
                    self._state.finish(abandoned=not nested)
                return look(*arguments)
            finally:
                self._busy = nested

    def is_held_here(self) -> bool:
        """Whether the caller is a signal handler that has interrupted a change or a look."""
        if not self._busy or not self._lock.acquire(blocking=False):
            return False
        try:
            return self._busy
        finally:
            self._lock.release()

    def released(self, call: Callable[[], _Result]) -> _Result:
        """Lets others in during a slow call. For use inside `change`, with no record in flight."""
        try:
            self._busy = False
            self._lock.release()
            return call()
        finally:
            self._lock.acquire()
            self._busy = True

    def _catch_up(self) -> None:
        while self.postponed:
            try:
                self.postponed.popleft()()
            except Exception as error:  # its caller has long returned
                self._state.finish(abandoned=True)
                _log.error("a call from a signal handler failed: %s", error)
