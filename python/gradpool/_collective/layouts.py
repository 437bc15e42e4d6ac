"""Finds the layout of whatever a collective is given, cheaply when it has been given before."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

from .._base.wording import quoted
from .._tensors.arrays import FLOATS, Array, as_array, dtype_name
from .._tensors.layout import Layout, Output, Spec
from ..errors import TensorMismatchError

_KEPT = 256  # a training loop repeats a few layouts, or one for each gradient bucket
_Names: TypeAlias = tuple[str, ...] | None  # None for a list or a bare array
_T = TypeVar("_T")


class LayoutCache:
    """The layouts of one group's recent calls, so that a repeated call need not build its own."""

    def __init__(self) -> None:
        self._layouts: dict[Hashable, Layout] = {}

    def write(self, tensors: Any, *, read_first: bool = False) -> tuple[Layout, Output]:
        """The layout of an array or a model, and its memory to write in place.

        `read_first` says that the present values matter too.
        """
        names, values = _entries(tensors)
        # Guess the layout from the first tensor alone, which costs the same for any model. If the
        # guess is wrong, `layout.write` raises, and every tensor is looked at.
        first = values[0] if values else None
        guess = (names, len(values), getattr(first, "shape", None), getattr(first, "dtype", None))
        if (layout := self._layouts.get(guess)) is not None:
            try:
                return layout, layout.write(values, "tensor {}", read_first=read_first)
            except TensorMismatchError:
                pass
        layout = keep(self._layouts, guess, self._exact(names, _arrays(names, values)))
        return layout, layout.write(values, "tensor {}", read_first=read_first)

    def read(self, tensors: Any) -> tuple[Layout, Output]:
        """The same for tensors that will only be read, and so need not be writable."""
        names, values = _entries(tensors)
        arrays = _arrays(names, values)
        layout = self._exact(names, arrays)
        return layout, Output(layout.read(arrays, "tensor {}"))

    def _exact(self, names: _Names, arrays: list[Array]) -> Layout:
        """The layout with just these names, dtypes and shapes. Integer tensors are buffers."""
        kinds = tuple((dtype_name(array), array.shape) for array in arrays)
        if (layout := self._layouts.get((names, kinds))) is not None:
            return layout
        specs = (
            Spec(names[index] if names else str(index), dtype, shape, dtype not in FLOATS)
            for index, (dtype, shape) in enumerate(kinds)
        )
        return keep(self._layouts, (names, kinds), Layout(specs))


def keep(cache: dict[Hashable, _T], key: Hashable, value: _T) -> _T:
    """Adds to a cache, which is emptied first if it is full."""
    if len(cache) >= _KEPT:
        cache.clear()
    cache[key] = value
    return value


def _entries(tensors: Any) -> tuple[_Names, list[Any]]:
    """The names and the values of an array, a list or a mapping."""
    if type(tensors) is np.ndarray:
        return None, [tensors]
    if isinstance(tensors, list | tuple):
        return None, list(tensors)
    if isinstance(tensors, Mapping):
        names = _in_order(tuple(tensors))
        return names, [tensors[name] for name in names]
    return None, [tensors]


@functools.lru_cache(maxsize=16)
def _in_order(names: tuple[Any, ...]) -> tuple[str, ...]:
    """Sorts names, so that ranks which built a mapping in different orders still match.

    Short names come first, which keeps "0", "1", ..., "10" in the order of a list.
    """
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a string, not {quoted(name)}")
    return tuple(sorted(names, key=lambda name: (len(name), name)))


def _arrays(names: _Names, values: list[Any]) -> list[Array]:
    return [
        value
        if type(value) is np.ndarray
        else as_array(value, f"tensor {quoted(names[index] if names else str(index))}")
        for index, value in enumerate(values)
    ]
