"""Where the tensors of an open round's contributions wait: each one whole, or in a running sum."""

import contextlib
import threading

from .. import _native
from .._tensors.layout import Layout
from .contribution import Contribution
from .staging import Staging


class HeldTensors:
    """Keeps each contribution whole until its round closes, so arrival order changes no bit."""

    accumulator = None
    nbytes = 0  # beyond the contributions' own
    decoding = contextlib.nullcontext()

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def reserve(self, new: Contribution, staging: Staging, lent: bool) -> None:
        """Finds memory for borrowed tensors, and copies them unless their sender has `lent` them.

        Memory is taken even for a loan that may never need it: nothing may fail after acceptance.
        """
        if new.borrowed:
            new.staged = staging.take(self._layout, new.indices)
            if not lent:
                new.keep()

    def add(self, new: Contribution, share: float) -> None:
        pass

    def has_added(self, position: int) -> bool:
        return True

    def release(self, added: Contribution) -> None:
        pass


class SummedTensors:
    """Adds each contribution to a sum as it comes, in memory that does not grow with the nodes."""

    def __init__(self, layout: Layout) -> None:
        self.accumulator = _native.Accumulator(layout.native)
        # Held from a compressed push's decoding until it is in the sum, or each of the workers
        # that push at once would have a decoded copy.
        self.decoding = threading.RLock()

    @property
    def nbytes(self) -> int:
        return self.accumulator.resident_bytes

    def reserve(self, new: Contribution, staging: Staging, lent: bool) -> None:
        pass

    def add(self, new: Contribution, share: float) -> None:
        assert new.tensors is not None
        self.accumulator.add(new.tensors, share, new.damping)

    def has_added(self, position: int) -> bool:
        """Whether the round's contribution at this position has reached the sum."""
        return self.accumulator.count > position

    def release(self, added: Contribution) -> None:
        added.let_go()
