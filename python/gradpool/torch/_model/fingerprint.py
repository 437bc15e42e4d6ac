"""What tells that a torch tensor has been edited. See _training/edits.py."""

import ctypes
import math

import msgspec
import torch

from ..._tensors.arrays import as_array
from ..._training.edits import WHOLE, sample, sample_of
from .arrays import host_array

Moments = tuple[float, float] | None


# `ctypes.string_at`, without its Python frame.
_bytes_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


class Fingerprint(msgspec.Struct, frozen=True, gc=False):
    address: int  # which `.data =` changes
    version: int  # autograd's count of edits
    values: bytes  # a sample
    whole: float | None = None  # a checksum


def fingerprint(tensor: torch.Tensor) -> Fingerprint:
    version = 0 if tensor.is_inference() else tensor._version
    if tensor.layout is not torch.strided:
        tensor = _stored(tensor)
    address = tensor.data_ptr()
    if address and tensor.is_cpu and tensor.is_contiguous():
        if tensor.numel() <= WHOLE:  # as most are, and an array would cost ten times as much
            return Fingerprint(address, version, _bytes_at(address, tensor.nbytes))
        return Fingerprint(address, version, sample(host_array(tensor, "a tensor")))
    # In the order of its memory, so that a channels_last tensor is not copied.
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    taken = sample_of(tensor.detach().permute(order).reshape(-1)).cpu()
    return Fingerprint(address, version, as_array(taken, "a tensor").tobytes())


def gradient_fingerprint(parameter: torch.Tensor, *, whole: bool = False) -> Fingerprint | None:
    """A sample of zeros, as of an embedding's gradient, shows nothing. So that is read `whole`."""
    if (gradient := parameter.grad) is None:
        return None
    taken = fingerprint(gradient)
    if gradient.numel() <= WHOLE or (not whole and taken.values.lstrip(b"\0")):
        return taken
    return msgspec.structs.replace(taken, whole=checksum(gradient))


@torch.no_grad()
def checksum(tensor: torch.Tensor) -> float:
    """Of all its elements, in one pass at the speed of memory."""
    tensor = _stored(tensor)
    if not (tensor.is_cpu and tensor.is_contiguous()):
        return float(tensor.norm(1).nan_to_num())
    words = as_array(tensor, "a tensor").reshape(-1).view(f"u{min(tensor.element_size(), 4)}")
    return int(words.sum(dtype=words.dtype))


@torch.no_grad()
def moments(tensor: torch.Tensor | None) -> Moments:
    """The sum of its elements, and that of their magnitudes."""
    if tensor is None:
        return None
    values = _stored(tensor.coalesce() if tensor.is_sparse else tensor)
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    wide = torch.promote_types(values.dtype, torch.float32)
    return float(values.sum(dtype=wide)), float(values.abs().sum(dtype=wide))


def alike(first: Moments, second: Moments, dtype: torch.dtype) -> bool:
    """Whether two tensors differ by no more than different processors' rounding might make them."""
    if first is None or second is None:
        return first is second
    if not math.isfinite(first[1] + second[1]):
        return math.isfinite(first[1]) == math.isfinite(second[1])
    tolerance = max(1e-5, 2 * torch.finfo(dtype).eps) * first[1]
    return all(abs(a - b) <= tolerance for a, b in zip(first, second, strict=True))


def is_cleared(gradient: torch.Tensor | None) -> bool:
    """Whether a gradient is as `zero_grad` leaves it."""
    return gradient is None or not _stored(gradient).any()


def _stored(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor, or the values of a sparse one."""
    if tensor.layout is torch.strided:
        return tensor
    return tensor._values() if tensor.is_sparse else tensor.values()
