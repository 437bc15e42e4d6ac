"""Jobs give the root's bits under workers' tokens, across restarts and takeovers, and on shards."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gradpool as gp
import gradpool.torch as gpt
from support.diloco import counters
from support.journalled import Journalled
from support.servers import assert_same_bits

ROOT = "the root token"
TABLE = {"w": np.ones((33, 3), np.float32)}  # which two shards cut in mid-row
COUNTERS = {str(index): np.zeros(1, np.float32) for index in range(40)}


# Each of these is a worker, which takes a step for each item. `who` is its token, and maybe its id.


def fedavg(addresses, number, who):
    with gp.ParameterServerClient(addresses, **who, pull_compression="int8") as client:
        client.initialize_parameters(TABLE)
        while True:
            client.submit_update({"w": client.pull_parameters()["w"] / 3 + number}, weight=7)
            yield


def diloco(addresses, number, who):
    options = {"outer_optimizer": None, "sync_every": 1, "compression": "int8", "job": "a job"}
    with counters(addresses, **who, size=40, slope=number + 0.3, **options)[1] as opt:
        assert opt.worker_id == number
        while True:
            opt.step(weight=number + 6)
            yield


def tables(addresses, number, who):
    with gp.ParameterServerClient(addresses, **who) as client:
        table = gpt.RemoteEmbedding(client, "w")
        opt = gpt.RemoteOptimizer(table)
        while True:
            opt.zero_grad()
            table(torch.tensor([number, 16, 32])).square().sum().backward()
            opt.step()
            yield


JOBS = {
    fedavg: (TABLE, {"strategy": gp.AveragingStrategy.median()}),
    diloco: (COUNTERS, {"optimizer": gp.optim.SGD(0.7, momentum=0.9, nesterov=True)}),
    tables: (TABLE, {"optimizer": gp.optim.Adagrad(0.1)}),
}


def train(job, addresses, derived, between_steps, refused=0):
    with gp.ParameterServerClient(addresses, token=ROOT) as root, ThreadPoolExecutor(2) as threads:
        root.initialize_parameters(JOBS[job][0])
        workers = []
        for number in range(2):
            own = {"token": gp.derive_token(ROOT, worker_id=number, max_weight=7)}
            who = own if derived else {"token": ROOT, "worker_id": number}
            workers.append(job(addresses, number, who | {"timeout": 60}))
        for step in range(4):
            list(threads.map(next, workers))
            model = root.pull_parameters(min_version=step + 1)
            between_steps(step)
        list(threads.map(lambda worker: worker.close(), workers))
        assert root.get_server_stats().rejected_updates == refused
    return model


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.__name__)
def test_a_job_runs_under_workers_tokens(job, shards, tmp_path, monkeypatch):
    def run(derived):
        with contextlib.ExitStack() as stack:
            servers = [
                stack.enter_context(
                    Journalled(tmp_path / f"{derived}-{index}", None, num_nodes=2, **JOBS[job][1])
                )
                for index in range(shards)
            ]

            def restart(step):
                if derived and step == 1:
                    servers[-1].restart()

            return train(job, [each.address for each in servers], derived, restart)

    monkeypatch.setenv("GRADPOOL_TOKEN", ROOT)
    expected = run(derived=False)
    assert_same_bits(run(derived=True), expected)
    assert any((expected[name] != array).any() for name, array in JOBS[job][0].items())


@pytest.mark.parametrize(
    ("compression", "flags"),
    [(None, "--lr 0.7 --momentum 0.9 --nesterov"), (gp.SparseLoCo(), "--lr 2")],
)
def test_diloco_is_refused_at_once_if_the_server_has_no_optimizer(compression, flags):
    server, token = gp.ParameterServer(num_nodes=2), gp.derive_token(ROOT, worker_id=0)
    server.initialize({"0": np.zeros(1, np.float32)})
    with gp.serve(server, token=ROOT) as endpoint:
        with pytest.raises(gp.AuthenticationError, match=f"--optimizer sgd {flags}$"):
            counters(endpoint.address, token=token, outer_optimizer=None, compression=compression)
        assert not server.stats().active_workers


def test_a_replacement_is_not_told_to_keep_its_client_but_a_plain_client_is(recwarn):
    server = gp.ParameterServer(num_nodes=1, optimizer=gp.optim.SGD(2))
    server.initialize({"0": np.zeros(1, np.float32)})
    options = {"token": gp.derive_token(ROOT, worker_id=0), "compression": gp.SparseLoCo()}
    with gp.serve(server, token=ROOT) as endpoint:
        for _ in range(2):
            with counters(endpoint.address, outer_optimizer=None, **options)[1] as opt:
                opt.step()
        assert server.current_round() == 2 and not recwarn.list
        with gp.ParameterServerClient(endpoint.address, **options) as client:
            client.pull_parameters()
            with pytest.warns(UserWarning, match="keep one client"):
                client.push_gradients({"0": np.ones(1, np.float32)})


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.__name__)
def test_a_standby_takes_over_from_workers_with_their_own_tokens(job, tmp_path):
    def serve(**options):
        server = gp.ParameterServer(num_nodes=3, **JOBS[job][1])
        return gp.serve(server, token=ROOT, deny_workers=[2], **options)

    def stop_the_first(step):
        if step == 1:
            for endpoint in second, first:
                with pytest.raises(gp.AuthenticationError, match="deny worker 2"):
                    gp.ParameterServerClient(endpoint.address, token=denied)
            first.close()

    denied = gp.derive_token(ROOT, worker_id=2)
    with serve() as steady:
        expected = train(job, [steady.address], False, lambda step: None)
    options = {"checkpoint": (tmp_path / "job").as_uri(), "standby": True}
    with serve(**options) as first, serve(**options) as second:
        actual = train(job, [f"{first.address}|{second.address}"], True, stop_the_first, refused=1)
    assert_same_bits(actual, expected)
