"""Long work shows its progress on a terminal, and nowhere else."""

import os
import pty
import subprocess
import sys

import numpy as np
import safetensors.numpy

import gradpool as gp
from support.processes import PATIENCE, gradpool

# The command, for which any work is long and no server is near. `serve` ends before it listens.
EAGER = """
import sys
from gradpool._base import progress_bar
from gradpool._cli import main
from gradpool._server.net import endpoint
from gradpool._client import core

progress_bar._LARGE_BYTES = 1
endpoint.Endpoint.__init__ = lambda *args, **options: sys.exit(0)
core.check_transport = lambda transport: "tcp"
main()
"""


def on_a_terminal(*args):
    """What the command writes to stderr."""
    ours, theirs = pty.openpty()
    command, shown = [sys.executable, "-c", EAGER, *map(str, args)], b""
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with (
        open(ours, "rb", 0) as terminal,
        subprocess.Popen(command, stderr=theirs, env=env) as child,
    ):
        os.close(theirs)
        try:
            while chunk := terminal.read(65536):
                shown += chunk
        except OSError:  # how Linux says that the other end has closed
            pass
        assert child.wait(PATIENCE) == 0, shown
    return shown.decode()


def test_init_replay_download_and_export_show_bars(tmp_path):
    model, saved = {"w": np.ones(1 << 19, "f")}, tmp_path / "job.safetensors"
    safetensors.numpy.save_file(model, init := tmp_path / "[red]m.safetensors")
    assert "Reading [red]m.safetensors" in on_a_terminal("serve", "--init", init, "--no-checkpoint")

    server = gp.ParameterServer(num_nodes=1)
    server.initialize(model)
    with gp.serve(server, checkpoint=saved) as endpoint:
        server.submit_update(0, model)
        shown = on_a_terminal("export", saved, tmp_path / "a.safetensors")
        assert "Replaying the journal" in shown and "Writing a.safetensors" in shown
        assert "/2.1 MB" in shown
        shown = on_a_terminal("export", endpoint.address, tmp_path / "b.safetensors")
        assert f"Downloading from the server at {endpoint.address}" in shown
        assert gradpool("export", saved, tmp_path / "c.safetensors").stderr == ""
