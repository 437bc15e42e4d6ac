"""Every setting of every wrapper in every mode: it takes effect, warns or is refused."""

import contextlib
import dataclasses
import warnings

import numpy as np
import pytest
import torch

import gradpool as gp
import gradpool.torch as gpt
from support.ranks import run_threads
from support.servers import f32
from support.training import SERVED, STRATEGIES

GRADIENT = 1.2345  # which float16 rounds


@dataclasses.dataclass
class Trainer:
    """A wrapper over one number that starts at 0, and that plain steps lower by `GRADIENT`."""

    wrapper: object
    step: object
    value: object


def trainer(kind, strategy=None, server=None, **settings):
    gradient = {"0": f32(GRADIENT)}
    if kind == "AsyncSGD":
        if isinstance(server, gp.ParameterServer):
            server.initialize({"0": f32(0)})
        plain = {"learning_rate": 1, "momentum": 0, "max_staleness": None, "staleness_factor": 1}
        worker = gp.AsyncSGD(gp.AsyncSGDConfig(**plain | settings), 0, server)
        return Trainer(
            worker, lambda **o: worker.step(gradient, **o), lambda: worker.get_parameters()[0][0]
        )
    if kind == "numpy":
        arrays = {"0": f32(0)}
        opt = gp.DistributedOptimizer(arrays, gp.optim.SGD(1), strategy, server=server, **settings)
        return Trainer(opt, lambda **o: opt.step(gradient, **o), lambda: arrays["0"][0])
    model = torch.nn.ParameterList([torch.zeros(1)])
    model[0].grad, inner = torch.tensor([GRADIENT]), torch.optim.SGD(model.parameters(), 1)
    if kind == "torch":
        opt = gpt.DistributedOptimizer(model, inner, strategy, server=server, **settings)
    else:
        plain = {"sync_every": 1, "outer_optimizer": gp.optim.SGD(1)}
        opt = gpt.DiLoCo(model, inner, server, 0, **plain | settings)
    return Trainer(opt, opt.step, model[0].item)


def expect(outcome):
    """A number or None means no warning."""
    if isinstance(outcome, tuple):
        kind, text = outcome
        return (pytest.warns if kind is UserWarning else pytest.raises)(kind, match=text)
    return warnings.catch_warnings(action="error", category=UserWarning)


def check(outcome, make, **step_options):
    with expect(outcome):
        made = make()
        with made.wrapper:
            made.step(**step_options)
    if not isinstance(outcome, tuple):
        assert made.value() == pytest.approx(outcome, abs=1e-5)


HALF = -float(np.float16(GRADIENT))
REFUSED = ValueError, "does not apply"

# The value after one step, or the complaint: under the collective strategies, under
# parameter_server, and under asynchronous.
DISTRIBUTED = [
    ({}, {}, -GRADIENT, -GRADIENT, -GRADIENT),
    ({"clip_grad_norm": 0.5}, {}, -0.5, -0.5, -0.5),
    ({"compression": "fp16"}, {}, REFUSED, HALF, HALF),
    ({"staleness": gp.Staleness(1)}, {}, REFUSED, (UserWarning, "staleness= has no"), -GRADIENT),
    ({}, {"weight": 0}, 0, 0, 0),
    ({}, {"weight": 3}, -GRADIENT, -GRADIENT, (UserWarning, "weight= has no effect")),
]


@pytest.mark.parametrize("row", DISTRIBUTED, ids=lambda row: str(row[0] | row[1]))
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_the_distributed_optimizers_own_settings(kind, strategy, row):
    settings, step_options, collective, *served = row
    outcome = served[SERVED.index(strategy)] if strategy in SERVED else collective
    check(outcome, lambda: trainer(kind, strategy, **settings), **step_options)


WITH_A_SERVER = [
    *((kind, strategy) for kind in ("numpy", "torch") for strategy in SERVED),
    ("AsyncSGD", None),
    ("DiLoCo", None),
]
FEDBUFF = {"repeats": True, "expected_updates_per_round": 2}


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ({"optimizer": gp.optim.SGD(2)}, (UserWarning, "the server's optimizer has no effect")),
        ({"optimizer": gp.optim.SGD(1)}, -GRADIENT),
        ({"clip_grad_norm": 0.5}, -0.5),
        ({"staleness": gp.Staleness(3)}, -GRADIENT),
        ({"strategy": gp.AveragingStrategy.ema(0.5)}, (UserWarning, "no effect on rounds of")),
    ],
    ids=str,
)
@pytest.mark.parametrize(("kind", "strategy"), WITH_A_SERVER)
def test_a_servers_settings(kind, strategy, settings, outcome):
    check(outcome, lambda: trainer(kind, strategy, gp.ParameterServer(**settings)))


@pytest.mark.parametrize(("kind", "strategy"), WITH_A_SERVER)
def test_a_server_with_repeats_serves_only_the_asynchronous_wrappers(kind, strategy):
    waits = kind == "DiLoCo" or strategy == "parameter_server"
    with expect((ValueError, "repeats=True") if waits else None):
        made = trainer(kind, strategy, gp.ParameterServer(**FEDBUFF))
    if not waits:
        with made.wrapper:
            made.step()
            assert made.value() == 0
            made.step()
            assert made.value() == pytest.approx(-GRADIENT)


@pytest.mark.parametrize("kind", ["torch", "DiLoCo"])
def test_a_median_server_outvotes_one_worker(kind):
    server = gp.ParameterServer(gp.AveragingStrategy.median(), num_nodes=3)

    def work(group):
        model = torch.nn.ParameterList([torch.zeros(1)])
        model[0].grad = torch.tensor([[1.0, 2.0, 1000.0][group.rank]])
        inner, outer = torch.optim.SGD(model.parameters(), 1), gp.optim.SGD(1)
        with (
            gpt.DistributedOptimizer(model, inner, "auto", group=group, server=server)
            if kind == "torch"
            else gpt.DiLoCo(model, inner, server, group.rank, sync_every=1, outer_optimizer=outer)
        ) as opt:
            opt.step()
        return model[0].item()

    assert run_threads(3, work) == [-2] * 3


@pytest.mark.parametrize(
    ("servers", "own", "replaced"),
    [
        (gp.Staleness(factor=0.5), gp.Staleness(), "factor"),
        (gp.Staleness(limit=9), gp.Staleness(limit=2), "limit"),
        (gp.Staleness(2, 0.5, exponent=0.5), gp.Staleness(9, 0.5), None),
        (gp.Staleness(), gp.Staleness(2, 0.5), None),
    ],
)
@pytest.mark.parametrize("kind", ["numpy", "torch", "AsyncSGD"])
def test_a_servers_staleness_beside_a_workers_own(kind, servers, own, replaced):
    settings = {"strategy": "asynchronous", "staleness": own}
    if kind == "AsyncSGD":
        settings = {"max_staleness": own.limit, "staleness_factor": own.factor}
    outcome = (UserWarning, f"server's staleness {replaced}") if replaced else -GRADIENT
    check(outcome, lambda: trainer(kind, server=gp.ParameterServer(staleness=servers), **settings))


@pytest.mark.parametrize(
    ("kind", "settings", "step_options", "outcome"),
    [
        ("AsyncSGD", {"learning_rate": 2}, {}, -2 * GRADIENT),
        ("AsyncSGD", {}, {"learning_rate": 3}, -3 * GRADIENT),
        ("AsyncSGD", {}, {"learning_rate": -1}, (ValueError, "learning_rate")),
        ("DiLoCo", {"compression": "fp16"}, {}, HALF),
        ("DiLoCo", {"pull_compression": "fp16"}, {}, HALF),
        ("DiLoCo", {"outer_optimizer": gp.optim.SGD(2)}, {}, -2 * GRADIENT),
        ("DiLoCo", {"buffer_sync": "last"}, {}, (ValueError, "buffer_sync must be")),
        ("DiLoCo", {"share_frozen": "no"}, {}, (TypeError, "share_frozen must be")),
    ],
    ids=str,
)
def test_the_other_wrappers_own_settings(kind, settings, step_options, outcome):
    check(outcome, lambda: trainer(kind, server=gp.ParameterServer(), **settings), **step_options)


def test_a_rate_for_one_step_keeps_the_momentum_and_does_not_stay():
    made = trainer("AsyncSGD", server=gp.ParameterServer(), momentum=0.5)
    reference = torch.zeros(1)
    reference.grad, sgd = torch.tensor([GRADIENT]), torch.optim.SGD([reference], momentum=0.5)
    with made.wrapper:
        for rate in (0.25, None, 2):
            made.step(learning_rate=rate)
            sgd.param_groups[0]["lr"] = rate or 1
            sgd.step()
    assert made.value() == pytest.approx(reference.item())


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("numpy", ["optimizer", "clip_grad_norm", "compression", "staleness", "buffers"]),
        ("torch", ["clip_grad_norm", "compression", "share_frozen", "buffer_sync"]),
        ("AsyncSGD", ["config", "learning_rate", "lr", "max_staleness"]),
        ("DiLoCo", ["sync_every", "outer_optimizer", "pull_compression", "share_frozen"]),
        ("local", ["optimizer", "reduction"]),
    ],
)
def test_assigning_to_a_setting_warns(kind, names):
    with (
        gp.LocalParameterServer(gp.optim.SGD(1))
        if kind == "local"
        else trainer(kind, "asynchronous", gp.ParameterServer()).wrapper
    ) as wrapper:
        for name in names:
            with pytest.warns(UserWarning, match=rf"\.{name} has no effect"):
                setattr(wrapper, name, 1)


@pytest.mark.filterwarnings("ignore:this server averages nothing")
@pytest.mark.parametrize("kind", ["numpy", "torch", "AsyncSGD", "DiLoCo"])
def test_a_snapshot_through_the_ready_client_does_not_make_a_wrapper_fresh(kind):
    server = gp.ParameterServer(expected_updates_per_round=1, staleness=gp.Staleness(limit=2))
    server.initialize({"0": f32(0)})
    with contextlib.ExitStack() as stack:
        client, other = (stack.enter_context(gp.ParameterServerClient(server, i)) for i in range(2))
        slow = trainer(kind, "asynchronous", client)
        stack.enter_context(slow.wrapper)
        for _ in range(3):
            other.pull_parameters()
            other.push_gradients([f32(1)], optimizer=gp.optim.SGD(1))
        client.snapshot()
        slow.step()
        assert slow.value() == -3
        slow.step()
        assert slow.value() == pytest.approx(-3 - GRADIENT)
