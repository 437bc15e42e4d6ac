"""DiLoCo against torch's SGD on the mean drift, with workers that come and go."""

import functools
import signal

import pytest
import torch
from torch import nn, optim

import gradpool as gp
import gradpool.torch as gpt
from gradpool._client.client import core_of
from support.modules import Awkward, assert_equal, copied, linear, noise, seeded, take_step
from support.ranks import CONTEXT, Ranks, reserved_address, run_ranks
from support.servers import eventually, f32

PLAIN = gp.optim.SGD(1)


def counter(server, worker_id, sync_every=1, start=0.0, **options):
    """A model of one number, and a DiLoCo whose every inner step lowers it by 1."""
    model = nn.ParameterList([torch.tensor([start])])
    model[0].grad = torch.ones(1)
    options.setdefault("outer_optimizer", PLAIN)
    inner = optim.SGD(model.parameters(), 1)
    return model[0], gpt.DiLoCo(model, inner, server, worker_id, sync_every=sync_every, **options)


def test_equals_nesterov_sgd_on_the_mean_drift(rig):
    rig.start(num_nodes=2)
    models = [linear(seed) for seed in range(2)]
    inner = functools.partial(optim.AdamW, lr=0.05)
    opts = [
        gpt.DiLoCo(m, inner(m.parameters()), rig.client(i), i, sync_every=3)
        for i, m in enumerate(models)
    ]

    def work(worker):
        with opts[worker] as opt:
            for step in range(8):  # the last two are synced by the close
                take_step(opt, models[worker], [worker], step)

    for future in [rig.background(work, worker) for worker in range(2)]:
        future.result(60)

    center, locals_ = linear(), [linear(), linear()]
    outer = optim.SGD(center.parameters(), 0.7, momentum=0.9, nesterov=True)
    inners = [inner(model.parameters()) for model in locals_]
    for steps in (range(3), range(3, 6), range(6, 8)):
        for worker, model in enumerate(locals_):
            model.load_state_dict(center.state_dict())
            for step in steps:
                take_step(inners[worker], model, [worker], step)
        for name, parameter in center.named_parameters():
            parameter.grad = sum(parameter.data - m.get_parameter(name).data for m in locals_) / 2
        outer.step()
    for model, opt, plain in zip(models, opts, inners, strict=True):
        torch.testing.assert_close(copied(model), copied(center))
        torch.testing.assert_close(opt.state_dict()["state"], plain.state_dict()["state"])
    assert [worker.state for worker in rig.server.stats().workers] == ["left", "left"]


@pytest.mark.parametrize(
    ("given", "servers", "expected"),
    [(gp.optim.SGD(2), gp.optim.SGD(3), -2), (None, gp.optim.SGD(3), -3), (None, None, -1.33)],
)
def test_the_outer_optimizer_is_the_given_one_else_the_servers(given, servers, expected):
    value, opt = counter(gp.ParameterServer(optimizer=servers), 0, outer_optimizer=given)
    with opt:
        opt.step()
    assert value.item() == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_buffers_frozen_and_channels_last_tensors_reach_the_server(dtype):
    server, model = gp.ParameterServer(), seeded(Awkward).to(dtype)
    outer, frozen = gp.optim.SGD(1, weight_decay=0.5), copied(model.frozen)
    start = copied(model)
    with gpt.DiLoCo(
        model, optim.SGD(model.parameters(), 0.5), server, 0, sync_every=9, outer_optimizer=outer
    ) as opt:
        model(noise(4, 3, 5, 5, seed=0).to(dtype)).sum().backward()
        opt.step()
        local = copied(model)
    torch.testing.assert_close(
        model.conv.weight.data,
        local["conv.weight"] - start["conv.weight"] / 2,
        rtol=0.02,
        atol=0.004,
    )
    assert_equal(model.norm.running_mean, local["norm.running_mean"])
    assert_equal(copied(model.frozen), frozen)
    served = seeded(Awkward, 1).to(dtype)
    gpt.load_parameters(served, server.snapshot())
    assert_equal(copied(served), copied(model))


def test_a_joiner_starts_from_the_current_model_and_a_dead_worker_is_not_awaited(rig):
    rig.start(expected_updates_per_round="all", lost_after=0.1)
    value, opt = counter(rig.target(), 0)
    with opt:
        opt.step()
        joined, doomed = counter(rig.target(), 1, sync_every=5, start=7.0)
        assert joined == -1
        with pytest.raises(KeyError), doomed:
            doomed.step()
            raise KeyError
        opt.step()
    assert value == -2


def test_a_killed_worker_is_outlasted_and_comes_back():
    def life(rank, address, stepped=None):
        value, opt = counter(address, 1, sync_every=5)
        with opt:
            start = value.item()
            opt.step()
            if stepped:
                stepped.wait(60)
                signal.pause()
        return start

    server, stepped = (
        gp.ParameterServer(expected_updates_per_round="all", lost_after=0.1),
        CONTEXT.Barrier(2),
    )
    with gp.serve(server) as endpoint, Ranks(1, life, endpoint.address, stepped) as doomed:
        stepped.wait(60)
        with counter(endpoint.address, 0)[1] as opt:
            doomed.signal(0)
            opt.step()
        assert run_ranks(1, life, endpoint.address) == [-1]
    assert server.snapshot()["0"] == -2


def test_a_returning_worker_waits_out_its_pending_push(rig):
    rig.start([f32(0)], num_nodes=2)
    rig.client(1).push_gradients([f32(3)], optimizer=PLAIN)  # from its earlier life
    returning = rig.background(counter, rig.target(), 1)
    _, other = counter(rig.target(), 0)
    with other:
        assert not returning.done()
        other.step()
    value, opt = returning.result(60)
    with opt:
        assert value == -2


def test_a_stale_worker_refreshes_and_counts_the_drop(rig):
    rig.start(expected_updates_per_round=1, staleness=gp.Staleness(limit=0))
    (value, slow), (_, fast) = counter(rig.target(), 0), counter(rig.target(), 1, sync_every=3)
    with fast:
        for _ in range(3):
            fast.step()
    with slow:
        slow.step()
        assert (value.item(), slow.dropped_syncs) == (-3, 1)
        slow.step()
    assert (value.item(), slow.dropped_syncs) == (-4, 1)


def test_a_sync_that_times_out_counts_once(rig):
    server = rig.start(num_nodes=2)
    value, opt = counter(rig.client(0, timeout=2), 0, sync_every=2)
    with opt:
        opt.step()
        with pytest.raises(gp.TimeoutError):
            opt.step()
        rig.client(1).leave()
        eventually(server.current_round)
        opt.step()
    assert (value.item(), server.current_round()) == (-3, 2)


def test_a_diverged_worker_raises_and_is_back_on_the_servers_model():
    value, opt = counter(gp.ParameterServer(), 0)
    with opt:
        opt.step()
        value.grad[0] = torch.nan
        with pytest.raises(gp.NonFiniteError, match="'0' from worker 0"):
            opt.step()
        assert value == -1
    with pytest.raises(RuntimeError, match="closed"):
        opt.step()


def test_a_server_that_restarts_empty_gets_the_last_synced_model_and_then_the_unsent_steps(caplog):
    with reserved_address() as address:
        with gp.serve(gp.ParameterServer(), address):
            value, opt = counter(address, 0, compression="bf16", pull_compression="fp16")
            opt.step()
        with gp.serve(gp.ParameterServer(), address), opt:
            opt.step()
            assert (value.item(), opt.dropped_syncs) == (-2, 0)
            opt.step()
    assert value == -3 and "restarted" in caplog.text


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"sync_every": 0}, ValueError),
        ({"sync_every": 1.5}, TypeError),
        ({"outer_optimizer": "sgd"}, TypeError),
    ],
)
def test_bad_arguments_leave_the_server_untouched(options, kind):
    server = gp.ParameterServer()
    with pytest.raises(kind):
        counter(server, 0, **options)
    assert server.stats().num_parameters == server.stats().active_workers == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
@pytest.mark.parametrize("place", [0, 20_000, -1])
def test_a_long_tensor_syncs_whole_and_is_refused_for_one_infinity(rig, dtype, place):
    start = (torch.arange(40_001) % 64).to(dtype)
    model = torch.nn.ParameterList([start.clone()])
    model[0].grad, server = torch.ones_like(start), rig.start(None)
    inner, outer = torch.optim.SGD(model.parameters(), 1), gp.optim.SGD(2)
    with gpt.DiLoCo(model, inner, rig.client(0), sync_every=1, outer_optimizer=outer) as opt:
        opt.step()
        opt.step()
        model[0].grad[place] = torch.inf
        with pytest.raises(gp.NonFiniteError):
            opt.step()
    assert torch.equal(model[0], start - 4)
    assert server.snapshot()["0"].tolist() == model[0].tolist()


def test_a_worker_holds_none_of_the_servers_memory_between_syncs():
    model = nn.ParameterList([torch.zeros(1 << 18)])
    model[0].grad, server = torch.ones(1 << 18), gp.ParameterServer(optimizer=PLAIN)
    with (
        gp.serve(server) as endpoint,
        gp.ParameterServerClient(endpoint.address, 0, transport="shm") as client,
        gpt.DiLoCo(model, optim.SGD(model.parameters(), 1), client, sync_every=1) as opt,
    ):
        for steps in range(1, 4):
            opt.step()
            assert (model[0] == -steps).all()
            assert core_of(client).backend.channel._planes.held == 0
