"""What is saved with no option asking for it, and what a server proves before it serves."""

import contextlib
import errno
import fcntl
import os
import queue
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import save_file

import gradpool as gp
from gradpool._server.parameter_server import load_to_read
from gradpool._server.storage import files, journal, schedule
from gradpool._server.storage.checkpoint import Checkpointer
from support.disk import contents, finish_checkpoints, restore
from support.journalled import Journalled, failing
from support.processes import Script
from support.servers import eventually, f32

COUNTING = gp.optim.SGD(1.0)  # a gradient of -1 adds 1


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def started(model=None, **settings):
    server = gp.ParameterServer(**settings)
    server.initialize(model or [f32(0)])
    return server


def value_in(path, **options):
    return gp.ParameterServer.load(path, **options).snapshot()["0"][0]


def test_a_checkpoint_has_a_journal_while_any_endpoint_has_it(path):
    server = started()
    first, second = (gp.serve(server, checkpoint=path) for _ in range(2))
    with first, second, gp.serve(server, checkpoint=path.with_name("other")):
        first.close()
        server.submit_update(0, [f32(1)])
        assert (value_in(path), value_in(path, journal=False)) == (1, 0)
    assert value_in(path, journal=False) == value_in(path.with_name("other")) == 1


def test_a_replay_takes_a_custom_rules_results_and_never_calls_it(tmp_path):
    generator, calls = np.random.default_rng(0), []

    def noisy(contributions):
        calls.append([each.tensors["a"][0] for each in contributions])
        return {"a": generator.normal(size=1)}  # a gradient for one tensor of two

    strategy, model = gp.AveragingStrategy.custom(noisy), {"a": f32(0), "b": f32(0)}
    settings = {"strategy": strategy, "num_nodes": 2, "optimizer": gp.optim.Adam(1)}
    with Journalled(tmp_path / "run", model, **settings) as run:
        clients = [run.client(node) for node in range(2)]
        for step in range(5):
            clients[step % 2].push_gradients({"a": f32(step), "b": f32(1)})
        before = dict(run.server.snapshot())
        run.restart(strategy=strategy)
        assert dict(run.server.snapshot()) == before and before["a"] != 0
        clients[1].push_gradients({"a": f32(5)})
    assert calls == [[0, 1], [2, 3], [4, 5]]


def test_a_round_that_was_waiting_for_its_rule_is_read_as_open(path, caplog):
    rule = gp.AveragingStrategy.custom(lambda contributions: 1 / 0)
    server = started(strategy=rule, num_nodes=2)
    with gp.serve(server, checkpoint=path), gp.ParameterServerClient(server, 1) as client:
        server.submit_update(0, [f32(1)])
        client.leave()
    caplog.clear()
    saved = load_to_read(str(path))
    assert (saved.stats().pending_updates, saved.snapshot()["0"], caplog.text) == (1, 0, "")


# Without a journal


class Clock:
    """Stands in for the time of timed saves. `pause` lets the timer through one wait."""

    def __init__(self, monkeypatch):
        self.now, self._asked, self._over = 0.0, queue.SimpleQueue(), threading.Semaphore(0)
        wait = threading.Event.wait

        def timed_wait(event, seconds=None):
            if threading.current_thread().name != "gradpool-timer":
                return wait(event, seconds)
            self._asked.put(seconds)
            while not event.is_set() and not self._over.acquire(timeout=0.01):
                pass
            return event.is_set()

        monkeypatch.setattr(threading.Event, "wait", timed_wait)
        monkeypatch.setattr(schedule, "monotonic", lambda: self.now)

    def next_wait(self):
        return self._asked.get(timeout=60)

    def end_wait(self):
        self._over.release()
        return self.next_wait()


def test_a_timed_save_comes_in_each_minute_with_a_change_and_takes_a_twentieth(path, monkeypatch):
    clock, server, save, saves = Clock(monkeypatch), started(), Checkpointer.save, []
    durations = [1, 1, 10, 0]

    def slow_save(*args, **kwargs):
        save(*args, **kwargs)
        saves.append(value_in(path))
        clock.now += durations.pop(0)

    with gp.serve(server, checkpoint=path, journal=False):
        monkeypatch.setattr(Checkpointer, "save", slow_save)
        assert (clock.next_wait(), path.exists()) == (60, False)
        assert (clock.end_wait(), saves) == (59, [0])
        gp.ParameterServerClient(server, 0).close()
        assert (clock.end_wait(), saves) == (60, [0])
        server.set_node_weight(0, 2)
        assert (clock.end_wait(), saves) == (59, [0, 0])
        server.submit_update(0, [f32(7)])
        assert (clock.end_wait(), saves) == (190, [0, 0, 7])


def test_a_timed_save_that_failed_is_tried_again(path, monkeypatch, caplog):
    clock = Clock(monkeypatch)
    with gp.serve(started([f32(3)]), checkpoint=path, journal=False):
        clock.next_wait()
        with mock.patch("safetensors.numpy.save_file", failing(errno.ENOSPC)):
            clock.end_wait()
        assert "No space left" in caplog.text and not path.exists()
        clock.end_wait()
        assert value_in(path) == 3


def test_an_endpoint_that_is_open_at_exit_saves_and_its_forked_child_does_not(path):
    source = """
        server = gp.ParameterServer()
        server.initialize([np.zeros(1)])
        gp.serve(server, checkpoint=sys.argv[1], journal=False)
        if not os.fork():
            sys.exit()
        os.wait()
        assert not os.path.exists(sys.argv[1])
        server.submit_update(0, [np.ones(1)])
    """
    with Script(source, path, env={"PYTHONWARNINGS": "ignore"}) as script:
        script.succeeds()
    assert value_in(path) == 1


@pytest.mark.parametrize("journal_after", [False, True])
def test_a_clean_stop_keeps_the_open_round_and_who_waits_for_it(tmp_path, journal_after):
    with Journalled(tmp_path / "run", num_nodes=2, optimizer=COUNTING, lost_after=0) as run:
        run.restart(cleanly=True, journal=False)
        first, second = run.client(0), run.client(1)
        waiting = run.threads.submit(first.push_pull, [f32(-2)])
        eventually(run.server.pending_updates_count)
        run.restart(cleanly=True, journal=False)
        run.restart(cleanly=True, journal=journal_after)
        assert second.push_pull([f32(-4)])["0"] == waiting.result()["0"] == 3
        if not journal_after:  # a kill now loses that round, which its clients must learn
            run.restart(journal=False)
            with pytest.raises(gp.ServerRestartedError):
                first.pull_parameters()


def test_an_open_round_that_cannot_be_kept_does_not_cost_the_closed_ones(path, caplog):
    for deterministic in True, False:
        server = started(num_nodes=2, deterministic=deterministic)
        endpoint = gp.serve(server, checkpoint=path, journal=False)
        for node in 0, 1, 0:
            server.submit_update(node, [f32(5)])
        if deterministic:
            with (
                mock.patch.object(os, "pwrite", failing(errno.ENOSPC)),
                pytest.raises(gp.CheckpointError, match="No space left"),
            ):
                endpoint.close()
        endpoint.close()
        assert (value_in(path), os.listdir(path.parent)) == (5, ["model"])
        path.unlink()
    assert "not saving the open round's 1 contributions" in caplog.text


# Starts and mounts


@pytest.mark.parametrize("call", ["safetensors.numpy.save_file", "os.fsync", "os.replace"])
@pytest.mark.parametrize("resumed", [False, True], ids=["new", "resumed"])
@pytest.mark.parametrize("journalled", [False, True], ids=["timed", "journalled"])
def test_a_server_that_could_not_save_does_not_start(path, call, resumed, journalled):
    server = started([f32(4)])
    if resumed:
        with gp.serve(server, checkpoint=path):
            killed = contents(path.parent)
        server = gp.ParameterServer.load(restore(killed, path.parent) / path.name)
    with mock.patch(call, failing(errno.EIO)), pytest.raises(gp.CheckpointError, match="output"):
        gp.serve(server, checkpoint=path, journal=journalled)
    assert value_in(path) == 4 if resumed else os.listdir(path.parent) == []


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    """Gives the folder a size in bytes, which a journal's writes and a checkpoint's respect."""

    def used():
        total = 0
        for folder, _, names in os.walk(tmp_path):
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    total += os.path.getsize(os.path.join(folder, name))
        return total

    def limit(size):
        def bounded(write, length):
            def call(*args):
                if used() + length(*args) > size:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                return write(*args)

            return call

        def usage(_):
            return mock.Mock(total=size, free=size - used())

        monkeypatch.setattr(shutil, "disk_usage", usage)
        monkeypatch.setattr(os, "pwrite", bounded(os.pwrite, lambda fd, data, at: len(data)))
        saving = bounded(save_file, lambda arrays, *_: sum(a.nbytes for a in arrays.values()))
        monkeypatch.setattr("safetensors.numpy.save_file", saving)

    return limit


@pytest.mark.parametrize(("quorum", "models"), [(1, 3.3), (1, 5), (4, 6.3)])
def test_on_a_small_disk_checkpoints_come_sooner_and_no_push_is_refused(
    path, small_disk, quorum, models
):
    ones = np.ones(250_000, np.float32)
    small_disk(models * ones.nbytes)
    server = started([0 * ones], optimizer=COUNTING, expected_updates_per_round=quorum)

    def work(node):
        with gp.ParameterServerClient(server, node, timeout=60) as client:
            for _ in range(6):
                client.push_pull([-ones])

    with gp.serve(server, checkpoint=path), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert value_in(path) == 24 / quorum


@pytest.mark.parametrize(("journalled", "models"), [(True, 2.5), (False, 1.5)])
def test_a_disk_with_room_for_only_the_first_save_is_refused(path, small_disk, journalled, models):
    small_disk(int(models * 1_000_000))
    with pytest.raises(gp.CheckpointError, match=r"needs \d,000,000 more bytes"):
        gp.serve(started([np.ones(250_000, np.float32)]), checkpoint=path, journal=journalled)
    assert os.listdir(path.parent) == []


def test_a_first_start_that_was_killed_before_its_checkpoint_does_not_block_the_next(path):
    for _ in range(3):
        with mock.patch("safetensors.numpy.save_file") as save_file:
            save_file.side_effect = lambda *_: save_file.left.update(contents(path.parent)) or 1 / 0
            save_file.left = {}
            with pytest.raises(ZeroDivisionError):
                gp.serve(started(), checkpoint=path)
        assert "model.journal.1" in os.listdir(restore(save_file.left, path.parent))
    gp.serve(started([f32(2)]), checkpoint=path).close()
    assert value_in(path) == 2


@pytest.mark.parametrize("journalled", [False, True], ids=["timed", "journalled"])
@pytest.mark.parametrize("number", [errno.EINVAL, errno.EPERM, errno.ENOTSUP])
def test_a_mount_may_refuse_chmod_and_a_directorys_fsync(path, number, journalled, monkeypatch):
    def fsync(fd):
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    for name in "chmod", "fchmod":
        monkeypatch.setattr(os, name, failing(number))
    server = started()
    with gp.serve(server, checkpoint=path, journal=journalled, checkpoint_every=1):
        server.submit_update(0, [f32(1)])
        assert value_in(path, journal=False) == 1


@pytest.mark.parametrize("theirs", ["0", "1"], ids=["the same name", "a like name"])
def test_a_save_spares_another_hosts_draft(tmp_path, theirs, monkeypatch):
    def flock(file, how, real=fcntl.flock):  # NFS passes on only the locks on regular files
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            real(file, how)

    def fsync(fd):
        monkeypatch.setattr(os, "fsync", lambda fd: None)
        started().save(f"{stem}{theirs}")

    stem = tmp_path / ("long" * 20)
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(os, "fsync", fsync)
    started([f32(8)]).save(f"{stem}0")
    assert value_in(f"{stem}0") == 8


@pytest.mark.parametrize(("answer", "fsyncs"), [(None, 0), (OSError(errno.ENOTSUP, ""), 1)])
def test_macos_is_asked_to_empty_the_drives_cache(answer, fsyncs):
    with (
        mock.patch.object(files, "sys", platform="darwin"),
        mock.patch.object(files, "fcntl") as control,
        mock.patch.object(files, "os") as system,
    ):
        control.fcntl.side_effect = answer
        files.sync_file(7)
    control.fcntl.assert_called_once_with(7, control.F_FULLFSYNC)
    assert system.fsync.call_count == fsyncs


# Nothing grows with a job's age


def test_the_staleness_histogram_has_few_keys_and_loses_no_count(path):
    server = started(expected_updates_per_round=2, repeats=True)
    for _ in range(2001):
        server.submit_update(0, [f32(1)], base_version=0)
    expected = dict.fromkeys(range(65), 2) | {128: 128, 256: 256, 512: 512, 1024: 974}
    assert server.stats().staleness_histogram == expected | {1024: 975}
    server.save(path)  # without the open round's one
    saved = gp.ParameterServer.load(path).stats()
    assert (saved.staleness_histogram, saved.staleness_sum) == (expected, 2 * sum(range(1000)))


def test_small_pushes_to_a_large_model_bring_a_checkpoint_by_their_number(path, monkeypatch):
    monkeypatch.setattr(journal, "_LEAST_ENTRIES", 100)
    server = started([f32(0), np.zeros(200_000, np.float32)], optimizer=COUNTING)
    with gp.serve(server, checkpoint=path), gp.ParameterServerClient(server, 0) as client:
        for _ in range(250):
            client.push_gradients({"0": f32(-1)})
            finish_checkpoints()
        assert 190 <= value_in(path, journal=False) <= 205
        assert value_in(path) == 250


def test_an_overflow_sets_the_last_good_checkpoint_aside_before_the_journal_grows_far(path, caplog):
    ones = np.ones(70_000, np.float32)
    server = started([ones], check_finite=False)
    server.save(path)
    path.chmod(0o600)
    with gp.serve(server, checkpoint=path):
        for _ in range(40):
            server.submit_update(0, [np.inf * ones])
            finish_checkpoints()
            assert sum(journal.segments_of(str(path)).values()) < 10 * ones.nbytes
    [good] = path.parent.glob("model.good.*")
    assert (value_in(good), good.stat().st_mode & 0o777) == (1, 0o600)
    assert repr(str(good)) in caplog.text
    assert gp.ParameterServer.load(path).current_round() == 40
