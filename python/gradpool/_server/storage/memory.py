"""How much more memory this process could use.

Asking is better than trying: past a container's limit an allocation does not fail, the kernel kills
the process.
"""

import contextlib
import math
import re
import resource
from pathlib import Path

from ..._base import cgroups

_PROC = Path("/proc")


def spare_bytes() -> float:
    """The least that the host, the cgroups and `ulimit` leave. Infinite where none of them says."""
    rooms = [
        1024 * _number(_PROC / "meminfo", "MemAvailable:"),
        *cgroups.spare_memory(_PROC / "self"),
    ]
    for kind, used in (resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(limit - 1024 * _number(_PROC / "self/status", used))
    return min((room for room in rooms if not math.isnan(room)), default=math.inf)


def _number(path: Path, label: str) -> float:
    """The number after `label` at the start of a line of the file, or NaN."""
    with contextlib.suppress(OSError):
        if found := re.search(rf"(?m)^{label}\s*(\d+)", path.read_text(errors="replace")):
            return int(found[1])
    return math.nan
