"""A model's names, shapes and dtypes, and the checks that tie users' arrays to them."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import msgspec
import numpy as np

from .. import _native
from .._base import limits
from .._base.wording import listed, quoted
from .._native import Tensors
from ..errors import NonFiniteError, TensorMismatchError
from .arrays import (
    DTYPES,
    FLOATS,
    Array,
    as_array,
    as_writable,
    dtype_name,
    mark_written,
    named,
    numpy_dtype,
    unwrap,
)

Indices = list[int] | None  # increasing; None is every tensor

_LISTS = (list, tuple)  # built once, unlike `list | tuple`


class Spec(msgspec.Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """One tensor of a model."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    buffer: bool = False

    @property
    def wide_dtype(self) -> str:
        """The dtype in which a float tensor is summed and its state is kept."""
        return "float64" if self.dtype == "float64" else "float32"


class Output:
    """A caller's arrays, bound for the kernels to write.

    Those that the kernels cannot write directly, such as strided ones, go through a temporary.
    """

    __slots__ = ("_detours", "_torch", "tensors")

    def __init__(
        self,
        tensors: Tensors,
        detours: Sequence[tuple[Array, Array]] = (),
        torch_tensors: Sequence[Any] = (),
    ) -> None:
        self.tensors = tensors
        self._detours = detours  # each temporary, and the caller's array that it stands for
        self._torch = torch_tensors  # those of the caller's arrays that autograd watches

    def rebound(self, tensors: Tensors) -> "Output":
        """This output, through other `tensors` over the same memory."""
        return Output(tensors, self._detours, self._torch)

    def finish(self) -> None:
        """Completes the writes. Call it once `tensors` holds the result."""
        for written, destination in self._detours:
            np.copyto(destination, written)
        if self._torch:
            mark_written(self._torch)

    def abandon(self) -> None:
        """Call it in place of `finish` after a failure, which may have written some tensors."""
        mark_written(self._torch)

    def arrays(self) -> list[Array]:
        """The caller's arrays."""
        arrays = self.tensors.arrays()
        if self._detours:
            theirs = {id(written): destination for written, destination in self._detours}
            return [theirs.get(id(array), array) for array in arrays]
        return arrays


class Layout:
    """The names, dtypes and shapes of a model's tensors, in order. Immutable.

    `read` and `write` bind a caller's arrays to it: they check them, and return them in the form
    that the kernels take. Their `what`, such as "gradient {} from worker 2", words the errors.
    """

    def __init__(self, specs: Iterable[Spec], room: int = 1) -> None:
        """`room` multiplies the limits, for a layout that holds a model's optimizer state too."""
        self.specs = tuple(specs)
        if len(self.specs) > room * limits.TENSORS:
            raise ValueError(
                f"a model of {len(self.specs)} tensors is past the limit of {limits.TENSORS}"
            )
        _check_specs(self.specs)
        self.names = [spec.name for spec in self.specs]
        self.index = {name: index for index, name in enumerate(self.names)}
        if len(self.index) != len(self.names):
            raise ValueError("two tensors have the same name")
        self.buffers = frozenset(index for index, spec in enumerate(self.specs) if spec.buffer)
        self.native = _native.Layout(
            [(numpy_dtype(s.dtype), _native.DTYPES[s.dtype], s.shape, s.buffer) for s in self.specs]
        )
        self.nbytes = self.native.packed_bytes(None)
        if self.nbytes > room * limits.MODEL_BYTES:
            raise ValueError(f"a model of {self.nbytes} bytes is past the limit of 1 TiB")

    @classmethod
    def of(cls, model: Any, buffers: Iterable[str] | None = ()) -> tuple[Self, Tensors]:
        """The layout that a model defines, and the model's tensors.

        With None, the `buffers` are the tensors that are named like BatchNorm's statistics.
        """
        arrays = {
            name: as_array(value, f"tensor {quoted(name)}") for name, value in named(model).items()
        }
        if not arrays:
            raise ValueError("a model needs at least one tensor")
        if buffers is None:
            buffers = [name for name in arrays if name.endswith(("running_mean", "running_var"))]
        chosen = _names("buffers", buffers)
        if unknown := [name for name in chosen if name not in arrays]:
            raise TensorMismatchError(f"buffers names {listed(unknown)}, which the model lacks")
        specs = []
        for name, array in arrays.items():
            dtype = dtype_name(array)
            specs.append(Spec(name, dtype, array.shape, name in chosen or dtype not in FLOATS))
        layout = cls(specs)
        return layout, layout.read(arrays, "tensor {}")

    def __len__(self) -> int:
        return len(self.specs)

    def read(self, model: Any, what: str, *, partial: bool = False) -> Tensors:
        """A model's tensors, for reading. With `partial`, entries may be missing or None."""
        if (tensors := self.native.bind_plain(model, self.names, False)) is not None:
            return tensors
        return self._read_any(model, what, partial)

    def write(
        self, model: Any, what: str, indices: Indices = None, *, read_first: bool = False
    ) -> Output:
        """A model's tensors, or those at `indices`, for writing; `read_first` for an update."""
        tensors = self.native.bind_plain(model, self.names, True) if indices is None else None
        if tensors is not None:
            return Output(tensors)
        return self._write_any(model, what, indices, read_first)

    def _read_any(self, model: Any, what: str, partial: bool) -> Tensors:
        def convert(index: int, value: Any) -> Array:
            spec = self.specs[index]
            label = what.format(quoted(spec.name))
            array = as_array(value, label)
            self._check(spec, array, label, convertible=True)
            dtype = numpy_dtype(spec.dtype)
            if array.dtype == dtype and array.flags.c_contiguous:
                return array
            with np.errstate(all="ignore"):  # an overflow is the finite check's to report
                return array.astype(dtype, order="C")

        values, indices = self._arrange(model, what)
        tensors = self.native.bind(values, indices, unwrap, convert, False)
        if not partial and len(tensors) != len(self.specs):
            raise self._missing(tensors, None, what)
        return tensors

    def _write_any(self, model: Any, what: str, indices: Indices, read_first: bool) -> Output:
        detours: list[tuple[Array, Array]] = []
        torch_tensors: list[Any] = []

        def unwrap_and_note(value: Any) -> Any:
            array = unwrap(value)
            if array is not value:
                torch_tensors.append(value)
            return array

        def convert(index: int, value: Any) -> Array:
            spec = self.specs[index]
            label = what.format(quoted(spec.name))
            array = as_writable(value, label)
            self._check(spec, array, label, convertible=False)
            dtype = numpy_dtype(spec.dtype)
            if array.dtype == dtype and array.flags.c_contiguous:
                return array
            temporary = (
                array.astype(dtype, order="C") if read_first else np.empty(spec.shape, dtype)
            )
            detours.append((temporary, array))
            return temporary

        held: Indices
        if indices is not None and isinstance(model, list | tuple) and len(model) == len(indices):
            values, held = list(model), indices
        else:
            values, held = self._arrange(model, what)
            if indices is not None and held != indices:
                given = dict(zip(held or range(len(values)), values, strict=True))
                values, held = [given.get(index) for index in indices], indices
        tensors = self.native.bind(values, held, unwrap_and_note, convert, True)
        if len(tensors) != len(self.specs if indices is None else indices):
            raise self._missing(tensors, indices, what)
        return Output(tensors, detours, torch_tensors)

    def zeros(self) -> list[Array]:
        """A new array for each tensor."""
        return [np.zeros(spec.shape, numpy_dtype(spec.dtype)) for spec in self.specs]

    def adopt(self, tensors: Tensors, source: "Layout") -> Tensors:
        """Tensors of `source`, which has this layout's specs in another order, in this order."""
        arrays = source.by_name(tensors.arrays(), tensors.indices)
        values, indices = self._arrange(arrays, "tensor {}")
        return self.native.bind(values, indices, unwrap, lambda _, array: array, tensors.writable)

    def match_list(self, model: Any) -> Any:
        """A user's model, ready for `read` or `write`, which take a list in this layout's order.

        A user's list names its entries "0", "1" and so on. A layout can hold those names in another
        order, as one read from a file does ("0", "1", "10", "2"); the list then becomes a mapping.
        """
        if self.renumbered and isinstance(model, _LISTS) and len(model) == len(self.specs):
            return named(model)
        return model

    @functools.cached_property
    def renumbered(self) -> bool:
        """Whether the names are a list's, in another order. If not, `match_list` does nothing."""
        numbers = [str(index) for index in range(len(self))]
        return self.names != numbers and self.index.keys() == set(numbers)

    def select(self, names: Iterable[str]) -> tuple[list[str], Indices]:
        """Some tensors' names, in the order given and without repeats, and their indices."""
        chosen = _names("names", names)
        self._check_known(chosen, "tensor {}")
        indices = sorted(self.index[name] for name in chosen)
        if isinstance(names, set | frozenset):  # which have no order of their own
            chosen = dict.fromkeys(self.names[index] for index in indices)
        return list(chosen), None if len(indices) == len(self) else indices

    def by_name(self, arrays: list[Array], indices: Indices = None) -> dict[str, Array]:
        """The arrays of all tensors, or of those at `indices`, under their names."""
        if indices is not None:
            return dict(zip([self.names[index] for index in indices], arrays, strict=True))
        result: dict[str, Any] = self.index.copy()  # of its final size, so it never has to grow
        result.update(zip(self.names, arrays, strict=True))
        return result

    def check_same(self, other: "Layout", theirs: str, ours: str, *, buffers: bool = False) -> None:
        """Raises unless `other` has the same names, shapes, dtypes and `buffers`, in any order."""
        if extra := [name for name in other.names if name not in self.index]:
            raise TensorMismatchError(f"{theirs} has {listed(extra)}, which {ours} lacks")
        if missing := [name for name in self.names if name not in other.index]:
            raise TensorMismatchError(f"{theirs} lacks {listed(missing)}, which {ours} has")
        for spec in other.specs:
            own = self.specs[self.index[spec.name]]
            if (spec.dtype, spec.shape) != (own.dtype, own.shape):
                raise TensorMismatchError(
                    f"tensor {quoted(spec.name)} is {spec.dtype} of shape {spec.shape} in {theirs} "
                    f"but {own.dtype} of shape {own.shape} in {ours}"
                )
            if buffers and spec.buffer != own.buffer:
                holder, other_one = (theirs, ours) if spec.buffer else (ours, theirs)
                raise TensorMismatchError(
                    f"tensor {quoted(spec.name)} is a buffer in {holder} but not in {other_one}; "
                    "give both the same buffers="
                )

    def non_finite(self, index: int, what: str) -> NonFiniteError:
        """The error for a tensor that failed the finite check."""
        spec = self.specs[index]
        found = "a NaN" if spec.buffer else f"a NaN or an infinity (as {spec.dtype})"
        return NonFiniteError(f"{what.format(quoted(spec.name))} holds {found}")

    def _arrange(self, model: Any, what: str) -> tuple[list[Any], Indices]:
        """A model's entries in this layout's order, and their indices."""
        if type(model) is not dict:
            if isinstance(model, _LISTS):
                if len(model) != len(self.specs):
                    raise TensorMismatchError(
                        f"{what.format('list')} has {len(model)} entries; "
                        f"the model has {len(self.specs)} tensors"
                    )
                return list(model), None
            model = named(model, what.format("set"))
        if list(model) == self.names:
            return list(model.values()), None
        self._check_known(model, what)
        indices = sorted(self.index[name] for name in model)
        return [model[self.names[index]] for index in indices], indices

    def _check_known(self, names: Iterable[Any], what: str) -> None:
        for name in names:
            if name not in self.index:
                if isinstance(names, Mapping) and isinstance(names[name], Mapping):
                    raise TypeError(f"{what.format(quoted(name))} is a mapping; a model is flat")
                raise TensorMismatchError(
                    f"{what.format(quoted(name))} is not in the model, "
                    f"whose tensors are {listed(self.names)}"
                )

    def _missing(self, tensors: Tensors, wanted: Indices, what: str) -> TensorMismatchError:
        held = set(tensors.indices or ())
        missing = [self.names[i] for i in wanted or range(len(self)) if i not in held]
        return TensorMismatchError(f"{what.format(listed(missing))} is missing")

    @staticmethod
    def _check(spec: Spec, array: Array, label: str, *, convertible: bool) -> None:
        dtype = dtype_name(array)
        if dtype != spec.dtype and not (convertible and dtype in FLOATS and spec.dtype in FLOATS):
            raise TensorMismatchError(
                f"{label} has dtype {dtype}; the parameter has dtype {spec.dtype}"
            )
        if array.shape != spec.shape:
            raise TensorMismatchError(
                f"{label} has shape {array.shape}; the parameter has shape {spec.shape}"
            )


def _names(argument: str, names: Iterable[str]) -> dict[str, None]:
    if isinstance(names, str | bytes) or not isinstance(names, Iterable):
        raise TypeError(f"{argument} must be a list of tensor names, not {quoted(names)}")
    return dict.fromkeys(names)


def _check_specs(specs: Sequence[Spec]) -> None:
    for spec in specs:
        if not isinstance(spec.name, str):
            raise TypeError(f"a tensor's name must be a string, not {quoted(spec.name)}")
        if len(spec.name) > limits.NAME_LENGTH:
            problem = f"a name longer than the limit of {limits.NAME_LENGTH} characters"
        elif not spec.name.isascii() and spec.name.encode(errors="replace").decode() != spec.name:
            problem = "a name that is not valid Unicode"
        elif spec.dtype not in DTYPES:
            raise TypeError(
                f"tensor {quoted(spec.name)} has dtype {quoted(spec.dtype)}; "
                f"the supported ones are {', '.join(DTYPES)}"
            )
        elif len(spec.shape) > limits.RANK:
            problem = f"{len(spec.shape)} dimensions, past the limit of {limits.RANK}"
        elif min(spec.shape, default=0) < 0 or (
            math.prod(extent or 1 for extent in spec.shape) > limits.MODEL_BYTES
        ):
            problem = f"shape {spec.shape}, past the limit of 1 TiB for a model"
        elif spec.dtype not in FLOATS and not spec.buffer:
            problem = "an integer dtype but is not a buffer"
        else:
            continue
        raise ValueError(f"tensor {quoted(spec.name)} has {problem}")
