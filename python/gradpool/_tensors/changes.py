"""Transfers of changes: a receiver says what it holds of a sender's copy, and is sent the rest.

Pulls in "int8", "int4" and "lossless" work so, and "lossless" submissions do in the other
direction. cpp/compression/catch_up.h leads to the schemes.
"""

import itertools
import secrets
import threading
from collections.abc import Callable
from typing import Annotated

import msgspec

from .. import _native
from .._base import limits
from .._base.checks import LARGEST_ID
from .._native import Tensors
from ..errors import GradpoolError, ProtocolError
from .compression import LOSSLESS, Encoding, bytes_layout
from .layout import Indices, Layout

_Count = Annotated[int, msgspec.Meta(ge=0, le=LARGEST_ID)]
_PerTensor = Annotated[list[_Count], msgspec.Meta(max_length=limits.TENSORS)]

MOST_SUBMITTERS = 2  # whose last parameters a server keeps


class HeldMoves(msgspec.Struct, array_like=True):
    """How many of the numbered changes, or *moves*, of some tensors a replica has applied."""

    history: _Count  # names the sender's copy; 0 is none
    moves: _PerTensor  # of each tensor


class CatchUp(msgspec.Struct, array_like=True):
    """What a payload of changes holds."""

    reached: HeldMoves
    sent: bytes  # for each tensor: how many moves, or 255 for the whole tensor
    sizes: _PerTensor = []  # of each tensor's part, if it is lossless

    def payload_layout(self, model: Layout) -> Layout:
        """That of a lossless payload for a whole model."""
        if (size := sum(self.sizes)) > model.nbytes:
            raise ProtocolError(f"changes of {size} bytes are larger than the model")
        return bytes_layout(size)


class MissingBaseError(GradpoolError):
    """A server lacks what a submission's changes apply to. Its client then sends it whole."""


def new_history() -> int:
    return 1 + secrets.randbelow(2**62)


def changes_for(
    held: HeldMoves | None,
    copy: _native.RoundedModel | _native.LosslessModel,
    tensors: Tensors,
    version: int,
) -> tuple[CatchUp, Tensors] | None:
    """Moves a copy to `tensors`, and gives the plan and the payload for a receiver with `held`.

    A rounded copy gives None if it is already past this `version`.
    """
    held = held or HeldMoves(0, [])
    if (found := copy.pull(tensors, version, held.history, held.moves)) is None:
        return None
    history, moves, sent, sizes, payload = found
    plan = CatchUp(HeldMoves(history, moves), sent, sizes)
    return plan, bytes_layout(payload.size).read([payload], "{}")


class ChangeReceiver:
    """A replica of a sender's copy. Callers get copies of it, which they may edit."""

    def __init__(self, layout: Layout, encoding: Encoding) -> None:
        self.nbytes = layout.nbytes
        self._replica = (
            _native.LosslessReplica(layout.native)
            if encoding == LOSSLESS
            else _native.RoundedReplica(layout.native, encoding.codec())
        )

    def held(self, indices: Indices) -> HeldMoves:
        return HeldMoves(*self._replica.progress(indices))

    def receive(
        self, catch_up: CatchUp | None, target: Tensors, read: Callable[[Layout], Tensors]
    ) -> bool:
        """Has `read` fetch a payload of the given layout, and writes the result to `target`.

        Returns False, with nothing written, if the replica is not where the changes start.
        """
        if catch_up is None:
            raise ProtocolError("the server did not answer a pull of changes with changes")
        reached = catch_up.reached
        plan = _native.CatchUp(reached.history, reached.moves, catch_up.sent, catch_up.sizes)
        try:
            payload = read(bytes_layout(self._replica.payload_bytes(target.indices, plan)))
            return self._replica.apply(plan, payload, target)
        except ValueError as error:
            raise ProtocolError(f"a payload holds {error}") from None


class ChangeSender:
    """A client's end of lossless submissions.

    Attributes:
        held: What the server is believed to hold. A wrong belief only costs a second attempt.
    """

    def __init__(self, layout: Layout) -> None:
        self.held: HeldMoves | None = None
        self._copy = _native.LosslessModel(layout.native, new_history())
        self._numbers = itertools.count()

    def encode(self, parameters: Tensors) -> tuple[CatchUp, Tensors]:
        changes = changes_for(self.held, self._copy, parameters, next(self._numbers))
        assert changes is not None
        return changes


class Submitters:
    """A server's end of lossless submissions: the last parameters of a few nodes. Thread-safe.

    Their number is fixed, so that memory does not grow with the clients. The others send whole
    tensors. A node loses its place only to one that has submitted twice while it did not.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # since a signal handler may use the server
        self._kept: dict[int, tuple[int, ChangeReceiver]] = {}  # with the round that it last joined

    @property
    def nbytes(self) -> int:
        return sum(receiver.nbytes for _, receiver in list(self._kept.values()))

    def keeps(self, node: int | None) -> bool:
        return node in self._kept

    def receiver(self, node: int, layout: Layout, last_round: int, round: int) -> ChangeReceiver:
        """What decodes a node's submission to a `round`. It is a new one, unless it was kept."""
        with self._lock:
            known = self._kept.pop(node, None)
            receiver = known[1] if known else ChangeReceiver(layout, LOSSLESS)
            if len(self._kept) >= MOST_SUBMITTERS:
                last, idlest = min((last, each) for each, (last, _) in self._kept.items())
                if last < last_round:
                    del self._kept[idlest]
            if len(self._kept) < MOST_SUBMITTERS:
                self._kept[node] = round, receiver
        return receiver
