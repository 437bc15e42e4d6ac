"""A communication hook for DistributedDataParallel."""

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from .._collective import Group
from ._arrays import on_host

if TYPE_CHECKING or dist.is_available():
    from torch.distributed import GradBucket  # type: ignore[attr-defined]
else:  # a torch built without `distributed`, which the wrappers do not need
    GradBucket = object

GROUP_OF_ONE = (
    "its group is this process alone, although torch.distributed has several. Under mp.spawn, "
    'which sets no RANK or WORLD_SIZE, create gp.Group(rank, world_size, "host:port")'
)


def torch_world_size() -> int:
    """The number of processes in torch.distributed's default group, or 1 if there is none."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


# DistributedDataParallel checks these annotations and the name `bucket`.
def all_reduce_hook(group: Group, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket of gradients: `ddp_model.register_comm_hook(group, all_reduce_hook)`."""
    if not isinstance(group, Group):
        raise TypeError(f"the hook's state must be a gp.Group, not {type(group).__name__}")
    if group.world_size == 1 < torch_world_size():
        raise ValueError(f"all_reduce_hook would average nothing: {GROUP_OF_ONE}")
    gradients = bucket.buffer()
    host = gradients if gradients.is_sparse else on_host(gradients)  # the group refuses sparse ones
    group.all_reduce({f"gradient bucket {bucket.index()}": host})
    if host is not gradients:
        gradients.copy_(host)
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    future.set_result(gradients)
    return future
