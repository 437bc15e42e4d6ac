"""Gradients for some rows of a tensor, and the checks that tie a user's to a model.

A *table* is a tensor that is used by rows: those are its slices along the first dimension.
"""

import dataclasses
import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import _native
from .._base.wording import quoted
from .._native import Tensors
from ..errors import TensorMismatchError
from .arrays import FLOATS, Array, as_array, dtype_name, numpy_dtype
from .layout import Layout, Spec


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """A gradient that is zero outside some rows of its tensor. Repeated indices are summed.

    Attributes:
        indices: Integers from 0, in an array, a torch tensor or a list.
        values: A row for each index, so of shape `indices.shape + tensor.shape[1:]`.
    """

    indices: Any
    values: Any


class TableRows(NamedTuple):
    """Rows of one table, as the kernels take them. In a gradient, the ids strictly increase."""

    tensor: int
    skip: int  # the elements of row 0 that lie on earlier shards
    ids: Array  # int64
    values: Array  # a flat row for each id, in the table's dtype


def is_sparse(value: Any) -> bool:
    """Whether a gradient is `Rows` or a sparse torch tensor."""
    torch = sys.modules.get("torch")
    return isinstance(value, Rows) or (
        torch is not None and isinstance(value, torch.Tensor) and value.layout is not torch.strided
    )


def holds_rows(model: Any) -> bool:
    values = model.values() if isinstance(model, Mapping) else model
    return isinstance(model, Mapping | list | tuple) and any(map(is_sparse, values))


def read_with_rows(
    layout: Layout, model: Any, what: str
) -> tuple[Tensors, tuple[list[TableRows], list[int]]]:
    """Like `Layout.read`, for gradients of which some are sparse.

    Returns the dense ones; then the rows in the layout's order, and the tables whose sparse torch
    tensors left out parts of their rows, which have been filled with zeros.
    """
    model = layout.match_list(model)
    if isinstance(model, Mapping):
        sparse = {name: value for name, value in model.items() if is_sparse(value)}
        tensors = layout.read({**model, **dict.fromkeys(sparse)}, what, partial=True)
    else:
        tensors = layout.read([None if is_sparse(v) else v for v in model], what, partial=True)
        sparse = {name: v for name, v in zip(layout.names, model, strict=True) if is_sparse(v)}
    tables, filled = [], []
    for index in sorted(layout.index[name] for name in sparse):
        spec = layout.specs[index]
        label, rows = what.format(quoted(spec.name)), sparse[spec.name]
        if spec.buffer:
            raise TensorMismatchError(f"{label} is sparse, but a buffer is always sent whole")
        row_width(spec, label)
        if not isinstance(rows, Rows):
            rows, whole = _from_torch(rows, spec, label)
            filled += [] if whole else [index]
        tables.append(TableRows(index, 0, *_summed(rows, spec, label)))
    return tensors, (tables, filled)


def row_width(spec: Spec, label: str) -> int:
    """The elements in each row of a table."""
    width = math.prod(spec.shape[1:])
    if not spec.shape or not width:
        raise TensorMismatchError(f"{label} has no rows to take: the tensor has shape {spec.shape}")
    return width


def row_ids(indices: Any, height: int, label: str) -> Array:
    """A user's indices into a table of `height` rows, as a new int64 array of their shape."""
    if isinstance(indices, list | tuple | range | int):
        given = np.asarray(indices)
    else:
        given = as_array(indices, f"the indices of {label}")
    if given.size and given.dtype.kind not in "iu":
        raise TensorMismatchError(
            f"the indices of {label} must be integers of at most 64 bits, not {dtype_name(given)}"
        )
    check_range(given, height, label)
    return given.astype(np.int64, order="C")


def check_range(ids: Array, height: int, label: str) -> None:
    if not ids.size or (ids.dtype == np.int64 and ids.view(np.uint64).max() < height):
        return  # in one pass, to which a negative id is a huge one
    for extreme in int(ids.min()), int(ids.max()):
        if not 0 <= extreme < height:
            raise TensorMismatchError(f"{label} names row {extreme}; the tensor has {height} rows")


def sum_repeats(ids: Array, values: Array) -> tuple[Array, Array]:
    """The distinct ids in increasing order, and the sums of their flat rows.

    Both are new arrays. Half types are summed in float32, and left so.
    """
    wide = np.float64 if dtype_name(values) == "float64" else np.float32
    return _native.sum_rows(ids, np.ascontiguousarray(values, wide))


def _summed(rows: Rows, spec: Spec, label: str) -> tuple[Array, Array]:
    ids = row_ids(rows.indices, spec.shape[0], label)
    values = as_array(rows.values, f"the values of {label}")
    if dtype_name(values) not in FLOATS:
        raise TensorMismatchError(
            f"{label} has dtype {dtype_name(values)}; the parameter has dtype {spec.dtype}"
        )
    if values.shape != (expected := ids.shape + spec.shape[1:]):
        raise TensorMismatchError(
            f"{label} has values of shape {values.shape}; its indices and the parameter's rows "
            f"need shape {expected}"
        )
    flat = values.reshape(ids.size, row_width(spec, label))
    ids, sums = sum_repeats(ids, flat.astype(np.float64) if spec.dtype == "float64" else flat)
    with np.errstate(all="ignore"):  # an overflow is the finite check's to report
        return ids, sums.astype(numpy_dtype(spec.dtype), copy=False)


def _from_torch(tensor: Any, spec: Spec, label: str) -> tuple[Rows, bool]:
    """A sparse tensor's rows, and whether it gave every element of them."""
    if tuple(tensor.shape) != spec.shape:
        raise TensorMismatchError(
            f"{label} has shape {tuple(tensor.shape)}; the parameter has shape {spec.shape}"
        )
    tensor = tensor.detach() if tensor.is_sparse else tensor.detach().to_sparse_coo()
    if tensor.sparse_dim() == 1:
        return Rows(tensor._indices()[0], tensor._values()), True
    if not tensor.sparse_dim():
        return Rows(range(spec.shape[0]), tensor.to_dense()), True
    tensor = tensor.coalesce()
    ids, positions = tensor.indices()[0].unique(return_inverse=True)
    values = tensor.values().new_zeros(len(ids), *spec.shape[1:])
    values[(positions, *tensor.indices()[1:])] = tensor.values()
    return Rows(ids, values), values.numel() == tensor.values().numel()
