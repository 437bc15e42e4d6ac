"""A server's first model, from `--init`, `--skip` and `--buffer`."""

import fnmatch
import logging
import os
from collections.abc import Iterable, Mapping, Sequence

from ..._base.progress_bar import progress_bar
from ..._base.wording import listed, quoted
from ..._server.fingerprint import fingerprint
from ..._server.parameter_server import ParameterServer, coordinator_of
from ..._server.storage.bucket.store import is_url
from ..._tensors.arrays import Array, dtype_name
from ..model_files import read_model

_log = logging.getLogger("gradpool.server")


def initialize(
    server: ParameterServer,
    paths: Sequence[str],
    buffer_patterns: Iterable[str],
    skip_patterns: Sequence[str],
) -> None:
    """Gives the server the tensors of all the files, in the order given."""
    model, buffers = _read(paths, skip_patterns)
    for pattern in buffer_patterns:
        matches = [pattern] if pattern in model else fnmatch.filter(model, pattern)
        if not matches:
            raise ValueError(f"--buffer {pattern!r} matches no tensor in {listed(paths)}")
        buffers += matches
    with progress_bar("Setting up the model"):
        server.initialize(model, buffers=buffers or None)


def check_same(
    server: ParameterServer, checkpoint: str, paths: Sequence[str], skip_patterns: Sequence[str]
) -> None:
    """Raises unless the files hold the model that a resumed server began from.

    An old checkpoint does not say which that was, so only names, types and shapes are compared.
    """
    if gone := [path for path in paths if not (is_url(path) or os.path.exists(path))]:
        return _log.warning("--init %s is missing, so it cannot be checked", listed(gone))
    both_files = not (is_url(paths[0]) or is_url(checkpoint))
    is_itself = os.path.samefile(paths[0], checkpoint) if both_files else paths[0] == checkpoint
    if len(paths) == 1 and is_itself:
        return
    model, origin = _read(paths, skip_patterns)[0], coordinator_of(server).state.origin
    if _forms(model) != _forms(server.snapshot()) or origin not in (None, fingerprint(model)):
        raise ValueError(
            f"--init {listed(paths)} is not the model that checkpoint {checkpoint!r} began from; "
            "leave --init out to resume that job, or give another --checkpoint for a new one"
        )


def _forms(model: Mapping[str, Array]) -> dict[str, object]:
    return {name: (dtype_name(array), array.shape) for name, array in model.items()}


def _read(paths: Sequence[str], skip_patterns: Sequence[str]) -> tuple[dict[str, Array], list[str]]:
    """The files' tensors, and those that they mark as buffers."""
    unused = dict.fromkeys(skip_patterns)

    def wanted(name: str) -> bool:
        skipped = [p for p in skip_patterns if p == name or fnmatch.fnmatchcase(name, p)]
        for pattern in skipped:
            unused.pop(pattern, None)
        return not skipped

    model: dict[str, Array] = {}
    origins: dict[str, str] = {}
    buffers: list[str] = []
    for file in (file for path in paths for file in read_model(path, wanted)):
        if (twice := next((name for name in file.tensors if name in model), None)) is not None:
            raise ValueError(
                f"tensor {quoted(twice)} is in both {origins[twice]!r} and {file.path!r}; "
                "each tensor must come from one file"
            )
        model |= file.tensors
        origins |= dict.fromkeys(file.tensors, file.path)
        buffers += file.buffers
    if unused:
        raise ValueError(f"--skip {listed(unused)} matches no tensor in {listed(paths)}")
    return model, buffers
