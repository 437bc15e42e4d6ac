"""Converts between torch's sparse gradients and those that the ranks average."""

import math

import numpy as np
import torch

from ..._training.reducers.sparse import SparseGradient
from .arrays import store, to_array


def from_torch(gradient: torch.Tensor) -> SparseGradient:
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


def to_torch(mean: SparseGradient, parameter: torch.Tensor) -> torch.Tensor:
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


def elements(gradient: torch.Tensor) -> torch.Tensor:
    """A dense gradient itself, or the values of a sparse one."""
    return gradient.detach().coalesce().values() if gradient.is_sparse else gradient
