"""The handle that each call of the backend returns."""

import datetime
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Reducer

from ..._collective import CollectiveThread
from .._untraced import untraced
from .failures import RankTimeoutError


@untraced
class BackendWork(dist.Work):
    """A call that may still be running.

    Args:
        call: names it in errors.
        future: done when the call is, with the other end's rank if it is a send or a receive.
        tensors: its result.
        block: waits until `future` is done, or raises. It is for a `wait` without a timeout.
        translate: gives the error to raise for one of the future's.
        thread: the one that runs it, if it is a collective.
    """

    def __init__(
        self,
        call: str,
        future: Future[Any],
        tensors: list[torch.Tensor],
        block: Callable[[str, Future[Any]], None],
        translate: Callable[[BaseException], BaseException],
        thread: CollectiveThread | None = None,
    ) -> None:
        super().__init__()
        self._call, self._future, self._tensors = call, future, tensors
        self._block, self._translate, self._thread = block, translate, thread

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """After a `timeout` of its own the call goes on, and can be waited for again."""
        if timeout and timeout.total_seconds() > 0:
            try:
                self._future.exception(timeout.total_seconds())
            except TimeoutError:
                raise RankTimeoutError(
                    f"{self._call} did not finish within {timeout.total_seconds():g} s"
                ) from None
        elif not self._future.done():
            self._block(self._call, self._future)
        if (error := self.exception()) is not None:
            raise error
        return True

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        done: torch.futures.Future[None] = torch.futures.Future()
        # Only a callback that raises makes a future fail for C++ too, where DistributedDataParallel
        # waits. `set_exception` would hand it the error as a value.
        outcome = done.then(lambda _: self.result())
        last = self._future
        if self._thread is not None and not last.done():
            # A user's callback may start a collective. That must come after those started so far
            # on every rank, as it does on a rank where this call has already finished.
            last = self._thread.submit(lambda: None)
        last.add_done_callback(
            lambda _: self._future.add_done_callback(lambda _: done.set_result(None))
        )
        return outcome

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._tensors

    def is_completed(self) -> bool:
        return self._future.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        error = self._future.exception() if self._future.done() else None
        return None if error is None else self._translate(error)

    def source_rank(self) -> int:
        """The rank that a receive's message came from."""
        self.wait()
        return int(self._future.result())

    _source_rank = source_rank

    def boxed(self) -> NoReturn:
        raise NotImplementedError("a gradpool Work lives in Python, so TorchScript cannot hold it")


# Under `join()`, DistributedDataParallel gives its reducer a Work to wait for in the backward pass.
# There torch keeps only the C++ half of a Work, whose `wait` never returns
# once the Python half has been collected. So each reducer's latest Work is kept here.
_awaited_by: "weakref.WeakKeyDictionary[Reducer, dist.Work]" = weakref.WeakKeyDictionary()
_give_to_reducer = Reducer._set_forward_pass_work_handle


def _keep_and_give(reducer: Reducer, work: dist.Work, static_world_size: bool) -> None:
    _awaited_by[reducer] = work
    _give_to_reducer(reducer, work, static_world_size)


Reducer._set_forward_pass_work_handle = _keep_and_give  # type: ignore[method-assign, assignment]
