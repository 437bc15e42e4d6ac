"""Syncs and atomic replacement that work on local disks, NFS, SMB and FUSE mounts alike."""

import contextlib
import errno
import fcntl
import hashlib
import math
import os
import re
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

_SCRATCH = ".partial"
_LOCKING_SECONDS = 3600  # by which a scratch directory is surely locked, though clocks differ
# How a file system says that it does not offer a call. Any other error is a failure of the disk.
_NOT_OFFERED = {
    errno.EACCES,
    errno.EBADF,
    errno.EINVAL,
    errno.EISDIR,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.ENOTTY,
    errno.EOPNOTSUPP,
    errno.EPERM,
}


@contextlib.contextmanager
def _if_offered() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NOT_OFFERED:
            raise


def sync_file(fd: int) -> None:
    """Makes a file's contents survive a power cut."""
    if sys.platform == "darwin":  # whose fsync leaves them in the drive's cache
        with _if_offered():
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
    os.fsync(fd)


def sync_directory(path: str) -> None:
    """Makes the creation, renaming or removal of the file at `path` survive a power cut."""
    with _if_offered():
        fd = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
        try:
            sync_file(fd)
        finally:
            os.close(fd)


def free_bytes(path: str) -> float:
    """The room beside `path`. Infinite on a mount that does not say."""
    with contextlib.suppress(OSError):
        if (usage := shutil.disk_usage(os.path.dirname(path))).total:
            return usage.free
    return math.inf


@contextlib.contextmanager
def drafted(
    path: str, *, like: str | None = None, trial: bool = False
) -> Iterator[tuple[str, Callable[[], None]]]:
    """The path of a draft to write, and the function that syncs it and renames it to `path`.

    After a failure or a kill, the previous file is still whole. The new one gets the permissions of
    the file `like`, by default the one that it replaces. A `trial` is renamed within the scratch
    directory, and so deleted.
    """

    def publish() -> None:
        with open(draft, "r+b") as file:
            with contextlib.suppress(OSError):  # some mounts give all their files one mode
                os.fchmod(file.fileno(), os.stat(peer).st_mode if os.path.exists(peer) else mode)
            sync_file(file.fileno())
        os.replace(draft, os.path.join(scratch, "trial") if trial else path)
        sync_directory(path)

    peer = like or path
    with scratch_beside(path) as scratch:
        draft = os.path.join(scratch, "draft")
        with open(draft, "xb"):  # the mode that the user's umask gives a new file
            mode = os.stat(draft).st_mode
        yield draft, publish


@contextlib.contextmanager
def temporary() -> Iterator[str]:
    """A path to write under $TMPDIR. If this process is killed, the next one clears it away."""
    with scratch_beside(os.path.join(tempfile.gettempdir(), "gradpool")) as scratch:
        yield os.path.join(scratch, "file")


@contextlib.contextmanager
def scratch_beside(path: str) -> Iterator[str]:
    """A temporary directory beside `path`. Clears away those that killed saves left behind.

    One that is in use has a lock on a file in it. NFS shows no other host a lock on a directory.
    """
    for stale in scratches_of(path):
        with contextlib.suppress(OSError):
            is_public = os.stat(os.path.dirname(path)).st_mode & stat.S_ISVTX  # as /tmp is
            if is_public and os.lstat(stale).st_uid != os.geteuid():
                continue
            is_empty = set(os.listdir(stale)) <= {"lock"}
            if is_empty and time.time() < os.stat(stale).st_mtime + _LOCKING_SECONDS:
                continue  # another process has just made it, and is about to lock it
            with open(os.path.join(stale, "lock"), "ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails while a save has it
            shutil.rmtree(stale)  # only now, since NFS cannot remove an open file
    with (
        tempfile.TemporaryDirectory(
            _SCRATCH, _scratch_prefix(path), os.path.dirname(path), ignore_cleanup_errors=True
        ) as scratch,
        open(os.path.join(scratch, "lock"), "ab") as lock,
    ):
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield scratch


def scratches_of(path: str) -> list[str]:
    """The directories that `scratch_beside` has made, in any process, and that are still there."""
    pattern = rf"{re.escape(_scratch_prefix(path))}\w{{8}}{re.escape(_SCRATCH)}"
    parent = os.path.dirname(path)
    names = os.listdir(parent) if os.access(parent, os.R_OK) else []
    return [os.path.join(parent, each) for each in names if re.fullmatch(pattern, each)]


def _scratch_prefix(path: str) -> str:
    """At most 178 bytes, of the 255 that a name may have."""
    name = os.path.basename(path)
    return f".{name[:40]}.{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"
