"""What tells that a torch tensor has been edited. See _training/edits.py."""

from typing import NamedTuple, cast

import torch

from .._tensors.arrays import as_array, unwrap
from .._training.edits import sample, sample_stride


class Fingerprint(NamedTuple):
    address: int  # which `.data =` changes
    version: int  # autograd's count of edits
    values: bytes | float  # a sample, or a norm


def fingerprint(tensor: torch.Tensor) -> Fingerprint:
    version = 0 if tensor.is_inference() else tensor._version
    if tensor.layout is not torch.strided:
        tensor = _stored(tensor)
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return Fingerprint(tensor.data_ptr(), version, sample(unwrap(tensor)))
    # In the order of its memory, so that a channels_last tensor is not copied.
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    flat = tensor.detach().permute(order).reshape(-1)
    taken = flat[:: sample_stride(len(flat))].cpu()
    return Fingerprint(tensor.data_ptr(), version, as_array(taken, "a tensor").tobytes())


def gradient_fingerprint(parameter: torch.Tensor) -> Fingerprint | None:
    """A sample of zeros, as of an embedding's gradient, shows nothing. So that is read whole."""
    if (gradient := parameter.grad) is None:
        return None
    taken = fingerprint(gradient)
    if sample_stride(gradient.numel()) == 1 or cast(bytes, taken.values).lstrip(b"\0"):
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
