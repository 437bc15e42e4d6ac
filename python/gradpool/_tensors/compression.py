"""Compressed contributions and pulls. The formats are in cpp/compression/codec.h."""

import dataclasses
import functools
from typing import Literal, TypeAlias

import msgspec

from .. import _native
from .._base import checks
from .._base.wording import quoted
from .._native import Tensors
from ..errors import ProtocolError
from .layout import Indices, Layout, Spec

_KINDS = ("fp16", "bf16", "int8", "topk")  # in the order of Codec::Kind


@dataclasses.dataclass(frozen=True)
class TopK:
    """Sends the `ceil(fraction * n)` largest magnitudes of each tensor, and owes the rest."""

    fraction: float

    def __post_init__(self) -> None:
        fraction = checks.number("TopK's fraction", self.fraction, above=0, at_most=1)
        object.__setattr__(self, "fraction", fraction)


Compression: TypeAlias = Literal["fp16", "bf16", "int8"] | TopK | None
PullCompression: TypeAlias = Literal["fp16", "bf16"] | None


class Encoding(msgspec.Struct, frozen=True, array_like=True):
    kind: str
    fraction: float = 1.0

    def payload_layout(self, layout: Layout, indices: Indices) -> Layout:
        """The layout of these tensors once encoded: one array of bytes."""
        return _bytes_layout(_codec(self).payload_bytes(layout.native, indices))

    def encode(self, source: Tensors, payload: Tensors) -> None:
        """Without error feedback, so for the half encodings only."""
        _codec(self).encode(source, payload, None, None)

    def decode(self, payload: Tensors, target: Tensors) -> None:
        if not _codec(self).decode(payload, target):
            raise ProtocolError("a top-k payload has positions out of order or outside its tensor")


def push_encoding(compression: object) -> Encoding | None:
    """What a `compression` argument means."""
    if isinstance(compression, TopK):
        return Encoding("topk", compression.fraction)
    return _named("compression", compression, _KINDS[:3], "'fp16', 'bf16', 'int8' or gp.TopK(f)")


def pull_encoding(compression: object) -> Encoding | None:
    """What a `pull_compression` argument means."""
    return _named("pull_compression", compression, _KINDS[:2], "'fp16' or 'bf16'")


class Compressor:
    """Encodes one worker's gradients, and adds what each push left out to the next.

    `encode` writes the new residual beside the old one, and `accept` makes it current, so a refused
    push leaves no trace.
    """

    def __init__(self, layout: Layout, encoding: Encoding) -> None:
        self._layout = layout
        self._encoding = encoding
        self._wide = Layout(
            Spec(spec.name, spec.wide_dtype, (0,) if spec.buffer else spec.shape)
            for spec in layout.specs
        )
        self._residual = self._wide.zeros()
        self._next = self._wide.zeros()
        self._offered: list[int] | range = []

    def encode(self, gradients: Tensors) -> Tensors:
        indices = gradients.indices
        payload = self._encoding.payload_layout(self._layout, indices).native.empty(None)
        before = self._wide.read(self._residual, "residual {}")
        after = self._wide.write(self._next, "residual {}").tensors
        self._offered = []
        _codec(self._encoding).encode(gradients, payload, before, after)
        self._offered = range(len(self._layout)) if indices is None else indices
        return payload

    def accept(self) -> None:
        """The last encoded push counted."""
        residual, spare = self._residual.copy(), self._next.copy()
        for index in self._offered:
            residual[index], spare[index] = spare[index], residual[index]
        self._residual, self._next, self._offered = residual, spare, []  # at once, for Ctrl-C


def _named(argument: str, value: object, kinds: tuple[str, ...], choices: str) -> Encoding | None:
    if value is None:
        return None
    if not isinstance(value, str) or value not in kinds:
        raise ValueError(f"{argument} must be None, {choices}, not {quoted(value)}")
    return Encoding(value)


@functools.lru_cache(maxsize=16)
def _codec(encoding: Encoding) -> _native.Codec:
    if encoding.kind not in _KINDS:
        raise ProtocolError(f"unknown encoding {quoted(encoding.kind)}")
    return _native.Codec(_KINDS.index(encoding.kind), encoding.fraction)


@functools.lru_cache(maxsize=16)
def _bytes_layout(size: int) -> Layout:
    return Layout([Spec("payload", "uint8", (size,), buffer=True)])
