import json
import re
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch

import gradpool as gp
from gradpool._demo import digits, network
from support.processes import PATIENCE, Process, gradpool
from support.servers import eventually

HIDING = """
import sys

class Absent:
    def find_spec(self, name, *_):
        if name == hidden:
            raise ModuleNotFoundError(name=name)

hidden = sys.argv.pop(1)
sys.meta_path.insert(0, Absent())
from gradpool._cli import main
main()
"""


def without(package, *args, cwd=None):
    """Runs the demo as if a package were not installed."""
    command = [sys.executable, "-c", HIDING, package, "demo", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, cwd=cwd)


def test_the_networks_gradients_are_autograds_and_no_image_is_in_two_sets():
    train, test = digits.load()
    shares = [train.share(k, 7) for k in range(7)]
    images = np.concatenate([part.images for part in [*shares, test]])
    assert len(images) == len(np.unique(images, axis=0)) == 1797

    model = network.initial()
    w1, b1, w2, b2 = tensors = [torch.tensor(a, requires_grad=True) for a in model.values()]
    logits = torch.relu(torch.tensor(test.images) @ w1 + b1) @ w2 + b2
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(test.labels))
    loss.backward()
    assert network.loss(model, test) == pytest.approx(loss.item(), rel=1e-5)
    for ours, theirs in zip(network.gradients(model, test).values(), tensors, strict=True):
        torch.testing.assert_close(torch.from_numpy(ours), theirs.grad)


@pytest.mark.parametrize(
    ("flags", "strategy", "workers"),
    [
        ([], "parameter_server", 4),
        (["--strategy", "Hierarchical", "--workers", 3], "hierarchical", 3),
        (["--strategy", "asynchronous"], "asynchronous", 4),
    ],
)
def test_every_strategy_learns_the_digits(flags, strategy, workers):
    done = gradpool("demo", "--json", *flags, env={"GRADPOOL_TOKEN": "a token for the demo's test"})
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result.pop("test_accuracy") >= 0.95
    assert result.pop("seconds") > 0
    assert result == {"strategy": strategy, "workers": workers, "simd": gp.simd_level()}


def test_it_plots_in_any_folder_without_torch(tmp_path):
    flags = "--strategy", "auto", "--workers", "1", "--plot", "curves.png"
    done = without("torch", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "all_reduce, 1 worker\n" in done.stderr
    assert float(re.search(r"held-out images: (9.*?)%", done.stdout)[1]) >= 95
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_missing_extra_is_one_line_with_the_install_command():
    done = without("sklearn")
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert 'pip install "gradpool[demo]"' in line


@pytest.mark.parametrize(
    ("flags", "text"),
    [(["--strategy", "ring"], "not 'ring'"), (["--plot", "nowhere/a.png"], "'nowhere'")],
)
def test_a_bad_flag_is_one_line_before_any_training(flags, text):
    done = gradpool("demo", *flags)
    (line,) = done.stderr.splitlines()
    assert done.returncode and text in line


@pytest.mark.parametrize("fault", ["a worker dies", "Ctrl-C"])
def test_a_fault_ends_it_and_leaves_no_process(fault):
    with Process("demo", "--json", "--workers", 2) as demo:

        def two_workers():
            children = psutil.Process(demo.pid).children()
            found = [child for child in children if "gradpool._demo" in child.cmdline()]
            return len(found) == 2 and found

        workers = eventually(two_workers, PATIENCE)
        if fault == "Ctrl-C":
            assert demo.stop(signal.SIGINT) == 128 + signal.SIGINT
        else:
            workers[1].kill()
            assert demo.process.wait(PATIENCE) == 128 + signal.SIGKILL
            assert "was killed by signal 9" in demo.log
        assert demo.read_line() == ""
        assert not any(worker.is_running() for worker in workers)
