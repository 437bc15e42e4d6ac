"""Payloads as lists of flat byte buffers: cutting and copying them at any byte."""

import dataclasses
import hashlib
from collections.abc import Sequence

LARGE_BYTES = 1 << 20  # a payload of this size takes turns on a server, and resumes if it is cut


@dataclasses.dataclass(eq=False, kw_only=True)
class Passage:
    """How far a large payload has come, on either side and either way.

    A `Connection` that is given one leaves out the bytes that are `done`, and counts the rest as it
    moves them. So a transfer resumes by being given to the next connection.
    """

    size: int
    done: int = 0  # bytes received, or handed to the kernel

    def advance(self, count: int) -> None:
        self.done += count

    @property
    def reached(self) -> str:
        return f"{self.done / 1e6:.1f} of {self.size / 1e6:.1f} MB"


def after(segments: Sequence[memoryview], offset: int) -> list[memoryview]:
    """The bytes from `offset` on."""
    for position, segment in enumerate(segments):
        if offset < len(segment):
            return [memoryview(segment)[offset:], *segments[position + 1 :]]
        offset -= len(segment)
    return []


def digest(segments: Sequence[memoryview], count: int) -> bytes:
    """A fingerprint of the first `count` bytes."""
    total = hashlib.sha256()
    for segment in segments:
        part = memoryview(segment)[:count]
        total.update(part)
        count -= len(part)
    return total.digest()


def copy_prefix(source: Sequence[memoryview], target: Sequence[memoryview], count: int) -> None:
    """Copies the first `count` bytes, however each side is cut into buffers."""
    sources, rest = iter(source), memoryview(b"")
    for segment in target:
        room = memoryview(segment)[:count]
        count -= len(room)
        while len(room):
            rest = rest if len(rest) else memoryview(next(sources))
            size = min(len(room), len(rest))
            room[:size] = rest[:size]
            room, rest = room[size:], rest[size:]
