"""Checks that the ranks' optimizers step the same parameters, from the same values.

Under the collective strategies nothing but the gradients travels, so ranks that differ in either
would drift apart unnoticed.
"""

from collections.abc import Iterable

import msgspec
import torch

from .._base.wording import listed, quoted
from .._training.replica import differing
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
        """Takes the groups, and where their parameters lie in memory, as equal on all ranks."""
        self._group_of, self._addresses = self._own.group_of, self._addresses_now()

    def suspects(self) -> list[int] | None:
        """The parameters that are new in the optimizer, or whose memory has been swapped.

        None if there are none and the groups are as they were, so that there is nothing to compare.
        """
        now = self._addresses_now()
        if self._own.group_of is self._group_of and now == self._addresses:
            return None
        return [index for index, address in now.items() if self._addresses.get(index) != address]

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
        if unequal := differing(self._team, self._replica, sorted(suspects), everyone=everyone):
            raise TensorMismatchError(
                f"the ranks' values of {listed([names[i] for i in unequal])} differ, after being "
                "swapped or added to the optimizer; call join() on every rank to make them equal"
            )
        self.remember()

    def _addresses_now(self) -> dict[int, int]:
        parameters = self._own.parameters
        return dict(zip(parameters, map(torch.Tensor.data_ptr, parameters.values()), strict=True))


def _group(position: int | None) -> str:
    return "no group" if position is None else f"group {position}"
