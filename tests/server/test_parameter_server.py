"""The in-process server: averaging strategies, weights, staleness, buffers and snapshots."""

import itertools
import threading

import ml_dtypes
import numpy as np
import pytest
import torch

import gradpool as gp
from support.servers import assert_same_bits, f32

Strategy = gp.AveragingStrategy
both_sums = pytest.mark.parametrize("deterministic", [True, False])


def started(model, *args, buffers=(), **settings):
    server = gp.ParameterServer(*args, **settings)
    server.initialize(model, buffers=buffers)
    return server


def only(server):
    (array,) = server.get_global_parameters()
    return array.tolist()


@both_sums
def test_arithmetic_mean_ignores_weights(deterministic):
    server = started([f32(0, 0)], Strategy.arithmetic(), 3, deterministic=deterministic)
    server.set_node_weight(0, 100)
    for node, values in enumerate([f32(1, 2), f32(3, 4), f32(5, 6)]):
        server.submit_update(node, [values], weight=None if node == 0 else node - 1)
    assert only(server) == [3, 4]


@both_sums
def test_node_weights_last_and_a_given_weight_overrides_once(deterministic):
    server = started([f32(0)], num_nodes=2, deterministic=deterministic)
    server.set_node_weight(0, 0.75)
    server.set_node_weight(1, 0.25)
    results = []
    for weight in (None, 0.75, None):
        server.submit_update(0, [f32(2)])
        server.submit_update(1, [f32(6)], weight=weight)
        results += only(server)
    assert results == [3, 4, 3]


def test_the_last_expected_update_closes_the_round():
    server = started([f32(0, 0)], Strategy.weighted(), 2, 2)
    assert server.submit_update(0, [f32(1, 2)]) is False
    assert (server.current_round(), server.pending_updates_count(), only(server)) == (0, 1, [0, 0])
    assert server.submit_update(1, [f32(3, 4)]) is True
    assert (server.current_round(), server.pending_updates_count(), only(server)) == (1, 0, [2, 3])
    assert [server.get_update_count(node) for node in (0, 1, 99)] == [1, 1, 0]


@both_sums
def test_forcing_closes_a_round_with_what_it_has(deterministic):
    server = started([f32(0, 0)], num_nodes=3, deterministic=deterministic)
    server.force_aggregation()
    assert server.current_round() == 0
    server.submit_update(0, [f32(2, 4)], weight=100)
    server.submit_update(1, [f32(4, 6)], weight=300)
    server.force_aggregation()
    assert only(server) == [3.5, 5.5]
    assert (server.current_round(), server.pending_updates_count()) == (1, 0)


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({"strategy": Strategy.momentum(0.9)}, lambda p: torch.optim.SGD(p, 1, momentum=0.9)),
        ({"strategy": Strategy.ema(0.75)}, lambda p: torch.optim.SGD(p, 0.25)),
        ({"optimizer": gp.optim.Adam(0.1)}, lambda p: torch.optim.Adam(p, 0.1)),
    ],
)
@both_sums
def test_server_optimizers_step_on_the_distance_to_the_damped_mean(
    settings, reference, deterministic
):
    rng = np.random.default_rng(0)
    expected = torch.tensor(rng.normal(size=37), requires_grad=True)
    optimizer = reference([expected])
    server = started(
        [expected],
        num_nodes=3,
        staleness=gp.Staleness(factor=0.5),
        deterministic=deterministic,
        **settings,
    )
    for version in range(12):
        current, total = expected.detach().numpy().copy(), 0
        weights = rng.uniform(1, 500, 3)
        for node, weight in enumerate(weights):
            values, staleness = rng.normal(size=37), min(node, version)
            server.submit_update(node, [values], weight=weight, base_version=version - staleness)
            total += weight * (0.5**staleness * values + (1 - 0.5**staleness) * current)
        expected.grad = torch.tensor(current - total / weights.sum())
        optimizer.step()
    np.testing.assert_allclose(only(server), expected.detach(), rtol=1e-10)


@both_sums
@pytest.mark.parametrize("scale", [1e-320, 1e-60, 1e60, 4e307])
def test_weights_of_any_magnitude_give_the_same_mean(scale, deterministic):
    server = started([f32(0, 0)], num_nodes=3, deterministic=deterministic)
    for node, weight in enumerate([1, 3, 4]):
        server.submit_update(node, [f32(8 * node, 3e38)], weight=weight * scale)
    np.testing.assert_allclose(only(server), [11, 3e38], rtol=1e-6)


@both_sums
def test_a_round_without_weight_closes_and_changes_nothing(deterministic):
    model = {"w": f32(1), "count": np.int64(1)}
    server = started(model, Strategy.momentum(0.5), 2, deterministic=deterministic)
    for node in range(2):
        server.submit_update(node, {"w": f32(5), "count": np.int64(9)}, weight=0)
    assert server.current_round() == 1
    assert_same_bits(server.snapshot(), model)


def test_arrival_order_does_not_change_a_bit():
    rng = np.random.default_rng(1)
    updates = [(rng.normal(size=99) * 10.0 ** rng.integers(-4, 4, 99)).astype("f") for _ in "abcd"]
    results = set()
    for order in itertools.permutations(range(4)):
        server = started([np.zeros(99, "f")], num_nodes=4)
        for node in order:
            server.submit_update(node, [updates[node]], weight=node + 0.1)
        results.add(server.get_global_parameters()[0].tobytes())
    assert len(results) == 1


@both_sums
def test_buffers_take_the_plain_mean_or_the_maximum(deterministic):
    def model(value, count, flag):
        return {
            "w": f32(value),
            "mask": f32(value, -np.inf),
            "n": np.int64(count),
            "on": np.bool_(flag),
        }

    server = started(
        model(0, 100, True),
        Strategy.ema(0.5),
        3,
        buffers=["mask"],
        staleness=gp.Staleness(factor=0),
        deterministic=deterministic,
    )
    server.submit_update(0, model(2, 2**62 + 1, False), weight=0)
    server.submit_update(1, model(4, 3, False), weight=3)
    server.submit_update(2, model(8, 7, False))
    assert_same_bits(server.snapshot(), model(2.5, 2**62 + 1, False) | {"mask": f32(5, -np.inf)})
    with pytest.raises(gp.NonFiniteError, match=r"'mask' from worker 0 holds a NaN"):
        server.submit_update(0, model(1, 1, True) | {"mask": f32(0, np.nan)})


@both_sums
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_are_summed_in_float32(dtype, deterministic):
    server = started([np.zeros(3, dtype)], num_nodes=600, deterministic=deterministic)
    for node in range(600):
        server.submit_update(node, [np.array([1, 256 + 256 * (node % 2), 32768], dtype)])
    (result,) = server.get_global_parameters()
    assert result.dtype == dtype
    assert result.astype("f").tolist() == [1, 384, 32768]


@pytest.mark.parametrize(
    ("node", "update", "options", "error", "message"),
    [
        (2, [f32(1, 1)], {}, ValueError, "node_id must be from 0 to 1, not 2"),
        (-1, [f32(1, 1)], {}, ValueError, "node_id"),
        (1.0, [f32(1, 1)], {}, TypeError, "node_id must be an integer"),
        (0, [f32(1, 1)], {}, gp.DuplicateUpdateError, "worker 0"),
        (1, [f32(1)], {}, gp.TensorMismatchError, r"'0' from worker 1 has shape \(1,\); .* \(2,\)"),
        (1, [np.array([1, 1])], {}, gp.TensorMismatchError, "dtype int64"),
        (1, [], {}, gp.TensorMismatchError, "0 entries"),
        (1, [None], {}, gp.TensorMismatchError, "'0' from worker 1 is missing"),
        (1, {"x": f32(1, 1)}, {}, gp.TensorMismatchError, "'x'"),
        (1, f32(1, 1), {}, TypeError, "mapping"),
        (1, [f32(1, np.inf)], {}, gp.NonFiniteError, "'0' from worker 1"),
        (1, [np.array([1, 1e300])], {}, gp.NonFiniteError, "as float32"),
        (1, [f32(1, 1)], {"weight": -1}, ValueError, "weight"),
        (1, [f32(1, 1)], {"weight": float("nan")}, ValueError, "weight"),
        (1, [f32(1, 1)], {"weight": "2"}, TypeError, "weight"),
        (1, [f32(1, 1)], {"base_version": 1}, gp.StaleUpdateError, "future"),
    ],
)
@both_sums
def test_a_refused_update_changes_nothing(node, update, options, error, message, deterministic):
    server = started([f32(0, 0)], num_nodes=2, deterministic=deterministic)
    server.submit_update(0, [f32(1, 2)])
    with pytest.raises(error, match=message):
        server.submit_update(node, update, **options)
    stats = server.stats()
    assert (stats.total_pushes, stats.pending_updates, stats.rejected_updates) == (1, 1, 1)
    assert server.submit_update(1, [f32(3, 4)])
    assert only(server) == [2, 3]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"strategy": "weighted"}, TypeError, "AveragingStrategy"),
        ({"num_nodes": 0}, ValueError, "num_nodes"),
        ({"num_nodes": True}, TypeError, "num_nodes"),
        ({"num_nodes": 2, "expected_updates_per_round": 3}, ValueError, "more than num_nodes"),
        ({"expected_updates_per_round": "most"}, ValueError, "'all'"),
        ({"num_nodes": 2, "min_updates_per_round": 3}, ValueError, "min_updates_per_round"),
        ({"optimizer": "sgd"}, TypeError, "gradpool.optim"),
        ({"optimizer": gp.optim.SGD(), "strategy": Strategy.ema(0.5)}, ValueError, "ema"),
        ({"clip_grad_norm": 0}, ValueError, "clip_grad_norm"),
        ({"staleness": 3}, TypeError, "Staleness"),
        ({"round_timeout": -1}, ValueError, "round_timeout"),
        ({"lost_after": float("nan")}, ValueError, "lost_after"),
        ({"deterministic": "no"}, TypeError, "deterministic"),
    ],
)
def test_bad_settings_are_named(settings, error, message):
    with pytest.raises(error, match=message):
        gp.ParameterServer(**settings)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Strategy.momentum(1),
        lambda: Strategy.momentum(-0.1),
        lambda: Strategy.ema(1.5),
        lambda: gp.Staleness(-1),
        lambda: gp.Staleness(factor=1.1),
        lambda: gp.TopK(0),
        lambda: gp.TopK(1.5),
    ],
)
def test_rates_out_of_range_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()


def test_a_weight_for_an_unknown_node_is_refused():
    with pytest.raises(ValueError, match="from 0 to 1"):
        gp.ParameterServer(num_nodes=2).set_node_weight(2, 1)


def test_initialisation_happens_once_and_comes_first():
    server = gp.ParameterServer(optimizer={"w": gp.optim.SGD()})
    assert (server.stats().num_parameters, server.current_round()) == (0, 0)
    for call in (server.snapshot, lambda: server.submit_update(0, [f32(1)])):
        with pytest.raises(gp.NotInitializedError):
            call()
    with pytest.raises(gp.TensorMismatchError, match="no entry for 'b'"):
        server.initialize({"w": f32(1), "b": f32(1)})
    server.initialize({"w": f32(1)})
    with pytest.raises(gp.AlreadyInitializedError):
        server.initialize({"w": f32(2)})
    assert only(server) == [1]


def test_a_staleness_limit_refuses_late_and_baseless_updates():
    server = started([f32(0)], expected_updates_per_round=1, staleness=gp.Staleness(1))
    with pytest.raises(gp.StaleUpdateError, match="no base"):
        server.submit_update(0, [f32(1)])
    server.submit_update(0, [f32(1)], base_version=0)
    server.submit_update(2**63 - 1, [f32(2)], base_version=0)
    with pytest.raises(gp.StaleUpdateError, match=r"version 0.*limit of 1.*version 2"):
        server.submit_update(0, [f32(3)], base_version=0)
    assert only(server) == [2]
    assert server.stats().staleness_histogram == {0: 1, 1: 1}


def test_non_finite_values_pass_when_the_check_is_off():
    server = started([f32(0)], check_finite=False)
    server.submit_update(0, [f32(np.inf)])
    assert only(server) == [np.inf]


def test_inputs_are_not_read_after_the_call_and_clones_are_apart():
    initial, update = f32(1), f32(2)
    server = started([initial], num_nodes=2)
    initial[:] = 50
    server.get_global_parameters_cloned()[0][:] = 60
    assert only(server) == [1]
    server.submit_update(0, [update])
    update[:] = 4
    server.submit_update(1, [update])
    assert only(server) == [3]


def test_snapshots_share_memory_and_outlive_commits_and_the_server():
    server = started({"b": f32(0), "a": np.zeros(5000, "f")})
    assert np.shares_memory(server.snapshot()["a"], server.get_global_parameters()[1])
    held = []
    for version in range(1500):
        held.append(server.snapshot())
        server.submit_update(0, [f32(version + 1), np.full(5000, version + 1, "f")])
    del server
    for version, snapshot in enumerate(held):
        assert (snapshot.version, list(snapshot)) == (version, ["b", "a"])
        assert (snapshot["a"] == version).all()
    with pytest.raises(ValueError, match="WRITEABLE"):
        held[0]["a"].flags.writeable = True


def test_updates_from_many_threads_all_count():
    server = started([np.zeros(50_000)], Strategy.weighted(), None, 3)

    def submit(first):
        for node in range(first, 240, 8):
            server.submit_update(node, [np.full(50_000, 7.0)])

    threads = [threading.Thread(target=submit, args=(first,)) for first in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (server.current_round(), server.stats().total_pushes) == (80, 240)
    assert set(only(server)) == {7}


def test_counted_memory_does_not_grow_with_nodes_in_a_running_sum():
    def peak(nodes, deterministic):
        model = [np.zeros(2**18, "f")]
        server = started(model, num_nodes=nodes, deterministic=deterministic)
        for node in range(nodes - 1):
            server.submit_update(node, model)
        return server.stats().memory_usage_mb

    assert peak(4, False) == peak(32, False) == 2
    assert peak(32, True) == 32
