"""Checks that the ranks' optimizers step the same parameters, from the same values.

Under the collective strategies nothing but the gradients travels, so ranks that differ in either
would drift apart unnoticed.
"""

from collections.abc import Iterable

import msgspec

from ..._base.wording import quoted
from ..._training.edits import changed
from ..._training.replica import copy_from, differing, edited_differently
from ..._training.roll_call import RollCall, Team
from ...errors import TensorMismatchError
from .._model.fingerprint import Moments, alike, moments
from .replica import TorchReplica

# Elements in each step. A table has fewer, since its step should cost only its rows.
_PROBED, _PROBED_OF_TABLE = 1 << 18, 1 << 12

Probe = tuple[int, Moments]  # a parameter, and a summary of a part of it


class DriftCheck:
    """Remembers what the ranks last found equal, so that a step compares only what has changed."""

    def __init__(self, team: Team, replica: TorchReplica) -> None:
        self._team = team
        self._replica = replica
        self._own = replica.optimized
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

    def probe(self, turn: int) -> Probe | None:
        """Looks at each part of each parameter in turn.

        That finds in time what `suspects` cannot: a small edit through `.data`, or an optimizer
        whose step depends on the rank.
        """
        if self._team.size == 1 or not (indices := list(self._own.parameters)):
            return None
        sweep, position = divmod(turn, len(indices))
        parameter = self._own.parameters[indices[position]].detach()
        most = _PROBED_OF_TABLE if indices[position] in (self._replica.tables or ()) else _PROBED
        if parameter.numel() > most:
            rows = max(most * len(parameter) // parameter.numel(), 1)
            parameter = parameter[sweep % -(-len(parameter) // rows) * rows :][:rows]
        return indices[position], moments(parameter) if parameter.is_floating_point() else None

    def unlike(self, probes: list[Probe | None]) -> list[int]:
        """The parameter, if the ranks' probes of it differ."""
        if (first := probes[0]) is None:
            return []
        index, dtype = first[0], self._replica.parameters[first[0]].dtype
        others = [each[1] for each in probes if each is not None and each[0] == index]
        return [] if all(alike(first[1], each, dtype) for each in others) else [index]

    def groups(self) -> bytes:
        """Which group each tensor is in, encoded."""
        indices = range(len(self._replica.layout))
        return msgspec.msgpack.encode(list(map(self._own.group_of.get, indices)))

    def compare(self, suspects: Iterable[int] = (), *, everyone: bool = False) -> None:
        """Raises on all ranks unless they have the same groups, and values of the `suspects`."""
        names = self._replica.layout.names
        with RollCall(self._team, "the comparison of groups", everyone=everyone) as roll:
            roll.note = self.groups()
        (lowest, first), *others = ((r, msgspec.msgpack.decode(n)) for r, n in roll.notes.items())
        for rank, positions in others:
            for name, ours, theirs in zip(names, first, positions, strict=True):
                if ours != theirs:
                    raise TensorMismatchError(
                        f"parameter {quoted(name)} is in {_group(theirs)} of rank {rank}'s "
                        f"optimizer, but in {_group(ours)} of rank {lowest}'s"
                    )
        unequal = differing(self._team, self._replica, sorted(suspects), everyone=everyone)
        if unequal and not self._team.has_newcomer:
            raise edited_differently(self._replica.layout, unequal)
        copy_from(self._team, self._replica, unequal, 0)
        self.remember()

    def _fingerprints_now(self) -> dict[int, object]:
        return self._replica.fingerprints(list(self._own.parameters)) if self._team.size > 1 else {}


def _group(position: int | None) -> str:
    return "no group" if position is None else f"group {position}"
