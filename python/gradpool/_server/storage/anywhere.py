"""Reads and writes one file, at a path or at an s3://, gs://, az:// or file:// URL."""

import contextlib
import os
import tempfile
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

from ...errors import CheckpointError
from . import files
from .bucket.layout import is_written
from .bucket.store import ObjectStore, checked_url, is_url


@contextlib.contextmanager
def reading(location: str | os.PathLike[str]) -> Iterator[str | None]:
    """A local path with the file's contents, or None if there is no such file.

    A store that fails raises CheckpointError, after half a minute of trying if that might help.
    """
    if (path := _local(location)) is not None:
        yield path if os.path.exists(path) else None
        return
    bucket, name = _object(str(location))
    with bucket.downloaded(name) as copy:
        yield copy


@contextlib.contextmanager
def reading_if_file(location: str) -> Iterator[str | None]:
    """`reading`, where a URL may also be a server's prefix. That gives None."""
    with contextlib.ExitStack() as stack:
        if (path := _local(location)) is None and not is_written(location):
            with contextlib.suppress(CheckpointError, ValueError):  # as if only it may be read
                path = stack.enter_context(reading(location))
        yield path if path and os.path.isfile(path) and os.path.getsize(path) else None


@contextlib.contextmanager
def replacing(location: str | os.PathLike[str]) -> Iterator[str]:
    """A local path to write. Unless the block raises, it then replaces the file, atomically."""
    if (path := _local(location)) is not None:
        with files.drafted(path) as (draft, publish):
            yield draft
            publish()
        return
    bucket, name = _object(str(location))
    with tempfile.TemporaryDirectory(prefix="gradpool-") as folder:
        yield (draft := os.path.join(folder, "file"))
        bucket.put(name, Path(draft))


def _local(location: str | os.PathLike[str]) -> str | None:
    if not is_url(location):
        return os.path.realpath(os.fsdecode(location))
    scheme, _, rest = checked_url(str(location)).partition("://")
    return os.path.realpath(urllib.parse.unquote(rest)) if scheme == "file" else None


def _object(url: str) -> tuple[ObjectStore, str]:
    prefix, _, name = checked_url(url).rpartition("/")
    if prefix.endswith("/"):
        raise ValueError(
            f"{url!r} names a bucket; add the file's name, as in {url}/run.safetensors"
        )
    return ObjectStore(prefix), name
