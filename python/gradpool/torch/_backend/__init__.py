"""The "gradpool" backend of torch.distributed."""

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
