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

_KINDS = ("fp16", "bf16", "int8", "topk", "int4", "sparseloco")  # in the order of Codec::Kind
_NAMED = ("fp16", "bf16", "int8", "int4", "lossless")  # those that a user gives as a string


@dataclasses.dataclass(frozen=True)
class TopK:
    """Sends the `ceil(fraction * n)` largest magnitudes of each tensor, with error feedback."""

    fraction: float

    def __post_init__(self) -> None:
        fraction = checks.number("TopK's fraction", self.fraction, above=0, at_most=1)
        object.__setattr__(self, "fraction", fraction)


@dataclasses.dataclass(frozen=True)
class SparseLoCo:
    """Sends a few of each block's values in two bits each (Sarfi and others, 2025).

    With e the residual and g the gradient, e = decay * e + g. The largest `density` of each block
    of 4,096 elements of e then travel, and e loses what was sent. They fall into four bins, by sign
    and by whether their magnitude is above their mean one, and each arrives as its bin's mean. At
    the default density a push has 1/170 of float32's bytes.

    The residual does the work of momentum. So under `DiLoCo` the default outer optimizer has none,
    and pulls are "lossless" by default, since a round then changes few of the parameters.
    """

    density: float = 1 / 64
    decay: float = 0.95

    def __post_init__(self) -> None:
        density = checks.number("SparseLoCo's density", self.density, above=0, at_most=1)
        decay = checks.number("SparseLoCo's decay", self.decay, at_most=1)
        object.__setattr__(self, "density", density)
        object.__setattr__(self, "decay", decay)


PullCompression: TypeAlias = Literal["fp16", "bf16", "int8", "int4", "lossless"] | None
Compression: TypeAlias = PullCompression | TopK | SparseLoCo


class Encoding(msgspec.Struct, frozen=True, array_like=True):
    """How a payload is compressed, as it is named in a message."""

    kind: str
    fraction: float = 1.0  # for top-k and SparseLoCo
    decay: float = 1.0  # of the residual at each push

    @property
    def pulls_changes(self) -> bool:
        """Whether a pull in this encoding carries changes (see changes.py), not values."""
        return self.kind in ("int8", "int4", "lossless")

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
        shares: tuple[float, float] = (0.0, 1.0),
    ) -> None:
        """The last four are a `Codec::Residual`, which only the half encodings can do without."""
        _codec(self).encode(source, payload, before, after, spike, self.decay, shares)

    def decode(self, payload: Tensors, target: Tensors) -> None:
        if not _codec(self).decode(payload, target):
            raise ProtocolError("a sparse payload has positions out of order or outside its tensor")


LOSSLESS = Encoding("lossless")


def push_encoding(compression: object) -> Encoding | None:
    """What a `compression` argument means."""
    if isinstance(compression, TopK):
        return Encoding("topk", compression.fraction)
    if isinstance(compression, SparseLoCo):
        return Encoding("sparseloco", compression.density, compression.decay)
    choices = "'fp16', 'bf16', 'int8', 'int4', 'lossless', gp.TopK(f) or gp.SparseLoCo()"
    return _named("compression", compression, choices)


def pull_encoding(compression: object) -> Encoding | None:
    """What a `pull_compression` argument means."""
    return _named("pull_compression", compression, "'fp16', 'bf16', 'int8', 'int4' or 'lossless'")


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
