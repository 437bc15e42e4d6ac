"""All that the mirror needs of CUDA. Tests without a GPU put a stand-in in its place."""

from collections.abc import Iterable

import torch


def holds(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def pinned_bytes(count: int) -> torch.Tensor:
    """Page-locked host memory, which a GPU copies to and from while the host goes on."""
    return torch.empty(count, dtype=torch.uint8, device="cpu", pin_memory=True)


class SideStream:
    """A queue of copies between one GPU and the host."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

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
