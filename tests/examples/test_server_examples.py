import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def accuracies(name, folder):
    done = subprocess.run(
        [sys.executable, EXAMPLES / name],
        cwd=folder,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return [float(percent) for percent in re.findall(r"accuracy ([\d.]+)%", done.stdout)]


@pytest.mark.parametrize("name", ["federated_averaging.py", "learner_and_actors.py"])
def test_the_example_learns_the_digits(name, tmp_path):
    assert accuracies(name, tmp_path)[-1] >= 95


def test_local_replicas_learn_the_digits_alike(tmp_path):
    first, *others = accuracies("local_replicas.py", tmp_path)
    assert first >= 95
    assert others == [first] * 3


@pytest.mark.slow
def test_four_workers_reach_95_percent_with_and_without_waiting(tmp_path):
    synchronous, asynchronous = accuracies("slow_worker.py", tmp_path)
    assert min(synchronous, asynchronous) >= 95
    assert (tmp_path / "slow_worker.png").read_bytes().startswith(b"\x89PNG")
