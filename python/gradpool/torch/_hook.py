"""A communication hook for DistributedDataParallel."""

import torch
from torch.distributed import GradBucket  # type: ignore[attr-defined]

from .._collective import Group
from ._module import on_host


# DistributedDataParallel checks these annotations and the name `bucket`.
def all_reduce_hook(group: Group, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket of gradients: `ddp_model.register_comm_hook(group, all_reduce_hook)`."""
    if not isinstance(group, Group):
        raise TypeError(f"the hook's state must be a gp.Group, not {type(group).__name__}")
    gradients = bucket.buffer()
    host = gradients if gradients.is_sparse else on_host(gradients)  # the group refuses sparse ones
    group.all_reduce({f"gradient bucket {bucket.index()}": host})
    if host is not gradients:
        gradients.copy_(host)
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    future.set_result(gradients)
    return future
