"""Converts between torch tensors and the host arrays that gradpool's kernels read and write."""

import math
from typing import TypeAlias

import numpy as np
import torch

from ... import _native
from ..._tensors.arrays import Array, as_array, dtype_name, numpy_dtype
from ..._training.reducers.sparse import SparseGradient

# A tensor's dimensions in the order of its memory, as (0, 2, 3, 1) for channels_last. None is the
# plain order.
Order: TypeAlias = tuple[int, ...] | None

_FLOATS = {getattr(torch, n): numpy_dtype(n) for n in ("float16", "bfloat16", "float32", "float64")}
_ORDINARY = torch.Tensor, torch.nn.Parameter


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if the kernels can use its memory, else a copy that they can."""
    if tensor.is_cpu and tensor.is_contiguous():
        return tensor
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def as_tensor(array: Array) -> torch.Tensor:
    """A tensor over a writable array's memory."""
    if dtype_name(array) == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_array(tensor: torch.Tensor, order: Order, label: str) -> tuple[Array, bool]:
    """A tensor's values as a contiguous array, and whether that is the tensor's own memory."""
    if tensor.layout is not torch.strided:
        raise TypeError(
            f"{label} is sparse ({tensor.layout}); only the all_reduce and hierarchical strategies "
            "take sparse gradients, in the COO layout. To keep an embedding on a server, use "
            "gradpool.torch.RemoteEmbedding, or pass sparse=False"
        )
    # torch conjugates and negates lazily, by a flag on a tensor whose memory stays as it was.
    flagged = tensor.is_conj() or tensor.is_neg()
    view = tensor.resolve_conj().resolve_neg() if flagged else tensor
    if order is not None or view.is_complex():
        view = real_view(view, order)
    host = on_host(view)
    return host_array(host, label), host is view and not flagged


def host_array(tensor: torch.Tensor, label: str) -> Array:
    """`as_array` for a dense tensor on the CPU. An ordinary one needs none of its checks."""
    dtype = _FLOATS.get(tensor.dtype)
    if dtype is None or type(tensor) not in _ORDINARY or tensor.is_neg():
        return as_array(tensor, label)
    return _native.array_over(torch._C._to_dlpack(tensor), dtype)


def store(tensor: torch.Tensor, order: Order, array: Array) -> None:
    """Copies an array of the kind that `to_array` gives into a tensor."""
    tensor = tensor.detach()
    if tensor.is_conj():
        plain = tensor.resolve_conj()
        store(plain, order, array)
        tensor.copy_(plain)
    else:
        real_view(tensor, order).copy_(as_tensor(array))


def real_view(tensor: torch.Tensor, order: Order) -> torch.Tensor:
    """A tensor with its dimensions in `order`, and with complex numbers as pairs of reals."""
    if order is not None:
        tensor = tensor.permute(order)
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def memory_order(tensor: torch.Tensor) -> Order:
    """The order in which a tensor is contiguous, if there is one other than the plain order."""
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return None
    order = tuple(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return order if tensor.permute(order).is_contiguous() else None


def to_sparse_gradient(gradient: torch.Tensor) -> SparseGradient:
    """A COO tensor's rows, with repeated ones summed."""
    gradient = gradient.detach().coalesce()
    dimensions = gradient.sparse_dim()
    ids = torch.zeros(gradient._nnz(), dtype=torch.int64, device="cpu")
    for extent, positions in zip(gradient.shape, gradient.indices().cpu(), strict=False):
        ids = ids * extent + positions
    values, _ = to_array(gradient.values(), None, "a sparse gradient")
    return SparseGradient(
        dimensions, ids.numpy(), values.reshape(len(ids), math.prod(values.shape[1:]))
    )


def to_sparse_tensor(mean: SparseGradient, parameter: torch.Tensor) -> torch.Tensor:
    """A coalesced gradient for the parameter."""
    dimensions, shape = mean.dimensions, parameter.shape
    dtype = getattr(parameter, "grad_dtype", None) or parameter.dtype
    values = torch.empty(len(mean.ids), *shape[dimensions:], dtype=dtype, device=parameter.device)
    store(values, None, mean.values.reshape(values.shape + (2,) * values.is_complex()))
    positions = np.array(np.unravel_index(mean.ids, shape[:dimensions]), np.int64)
    indices = torch.from_numpy(positions).to(parameter.device)
    return torch.sparse_coo_tensor(
        indices, values, shape, device=parameter.device, is_coalesced=True, check_invariants=False
    )


def stored_elements(gradient: torch.Tensor) -> torch.Tensor:
    """A dense gradient itself, or the values of a sparse one."""
    return gradient.detach().coalesce().values() if gradient.is_sparse else gradient
