import logging
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradpool as gp
from gradpool._client.client import core_of
from gradpool._client.remote_model import RemoteModel
from gradpool._client.shards.partition import partition
from gradpool._tensors.layout import Layout, Spec
from support.servers import assert_same_bits, eventually, f32

SGD = gp.optim.SGD(1)
ONES = [np.ones(100, "f")]


def servers(count, **settings):
    return [gp.ParameterServer(**settings) for _ in range(count)]


def initialised(rig, count=2, **settings):
    shards = servers(count, optimizer=SGD, **settings)
    rig.client(shards=shards).initialize_parameters([np.zeros(100, "f")])
    return shards


def random_model(rng):
    return {
        "bias": rng.normal(size=7).astype(ml_dtypes.bfloat16),
        "embedding": rng.normal(size=(900, 70)).astype("f"),
        "count": np.int64(rng.integers(100)),
        "empty": np.zeros((0, 3), "f"),
        "mean": rng.normal(size=(40, 50)),
        "scale": np.float32(rng.normal()),
    }


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(["float16", "float32", "float64"]), st.integers(0, 10**6)),
        min_size=1,
    ),
    st.integers(1, 9),
)
def test_parts_cover_the_model_once_and_evenly(tensors, count):
    whole = Layout(Spec(str(i), dtype, (size,)) for i, (dtype, size) in enumerate(tensors))
    covered, sizes = [0] * len(tensors), []
    for part in partition(whole, count):
        sizes.append(sum(s.shape[0] * np.dtype(s.dtype).itemsize for s in part.layout.specs))
        for (index, elements), spec in zip(part.pieces, part.layout.specs, strict=True):
            assert covered[index] == (elements.start if elements else 0)
            covered[index] += spec.shape[0]
    assert covered == [size for _, size in tensors]
    assert max(abs(size - np.mean(sizes)) for size in sizes) <= max(0.1 * np.mean(sizes), 16)


@pytest.mark.parametrize("compression", [None, "int8"])
def test_full_rounds_equal_one_servers_bit_for_bit(rig, compression):
    groups = dict.fromkeys(["bias", "scale", "empty"], gp.optim.RMSprop(momentum=0.5))
    groups["embedding"] = gp.optim.AdamW(0.1)
    results = []
    for count in (1, 3):
        rng, shards = np.random.default_rng(0), servers(count, num_nodes=2, optimizer=groups)
        first, second = (rig.client(n, shards=shards, compression=compression) for n in range(2))
        model = random_model(rng)
        assert first.initialize_parameters(model, buffers=["mean"]) is True
        assert second.initialize_parameters(model) is False
        for step in range(4):
            assert first.push_gradients(random_model(rng), weight=3) == step + 1
            partial = {"scale": np.float32(step)} if step % 2 else random_model(rng)
            pulled = second.push_pull(partial, optimizer=groups if step == 2 else None)
        assert_same_bits(first.snapshot(), pulled)
        assert_same_bits(first.pull_parameters(["scale"]), {"scale": pulled["scale"]})
        stats = first.get_server_stats()
        assert (stats.num_parameters, stats.total_pushes, stats.current_version) == (6, 8, 4)
        results.append(
            (
                pulled,
                RemoteModel(core_of(first), core_of(first).layout())
                .get_state()["embedding"]
                .arrays,
            )
        )
    for sharded, single in zip(results[1], results[0], strict=True):
        assert_same_bits(sharded, single)


def test_more_shards_than_elements_still_keep_time(rig):
    shards = servers(4)
    client = rig.client(0, shards=shards)
    client.initialize_parameters([f32(1)])
    assert client.submit_update([f32(2)]) is True
    assert client.snapshot()["0"].tolist() == [2]
    assert [shard.current_round() for shard in shards] == [1] * 4


def test_racing_initialisations_never_mix(rig):
    shards = servers(3)
    clients = [rig.client(node, shards=shards) for node in range(6)]
    calls = [
        rig.background(client.initialize_parameters, [np.full(90_000, node, "f")])
        for node, client in enumerate(clients)
    ]
    (winner,) = [node for node, call in enumerate(calls) if call.result()]
    assert set(clients[0].pull_parameters()["0"]) == {winner}


def test_a_bad_contribution_reaches_no_shard(rig):
    shards = initialised(rig)
    client, gradient = rig.client(0, shards=shards), np.ones(100, "f")
    with pytest.raises(ValueError, match="staleness limit"):
        client.push_gradients(ONES, staleness=gp.Staleness(3))
    gradient[-1] = np.nan
    with pytest.raises(gp.NonFiniteError):
        client.push_gradients([gradient])
    assert [shard.stats().total_pushes for shard in shards] == [0, 0]


def test_a_wrong_list_is_named(rig):
    a, b, c = initialised(rig, 3)
    rig.client(0, shards=[a, b, c]).push_gradients(ONES)
    whole, empty = rig.start(ONES, optimizer=SGD), gp.ParameterServer(optimizer=SGD)
    for shards, message in [
        ([b, a, c], "is shard 1 of 3, but was given as shard 0 of 3"),
        ([a, b], "is shard 0 of 3, but was given as shard 0 of 2"),
        ([a], "is shard 0 of 3"),
        ([a, a, c], "the same server"),
        ([a, b, initialised(rig, 3)[2]], "different models"),
        ([a, b, whole], "a whole model"),
        ([a, b, empty], "given as shard 2, is empty"),
        ([empty, b, c], "given as shard 0, is empty"),
        ([a, b, gp.ParameterServer()], "equal settings, but optimizer"),
    ]:
        with pytest.raises(ValueError, match=message):
            rig.client(shards=shards).initialize_parameters(ONES)
    assert empty.stats().num_parameters == 0


@pytest.mark.parametrize(
    "unsupported",
    [
        {"clip_grad_norm": 1},
        {"staleness": gp.Staleness(2)},
        {"expected_updates_per_round": "all"},
        {"num_nodes": 3, "expected_updates_per_round": 2},
        {"num_nodes": 3, "min_updates_per_round": 2},
    ],
)
def test_settings_that_shards_would_apply_differently_are_refused(unsupported):
    with pytest.raises(ValueError, match="shards cannot have"):
        gp.ParameterServerClient(servers(2, **unsupported), 0)


def test_waits_name_the_missing_and_end_when_they_leave(rig):
    shards = initialised(rig, num_nodes=2)
    client = rig.client(0, shards=shards, timeout=1.5)
    with pytest.raises(gp.TimeoutError, match="waits for worker 1"):
        client.push_pull(ONES)
    rig.client(1, shards=shards).leave()
    assert set(client.pull_parameters()["0"]) == {-1}


def test_shards_resumed_at_different_versions_are_named_and_go_on(rig, tmp_path, caplog):
    shards = initialised(rig)
    client = rig.client(0, shards=shards)
    for index, shard in enumerate(shards):
        client.push_gradients(ONES)
        shard.save(tmp_path / str(index))
    resumed = [gp.ParameterServer.load(tmp_path / name) for name in "01"]
    client = rig.client(0, shards=resumed)
    with caplog.at_level(logging.WARNING):
        assert client.push_pull(ONES)["0"].tolist() == [-2] * 50 + [-3] * 50
    assert "began at version 1" in caplog.text and "began at version 2" in caplog.text
    assert client.get_local_version() == 2


def test_workers_never_wait_for_each_other_on_different_shards(rig):
    """Worker 0 dies twice between the shards, which puts their rounds out of step."""
    shards = initialised(rig, num_nodes=2)
    steady = rig.client(1, shards=shards)
    steps = rig.background(lambda: [steady.push_pull(ONES) for _ in range(5)])
    for lost in range(2):
        eventually(lambda: [shard.get_update_count(1) for shard in shards] == [2 * lost + 1] * 2)  # noqa: B023
        doomed = rig.client(0, shards=shards)
        core_of(doomed).backend.proxies[1].contribute = lambda *_: 1 / 0
        with pytest.raises(ZeroDivisionError):
            doomed.push_gradients(ONES)
        rig.client(0, shards=shards).push_pull(ONES)
    rig.client(0, shards=shards).push_pull(ONES)
    steps.result()
    assert [(shard.current_round(), shard.pending_updates_count()) for shard in shards] == [
        (5, 0)
    ] * 2


def test_a_restarted_shard_is_reported_once_with_the_push_unapplied(tmp_path):
    first, second = servers(2, optimizer=SGD)
    with gp.serve(first) as kept, gp.serve(second, checkpoint=tmp_path / "shard") as restarted:
        client = gp.ParameterServerClient([kept.address, restarted.address], 0)
        client.initialize_parameters([np.zeros(100, "f")])
        client.push_gradients(ONES)
        restarted.close()
        with gp.serve(gp.ParameterServer.load(tmp_path / "shard"), restarted.address), client:
            with pytest.raises(gp.ServerRestartedError, match=restarted.address):
                client.push_gradients(ONES)
            assert set(client.push_pull(ONES)["0"]) == {-2}


@pytest.mark.parametrize("own", [None, gp.optim.Adam(1)])
def test_an_optimizer_that_one_shard_refuses_steps_none(rig, own):
    shards, ones = servers(2, optimizer=own), f32(1, 1)
    client = rig.client(0, shards=shards)
    client.initialize_parameters({"a": 0 * ones, "b": 0 * ones})
    client.push_gradients({"a": ones}, optimizer=SGD)
    client.push_gradients({}, optimizer=None if own else gp.optim.Adam(1))
    with pytest.raises(ValueError, match="'a' took its first step with SGD"):
        client.push_gradients({"a": ones, "b": ones}, optimizer=None if own else gp.optim.Adam(1))
    assert [(s.current_round(), s.stats().rejected_updates) for s in shards] == [(2, 1)] * 2
    pulled = client.push_pull({"a": ones, "b": ones}, optimizer=SGD)
    assert_same_bits(pulled, {"a": -2 * ones, "b": -ones})


def half_deliver(client, missed, gradients):
    """A push that fails on its way to one shard."""
    proxy = core_of(client).backend.proxies[missed]
    failing = mock.patch.object(proxy, "contribute", side_effect=ZeroDivisionError)
    with failing, pytest.raises(ZeroDivisionError, match="others may not have"):
        client.push_gradients(gradients)


@pytest.mark.parametrize(("workers", "killed"), [(2, False), (4, False), (2, True), (4, True)])
def test_half_delivered_pushes_do_not_deadlock(rig, workers, killed, monkeypatch):
    monkeypatch.setattr("gradpool._client.shards.shards._LOOK_SECONDS", 0.05)
    shards = initialised(rig, num_nodes=workers)
    clients = [rig.client(node, shards=shards) for node in range(workers)]
    for node, client in enumerate(clients):
        half_deliver(client, node % 2, ONES)
    if killed:
        clients = [rig.client(node, shards=shards) for node in range(workers)]

    def resume(client):
        client.pull_parameters()
        return client.push_pull(ONES)["0"]

    for step in [rig.background(resume, client) for client in clients]:
        # Otherwise a worker's next push can take the place of the one that a shard missed.
        assert set(step.result()) <= ({-2} if (workers, killed) == (2, False) else {-1, -2, -3})
    assert [shard.stats().total_pushes for shard in shards] == [workers * 3 // 2] * 2


def test_a_push_that_is_only_slow_to_reach_a_shard_is_waited_for(rig, monkeypatch):
    monkeypatch.setattr("gradpool._client.shards.shards._LOOK_SECONDS", 0.01)
    shards = initialised(rig, num_nodes=2)
    fast, slow = (rig.client(node, shards=shards) for node in range(2))
    proxy, backend = core_of(slow).backend.proxies[1], core_of(fast).backend
    deliver = proxy.contribute
    with mock.patch.object(backend, "_realign", wraps=backend._realign) as looks:
        proxy.contribute = lambda *given: (
            eventually(lambda: looks.call_count > 2) and deliver(*given)
        )
        pushed = rig.background(slow.push_gradients, [3 * ONES[0]])
        assert set(fast.push_pull(ONES)["0"]) == {-2}
    assert pushed.result() == 1


@pytest.mark.parametrize("failure", ["lost", "round_timeout", "timeout"])
def test_an_error_after_every_shard_has_accepted_says_so(rig, failure, monkeypatch):
    monkeypatch.setattr("gradpool._client.shards.shards._LOOK_SECONDS", 0.02)
    limit = 0.2 if failure == "round_timeout" else None
    shards = initialised(rig, num_nodes=2, lost_after=0, round_timeout=limit)
    client = rig.client(0, shards=shards, timeout=1 if failure == "timeout" else 60)
    if failure == "lost":
        core_of(rig.client(1, shards=shards)).close(dropped=True)
    with pytest.raises(gp.GradpoolError, match=f"(?s){failure}.*The push was accepted"):
        client.push_pull(ONES)
    if failure == "round_timeout":  # a wait that begins on a late round gives it that time again
        with pytest.raises(gp.TimeoutError, match="round_timeout"):
            client.pull_parameters()
