"""A DiLoCo job's life: ids, joiners, weights, preemption, resuming, and hosts of several ranks."""

import copy
import datetime
import io
import shutil
import signal
import sys
import threading
import urllib.request
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import gradpool as gp
import gradpool.torch as gpt
from gradpool._cli.monitor import metrics, status_table
from gradpool._client.remote_model import RemoteModel
from gradpool._transport import Address
from support.diloco import EVERYONE, PLAIN, counters, run, served, together, values
from support.disk import features_of, finish_checkpoints
from support.modules import assert_equal, copied, linear, noise, take_step
from support.ranks import reserved_address, run_ranks
from support.servers import Rig, eventually
from support.warned import warns

AT_ONCE = datetime.timedelta(microseconds=1)


def test_workers_that_start_at_once_get_different_ids(rig):
    rig.start(**EVERYONE)
    target = rig.target()
    counters(target, 1)[1].close()
    opts = together(rig, *[lambda: counters(target)[1]] * 4)
    assert sorted(opt.worker_id for opt in opts) == [0, 2, 3, 4]


def test_a_fixed_number_of_ids_runs_out_and_is_used_again(rig):
    rig.start(num_nodes=2)
    opts = [counters(rig.target())[1] for _ in range(2)]
    with pytest.raises(ValueError, match="all 2 worker ids are taken"):
        counters(rig.target())
    opts[1].leave()
    assert counters(rig.target())[1].worker_id == 1


def test_connection_options_reach_the_client():
    with gp.serve(gp.ParameterServer(), token="secret") as endpoint:
        counters(endpoint.address, token="secret", transport="tcp", connect_timeout=5)[1].close()
        with pytest.raises(gp.AuthenticationError):
            counters(endpoint.address, token="wrong")
        with (
            gp.ParameterServerClient(endpoint.address, 0, token="secret") as client,
            pytest.raises(ValueError, match="timeout= has no effect"),
        ):
            counters(client, timeout=5)


@pytest.mark.parametrize("journal", [False, True])
@pytest.mark.parametrize("fragments", [1, 2])
def test_checkpoints_and_the_journal_keep_the_steps_and_the_turn(tmp_path, fragments, journal):
    path, server = tmp_path / "live" / "job.safetensors", gp.ParameterServer(**EVERYONE)
    path.parent.mkdir()
    options = {"size": 2, "fragments": fragments, "sync_every": 2 * fragments}
    with gp.serve(server, checkpoint=path, journal=journal) as endpoint:
        _, opt = counters(endpoint.address, **options)
        run(opt, 6, report={"loss": 2.5})
        opt.__exit__(KeyError, KeyError(), None)
        if not journal:
            server.save(path)
        finish_checkpoints()
        shutil.copytree(path.parent, tmp_path, dirs_exist_ok=True)  # as a kill would leave them
    loaded = gp.ParameterServer.load(tmp_path / path.name)
    assert loaded.stats().workers[0].report == ({"loss": 2.5} if journal else {})
    if not journal:
        assert ("fragments" in features_of(tmp_path / path.name)) == (fragments > 1)
    _, joiner = counters(loaded, 0, **options)
    assert joiner.steps == 6
    run(joiner, 2)
    assert served(loaded) == ([-8, -8] if fragments == 1 else [-6, -6])


@pytest.mark.parametrize("settings", [EVERYONE, {"num_nodes": 2}], ids=str)
def test_a_joiner_is_not_awaited_while_it_downloads(rig, settings):
    server = rig.start(**settings)
    _, first = counters(rig.target(), 0)
    counters(rig.target(), 1)[1].close()
    pull, main = RemoteModel.pull, threading.current_thread()

    def slow_pull(*arguments):
        pull(*arguments)
        if threading.current_thread() is main and not server.current_round():
            rig.background(run, first, 3).result(60)

    with mock.patch.object(RemoteModel, "pull", slow_pull):
        model, joiner = counters(rig.target(), 1)
    assert (values(model), joiner.steps, server.stats().waiting_for) == ([-3], 3, [0, 1])


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize(("tokens", "weights"), [((None, None), (1, 3 / 4)), ((5, 2), (20, 6))])
def test_a_push_weighs_its_steps_or_tokens_times_the_nodes_weight(tokens, weights, shards):
    servers = [gp.ParameterServer(num_nodes=2) for _ in range(shards)]
    for server in servers:
        server.set_node_weight(1, 3)
    model, stayer = counters(servers, 0, size=2, sync_every=4)
    _, leaver = counters(servers, 1, size=2, sync_every=4)
    leaver.step(weight=tokens[1])
    leaver.leave()
    run(stayer, 4, weight=tokens[0])
    assert values(model) == pytest.approx([-(4 * weights[0] + weights[1]) / sum(weights)] * 2)
    joiner = counters(servers, size=2)[1]
    assert (joiner.worker_id, joiner.steps) == (1, 4)


def test_weights_at_only_some_steps_or_workers_are_refused():
    server = gp.ParameterServer(**EVERYONE)
    (model, weighted), (_, plain) = counters(server, sync_every=2), counters(server)
    weighted.step(weight=torch.tensor(100))
    with pytest.raises(ValueError, match="every step or at none"):
        weighted.step()
    assert values(model) == [-1]
    weighted.leave()
    with pytest.raises(ValueError, match="all workers or on none"):
        plain.step()


def test_steps_that_weigh_nothing_change_nothing():
    model, opt = counters(gp.ParameterServer())
    opt.step(weight=0)
    assert values(model) == [0]


@pytest.mark.parametrize("steps", [0, 1, 2, 3])
def test_leave_pushes_once_and_waits_for_nobody(rig, steps):
    server = rig.start(num_nodes=2)
    _, opt = counters(rig.target(), 0, size=2, fragments=2, sync_every=8, delay=2)
    with opt:
        run(opt, steps)
        opt.leave()
    stats = server.stats()
    assert (stats.total_pushes, stats.workers[0].state) == (min(steps, 1), "left")
    with pytest.raises(RuntimeError, match="closed"):
        opt.step()


def test_a_signal_handler_may_leave_while_a_sync_waits_for_a_peer(rig):
    server = rig.start(num_nodes=2)
    _, opt = counters(rig.target(), 0)

    def preempt():
        eventually(lambda: server.stats().pending_updates)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    rig.callback(
        signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, lambda *_: opt.leave())
    )
    rig.background(preempt)
    opt.step()
    counters(rig.target(), 1, slope=3.0)[1].step()
    assert served(server) == [-2]


def test_leaving_at_any_line_of_a_step_counts_the_drift_at_most_once():
    def leave_at(line):
        server, count = gp.ParameterServer(), 0
        _, opt = counters(server, 0)

        def trace(frame, event, argument):
            nonlocal count
            if "_diloco" not in frame.f_code.co_filename or frame.f_code.co_filename == __file__:
                return None
            count += event == "line"
            if count == line and event == "line":
                opt.leave()
            return trace

        sys.settrace(trace)
        try:
            opt.step()
        except gp.GradpoolError as error:
            assert "closed" in str(error)
        finally:
            sys.settrace(None)
        assert count < line or server.stats().workers[0].state == "left"
        return count >= line, served(server)[0]

    line, seen = 1, []
    while (outcome := leave_at(line))[0]:
        line, seen = line + 1, [*seen, outcome[1]]
    assert seen == sorted(seen, reverse=True) and set(seen) == {0, -1}


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("stop", [4, 5, 6, 7])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "int4", "pull_compression": "int4"},
        {"fragments": 2, "delay": 1, "mix": 0.5, "compression": gp.TopK(0.3)},
        {"compression": "int8", "shards": 2},
    ],
    ids=str,
)
def test_resuming_between_syncs_gives_the_bits_of_an_unbroken_run(options, stop):
    options = dict(options)
    shards = options.pop("shards", 1)

    def life(servers, until, saved=None):
        model = linear(0 if saved is None else 9)
        inner = optim.AdamW(model.parameters(), 0.05)
        opt = gpt.DiLoCo(model, inner, servers, 0, sync_every=4, **options)
        if saved is not None:
            model.load_state_dict(saved[0])
            opt.load_state_dict(saved[1])
            assert opt.steps == stop
        while opt.steps < until:
            take_step(opt, model, [0], opt.steps)
        saved = through_a_file((model.state_dict(), opt.state_dict()))
        opt.__exit__(KeyError, KeyError(), None)
        return saved

    unbroken, broken = ([gp.ParameterServer(num_nodes=1) for _ in range(shards)] for _ in range(2))
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_equal(life(broken, 16, life(broken, stop))[0], life(unbroken, 16)[0])


def test_resuming_by_the_clock_keeps_the_steps_since_the_push():
    server = gp.ParameterServer(num_nodes=2)
    model, opt = counters(server, 0, sync_every=AT_ONCE)
    run(opt, 5)
    saved = through_a_file((model.state_dict(), opt.state_dict()))
    opt.__exit__(KeyError, KeyError(), None)
    with counters(server, 1, slope=3.0)[1] as other:
        other.step()
    model, opt = counters(server, 0, sync_every=AT_ONCE)
    model.load_state_dict(saved[0])
    opt.load_state_dict(saved[1])
    opt.close()
    assert served(server) == [-(1 + 3) / 2 - 4]


def test_a_checkpoint_gives_way_to_a_job_that_went_on_and_starts_a_server_that_has_not():
    server = gp.ParameterServer()
    model, opt = counters(server, 0, sync_every=2)
    with opt:
        run(opt, 3)
        saved = copy.deepcopy((model.state_dict(), opt.state_dict()))
        run(opt, 3)
    for closed_or_plain in (opt, optim.SGD(model.parameters())):
        closed_or_plain.load_state_dict(saved[1])
    for target, expected in ((server, 6), (gp.ParameterServer(), 3)):
        model, opt = counters(target, 0, sync_every=2)
        with opt:
            model.load_state_dict(saved[0])
            opt.load_state_dict(saved[1])
            assert (values(model), opt.steps) == ([-expected], expected)
            run(opt, 2)
        assert served(target) == [-expected - 2]


def test_a_state_may_lack_the_entry_but_a_damaged_entry_is_refused():
    server = gp.ParameterServer()
    model, opt = counters(server)
    with opt:
        model.load_state_dict({"0": torch.tensor([5.0])})
        with pytest.raises(ValueError, match="malformed"):
            opt.load_state_dict(opt.state_dict() | {"gradpool_diloco": {"steps": -1}})
        opt.load_state_dict(opt.optimizer.state_dict())
        opt.step()
    assert served(server) == [4]


@pytest.mark.parametrize("checkpointing", [False, True])
def test_several_inner_optimizers_step_schedule_and_resume_as_they_would_alone(checkpointing):
    for_matrices = getattr(optim, "Muon", optim.RMSprop)  # torch 2.9 brought Muon

    def make(seed):
        model = linear(seed)
        return model, [for_matrices([model.weight], 0.1), optim.AdamW([model.bias], 0.2)]

    server, (plain, alone), saved = gp.ParameterServer(), make(0), None
    for life in range(2):
        model, inner = make(life)
        with gpt.DiLoCo(model, inner, server, 0, sync_every=2, outer_optimizer=PLAIN) as opt:
            if saved is not None and checkpointing:
                set_state_dict(model, opt, model_state_dict=saved[0], optim_state_dict=saved[1])
            elif saved is not None:
                opt.load_state_dict(saved[1])
            scheduler = optim.lr_scheduler.ExponentialLR(opt, 0.5)
            for step in range(2):
                take_step(opt, model, [0], step)
                scheduler.step()
                take_step(alone[0], plain, [0], step)
                alone[1].step()
                plain.zero_grad()
                for each in alone:
                    each.param_groups[0]["lr"] /= 2
            saved = get_state_dict(model, opt) if checkpointing else (None, opt.state_dict())
    torch.testing.assert_close(copied(model), copied(plain))
    with pytest.raises(ValueError, match="same parameter"):
        gpt.DiLoCo(model, [*inner, optim.SGD([model.bias])], server, sync_every=1)


@pytest.mark.parametrize("unscales", [False, True])
def test_a_step_that_gradscaler_skips_counts(unscales):
    server, scaler = gp.ParameterServer(), torch.amp.GradScaler("cpu", 4.0)
    model, opt = counters(server, sync_every=3)
    for x in (1.0, float("inf"), 2.0):
        opt.zero_grad()
        scaler.scale((model[0] * x).sum()).backward()
        if unscales:
            scaler.unscale_(opt)
        scaler.step(opt)
        scaler.update()
    assert (opt.steps, served(server), scaler.get_scale()) == (3, [-3], 2)


def test_a_server_that_averages_nothing_is_warned_of_once_and_gets_a_plain_step():
    server = gp.ParameterServer(expected_updates_per_round=1)
    with warnings.catch_warnings(action="error", category=UserWarning):
        _, first = counters(server, outer_optimizer=None)
        first.step()
    with warns("averages nothing.*without --quorum") as caught:
        _, second = counters(server, outer_optimizer=None)
        for opt in (first, second) * 2:
            opt.step()
    assert len(caught) == 2
    assert served(server) == pytest.approx([-0.7 * 1.9 - 4 * 0.7 / 2])


def test_the_last_report_is_in_the_status_and_the_metrics(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    server = gp.ParameterServer()
    _, opt = counters(server, 7, sync_every=3)
    opt.step(report={"loss": 9.0})
    opt.step(report={"loss": torch.tensor(2.5, requires_grad=True), '[b]"x': float("nan")})
    opt.step()
    [worker] = server.stats().workers
    assert (worker.steps, worker.report) == (3, {"loss": 2.5, '[b]"x': None})
    status_table.show("server", [server.stats()], live=False)
    row = f'3 {worker.host} loss=2.5 [b]"x=non-finite'
    assert row in " ".join(capsys.readouterr().out.split())
    with metrics.exported(server.stats, Address("127.0.0.1", 0)) as address:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        text = opener.open(f"http://{address}/metrics", timeout=30).read().decode()
    assert 'gradpool_worker_report{name="loss",worker="7"} 2.5' in text
    assert 'gradpool_worker_steps{worker="7"} 3.0' in text
    for bad in (2.0, {"a": "1"}, {1: 1}, {"a\n": 1}, dict.fromkeys("abcdefghijklmnopq", 1)):
        with pytest.raises((TypeError, ValueError), match="report"):
            opt.step(report=bad)
    assert opt.steps == 3


def test_fragments_go_on_after_a_restart_that_lost_everything():
    with reserved_address() as address:
        with gp.serve(gp.ParameterServer(**EVERYONE), address):
            model, opt = counters(address, size=2, fragments=2)
            run(opt, 3)
        with gp.serve(server := gp.ParameterServer(**EVERYONE), address), opt:
            opt.step()
            assert (values(model), opt.dropped_syncs, opt.steps) == ([-4, -4], 0, 4)
            opt.step()
    assert served(server) == [-5, -5]


def test_the_ranks_of_a_process_group_are_one_worker(tmp_path):
    def train(model, module, server, ranks, **options):
        inner = optim.AdamW(model.parameters(), 0.05)
        options |= {"sync_every": 6, "fragments": 2, "delay": 1, "mix": 0.5}
        with gpt.DiLoCo(module, inner, server, **options) as opt:
            while opt.steps < 8:
                opt.zero_grad()
                rows = torch.cat([noise(4, 3, seed=100 * rank + opt.steps) for rank in ranks])
                module(rows).square().mean().backward()
                opt.step(weight=sum(rank + 1 for rank in ranks))
                if opt.steps == 4:
                    opt.load_state_dict(opt.state_dict())
        return opt.worker_id, opt.steps, copied(model)

    def work(rank, address, clock_address):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        model, options = linear(), {"process_group": dist.group.WORLD}
        with pytest.raises(ValueError, match="worker_id must be"):
            counters(address, 5, **options)
        result = train(
            model, nn.parallel.DistributedDataParallel(model), address, [rank], **options
        )
        clocked, opt = counters(clock_address, sync_every=AT_ONCE, **options)
        with opt:
            run(opt, 20)
        assert values(clocked) == [-20]
        dist.barrier()  # the group is left, since torch 2.7 can deadlock in destroying a busy one
        return result

    rounds = []
    with Rig("tcp") as rig, rig.start(num_nodes=1).watch_rounds(rounds.append):
        addresses = rig.target(), rig.target(gp.ParameterServer(**EVERYONE))
        first, second = run_ranks(2, work, *addresses, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert first[:2] == second[:2] == (0, 8)
    assert_equal(first[2], second[2])
    alone = linear()
    torch.testing.assert_close(
        first[2], train(alone, alone, gp.ParameterServer(num_nodes=1), [0, 1])[2]
    )
    assert rounds[0].contributions[0].weight == 2 * (1 + 2)
