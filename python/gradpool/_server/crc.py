"""zlib's CRC-32, several times as fast for a payload."""

import zlib

from .._native import fold_for_crc32

_LEAST_BYTES = 2048  # below which zlib alone is faster


def crc32(data: bytes | bytearray | memoryview, crc: int = 0) -> int:
    folded = fold_for_crc32(data, crc) if len(data) >= _LEAST_BYTES else None
    return zlib.crc32(data, crc) if folded is None else zlib.crc32(folded, 0xFFFFFFFF)
