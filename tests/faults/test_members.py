"""Who a round waits for, and what its callers are told when a worker goes."""

import contextlib
import signal

import numpy as np
import psutil
import pytest

import gradpool as gp
from gradpool._base import limits
from support.processes import Script
from support.proxy import DOWN, UP
from support.servers import eventually, f32, impatient

MODEL = {"w": f32(0)}
SGD = gp.optim.SGD(1.0)


def grad(value):
    return {"w": f32(value)}


def crash(client):
    with contextlib.suppress(ZeroDivisionError), client:
        raise ZeroDivisionError


def state(server, node):
    return next(each.state for each in server.stats().workers if each.worker_id == node)


def waiting(rig, client, value):
    """A push_pull that has been accepted and waits for its round."""
    before = rig.server.stats().total_pushes
    future = rig.background(client.push_pull, grad(value))
    eventually(lambda: rig.server.stats().total_pushes > before)
    return future


def test_a_leave_closes_the_round_and_a_contribution_rejoins(rig):
    server = rig.start(MODEL, num_nodes=2, optimizer=SGD)
    stays, goes = rig.client(0), rig.client(1)
    pulled = waiting(rig, stays, 1)
    goes.leave()
    assert pulled.result()["w"] == -1
    assert stays.push_pull(grad(1))["w"] == -2
    assert goes.push_gradients(grad(4)) == 3
    assert stays.push_pull(grad(2))["w"] == -5
    assert server.stats().waiting_for == [0, 1]


def test_a_closed_client_is_still_waited_for_and_its_contribution_stays(rig):
    server = rig.start(MODEL, num_nodes=2, optimizer=SGD, lost_after=0)
    with rig.client(1) as closes:
        closes.push_gradients(grad(4))
    stays = rig.client(0)
    assert stays.push_pull(grad(2))["w"] == -3
    with impatient(stays, timeout=0.2), pytest.raises(gp.TimeoutError):
        stays.push_pull(grad(2))
    assert server.stats().waiting_for == [1]
    assert state(server, 1) == "disconnected"


def test_a_loss_is_named_and_the_round_stays_open_for_a_return(rig):
    server = rig.start(MODEL, num_nodes=3, optimizer=SGD, lost_after=0.05)
    first, second, dies = (rig.client(node) for node in range(3))
    waits = [waiting(rig, first, 1), waiting(rig, second, 2)]
    crash(dies)
    for wait in waits:
        with pytest.raises(gp.WorkerLostError, match="worker 2") as caught:
            wait.result()
        assert caught.value.worker_ids == [2]
    assert server.stats().waiting_for == [2]
    rig.client(2).push_gradients(grad(6))
    assert first.pull_parameters()["w"] == -3


def test_a_lost_workers_accepted_contribution_still_counts(rig):
    server = rig.start(MODEL, num_nodes=2, optimizer=SGD, lost_after=0)
    dies, stays = rig.client(0), rig.client(1)
    dies.push_gradients(grad(4))
    crash(dies)
    eventually(lambda: state(server, 0) == "lost")
    assert stays.push_pull(grad(2))["w"] == -3
    with pytest.raises(gp.WorkerLostError):
        stays.push_pull(grad(2))


def test_a_minimum_lets_rounds_close_short_after_a_loss_but_never_below_it(rig):
    rig.start(MODEL, num_nodes=3, min_updates_per_round=2, optimizer=SGD, lost_after=0)
    clients = [rig.client(node) for node in range(3)]
    waits = [waiting(rig, clients[0], 1), waiting(rig, clients[1], 3)]
    crash(clients[2])
    assert [wait.result()["w"] for wait in waits] == [-2, -2]
    crash(clients[1])
    with pytest.raises(gp.WorkerLostError) as caught:
        clients[0].push_pull(grad(1))
    assert caught.value.worker_ids == [1, 2]


def test_elastic_rounds_take_whoever_is_there(rig):
    server = rig.start(MODEL, expected_updates_per_round="all", optimizer=SGD, lost_after=0)
    first = rig.client(7)
    assert first.push_pull(grad(1))["w"] == -1
    second, third = rig.client(2**63 - 1), rig.client(0)
    rig.client()  # an observer is no member
    waits = [waiting(rig, first, 1), waiting(rig, second, 3)]
    assert server.stats().waiting_for == [0]
    crash(third)
    assert [wait.result()["w"] for wait in waits] == [-3, -3]
    second.leave()
    assert first.push_pull(grad(1))["w"] == -4


def test_the_round_timeout_closes_short_only_with_a_minimum(rig):
    rig.start(MODEL, num_nodes=3, min_updates_per_round=1, round_timeout=0.05, optimizer=SGD)
    assert rig.client(0).push_pull(grad(1))["w"] == -1

    rig.start(MODEL, num_nodes=3, round_timeout=0.05, optimizer=SGD)
    early = rig.client(0)
    with pytest.raises(gp.TimeoutError, match="workers 1, 2"):
        early.push_pull(grad(3))
    for node in 1, 2:
        rig.client(node).push_gradients(grad(3))
    assert early.pull_parameters()["w"] == -3


def test_a_newer_client_takes_over_an_id(rig):
    server = rig.start(MODEL, num_nodes=2, optimizer=SGD, lost_after=0)
    older = rig.client(0)
    older.push_gradients(grad(2))
    newer, other = rig.client(0), rig.client(1)
    with pytest.raises(gp.DuplicateUpdateError):
        newer.push_gradients(grad(100))
    assert other.push_pull(grad(4))["w"] == -3
    with pytest.raises(gp.GradpoolError, match="taken over"):
        older.push_gradients(grad(100))
    older.leave()
    crash(older)
    pulled = waiting(rig, other, 1)
    assert newer.push_pull(grad(1))["w"] == pulled.result()["w"] == -4
    assert server.stats().active_workers == 2


def test_a_reconnect_neither_takes_an_id_back_nor_undoes_a_leave(wired):
    server = wired.start(MODEL, num_nodes=2, optimizer=SGD)
    proxy = wired.proxy()
    older, left = wired.client_at(proxy.address, 0), wired.client_at(proxy.address, 1)
    wired.client(0)
    left.leave()
    with pytest.raises(gp.NonFiniteError):
        left.push_gradients(grad(np.nan))
    proxy.drop()
    with pytest.raises(gp.GradpoolError, match="taken over"):
        older.push_gradients(grad(1))
    assert left.get_server_stats().waiting_for == [0]

    proxy.cut(DOWN, 0)
    left.push_gradients(grad(1))
    assert state(server, 1) == "connected"


def test_a_killed_worker_is_lost_though_its_forked_loaders_live_on(wired):
    wired.start(MODEL, num_nodes=2, optimizer=SGD, lost_after=0.05)
    source = """
        client = gp.ParameterServerClient(sys.argv[1], 1, transport=sys.argv[2])
        if os.fork() == 0:
            print(os.getpid())
        time.sleep(100)
    """
    worker = wired.enter_context(Script(source, wired.target(), wired.transport))
    loader = psutil.Process(int(worker.read_line()))
    wired.callback(loader.kill)
    wait = waiting(wired, wired.client(0), 1)
    worker.kill()
    with pytest.raises(gp.WorkerLostError, match="worker 1"):
        wait.result()
    assert loader.status() != psutil.STATUS_ZOMBIE


def test_a_worker_that_holds_the_gil_or_is_suspended_is_not_lost(wired):
    wired.start(MODEL, num_nodes=2, optimizer=SGD, lost_after=0)
    source = """
        import ctypes
        with gp.ParameterServerClient(sys.argv[1], 1, transport=sys.argv[2]) as client:
            print("computing")
            ctypes.PyDLL(None).sleep(1)  # which keeps the GIL
            client.push_gradients({"w": np.float32([3])})
    """
    worker = wired.enter_context(Script(source, wired.target(), wired.transport))
    worker.expect("computing")
    worker.process.send_signal(signal.SIGSTOP)
    client = wired.client(0)
    client.push_gradients(grad(1))
    with impatient(client, timeout=0.7), pytest.raises(gp.TimeoutError):
        client.pull_parameters()
    worker.process.send_signal(signal.SIGCONT)
    worker.succeeds()
    assert client.pull_parameters()["w"] == -2


tcp_only = pytest.mark.parametrize("wired", ["tcp"], indirect=True)


def stall_upload(rig, node, gradients, after):
    proxy = rig.proxy()
    client = rig.client_at(proxy.address, node)
    client.pull_parameters()
    proxy.stall(UP, after)
    push = rig.background(client.push_gradients, gradients)
    assert proxy.fired.wait(30)
    return proxy, push


@tcp_only
@pytest.mark.parametrize("deterministic", [True, False])
def test_half_an_upload_never_counts(wired, deterministic):
    ones = {"w": np.ones(1 << 19, np.float32)}
    server = wired.start(ones, num_nodes=2, optimizer=SGD, deterministic=deterministic)
    proxy = wired.proxy()
    dies = wired.client_at(proxy.address, 0)
    proxy.refusing = True
    proxy.cut(UP, 1 << 20)
    with impatient(dies, connect_timeout=0.1), pytest.raises(gp.ServerUnavailableError):
        dies.push_gradients({"w": 100 * ones["w"]})
    assert server.stats().total_pushes == 0
    wired.client(0).push_gradients(ones)
    assert not wired.client(1).push_pull(ones)["w"].any()


@tcp_only
def test_stalled_senders_hold_up_nobody(wired, monkeypatch):
    monkeypatch.setattr("gradpool._server.net.transfers._BUDGET_BYTES", 1)
    ones = {"w": np.ones(1 << 19, np.float32)}
    server = wired.start(ones, optimizer=SGD)
    stalled = [stall_upload(wired, node, ones, 1000) for node in range(3)]
    assert not wired.client(9, timeout=20).push_pull(ones)["w"].any()
    for proxy, push in stalled:
        proxy.resume()
        push.result()
    assert (server.snapshot()["w"] == -3).all()


@tcp_only
def test_a_stalled_sender_is_dropped_at_a_deadline(wired, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.5)
    server = wired.start(MODEL, optimizer=SGD)
    _, push = stall_upload(wired, 0, grad(1), 30)
    assert push.result() == 1  # on its next connection
    assert server.snapshot()["w"] == -1


def test_a_reader_that_never_drains_holds_up_nobody(wired):
    ones = {"w": np.ones(1 << 22, np.float32)}  # more than the sockets' buffers hold
    wired.start(ones, optimizer=SGD)
    proxy = wired.proxy()
    reader, writer = wired.client_at(proxy.address), wired.client(0)
    reader.pull_parameters()
    proxy.stall(DOWN, 10)
    pulled = wired.background(reader.pull_parameters)
    assert proxy.fired.wait(30)
    for step in range(4):
        assert (writer.push_pull(ones)["w"] == -step).all()
    proxy.resume()
    assert (pulled.result()["w"] == 1).all()
