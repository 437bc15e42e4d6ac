"""The elastic PyTorch examples, under the launcher, with a rank killed and replaced."""

import pathlib
import re
import subprocess
import sys

import pytest

from support.modules import tiny_gpt2

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


def launch(folder, example, *arguments):
    command = [sys.executable, "-m", "gradpool", "run", "--elastic", "-n", 2, EXAMPLES / example]
    words = list(map(str, [*command, *arguments]))
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=380)
    assert done.returncode == 0 and "replacing it" in done.stderr, done.stdout + done.stderr
    return done.stdout


def test_the_convolutional_network_learns_and_stops_early(tmp_path):
    output = launch(tmp_path, "elastic_cnn.py", "--kill-at", 30, "--patience", 1)
    epochs, accuracies = zip(*re.findall(r"epoch (\d+), .* accuracy (.*)", output), strict=True)
    assert list(map(int, epochs)) == list(range(len(epochs))) and len(epochs) < 100
    assert float(accuracies[-1]) > 0.95 and (tmp_path / "digits.safetensors").exists()


def test_a_language_model_learns_under_elastic_trainer(tmp_path):
    arguments = [tiny_gpt2(tmp_path), "--model", tmp_path, "--output", "run", "--length", 8]
    arguments += ["--steps", 40, "--lr", 0.02, "--kill-at", 5]
    output = launch(tmp_path, "elastic_trainer.py", *arguments)
    losses = list(map(float, re.findall(r"'eval_loss': '?([\d.]+)", output)))
    assert len(losses) == 5 and losses[-1] < 0.9 * losses[0]
    assert (tmp_path / "run" / "adapter_model.safetensors").exists()
