"""The PyTorch examples, run as users would, at a small size."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import gradpool as gp
from support.modules import tiny_gpt2

pytestmark = pytest.mark.timeout(300)  # their imports alone are slow on a busy machine

EXAMPLES = Path(__file__).parents[2] / "examples"


def figures(output):
    return [float(figure) for figure in re.findall(r"\d\.\d{3}$", output, re.MULTILINE)]


@pytest.mark.slow
def test_the_convolutional_network_learns_digits_under_torchrun():
    options = (
        "--nproc-per-node=2 --local-addr=127.0.0.1 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", *options.split()]
    done = subprocess.run(
        [*torchrun, EXAMPLES / "torch_digits.py"], capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stderr
    assert figures(done.stdout)[-1] > 0.95


def test_a_language_model_learns_with_diloco_and_a_restarted_worker_resumes(
    tmp_path, monkeypatch, capsys
):
    text = tiny_gpt2(tmp_path)

    def life(address):
        arguments = [text, "--server", address, "--worker", 0, "--model", tmp_path, "--lr", 0.005]
        arguments += ["--steps", 20, "--sync-every", 5, "--length", 8]
        monkeypatch.setattr(sys, "argv", ["torch_diloco.py", *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / "torch_diloco.py"), run_name="__main__")
        return figures(capsys.readouterr().out)

    with gp.serve(gp.ParameterServer(expected_updates_per_round="all")) as endpoint:
        first, second = life(endpoint.address), life(endpoint.address)
    assert second[0] == first[-1] < first[0] / 2
