"""Process-wide settings of the kernels."""

import os

from .. import _native
from . import checks


def simd_level() -> str:
    """The instruction set in use: "baseline", "avx2", "avx512" or "neon"."""
    return _native.simd_level()


def set_num_threads(n: int) -> None:
    """Sets how many threads a large kernel uses. Results do not depend on it."""
    _native.set_num_threads(checks.integer("the number of threads", n, at_least=1, at_most=1024))


def read_environment() -> None:
    """Applies $GRADPOOL_SIMD and $GRADPOOL_NUM_THREADS."""
    for variable, apply in (
        ("GRADPOOL_SIMD", lambda text: _native.select_simd(text.lower())),
        ("GRADPOOL_NUM_THREADS", lambda text: set_num_threads(_parsed(text))),
    ):
        if value := os.environ.get(variable, "").strip():
            try:
                apply(value)  # type: ignore[no-untyped-call]
            except ValueError as error:
                raise ValueError(f"${variable} is {value!r}, but {error}") from None


def _parsed(count: str) -> int:
    if not count.isdecimal():
        raise ValueError("the number of threads must be an integer above 0")
    return int(count)
