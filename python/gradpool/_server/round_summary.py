"""What a new contribution is checked against, so that its cost does not grow with its round."""

from collections.abc import Reversible, Sized
from itertools import islice
from typing import Protocol

from .._tensors.layout import Indices
from .._update.optimizers import OptimizerMap
from .contribution import Contribution


class Pending(Reversible[Contribution], Sized, Protocol):
    """An open round's contributions, in the order in which they came."""


class RoundSummary:
    """The pending contributions of one round, taken together.

    It outlives the round, so it holds on to none of their memory.

    Attributes:
        version: The one that the round steps from.
        optimizers: The first that came from the lowest node that brought any.
        skips: By table that has rows, their `TableRows.skip`.
    """

    def __init__(self, version: int) -> None:
        self.version = version
        self.optimizers: OptimizerMap | None = None
        self.skips: dict[int, int] = {}
        self._deciding_node = 0
        self._held: set[int] | None = set()
        self._seen = 0

    @property
    def indices(self) -> Indices:
        """The tensors that any of them holds, whole or in rows."""
        return None if self._held is None else sorted(self._held)

    def catch_up(self, pending: Pending) -> None:
        """Takes in those that are new since the last call that ran to its end."""
        for each in reversed([*islice(reversed(pending), len(pending) - self._seen)]):
            if self.yields_to(each):
                self.optimizers, self._deciding_node = each.optimizers, each.node
            self.skips.update((rows.tensor, rows.skip) for rows in each.rows)
            if each.indices is None:
                self._held = None
            elif self._held is not None:
                self._held.update(each.indices)
        self._seen = len(pending)

    def yields_to(self, new: Contribution) -> bool:
        """Whether a contribution brings the optimizers that would then step the round."""
        is_lowest = self.optimizers is None or new.node < self._deciding_node
        return new.optimizers is not None and is_lowest
