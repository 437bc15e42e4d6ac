"""Reads a URL that names one file, where it might also be a prefix."""

import contextlib
import os
from collections.abc import Iterator

from ...errors import CheckpointError
from .bucket.layout import is_written
from .bucket.store import ObjectStore, checked_url, local_path


@contextlib.contextmanager
def reading_if_file(url: str) -> Iterator[str | None]:
    """A local path with the file's contents, or None if there is none or a server keeps a job."""
    with contextlib.ExitStack() as stack:
        if (path := local_path(url)) is None and not is_written(url):
            prefix, _, name = checked_url(url).rpartition("/")
            with contextlib.suppress(CheckpointError, ValueError):  # as if only it may be read
                path = stack.enter_context(ObjectStore(prefix).downloaded(name))
        yield path if path and os.path.isfile(path) and os.path.getsize(path) else None
