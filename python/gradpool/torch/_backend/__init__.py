"""The "gradpool" backend of torch.distributed."""

import torch.distributed as dist


def register() -> None:
    """Lets `init_process_group` and `new_group` take "gradpool", if this torch has them."""
    if dist.is_available():
        from .process_group import NAME, create

        dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu"])
