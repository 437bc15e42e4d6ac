"""To its clients, a server that restarts from its journal is the same server."""

import contextlib
import errno
import os
import queue
import threading
from unittest import mock

import numpy as np
import pytest

import gradpool as gp
from gradpool._server.machine import decide
from gradpool._server.machine.model import ServedModel
from gradpool._server.storage.schedule import Schedule
from gradpool._update.state import TensorState
from support.disk import contents, restore
from support.journalled import ZERO, Journalled, failing, set_state
from support.servers import assert_same_bits, eventually, f32

COUNTING = gp.optim.SGD(1.0)  # a gradient of -1 adds 1


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda *args, **settings: stack.enter_context(
            Journalled(tmp_path / "run", *args, **settings)
        )


@pytest.mark.parametrize("cleanly", [False, True], ids=["power cut", "clean stop"])
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_client_notices_no_restart_from_before_the_model_on(start, transport, cleanly):
    run = start(None, optimizer=COUNTING, staleness=gp.Staleness(0))
    client, ones = run.client(0, transport=transport), np.ones(9000, np.float32)
    run.restart(cleanly)
    assert client.initialize_parameters([0 * ones])
    for step in range(1, 4):
        run.restart(cleanly)
        assert (client.push_pull([-ones])["0"] == step).all()


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("cleanly", [False, True], ids=["power cut", "clean stop"])
def test_a_call_that_waits_for_its_round_waits_across_restarts(start, cleanly, deterministic):
    run = start(num_nodes=2, min_updates_per_round=1, lost_after=0, deterministic=deterministic)
    first, second = run.client(0), run.client(1)
    first.submit_update([f32(2)], weight=3)
    waiting = run.threads.submit(first.pull_parameters)
    for _ in range(2):
        run.restart(cleanly)
    assert (run.server.current_round(), run.server.stats().waiting_for) == (0, [1])
    second.submit_update([f32(6)])
    assert waiting.result()["0"] == 3


@pytest.mark.parametrize("reached_the_disk", [False, True])
def test_after_a_failed_sync_the_server_stops_and_the_cut_call_counts_once(
    start, reached_the_disk, caplog
):
    run = start(optimizer=COUNTING)
    client, sync = run.client(0), os.fsync
    client.push_gradients([f32(-1)])

    def fail(fd):
        if reached_the_disk:
            sync(fd)
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with mock.patch.object(os, "fsync", fail):
        cut = run.threads.submit(client.push_pull, [f32(-10)])
        assert run.endpoint.wait(60)
    assert not cut.done() and "cannot sync the journal" in caplog.text
    with pytest.raises(gp.CheckpointError, match="cannot sync"):
        run.server.snapshot()
    with pytest.raises(gp.CheckpointError, match="cannot sync"):
        run.endpoint.close()
    assert gp.ParameterServer.load(run.path).current_round() == 1  # the page cache is not trusted

    run.restart()
    assert cut.result()["0"] == 11
    assert run.server.stats().total_pushes == 2


def test_nothing_is_shown_before_it_is_synced_and_overlapping_pushes_share_a_sync(start):
    run = start(optimizer=COUNTING)
    clients, reader = [run.client(node) for node in range(8)], run.client()
    for client in *clients, reader:
        client.pull_parameters()
    syncs, go_on, sync = [], threading.Event(), os.fsync

    def slow(fd):
        syncs.append(fd)
        assert go_on.wait(60)
        sync(fd)

    with mock.patch.object(os, "fsync", slow):
        calls = [run.threads.submit(client.push_gradients, [f32(-1)]) for client in clients]
        eventually(lambda: run.server._core.state.rounds.version == 8)
        looks = [reader.pull_parameters, run.server.snapshot, run.server.stats, run.client]
        calls += map(run.threads.submit, looks)
        with pytest.raises(TimeoutError):
            calls[8].result(0.2)
        assert not any(call.done() for call in calls)
        go_on.set()
        assert sorted(call.result() for call in calls[:8]) == list(range(1, 9))
        assert calls[8].result()["0"] == 8
    assert len(syncs) <= 2


def test_a_checkpoint_does_not_wait_for_a_sync_that_a_signal_handler_has_interrupted(start):
    run, sync = start(), os.fsync

    def interrupted(fd):
        sync(fd)
        if threading.current_thread() is threading.main_thread():
            run.threads.submit(run.server.save, run.path).result(60)

    with mock.patch.object(os, "fsync", interrupted):
        run.server.submit_update(0, [f32(1)])
    assert gp.ParameterServer.load(run.path, journal=False).current_round() == 1


def test_a_full_disk_refuses_changes_and_nothing_else(start, caplog):
    run = start(num_nodes=2, optimizer=COUNTING)
    first = run.client(0)
    first.push_gradients([f32(-2)])
    write = os.pwrite

    def nearly_full(fd, data, position):
        write(fd, data[:20], position)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with mock.patch.object(os, "pwrite", nearly_full):
        second = run.client(1)
        for refused in (
            lambda: second.push_gradients([f32(-100)]),
            run.server.force_aggregation,
            lambda: run.server.set_node_weight(1, 0),
            lambda: run.server.save(run.path),
        ):
            with pytest.raises(gp.CheckpointError, match="No space left"):
                refused()
        assert second.pull_parameters()["0"] == 0
    assert caplog.text.count("No space left") == 1
    assert second.push_pull([f32(-4)])["0"] == 3
    run.restart()
    assert (run.server.current_round(), first.pull_parameters()["0"]) == (1, 3)


def test_a_round_that_falls_due_on_a_full_disk_closes_once_there_is_room(start):
    run = start(num_nodes=2, min_updates_per_round=1, round_timeout=0.01)
    with mock.patch.object(ServedModel, "commit", side_effect=MemoryError):
        run.server.submit_update(0, [f32(5)])
        with mock.patch.object(os, "pwrite", failing(errno.ENOSPC)) as write:
            eventually(lambda: run.server.current_round() == 0 and write.called)
    assert run.client().pull_parameters(min_version=1)["0"] == 5


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_push_that_fails_after_its_entry_is_written_does_not_come_back(start, error):
    run = start()

    def fail(*_):
        run.server._core.runner.sync()  # as another thread might
        raise error

    with mock.patch.object(ServedModel, "commit", fail), pytest.raises(error):
        run.server.submit_update(0, [f32(5)])
    run.restart()
    assert (run.server.current_round(), run.server.get_update_count(0)) == (0, 0)


@pytest.mark.parametrize("checkpointed", [False, True], ids=["from entries", "from a head"])
def test_members_and_the_owners_of_ids_are_remembered(start, checkpointed):
    run = start(expected_updates_per_round="all", lost_after=0)
    replaced, leaver, stayer, newer = (run.client(node) for node in (0, 1, 2, 0))
    with pytest.raises(KeyError), gp.ParameterServerClient(run.address, 3):
        raise KeyError
    eventually(lambda: run.states()[3] == "lost")
    leaver.submit_update([f32(3)])
    leaver.leave()
    with pytest.raises(gp.NonFiniteError):
        stayer.submit_update([f32(np.nan)])
    if checkpointed:
        run.server.save(run.path)
    run.restart()

    stats = run.server.stats()
    assert run.states() == ["disconnected", "left", "disconnected", "lost"]
    assert (stats.waiting_for, stats.rejected_updates, stats.workers[2].refused) == ([0, 2], 1, 1)
    with pytest.raises(gp.GradpoolError, match="taken over"):
        replaced.submit_update([f32(100)])
    assert [client.submit_update([f32(6)]) for client in (newer, stayer)] == [False, True]
    assert run.server.snapshot()["0"] == 5


def test_a_member_that_never_returns_is_lost_in_the_end_and_a_slow_one_gets_longer(
    start, monkeypatch
):
    run = start(num_nodes=2, min_updates_per_round=1, lost_after=0)
    run.client(0), run.client(1)
    run.server._core.state.members.by_id[1].interval = 3600
    run.server.save(run.path)
    monkeypatch.setattr(decide, "_RECONNECT_SECONDS", 0.05)
    run.restart()
    eventually(lambda: run.states() == ["lost", "disconnected"])


def test_new_settings_apply_to_the_open_round_but_not_to_the_rounds_replayed(start):
    run = start(num_nodes=3, optimizer=COUNTING, deterministic=False)
    clients = [run.client(node) for node in range(3)]
    for client in *clients, *clients[1:]:
        client.push_gradients([f32(-1)])
    for mistake, reason in ({"optimizer": None}, "no optimizer"), ({"num_nodes": 2}, "node id"):
        with pytest.raises(ValueError, match=reason):
            gp.ParameterServer.load(run.path, **mistake)
    run.restart(optimizer=gp.optim.SGD(10.0), expected_updates_per_round=1, deterministic=True)
    assert clients[1].pull_parameters()["0"] == 11
    clients[0].push_gradients([f32(-1)])
    run.restart()
    assert clients[0].pull_parameters()["0"] == 21


@pytest.mark.parametrize("compression", ["int8", gp.TopK(0.25)], ids=str)
def test_error_feedback_goes_on_as_if_the_server_had_never_stopped(start, compression):
    settings = {"num_nodes": 2, "optimizer": gp.optim.Adam(0.1)}
    model, generator = [np.zeros(40, np.float32)], np.random.default_rng(0)
    run, steady = start(model, **settings), gp.ParameterServer(**settings)
    steady.initialize(model)
    ours = [run.client(node, compression=compression) for node in range(2)]
    theirs = [gp.ParameterServerClient(steady, node, compression=compression) for node in range(2)]
    for step in range(8):
        gradients = [generator.normal(size=40).astype(np.float32)]
        for clients in ours, theirs:
            clients[step % 2].push_gradients(gradients, weight=1 + step)
        if step % 3 == 0:
            run.server.save(run.path)
        run.restart()
    assert_same_bits(run.server.snapshot(), steady.snapshot())


def test_a_replaced_model_and_optimizer_state_are_journalled(start):
    run = start(optimizer=gp.optim.SGD(1.0, momentum=0.5))
    client = run.client(0)
    assert set_state(client, [f32(8)], {"0": TensorState("SGD", 1, {"momentum_buffer": f32(2)})})
    run.restart()
    assert client.push_pull([f32(3)])["0"] == 8 - (0.5 * 2 + 3)


def test_shards_that_restart_one_by_one_are_still_one_model(tmp_path):
    with contextlib.ExitStack() as stack:
        paths = [tmp_path / f"shard{index}" for index in range(2)]
        endpoints = [
            gp.serve(gp.ParameterServer(optimizer=COUNTING), checkpoint=path, journal=True)
            for path in paths
        ]
        stack.callback(lambda: [endpoint.close() for endpoint in endpoints])
        addresses = [endpoint.address for endpoint in endpoints]
        client = stack.enter_context(gp.ParameterServerClient(addresses, 0))
        client.initialize_parameters([f32(0, 0, 0, 0)])
        for step in range(4):
            assert (client.push_pull([-f32(1, 1, 1, 1)])["0"] == step + 1).all()
            index = step % 2
            endpoints[index].close()
            server = gp.ParameterServer.load(paths[index])
            endpoints[index] = gp.serve(
                server, addresses[index], checkpoint=paths[index], journal=True
            )
        with gp.ParameterServerClient(addresses) as newcomer:
            assert (newcomer.pull_parameters()["0"] == 4).all()


def test_a_run_without_the_journal_is_never_taken_for_the_one_with_it(start):
    run = start(optimizer=COUNTING)
    client = run.client(0)
    client.push_gradients([f32(-1)])
    run.restart(journal=False)
    with pytest.raises(gp.ServerRestartedError):
        client.pull_parameters()
    assert client.push_pull([f32(-1)])["0"] == 2
    run.restart()  # which loses that push
    with pytest.raises(gp.ServerRestartedError):
        client.pull_parameters()
    assert client.pull_parameters()["0"] == 1

    run.restart(journal=False)
    run.stop(cleanly=True)
    assert list(contents(run.path.parent)) == ["model"]


def test_a_second_server_is_refused_while_the_first_runs_and_once_the_journal_has_moved_on(start):
    run = start()
    second = gp.ParameterServer.load(run.path)
    with pytest.raises(gp.CheckpointError, match="in use"):
        gp.serve(second, checkpoint=run.path, journal=True)
    with pytest.raises(gp.CheckpointError, match="already has a journal"):
        gp.serve(run.server, checkpoint=run.path.with_name("other"), journal=True)
    run.server.submit_update(0, [f32(1)])
    run.stop()
    for journal in True, False:
        with pytest.raises(gp.CheckpointError, match="another server has written"):
            gp.serve(second, checkpoint=run.path, journal=journal)


def test_a_start_that_failed_is_not_built_on(tmp_path):
    server, path = gp.ParameterServer(), restore({}, tmp_path / "run") / "model"
    server.initialize(ZERO)
    server.save(path)
    with (
        mock.patch("safetensors.numpy.save_file", failing(errno.ENOSPC)),
        pytest.raises(gp.CheckpointError, match="No space left"),
    ):
        gp.serve(server, checkpoint=path, journal=True)
    with mock.patch.object(Schedule, "flush"), gp.serve(server, checkpoint=path, journal=True):
        server.submit_update(0, [f32(1)])
        assert gp.ParameterServer.load(path).current_round() == 1


def test_what_a_journal_cannot_do_is_refused_and_leaves_no_file(tmp_path):
    summing = gp.ParameterServer(num_nodes=2, deterministic=False)
    summing.initialize([f32(0)])
    summing.submit_update(0, [f32(1)])
    for server, options, reason in [
        (gp.ParameterServer(), {"checkpoint": None}, "needs checkpoint="),
        (gp.ParameterServer(), {"address": "0.0.0.0:0"}, "beyond loopback"),
        (summing, {}, "middle of a round"),
    ]:
        with pytest.raises(ValueError, match=reason):
            gp.serve(server, **{"checkpoint": tmp_path / "model", "journal": True} | options)
    assert os.listdir(tmp_path) == []


def test_a_watcher_is_told_of_no_round_that_a_power_cut_could_undo(start):
    run, seen = start(optimizer=COUNTING), queue.SimpleQueue()
    client, go_on, sync = run.client(0), threading.Event(), os.fsync
    client.pull_parameters()
    with (
        run.server.watch_rounds(seen.put),
        mock.patch.object(os, "fsync", lambda fd: go_on.wait(60) and sync(fd)),
    ):
        run.threads.submit(client.push_gradients, [f32(-1)])
        eventually(lambda: run.server._core.state.rounds.version)
        with pytest.raises(queue.Empty):
            seen.get(timeout=0.2)
        go_on.set()
        assert seen.get(timeout=60).version == 1


@pytest.mark.parametrize("journal", [True, False])
@pytest.mark.parametrize("cleanly", [False, True], ids=["power cut", "clean stop"])
def test_a_journal_without_its_checkpoint_is_refused_and_kept(start, cleanly, journal):
    run = start(optimizer=COUNTING)
    run.client(0).push_gradients([f32(-1)])
    run.stop(cleanly)
    backup = run.path.rename(run.path.with_name("backup"))
    with pytest.raises(gp.CheckpointError, match="is missing, but its journal is there"):
        gp.serve(gp.ParameterServer(), checkpoint=run.path, journal=journal)
    backup.rename(run.path)
    assert gp.ParameterServer.load(run.path).snapshot()["0"] == 1
