"""An all-gather of arrays whose sizes the other ranks do not know beforehand."""

from typing import Any

import msgspec
import numpy as np

from .._base.wording import quoted
from .._tensors.arrays import DTYPES, Array, as_array, dtype_name, numpy_dtype
from .communicator import Communicator

_decode_length = msgspec.msgpack.Decoder(int).decode


def gatherable(value: Any) -> Array:
    """A user's array in the form that `gather_arrays` takes: contiguous, in native byte order."""
    array = as_array(value, "the array to gather")
    if (dtype := dtype_name(array)) not in DTYPES:
        raise TypeError(
            f"the array to gather has dtype {quoted(dtype)}; "
            f"the supported ones are {', '.join(DTYPES)}"
        )
    return np.asarray(array, numpy_dtype(dtype), order="C")


def gather_arrays(
    communicator: Communicator, array: Array, call: str = "all_gather"
) -> list[Array]:
    """Every rank's array, in rank order. Only their first dimensions may differ."""
    row = array.shape[1:]
    shape = ", ".join(["n", *map(str, row)]) if array.ndim else ""
    call = f"{call} of {dtype_name(array)}[{shape}]"
    length = msgspec.msgpack.encode(len(array) if array.ndim else 0)
    gathered = [
        np.empty((_decode_length(each), *row) if array.ndim else (), array.dtype)
        for each in communicator.all_gather(length, call=call)
    ]
    communicator.all_to_all([array], gathered, call=call)
    return gathered
