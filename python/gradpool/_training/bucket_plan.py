"""How gradients are grouped into buckets for overlap, and when each bucket can be sent."""

from collections.abc import Sequence

from .._tensors.layout import Layout

# The step ends a bucket's time after the link has gone idle or the last gradient has come, so
# buckets should be many. But each costs a few round trips, and some Python.
_BUCKETS = 32
LEAST_BUCKET_BYTES = 256 << 10
_MOST_BUCKET_BYTES = 16 << 20
_BYTES_A_SECOND = 100e6  # assumed, to judge how much a bucket must hold to be worth its latency


def cut_into_buckets(layout: Layout, order: Sequence[int], latency: float) -> list[list[int]]:
    """Groups tensors that become ready in `order`, on links with a `latency` in seconds.

    It fills the last bucket first, so that only small tensors share the one that nothing can hide.
    """
    sizes = {index: layout.native.packed_bytes([index]) for index in order}
    wanted = max(sum(sizes.values()) / _BUCKETS, LEAST_BUCKET_BYTES, latency * _BYTES_A_SECOND)
    buckets: list[list[int]] = []
    room = 0.0
    for index in reversed(order):
        if room <= 0:
            buckets.append([])
            room = min(wanted, _MOST_BUCKET_BYTES)
        buckets[-1].append(index)
        room -= sizes[index]
    return buckets[::-1]


class Readiness:
    """Guesses that a gradient is final once it has grown as often as in the last step.

    That follows accumulation over several backward passes, and parameters that are never used. A
    wrong guess only costs time.

    Attributes:
        counts: How often each gradient has grown in this step, in the order of their last growth.
    """

    def __init__(self) -> None:
        self.counts: dict[int, int] = {}
        self._expected: dict[int, int] | None = None
        self._bucket_of: dict[int, int] = {}
        self._lacking: list[int] = []  # how many of each bucket's gradients are still to come

    def begin_step(self, buckets: Sequence[Sequence[int]]) -> None:
        """Takes the step that has ended, if it had a backward pass, for the pattern of the next."""
        if self.counts:
            self._expected = self.counts
        self.counts = {}
        expected = self._expected
        self._bucket_of = {
            index: position
            for position, bucket in enumerate(buckets)
            for index in bucket
            if expected is None or index in expected
        }
        self._lacking = [0] * len(buckets)
        for position in self._bucket_of.values():
            self._lacking[position] += 1

    def count(self, index: int) -> None:
        """Notes that a backward pass has added to a gradient."""
        count = self.counts[index] = self.counts.pop(index, 0) + 1
        if index in self._bucket_of and count == (self._expected or {}).get(index, 1):
            self._lacking[self._bucket_of[index]] -= 1

    def is_ready(self, position: int) -> bool:
        return not self._lacking[position]
