"""Reads the tensors of a model's file or folder. Nothing in one is ever unpickled."""

import contextlib
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import msgspec
import numpy as np
import safetensors

from .._base.progress_bar import progress_bar
from .._base.wording import listed, quoted
from .._server.parameter_server import ParameterServer, coordinator_of, load_to_read
from .._server.storage import checkpoint_file
from .._server.storage.bucket.store import is_url
from .._tensors.arrays import Array, numpy_dtype

_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
# What the libraries raise for a damaged or foreign file.
_UNREADABLE = (
    EOFError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    msgspec.ValidationError,
    safetensors.SafetensorError,
    zipfile.BadZipFile,
    zlib.error,
)
_DTYPES = {"F64", "F32", "F16", "BF16", "BOOL"} | {f"{s}{n}" for s in "IU" for n in (8, 16, 32, 64)}
_UNPICKLE = (
    "which is never read since it could run code; if you trust it, convert it with "
    "safetensors.torch.save_file(torch.load(FILE), NEW_FILE), or with save_pretrained"
)
_CONVERT = "load it with its own library, and save its tensors as .safetensors or .npz"
# Files that people give by mistake, by how they begin.
_FOREIGN: dict[bytes | tuple[bytes, ...], str] = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself; run `git lfs pull`",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): f"a pickle, {_UNPICKLE}",
    b"\x93NUMPY": "a single array with no name; save it with numpy.savez(FILE, name=array)",
    b"GGUF": f"a GGUF file; {_CONVERT}",
    b"\x89HDF": f"an HDF5 file; {_CONVERT}",
    (b"<!DOCTYPE", b"<!doctype", b"<html"): "a web page, not the file itself; download it again",
}

Wanted = Callable[[str], bool]  # whether to read the tensor of that name


class ModelFile(NamedTuple):
    """What one file holds."""

    path: str
    tensors: dict[str, Array]
    buffers: tuple[str, ...] = ()  # only a checkpoint knows its own


class _Index(msgspec.Struct):
    """The list of a Hugging Face model's files."""

    weight_map: dict[str, str]  # each tensor's file


def read_model(path: str, wanted: Wanted) -> list[ModelFile]:
    """A file's contents, or those of each file that an index or a Hugging Face folder has."""
    if is_url(path):
        return [_read_checkpoint(path, wanted)]
    if os.path.isdir(path):
        path = _weights_in(path)
    if path.lower().endswith(".json"):
        return _read_indexed(path, wanted)
    with _reading(path, "a .safetensors or .npz file"):
        read = _read_npz if path.lower().endswith(".npz") else _read_safetensors
        return [read(path, wanted)]


def saved_server(path: str) -> ParameterServer:
    """The server that a checkpoint and its journal hold. Raises if it has no model."""
    server = load_to_read(path)
    if coordinator_of(server).state.model is None:
        raise ValueError(f"the server that saved {path!r} had no model yet")
    return server


def _weights_in(folder: str) -> str:
    """The file that from_pretrained would start from."""
    for name in (_WHOLE, _INDEX):
        if os.path.lexists(path := os.path.join(folder, name)):
            return path
    names = sorted(os.listdir(folder))
    problem = f"cannot read {folder!r}: Is a directory with neither {_WHOLE} nor {_INDEX}"
    if others := [n for n in names if n.endswith((".safetensors", ".safetensors.index.json"))]:
        problem += f"; name the files to take from it, such as {listed(others)}"
    elif pickles := [name for name in names if name.endswith((".bin", ".pt", ".pth", ".ckpt"))]:
        problem += f"; {quoted(pickles[0])} will be a pickle from torch.save, {_UNPICKLE}"
    raise ValueError(problem)


def _read_indexed(path: str, wanted: Wanted) -> list[ModelFile]:
    """The shards that an index lists, each of which must hold the tensors that it is listed for."""
    with _reading(path, "an index of safetensors shards"):
        index = msgspec.convert(json.loads(Path(path).read_bytes()), _Index).weight_map
    locations = {}
    for shard in sorted(set(index.values())):
        if os.path.isabs(shard) or ".." in PurePosixPath(shard).parts:
            raise ValueError(f"{path!r} lists the shard {quoted(shard)}, outside its own folder")
        locations[shard] = os.path.join(os.path.dirname(path), shard)
    files, done = {}, 0
    total = sum(map(os.path.getsize, filter(os.path.isfile, locations.values())))
    with progress_bar(f"Reading {len(locations)} files", total, lambda: done):
        for shard, location in locations.items():
            with _reading(location, f"a shard that {path!r} lists"):
                files[shard] = _read_safetensors(location, wanted)
                done += os.path.getsize(location)
    for name, shard in index.items():
        if name not in files[shard].tensors and wanted(name):
            raise ValueError(
                f"{path!r} lists {quoted(name)} in the shard {quoted(shard)}, which lacks it; "
                "download or save the whole model again"
            )
    return list(files.values())


def _read_npz(path: str, wanted: Wanted) -> ModelFile:
    with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        tensors = _read_each(path, filter(wanted, archive), archive.__getitem__)
    for name, member in tensors.items():
        if not isinstance(member, np.ndarray):
            raise ValueError(f"its member {name!r} is not an array")
        if member.dtype == "V2":
            raise ValueError(f"NumPy did not record that {name!r} is bfloat16; use safetensors")
    return ModelFile(path, tensors)


def _read_safetensors(path: str, wanted: Wanted) -> ModelFile:
    """The tensors are in the order of their data, the only one that the format keeps."""
    with open(path, "rb"), safetensors.safe_open(path, "numpy") as file:  # for open()'s errors
        if checkpoint_file.FORMAT_KEY not in (file.metadata() or ()):
            names = list(filter(wanted, file.offset_keys()))
            for name in names:
                _check_dtype(name, file.get_slice(name).get_dtype())
            return ModelFile(path, _read_each(path, names, file.get_tensor))
    return _read_checkpoint(path, wanted)


def _read_each(path: str, names: Iterable[str], read: Callable[[str], Array]) -> dict[str, Array]:
    tensors, done = {}, 0
    with progress_bar(f"Reading {os.path.basename(path)}", os.path.getsize(path), lambda: done):
        for name in names:
            tensors[name] = read(name)
            done += getattr(tensors[name], "nbytes", 0)  # an archive's member may be no array
    return tensors


def _check_dtype(name: str, dtype: str) -> None:
    if dtype not in _DTYPES:
        raise ValueError(
            f"tensor {quoted(name)} has the unsupported dtype {dtype}; "
            "convert it to float32 or bfloat16, or leave it out with --skip"
        )
    if dtype == "BF16":
        numpy_dtype("bfloat16")  # safetensors asks NumPy for it by name


def _read_checkpoint(path: str, wanted: Wanted) -> ModelFile:
    """A checkpoint knows which of its arrays are the model, their order, and which are buffers."""
    saved = saved_server(path)
    model = coordinator_of(saved).initialized()
    if model.shard is not None:
        raise ValueError("it holds one shard, not a whole model; join them with `gradpool export`")
    tensors = {name: array for name, array in saved.snapshot().items() if wanted(name)}
    buffers = (spec.name for spec in model.layout.specs if spec.buffer and spec.name in tensors)
    return ModelFile(path, tensors, tuple(buffers))


@contextlib.contextmanager
def _reading(path: str, expected: str) -> Iterator[None]:
    """Turns a library's error into one that names the file and, if it can, what the file is."""
    try:
        yield
    except _UNREADABLE as error:
        reason = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        if (kind := foreign_kind(path)) is not None:
            reason = f"it is {kind} ({reason})"
        raise ValueError(f"cannot read {path!r} as {expected}: {reason}") from None


def foreign_kind(path: str) -> str | None:
    """What a file that could not be read is instead, and what to do about it."""
    if not os.path.isfile(path):  # opening a pipe again could wait for ever
        return None
    with contextlib.suppress(*_UNREADABLE), open(path, "rb") as file:
        start = file.read(32)
        if start.startswith(b"PK"):
            with zipfile.ZipFile(file) as archive:
                if any(name.endswith("data.pkl") for name in archive.namelist()):
                    return f"a pickle from torch.save, {_UNPICKLE}"
            return None if path.lower().endswith(".npz") else "a zip file; a NumPy one needs .npz"
        if start[4:9] != b"\0\0\0\0{":  # which is how a safetensors file goes on
            return next((kind for key, kind in _FOREIGN.items() if start.startswith(key)), None)
    return None
