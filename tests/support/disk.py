"""A directory watched at every write, sync, rename and removal, for what a crash would leave.

with Disk(folder) as disk:
    ...                        # anything that writes there
for files, progress in disk.crashes:
    restore(files, elsewhere)  # and see what a restart makes of it

A kill leaves the files as they are, or with half of the write in progress. A power cut leaves what
had been synced of each file, under the names of the directory's last sync or under today's.
"""

import contextlib
import os
import pathlib
import stat
import threading
from unittest import mock

import safetensors


class Disk(contextlib.ExitStack):
    """Set `progress` as the test goes on. Each of the `crashes` has the latest that it could be."""

    def __init__(self, folder, synced=None):
        """`synced` is what the disk holds at first, by name. By default that is all there is."""
        super().__init__()
        self.progress = 0
        self._folder = pathlib.Path(folder)
        self._lock = threading.RLock()
        self._crashes = {}
        self._kept_open = {}  # by inode, so that no number is used twice
        self._names = self._listing()
        synced = contents(folder) if synced is None else synced
        self._synced = {inode: synced.get(name, b"") for name, inode in self._names.items()}

    def __enter__(self):
        for name in "pwrite", "fsync", "ftruncate", "replace", "unlink":
            self.enter_context(mock.patch.object(os, name, self._watched(name, getattr(os, name))))
        return self

    def __exit__(self, *exc_info):
        self.note()
        return super().__exit__(*exc_info)

    @property
    def crashes(self):
        return [(dict(files), progress) for files, progress in self._crashes.items()]

    def after_a_power_cut(self):
        with self._lock:
            return {name: self._synced.get(inode, b"") for name, inode in self._names.items()}

    def note(self):
        """Adds what a crash would leave at this moment."""
        with self._lock:
            listing = self._listing()
            for files in (
                {name: self._content(inode) for name, inode in listing.items()},
                {name: self._synced.get(inode, b"") for name, inode in listing.items()},
                self.after_a_power_cut(),
            ):
                self._crashes[tuple(sorted(files.items()))] = self.progress

    def _watched(self, name, call):
        def watched(*args, **kwargs):
            with self._lock:
                self.note()
                if name == "fsync":  # with no need to wait for the real disk
                    return self._sync(args[0])
                if name == "pwrite":
                    call(args[0], args[1][: len(args[1]) // 2], args[2])
                    self.note()
                return call(*args, **kwargs)

        return watched

    def _sync(self, fd):
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            self._names = self._listing()
        else:
            inode = self._keep_open(f"/proc/self/fd/{fd}")
            self._synced[inode] = self._content(inode)

    def _listing(self):
        listing = {}
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                listing[path.name] = self._keep_open(path)
        return listing

    def _keep_open(self, path):
        file = open(path, "rb")  # noqa: SIM115
        inode = os.fstat(file.fileno()).st_ino
        if self._kept_open.setdefault(inode, file) is file:
            self.callback(file.close)
        else:
            file.close()
        return inode

    def _content(self, inode):
        fd = self._kept_open[inode].fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0)


def finish_checkpoints():
    """Waits for the checkpoints that journals take in the background, which rename and delete."""
    for thread in threading.enumerate():
        if thread.name == "gradpool-save":
            thread.join()


def features_of(checkpoint):
    with safetensors.safe_open(checkpoint, "numpy") as file:
        assert file.metadata()["gradpool.format"] == "2"
        return set(file.metadata()["gradpool.requires"].split(","))


def contents(folder):
    return {
        path.name: path.read_bytes() for path in pathlib.Path(folder).iterdir() if path.is_file()
    }


def restore(files, folder):
    """Makes a directory hold just these files."""
    folder.mkdir(exist_ok=True)
    for path in folder.iterdir():
        path.unlink()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder
