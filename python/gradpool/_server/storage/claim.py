"""Keeps a second server off the checkpoint that one is serving with.

The claim is a `flock` on a hidden file beside the checkpoint, so it holds between processes, and
between hosts on NFS. The kernel ends it when its process dies, so a kill needs no cleaning up.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import weakref
from typing import BinaryIO

from ...errors import CheckpointError

_log = logging.getLogger("gradpool.checkpoint")

_open_locks: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


class InUseError(CheckpointError):
    """Another server has claimed the checkpoint."""


class Claim:
    """The exclusive right to write the checkpoint at `path`, until `release`."""

    def __init__(self, path: str) -> None:
        """Raises `InUseError` if another has the right, and OSError if nobody could write there."""
        self._lock_path = lock_path(path)
        while True:
            with contextlib.ExitStack() as on_failure:
                self._file = on_failure.enter_context(open(self._lock_path, "ab", buffering=0))
                _open_locks.add(self._file)
                try:
                    _lock(self._file, fcntl.LOCK_EX, path)
                except OSError as error:
                    _log.warning(
                        "cannot lock %r (%s), so a second server on it would not be refused",
                        path,
                        error.strerror,
                    )
                # The last holder may have removed the file between our opening and our locking it.
                if self._is_in_place():
                    on_failure.pop_all()
                    return

    def release(self) -> None:
        if not self._file.closed:
            with self._file, contextlib.suppress(OSError):
                if self._is_in_place():
                    os.unlink(self._lock_path)

    def _is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), os.stat(self._lock_path))
        except FileNotFoundError:
            return False


def check_unclaimed(path: str) -> None:
    """Raises `InUseError` if some server has claimed `path`."""
    with contextlib.suppress(OSError), open(lock_path(path), "rb") as file:
        _lock(file, fcntl.LOCK_SH, path)


def _lock(file: BinaryIO, kind: int, path: str) -> None:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InUseError(
            f"checkpoint {path!r} is in use by another server; stop that one, or choose another "
            "path"
        ) from None


def lock_path(path: str) -> str:
    parent, name = os.path.split(path)
    if len(os.fsencode(name)) > 240:  # too near the 255 bytes that a name may have
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return os.path.join(parent, f".{name}.lock")


def _close_in_child() -> None:
    """A forked child shares its parent's locks, and would keep them after the parent's death."""
    for file in list(_open_locks):
        file.close()


os.register_at_fork(after_in_child=_close_in_child)
