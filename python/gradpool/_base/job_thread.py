"""A thread that runs functions in the order they were given."""

import queue
import threading
import weakref
from collections.abc import Callable


class JobThread:
    """It starts with the first job, and ends at `stop` or when this object is collected.

    Unlike an executor's thread it is a daemon, so a forgotten call cannot hold up exit, and giving
    it a job takes no lock, so a signal handler may do so at any moment. A job must not raise.
    """

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=_work, args=(self._jobs,), name=name, daemon=True)
        self._end = weakref.finalize(self, self._jobs.put, None)

    def submit(self, job: Callable[[], object]) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._jobs.put(job)

    def stop(self) -> None:
        """Returns once the jobs are done and the thread has ended."""
        self._end()
        if self._thread.ident is not None:
            self._thread.join()


def _work(jobs: queue.SimpleQueue[Callable[[], object] | None]) -> None:
    while (job := jobs.get()) is not None:
        job()
        del job  # an idle thread must keep neither arrays nor its client alive
