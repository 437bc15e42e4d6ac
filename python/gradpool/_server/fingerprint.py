"""A number by which to tell whether two models are the same."""

from collections.abc import Mapping

import numpy as np

from .._tensors.arrays import Array, dtype_name
from .crc import crc32


def fingerprint(model: Mapping[str, Array]) -> int:
    """A CRC-32 of the names, types, shapes and values, in any order. Checkpoints store it."""
    crc = 0
    for name, array in sorted(model.items()):
        header = f"{name}\0{dtype_name(array)}\0{','.join(map(str, array.shape))}\0"
        crc = crc32(header.encode(errors="surrogatepass"), crc)
        crc = crc32(array.reshape(-1).view(np.uint8).data, crc)
    return crc
