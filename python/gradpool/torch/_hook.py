"""A communication hook for DistributedDataParallel."""

import weakref
from concurrent.futures import Future
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch._compile import _disable_dynamo

from .._collective import Background, Communicator, Group, communicator_of
from .._tensors.layout import Layout
from ._model.arrays import on_host
from ._profiling import profiled

if TYPE_CHECKING or dist.is_available():
    from torch.distributed import GradBucket  # type: ignore[attr-defined]
else:  # a torch built without `distributed`, which the wrappers do not need
    GradBucket = object


# DistributedDataParallel checks these annotations and the name `bucket`.
@_disable_dynamo  # a compiled step may include the backward pass
def all_reduce_hook(group: Group, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket of gradients, while the backward pass goes on to the next.

    Register it with `ddp_model.register_comm_hook(group, all_reduce_hook)`.
    """
    if not isinstance(group, Group):
        raise TypeError(f"the hook's state must be a gp.Group, not {type(group).__name__}")
    if group.world_size == 1 and dist.is_initialized() and dist.get_world_size() > 1:
        raise ValueError(
            "all_reduce_hook would average nothing: its group is this process alone, although "
            "torch.distributed has several. Under mp.spawn, which sets no RANK or WORLD_SIZE, "
            'create gp.Group(rank, world_size, "host:port")'
        )
    communicator, gradients = communicator_of(group), bucket.buffer()
    name = f"gradient bucket {bucket.index()}"
    overlaps = group.world_size > 1 and communicator.usable and not gradients.is_sparse
    if overlaps and communicator not in _reducers:
        background = Background.open(communicator)
        _reducers[communicator] = None if background is None else _BackgroundReducer(background)
    if overlaps and (reducer := _reducers[communicator]) is not None:
        return reducer.average(name, gradients, last=bucket.is_last())
    host = gradients if gradients.is_sparse else on_host(gradients)  # the group refuses sparse ones
    with torch.profiler.record_function("gradpool:all_reduce"):
        group.all_reduce({name: host})
    if host is not gradients:
        gradients.copy_(host)
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    future.set_result(gradients)
    return future


class _BackgroundReducer:
    """Averages one group's buckets while the backward pass goes on."""

    def __init__(self, background: Background) -> None:
        self._background = background
        self._pending: list[Future[None]] = []

    def average(
        self, name: str, gradients: torch.Tensor, last: bool
    ) -> torch.futures.Future[torch.Tensor]:
        """Queues a bucket. The `last` waits for all, as an error keeps its class only here."""
        communicator, host = self._background.communicator, on_host(gradients)
        layout, _ = Layout.of({name: host})
        output = layout.write([host], "tensor {}")
        done: torch.futures.Future[torch.Tensor] = torch.futures.Future()

        def reduce() -> None:
            try:
                communicator.reduce(layout, output.tensors, output.tensors)
                output.finish()
                if host is not gradients:
                    gradients.copy_(host)
            except Exception as error:
                done.set_exception(error)  # type: ignore[arg-type]
                raise
            done.set_result(gradients)

        # DistributedDataParallel can skip its last bucket, so what has succeeded is dropped here.
        self._pending = [each for each in self._pending if not each.done() or each.exception()]
        self._pending.append(
            profiled("all_reduce", [host], lambda: self._background.submit(reduce))
        )
        if last:
            pending, self._pending = self._pending, []
            for future in pending:
                self._background.result(future)
        # DistributedDataParallel would take an exception set from Python for the result.
        return done.then(torch.futures.Future.wait)


_reducers: "weakref.WeakKeyDictionary[Communicator, _BackgroundReducer | None]"
_reducers = weakref.WeakKeyDictionary()
