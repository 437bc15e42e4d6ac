"""The limits that Linux's control groups put on this process, as in a container.

Slurm and systemd set them on outer groups, so every group above the process's own counts. A group
that has no limit, or whose files cannot be read, is passed over.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

_SELF = Path("/proc/self")
# By cgroup version: the files with the quota and its period.
_CPU_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}
# The files with the limit and the usage, and the statistic of cached files, which can be evicted.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    2: ("memory.max", "memory.current", "inactive_file"),
}


def cpu_quotas(process: Path = _SELF) -> Iterator[int]:
    """Each group's quota, in cores rounded up."""
    for version, folder in _groups("cpu", process):
        with contextlib.suppress(OSError, ValueError):  # no quota is "max" in version 2
            text = " ".join((folder / name).read_text() for name in _CPU_FILES[version])
            quota, period = map(int, text.split())
            if quota > 0 and period > 0:  # and -1 in version 1
                yield -(-quota // period)


def spare_memory(process: Path = _SELF) -> Iterator[int]:
    """How many more bytes each group's limit allows."""
    for version, folder in _groups("memory", process):
        limit, usage, cached = _MEMORY_FILES[version]
        with contextlib.suppress(OSError, ValueError, KeyError):  # no limit is "max" in version 2
            if (most := int((folder / limit).read_text())) < 2**60:  # and nearly 2**63 in version 1
                statistics = dict(map(str.split, _lines(folder / "memory.stat")))
                yield most - int((folder / usage).read_text()) + int(statistics[cached])


def _groups(controller: str, process: Path) -> Iterator[tuple[int, Path]]:
    """The version and the folder of each group through which `controller` may limit the process."""
    paths = {}  # by controller; version 2 has one path for all, under ""
    with contextlib.suppress(OSError, ValueError):
        for line in _lines(process / "cgroup"):
            _, controllers, path = line.split(":", 2)
            paths.update(dict.fromkeys(controllers.split(","), Path(path)))
        for line in _lines(process / "mountinfo"):
            mount, _, filesystem = line.partition(" - ")
            kind, *_, options = filesystem.split(" ")
            if kind == "cgroup2":
                version, own = 2, paths.get("")
            elif kind == "cgroup" and controller in options.split(","):
                version, own = 1, paths.get(controller)
            else:
                continue
            # A container may have just its own subtree mounted, whose top is `root`.
            root, point = (Path(_unescaped(field)) for field in mount.split(" ")[3:5])
            if own is not None and own.is_relative_to(root) and ".." not in own.parts:
                below = own.relative_to(root)
                yield from ((version, point / each) for each in (below, *below.parents))


def _lines(file: Path) -> list[str]:
    return os.fsdecode(file.read_bytes()).rstrip("\n").split("\n")


def _unescaped(field: str) -> str:
    """Undoes mountinfo's octal escapes of spaces and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
