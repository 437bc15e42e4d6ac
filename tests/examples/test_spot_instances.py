"""The comparison on spot instances, with a tiny model."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import namespaces
from support.modules import tiny_gpt2


@pytest.mark.timeout(300)  # the imports alone are slow on a busy machine
@pytest.mark.slow
def test_streaming_diloco_learns_while_workers_join_die_and_leave_and_the_server_vanishes(tmp_path):
    with namespaces.loopback_only():  # which skips the test where there can be none
        text, plot = tiny_gpt2(tmp_path), tmp_path / "plot.png"
    options = "--methods streaming --seconds 12 --step-seconds 0.02 --length 8 --lr 0.01 --points 3"
    files = ["--model", tmp_path, "--text", text, "--plot", plot]
    done = subprocess.run(
        [sys.executable, "-m", "examples.spot_instances", *options.split(), *files],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "standby's workers were" in done.stdout
    assert "'1': 'left', '2': 'connected'" in done.stdout
    losses = [float(loss) for loss in re.findall(r"([\d.]+) at \d+ s", done.stdout)]
    assert losses[-1] < losses[0]
    assert plot.read_bytes().startswith(b"\x89PNG")
