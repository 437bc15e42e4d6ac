"""Where a torch test's tensors live: the CPU, a GPU, or the CPU posing as a GPU."""

import torch

from gradpool.torch._model import arrays as _arrays
from gradpool.torch._model import cuda as _cuda


class StandIn:
    """Has gradpool take CPU tensors for a GPU's.

    A copy happens only when its stream is waited for, and new pinned memory holds NaNs. So a
    missing wait or a missing download gives wrong numbers.

    Attributes:
        blocks: The pinned memory that has been allocated.
        log: "down" or "up" for each copy on a stream, "wait" for each wait, and "plain" for each
            download that does not use the mirror.
    """

    def __init__(self, monkeypatch):
        self.blocks, self.log = [], []
        monkeypatch.setattr(_cuda, "holds", lambda tensor: True)
        monkeypatch.setattr(_cuda, "pinned_bytes", self._pinned_bytes)
        monkeypatch.setattr(_cuda, "SideStream", lambda device: _DeferredStream(self))
        monkeypatch.setattr(_arrays, "on_host", self._on_host)

    def is_pinned(self, tensor):
        return any(0 <= tensor.data_ptr() - block.data_ptr() < len(block) for block in self.blocks)

    def traffic(self, action):
        """What `action` adds to the log."""
        start = len(self.log)
        action()
        return self.log[start:]

    def _pinned_bytes(self, count):
        self.blocks.append(block := torch.full([count], 255, dtype=torch.uint8))
        return block

    def _on_host(self, tensor):
        self.log.append("plain")
        return tensor.detach().clone(memory_format=torch.contiguous_format)


class _DeferredStream:
    def __init__(self, device):
        self._device, self._queued = device, []

    def start(self, copies):
        self._queued += copies

    def wait(self):
        queued, self._queued = self._queued, []
        for target, source in queued:
            self._device.log.append("down" if self._device.is_pinned(target) else "up")
            target.copy_(source)
        self._device.log.append("wait")
