"""A torchrun job on two hosts, started as docs/machines.md says."""

import contextlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from support import namespaces
from support.ranks import PATIENCE

SCRIPT = """
import json, os, sys, numpy as np, gradpool as gp

data = np.load(sys.argv[1])
x, y = (data[name][int(os.environ["RANK"])::4] for name in "xy")
model = {"w": np.zeros(x.shape[1])}
with gp.DistributedOptimizer(model, gp.optim.SGD(0.2), "auto") as optimizer:
    for _ in range(30):
        optimizer.step({"w": x.T @ (x @ model["w"] - y) / len(x)})
sys.stdout.write(json.dumps([optimizer.strategy.name, model["w"].tolist()]) + "\\n")
"""


@pytest.mark.slow
def test_auto_chooses_hierarchical_and_trains_as_one_process_would(tmp_path):
    pytest.importorskip("torch")
    x = np.random.default_rng(0).standard_normal((256, 8))
    y = x @ np.arange(8.0)
    np.savez(tmp_path / "data.npz", x=x, y=y)
    (tmp_path / "train.py").write_text(SCRIPT)

    with namespaces.cluster(2) as hosts, contextlib.ExitStack() as stack:
        nodes = []
        for index, host in enumerate(hosts):
            options = (
                f"--nnodes 2 --nproc-per-node 2 --node-rank {index} "
                f"--master-addr {hosts[0].ip} --master-port 29500 train.py data.npz"
            )
            node = subprocess.Popen(
                host.command(sys.executable, "-m", "torch.distributed.run", *options.split()),
                cwd=tmp_path,
                env=os.environ | {"GRADPOOL_TOKEN": "secret"},
                stdout=subprocess.PIPE,
            )
            nodes.append(stack.enter_context(node))
            stack.callback(node.terminate)  # torchrun passes it on to its ranks
        lines = [
            line for node in nodes for line in node.communicate(None, PATIENCE)[0].splitlines()
        ]
        assert [node.returncode for node in nodes] == [0, 0]

    assert lines == [lines[0]] * 4
    strategy, trained = json.loads(lines[0])
    assert strategy == "HIERARCHICAL"
    expected = np.zeros(8)
    for _ in range(30):
        expected -= 0.2 * x.T @ (x @ expected - y) / len(x)
    np.testing.assert_allclose(trained, expected, atol=1e-12)
