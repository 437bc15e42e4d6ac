"""What tells that a torch tensor has been edited. See _training/edits.py."""

import ctypes
from typing import NamedTuple, cast

import torch

from .._tensors.arrays import as_array
from .._training.edits import WHOLE, sample, sample_of


class Fingerprint(NamedTuple):
    address: int  # which `.data =` changes
    version: int  # autograd's count of edits
    values: bytes | float  # a sample, or a norm


def fingerprint(tensor: torch.Tensor) -> Fingerprint:
    version = 0 if tensor.is_inference() else tensor._version
    if tensor.layout is not torch.strided:
        tensor = _stored(tensor)
    address = tensor.data_ptr()
    if address and tensor.is_cpu and tensor.is_contiguous():
        if tensor.numel() <= WHOLE:  # as most are, and an array would cost ten times as much
            return Fingerprint(address, version, ctypes.string_at(address, tensor.nbytes))
        return Fingerprint(address, version, sample(as_array(tensor, "a tensor")))
    # In the order of its memory, so that a channels_last tensor is not copied.
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    taken = sample_of(tensor.detach().permute(order).reshape(-1)).cpu()
    return Fingerprint(address, version, as_array(taken, "a tensor").tobytes())


def gradient_fingerprint(parameter: torch.Tensor) -> Fingerprint | None:
    """A sample of zeros, as of an embedding's gradient, shows nothing. So that is read whole."""
    if (gradient := parameter.grad) is None:
        return None
    taken = fingerprint(gradient)
    if gradient.numel() <= WHOLE or cast(bytes, taken.values).lstrip(b"\0"):
        return taken
    with torch.no_grad():
        return taken._replace(values=float(_stored(gradient).norm(1).nan_to_num()))


def is_cleared(gradient: torch.Tensor | None) -> bool:
    """Whether a gradient is as `zero_grad` leaves it."""
    return gradient is None or not _stored(gradient).any()


def _stored(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor, or the values of a sparse one."""
    if tensor.layout is torch.strided:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.values()
