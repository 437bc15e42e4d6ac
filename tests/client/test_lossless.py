"""Pulls and submissions that carry only the elements whose bits have changed."""

import asyncio

import ml_dtypes
import numpy as np
import pytest

import gradpool as gp
from gradpool._tensors.arrays import DTYPES, numpy_dtype
from gradpool._tensors.changes import MOST_SUBMITTERS
from support.servers import assert_same_bits, f32

SIZE = 100_003
BOTH = {"compression": "lossless", "pull_compression": "lossless"}


def weights(seed=0):
    return {"w": np.random.default_rng(seed).normal(size=SIZE).astype(ml_dtypes.bfloat16)}


def nudged(model, share, seed):
    """A copy in which that share of the elements have their lowest bit flipped."""
    rng, result = np.random.default_rng(seed), {}
    for name, array in model.items():
        result[name] = array.copy()
        lowest_bytes = result[name].reshape(-1).view("u1")[:: array.itemsize]
        lowest_bytes[rng.random(array.size) < share] ^= 1
    return result


def traffic(server, call, *arguments, **options):
    """The bytes that the server received and sent during a call."""
    before = server.stats()
    call(*arguments, **options)
    after = server.stats()
    return after.bytes_received - before.bytes_received + after.bytes_sent - before.bytes_sent


@pytest.mark.parametrize(("share", "gain"), [(0, 500), (0.0075, 60), (0.5, 1.3), (1, 0.99)])
def test_the_bytes_follow_what_has_changed(rig, share, gain):
    server = rig.start(model := weights())
    learner, actor = rig.client(0, **BOTH), rig.client(pull_compression="lossless")
    learner.submit_update(model)
    pulled = actor.pull_parameters()
    for seed in range(3):
        model = nudged(model, share, seed)
        assert gain * traffic(server, learner.submit_update, model) < 2 * SIZE
        pulled["w"][:] = 0  # the caller's to edit
        assert gain * traffic(server, actor.pull_parameters, out=pulled) < 2 * SIZE
        assert_same_bits(pulled, model)


@pytest.mark.parametrize("shards", [1, 3])
def test_every_dtype_is_exact_after_any_gap(rig, shards):
    rng = np.random.default_rng(0)
    model = {name: rng.integers(2, size=(3, 700)).astype(numpy_dtype(name)) for name in DTYPES}
    model |= {"empty": np.zeros((0, 2), "f"), "scalar": np.array(1.5), "mask": f32(np.inf, -0.0)}
    servers = [gp.ParameterServer() for _ in range(shards)]
    plain_servers = [gp.ParameterServer() for _ in range(shards)]
    learner, plain = rig.client(0, shards=servers, **BOTH), rig.client(0, shards=plain_servers)
    readers = {gap: rig.client(shards=servers, pull_compression="lossless") for gap in (1, 2, 7)}
    for client in learner, plain:
        client.initialize_parameters(model, buffers=["mask"])
    for step in range(15):
        model = nudged(model, [0.001, 0.05, 0.9][step % 3], step) | {"mask": model["mask"][::-1]}
        learner.submit_update(model)
        plain.submit_update(model)
        expected = plain.pull_parameters()
        for gap, reader in readers.items():
            if step % gap == 0:
                assert_same_bits(reader.pull_parameters(["int8"]), {"int8": expected["int8"]})
                assert_same_bits(reader.snapshot(), expected)


def test_an_element_travels_once_however_often_it_changed_and_a_long_gap_is_whole():
    server = gp.ParameterServer()
    server.initialize(model := {"w": np.zeros(1000, "f")})
    eager, *late = [gp.ParameterServerClient(server, pull_compression="lossless") for _ in range(4)]
    for reader in eager, *late:
        reader.pull_parameters()
    readers = dict(zip([254, 255, 600], late, strict=True))
    for step in range(1, 601):
        model["w"][7], model["w"][900] = step, 1
        server.submit_update(0, model)
        eager.pull_parameters()
        if step in readers:
            pulled = {"w": np.empty(1000, "f")}
            sent = traffic(server, readers[step].pull_parameters, out=pulled)
            assert sent < 100 if step < 255 else sent >= 4000
            assert_same_bits(pulled, model)


def test_a_refused_submission_leaves_the_next_exact_and_small(rig):
    server = rig.start(model := weights())
    learner = rig.client(0, **BOTH)
    learner.submit_update(model)
    spoilt = nudged(model, 0.001, 1)
    spoilt["w"][5] = np.nan
    with pytest.raises(gp.NonFiniteError):
        learner.submit_update(spoilt)
    model = nudged(model, 0.001, 2)
    assert traffic(server, learner.submit_update, model) < SIZE / 20
    assert_same_bits(server.snapshot(), model)


@pytest.mark.parametrize("journal", [False, True])
def test_both_ways_are_exact_across_a_restart(tmp_path, journal):
    server, options = gp.ParameterServer(), {"checkpoint": tmp_path / "file", "journal": journal}
    with gp.serve(server, **options) as endpoint:
        client = gp.ParameterServerClient(endpoint.address, 0, **BOTH)
        client.initialize_parameters(model := weights())
        for seed in range(2):
            client.submit_update(model := nudged(model, 0.01, seed))
            client.pull_parameters()
    server = gp.ParameterServer.load(tmp_path / "file")
    assert_same_bits(server.snapshot(), model)
    with gp.serve(server, endpoint.address, **options), client:
        if not journal:
            with pytest.raises(gp.ServerRestartedError):
                client.pull_parameters()
        assert_same_bits(client.pull_parameters(), model)
        client.submit_update(model := nudged(model, 0.01, 2))
        assert_same_bits(client.pull_parameters(), model)
        assert traffic(server, client.submit_update, nudged(model, 0.01, 3)) < SIZE / 10
        assert (server.current_round(), server.stats().rejected_updates) == (4, 0)


def test_the_servers_memory_does_not_grow_with_its_clients():
    def megabytes(count):
        server = gp.ParameterServer(expected_updates_per_round=1)
        server.initialize(model := weights())
        clients = [gp.ParameterServerClient(server, n, **BOTH) for n in range(count)]
        for seed, client in enumerate(clients * 3):
            model = nudged(model, 0.0005, seed)
            assert traffic(server, client.submit_update, model) < 2.01 * SIZE
            assert_same_bits(client.pull_parameters(), model)
        return server.stats().memory_usage_mb

    assert megabytes(12) < 1.05 * megabytes(MOST_SUBMITTERS)


def test_a_submitter_that_has_stopped_loses_its_place(rig):
    server = rig.start(model := weights(), expected_updates_per_round=1)
    *earlier, busy = [rig.client(n, **BOTH) for n in range(MOST_SUBMITTERS + 1)]
    for client in earlier:
        client.submit_update(model)
    sizes = [traffic(server, busy.submit_update, nudged(model, 0.001, seed)) for seed in range(3)]
    assert [size > SIZE for size in sizes] == [True, True, False]
    earlier[0].submit_update(model := nudged(model, 0.001, 9))
    assert_same_bits(server.snapshot(), model)


def test_the_asyncio_client_follows_steps_on_rows():
    async def main():
        async with gp.AsyncParameterServerClient(server, 0, pull_compression="lossless") as client:
            for row in range(3):
                pulled = await client.push_pull({"table": gp.Rows([row], np.ones((1, 8), "f"))})
                assert_same_bits(pulled, server.snapshot())

    server = gp.ParameterServer(optimizer=gp.optim.SGD(1))
    server.initialize({"table": np.zeros((1000, 8), "f")})
    asyncio.run(main())
    assert server.stats().bytes_sent < 1.1 * 32_000


def test_gradients_go_whole_with_a_warning(rig):
    rig.start([f32(1, 2)], optimizer=gp.optim.SGD(1))
    with pytest.warns(UserWarning, match="'lossless' has no effect on gradients"):
        assert rig.client(0, **BOTH).push_pull([f32(1, 1)])["0"].tolist() == [0, 1]
