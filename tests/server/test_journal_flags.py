"""A journalled server that restarts with other settings is the same run, under those settings."""

import contextlib

import numpy as np
import pytest

import gradpool as gp
from support.journalled import Journalled
from support.servers import assert_same_bits, f32

SGD = gp.optim.SGD(1)


def test_error_feedback_learns_that_a_push_no_longer_has_its_round_to_itself(tmp_path):
    model, rng = [np.zeros(40, "f")], np.random.default_rng(0)
    steady = gp.ParameterServer(expected_updates_per_round=2, optimizer=SGD)
    steady.initialize(model)
    with Journalled(tmp_path / "run", model, optimizer=SGD) as run:
        ours = [run.client(node, compression=gp.TopK(0.1)) for node in range(2)]
        theirs = [gp.ParameterServerClient(steady, n, compression=gp.TopK(0.1)) for n in range(2)]
        run.restart(expected_updates_per_round=2)
        for step in range(6):
            for node in range(2):
                gradients = [rng.normal(size=40).astype("f")]
                for clients in ours, theirs:
                    clients[node].push_gradients(gradients, weight=1 + 5 * step * node)
        assert_same_bits(run.server.snapshot(), steady.snapshot())


def test_a_wrapper_refuses_settings_that_it_would_not_have_started_with(tmp_path):
    with Journalled(tmp_path / "run") as run:
        client = run.client(0)
        with gp.AsyncSGD(gp.AsyncSGDConfig(), 0, client) as worker:
            run.restart(expected_updates_per_round=2)
            client.pull_parameters()
            for _ in range(2):
                with pytest.raises(ValueError, match=r"quorum|expected_updates_per_round"):
                    worker.step([f32(1)])
        assert run.server.stats().total_pushes == 0


def test_shards_whose_settings_have_come_apart_are_refused_until_they_agree(tmp_path):
    def serve(shard, server, address="127.0.0.1:0"):
        endpoint = gp.serve(server, address, checkpoint=tmp_path / str(shard), journal=True)
        return stack.enter_context(endpoint)

    def double_the_rate(shard):
        endpoints[shard].close()
        server = gp.ParameterServer.load(tmp_path / str(shard), optimizer=gp.optim.SGD(2))
        serve(shard, server, endpoints[shard].address)

    with contextlib.ExitStack() as stack:
        endpoints = [serve(shard, gp.ParameterServer(optimizer=SGD)) for shard in range(2)]
        client = stack.enter_context(gp.ParameterServerClient([e.address for e in endpoints], 0))
        ones = np.ones(100_000, "f")
        client.initialize_parameters([0 * ones])
        double_the_rate(1)
        for _ in range(2):
            with pytest.raises(ValueError, match="shards need equal settings"):
                client.push_gradients([-ones])
        double_the_rate(0)
        assert (client.push_pull([-ones])["0"] == 2).all()
