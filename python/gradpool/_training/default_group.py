"""The ranks of a wrapper that was given no group."""

import os
import sys

from .._collective import Communicator, Group, communicator_of, meet

_TIMEOUT = 1800.0  # seconds, as for a Group


def default_group() -> Communicator:
    """Those of torch.distributed's default group if there is one, and otherwise the launcher's."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return communicator_of(Group())
    rank, size = dist.get_rank(), dist.get_world_size()
    if size == 1:  # which a library may have made for itself on each rank
        return communicator_of(Group())
    if os.environ.get("GRADPOOL_ADDRESS"):
        return communicator_of(Group(rank, size))
    store = root = dist.distributed_c10d._get_default_store()
    while isinstance(root, dist.PrefixStore):
        root = root.underlying_store
    host = root.host if isinstance(root, dist.TCPStore) else None
    return meet(dist.PrefixStore("DistributedOptimizer", store), rank, size, _TIMEOUT, host)
