"""The tests that torch ships for its distributed backends."""

import os
import pathlib
import subprocess
import sys

import pytest


@pytest.mark.timeout(1200)
@pytest.mark.slow
def test_what_passes_on_gloo_passes_on_gradpool():
    path = os.pathsep.join([str(pathlib.Path(__file__).parents[1]), *sys.path])
    done = subprocess.run(
        [sys.executable, "-m", "support.torch_suite"],
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    assert done.stdout.count(": passed") >= 170, done.stdout  # or the runner itself is broken
