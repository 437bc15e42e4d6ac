"""Servers that restart, die or freeze, and the snapshots that outlive them."""

import os
import signal
import time

import numpy as np
import psutil
import pytest

import gradpool as gp
from support.processes import Script, ServerProcess
from support.servers import eventually, impatient

SGD = gp.optim.SGD(1.0)


def full(value):
    return {"w": np.full(20_000, value, np.float32)}  # large enough to be leased


def serving(model=None, address="127.0.0.1:0", **settings):
    server = gp.ParameterServer(optimizer=SGD, **settings)
    if model is not None:
        server.initialize(model)
    return server, gp.serve(server, address)


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.push_gradients(full(1)),
        lambda client: client.push_pull(full(1)),
        lambda client: client.submit_update(full(1)),
        lambda client: client.snapshot(),
        lambda client: client.get_server_stats(),
    ],
    ids=["push", "push_pull", "submit", "snapshot", "stats"],
)
def test_a_restart_is_reported_once_with_the_call_unapplied_and_the_base_forgotten(wired, call):
    with serving(full(0))[1] as endpoint:
        client = wired.client_at(endpoint.address, 0)
        client.push_pull(full(1))
    server, endpoint = serving(full(7), endpoint.address, staleness=gp.Staleness(5))
    with endpoint:
        with pytest.raises(gp.ServerRestartedError):
            call(client)
        assert server.stats().total_pushes == 0
        with pytest.raises(gp.StaleUpdateError, match="no base version"):
            client.push_gradients(full(1))
        client.pull_parameters()
        assert (client.push_pull(full(1))["w"] == 6).all()


def test_a_server_that_returns_empty_can_be_given_another_model(wired):
    with serving(full(0))[1] as endpoint:
        client = wired.client_at(endpoint.address, 0)
        client.push_pull(client.gradient_arrays())
    with serving(None, endpoint.address)[1]:
        with pytest.raises(gp.ServerRestartedError):
            client.pull_parameters()
        with pytest.raises(gp.NotInitializedError):
            client.pull_parameters()
        assert client.initialize_parameters({"v": np.ones(3)})
        client.gradient_arrays()["v"][:] = 3
        assert client.push_pull(client.gradient_arrays())["v"].tolist() == [-2, -2, -2]


@pytest.mark.parametrize("order", [1, -1])
def test_a_takeover_outlasts_a_restart_whoever_returns_first(wired, order):
    with serving(full(0))[1] as endpoint:
        older, newer = clients = [wired.client_at(endpoint.address, 0) for _ in range(2)]
    with serving(full(0), endpoint.address)[1]:
        for client in clients[::order]:
            with pytest.raises(gp.ServerRestartedError):
                client.pull_parameters()
        with pytest.raises(gp.GradpoolError, match="taken over"):
            older.push_gradients(full(1))
        assert newer.push_gradients(full(1)) == 1


def test_the_same_server_on_a_new_endpoint_is_no_restart(wired):
    server, endpoint = serving(full(0), num_nodes=2, lost_after=60)
    with endpoint:
        pulled = wired.background(wired.client_at(endpoint.address, 0).push_pull, full(2))
        eventually(server.pending_updates_count)
    with gp.serve(server, endpoint.address):
        wired.client_at(endpoint.address, 1).push_gradients(full(4))
        assert (pulled.result()["w"] == -3).all()


def test_a_killed_server_ends_waits_spares_snapshots_and_leaves_nothing_behind(wired, tmp_path):
    flags = ["--workers", 2, "--optimizer", "sgd"]
    process = wired.enter_context(ServerProcess(*flags, env={"TMPDIR": str(tmp_path)}))
    client = wired.client_at(process.address, 0)
    client.initialize_parameters(full(5))
    snapshot = client.snapshot()
    client.push_gradients(full(1))
    server = psutil.Process(process.pid)
    assert all(each.laddr[:1] in ("", "@") for each in server.net_connections("unix"))
    assert not [each for each in server.memory_maps() if each.path.startswith("/dev/shm")]

    with impatient(client, connect_timeout=0.2):
        pulled = wired.background(client.pull_parameters)
        process.kill()
        with pytest.raises(gp.ServerUnavailableError, match=process.address):
            pulled.result()
    assert (snapshot["w"] == 5).all()
    assert not os.listdir(tmp_path)
    with serving(full(9), process.address)[1]:  # the port is free at once
        with pytest.raises(gp.ServerRestartedError):
            client.pull_parameters()
        assert (client.pull_parameters()["w"] == 9).all()
    assert (snapshot["w"] == 5).all()


def test_a_frozen_server_gives_errors_by_the_deadline_and_never_reads_later_edits(wired):
    process = wired.enter_context(ServerProcess("--optimizer", "sgd", "--lr", 1))
    observer = wired.client_at(process.address)
    observer.initialize_parameters(full(0))
    client = wired.client_at(process.address, 0)
    gradients = client.gradient_arrays()
    gradients["w"][:] = 1
    process.process.send_signal(signal.SIGSTOP)
    eventually(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)

    began = time.monotonic()
    with impatient(client, timeout=0.2), pytest.raises(gp.TimeoutError):
        client.push_gradients(gradients)
    with pytest.raises(gp.ServerUnavailableError):
        wired.client_at(process.address, connect_timeout=0.2)
    client.close()
    assert time.monotonic() - began < 10
    gradients["w"][:] = 1000
    process.process.send_signal(signal.SIGCONT)
    assert (observer.pull_parameters(min_version=1)["w"] == -1).all()


@pytest.mark.parametrize("end", ["cut", "close"])
def test_a_snapshot_outlives_its_connection_while_the_server_steps_on(wired, end, monkeypatch):
    monkeypatch.setattr("gradpool._server.runner._IDLE_SECONDS", 0)  # trims at every step
    server = wired.start(full(5), optimizer=SGD)
    proxy = wired.proxy()
    reader, writer = wired.client_at(proxy.address, 1), wired.client(0)
    array = reader.snapshot()["w"]
    proxy.drop() if end == "cut" else reader.close()
    eventually(lambda: server.stats().active_workers == 1)
    for _ in range(8):
        writer.push_pull(full(1))
    assert (array == 5).all()


def test_a_forked_childs_snapshot_outlives_the_parents(rig):
    source = """
        server = gp.ParameterServer(optimizer=gp.optim.SGD(1.0))
        ones = {"w": np.ones(20_000, np.float32)}
        server.initialize(ones)
        with gp.serve(server) as endpoint:
            target = [server] if sys.argv[1] == "local" else [endpoint.address]
            transport = sys.argv[1].replace("local", "auto")
            client = gp.ParameterServerClient(target, 0, transport=transport)
            snapshot = client.snapshot()
            stepped, tell = os.pipe()
            if os.fork() == 0:
                os.read(stepped, 1)
                os._exit(0 if (snapshot["w"] == 1).all() else 1)
            del snapshot
            for _ in range(8):
                client.push_pull(ones)
            os.write(tell, b".")
            assert os.wait()[1] == 0
    """
    with Script(source, rig.transport, env={"PYTHONWARNINGS": "ignore"}) as script:
        script.succeeds()
