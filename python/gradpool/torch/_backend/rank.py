"""One rank of a process group: when its calls run, how long they wait, and how it leaves."""

import atexit
import functools
import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, wait
from time import monotonic
from typing import Any

import torch

from ... import errors
from ..._base.long_wait import LongWait
from ..._collective import CollectiveThread, Communicator, Messenger
from ..._tensors.arrays import mark_written
from .._profiling import profiled
from .collectives import PlannedCall, TensorCollectives
from .failures import for_torch
from .memory import WrittenTensor, described, raw, usable
from .work import BackendWork

_log = logging.getLogger("gradpool.group")

_EXIT_SECONDS = 5.0  # for collectives that nobody waited for to finish before the process exits
_DONE: Future[None] = Future()
_DONE.set_result(None)


class BackendRank:
    """Runs collectives in the order they are started, and sends and receives beside them.

    It owns `communicator`. `note` ends the errors that name ranks.
    """

    def __init__(self, communicator: Communicator, note: str) -> None:
        self.timeout = communicator.settings.timeout
        self._communicator = communicator
        self._collectives = TensorCollectives(communicator)
        self._thread = CollectiveThread()
        self._messenger = Messenger(communicator)
        self._translate = functools.partial(for_torch, note=note)
        self._pid: int | None = os.getpid()  # None once closed
        _open.add(self)

    def start(
        self,
        name: str,
        prepare: Callable[[TensorCollectives], PlannedCall],
        result: list[torch.Tensor],
        options: Any,
        inputs: list[torch.Tensor] | None = None,
    ) -> BackendWork:
        """Starts the collective that `prepare` plans. `options` are torch's for the call, or None.
        `inputs` are for the profiler, if they are not the `result`.

        If its arguments are bad this raises, and so do the other ranks, which would otherwise wait.
        """
        try:
            self._communicator.check_usable()
        except Exception as error:
            raise self._translate(error) from None
        timeout = getattr(options, "timeout", None)  # torch's mark for an unset one is negative
        seconds = timeout.total_seconds() if timeout else 0
        seconds = seconds if seconds > 0 else self.timeout
        try:
            plan = prepare(self._collectives)
        except Exception as error:
            self._thread.submit(functools.partial(self._refuse, name, error, seconds))
            raise
        mark_written(plan.written)
        job = functools.partial(self._run, plan, seconds)
        start = self._thread.submit if getattr(options, "asyncOp", True) else self._run_now
        future = profiled(name, result if inputs is None else inputs, lambda: start(job))
        return BackendWork(
            plan.call, future, result, self._await_collective, self._translate, self._thread
        )

    def send(self, tensor: torch.Tensor, rank: int, tag: int) -> BackendWork:
        self._collectives.check_rank(rank)
        plain = usable(tensor)
        start = functools.partial(
            self._messenger.send, raw(plain).data, described(plain), rank, tag
        )
        return self._message("send", f"the send to rank {rank} with tag {tag}", start, tensor)

    def receive(self, tensor: torch.Tensor, rank: int | None, tag: int) -> BackendWork:
        if rank is not None:
            self._collectives.check_rank(rank)
        plain = usable(tensor, written=True)
        mark_written([plain])
        destination = WrittenTensor(plain)
        buffer = raw(destination.flat).data
        start = functools.partial(
            self._messenger.receive, buffer, described(plain), rank, tag, destination.finish
        )
        name, source = ("recvAnySource", "any rank") if rank is None else ("recv", f"rank {rank}")
        return self._message(name, f"the receive from {source} with tag {tag}", start, tensor)

    def abort(self) -> None:
        """Leaves at once. Calls in progress raise, here and on the other ranks."""
        self._communicator.abort(RuntimeError("the process group was aborted"))
        self.close()

    def close(self, seconds: float | None = None) -> None:
        """Leaves once the collectives that were started have finished, or after `seconds`."""
        if self._pid != os.getpid():
            return
        self._pid = None
        _open.discard(self)
        try:
            self._thread.drain(seconds)
        finally:
            self._communicator.close()
            self._messenger.close()
            self._thread.stop()

    def _run_now(self, job: Callable[[], None]) -> Future[None]:
        try:
            self._thread.run(job)
        except Exception as error:
            raise self._translate(error) from None
        except BaseException as error:  # Ctrl-C, perhaps while the job was still queued
            self._communicator.abort(error)
            raise
        return _DONE

    def _run(self, plan: PlannedCall, timeout: float) -> None:
        self._communicator.set_timeout(timeout)
        try:
            plan.run()
        except errors.TensorMismatchError:
            raise  # as every rank does at this same point, so the group can go on
        except BaseException as error:
            self._communicator.abort(error)
            raise

    def _refuse(self, name: str, error: Exception, timeout: float) -> None:
        self._communicator.set_timeout(timeout)
        self._communicator.refuse(name, error)

    def _message(
        self, name: str, call: str, start: Callable[[], Future[int]], tensor: torch.Tensor
    ) -> BackendWork:
        try:
            future = profiled(name, [tensor], start)
        except Exception as error:
            raise self._translate(error) from None
        return BackendWork(call, future, [tensor], self._await_message, self._translate)

    def _await_collective(self, call: str, future: Future[Any]) -> None:
        future.exception()  # a collective keeps its own time

    def _await_message(self, call: str, future: Future[Any]) -> None:
        """Waits for a send or a receive, whose time counts from now, as in Gloo.

        A rank that gives up leaves the group, or the abandoned call would take the next message.
        """
        try:
            began, long_wait = monotonic(), LongWait()
            while not wait([future], min(1.0, self.timeout)).done:
                if (waited := monotonic() - began) >= self.timeout:
                    raise errors.TimeoutError(f"{call} timed out after {self.timeout:g} s")
                if long_wait.is_due(waited):
                    rank = self._communicator.rank
                    _log.warning("rank %d has waited %.0f s for %s", rank, waited, call)
        except BaseException as error:
            self._communicator.abort(error)
            raise self._translate(error) from None


_open: set[BackendRank] = set()


@atexit.register
def _close_all() -> None:
    """Ends the threads while they can still finish. One stopped inside torch aborts the process."""
    for rank in list(_open):
        rank.close(_EXIT_SECONDS)
