"""Runs functions under the released gradpool, in a process of its own.

    with ReleasedProcess() as released:
        result = released.call(function, *args)

A function travels with its code, so the `gp` that it names is the released one there. Pass and
return only plain values, arrays and functions: the two releases keep their classes in different
modules.

`make released` builds the released commit into build/released. $GRADPOOL_RELEASED names another
such folder.
"""

import contextlib
import os
import pathlib
import pickle
import subprocess
import sys

import pytest

import gradpool as gp
from support.ranks import by_value

_ROOT = pathlib.Path(__file__).parents[2]
FOLDER = pathlib.Path(os.environ.get("GRADPOOL_RELEASED", _ROOT / "build" / "released")).resolve()

_MAIN = """
import os, pickle, sys, traceback, gradpool

results = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)  # so that a print cannot break into a result
while sys.stdin.buffer.peek():
    code = pickle.load(sys.stdin.buffer)
    try:
        outcome = pickle.dumps(pickle.loads(code)()), None
    except BaseException:
        outcome = None, traceback.format_exc()
    files = [m.__file__ for n, m in [*sys.modules.items()] if n.split(".")[0] == "gradpool"]
    pickle.dump((*outcome, files), results)
    results.flush()
"""


class ReleasedProcess:
    """Skips the test if the released commit has not been built. Leaving `with` kills it."""

    def __init__(self):
        if not (FOLDER / "gradpool").is_dir():
            pytest.skip(f"the released commit is not in {FOLDER}; run `make released`")
        # -S skips .pth files, and with them the import hook by which an editable install would put
        # today's code first. The other packages are found through this process's own path.
        path = os.pathsep.join([str(FOLDER), *sys.path])
        self._process = subprocess.Popen(
            [sys.executable, "-S", "-P", "-c", _MAIN],
            env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "GRADPOOL_TOKEN": ""},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def call(self, function, *args, **options):
        """The function's result. Fails if it raised, or if any of today's code was imported."""
        code = by_value(lambda: function(*args, **options))
        try:
            pickle.dump(code, self._process.stdin)
            self._process.stdin.flush()
            result, failure, files = pickle.load(self._process.stdout)
        except BaseException:
            self._process.kill()  # or the next call would read this one's result
            raise
        assert files and all(pathlib.Path(file).is_relative_to(FOLDER) for file in files), files
        assert failure is None, f"under the released gradpool:\n{failure}"
        return pickle.loads(result)

    @contextlib.contextmanager
    def serving(self, make_server):
        """The address of a released server, which `make_server()` makes in that process."""

        def start():
            gp.kept_open = gp.serve(make_server())
            return gp.kept_open.address

        address = self.call(start)
        try:
            yield address
        finally:
            self.call(lambda: vars(gp).pop("kept_open").close())

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        with self._process:
            self._process.kill()
