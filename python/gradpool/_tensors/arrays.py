"""Turns what users pass as arrays and models into NumPy arrays, without copying."""

import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._base.wording import quoted

Array: TypeAlias = NDArray[Any]
ModelLike: TypeAlias = Mapping[str, Any] | list[Any] | tuple[Any, ...]

FLOATS = ("float32", "float64", "float16", "bfloat16")
_INTEGERS = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
DTYPES = FLOATS + _INTEGERS


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401 (registers the name; slower than all other imports together)
    return np.dtype(name)


def dtype_name(array: Array) -> str:
    """The dtype's name whatever its byte order."""
    return _name_of(array.dtype)


@functools.lru_cache(maxsize=64)
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy works it out afresh each time, in Python


def same_bits(these: Sequence[Array], those: Sequence[Array]) -> bool:
    """Whether two versions of some tensors are identical, NaNs and the signs of zeros included."""
    flat = ((each.reshape(-1).view(np.uint8) for each in arrays) for arrays in (these, those))
    return all(map(np.array_equal, *flat))


def named(model: Any, what: str = "a model") -> Mapping[str, Any]:
    """A model as a mapping; a list's entries are named "0", "1", ..."""
    if isinstance(model, Mapping):
        return model
    if isinstance(model, list | tuple):
        return {str(index): value for index, value in enumerate(model)}
    raise TypeError(
        f"{what} must be a mapping of names to arrays or a list of arrays, "
        f"not {type(model).__name__}; put a single array in a list"
    )


def as_array(value: Any, label: str) -> Array:
    """`value` as an array, over the same memory where it has any. `label` names it in errors."""
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if _is_torch(value):
        return _from_torch(value.resolve_conj().resolve_neg(), label)  # lazy views are copied
    try:
        if hasattr(value, "__array__"):
            return np.asarray(value)
        if hasattr(value, "__dlpack__"):
            return _from_dlpack(value, label)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{label} cannot be read as an array in host memory: {error}") from error
    hint = "a model is flat" if isinstance(value, Mapping) else "convert it with numpy.asarray"
    raise TypeError(f"{label} must be an array, not {type(value).__name__}; {hint}")


def as_writable(value: Any, label: str) -> Array:
    """An array whose writes reach `value`."""
    if not isinstance(value, np.ndarray) and not _is_torch(value):
        raise TypeError(
            f"{label} is written in place, so it must be a NumPy array or a torch tensor, "
            f"not {type(value).__name__}"
        )
    array = np.asarray(value) if isinstance(value, np.ndarray) else _from_torch(value, label)
    if not array.flags.writeable:
        raise ValueError(f"{label} is read-only, but is written in place")
    if not array.flags.c_contiguous and any(
        stride == 0 and extent > 1
        for stride, extent in zip(array.strides, array.shape, strict=True)
    ):
        raise ValueError(f"{label} is a broadcast view, which cannot be written in place")
    return array


def _from_dlpack(value: Any, label: str) -> Array:
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError):
        if "torch" not in sys.modules:
            raise
    return _from_torch(sys.modules["torch"].from_dlpack(value), label)  # which reads bfloat16 too


def unwrap(value: Any) -> Any:
    """The quick way to an ordinary torch tensor's array. Anything else comes back as it is."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        try:
            return _from_torch(value, "")
        except TypeError:
            pass  # `as_array` will say why, and of which tensor
    return value


def mark_written(tensors: Sequence[Any]) -> None:
    """Tells autograd that these torch tensors were written through their memory.

    It then refuses a backward pass that needs their old values, as after any in-place operation.
    """
    if tensors:
        increment = sys.modules["torch"].autograd.graph.increment_version
        try:
            increment(tensors)
        except (RuntimeError, TypeError):  # torch 2.4 takes one at a time, if it has a counter
            for tensor in tensors:
                if not tensor.is_inference():
                    increment(tensor)


def _is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def _from_torch(tensor: Any, label: str) -> Array:
    """An array over a tensor's memory, valid until the tensor is resized."""
    torch = sys.modules["torch"]
    if not tensor.is_cpu:
        raise TypeError(f"{label} is on {tensor.device}; move it with .cpu()")
    dtype = _numpy_dtype_of(tensor.dtype)
    if tensor.is_neg() or (dtype is not None and dtype.kind == "c" and tensor.is_conj()):
        raise TypeError(
            f"{label} is a lazily negated or conjugated view, which cannot be written in place; "
            "use .resolve_neg() or .resolve_conj()"
        )
    try:
        if dtype is None:
            raise TypeError(f"NumPy has no {tensor.dtype}")
        return _native.array_over(torch.to_dlpack(tensor), dtype)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if tensor.layout is not torch.strided:
            raise TypeError(
                f"{label} is sparse ({tensor.layout}); convert it with .to_dense()"
            ) from None
        raise TypeError(f"{label} cannot be read as an array: {quoted(str(error))}") from error


@functools.cache
def _numpy_dtype_of(torch_dtype: object) -> np.dtype[Any] | None:
    name = str(torch_dtype).removeprefix("torch.")
    return numpy_dtype(name) if name in (*DTYPES, "complex64", "complex128") else None
