"""Turns the `state_dict()`s of `carry` objects into bytes and back, without pickling."""

import collections
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import msgspec
import numpy as np

_PLAIN = (type(None), bool, float, str, bytes)
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)
}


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
    encode_states(carried)
    return carried


def encode_states(carried: Sequence[Stateful]) -> bytes:
    return msgspec.msgpack.encode([_describe(each.state_dict()) for each in carried])


def load_states(carried: Sequence[Stateful], encoded: bytes) -> None:
    for each, described in zip(carried, msgspec.msgpack.decode(encoded), strict=True):
        each.load_state_dict(_build(described))


def _describe(value: Any) -> Any:
    """A plain value as it is, and any other as a list that starts with the name of its kind."""
    kind, torch = type(value), sys.modules.get("torch")
    if kind in _PLAIN:
        return value
    if kind is int:  # as text, since a random generator's state passes 64 bits
        return ["int", hex(value)]
    if _SEQUENCES.get(kind.__name__) is kind:
        return [kind.__name__, *map(_describe, value)]
    if _MAPPINGS.get(kind.__name__) is kind:
        return [kind.__name__, *map(_describe, value.items())]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        name = "array" if isinstance(value, np.ndarray) else "scalar"
        return [name, value.dtype.str, value.shape, value.tobytes()]
    if torch is not None and isinstance(value, torch.Tensor):
        flat = value.detach().cpu().resolve_conj().resolve_neg().flatten().clone()
        dtype = str(value.dtype).removeprefix("torch.")
        return ["tensor", dtype, list(value.shape), flat.view(torch.uint8).numpy().tobytes()]
    raise TypeError(
        f"a state_dict() in carry holds a {kind.__name__}, which cannot be sent without pickling; "
        "keep to numbers, strings, arrays, tensors, lists, tuples, sets and dicts"
    )


def _build(described: Any) -> Any:
    """The inverse of `_describe`."""
    if not isinstance(described, list):
        return described
    kind, *items = described
    if kind == "int":
        return int(items[0], 16)
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](map(_build, items))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind](dict(map(_build, items)))
    dtype, shape, data = items
    if kind == "tensor":
        torch = sys.modules["torch"]
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        tensor.view(-1).view(torch.uint8).copy_(
            torch.tensor(np.frombuffer(data, np.uint8), device="cpu")
        )
        return tensor
    array = np.frombuffer(data, dtype).reshape(shape).copy()
    return array if kind == "array" else array[()]
