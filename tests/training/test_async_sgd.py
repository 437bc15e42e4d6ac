import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gradpool as gp
from gradpool._client.client import core_of
from support.ranks import run_ranks
from support.servers import f32

PLAIN = gp.AsyncSGDConfig(learning_rate=1, momentum=0, max_staleness=2, staleness_factor=0.5)


def value(worker):
    return worker.get_parameters()[0].item()


def test_one_worker_equals_torch_sgd(rig):
    rng = np.random.default_rng(0)
    model = [rng.normal(size=shape).astype(np.float32) for shape in [(4, 3), (3,)]]
    reference = [torch.tensor(array) for array in model]
    sgd = torch.optim.SGD(reference, lr=0.05, momentum=0.9, weight_decay=0.01)
    rig.start(model)
    with gp.AsyncSGD(gp.AsyncSGDConfig(0.05, 0.9, 0.01), 0, rig.client(0)) as worker:
        for _ in range(30):
            gradients = [rng.normal(size=array.shape).astype(np.float32) for array in model]
            worker.step(gradients)
            for parameter, gradient in zip(reference, gradients, strict=True):
                parameter.grad = torch.tensor(gradient)
            sgd.step()
    for ours, theirs in zip(worker.get_parameters(), reference, strict=True):
        torch.testing.assert_close(torch.from_numpy(ours), theirs)
    assert worker.dropped_steps == 0


def test_by_default_a_late_step_is_damped_and_kept():
    server = gp.ParameterServer()
    server.initialize([np.zeros(1)])
    fast, slow = (gp.AsyncSGD(gp.AsyncSGDConfig(1, 0), k, server) for k in range(2))
    for _ in range(15):
        fast.step([np.zeros(1)])
    slow.step([np.ones(1)])
    assert (value(slow), slow.dropped_steps) == (-1 / 16, 0)


@pytest.mark.parametrize("turns", [range(2), range(4), range(16), [0, 1, 2] * 4 + [3]])
def test_the_defaults_converge_with_momentum_where_one_worker_does(turns):
    server = gp.ParameterServer()
    server.initialize([np.ones(1)])
    workers = [gp.AsyncSGD(gp.AsyncSGDConfig(0.1), k, server) for k in range(max(turns) + 1)]
    for _ in range(100):
        for k in turns:
            workers[k].step([0.5 * workers[k].get_parameters()[0]])  # the loss is w**2 / 4
    assert abs(server.snapshot()["0"].item()) < 0.1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("limit", [None, 5])
@pytest.mark.parametrize(
    ("servers", "damping"), [(gp.Staleness(factor=0.5), 1 / 8), (gp.Staleness(exponent=0.5), 1 / 2)]
)
def test_by_default_a_servers_own_damping_holds(limit, servers, damping):
    server = gp.ParameterServer(staleness=servers)
    server.initialize([np.zeros(1)])
    config = gp.AsyncSGDConfig(1, 0, max_staleness=limit)
    fast, slow = (gp.AsyncSGD(config, k, server) for k in range(2))
    for _ in range(3):
        fast.step([np.zeros(1)])
    slow.step([np.ones(1)])
    assert value(slow) == -damping


@pytest.mark.parametrize(
    ("own", "servers", "damping"),
    [
        (None, gp.Staleness(), 1 / 4),
        (None, gp.Staleness(limit=5), 1 / 4),
        (None, gp.Staleness(factor=0.5), 1 / 8),
        (None, gp.Staleness(exponent=0.5), 1 / 2),
        (gp.Staleness(), gp.Staleness(), 1),
    ],
)
def test_the_asynchronous_strategy_damps_unless_someone_has_chosen(own, servers, damping):
    server, model = gp.ParameterServer(staleness=servers), {"w": np.zeros(1)}
    options = {"server": server, "staleness": own}
    with gp.DistributedOptimizer(model, gp.optim.SGD(1), "asynchronous", **options) as slow:
        with gp.AsyncSGD(
            gp.AsyncSGDConfig(1, 0, staleness_factor=servers.factor), 1, server
        ) as fast:
            for _ in range(3):
                fast.step({"w": np.zeros(1)})
        slow.step({"w": np.ones(1)})
        assert model["w"] == -damping


def test_an_empty_share_casts_no_vote():
    median = gp.AveragingStrategy.median()
    server = gp.ParameterServer(median, expected_updates_per_round=3, repeats=True)
    model = {"w": np.zeros(1)}
    with gp.DistributedOptimizer(model, gp.optim.SGD(1), "asynchronous", server=server) as opt:
        for gradient, weight in ((0, 0), (0, 0), (1, 1), (2, 1), (9, 1)):
            opt.step({"w": np.full(1, float(gradient))}, weight=weight)
    assert model["w"] == -2


def test_late_steps_are_damped_up_to_the_limit_and_dropped_past_it(rig):
    server = rig.start([f32(0)])
    fast, slow, slower = (gp.AsyncSGD(PLAIN, k, rig.client(k)) for k in range(3))
    fast.step([f32(1)])
    fast.step([f32(1)])
    assert value(slow) == 0
    slow.step([f32(8)])  # two versions late: 8 * 0.5**2
    assert (value(slow), slow.dropped_steps) == (-4, 0)
    slower.step([f32(100)])  # three late
    assert (value(slower), slower.dropped_steps) == (-4, 1)
    slower.step([f32(1)])  # fresh, since the refusal refreshed it
    fast.step([f32(16)])  # two late again
    assert (value(fast), slower.dropped_steps) == (-9, 1)
    stats = server.stats()
    assert (stats.staleness_histogram, stats.rejected_updates) == ({0: 3, 2: 2}, 1)


def test_clipping_comes_after_damping_and_so_can_undo_it(rig):
    rig.start([f32(0)], clip_grad_norm=1)
    fresh, late = (gp.AsyncSGD(PLAIN, k, rig.client(k)) for k in range(2))
    fresh.step([f32(8)])
    late.step([f32(8)])
    assert value(late) == pytest.approx(-2)


def hundred_steps(worker_id, server):
    config = gp.AsyncSGDConfig(1, 0, max_staleness=1, staleness_factor=1)
    with gp.AsyncSGD(config, worker_id, server) as worker:
        for _ in range(100):
            worker.step([np.ones(50_000, np.float32)])
        return worker.dropped_steps


@pytest.mark.parametrize("where", ["threads", pytest.param("processes", marks=pytest.mark.slow)])
def test_every_step_is_applied_or_counted(where):
    server = gp.ParameterServer()
    server.initialize([np.zeros(50_000, np.float32)])
    if where == "threads":
        with ThreadPoolExecutor(4) as pool:
            dropped = sum(pool.map(hundred_steps, range(4), [server] * 4))
    else:
        with gp.serve(server) as endpoint:
            dropped = sum(run_ranks(4, hundred_steps, endpoint.address))
    assert server.current_round() + dropped == 400
    assert (server.get_global_parameters()[0] == dropped - 400).all()
    assert server.stats().staleness_histogram.keys() <= {0, 1}


def test_parameters_are_copies_that_later_steps_leave_alone(rig):
    rig.start([f32(5)])
    with gp.AsyncSGD(PLAIN, 0, rig.target()) as worker:
        first = worker.get_parameters()
        worker.get_parameters()[0][:] = 99
        assert value(worker) == 5
        for _ in range(3):
            worker.step([f32(1)])
        assert (first[0].item(), value(worker)) == (5, 2)


def test_a_bad_gradient_raises_and_is_not_counted_as_dropped(rig):
    rig.start([f32(5)])
    with gp.AsyncSGD(PLAIN, 0, rig.target()) as worker:
        with pytest.raises(gp.NonFiniteError):
            worker.step([f32(np.nan)])
        with pytest.raises(gp.TensorMismatchError):
            worker.step([f32(1, 2)])
        worker.step([f32(1)])
        assert (value(worker), worker.dropped_steps) == (4, 0)


def test_shards_work_without_a_limit_and_refuse_one():
    shards = [gp.ParameterServer(), gp.ParameterServer()]
    with gp.ParameterServerClient(shards) as client:
        client.initialize_parameters([f32(0, 0), f32(0, 0)])
    with pytest.raises(ValueError, match="max_staleness=None"):
        gp.AsyncSGD(PLAIN, 0, shards)
    config = gp.AsyncSGDConfig(1, 0, max_staleness=None, staleness_factor=0.5)
    with gp.AsyncSGD(config, 0, shards) as early, gp.AsyncSGD(config, 1, shards) as late:
        early.step([f32(1, 2), f32(3, 4)])
        late.step([f32(2, 2), f32(2, 2)])
        assert [p.tolist() for p in late.get_parameters()] == [[-2, -3], [-4, -5]]


@pytest.mark.parametrize("settings", [{"num_nodes": 2}, {"expected_updates_per_round": "all"}])
def test_a_server_that_waits_for_others_is_refused(settings):
    server = gp.ParameterServer(**settings)
    server.initialize([f32(0)])
    with pytest.raises(ValueError, match="quorum of 1"):
        gp.AsyncSGD(PLAIN, 0, server)
    assert server.stats().active_workers == 0


def test_an_empty_server_is_refused():
    server = gp.ParameterServer()
    with pytest.raises(gp.NotInitializedError):
        gp.AsyncSGD(PLAIN, 0, server)
    assert server.stats().active_workers == 0


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("learning_rate", -1),
        ("momentum", float("nan")),
        ("weight_decay", -0.1),
        ("max_staleness", -1),
        ("staleness_factor", 1.5),
    ],
)
def test_the_config_names_a_bad_value(name, bad):
    with pytest.raises(ValueError, match=name):
        gp.AsyncSGDConfig(**{name: bad})


def test_closing_disconnects_its_own_client_and_not_a_ready_one(rig):
    server = rig.start([f32(0)])
    ready = rig.client(1)
    with pytest.raises(ValueError, match="worker_id 1"):
        gp.AsyncSGD(PLAIN, 2, ready)
    for worker in (gp.AsyncSGD(PLAIN, 0, rig.target()), gp.AsyncSGD(PLAIN, 1, ready)):
        worker.close()
        worker.close()
        with pytest.raises(RuntimeError, match="closed"):
            worker.step([f32(1)])
    assert ready.get_server_stats().active_workers == 1
    assert server.current_round() == 0


class Restartable:
    """One address, behind which a test replaces the server."""

    def __init__(self):
        self.endpoint, self.address = None, "127.0.0.1:0"

    def start(self, model=None, buffers=(), **settings):
        if self.endpoint is not None:
            self.endpoint.close()
        server = gp.ParameterServer(**settings)
        if model is not None:
            server.initialize(model, buffers=buffers)
        self.endpoint = gp.serve(server, self.address)
        self.address = self.endpoint.address
        return server


@pytest.fixture
def site():
    site = Restartable()
    yield site
    site.endpoint.close()


def test_after_a_restart_it_warns_counts_the_step_and_goes_on(site, caplog):
    site.start([f32(0)])
    with gp.AsyncSGD(PLAIN, 0, site.address) as worker:
        worker.step([f32(1)])
        site.start([f32(50)])
        with caplog.at_level(logging.WARNING):
            worker.step([f32(1)])
        assert (value(worker), worker.dropped_steps) == (-1, 1)
        assert "restarted" in caplog.text
        worker.step([f32(1)])
        assert value(worker) == -2


def test_a_server_that_restarts_empty_gets_the_workers_model_and_buffers(site, caplog):
    site.start({"w": f32(0), "mean": f32(0)}, ["mean"])
    with gp.AsyncSGD(PLAIN, 0, site.address) as worker:
        worker.step({"w": f32(1), "mean": f32(3)})
        server = site.start()
        worker.step({"w": f32(100)})
        assert "came back empty" in caplog.text
        worker.step({"w": f32(1), "mean": f32(7)})
    assert {name: a.item() for name, a in server.snapshot().items()} == {"w": -2, "mean": 7}


def test_a_second_restart_during_the_recovery_is_survived(site, monkeypatch):
    site.start([f32(0)])
    with gp.ParameterServerClient(site.address, 0) as client:
        worker, pull = gp.AsyncSGD(PLAIN, 0, client), core_of(client).pull

        def restart_then_pull(*arguments):
            monkeypatch.undo()
            site.start([f32(60)])
            return pull(*arguments)

        site.start([f32(50)])
        monkeypatch.setattr(core_of(client), "pull", restart_then_pull)
        worker.step([f32(1)])
        assert (value(worker), worker.dropped_steps) == (0, 1)


@pytest.mark.parametrize(
    ("model", "settings", "text"),
    [([f32(0)], {"num_nodes": 2}, "quorum of 1"), ([f32(0, 0)], {}, "shape")],
)
def test_a_server_that_restarts_as_another_job_is_an_error(site, model, settings, text):
    site.start([f32(0)])
    with gp.AsyncSGD(PLAIN, 0, site.address) as worker:
        server = site.start(model, **settings)
        for _ in range(2):
            with pytest.raises(ValueError, match=text):
                worker.step([f32(1)])
    assert server.stats().total_pushes == 0
