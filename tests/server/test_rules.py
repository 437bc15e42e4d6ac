"""The server's rules beyond the weighted mean, against their formulas in float64."""

import sys
import threading

import numpy as np
import pytest

import gradpool as gp
from support.processes import ServerProcess
from support.servers import assert_same_bits, eventually, f32

Strategy = gp.AveragingStrategy
SGD = gp.optim.SGD(1.0)


def trimmed(rows, fraction):
    cut = int(fraction * len(rows))
    return np.sort(rows, axis=0)[cut : len(rows) - cut].mean(axis=0)


ROBUST = [
    (Strategy.median(), lambda rows: np.median(rows, axis=0)),
    (Strategy.trimmed_mean(0.25), lambda rows: trimmed(rows, 0.25)),
]
robust = pytest.mark.parametrize(("strategy", "formula"), ROBUST, ids=["median", "trimmed"])


def first(contributions):
    return contributions[0].tensors


# Median and trimmed mean


@robust
@pytest.mark.parametrize("count", [1, 2, 5, 8])
def test_a_round_of_parameters_ignores_weights_and_covers_buffers(strategy, formula, count):
    rng = np.random.default_rng(count)
    rows, stats = rng.normal(size=(2, count, 70)).astype("f")
    server = gp.ParameterServer(strategy, count)
    server.initialize({"w": rows[0] * 0, "stat": stats[0] * 0, "n": np.int64(0)}, buffers=["stat"])
    for node in range(count):
        model = {"w": rows[node], "stat": stats[node], "n": np.int64(node)}
        server.submit_update(node, model, weight=1000 * node)
    model = server.snapshot()
    np.testing.assert_allclose(model["w"], formula(rows.astype("d")), atol=1e-6)
    np.testing.assert_allclose(model["stat"], formula(stats.astype("d")), atol=1e-6)
    assert model["n"] == count - 1


@robust
@pytest.mark.parametrize("shards", [1, 2])
def test_a_round_of_gradients_is_damped_first_and_then_stepped(rig, strategy, formula, shards):
    settings = {"optimizer": gp.optim.SGD(0.5), "staleness": gp.Staleness(factor=0.5)}
    servers = [rig.start(strategy=strategy, num_nodes=5, **settings) for _ in range(shards)]
    clients = [rig.client(node, shards=servers) for node in range(5)]
    clients[0].initialize_parameters({"w": np.zeros(33, "f")})
    for client in clients:
        client.push_gradients({"w": np.zeros(33, "f")})
    rows = np.random.default_rng(0).normal(size=(5, 33)).astype("f")
    for node, client in enumerate(clients):
        client.push_gradients({"w": rows[node]}, base_version=node % 2)
    damped = rows * np.array([0.5, 1, 0.5, 1, 0.5])[:, None]
    np.testing.assert_allclose(clients[0].pull_parameters()["w"], -0.5 * formula(damped), atol=1e-6)


@pytest.mark.parametrize("strategy", [Strategy.momentum(0.5), Strategy.ema(0.0)], ids=str)
def test_clipping_leaves_the_shorthand_strategies_alone_and_says_so(strategy):
    server = gp.ParameterServer(strategy, clip_grad_norm=1.0)
    server.initialize([f32(0, 0)])
    with pytest.warns(UserWarning, match="clip_grad_norm has no effect"):
        server.submit_update(0, [f32(300, 400)])
    assert server.snapshot()["0"].tolist() == [300, 400]


# Custom rules


def test_a_custom_rule_sees_each_contribution_in_node_order_and_read_only(rig):
    seen = []

    def rule(contributions):
        for each in contributions:
            assert not each.tensors["w"].flags.writeable
            seen.append((each.node_id, each.weight, each.staleness, each.tensors["w"].tolist()))
        return {"w": np.max([each.tensors["w"] for each in contributions], axis=0)}

    server = rig.start({"w": f32(0, 0)}, strategy=Strategy.custom(rule), num_nodes=3)
    server.set_node_weight(0, 7)
    for node, values, weight in [(2, f32(1, 9), 0), (0, f32(5, 2), None), (1, f32(3, 3), 2)]:
        rig.client(node).submit_update({"w": values}, weight=weight)
    assert seen == [(0, 7, 0, [5, 2]), (1, 2, 0, [3, 3]), (2, 0, 0, [1, 9])]
    assert server.snapshot()["w"].tolist() == [5, 9]


def test_a_custom_rule_gets_the_senders_own_memory_and_its_gradient_is_clipped_and_stepped():
    gradient = f32(30, 40)

    def rule(contributions):
        assert list(contributions[0].tensors) == ["w"]
        assert np.shares_memory(contributions[0].tensors["w"], gradient)
        assert server.snapshot().version == server.stats().current_version == 0
        return first(contributions)

    server = gp.ParameterServer(Strategy.custom(rule), optimizer=SGD, clip_grad_norm=5)
    server.initialize({"w": f32(0, 0), "other": f32(1)})
    with gp.ParameterServerClient(server, 0) as client:
        pulled = client.push_pull({"w": gradient})
    np.testing.assert_allclose(pulled["w"], [-3, -4], rtol=1e-6)
    assert pulled["other"] == 1


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda _: {}["boom"], "raised KeyError: 'boom'"),
        (lambda _: sys.exit(3), "raised SystemExit: 3"),
        (lambda _: None, "must return a model"),
        (lambda _: {}, "'w' is missing"),
        (lambda _: {"w": f32(1, 2, 3)}, "has shape"),
        (lambda _: {"w": f32(np.nan)}, "holds a NaN"),
    ],
)
def test_a_rule_that_fails_changes_nothing_and_the_call_can_be_made_again(rig, bad, message):
    rules = [bad, bad, lambda each: {"w": each[0].tensors["w"] + each[1].tensors["w"]}]
    strategy = Strategy.custom(lambda contributions: rules.pop(0)(contributions))
    server = rig.start({"w": f32(0)}, strategy=strategy, num_nodes=2)
    rig.client(0).submit_update({"w": f32(1)})
    last = rig.client(1)
    for call in last.force_aggregation, lambda: last.submit_update({"w": f32(100)}):
        with pytest.raises(ValueError, match=message):
            call()
        stats = server.stats()
        assert (stats.current_version, stats.pending_updates, stats.total_pushes) == (0, 1, 1)
    assert last.submit_update({"w": f32(2)})
    assert server.snapshot()["w"] == 3


def test_a_rule_that_fails_at_a_deadline_is_reported_to_those_who_wait(rig):
    strategy = Strategy.custom(lambda _: 1 / 0)
    rig.start([f32(0)], strategy=strategy, num_nodes=2, min_updates_per_round=1, round_timeout=0.05)
    client = rig.client(0)
    client.submit_update([f32(1)])
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        client.pull_parameters()
    assert client.pull_parameters(min_version=0)["0"] == 0


def test_a_rules_failure_is_not_reported_once_the_round_waits_for_more(rig):
    strategy = Strategy.custom(lambda contributions: contributions[1].tensors)
    rig.start([f32(0)], strategy=strategy, num_nodes=2)
    stayer = rig.client(0, timeout=0.5)
    stayer.submit_update([f32(1)])
    rig.client(1).leave()
    with pytest.raises(ValueError, match="IndexError"):
        stayer.pull_parameters()
    returned = rig.client(1)
    with pytest.raises(gp.TimeoutError, match="waits for worker 1"):
        stayer.pull_parameters()
    returned.submit_update([f32(2)])
    assert returned.pull_parameters()["0"] == 2


def test_a_timeout_says_why_the_awaited_worker_was_refused(rig):
    rig.start([f32(0)], num_nodes=2)
    waiter = rig.client(0, timeout=0.5)
    waiter.submit_update([f32(1)])
    with pytest.raises(gp.NonFiniteError):
        rig.client(1).submit_update([f32(np.nan)])
    with pytest.raises(gp.TimeoutError, match=r"worker 1 was last refused: .* holds a NaN"):
        waiter.pull_parameters()


def test_a_slow_rule_holds_up_only_the_next_contribution(rig, tmp_path):
    entered, go = threading.Event(), threading.Event()

    def rule(contributions):
        entered.set()
        assert go.wait(60)
        return first(contributions)

    server = rig.start([f32(0)], strategy=Strategy.custom(rule))
    one, two = rig.client(0), rig.client(1)
    closing = rig.background(one.submit_update, [f32(1)])
    assert entered.wait(60)
    later = rig.background(two.submit_update, [f32(2)])
    try:
        newcomer = rig.client(2)
        assert newcomer.pull_parameters()["0"] == 0
        assert newcomer.get_server_stats().current_version == 0
        newcomer.leave()
        server.save(tmp_path / "during")
        assert not closing.done() and not later.done()
    finally:
        go.set()
    assert closing.result() and later.result()
    assert (server.current_round(), server.snapshot()["0"]) == (2, 2)


@pytest.mark.parametrize("closed_by", ["force", "leave"])
def test_a_slow_rule_in_a_round_closed_short_holds_up_no_pull_and_outlasts_a_force(rig, closed_by):
    entered, go = threading.Event(), threading.Event()

    def rule(contributions):
        entered.set()
        assert go.wait(60)
        return first(contributions)

    server = rig.start([f32(0)], strategy=Strategy.custom(rule), num_nodes=2)
    one, two, onlooker = rig.client(0), rig.client(1), rig.client(None)
    one.submit_update([f32(1)])
    closing = rig.background(two.force_aggregation if closed_by == "force" else two.leave)
    assert entered.wait(60)
    forcing = rig.background(one.force_aggregation)
    try:
        assert rig.background(onlooker.get_server_stats).result(20).current_version == 0
        assert onlooker.pull_parameters()["0"] == 0
    finally:
        go.set()
    closing.result(20)
    forcing.result(20)
    assert (server.current_round(), server.snapshot()["0"]) == (1, 1)


def test_a_rule_cannot_contribute_to_its_own_round():
    server = gp.ParameterServer(Strategy.custom(lambda _: server.submit_update(1, [f32(1)])))
    server.initialize([f32(0)])
    with pytest.raises(ValueError, match="cannot change the round"):
        server.submit_update(0, [f32(1)])


# FedBuff


def test_fedbuff_follows_its_formula(rig):
    """Nguyen and others, 2022: the mean of K updates, each divided by sqrt(1 + staleness)."""
    policy = gp.Staleness(exponent=0.5)
    server = rig.start(
        [np.zeros(3)],
        num_nodes=2,
        expected_updates_per_round=5,
        optimizer=SGD,
        staleness=policy,
        repeats=True,
    )
    clients, bases = [rig.client(0), rig.client(1)], [0, 0]
    rng, expected, buffer = np.random.default_rng(0), np.zeros(3), []
    for client in clients:
        client.pull_parameters()
    for count in range(23):
        node, update = int(rng.random() < 0.25), rng.normal(size=3)
        buffer.append(update / np.sqrt(1 + count // 5 - bases[node]))
        if len(buffer) == 5:
            expected, buffer = expected - np.mean(buffer, axis=0), []
        if count % 2:
            pulled = clients[node].push_pull([update])
        else:
            clients[node].push_gradients([update])
            pulled = clients[node].pull_parameters()
        update[:] = np.nan  # the server must have its own copy
        np.testing.assert_allclose(pulled["0"], expected, atol=1e-12)
        bases[node] = (count + 1) // 5
    stats = server.stats()
    assert (stats.current_version, stats.pending_updates, stats.total_pushes) == (4, 3, 23)
    assert max(stats.staleness_histogram) > 0


def test_a_residual_keeps_its_weight_when_another_worker_fills_the_buffer(rig):
    rig.start([f32(0, 0)], expected_updates_per_round=2, optimizer=SGD, repeats=True)
    sparse, other = rig.client(0, compression=gp.TopK(0.5)), rig.client(1)
    for gradient, weight in (f32(8, 4), 3), *[(f32(0, 0), 1)] * 30:
        sparse.push_pull([gradient], weight=weight)
        other.push_gradients([f32(0, 0)])
    np.testing.assert_allclose(other.pull_parameters()["0"], [-6, -3], rtol=1e-6)


def test_a_buffer_is_filled_by_whoever_is_left(rig):
    server = rig.start(
        [f32(0)], num_nodes=2, expected_updates_per_round=3, repeats=True, lost_after=0
    )
    with pytest.raises(KeyError), rig.client(1):
        raise KeyError
    eventually(lambda: server.stats().workers[0].state == "lost")
    client = rig.client(0)
    assert [client.submit_update([f32(value)]) for value in (1, 2, 6)] == [False, False, True]
    assert client.pull_parameters(min_version=1)["0"] == 3


@pytest.mark.parametrize("own", [None, gp.Staleness(factor=0.5), gp.Staleness(exponent=2)], ids=str)
def test_a_push_can_bring_its_own_exponent(rig, own):
    server = rig.start([np.zeros(1)], optimizer=SGD, staleness=gp.Staleness(exponent=1))
    client = rig.client(0)
    for _ in range(3):
        client.push_gradients([np.zeros(1)])
    client.push_gradients([np.ones(1)], base_version=0, staleness=own)
    expected = 1 / 4 if own is None else 1 / 16 if own.exponent else 1 / 32
    assert server.snapshot()["0"] == -expected


# Beside the other features


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"strategy": Strategy.median(), "num_nodes": 3, "deterministic": False}, "deterministic"),
        ({"strategy": Strategy.custom(first), "deterministic": False}, "deterministic"),
        ({"strategy": Strategy.trimmed_mean(0.1)}, "no effect on rounds of one"),
        ({"repeats": True}, "no effect on rounds of one"),
        ({"num_nodes": 2, "expected_updates_per_round": 3}, "no round could close"),
    ],
)
def test_settings_that_contradict_each_other_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        gp.ParameterServer(**settings)


@pytest.mark.parametrize("fraction", [-0.1, 0.5, 1, float("nan")])
def test_a_fraction_that_leaves_nothing_is_refused(fraction):
    with pytest.raises(ValueError, match="fraction"):
        Strategy.trimmed_mean(fraction)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"strategy": Strategy.custom(first)}, "custom rule"), ({"repeats": True}, "repeats")],
)
def test_shards_refuse_the_rules_that_need_one_server(rig, settings, message):
    servers = [rig.start(num_nodes=2, **settings) for _ in range(2)]
    with pytest.raises(ValueError, match=f"shards cannot have.*{message}"):
        rig.client(0, shards=servers).initialize_parameters([f32(0, 0)])


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": Strategy.median()},
        {"strategy": Strategy.trimmed_mean(0.34), "optimizer": gp.optim.Yogi(0.1)},
        {"strategy": Strategy.custom(first)},
        {"repeats": True, "staleness": gp.Staleness(exponent=0.5)},
    ],
    ids=["median", "trimmed-yogi", "custom", "fedbuff"],
)
def test_a_resumed_server_goes_on_with_the_same_bits(settings, tmp_path):
    def train(server, seed):
        for node, row in enumerate(np.random.default_rng(seed).normal(size=(3, 9))):
            server.submit_update(node, [row], base_version=0)

    server = gp.ParameterServer(num_nodes=3, **settings)
    server.initialize([np.zeros(9)])
    train(server, 0)
    server.save(tmp_path / "saved")
    again = {}
    if settings.get("strategy") == Strategy.custom(first):
        again = settings
        with pytest.raises(ValueError, match="strategy="):
            gp.ParameterServer.load(tmp_path / "saved")
    resumed = gp.ParameterServer.load(tmp_path / "saved", **again)
    assert resumed.stats().settings == server.stats().settings
    for each in server, resumed:
        train(each, 1)
    assert_same_bits(resumed.snapshot(), server.snapshot())


def test_the_rules_have_flags():
    flags = "--strategy trimmed-mean:0.2 --optimizer yogi --staleness-exponent 0.5 --repeats"
    with (
        ServerProcess("--quorum", "5", *flags.split()) as process,
        gp.ParameterServerClient(process.address) as client,
    ):
        settings = client.get_server_stats().settings
    assert (settings["strategy"], settings["repeats"]) == ("trimmed-mean:0.2", True)
    assert settings["optimizer"] == repr(gp.optim.Yogi())
    assert settings["staleness"] == {"limit": None, "factor": 1, "exponent": 0.5}
