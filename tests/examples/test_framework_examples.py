"""The examples of the torch.distributed backend and of JAX, run as users would."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import GRADPOOL, Script

pytestmark = pytest.mark.timeout(300)  # their imports alone are slow on a busy machine

EXAMPLES = Path(__file__).parents[2] / "examples"


def losses(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    return [float(figure) for figure in re.findall(r"loss (\d\.\d+)", done.stdout)]


@pytest.mark.slow
def test_spawned_ranks_learn_with_ddp_on_the_backend():
    first, *_, last = losses(sys.executable, EXAMPLES / "torch_backend.py")
    assert last < min(first, 0.01)


def test_a_program_may_exit_with_its_group_open_and_calls_unfinished():
    source = """
        import torch, torch.distributed as dist, gradpool.torch
        dist.init_process_group("gradpool", store=dist.HashStore(), rank=0, world_size=1)
        dist.irecv(torch.ones(1))
        for _ in range(100):
            dist.all_reduce(torch.ones(9999), async_op=True).get_future().then(lambda done: None)
    """
    with Script(source) as script:
        script.succeeds()


@pytest.mark.slow
def test_jax_learns_on_two_ranks_what_it_learns_alone(monkeypatch):
    pytest.importorskip("jaxlib")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    [alone] = losses(sys.executable, EXAMPLES / "jax_regression.py")
    together = losses(*GRADPOOL, "run", "-n", "2", EXAMPLES / "jax_regression.py")
    assert together == [pytest.approx(alone, abs=2e-5)] * 2 and alone < 0.01
