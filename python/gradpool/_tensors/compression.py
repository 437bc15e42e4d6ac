"""Compressed contributions and pulls. The formats are in cpp/compression/codec.h."""

import dataclasses
import functools
import math
from typing import Literal, TypeAlias

import msgspec

from .. import _native
from .._base import checks
from .._base.wording import quoted
from .._native import Tensors
from ..errors import ProtocolError
from .layout import Indices, Layout, Spec

_KINDS = ("fp16", "bf16", "int8", "topk", "int4")  # in the order of Codec::Kind
_NAMED = tuple(kind for kind in _KINDS if kind != "topk")  # those that a user gives as a string


@dataclasses.dataclass(frozen=True)
class TopK:
    """Sends the `ceil(fraction * n)` largest magnitudes of each tensor, with error feedback."""

    fraction: float

    def __post_init__(self) -> None:
        fraction = checks.number("TopK's fraction", self.fraction, above=0, at_most=1)
        object.__setattr__(self, "fraction", fraction)


Compression: TypeAlias = Literal["fp16", "bf16", "int8", "int4"] | TopK | None
PullCompression: TypeAlias = Literal["fp16", "bf16", "int8", "int4"] | None


class Encoding(msgspec.Struct, frozen=True, array_like=True):
    """How a payload is compressed, as it is named in a message."""

    kind: str
    fraction: float = 1.0  # for top-k

    @property
    def pulls_changes(self) -> bool:
        """Whether a pull in this encoding carries changes (see rounded_pulls.py), not values."""
        return self.kind in ("int8", "int4")

    def codec(self) -> _native.Codec:
        return _codec(self)

    def payload_layout(self, layout: Layout, indices: Indices) -> Layout:
        """The layout of these tensors once encoded: one array of bytes."""
        return bytes_layout(_codec(self).payload_bytes(layout.native, indices))

    def encode(
        self,
        source: Tensors,
        payload: Tensors,
        before: Tensors | None = None,
        after: Tensors | None = None,
        spike: float = math.inf,
    ) -> None:
        """The last three are a `Codec::Residual`, which only the half encodings can do without."""
        _codec(self).encode(source, payload, before, after, spike)

    def decode(self, payload: Tensors, target: Tensors) -> None:
        if not _codec(self).decode(payload, target):
            raise ProtocolError("a top-k payload has positions out of order or outside its tensor")


def push_encoding(compression: object) -> Encoding | None:
    """What a `compression` argument means."""
    if isinstance(compression, TopK):
        return Encoding("topk", compression.fraction)
    return _named("compression", compression, "'fp16', 'bf16', 'int8', 'int4' or gp.TopK(f)")


def pull_encoding(compression: object) -> Encoding | None:
    """What a `pull_compression` argument means."""
    return _named("pull_compression", compression, "'fp16', 'bf16', 'int8' or 'int4'")


def _named(argument: str, value: object, choices: str) -> Encoding | None:
    if value is None:
        return None
    if not isinstance(value, str) or value not in _NAMED:
        raise ValueError(f"{argument} must be None, {choices}, not {quoted(value)}")
    return Encoding(value)


@functools.lru_cache(maxsize=16)
def _codec(encoding: Encoding) -> _native.Codec:
    if encoding.kind not in _KINDS:
        raise ProtocolError(f"unknown encoding {quoted(encoding.kind)}")
    return _native.Codec(_KINDS.index(encoding.kind), encoding.fraction)


@functools.lru_cache(maxsize=16)
def bytes_layout(size: int) -> Layout:
    """The layout of a payload: one array of bytes."""
    return Layout([Spec("payload", "uint8", (size,), buffer=True)])
