"""Torch tensors as the flat arrays that collectives read and write."""

from collections.abc import Iterable, Sequence

import torch

from ..._tensors.arrays import Array, as_array
from .failures import UnusableArgumentError


def usable(tensor: torch.Tensor, *, written: bool = False, sparse: bool = False) -> torch.Tensor:
    """Checks a user's tensor, and returns a plain one over the same memory."""
    if hasattr(tensor, "trigger_wait"):  # the pending result of a functional collective
        tensor = tensor.trigger_wait()
    if not tensor.is_cpu:
        raise UnusableArgumentError(
            f"the gradpool backend takes CPU tensors, but this one is on {tensor.device}"
        )
    if tensor.layout is torch.sparse_coo and sparse:
        return tensor
    if tensor.layout is not torch.strided:
        raise UnusableArgumentError(
            f"this call takes dense tensors, not {tensor.layout}; convert it with .to_dense()"
        )
    if tensor.numel() and not tensor.data_ptr():
        raise UnusableArgumentError(
            f"this {type(tensor).__name__} has no memory of its own; of a DTensor, pass .to_local()"
        )
    if (
        written
        and not tensor.is_contiguous()
        and any(step == 0 and n > 1 for step, n in zip(tensor.stride(), tensor.shape, strict=True))
    ):
        raise UnusableArgumentError("an expanded tensor cannot be written in place; .clone() it")
    return tensor.detach() if tensor.requires_grad else tensor


def described(tensor: torch.Tensor, *, shape: bool = False) -> str:
    """What ranks must agree on, such as "float32[6]": the dtype and the number of elements.

    With `shape` it is "float32[2, 3]". Dimensions of 1 never matter.
    """
    extents = [n for n in tensor.shape if n != 1] if shape else None
    return f"{str(tensor.dtype).removeprefix('torch.')}{extents or [tensor.numel()]}"


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's values in one contiguous dimension, over the same memory if they lie so."""
    return tensor.resolve_conj().resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))


def raw(tensor: torch.Tensor) -> Array:
    """The bytes of `flat(tensor)`, whatever the dtype."""
    return as_array(flat(tensor).view(torch.uint8), "a tensor")


def apart(inputs: Iterable[torch.Tensor], outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The inputs, with a copy in place of any that writing the outputs could change."""
    written = {tensor.untyped_storage().data_ptr() for tensor in outputs}
    return [t.clone() if t.untyped_storage().data_ptr() in written else t for t in inputs]


def overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Copies values into a user's tensor, whatever autograd's mode is on this thread."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values if values.is_sparse else values.view(tensor.shape))


class WrittenTensor:
    """A tensor that a call writes: `flat` is its own memory, or a stand-in until `finish`."""

    __slots__ = ("_tensor", "flat")

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self.flat = flat(tensor)

    def finish(self) -> None:
        if self.flat.data_ptr() != self._tensor.data_ptr():
            overwrite(self._tensor, self.flat)
