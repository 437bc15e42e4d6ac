"""A safetensors file replaced atomically, and checksummed from its first byte to its last."""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO

import safetensors
import safetensors.numpy

from ..._base.wording import printable
from ..._tensors.arrays import Array, numpy_dtype
from ...errors import CheckpointError

FORMAT = 1

FORMAT_KEY, _CHECKSUM_KEY, _MANIFEST_KEY = (
    "gradpool.format",
    "gradpool.sha256",
    "gradpool.manifest",
)
_BLANK = b"0" * 64  # what stands in the checksum's place while it is computed
# Users' text cannot imitate these: inside a JSON string, every quote is escaped.
_FORMAT = re.compile(rb'"gradpool\.format": ?"(\d{1,9})"')
_CHECKSUM = re.compile(rb'"gradpool\.sha256": ?"([0-9a-f]{64})"')
_HEADER_LIMIT = 100_000_000  # safetensors' own
_SCRATCH = ".partial"


def write(path: str, arrays: dict[str, Array], manifest: str) -> None:
    """Writes contiguous arrays. After a failure or a kill, the previous file is still whole."""
    metadata = {FORMAT_KEY: str(FORMAT), _CHECKSUM_KEY: _BLANK.decode(), _MANIFEST_KEY: manifest}
    try:
        with scratch_beside(path) as scratch:
            draft = os.path.join(scratch, "draft")
            with open(draft, "xb"):  # the mode that the user's umask gives a new file
                mode = os.stat(draft).st_mode
            safetensors.numpy.save_file(arrays, draft, metadata)
            with open(draft, "r+b") as file:
                header = _header(file)
                position, _, digest = _checksums(file, header)
                file.seek(position)
                file.write(digest)
                file.flush()
                os.fchmod(file.fileno(), os.stat(path).st_mode if os.path.exists(path) else mode)
                os.fsync(file.fileno())
            os.replace(draft, path)
        with _opened(os.path.dirname(path)) as directory:
            os.fsync(directory)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"cannot write checkpoint {path!r}: {error}") from error


def read(path: str) -> tuple[dict[str, Array], str]:
    """The arrays and the manifest. Nothing is parsed before the checksum has held."""
    try:
        with open(path, "rb") as file:
            header = _header(file)
            declared = _FORMAT.search(header)
            if declared is None:
                raise ValueError("it is not a gradpool checkpoint, or its header is damaged")
            if int(declared[1]) != FORMAT:
                raise ValueError(
                    f"its format version is {int(declared[1])}, and this gradpool reads up to "
                    f"{FORMAT}; upgrade gradpool to open a newer format"
                )
            _, stored, digest = _checksums(file, header)
            if stored != digest:
                raise ValueError("it is truncated or altered: the checksum does not match")
            # By descriptor, since a save may replace the path meanwhile.
            same_file = f"/dev/fd/{file.fileno()}"
            with safetensors.safe_open(same_file, "numpy", backend="pread") as opened:
                return tensors_of(opened), opened.metadata()[_MANIFEST_KEY]
    except (
        OSError,
        ValueError,
        TypeError,
        AttributeError,
        LookupError,
        safetensors.SafetensorError,
    ) as error:
        raise unreadable(path, error) from error


def tensors_of(opened: Any) -> dict[str, Array]:
    """The arrays of an open safetensors file, in the order of their data."""
    names = opened.offset_keys()
    if any(opened.get_slice(name).get_dtype() == "BF16" for name in names):
        numpy_dtype("bfloat16")  # safetensors asks NumPy for it by name
    return {name: opened.get_tensor(name) for name in names}


def unreadable(path: str, reason: object) -> CheckpointError:
    return CheckpointError(f"cannot load checkpoint {path!r}: {printable(str(reason))}")


@contextlib.contextmanager
def scratch_beside(path: str) -> Iterator[str]:
    """A directory on the same file system. Clears away those that killed saves left behind."""
    parent, name = os.path.split(path)
    prefix = f".{name[:100]}."
    for entry in os.listdir(parent):
        if re.fullmatch(rf"{re.escape(prefix)}\w{{8}}{re.escape(_SCRATCH)}", entry):
            stale = os.path.join(parent, entry)
            with contextlib.suppress(OSError), _opened(stale) as directory:
                fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails while a save has it
                shutil.rmtree(stale)
    with (
        tempfile.TemporaryDirectory(
            _SCRATCH, prefix, parent, ignore_cleanup_errors=True
        ) as scratch,
        _opened(scratch) as directory,
    ):
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield scratch


@contextlib.contextmanager
def _opened(directory: str) -> Iterator[int]:
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield fd
    finally:
        os.close(fd)


def _header(file: BinaryIO) -> bytes:
    """The file's length prefix and JSON header."""
    prefix = file.read(8)
    length = int.from_bytes(prefix, "little")
    if length > min(_HEADER_LIMIT, os.fstat(file.fileno()).st_size - 8):
        raise ValueError("it is truncated, or not a safetensors file: its header does not fit")
    return prefix + file.read(length)


def _checksums(file: BinaryIO, header: bytes) -> tuple[int, bytes, bytes]:
    """Where the checksum stands, what it says, and what it should say. Reads on to the end."""
    found = _CHECKSUM.search(header)
    if found is None:
        raise ValueError("its header is damaged: there is no checksum")
    digest = hashlib.sha256(header[: found.start(1)] + _BLANK + header[found.end(1) :])
    while chunk := file.read(1 << 20):
        digest.update(chunk)
    return found.start(1), found[1], digest.hexdigest().encode()
