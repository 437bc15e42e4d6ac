"""A server's first model, from `--init`, `--skip` and `--buffer`."""

import fnmatch
from collections.abc import Iterable, Sequence

from .._base.wording import listed, quoted
from .._server.parameter_server import ParameterServer
from .._tensors.arrays import Array
from .model_files import read_model


def initialize(
    server: ParameterServer,
    paths: Sequence[str],
    buffer_patterns: Iterable[str],
    skip_patterns: Sequence[str],
) -> None:
    """Gives the server the tensors of all the files, in the order given."""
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
    for pattern in buffer_patterns:
        matches = [pattern] if pattern in model else fnmatch.filter(model, pattern)
        if not matches:
            raise ValueError(f"--buffer {pattern!r} matches no tensor in {listed(paths)}")
        buffers += matches
    server.initialize(model, buffers=buffers)
