"""How gradients are grouped into buckets for overlap."""

from collections.abc import Sequence

from ..._tensors.layout import Layout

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
