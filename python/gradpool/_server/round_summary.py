"""What a new contribution is checked against, so that its cost does not grow with its round."""

from collections.abc import Reversible, Sized
from itertools import islice
from typing import Protocol

from .._tensors.layout import Indices
from .._tensors.rows import TableRows
from .contribution import Contribution


class Pending(Reversible[Contribution], Sized, Protocol):
    """An open round's contributions, in the order in which they came."""


class RoundSummary:
    """The pending contributions of one round, taken together.

    Attributes:
        version: The one that the round steps from.
        deciding: Of the contributions that brought optimizers, the lowest node's first.
        tables: By tensor, one of the sets of rows that were given for it.
    """

    def __init__(self, version: int) -> None:
        self.version = version
        self.deciding: Contribution | None = None
        self.tables: dict[int, TableRows] = {}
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
                self.deciding = each
            self.tables.update((rows.tensor, rows) for rows in each.rows)
            if each.indices is None:
                self._held = None
            elif self._held is not None:
                self._held.update(each.indices)
        self._seen = len(pending)

    def yields_to(self, new: Contribution) -> bool:
        """Whether a contribution brings the optimizers that would then step the round."""
        first = self.deciding
        return new.optimizers is not None and (first is None or new.node < first.node)
