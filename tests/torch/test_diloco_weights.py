"""What DiLoCo takes for drift, and what it does when a program ends without closing it."""

import contextlib
import copy
import datetime
import pickle
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import gradpool as gp
import gradpool.torch as gpt
from gradpool.torch._diloco import trained
from support.diloco import EVERYONE, PLAIN, counters, run, served, values
from support.modules import copied, linear, take_step
from support.ranks import Ranks
from support.servers import eventually


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """Whether the model is one that is copied at each step."""
    if request.param == "large":
        monkeypatch.setattr(trained, "_SMALL_BYTES", 0)
    return request.param


def load(model, value):
    model.load_state_dict({"0": torch.tensor([value])})


def fill(model, value):
    model[0].data.fill_(value)


def stepped_server():
    server = gp.ParameterServer(**EVERYONE)
    with counters(server)[1] as opt:
        opt.step()
    return server


@pytest.mark.parametrize("then", ["step", "sync", "close"])
@pytest.mark.parametrize("write", [load, fill])
def test_loaded_weights_go_to_a_server_that_has_not_stepped_and_are_otherwise_refused(
    size, write, then
):
    server = gp.ParameterServer(**EVERYONE)
    model, opt = counters(server, slope=0.0, outer_optimizer=None)
    with opt:
        write(model, 5.0)
        getattr(opt, then)()
    assert served(server) == values(model) == [5]

    model, opt = counters(server := stepped_server())
    write(model, 5.0)
    with pytest.raises(ValueError, match="loaded into the module"), opt:
        getattr(opt, then)()
    assert (served(server), values(model)) == ([-1], [5])


@pytest.mark.parametrize("load", [load, lambda model, value: model[0].detach().fill_(value)])
def test_a_load_in_mid_run_is_refused_until_it_is_undone(size, load):
    model, opt = counters(server := stepped_server(), sync_every=4)
    with opt:
        run(opt, 2)
        load(model, 5.0)
        with pytest.raises(ValueError, match="loaded into the module"):
            opt.step()
        load(model, -3.0)
        run(opt, 2)
    assert served(server) == [-5]


def test_workers_that_all_load_the_same_weights_start_from_them():
    server = gp.ParameterServer(**EVERYONE)
    (first, quick), (second, slow) = (counters(server, sync_every=2) for _ in range(2))
    load(first, 5.0)
    quick.step()
    quick.leave()
    load(second, 5.0)
    with slow:
        slow.step()
    assert served(server) == [4]


def test_a_frozen_base_that_is_loaded_late_is_not_drift():
    server, model = gp.ParameterServer(**EVERYONE), nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model[0].requires_grad_(False)
    with gpt.DiLoCo(model, optim.SGD(model[1].parameters()), server, sync_every=1) as opt:
        model[0].load_state_dict({"weight": torch.full((1, 1), 7.0), "bias": torch.ones(1)})
        run(opt, 3)
    assert server.snapshot()["0.weight"] == 7


@pytest.mark.parametrize("end", ["close", "leave"])
@pytest.mark.parametrize("write", [load, fill])
def test_swapped_weights_are_not_pushed_and_stay_in_the_module(size, write, end):
    server = gp.ParameterServer(**EVERYONE)
    model, opt = counters(server, sync_every=5)
    run(opt, 7)
    write(model, 100.0)
    with pytest.raises(ValueError, match=r"loaded into|call sync\(\) before"):
        opt.sync()
    getattr(opt, end)()
    lost = size == "large" and write is fill
    assert (served(server), values(model), opt.dropped_syncs) == ([-5 if lost else -7], [100], lost)


@pytest.mark.parametrize("write", [load, fill])
def test_weights_that_are_swapped_in_and_back_change_nothing(size, write):
    model, opt = counters(server := gp.ParameterServer(**EVERYONE), sync_every=3)
    with opt:
        for _ in range(7):
            opt.step()
            [own] = values(model)
            write(model, 100.0)
            write(model, own)
    assert served(server) == values(model) == [-7]


@pytest.mark.parametrize("view", [torch.Tensor.detach, lambda parameter: parameter.data])
def test_a_constraint_after_every_step_is_part_of_training(size, view):
    model, opt = counters(server := gp.ParameterServer(**EVERYONE), sync_every=100)
    with opt:
        for _ in range(7):
            opt.step()
            view(model[0]).clamp_(min=-3)
    assert served(server) == values(model) == [-3]


EDITS = {
    "decay": lambda values, step: values.mul_(0.99 - step / 1000),
    "decay from step 6": lambda values, step: step >= 6 and values.mul_(0.99),
    "a tight clamp": lambda values, step: values.clamp_(-0.01, 0.01),
    "pruning at the end": lambda values, step: step == 10 and values.view(-1)[1:].zero_(),
}


@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("start", [0, 4])
@pytest.mark.parametrize("view", [torch.Tensor.detach, lambda parameter: parameter.data])
@pytest.mark.parametrize("edit", EDITS)
def test_a_loop_that_edits_its_weights_trains_as_one_process_does(size, edit, view, start, swaps):
    def train(model, opt, steps):
        for step in steps:
            take_step(opt, model, [0], step)
            history.append(copied(model))
            for parameter in model.parameters():
                EDITS[edit](view(parameter), step)

    def wrapped():
        inner = optim.SGD(model.parameters(), 0.01)
        return gpt.DiLoCo(model, inner, server, sync_every=4, outer_optimizer=PLAIN)

    server, model, plain, history = gp.ParameterServer(), linear(), linear(), []
    train(plain, optim.SGD(plain.parameters(), 0.01), range(11))
    expected = copied(plain)
    if swaps:  # which loses the last edit, or in a large model the steps since the last sync
        expected = history[10 if size == "small" else 7]
    if start:  # so that the worker joins a job that has stepped
        with wrapped() as opt:
            for _ in range(start):
                opt.step()
    with wrapped() as opt:
        train(model, opt, range(11))
        if swaps:
            for parameter, other in zip(model.parameters(), linear(1).parameters(), strict=True):
                view(parameter).lerp_(other.detach(), 0.5)
    assert server.current_round() == start // 4 + 3 - (swaps and size == "large")
    gpt.load_parameters(model, server.snapshot())
    torch.testing.assert_close(copied(model), expected)


def test_by_default_only_statistics_among_the_buffers_are_averaged():
    server, models = gp.ParameterServer(), [nn.Sequential(nn.BatchNorm1d(1)) for _ in range(2)]
    for model in models:
        model.register_buffer("mask", torch.zeros(2))
    opts = [gpt.DiLoCo(m, optim.SGD(m.parameters()), server, sync_every=2) for m in models]
    for worker in (1, 0):
        models[worker].mask[worker] = 1
        models[worker][0].running_mean.fill_(worker)
        opts[worker].step()
        opts[worker].leave()
    assert (server.snapshot()["mask"].tolist(), server.snapshot()["0.running_mean"]) == (
        [1, 0],
        0.5,
    )


class Averaging(optim.SGD):
    """As the schedule-free optimizers do, it moves the parameters for evaluation."""

    def train(self, mode=True):
        for group in self.param_groups:
            if group.setdefault("train_mode", True) != mode:
                group["params"][0].data.add_(-64 if mode else 64)
            group["train_mode"] = mode

    def eval(self):
        self.train(False)


@pytest.mark.parametrize("end", ["close", "leave"])
def test_a_schedule_free_optimizers_average_is_not_pushed(size, end):
    server, model = gp.ParameterServer(**EVERYONE), nn.ParameterList([torch.zeros(1)])
    model[0].grad, inner = torch.ones(1), Averaging(model.parameters(), 1)
    inner.state[model[0]]["z"] = 0
    opt = gpt.DiLoCo(model, inner, server, sync_every=5, outer_optimizer=PLAIN)
    run(opt, 7)
    inner.eval()
    getattr(opt, end)()
    assert (served(server), values(model)) == ([-7], [57])
    assert inner.param_groups[0]["train_mode"] is False


def test_a_wrapped_module_can_be_copied_and_pickled():
    model, opt = counters(stepped_server())
    with opt:
        assert b"gradpool" not in pickle.dumps(model)
        load(copy.deepcopy(model), 5.0)
        opt.step()
    assert values(model) == [-2] and not model._load_state_dict_pre_hooks


def test_a_second_wrapper_of_a_parameter_or_a_client_is_refused_alone():
    server, other = gp.ParameterServer(**EVERYONE), gp.ParameterServer()
    with gp.ParameterServerClient(server, 0) as client:
        model, opt = counters(client, sync_every=2)
        with opt:
            opt.step()
            with pytest.raises(ValueError, match="another open DiLoCo has parameter '0'"):
                gpt.DiLoCo(model, optim.SGD(model.parameters()), other, sync_every=1)
            with pytest.raises(ValueError, match="another open DiLoCo uses this client"):
                counters(client)
            opt.step()
    assert served(server) == [-2] and not other.stats().workers


def test_a_wrapper_that_is_dropped_leaves_and_frees_its_module():
    model, opt = counters(server := gp.ParameterServer(**EVERYONE), sync_every=9)
    run(opt, 3)
    del opt
    with gpt.DiLoCo(model, optim.SGD(model.parameters()), server, sync_every=9) as again:
        assert (again.steps, values(model), server.stats().workers[0].state) == (3, [-3], "left")


EXITS = """
import multiprocessing, sys, torch, gradpool as gp, gradpool.torch
def trained(address):
    model = torch.nn.ParameterList([torch.zeros(1)])
    model[0].grad, inner = torch.ones(1), torch.optim.SGD(model.parameters(), 1)
    outer = gp.optim.SGD(1)
    opt = gradpool.torch.DiLoCo(model, inner, address, sync_every=9, outer_optimizer=outer)
    opt.step()
    return opt
def child(address, fails):
    global kept
    kept = trained(address)
    assert not fails
for address, fails in zip(sys.argv[1:3], (False, True)):
    process = multiprocessing.get_context("fork").Process(target=child, args=(address, fails))
    process.start()
    process.join()
trained(sys.argv[3])
kept = trained(sys.argv[4])
with trained(sys.argv[5]):
    sys.exit(0)
"""


@pytest.mark.slow
def test_a_program_that_ends_well_leaves_and_one_that_fails_does_not():
    servers = [gp.ParameterServer(**EVERYONE) for _ in range(5)]
    with contextlib.ExitStack() as stack:
        addresses = [stack.enter_context(gp.serve(server)).address for server in servers]
        command = [sys.executable, "-c", EXITS, *addresses]
        subprocess.run(command, check=True, timeout=100, capture_output=True)
    assert [served(server) for server in servers] == [[-1], [0], [-1], [-1], [-1]]


@pytest.mark.parametrize("limit", [None, 0])
def test_a_worker_that_missed_rounds_takes_the_jobs_steps(limit):
    server = gp.ParameterServer(**EVERYONE, staleness=gp.Staleness(limit))
    with gp.ParameterServerClient(server, 0) as client:
        _, absent = counters(client, sync_every=2)
        client.leave()
        with counters(server, 1, sync_every=2)[1] as steady:
            run(steady, 10)
        with absent:
            run(absent, 2)
            assert absent.steps == 10


@pytest.mark.slow
def test_ranks_under_ddp_are_one_worker_and_outlast_their_groups_timeout(tmp_path):
    def work(rank, address):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        group = dist.new_group(timeout=datetime.timedelta(seconds=4))
        model = nn.Linear(1, 1, bias=False)
        inner, options = (
            optim.SGD(model.parameters(), 1),
            {"sync_every": 2, "outer_optimizer": PLAIN},
        )
        with gpt.DiLoCo(model, inner, gp.ParameterServer(), **options) as early:
            ddp = nn.parallel.DistributedDataParallel(model, process_group=group)
            with pytest.raises(ValueError, match="construct DiLoCo after it"):
                early.step()
        model.weight.data.zero_()
        with gpt.DiLoCo(ddp, inner, address, 0, **options) as opt:
            for _ in range(2):
                opt.zero_grad()
                ddp(torch.full((1,), 1.0 + 2 * rank)).backward()
                opt.step()
            result = model.weight.item()
            opt.step()
            if rank == 0:
                model.load_state_dict({"weight": torch.ones(1, 1)})
            with pytest.raises(ValueError, match="loaded into the module"):
                opt.step()
        dist.destroy_process_group()
        return result

    def late_peer():
        eventually(lambda: server.stats().pending_updates, 60)
        threading.Event().wait(5)
        gp.ParameterServerClient(server, 1).leave()

    with (
        gp.serve(server := gp.ParameterServer(num_nodes=2)) as endpoint,
        Ranks(2, work, endpoint.address, env={"GLOO_SOCKET_IFNAME": "lo"}) as ranks,
    ):
        late_peer()
        assert ranks.outcomes() == [-4, -4]
    assert dict(server.snapshot()) == {"weight": -4}
