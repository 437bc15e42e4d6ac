"""Serialises nested Python state, such as a `state_dict()`, without pickle.

A tree is made of numbers, strings, bytes, lists, tuples, sets and dicts, with arrays and torch
tensors as its leaves. `flatten` parts the leaves from the structure, so that they can travel
straight from their own memory into that of the copy.
"""

import collections
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import msgspec
import numpy as np

from .arrays import Array, as_array

Leaf: TypeAlias = Any  # a NumPy array, or a dense torch tensor on any device

_PLAIN = (type(None), bool, float, str, bytes)
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, Any] = {
    kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)
}


def flatten(tree: Any, *, subclasses: bool = False) -> tuple[bytes, list[Leaf]]:
    """A tree's encoded structure, and its leaves. Raises TypeError for any other object in it.

    With `subclasses`, any other one of dict, list or tuple is taken for that class.
    """
    leaves: list[Leaf] = []
    return msgspec.msgpack.encode(_describe(tree, leaves, subclasses)), leaves


def unflatten(structure: bytes, devices: Sequence[Any] = ()) -> tuple[Any, list[Leaf]]:
    """A tree of that structure, and its leaves, which have yet to be filled.

    Tensors are on the CPU. But if the tree is a list, `devices` may say for each item where to put
    those that were on an accelerator.
    """
    leaves: list[Leaf] = []
    described = msgspec.msgpack.decode(structure)
    if not devices:
        return _build(described, leaves, "cpu"), leaves
    items = zip(described[1:], devices, strict=True)
    return [_build(item, leaves, device) for item, device in items], leaves


def dumps(tree: Any) -> bytes:
    """A copy of a tree, which is equal to another if the trees are."""
    structure, leaves = flatten(tree)
    return msgspec.msgpack.encode((structure, [bytes_of(leaf).data for leaf in leaves]))


def loads(encoded: bytes) -> Any:
    structure, contents = msgspec.msgpack.decode(encoded, type=tuple[bytes, list[memoryview]])
    tree, leaves = unflatten(structure)
    for leaf, content in zip(leaves, contents, strict=True):
        raw = bytes_of(leaf)
        raw[:] = np.frombuffer(content, np.uint8)
        write_back(leaf, raw)
    return tree


def _describe(value: Any, leaves: list[Leaf], subclasses: bool) -> Any:
    """A plain value as it is, and any other as a list that starts with the name of its kind."""
    kind, torch = type(value), sys.modules.get("torch")
    if kind in _PLAIN:
        return value
    if kind is int:  # as text, since a random generator's state passes 64 bits
        return ["int", hex(value)]
    if subclasses and kind not in _MAPPINGS.values():
        kind = next((base for base in (dict, list, tuple) if isinstance(value, base)), kind)
    if kind in _SEQUENCES.values() or kind in _MAPPINGS.values():
        items = value.items() if isinstance(value, dict) else value
        return [kind.__name__, *(_describe(item, leaves, subclasses) for item in items)]
    if isinstance(value, np.generic) and value.dtype.kind in "biufc":
        return ["scalar", value.dtype.str, value.tobytes()]
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        leaves.append(value)
        return ["array", value.dtype.str, value.shape]
    if torch is None or not isinstance(value, torch.Tensor):
        raise TypeError(
            f"a state holds a {kind.__name__}, which cannot be sent to other ranks without "
            "pickling; keep to numbers, strings, arrays, tensors, lists, tuples, sets and dicts"
        )
    if value.is_sparse:  # as SGD's momentum of a sparse gradient is
        parts = _describe([value._indices(), value._values()], leaves, subclasses)
        return ["sparse", parts, list(value.shape), value.is_coalesced()]
    leaves.append(value)
    strides = torch.empty_like(value, device="meta").stride()  # dense, in the same order
    dtype = str(value.dtype).removeprefix("torch.")
    return ["tensor", dtype, list(value.shape), strides, value.is_cpu]


def _build(described: Any, leaves: list[Leaf], device: Any) -> Any:
    """The inverse of `_describe`."""
    match described:
        case ["int", digits]:
            return int(digits, 16)
        case [kind, *items] if kind in _SEQUENCES:
            return _SEQUENCES[kind](_build(item, leaves, device) for item in items)
        case [kind, *items] if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(_build(item, leaves, device) for item in items))
        case ["scalar", dtype, content]:
            return np.frombuffer(content, dtype)[0]
        case ["array", dtype, shape]:
            leaves.append(np.empty(shape, dtype))
            return leaves[-1]
        case ["tensor", dtype, shape, strides, is_cpu]:
            torch, where = sys.modules["torch"], "cpu" if is_cpu else device
            dtype = getattr(torch, dtype)
            leaves.append(torch.empty_strided(shape, strides, dtype=dtype, device=where))
            return leaves[-1]
        case ["sparse", parts, shape, coalesced]:  # over the memory of its parts, so filled too
            torch, (indices, values) = sys.modules["torch"], _build(parts, leaves, device)
            return torch.sparse_coo_tensor(
                indices,
                values,
                shape,
                device=values.device,
                is_coalesced=coalesced,
                check_invariants=False,
            )
    return described


def bytes_of(leaf: Leaf) -> Array:
    """Its elements in C order: its own memory if that is so and on the host, or else a copy."""
    if isinstance(leaf, np.ndarray):
        return np.ascontiguousarray(leaf).reshape(-1).view(np.uint8)
    host = leaf.detach().resolve_conj().resolve_neg().cpu().contiguous()
    flat = host.as_strided([host.numel()], [1])  # a lone element may have any stride
    return as_array(flat.view(sys.modules["torch"].uint8), "a tensor of the state")


def write_back(leaf: Leaf, raw: Array) -> None:
    """Completes the filling of a leaf that `unflatten` made, through `bytes_of(leaf)`."""
    if not isinstance(leaf, np.ndarray) and raw.size and leaf.data_ptr() != raw.ctypes.data:
        leaf.copy_(sys.modules["torch"].from_numpy(raw).view(leaf.dtype).view(leaf.shape))
