"""The CPU quotas that Linux's control groups put on this process, as in a container."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path


def cpu_quotas(process: Path = Path("/proc/self")) -> Iterator[int]:
    """The quota of this process's cgroup, and of each one above it, in cores rounded up.

    A cgroup that has no quota, or whose files cannot be read, yields nothing.
    """
    with contextlib.suppress(OSError, ValueError):
        for folder, files in _cgroup_folders(process):
            with contextlib.suppress(OSError, ValueError):  # no quota is "max" in version 2
                text = " ".join((folder / name).read_text() for name in files)
                quota, period = map(int, text.split())
                if quota > 0 and period > 0:  # and -1 in version 1
                    yield -(-quota // period)


def _cgroup_folders(process: Path) -> Iterator[tuple[Path, list[str]]]:
    """The folder of each cgroup that limits the process, with the files of its quota and period."""
    paths = {}  # by controller; version 2 has one path for all, under ""
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), Path(path)))
    for line in _lines(process / "mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind == "cgroup2":
            controller, files = "", ["cpu.max"]
        elif kind == "cgroup" and "cpu" in options.split(","):
            controller, files = "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may have just its own subtree mounted, whose top is `root`.
        root, point = (Path(_unescaped(field)) for field in mount.split(" ")[3:5])
        own = paths.get(controller)
        if own is not None and own.is_relative_to(root) and ".." not in own.parts:
            below = own.relative_to(root)
            yield from ((point / each, files) for each in (below, *below.parents))


def _lines(file: Path) -> list[str]:
    return os.fsdecode(file.read_bytes()).rstrip("\n").split("\n")


def _unescaped(field: str) -> str:
    """Undoes mountinfo's octal escapes of spaces and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
