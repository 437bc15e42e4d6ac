"""A choice of some of a model's tensors, in forms that are cheap to compare and to send."""

import functools
from collections.abc import Iterable

import numpy as np

from .._tensors.layout import Indices


class Subset:
    """Some of a layout's tensors. Immutable, and cached, since a step usually repeats the last.

    Attributes:
        members: The tensors' indices.
        indices: The same as layouts take them: increasing, or None for all.
        mask: One bit for each of the layout's tensors, for messages.
    """

    __slots__ = ("indices", "mask", "members")

    def __init__(self, flags: bytes) -> None:
        chosen = [index for index, flag in enumerate(flags) if flag]
        self.members = frozenset(chosen)
        self.indices: Indices = None if len(chosen) == len(flags) else chosen
        self.mask = np.packbits(np.frombuffer(flags, np.uint8)).tobytes()

    @staticmethod
    @functools.lru_cache(maxsize=32)
    def flagged(flags: bytes) -> "Subset":
        """The tensors whose byte in `flags` is not zero."""
        return Subset(flags)

    @staticmethod
    def of(count: int, members: Iterable[int]) -> "Subset":
        """Some of `count` tensors, by index."""
        flags = bytearray(count)
        for index in members:
            flags[index] = 1
        return Subset.flagged(bytes(flags))

    @staticmethod
    def union(count: int, masks: Iterable[bytes]) -> "Subset":
        """Those of `count` tensors that are in any of the masks."""
        bits = np.bitwise_or.reduce([np.frombuffer(mask, np.uint8) for mask in masks])
        return Subset.flagged(np.unpackbits(bits, count=count).tobytes())
