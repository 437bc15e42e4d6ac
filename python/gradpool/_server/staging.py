"""Reused memory for contributions that the server has to hold."""

import threading
from time import monotonic

from .._base.drop_watch import DropWatch
from .._native import Region
from .._tensors.layout import Indices, Layout
from .machine.payloads import Staged

_POOLED_BYTES = 64 << 10  # anything smaller is cheaper to allocate afresh


class Staging:
    """Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # since a signal handler may use the server
        self._loans = DropWatch[Region]()
        self._free: list[tuple[Region, float]] = []  # with when each came back, oldest first

    def take(self, layout: Layout, indices: Indices) -> Staged:
        """Room for some tensors in their packed form. It holds whatever it held before."""
        size = layout.native.packed_bytes(indices)
        if size < _POOLED_BYTES:
            return Staged(layout.native.packed(bytearray(size), indices))
        with self._lock:
            self._collect()
            free, self._free = self._free, []  # out of a signal handler's reach
            for position in reversed(range(len(free))):
                if size <= free[position][0].size <= 2 * size:
                    region = free.pop(position)[0]
                    break
            else:
                # Sizes that are no longer asked for must not pile up.
                del free[:-4]
                region = Region.allocate(size)
            self._free = free + self._free
        return Staged(layout.native.packed(region, indices), self._loans.lend(region))

    def trim(self, idle_seconds: float) -> None:
        """Frees what has lain unused that long, except the last region to come back."""
        cutoff = monotonic() - idle_seconds
        with self._lock:
            self._collect()
            self._free = [entry for entry in self._free[:-1] if entry[1] > cutoff] + self._free[-1:]

    @property
    def free_bytes(self) -> int:
        with self._lock:
            self._collect()
            return sum(region.resident_bytes() for region, _ in self._free)

    def _collect(self) -> None:
        self._free += [(region, monotonic()) for region in self._loans.collect()]
