"""Ctrl-C and signal handlers, at any moment of a call."""

import contextlib
import functools
import itertools
import signal
import sys
import threading
import time

import numpy as np
import pytest

import gradpool as gp
from support.servers import eventually, f32

SGD = gp.optim.SGD(1.0)


def ctrl_c():
    raise KeyboardInterrupt


def interrupted(point, call, handler=ctrl_c):
    """Runs a signal handler at the nth place where Python could. Returns whether it came."""
    points, came = itertools.count(), []

    def profile(frame, event, _):
        # The threading module cannot survive this everywhere, and generators are also resumed to
        # be closed, where no signal is looked for.
        ours = "gradpool" in frame.f_globals["__name__"] and not frame.f_code.co_flags & 0x20
        if ours and event in ("call", "c_return") and next(points) == point:
            handler()
            came.append(True)

    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    assert came or next(points) <= point, "the interrupt was swallowed"
    return bool(came)


@contextlib.contextmanager
def signal_when(condition, handler):
    """Runs a signal handler on the main thread once the condition holds."""
    main = threading.get_ident()

    def send():
        eventually(condition)
        signal.pthread_kill(main, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, lambda *_: handler())
    sender = threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("compression", [None, gp.TopK(0.5)], ids=str)
def test_a_push_pull_interrupted_anywhere_counts_once_or_not_at_all(rig, compression):
    size = 20_000  # large enough for pooled staging and leases
    server = rig.start({"w": np.zeros(size, np.float32)}, optimizer=SGD)
    client = rig.client(0, compression=compression)
    ones, zeros = {"w": np.ones(size, np.float32)}, {"w": np.zeros(size, np.float32)}
    expected = 0
    for point in itertools.count():
        client.pull_parameters()
        before = server.get_update_count(0)
        came = interrupted(point, lambda: client.push_pull(ones))
        pulled = client.push_pull(zeros)  # carries what top-k still owes
        expected -= server.get_update_count(0) - before - 1
        assert (pulled["w"] == expected).all(), point
        assert (
            server.current_round() == server.stats().current_version == server.get_update_count(0)
        )
        if not came:
            break
    assert point > 30


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("last", [False, True])
def test_a_submission_interrupted_anywhere_counts_once_or_not_at_all(deterministic, last):
    for point in itertools.count():
        server = gp.ParameterServer(num_nodes=2, deterministic=deterministic)
        server.initialize([f32(0)])
        if last:
            server.submit_update(1, [f32(8)])
        came = interrupted(point, lambda server=server: server.submit_update(0, [f32(2)]))
        if not server.get_update_count(0):
            server.submit_update(0, [f32(2)])
        if not last:
            server.submit_update(1, [f32(8)])
        stats = server.stats()
        assert (stats.current_version, stats.total_pushes, stats.pending_updates) == (1, 2, 0)
        assert (server.snapshot().version, server.snapshot()["0"][0]) == (1, 5), point
        if not came:
            break
    assert point > 30


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("nodes", [2, 3])
@pytest.mark.parametrize("action", ["leave", "force", "submit", "save"])
def test_a_handler_that_uses_the_server_anywhere_in_a_submission_makes_nothing_count_twice(
    deterministic, nodes, action, tmp_path
):
    """Each node has an element of its own, so the model shows who was in the last round."""
    for point in itertools.count():
        server = gp.ParameterServer(num_nodes=nodes, deterministic=deterministic)
        server.initialize([f32(0, 0, 0)])
        other, rounds = gp.ParameterServerClient(server, nodes - 1), []

        def handler(server=server, other=other):
            if action == "save":
                server.save(tmp_path / "saved")
                saved = gp.ParameterServer.load(tmp_path / "saved")
                assert saved.stats().total_pushes == 2 * saved.current_round()
            elif action == "submit":
                with contextlib.suppress(RuntimeError, ValueError, gp.DuplicateUpdateError):
                    server.submit_update(nodes - 1, [np.eye(3, dtype="f")[nodes - 1]])
            else:
                other.leave() if action == "leave" else server.force_aggregation()

        with other, server.watch_rounds(rounds.append):
            server.submit_update(1, [f32(0, 1, 0)])
            came = interrupted(point, lambda s=server: s.submit_update(0, [f32(1, 0, 0)]), handler)
            server.force_aggregation()
        members = [
            [c.node_id for c in r.contributions if not c.refused] for r in rounds if r.version
        ]
        assert sum(each.count(0) for each in members) == 1, point
        assert len(members) == server.current_round()
        assert sum(map(len, members)) == server.stats().total_pushes
        expected = np.eye(3)[members[-1]].mean(axis=0)
        np.testing.assert_allclose(server.snapshot()["0"], expected, rtol=1e-6, err_msg=str(point))
        if not came:
            break
    assert point > 30


@pytest.mark.parametrize("shards", [1, 2])
def test_ctrl_c_ends_a_wait_within_a_second_and_the_client_works_on(rig, shards):
    servers = [rig.start(num_nodes=2, optimizer=SGD) for _ in range(shards)]
    client, other = rig.client(0, shards=servers), rig.client(1, shards=servers)
    client.initialize_parameters([f32(0, 0)])
    gradients, raised = [f32(2, 2)], []

    def ctrl_c():
        raised.append(time.monotonic())
        raise KeyboardInterrupt

    with (
        signal_when(lambda: all(server.pending_updates_count() for server in servers), ctrl_c),
        pytest.raises(KeyboardInterrupt),
    ):
        client.push_pull(gradients)
    assert time.monotonic() - raised[0] < 1
    gradients[0][:] = 1000
    other.push_gradients([f32(4, 4)])
    assert client.pull_parameters()["0"].tolist() == [-3, -3]


@pytest.mark.parametrize("wait", ["connect", "endpoint"])
def test_ctrl_c_ends_the_other_waits(wait):
    with gp.serve(gp.ParameterServer()) as endpoint:
        if wait == "connect":
            endpoint.close()
        began = time.monotonic()
        with (
            signal_when(lambda: time.monotonic() > began + 0.2, ctrl_c),
            pytest.raises(KeyboardInterrupt),
        ):
            gp.ParameterServerClient(endpoint.address) if wait == "connect" else endpoint.wait()
        assert time.monotonic() - began < 10


@pytest.mark.parametrize("shards", [1, 2])
def test_a_signal_handler_can_leave_and_close_during_a_wait(rig, shards):
    servers = [rig.start(num_nodes=2) for _ in range(shards)]
    client = rig.client(0, shards=servers)
    client.initialize_parameters([f32(0, 0)])

    def preempted():
        client.leave()
        client.close()

    began = time.monotonic()
    with (
        signal_when(lambda: time.monotonic() > began + 0.2, preempted),
        pytest.raises(RuntimeError),
    ):
        client.pull_parameters(min_version=1)
    assert [server.stats().waiting_for for server in servers] == [[1]] * shards


@pytest.mark.parametrize("num_nodes", [1, 2])
@pytest.mark.parametrize("handler", ["raises", "saves"])
def test_a_journal_agrees_with_its_server_wherever_a_submission_is_interrupted(
    handler, num_nodes, tmp_path
):
    def seen(server):
        stats = server.stats()
        return stats.current_version, stats.pending_updates, server.snapshot()["0"]

    server, path = gp.ParameterServer(num_nodes=num_nodes), tmp_path / "model"
    server.initialize([f32(0)])
    handle = ctrl_c if handler == "raises" else lambda: server.save(path)
    with gp.serve(server, checkpoint=path, journal=True):
        for point in itertools.count():
            submit = functools.partial(server.submit_update, 0, [f32(point)])
            if not interrupted(point, submit, handle):
                break
            assert seen(gp.ParameterServer.load(path)) == seen(server), point
            server.force_aggregation()
    assert point > 50
