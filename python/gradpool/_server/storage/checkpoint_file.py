"""The container of a checkpoint: a checksummed safetensors file that is replaced atomically.

This module knows arrays, a manifest as text, and the features that a reader needs. What the
manifest says is `manifest.py`'s business. docs/formats.md describes the bytes.
"""

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from ..._base.wording import listed, printable
from ..._tensors.arrays import DTYPES, Array, dtype_name, numpy_dtype
from ...errors import CheckpointError
from . import files

# Format 2 is format 1 with a list of the features that a reader needs.
FORMAT = 2
FEATURES = frozenset(
    {
        "packed",
        "median",
        "trimmed_mean",
        "custom",
        "staleness_exponent",
        "repeats",
        "Yogi",
        "SparseAdam",
        "journal",
        "fragments",
        "origin",
        "job",
    }
)

FORMAT_KEY = "gradpool.format"
_CHECKSUM_KEY = "gradpool.sha256"
_MANIFEST_KEY = "gradpool.manifest"
_REQUIRES_KEY = "gradpool.requires"
_BLANK = b"0" * 64  # what stands in the checksum's place while it is computed
# Users' text cannot imitate these: inside a JSON string, every quote is escaped.
_FORMAT = re.compile(rb'"gradpool\.format": ?"(\d{1,9})"')
_CHECKSUM = re.compile(rb'"gradpool\.sha256": ?"([0-9a-f]{64})"')
_HEADER_LIMIT = 100_000_000  # safetensors' own
_ENTRY_BYTES = 80  # the most that an array adds to the header, besides its name and shape
_ALIGNMENT = 8  # of each array in a packed file


class Contents(NamedTuple):
    """What was read from a checkpoint."""

    arrays: dict[str, Array]
    manifest: str
    checksum: str  # of the whole file, so it also tells one file from another


def write(
    path: str, arrays: dict[str, Array], manifest: str, requires: Collection[str] = ()
) -> str:
    """Replaces the file at `path`, and returns the new one's checksum."""
    with drafted(path, arrays, manifest, requires) as publish:
        return publish()


@contextlib.contextmanager
def drafted(
    path: str,
    arrays: dict[str, Array],
    manifest: str,
    requires: Collection[str],
    *,
    like: str | None = None,
    trial: bool = False,
) -> Iterator[Callable[[], str]]:
    """Streams contiguous arrays to a draft beside `path`, after which they are free to change.

    It gives the function that does the slow rest: checksumming and syncing the draft, and renaming
    it. That returns the checksum. See `files.drafted`.
    """

    def publish() -> str:
        checksum = _seal(draft)
        put_in_place()
        return checksum

    with _writing(path), files.drafted(path, like=like, trial=trial) as (draft, put_in_place):
        _stream(draft, arrays, manifest, requires)
        yield publish


def write_temporary(
    path: str, arrays: dict[str, Array], manifest: str, requires: Collection[str]
) -> None:
    """Writes a file that is only to be sent on, and so need never reach the disk."""
    with _writing(path):
        _stream(path, arrays, manifest, requires)
        _seal(path)


def _stream(path: str, arrays: dict[str, Array], manifest: str, requires: Collection[str]) -> None:
    if _header_fits(arrays, manifest):
        safetensors.numpy.save_file(arrays, path, _metadata(requires) | {_MANIFEST_KEY: manifest})
    else:
        _save_packed(path, arrays, manifest, _metadata([*requires, "packed"]))


def _seal(path: str) -> str:
    """Fills in the checksum, and returns it."""
    with open(path, "r+b") as file:
        stored = _stored_checksum(_header(file))
        checksum = _computed_checksum(file, stored)
        file.seek(stored.start(1))
        file.write(checksum)
    return checksum.decode()


@contextlib.contextmanager
def _writing(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise unwritable(path, error) from error


def read(path: str) -> Contents:
    """Reads a whole checkpoint. Nothing is parsed before the checksum has held."""
    with (
        _opened(path, verify=True) as (file, manifest, checksum),
        # By descriptor, since a save may replace the path meanwhile.
        safetensors.safe_open(f"/dev/fd/{file.fileno()}", "numpy", backend="pread") as opened,
    ):
        packed = _MANIFEST_KEY not in opened.metadata()
        return Contents(_unpacked(opened) if packed else tensors_of(opened), manifest, checksum)


def peek(path: str, *, verify: bool = False) -> Contents:
    """Reads only the manifest and the stored checksum. That is quick, unless it must `verify`."""
    with _opened(path, verify=verify) as (_, manifest, checksum):
        return Contents({}, manifest, checksum)


def tensors_of(opened: Any) -> dict[str, Array]:
    """The arrays of an open safetensors file, in the order of their data."""
    names = opened.offset_keys()
    if any(opened.get_slice(name).get_dtype() == "BF16" for name in names):
        numpy_dtype("bfloat16")  # safetensors asks NumPy for it by name
    return {name: opened.get_tensor(name) for name in names}


def unreadable(path: str, reason: object) -> CheckpointError:
    return CheckpointError(f"cannot load checkpoint {path!r}: {printable(str(reason))}")


def unwritable(path: str, reason: object) -> CheckpointError:
    return CheckpointError(f"cannot write checkpoint {path!r}: {reason}")


# The header


class _Header(msgspec.Struct):
    """The part of a safetensors header that leads to the manifest.

    The library would map the whole file to read it, for which a server may have no room.
    """

    metadata: dict[str, str] = msgspec.field(name="__metadata__")
    manifest: dict[str, Any] = {}  # in a packed file, the entry of the array that holds it


def _metadata(requires: Collection[str]) -> dict[str, str]:
    features = ",".join(sorted(requires))
    return {FORMAT_KEY: str(FORMAT), _CHECKSUM_KEY: _BLANK.decode(), _REQUIRES_KEY: features}


@contextlib.contextmanager
def _opened(path: str, *, verify: bool) -> Iterator[tuple[BinaryIO, str, str]]:
    """The open file, its manifest and its checksum, if this gradpool can use it."""
    try:
        if os.path.isdir(path):
            raise ValueError(
                "it is a directory; if a server keeps its job there, give its file:// URL"
            )
        with open(path, "rb") as file:
            header = _header(file)
            declared = _FORMAT.search(header)
            if declared is None:
                raise ValueError("it is not a gradpool checkpoint, or its header is damaged")
            if not 1 <= int(declared[1]) <= FORMAT:
                raise ValueError(
                    f"its format version is {int(declared[1])}, and this gradpool reads up to "
                    f"{FORMAT}; upgrade gradpool to open a newer format"
                )
            stored = _stored_checksum(header)
            if verify and stored[1] != _computed_checksum(file, stored):
                raise ValueError("it is truncated or altered: the checksum does not match")
            parsed = msgspec.json.decode(header[8:], type=_Header)
            if "packed" in _required_features(parsed.metadata):
                start, end = parsed.manifest["data_offsets"]
                file.seek(len(header) + start)
                manifest = file.read(min(end - start, os.fstat(file.fileno()).st_size)).decode()
            else:
                manifest = parsed.metadata[_MANIFEST_KEY]
            yield file, manifest, stored[1].decode()
    except (
        OSError,
        ValueError,
        TypeError,
        AttributeError,
        LookupError,
        OverflowError,
        RecursionError,
        msgspec.DecodeError,
        safetensors.SafetensorError,
    ) as error:
        raise unreadable(path, error) from error


def _required_features(metadata: dict[str, str]) -> list[str]:
    """The features that a file requires. Raises if one of them, or a key, is unknown."""
    if (metadata[FORMAT_KEY] == "1") == (_REQUIRES_KEY in metadata):
        raise ValueError("its header is damaged: its format and its list of features disagree")
    requires = metadata[_REQUIRES_KEY].split(",") if metadata.get(_REQUIRES_KEY) else []
    keys = metadata.keys() - {FORMAT_KEY, _CHECKSUM_KEY, _MANIFEST_KEY, _REQUIRES_KEY}
    if lacking := sorted(keys | (set(requires) - FEATURES)):
        raise ValueError(
            f"it needs {listed(lacking)}, which this gradpool lacks; upgrade gradpool to open it"
        )
    return requires


def _header(file: BinaryIO) -> bytes:
    """The file's length prefix and JSON header."""
    prefix = file.read(8)
    length = int.from_bytes(prefix, "little")
    if length > min(_HEADER_LIMIT, os.fstat(file.fileno()).st_size - 8):
        raise ValueError("it is truncated, or not a safetensors file: its header does not fit")
    return prefix + file.read(length)


def _stored_checksum(header: bytes) -> re.Match[bytes]:
    found = _CHECKSUM.search(header)
    if found is None:
        raise ValueError("its header is damaged: there is no checksum")
    return found


def _computed_checksum(file: BinaryIO, stored: re.Match[bytes]) -> bytes:
    """The checksum of the header in which `stored` was found, and of the rest of the file."""
    header = stored.string
    digest = hashlib.sha256(header[: stored.start(1)] + _BLANK + header[stored.end(1) :])
    while chunk := file.read(1 << 20):
        digest.update(chunk)
    return digest.hexdigest().encode()


# Packed files. A safetensors header cannot pass 100 MB, which the names of a model with very many
# tensors can. Such a file has three arrays of bytes: the manifest, an index, and the data.


def _header_fits(arrays: dict[str, Array], manifest: str) -> bool:
    text = msgspec.json.encode([manifest, {name: array.shape for name, array in arrays.items()}])
    return len(text) + _ENTRY_BYTES * len(arrays) + 1024 <= _HEADER_LIMIT


def _save_packed(
    path: str, arrays: dict[str, Array], manifest: str, metadata: dict[str, str]
) -> None:
    """Streams the arrays out one by one, where safetensors would need them joined in memory."""
    text = manifest.encode()
    index = msgspec.json.encode({name: (dtype_name(a), a.shape) for name, a in arrays.items()})
    data_bytes = sum(array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays.values())
    entries: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, size in ("manifest", len(text)), ("index", len(index)), ("data", data_bytes):
        entries[name] = {"dtype": "U8", "shape": [size], "data_offsets": [end, end := end + size]}
    header = msgspec.json.encode(entries)
    with open(path, "wb") as file:
        file.writelines([len(header).to_bytes(8, "little"), header, text, index])
        for array in arrays.values():
            file.write(array.reshape(-1).view(np.uint8).data)
            file.write(bytes(-array.nbytes % _ALIGNMENT))


def _unpacked(opened: Any) -> dict[str, Array]:
    index = msgspec.json.decode(
        opened.get_tensor("index").data, type=dict[str, tuple[str, tuple[int, ...]]]
    )
    data, arrays, start = opened.get_tensor("data"), {}, 0
    for name, (dtype, shape) in index.items():
        if dtype not in DTYPES:
            raise ValueError("its index is damaged")
        arrays[name] = array = np.ndarray(shape, numpy_dtype(dtype), data, start)
        start += array.nbytes + -array.nbytes % _ALIGNMENT
    return arrays
