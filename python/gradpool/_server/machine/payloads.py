"""The tensors that go with records. The machine reads their values, and the caller places them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import msgspec

from ..._native import Tensors
from ..._tensors.arrays import Array
from ..._tensors.rows import TableRows
from ..._update.stepper import Stepper
from .records import Contribution


class Staged:
    """Writable tensors in the server's memory, which goes back to its pool with this object."""

    __slots__ = ("_loan", "tensors")

    def __init__(self, tensors: Tensors, loan: object = None) -> None:
        self.tensors = tensors
        self._loan = loan

    def release(self) -> None:
        """Gives the memory back now. The tensors must not be used again."""
        self._loan = None


class PushedTensors(msgspec.Struct, eq=False):
    """A contribution's tensors, and where they lie."""

    tensors: Tensors | None  # None once they are part of the running sum
    rows: Sequence[TableRows] = ()  # never borrowed, and never summed
    # `borrowed` tensors lie in their sender's memory, which it may reuse once its call returns.
    # Those that are still pending then are copied into `staged`.
    borrowed: bool = False
    staged: Staged | None = None
    read_back: Callable[[], Array] | None = None  # gives their bytes from the journal

    @property
    def nbytes(self) -> int:
        whole = 0 if self.tensors is None else self.tensors.nbytes
        return whole + sum(each.values.nbytes for each in self.rows)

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


class Replacement(NamedTuple):
    """Other values for the model, and the optimizer state that goes with them."""

    values: Tensors
    stepper: Stepper


Push: TypeAlias = tuple[Contribution, PushedTensors]
