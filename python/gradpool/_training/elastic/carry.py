"""The `carry` of an elastic job: the objects whose `state_dict()`s a newcomer takes."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from ..._tensors.trees import flatten


class Stateful(Protocol):
    """Something that a newcomer takes from the job, such as a scheduler or a GradScaler."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


def checked_carry(carry: Iterable[Stateful]) -> list[Stateful]:
    """Raises now for what could not be sent to a newcomer later."""
    if not isinstance(carry, Iterable) or hasattr(carry, "state_dict"):
        raise TypeError(f"carry must be a list, such as [scheduler], not {type(carry).__name__}")
    carried = list(carry)
    for each in carried:
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise TypeError(
                f"carry holds a {type(each).__name__}, which lacks state_dict() or "
                "load_state_dict()"
            )
    flatten(states_of(carried))
    return carried


def states_of(carried: Sequence[Stateful]) -> list[Any]:
    return [each.state_dict() for each in carried]


def take_states(carried: Sequence[Stateful], states: list[Any]) -> None:
    for each, state in zip(carried, states, strict=True):
        each.load_state_dict(state)
