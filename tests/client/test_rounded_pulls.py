"""Pulls that carry changes as "int8" or "int4"."""

import asyncio

import ml_dtypes
import numpy as np
import pytest

import gradpool as gp
from gradpool._client.client import core_of
from gradpool._transport import Broken
from support.proxy import DOWN, Proxy
from support.servers import assert_same_bits, f32

SGD = gp.optim.SGD(1)
LEVELS = {"int8": 127, "int4": 7}
SIZE = 20_003
MOVE_BYTES = {"int8": SIZE * 260 / 256, "int4": SIZE * 36 / 64}

pytestmark = pytest.mark.parametrize("kind", LEVELS)


def normal(seed, dtype="f"):
    return np.random.default_rng(seed).normal(size=SIZE).astype(dtype)


def pulled(server, call, *arguments):
    """What a call returns, and the bytes that the server sent for it."""
    before = server.stats().bytes_sent
    return call(*arguments), server.stats().bytes_sent - before


def assert_near(actual, exact, step, kind):
    """Half a level of the step and of the error that it came on top of, which is far smaller."""
    assert abs(actual.astype("d") - exact.astype("d")).max() <= 0.6 * step / LEVELS[kind]


def test_the_error_follows_the_last_step_and_shrinks_to_nothing(rig, kind):
    server = rig.start({"w": 100 * normal(0)}, optimizer=SGD)
    client = rig.client(0, pull_compression=kind)
    assert_same_bits(client.pull_parameters(), server.snapshot())
    for seed in range(1, 40):
        gradient = np.tanh(normal(seed)) * (seed % 3 + 9)
        model, sent = pulled(server, client.push_pull, {"w": gradient})
        assert_near(model["w"], server.snapshot()["w"], 11, kind)
        assert 4 * SIZE / sent >= {"int8": 3.6, "int4": 6.5}[kind]
        model["w"][:] = np.nan  # the caller's to edit

    errors = [np.inf]
    while errors[-1]:
        model = client.push_pull({"w": np.zeros(SIZE, "f")})
        errors.append(abs(model["w"] - server.snapshot()["w"]).max())
        assert errors[-1] <= 1.01 * errors[-2] / LEVELS[kind]
    assert len(errors) > 2


@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", ml_dtypes.bfloat16])
def test_clients_get_the_same_bits_however_far_behind(rig, kind, dtype):
    model = {"w": normal(0, dtype), "mask": f32(1.0001, np.inf), "count": np.int64(2**60 + 1)}
    server = rig.start(model, ["mask"], optimizer=SGD)
    prompt, late = rig.client(0, pull_compression=kind), rig.client(pull_compression=kind)
    assert_same_bits(late.snapshot(), prompt.pull_parameters())
    for behind in (1, 2, 3, 9, 1):
        for seed in range(behind):
            model = {"w": normal(seed, dtype), "mask": f32(1.0001 * seed, np.inf)}
            current = prompt.push_pull(model | {"count": np.int64(2**60 + 3 + behind)})
        caught_up, sent = pulled(server, late.snapshot)
        assert_same_bits(caught_up, current)
        moves = behind * MOVE_BYTES[kind] if behind < 8 else np.inf
        assert sent == pytest.approx(min(moves, model["w"].nbytes), abs=200)
    exact = server.snapshot()
    assert (current["w"] != exact["w"]).any()
    assert_same_bits(current, {**exact, "w": current["w"]})
    assert_same_bits(rig.client(pull_compression=kind).pull_parameters(), current)


def test_fragments_move_only_in_their_own_rounds(rig, kind):
    names = [f"fragment{index}" for index in range(9)]
    server = rig.start({name: normal(0) for name in names}, optimizer=SGD)
    client = rig.client(0, pull_compression=kind)
    model = client.pull_parameters()
    for seed, name in enumerate(names * 2):
        client.push_gradients({name: np.tanh(normal(seed))})
        fragment, sent = pulled(server, client.pull_parameters, [name])
        assert sent == pytest.approx(MOVE_BYTES[kind], abs=200)
        assert_near(fragment[name], server.snapshot()[name], 1, kind)
        model |= fragment
    whole, sent = pulled(server, client.pull_parameters)
    assert_same_bits(whole, model)
    assert sent < 200


def test_shards_round_their_own_parts(rig, kind):
    shards = [gp.ParameterServer(num_nodes=2, optimizer=SGD) for _ in range(3)]
    first, second = (rig.client(i, shards=shards, pull_compression=kind) for i in range(2))
    first.initialize_parameters({"w": np.zeros(9 * SIZE, "f"), "b": f32(0)})
    first.pull_parameters()
    for seed in range(4):
        gradients = {"w": np.tile(np.tanh(normal(seed)), 9), "b": f32(1)}
        waiting = rig.background(second.push_pull, gradients)
        model = first.push_pull(gradients)
        assert_same_bits(waiting.result(), model)
    exact = rig.client(shards=shards).pull_parameters()
    assert_near(model["w"], exact["w"], 1, kind)
    assert (model["w"] != exact["w"]).any() and model["b"] == -4


def test_the_asyncio_client_gets_the_same_bits(rig, kind):
    rig.start({"w": normal(0)}, optimizer=SGD)

    async def train():
        options = {"compression": kind, "pull_compression": kind}
        async with gp.AsyncParameterServerClient(rig.target(), 0, **options) as client:
            return [await client.push_pull({"w": normal(seed)}) for seed in range(3)][-1]

    assert_same_bits(asyncio.run(train()), rig.client(pull_compression=kind).pull_parameters())


def test_a_model_that_overflows_is_shown_as_it_is(rig, kind):
    server = rig.start({"w": normal(0)}, optimizer=gp.optim.SGD(1e38))
    client = rig.client(0, pull_compression=kind)
    client.pull_parameters()
    model = client.push_pull({"w": 10 * normal(1)})
    assert np.isinf(model["w"]).any()
    assert_same_bits(model, server.snapshot())


def test_a_replaced_version_0_is_not_taken_for_the_old_one(rig, kind):
    rig.start({"w": normal(0)}, optimizer=SGD)
    client = rig.client(0, pull_compression=kind)
    client.pull_parameters()
    core = core_of(client)
    values = core.layout().read({"w": normal(1)}, "{}")
    with core.call() as call:
        assert core.set_state(values, {}, call)
    assert_same_bits(client.pull_parameters(), {"w": normal(1)})


@pytest.mark.parametrize("interruption", ["a break", "a signal handler's pull"])
def test_a_reply_that_is_interrupted_is_not_applied_twice(rig, kind, interruption, monkeypatch):
    server = rig.start({"w": normal(0)}, optimizer=SGD)
    client = rig.client(0, pull_compression=kind)
    client.pull_parameters()
    channel = core_of(client).backend.channel
    receive = channel.receive

    def interrupted(*arguments, **options):
        monkeypatch.undo()
        receive(*arguments, **options)
        if interruption == "a break":
            raise Broken("cut")
        client.pull_parameters()

    monkeypatch.setattr(channel, "receive", interrupted)
    model = client.push_pull({"w": np.tanh(normal(1))})
    assert server.current_round() == 1
    assert_near(model["w"], server.snapshot()["w"], 1, kind)
    assert_same_bits(model, rig.client(pull_compression=kind).pull_parameters())


def test_a_large_pull_that_is_cut_resumes(kind):
    gradient = np.tile(np.tanh(normal(0)), 400)
    server = gp.ParameterServer(optimizer=SGD)
    server.initialize({"w": gradient})
    options = {"transport": "tcp", "pull_compression": kind}
    with (
        gp.serve(server) as endpoint,
        Proxy(endpoint.address) as proxy,
        gp.ParameterServerClient(proxy.address, 0, **options) as client,
        gp.ParameterServerClient(server, 1, pull_compression=kind) as other,
    ):
        other.pull_parameters()
        for size in (gradient.nbytes, 400 * MOVE_BYTES[kind]):  # the whole tensor, then a move
            expected = other.push_pull({"w": 3 * gradient})
            proxy.cut(DOWN, int(0.7 * size))
            assert_same_bits(client.pull_parameters(), expected)
            assert proxy.disarm()
    assert_near(expected["w"], server.snapshot()["w"], 3, kind)


@pytest.mark.parametrize("journal", [False, True])
def test_after_a_restart_each_tensor_comes_whole(tmp_path, kind, journal):
    server = gp.ParameterServer(optimizer=SGD)
    server.initialize({"a": normal(0), "b": normal(1)})
    options = {"checkpoint": tmp_path / "checkpoint", "journal": journal}
    with gp.serve(server, **options) as endpoint:
        client = gp.ParameterServerClient(endpoint.address, 0, pull_compression=kind)
        client.pull_parameters()
        rounded = client.push_pull({"a": normal(2), "b": normal(3)})
    server = gp.ParameterServer.load(tmp_path / "checkpoint")
    with gp.serve(server, endpoint.address, **options), client:
        if not journal:
            with pytest.raises(gp.ServerRestartedError):
                client.pull_parameters(["a"])
        assert_same_bits(
            client.pull_parameters(["a"]) | client.pull_parameters(["b"]),
            rounded if journal else server.snapshot(),
        )


def test_the_servers_memory_does_not_grow_with_its_clients(rig, kind):
    def megabytes(count):
        server = rig.start({"w": normal(0)}, optimizer=SGD)
        worker, readers = rig.client(0), [rig.client(pull_compression=kind) for _ in range(count)]
        for seed in range(9):
            worker.push_gradients({"w": normal(seed)})
            for reader in readers:
                reader.pull_parameters()
        return server.stats().memory_usage_mb

    none, one = megabytes(0), megabytes(1)
    assert 4 * SIZE < (one - none) * 2**20 < 2.2 * 4 * SIZE
    assert megabytes(8) == one


def test_diloco_converges_with_both_directions_rounded(kind):
    import torch

    from gradpool.torch import DiLoCo

    torch.manual_seed(0)
    model, goal = torch.nn.Linear(50, 40, bias=False), torch.randn(40, 50)
    inner, server = torch.optim.SGD(model.parameters(), 0.1), gp.ParameterServer()
    options = {"compression": kind, "pull_compression": kind, "outer_optimizer": SGD}
    with DiLoCo(model, inner, server, 0, sync_every=3, **options) as optimizer:
        for _ in range(180):
            model.weight.grad = model.weight.detach() - goal
            optimizer.step()
    torch.testing.assert_close(model.weight.detach(), goal, atol=1e-5, rtol=0)
    assert server.stats().bytes_sent < 60 * 8000 / 3
