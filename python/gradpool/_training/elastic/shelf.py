"""Where an elastic job's checkpoint is kept: in one file, or under a prefix in a bucket.

A rank 0 may be suspended at any point of a save, and go on after its successor has saved later
steps. Both kinds of shelf keep the later ones.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

from ..._server.storage import anywhere, files
from ..._server.storage.bucket.store import ObjectStore, is_url, local_path
from ...errors import CheckpointError

StepsIn = Callable[[str], int]  # reads those of the file at a path
Write = Callable[[str], object]  # writes a file at a path


def shelf_at(place: str, steps_in: StepsIn) -> "FileShelf | BucketShelf":
    """A file:// URL is a prefix only if it names a folder."""
    if not is_url(place):
        return FileShelf(place, steps_in)
    if (path := local_path(place)) and not os.path.isdir(path):
        return FileShelf(path, steps_in, makes_folder=True)
    return BucketShelf(place)


class FileShelf:
    def __init__(self, path: str, steps_in: StepsIn, *, makes_folder: bool = False) -> None:
        self._path, self._steps_in = os.path.realpath(path), steps_in
        self._makes_folder = makes_folder

    def check_writable(self) -> None:
        if self._makes_folder:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
        with files.drafted(self._path):
            pass

    def steps(self) -> int:
        return self._steps_in(self._path) if os.path.exists(self._path) else 0

    @contextlib.contextmanager
    def reading(self) -> Iterator[str | None]:
        yield self._path if os.path.exists(self._path) else None

    def put(self, steps: int, write: Write) -> None:
        """An earlier saver may have looked at the file before this one replaced it.

        So its draft is taken away. If it has just been renamed over this one's, this saves again.
        """
        while True:
            with files.drafted(self._path) as (draft, publish):
                write(draft)
                if self.steps() > steps:
                    return
                with contextlib.suppress(FileNotFoundError):
                    publish()
            for scratch in files.scratches_of(self._path):
                with contextlib.suppress(OSError, CheckpointError):  # it is gone, or not written
                    if self._steps_in(other := os.path.join(scratch, "draft")) < steps:
                        os.unlink(other)
            if self.steps() >= steps:
                return


class BucketShelf:
    """Each save is an object that is named after its steps, and the greatest name counts.

    One object would not do, since an upload in parts cannot be made conditional.
    """

    def __init__(self, url: str) -> None:
        self._bucket = ObjectStore(url)

    def check_writable(self) -> None:
        self._bucket.put(name := f"probe/{secrets.token_hex(8)}", b"")
        self._bucket.delete([name])

    def steps(self) -> int:
        return max(self._saves(), default=0)

    @contextlib.contextmanager
    def reading(self) -> Iterator[str | None]:
        """Before the first save, the URL may name a file that was copied there."""
        while saves := self._saves():
            with self._bucket.downloaded(_name(saves[-1])) as copy:
                if copy is not None:  # or else a later save has deleted it
                    yield copy
                    return
        with anywhere.reading_if_file(self._bucket.url) as copy:
            yield copy

    def put(self, steps: int, write: Write) -> None:
        with files.temporary() as draft:
            write(draft)
            self._bucket.put(_name(steps), Path(draft))
        self._bucket.delete([_name(earlier) for earlier in self._saves()[:-1]])

    def _saves(self) -> list[int]:
        found = (
            re.fullmatch(r"steps/(\d{20})\.safetensors", n) for n in self._bucket.sizes("steps")
        )
        return sorted(int(each[1]) for each in found if each)


def _name(steps: int) -> str:
    return f"steps/{steps:020}.safetensors"
