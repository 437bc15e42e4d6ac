"""The "gradpool" backend of torch.distributed.

Floats take SUM, AVG, PRODUCT, MIN and MAX, with half types summed in float32. Integers and booleans
take those but AVG, and the bitwise ones. Complex tensors take SUM and AVG, and sparse ones SUM in
`all_reduce`. Calls that only move data take any dtype. `reduce` writes only the root's tensor.

After a mismatch between ranks, or between a send and its receive, nothing is written and the group
goes on. So does a call after the timeout of its `wait(timeout)`. A lost rank or the group's own
timeout ends the group. Through a future, as from DistributedDataParallel's `backward()`, torch
turns each error into a plain RuntimeError with the same text.

On one host the ranks listen only on loopback, and across hosts on free ports. They look for rank 0
on its $GLOO_SOCKET_IFNAME, then on its interface towards the store, and then on its others.
"""

from typing import Any

import torch
import torch.distributed as dist

NAME = "gradpool"
_OLDEST_TORCH = "2.7"  # before it, C++ drops the Work that a Python group returns, and hangs


def register() -> None:
    """Lets `init_process_group` and `new_group` take "gradpool", if this torch has them."""
    if dist.is_available():
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])


def _create(options: Any, backend_options: object) -> object:
    if torch.__version__ < _OLDEST_TORCH:  # which torch compares as versions
        raise RuntimeError(
            f"the gradpool backend needs torch {_OLDEST_TORCH} or newer, and "
            f'this is {torch.__version__}; upgrade torch, or use "gloo"'
        )
    from .process_group import create  # only now, since it relies on torch's internals

    return create(options)
