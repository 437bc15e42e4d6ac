"""What one node gives to a round."""

from collections.abc import Sequence

import msgspec

from .._native import Tensors
from .._protocol.messages import Kind, PushId, SyncNote
from .._protocol.settings import Staleness
from .._tensors.layout import Indices
from .._tensors.rows import TableRows
from .._update.optimizers import OptimizerMap
from ..errors import StaleUpdateError
from .staging import Staged
from .write_history import WriteHistory


class Contribution(msgspec.Struct, eq=False):
    """A node's gradients or parameters, with what it said about them."""

    node: int
    kind: Kind
    tensors: Tensors | None  # None once they are part of the running sum
    weight: float | None = None  # None stands for the node's own, until acceptance fills it in
    base: int | None = None  # the version that it was computed on
    optimizers: OptimizerMap | None = None  # for this step alone
    policy: Staleness | None = None  # for this contribution alone
    push_id: PushId | None = None
    compressed: bool = False  # on its way here

    # `borrowed` tensors lie in their sender's memory, which it may reuse once its call returns. A
    # contribution that is still pending then is copied into `staged`, memory of the server's own.
    borrowed: bool = True
    staged: Staged | None = None

    sync: SyncNote | None = None  # from a DiLoCo worker
    rows: Sequence[TableRows] = ()  # gradients beside `tensors`; never borrowed, and never summed
    journalled_at: tuple[str, int] | None = None  # the file and the offset of its entry

    # Filled in on acceptance.
    staleness: int = 0
    damping: float = 1.0
    indices: list[int] | None = None  # the tensors that it holds, whole or in rows; None is all

    def held(self) -> Indices:
        """The tensors that it holds, whole or in rows, even while `indices` lacks the tables."""
        if not self.rows:
            return self.indices
        return sorted({*(self.indices or ()), *(rows.tensor for rows in self.rows)})

    def judge_staleness(self, policy: Staleness, writes: WriteHistory, version: int) -> None:
        """Sets the staleness and the damping, or raises if the server's `policy` refuses it."""
        limit, factor, exponent = policy.limit, policy.factor, policy.exponent
        if self.base is None and limit is not None:
            raise StaleUpdateError(
                f"worker {self.node} gave no base version, which a server with a staleness limit "
                "needs; pull first, or pass base_version="
            )
        if (own := self.policy) is not None:
            factor, exponent = own.factor, own.exponent or exponent
            if own.limit is not None and (limit is None or own.limit < limit):
                limit = own.limit
        staleness = 0
        if self.base is not None and self.base != version:
            staleness = writes.rounds_since(self.base, self.held())
        if staleness < 0 or (limit is not None and staleness > limit):
            fault = (
                "is in the future" if staleness < 0 else f"is past the staleness limit of {limit}"
            )
            raise StaleUpdateError(
                f"worker {self.node} computed on version {self.base}, which {fault}: the server is "
                f"at version {version}; pull, then go on"
            )
        if staleness:
            self.staleness = staleness
            self.damping = factor**staleness * (1.0 + staleness) ** -exponent

    def keep(self, check: bool = False) -> int | None:
        """Copies borrowed tensors into `staged`. With `check`, returns the first non-finite."""
        assert self.tensors is not None and self.staged is not None
        refused = self.tensors.copy_to(self.staged.tensors, check)
        self.tensors, self.borrowed = self.staged.tensors, False
        return refused

    def let_go(self) -> None:
        """Frees tensors that have been summed, though their sender may wait long for the round."""
        self.tensors, self.borrowed = None, False
        if self.staged is not None:
            self.staged.release()
