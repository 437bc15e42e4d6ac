"""The thread on which collectives run while their caller goes on computing."""

import collections
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from .._base.forks import ProcessBound
from .._base.job_thread import JobThread, settle

_T = TypeVar("_T")


class CollectiveThread(ProcessBound):
    """Runs functions one at a time, in the order they were given.

    So ranks that submit their collectives in the same order also run them in the same order. The
    thread is a daemon, and starts with the first `submit`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._thread = JobThread("gradpool-collective")
        self._ident: int | None = None  # of that thread, once it has run a function
        self._submitting = threading.Lock()
        self._running = threading.RLock()
        # A future stays here until its callbacks have returned.
        self._unfinished: collections.deque[Future[Any]] = collections.deque()

    def submit(self, function: Callable[[], _T]) -> Future[_T]:
        """Queues a function. The future gets its result or its exception.

        If a future's callback submits one, it runs at once, ahead of the queue. The callback can
        then wait for it, and the order does not depend on how far each rank's queue had filled.
        """
        self._check_process()
        future: Future[_T] = Future()
        if threading.get_ident() == self._ident:
            settle(future, function)
        else:
            with self._submitting:
                self._unfinished.append(future)
                self._thread.post(functools.partial(self._work, future, function))
        return future

    def run(self, function: Callable[[], _T]) -> _T:
        """As `submit(function).result()`, but on the caller's thread if nothing is queued.

        That saves two switches between threads, which cost more than a small collective.
        """
        self._check_process()
        if self._unfinished:
            return self.submit(function).result()
        with self._running:
            return function()

    def drain(self, seconds: float | None = None) -> None:
        """Waits, for at most `seconds`, until everything submitted so far has run."""
        if self._unfinished and not self._inherited:
            wait([self.submit(lambda: None)], seconds)

    def stop(self) -> None:
        """Returns once what is queued has run and the thread has ended. Submit nothing after it."""
        if not self._inherited and threading.get_ident() != self._ident:
            self._thread.stop()
            self._ident = None  # which another thread may now be given

    def _work(self, future: Future[_T], function: Callable[[], _T]) -> None:
        self._ident = threading.get_ident()
        with self._running:
            settle(future, function)
        self._unfinished.popleft()
