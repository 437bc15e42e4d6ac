"""Makes a call on several shards at once."""

import queue
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from ..._base.job_thread import JobThread
from ..._transport import Cancelled, Deadline
from ..._transport.deadline import SLICE
from ...errors import ServerRestartedError
from ..server_proxy import ServerProxy

_Result = TypeVar("_Result")


class FanOut:
    """A thread for each shard. A signal handler's calls queue behind those that it interrupts."""

    def __init__(self, proxies: Sequence[ServerProxy]) -> None:
        self.proxies = proxies
        self._threads = [JobThread("gradpool-shard") for _ in proxies]
        self._stopped = False

    def each(
        self,
        call: Callable[[int, ServerProxy], _Result],
        deadline: Deadline,
        indices: Iterable[int] | None = None,
    ) -> list[_Result]:
        """Calls every shard, or those at `indices`. Returns or raises when all are done."""
        chosen = range(len(self.proxies)) if indices is None else list(indices)
        try:
            outcomes = self._run(call, chosen)
        except BaseException:
            deadline.cancelled = True
            if not self._stopped:  # the calls hold the caller's arrays, so wait until they end
                self._run(lambda index, proxy: None, chosen)
            raise
        errors = [error for _, error in outcomes if error is not None]
        if errors:
            # A restart goes ahead of any other error, since it is reported only once.
            raise next((e for e in errors if isinstance(e, ServerRestartedError)), errors[0])
        return [result for result, _ in outcomes]

    def stop(self) -> None:
        """Returns once the calls in progress are done."""
        self._stopped = True
        for thread in self._threads:
            thread.stop()

    def _run(
        self, call: Callable[[int, ServerProxy], object], indices: Sequence[int]
    ) -> list[tuple[Any, BaseException | None]]:
        """Each call's result, or else its error."""
        outcomes: dict[int, tuple[Any, BaseException | None]] = {}
        done: queue.SimpleQueue[None] = queue.SimpleQueue()

        def job(index: int) -> None:
            try:
                outcomes[index] = call(index, self.proxies[index]), None
            except BaseException as error:
                outcomes[index] = None, error
            done.put(None)

        for index in indices:
            self._threads[index].post(partial(job, index))
        while len(outcomes) < len(indices):
            if self._stopped:  # by a signal handler, so some of these jobs may never run
                raise Cancelled
            try:
                done.get(timeout=SLICE)
            except queue.Empty:
                continue
        return [outcomes.pop(index) for index in indices]
