"""Streaming DiLoCo and syncing by the clock, against torchft and against sums done by hand."""

import datetime
import functools
import json
import re
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn, optim

import gradpool as gp
import gradpool.torch as gpt
from support.diloco import EVERYONE, counters, run, served, together, values
from support.modules import assert_equal, copied, seeded
from support.ranks import run_ranks
from support.servers import Rig, eventually, f32

# Printed by torchft 0.2.0 with init_sync=False. Its alpha is our mix.
TORCHFT = json.loads(Path(__file__).with_name("torchft_trajectories.json").read_text())
AT_ONCE = datetime.timedelta(microseconds=1)


@pytest.mark.parametrize("case", TORCHFT, ids=lambda case: f"{case['delay']}-{case['alpha']}")
def test_fragments_follow_torchfts_trajectories(rig, case):
    rig.start(num_nodes=2)

    def work(m):
        parts = [nn.ParameterList([torch.tensor(start)]) for start in ([1.0, -2], [0.5, 3])]
        model = nn.ModuleList(parts)
        options = {"sync_every": case["sync_every"], "delay": case["delay"], "mix": case["alpha"]}
        inner, path = optim.SGD(model.parameters(), 0.1), []
        with gpt.DiLoCo(model, inner, rig.client(m), fragments=parts, **options) as opt:
            for t in range(1, len(case["step_worker_fragment"])):
                for p, [w] in enumerate(parts):
                    w.grad = w.data - torch.tensor([m + 1 + t % 3 / 4, (p + 1) * (1 - 2 * m)])
                opt.step()
                path.append([w.tolist() for w in model.parameters()])
        return path, copied(model)

    paths, closed = zip(*together(rig, lambda: work(0), lambda: work(1)), strict=True)
    expected = torch.tensor(case["step_worker_fragment"][1:]).transpose(0, 1)
    torch.testing.assert_close(torch.tensor(paths), expected, rtol=0, atol=5e-6)
    assert_equal(*closed)


def test_a_delayed_push_travels_while_the_worker_steps_on(rig):
    server = rig.start(num_nodes=2)
    (model, opt), (_, slow) = (counters(rig.client(i), sync_every=4, delay=2) for i in range(2))
    run(opt, 3)
    eventually(lambda: server.stats().pending_updates)
    assert values(model) == [-3]
    together(rig, opt.step, lambda: run(slow, 4))
    assert values(model) == [-2]


def test_a_count_packs_the_trained_bytes_evenly_in_any_order_of_tensors():
    sizes = {"a": 300, "b": 200, "c": 200, "d": 100, "frozen": 5000}

    def changed(names):
        model = nn.ParameterDict()
        for name in names:
            model[name] = nn.Parameter(torch.zeros(sizes[name]), requires_grad=name != "frozen")
            model[name].grad = torch.ones(sizes[name]) if name != "frozen" else None
        server, inner = gp.ParameterServer(**EVERYONE), optim.SGD(model.parameters(), 1)
        with gpt.DiLoCo(model, inner, server, sync_every=2, fragments=2) as opt:
            opt.step()
            return {name for name, array in server.snapshot().items() if array.any()}

    assert changed(sizes) == changed(reversed(sizes)) == {"a", "d"}


def test_sync_sends_a_whole_cycle_from_the_fragment_that_is_due():
    server = gp.ParameterServer(**EVERYONE)
    model, opt = counters(server, size=3, fragments=3, sync_every=6, delay=1, mix=1.0)
    with opt:
        run(opt, 3)
        opt.sync()
        assert (server.current_round(), values(model), served(server)) == (5, [-3] * 3, [-3] * 3)
        opt.sync()
        assert server.current_round() == 5
        run(opt, 2)
        assert served(server) == [-3, -3, -4]
    assert served(server) == values(model) == [-5] * 3


def test_more_fragments_than_tensors_leave_some_empty():
    server = gp.ParameterServer(**EVERYONE)
    with counters(server, fragments=3, sync_every=3)[1] as opt:
        run(opt, 4)
    assert served(server) == [-4]


def test_buffers_travel_with_their_module():
    model = seeded(lambda: nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    server, inner = gp.ParameterServer(**EVERYONE), optim.SGD(model.parameters(), 0.1)
    with gpt.DiLoCo(model, inner, server, sync_every=2, fragments=list(model), mix=0.5) as opt:
        for expected in (0, 2):
            model(torch.eye(2)).sum().backward()
            opt.step()
            assert server.snapshot()["1.num_batches_tracked"] == expected


@pytest.mark.parametrize("missed", [1, 2])
def test_a_worker_that_missed_rounds_takes_up_the_servers_model_and_turn(rig, missed):
    server = rig.start(**EVERYONE)
    (_, fast), (model, slow) = (counters(rig.client(i), size=2, fragments=2) for i in range(2))
    for count in range(missed):
        stepping = rig.background(fast.step)
        eventually(lambda: server.stats().pending_updates)
        server.force_aggregation()
        stepping.result(60)
        assert server.current_round() == count + 1
    before = served(server)
    slow.step()
    assert (slow.dropped_syncs, slow.steps, values(model)) == (1, missed, before)
    assert served(server) == before
    together(rig, fast.step, slow.step)
    assert (fast.dropped_syncs, slow.dropped_syncs, server.current_round()) == (0, 1, missed + 1)


def test_a_joiner_begins_with_the_fragment_that_is_due_and_no_fragment_is_stale(rig):
    server = rig.start(**EVERYONE, staleness=gp.Staleness(limit=0))
    _, first = counters(rig.target(), size=3, fragments=3)
    run(first, 4)
    _, joiner = counters(rig.target(), size=3, fragments=3, slope=6.0)
    together(rig, first.step, joiner.step)
    # The first worker's drift is 3, over a whole cycle. The joiner's is 6, over a third of one.
    assert served(server) == pytest.approx([-4, -2 - (3 + 6 / 3) / (4 / 3), -3])
    assert (joiner.steps, server.stats().staleness_histogram) == (5, {0: 6})


@pytest.mark.parametrize(("fragments", "delay"), [(1, 1), (2, 1), (2, 3)])
def test_under_a_delay_a_joiner_counts_as_the_others_do_and_ends_with_their_model(
    rig, fragments, delay
):
    server = rig.start(**EVERYONE)
    options = {"size": 2, "sync_every": 4 * fragments, "fragments": fragments, "delay": delay}
    first = counters(rig.target(), **options)
    run(first[1], 4)
    joiner = counters(rig.target(), slope=3.0, **options)
    assert joiner[1].steps == first[1].steps == 4

    def finish(opt):
        with opt:
            run(opt, 16 - opt.steps)

    together(rig, *(functools.partial(finish, opt) for _, opt in (first, joiner)))
    assert values(first[0]) == values(joiner[0]) == served(server)
    assert counters(rig.target(), **options)[1].steps == 16


def test_workers_with_other_fragments_are_refused_while_the_job_is_in_use(rig):
    server = rig.start(**EVERYONE)
    with counters(rig.target(), 0, size=4, fragments=2)[1] as opt:
        run(opt, 2)
        for fragments in (1, 4):
            with pytest.raises(ValueError, match="fragments differ"):
                counters(rig.client(1), size=4, fragments=fragments)
        with pytest.raises(ValueError, match="other fragments"):
            (client := rig.client(1)).push_gradients([f32(1)] * 4, optimizer=gp.optim.SGD(1))
        client.leave()
    with counters(rig.target(), 0, size=4, fragments=4)[1] as opt:
        opt.step()
    assert served(server) == [-3] * 4


@pytest.mark.parametrize(
    ("settings", "options", "text"),
    [
        ({"expected_updates_per_round": 1}, {"fragments": 2}, "quorum of every member"),
        ({"num_nodes": 3, "expected_updates_per_round": 2}, {"fragments": 2}, "quorum of every"),
        (EVERYONE, {"fragments": 3}, "multiple of the number of fragments"),
        (EVERYONE, {"fragments": 2, "delay": 1}, "delay .* must be less"),
        (EVERYONE, {"fragments": []}, "number of fragments"),
        (EVERYONE, {"fragments": [nn.Linear(1, 1)]}, "no module in fragments holds"),
        (EVERYONE, {"mix": 1.5}, "mix must be"),
        (EVERYONE, {"sync_every": AT_ONCE, "mix": 0.5}, "do not apply"),
        (EVERYONE, {"sync_every": datetime.timedelta(0)}, "sync_every must be"),
        (EVERYONE, {"token": "secret"}, "token= has no effect"),
    ],
)
def test_arguments_that_cannot_work_are_refused(settings, options, text):
    server = gp.ParameterServer(**settings)
    with pytest.raises(ValueError, match=text):
        counters(server, size=2, **options)
    assert server.stats().num_parameters == server.stats().active_workers == 0


def test_a_parameter_in_two_fragments_and_fragments_on_shards_are_refused():
    model, servers = nn.Linear(1, 1), [gp.ParameterServer(**EVERYONE) for _ in range(2)]
    make = functools.partial(gpt.DiLoCo, model, optim.SGD(model.parameters()), sync_every=2)
    with pytest.raises(ValueError, match="'weight' is in fragments"):
        make(servers[0], fragments=[model, model])
    with pytest.raises(ValueError, match="fragments cannot be used with shards"):
        make(servers, fragments=2)


def test_by_the_clock_a_worker_never_waits_and_keeps_what_it_has_moved(rig):
    server = rig.start(num_nodes=2)
    model, fast = counters(rig.client(0), sync_every=AT_ONCE)
    _, slow = counters(rig.client(1), sync_every=AT_ONCE, slope=7.0)
    run(fast, 10)
    eventually(lambda: server.stats().pending_updates)
    assert values(model) == [-10]
    slow.step()
    model[0].grad.zero_()
    eventually(lambda: fast.step() or values(model) != [-10])
    assert values(model) == [-(1 + 7) / 2 - 9]


@pytest.mark.parametrize("fragments", [1, 3])
def test_by_the_clock_pushes_are_spaced_and_no_step_is_lost(fragments):
    server, began = gp.ParameterServer(**EVERYONE), time.monotonic()
    period = datetime.timedelta(milliseconds=30)
    model, opt = counters(server, size=3, fragments=fragments, sync_every=period)
    with opt:
        eventually(lambda: opt.step() or server.current_round() >= 4)
        assert server.current_round() <= (time.monotonic() - began) / 0.03 * fragments
    assert served(server) == values(model) == [-opt.steps] * 3


@pytest.mark.slow
def test_four_bits_each_way_learn_as_well_as_plain_diloco():
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    x, y = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)

    def held_out(**options):
        def work(model, opt):
            generator = torch.Generator().manual_seed(opt.worker_id)
            with opt:
                while opt.steps < 320:
                    rows = torch.randint(1400, (16,), generator=generator)
                    opt.zero_grad()
                    nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
                    opt.step()

        with Rig("local") as rig:
            server, calls = rig.start(num_nodes=2), []
            for _ in range(2):
                model = seeded(
                    lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
                )
                inner = optim.AdamW(model.parameters(), 1e-3)
                opt = gpt.DiLoCo(model, inner, server, sync_every=20, **options)
                calls.append(functools.partial(work, model, opt))
            together(rig, *calls)
        scores = model(x[1400:])
        accuracy = (scores.argmax(1) == y[1400:]).float().mean()
        return nn.functional.cross_entropy(scores, y[1400:]).item(), accuracy.item()

    plain = held_out()
    assert plain[1] > 0.85
    for streaming in ({}, {"fragments": 2, "delay": 1, "mix": 0.5}):
        exact = held_out(**streaming) if streaming else plain
        loss, accuracy = held_out(compression="int4", pull_compression="int4", **streaming)
        assert loss < 1.1 * min(plain[0], exact[0]) and accuracy > exact[1] - 0.02


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("options", "dtype", "copies"),
    [
        ({"delay": 1, "mix": 0.5}, torch.float32, 1),
        ({"sync_every": AT_ONCE}, torch.float32, 1),
        ({"compression": "int8"}, torch.float32, 2),
        ({"compression": "int4", "pull_compression": "int4", "delay": 1}, torch.float32, 3),
        ({"compression": "int4", "pull_compression": "int4", "delay": 1}, torch.bfloat16, 4),
        ({"compression": gp.SparseLoCo()}, torch.bfloat16, 4),
    ],
    ids=str,
)
def test_memory_stays_within_the_anchors_the_residuals_and_two_fragments(options, dtype, copies):
    def work(rank, address):
        def resident(name):
            return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

        model = nn.ParameterList(
            [torch.ones((8 << 20) // dtype.itemsize, dtype=dtype) for _ in range(8)]
        )
        for parameter in model:
            parameter.grad = torch.ones_like(parameter)
        inner = optim.SGD(model.parameters(), 1)
        inner.step()
        Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
        before = resident("VmRSS") - resident("RssFile")  # which is the libraries' code
        with gpt.DiLoCo(model, inner, address, fragments=8, **{"sync_every": 16} | options) as opt:
            run(opt, 20)
        return (resident("VmHWM") - resident("RssFile") - before) / 1024

    with gp.serve(gp.ParameterServer(**EVERYONE)) as endpoint:
        [mebibytes] = run_ranks(1, work, endpoint.address)
    assert 64 < mebibytes < copies * 64 + 2 * 8 + 4  # the last for threads and a payload
