"""All that the mirror needs of CUDA. Tests without a GPU put a stand-in in its place."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterable

import numpy as np
import torch
from torch.cuda import cudart

_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


# mypy: disable-error-code="no-untyped-call"
def holds(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def pinned_bytes(count: int) -> torch.Tensor:
    """Page-locked host memory, which a GPU copies to and from while the host goes on.

    It goes back to the system with its last reference. `pin_memory=True` would round the size up to
    a power of two, and keep the block in torch's cache.
    """
    # A shared mapping, since a fork (a DataLoader's worker) copies private pages that are locked.
    block = np.frombuffer(mmap.mmap(-1, max(count, 1)), np.uint8)
    # Any CUDA call makes a context on the current GPU, so that must be one that is in use already.
    gpu = max(range(torch.cuda.device_count()), key=torch.cuda.memory_reserved)
    with torch.cuda.device(gpu):
        if code := int(cudart().cudaHostRegister(block.ctypes.data, block.size, _FOR_EVERY_GPU)):
            with contextlib.suppress(RuntimeError):  # CUDA reports it again at the next launch
                torch.ones(1, device="cuda")
            raise RuntimeError(f"cudaHostRegister failed with CUDA error {code}")
    weakref.finalize(block, _unpin, block.ctypes.data, gpu, os.getpid()).atexit = False
    return torch.from_numpy(block)[:count]


def _unpin(address: int, gpu: int, pid: int) -> None:
    if os.getpid() == pid:  # a forked child cannot use CUDA
        with torch.cuda.device(gpu):
            cudart().cudaHostUnregister(address)


class SideStream:
    """A queue of copies between one GPU and the host."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

    def start(self, copies: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Queues each (target, source), behind the work that this thread has given the GPU.

        The caller must hold the tensors until `wait` returns, since torch's allocator does not
        know that this stream uses them.
        """
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            for target, source in copies:
                target.copy_(source, non_blocking=True)

    def wait(self) -> None:
        self._stream.synchronize()
