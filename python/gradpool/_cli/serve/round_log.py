"""`gradpool serve --round-log`: the record of each round, as a line of JSON."""

import contextlib
import logging
import os
from collections.abc import Iterator

import msgspec

from ..._server.parameter_server import ParameterServer
from ..._server.round_watch import RoundRecord

_log = logging.getLogger("gradpool.server")


@contextlib.contextmanager
def appended(server: ParameterServer, path: str) -> Iterator[None]:
    """Appends the server's rounds to a file, so that one log spans its restarts."""
    try:
        mid_line = _ends_mid_line(path)  # as a kill or a full disk can leave it
        file = open(path, "ab", buffering=0)  # noqa: SIM115
    except OSError as error:
        raise OSError(
            error.errno, f"cannot write the round log {path!r}: {error.strerror}"
        ) from None
    failing = False

    def write(record: RoundRecord) -> None:
        nonlocal failing, mid_line
        line = b"\n" * mid_line + msgspec.json.encode(record) + b"\n"
        try:
            while line:
                line = line[file.write(line) :]
                mid_line = bool(line)
            failing = False
        except OSError as error:
            if not failing:
                _log.error("rounds are missing from the log %r: %s", path, error.strerror)
            failing = True

    with file, server.watch_rounds(write):
        yield


def _ends_mid_line(path: str) -> bool:
    if not os.path.isfile(path) or not os.path.getsize(path):
        return False
    with open(path, "rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"
