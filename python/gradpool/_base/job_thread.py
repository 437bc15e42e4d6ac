"""A thread that runs functions in the order they were given."""

import functools
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


class JobThread:
    """It starts with the first job, and ends at `stop` or when this object is collected.

    A `ThreadPoolExecutor` would not do. Its thread is no daemon, so a forgotten call would hold up
    exit; it refuses jobs during `atexit`; and it takes a lock that a signal handler could find
    held.
    """

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_work, args=(self._jobs,), name=name, daemon=True)
        self._end = weakref.finalize(self, self._jobs.put, None)

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        """Queues a job. Its future gets the result or the exception.

        A future has a lock, which this thread needs in order to go on. So where a signal handler
        may wait for this thread while the code that it interrupted looks at a future, use `post`.
        """
        future: Future[_T] = Future()
        self.post(functools.partial(settle, future, job))
        return future

    def post(self, job: Callable[[], object]) -> None:
        """Queues a job that reports its own outcome, and must not raise. This takes no lock."""
        if self._thread.ident is None:
            self._thread.start()
        self._jobs.put(job)

    def stop(self) -> None:
        """Returns once the jobs are done and the thread has ended."""
        self._end()
        if self._thread.ident is not None:
            self._thread.join()


def settle(future: Future[_T], job: Callable[[], _T]) -> None:
    """Runs a job, unless its future has been cancelled, and gives the future its outcome."""
    if future.set_running_or_notify_cancel():
        try:
            result = job()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)


def _work(jobs: queue.SimpleQueue[Callable[[], object] | None]) -> None:
    while (job := jobs.get()) is not None:
        job()
        del job  # an idle thread must keep neither arrays nor its client alive
