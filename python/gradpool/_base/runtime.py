"""Process-wide settings of the kernels."""

import os

from .. import _native
from . import cgroups, checks

_CORES = _native.num_threads()  # those that this process may run on


def simd_level() -> str:
    """The instruction set in use: "baseline", "avx2", "avx512" or "neon"."""
    return _native.simd_level()


def set_num_threads(n: int) -> None:
    """Sets how many threads share a pass over 4 MB or more. Results do not depend on it.

    The default is $GRADPOOL_NUM_THREADS, or else the least of: 8, the cores that the process may
    run on, $OMP_NUM_THREADS (which torchrun sets to 1), and its cgroups' CPU quotas, rounded up.
    """
    _native.set_num_threads(checks.integer("the number of threads", n, at_least=1, at_most=1024))


def read_environment() -> None:
    """Fits the number of threads to this process's share of the machine.

    Then applies $GRADPOOL_SIMD and $GRADPOOL_NUM_THREADS, which overrides that number.
    """
    limits = [_native.num_threads(), *_openmp_limit(), *cgroups.cpu_quotas()]
    _native.set_num_threads(min(limits))
    for variable, apply in (
        ("GRADPOOL_SIMD", lambda text: _native.select_simd(text.lower())),
        ("GRADPOOL_NUM_THREADS", lambda text: set_num_threads(_parsed(text))),
    ):
        if value := os.environ.get(variable, "").strip():
            try:
                apply(value)  # type: ignore[no-untyped-call]
            except ValueError as error:
                raise ValueError(f"${variable} is {value!r}, but {error}") from None


def lift_openmp_limit() -> None:
    """Unsets $OMP_NUM_THREADS, and takes the number of threads that would then have been chosen."""
    os.environ.pop("OMP_NUM_THREADS", None)
    _native.set_num_threads(_CORES)
    read_environment()


def _openmp_limit() -> list[int]:
    """The number of threads in $OMP_NUM_THREADS, which launchers set for each rank, if any."""
    # It may list a number for each level of nesting. A bad value is for OpenMP to complain of.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return [int(outermost)] if outermost.isdecimal() and int(outermost) > 0 else []


def _parsed(count: str) -> int:
    if not count.isdecimal():
        raise ValueError("the number of threads must be an integer above 0")
    return int(count)
