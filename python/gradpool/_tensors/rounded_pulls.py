"""Pulls that carry a model's changes as "int8" or "int4": the server's end, and a client's.

cpp/compression/rounded_model.h explains the scheme.
"""

import contextlib
import secrets
from collections.abc import Callable
from typing import Annotated

import msgspec
import numpy as np

from .. import _native
from .._base.checks import LARGEST_ID
from .._native import Pinned, Tensors
from ..errors import ProtocolError
from .arrays import Array
from .compression import Encoding, bytes_layout
from .layout import Indices, Layout

_Count = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_ID)]


class Progress(msgspec.Struct, array_like=True):
    """How far a copy of the rounded model has come in some tensors."""

    history: _Count  # names the server's copy; 0 is none
    moves: list[_Count]  # of each tensor


class CatchUp(msgspec.Struct, array_like=True):
    """What a payload of changes holds."""

    reached: Progress
    sent: bytes  # for each tensor: how many moves, or 255 for the whole tensor


class RoundedCopies:
    """A server's rounded copies of its model: one for each encoding that has been pulled.

    They are a cache, which is neither saved nor journalled. Thread-safe.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._copies: dict[str, _native.RoundedModel] = {}

    @property
    def nbytes(self) -> int:
        return sum(copy.resident_bytes for copy in list(self._copies.values()))

    def note_round(self, version: int, written_at: Array) -> None:
        """Says that the round which made `version` held only some tensors.

        `written_at` has that version for each of them.
        """
        if self._copies:
            with contextlib.suppress(MemoryError):  # without the note, pulls only carry more
                indices = np.flatnonzero(written_at == version).tolist()
                for copy in list(self._copies.values()):
                    copy.note_round(version, indices)

    def pull(
        self, encoding: Encoding, held: Progress | None, pin: Callable[[], Pinned]
    ) -> tuple[int, CatchUp, Tensors]:
        """The version, plan and payload that bring a client up to the tensors that `pin` gives."""
        copy = self._copies.get(encoding.kind)
        if copy is None:
            history = 1 + secrets.randbelow(2**62)
            made = _native.RoundedModel(self._layout.native, encoding.codec(), history)
            copy = self._copies.setdefault(encoding.kind, made)
        held = held or Progress(0, [])
        while True:  # again if another client's pull of a later version gets there first
            pinned = pin()
            if (found := copy.pull(pinned, pinned.version, held.history, held.moves)) is not None:
                history, moves, sent, payload = found
                tensors = bytes_layout(payload.size).read([payload], "{}")
                return pinned.version, CatchUp(Progress(history, moves), sent), tensors


class ChangeReceiver:
    """A client's replica of one server's rounded copy. Callers get copies, which they may edit."""

    def __init__(self, layout: Layout, encoding: Encoding) -> None:
        self._replica = _native.RoundedReplica(layout.native, encoding.codec())

    def progress(self, indices: Indices) -> Progress:
        return Progress(*self._replica.progress(indices))

    def receive(
        self, catch_up: CatchUp | None, target: Tensors, read: Callable[[Layout, Tensors], None]
    ) -> bool:
        """Has `read` fill a payload, and writes the tensors that result to `target`.

        Returns False, with nothing written, if the replica has moved since the request was made.
        """
        if catch_up is None:
            raise ProtocolError("the server did not answer a pull of changes with changes")
        plan = _native.CatchUp(catch_up.reached.history, catch_up.reached.moves, catch_up.sent)
        try:
            layout = bytes_layout(self._replica.payload_bytes(target.indices, plan))
        except ValueError as error:
            raise ProtocolError(f"the server sent {error}") from None
        payload = layout.native.empty(None)
        read(layout, payload)
        return self._replica.apply(plan, payload, target)
