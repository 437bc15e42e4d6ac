"""The model in an `--init` file. Nothing in it is ever unpickled."""

import fnmatch
import zipfile
import zlib
from collections.abc import Iterable, Mapping

import numpy as np
import safetensors

from .._server.parameter_server import ParameterServer, coordinator_of
from .._server.storage import checkpoint_file
from .._tensors.arrays import Array

# What the two libraries raise for a damaged or foreign file, or a dtype that NumPy lacks.
_UNREADABLE = (
    AttributeError,
    EOFError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    safetensors.SafetensorError,
    zipfile.BadZipFile,
    zlib.error,
)


def initialize(server: ParameterServer, path: str, buffer_patterns: Iterable[str]) -> None:
    buffers: list[str] = []
    try:
        if path.lower().endswith(".npz"):
            model = _read_npz(path)
        else:
            model, buffers = _read_safetensors(path)
    except _UNREADABLE as error:
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise ValueError(f"cannot read {path!r} as a .safetensors or .npz file: {reason}") from None
    for pattern in buffer_patterns:
        matches = [pattern] if pattern in model else fnmatch.filter(model, pattern)
        if not matches:
            raise ValueError(f"--buffer {pattern!r} matches no tensor in {path!r}")
        buffers += matches
    server.initialize(model, buffers=buffers)


def _read_npz(path: str) -> Mapping[str, Array]:
    with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        model = dict(archive)
    for name, member in model.items():
        if not isinstance(member, np.ndarray):
            raise ValueError(f"its member {name!r} is not an array")
        if member.dtype == "V2":
            raise ValueError(f"NumPy did not record that {name!r} is bfloat16; use safetensors")
    return model


def _read_safetensors(path: str) -> tuple[Mapping[str, Array], list[str]]:
    """The tensors in the order of their data, the only one that the format keeps, and the buffers.

    A checkpoint knows more: which of its arrays are the model, their order, and which are buffers.
    """
    with open(path, "rb"), safetensors.safe_open(path, "numpy") as file:  # for open()'s errors
        if checkpoint_file.FORMAT_KEY not in (file.metadata() or ()):
            return checkpoint_file.tensors_of(file), []
    saved = ParameterServer.load(path)
    model = coordinator_of(saved).initialized()
    if model.shard is not None:
        raise ValueError("it holds one shard, not a whole model")
    return saved.snapshot(), [spec.name for spec in model.layout.specs if spec.buffer]
