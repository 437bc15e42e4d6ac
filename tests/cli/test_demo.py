import copy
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
from gradpool._demo import digits, elastic, network
from gradpool._demo.workspace import Workspace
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
# Runs the demo, and prints how each process that it started ended, by pid.
WATCHING = """
import atexit, json, subprocess

class Watched(subprocess.Popen):
    def __init__(self, command, **options):
        super().__init__(command, **options)
        if "gradpool._demo" in command:
            workers.append(self)

workers, subprocess.Popen = [], Watched
atexit.register(lambda: print(json.dumps({w.pid: w.returncode for w in workers})))
from gradpool._cli import main
main()
"""
# Runs the demo with a ledger that has lost one share.
FORGETTING = """
from gradpool._cli import main
from gradpool._demo.workspace import Workspace

def ledgers(self, read=Workspace.ledgers):
    found = read(self)
    del found[0].shares[0]
    return found

Workspace.ledgers = ledgers
main()
"""
# Runs two workers as --kill does, in a workspace that outlasts them.
WORKERS_ALONE = """
import sys
import gradpool as gp
from gradpool._cli.demo import _run_workers

sys.exit(_run_workers(sys.argv[1], gp.GradientSyncStrategy.ALL_REDUCE, 2, kill=True))
"""


def under(script, *args, cwd=None):
    command = [sys.executable, "-c", script, *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, cwd=cwd)


def without(package, *args, cwd=None):
    """Runs the demo as if a package were not installed."""
    return under(HIDING, package, "demo", *args, cwd=cwd)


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
@pytest.mark.slow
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
    [
        (["--strategy", "ring"], "not 'ring'"),
        (["--plot", "nowhere/a.png"], "'nowhere'"),
        (["--kill", "--strategy", "parameter_server"], "--strategy parameter_server does not go"),
        (["--kill", "--strategy", "asynchronous"], "--strategy asynchronous does not go"),
        (["--kill", "--workers", 1], "--kill needs --workers 2"),
    ],
)
def test_a_bad_flag_is_one_line_before_any_training(flags, text):
    done = gradpool("demo", *flags)
    (line,) = done.stderr.splitlines()
    assert done.returncode and text in line


@pytest.mark.parametrize("flags", [[], ["--kill"]])
@pytest.mark.parametrize("fault", ["a worker dies", "Ctrl-C"])
def test_a_fault_ends_it_and_leaves_no_process(fault, flags):
    with Process("demo", "--json", "--workers", 2, *flags) as demo:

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


@pytest.mark.slow
def test_kill_ends_one_rank_by_sigkill_and_the_rest_count_every_batch_once():
    done = under(WATCHING, "demo", "--kill", "--json")
    assert done.returncode == 0, done.stderr
    result, fates = map(json.loads, done.stdout.splitlines())
    kill = result["kill"]
    assert fates.pop(str(kill.pop("killed_pid"))) == -signal.SIGKILL
    assert list(fates.values()) == [0, 0, 0]
    assert kill.pop("weight_gap") < 1e-8
    assert kill.pop("pause_seconds") > 0 and kill.pop("step_seconds") > 0
    assert kill == {"survivors": 3, "batches": 360, "miscounted_images": 0, "exact": True}
    assert result["strategy"] == "all_reduce" and result["test_accuracy"] >= 0.95


@pytest.mark.slow
def test_kill_tells_of_the_pause_and_plots_without_torch(tmp_path):
    flags = "--kill", "--strategy", "hierarchical", "--workers", "2", "--plot", "curves.svg"
    done = without("torch", *flags, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert re.search(r"The remaining 1 carried on after \d+ ms", done.stdout)
    assert "\nEvery batch counted once" in done.stdout
    assert "rank 0 is killed" in (tmp_path / "curves.svg").read_text()


@pytest.mark.slow
def test_kill_fails_if_its_check_does():
    done = under(FORGETTING, "demo", "--kill", "--workers", "2")
    assert done.returncode == 1
    assert "NOT every batch counted once" in done.stdout
    assert re.search(r"lost or repeated in an epoch +60\n", done.stdout)
    assert "the check failed" in done.stderr


@pytest.mark.slow
def test_the_audit_finds_a_repeated_share_and_a_batch_that_left_no_trace(tmp_path, monkeypatch):
    train, test = digits.load()
    workspace = Workspace(tmp_path)
    workspace.prepare(train, test)
    job = under(WORKERS_ALONE, tmp_path)
    ledgers = workspace.ledgers()
    assert elastic.audit(ledgers, train).exact, job

    repeated = copy.deepcopy(ledgers)
    repeated[0].shares.insert(0, repeated[0].shares[0])
    audit = elastic.audit(repeated, train)
    assert (audit.miscounted_images, audit.exact) == (60, False)

    # The reference skips the last batch, which has the lowest rate and so the least effect.
    step = elastic._step
    monkeypatch.setattr(
        elastic, "_step", lambda opt, *rest: step(opt, *rest) if opt.steps < 359 else opt.step({})
    )
    audit = elastic.audit(ledgers, train)
    assert (audit.miscounted_images, audit.exact) == (0, False)
