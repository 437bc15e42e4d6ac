"""Checks that the ranks' optimizers step the same parameters, from the same values.

Under the collective strategies nothing but the gradients travels, so ranks that differ in either
would drift apart unnoticed.
"""

from collections.abc import Iterable

import msgspec

from .._base.wording import quoted
from .._training.edits import changed
from .._training.replica import copy_from, differing, edited_differently
from .._training.team import RollCall, Team
from ..errors import TensorMismatchError
from ._inventory import OptimizerInventory
from ._module import ModuleReplica


class OptimizerComparison:
    """Remembers what the ranks last found equal, so that a step compares only what has changed."""

    def __init__(self, team: Team, replica: ModuleReplica, own: OptimizerInventory) -> None:
        self._team = team
        self._replica = replica
        self._own = own
        self.remember()

    def remember(self) -> None:
        """Takes the groups, and their parameters' values, as equal on all ranks."""
        self._group_of, self._fingerprints = self._own.group_of, self._fingerprints_now()

    def suspects(self) -> list[int] | None:
        """The parameters that are new in the optimizer, or have been edited.

        None if there are none and the groups are as they were, so that there is nothing to compare.
        """
        edited = changed(self._fingerprints, self._fingerprints_now())
        return edited if edited or self._own.group_of is not self._group_of else None

    def compare(self, suspects: Iterable[int] = (), *, everyone: bool = False) -> None:
        """Raises on all ranks unless they have the same groups, and values of the `suspects`."""
        names = self._replica.layout.names
        with RollCall(self._team, "the comparison of groups", everyone=everyone) as roll:
            roll.note = msgspec.msgpack.encode(list(map(self._own.group_of.get, range(len(names)))))
        (lowest, first), *others = ((r, msgspec.msgpack.decode(n)) for r, n in roll.notes.items())
        for rank, positions in others:
            for name, ours, theirs in zip(names, first, positions, strict=True):
                if ours != theirs:
                    raise TensorMismatchError(
                        f"parameter {quoted(name)} is in {_group(theirs)} of rank {rank}'s "
                        f"optimizer, but in {_group(ours)} of rank {lowest}'s"
                    )
        unequal = differing(self._team, self._replica, sorted(suspects), everyone=everyone)
        if unequal and not self._team.regrouped:
            raise edited_differently(self._replica.layout, unequal)
        copy_from(self._team, self._replica, unequal, 0)
        self.remember()

    def _fingerprints_now(self) -> dict[int, object]:
        return self._replica.fingerprints(list(self._own.parameters)) if self._team.size > 1 else {}


def _group(position: int | None) -> str:
    return "no group" if position is None else f"group {position}"
