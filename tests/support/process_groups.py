"""Runs a function on ranks whose default process group is gradpool's, with Gloo's beside it."""

import contextlib
import datetime
import importlib
import os
import warnings

import torch
import torch.distributed as dist

from support.ranks import PATIENCE, Ranks, reserved_address

SIZE = 3


@contextlib.contextmanager
def process_group(init_method, rank, *, size=SIZE, seconds=PATIENCE / 2):
    importlib.import_module("gradpool.torch")  # a rank gets this function without its module
    warnings.simplefilter("ignore", FutureWarning)  # torch deprecates calls that are tested
    timeout = datetime.timedelta(seconds=seconds)
    dist.init_process_group("gradpool", init_method, timeout, size, rank)
    try:
        yield
    finally:
        dist.destroy_process_group()


def beside_gloo(function, hosts=None):
    """Calls `function(rank, gloo)` on each rank, where `gloo` is a Gloo group of them all."""

    def main(rank, address):
        with process_group(f"tcp://{address}", rank):
            os.environ["GLOO_SOCKET_IFNAME"] = "eth0" if hosts else "lo"  # only Gloo needs it
            function(rank, dist.new_group(backend="gloo"))
            dist.barrier()

    with (
        reserved_address() as address,
        Ranks(SIZE, main, f"{hosts[0].ip}:29500" if hosts else address, hosts=hosts) as ranks,
    ):
        failures = [each for each in ranks.outcomes() if each is not None]
    if failures:  # all of them, since Gloo's errors do not tell the cause from its effects
        raise BaseExceptionGroup("ranks failed", failures)


def sample(seed, shape, dtype=torch.float32):
    """Small whole numbers, so that sums and products are exact in any order and any dtype."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(-3, 4, (2, *shape), generator=generator)
    if dtype.is_complex:
        return torch.complex(values[0].double(), values[1].double()).to(dtype)
    return values[0] > 0 if dtype is torch.bool else values[0].to(dtype)
