"""How much more memory this process could use.

Asking is better than trying: past a container's limit an allocation does not fail, the kernel kills
the process.
"""

import math
import re
import resource
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROC = Path("/proc")
_CGROUPS = Path("/sys/fs/cgroup")
# By the controller's name in /proc/self/cgroup, which is empty for cgroup v2: the file with the
# limit, the file with the usage, and the statistic of cached files, which the kernel can evict.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def spare_bytes() -> float:
    """The least that the host, the cgroups and `ulimit` leave. Infinite where none of them says."""
    rooms = [1024 * _number(_PROC / "meminfo", "MemAvailable:"), *_cgroup_rooms()]
    for kind, used in (resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:"):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            rooms.append(limit - 1024 * _number(_PROC / "self/status", used))
    return min((room for room in rooms if not math.isnan(room)), default=math.inf)


def _cgroup_rooms() -> Iterator[float]:
    """What each cgroup above this process leaves. Slurm and systemd set limits on outer ones."""
    for controller, own in re.findall(r"(?m)^\d+:(|memory):/(.*)$", _text(_PROC / "self/cgroup")):
        limit, usage, cached = _CGROUP_FILES[controller]
        for group in PurePosixPath(own), *PurePosixPath(own).parents:
            folder = _CGROUPS / controller / group
            if (most := _number(folder / limit)) < 2**60:  # v1 writes "no limit" as nearly 2**63
                yield most - _number(folder / usage) + _number(folder / "memory.stat", cached)


def _number(path: Path, label: str = "") -> float:
    """The number after `label` at the start of a line of the file, or NaN."""
    found = re.search(rf"(?m)^{label}\s*(\d+)", _text(path))
    return math.nan if found is None else int(found[1])


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
