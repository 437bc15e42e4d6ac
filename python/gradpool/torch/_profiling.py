"""Collectives as events in torch's profiler."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

import torch

_T = TypeVar("_T")


def profiled(
    name: str, tensors: Sequence[torch.Tensor], start: Callable[[], Future[_T]]
) -> Future[_T]:
    """Returns `start()`. A running profiler gets an event "gradpool:NAME" until that is done.

    The event has the shapes of `tensors`, and has ended before anyone sees the result.
    """
    if not torch.autograd.profiler._is_profiler_enabled:
        return start()
    ended: torch.futures.Future[None] = torch.futures.Future()
    event = torch._C._autograd._record_function_with_args_enter(f"gradpool:{name}", *tensors)
    with torch._C.DisableTorchFunction():  # a mode could not pass the future on
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(event, ended)

    def end() -> None:
        # The profiler takes an event that ends on its own thread for the caller of all it spans.
        other = threading.Thread(target=ended.set_result, args=[None])
        other.start()
        other.join()

    def finish(call: Future[_T]) -> None:
        end()
        if (error := call.exception()) is None:
            outcome.set_result(call.result())
        else:
            outcome.set_exception(error)

    outcome: Future[_T] = Future()
    try:
        start().add_done_callback(finish)
    except BaseException:
        end()
        raise
    return outcome
