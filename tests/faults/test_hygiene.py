"""Forks, pickling, exits, and running out of things."""

import copy
import gc
import pickle
import resource
import threading

import numpy as np
import psutil
import pytest

import gradpool as gp
from support.processes import Script, ServerProcess
from support.servers import Rig, eventually, f32

SGD = gp.optim.SGD(1.0)


def test_a_forked_child_is_refused_what_it_inherits_and_cannot_disturb_the_parent():
    source = """
        server = gp.ParameterServer(optimizer=gp.optim.SGD(1.0), lost_after=0)
        ones = [np.ones(1 << 20, np.float32)]  # enough for the kernels' threads
        server.initialize(ones)
        endpoint = gp.serve(server)
        clients = [gp.ParameterServerClient(server, 0)] + [
            gp.ParameterServerClient(endpoint.address, node, transport=transport)
            for node, transport in [(1, "shm"), (2, "tcp")]
        ]
        clients[0].push_pull(ones)
        if os.fork() == 0:
            for call in [server.stats, endpoint.wait, *(c.pull_parameters for c in clients)]:
                try:
                    call()
                    sys.exit(f"{call} worked")
                except RuntimeError as error:
                    assert "fork" in str(error)
            for each in [*clients, endpoint]:
                each.close()
            with gp.ParameterServerClient(endpoint.address, 3) as own:
                own.push_pull(ones)
            sys.exit(0)
        assert os.wait()[1] == 0
        assert server.stats().active_workers == 3
        assert [client.push_pull(ones)["0"][0] for client in clients] == [-2, -3, -4]
    """
    with Script(source, env={"PYTHONWARNINGS": "ignore"}) as script:
        script.succeeds()


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.deepcopy])
def test_pickling_says_what_to_do_instead(rig, duplicate):
    server = rig.start()
    for thing in server, rig.client(), rig.enter_context(gp.serve(server)):
        with pytest.raises(TypeError, match="address"):
            duplicate(thing)


def test_the_interpreter_exits_cleanly_in_the_middle_of_training():
    source = """
        import threading
        server = gp.ParameterServer(optimizer=gp.optim.Adam())
        ones = [np.ones(1 << 19, np.float32)]
        server.initialize(ones)
        address = gp.serve(server).address

        def train(client):
            while True:
                client.push_pull(ones)

        for node, target, way in (0, server, "auto"), (1, address, "shm"), (2, address, "tcp"):
            client = gp.ParameterServerClient(target, node, transport=way)
            threading.Thread(target=train, args=[client], daemon=True).start()
        held = gp.ParameterServerClient(address).snapshot(min_version=20)
    """
    with Script(source) as script:
        script.succeeds()


def test_closing_gives_back_every_thread_descriptor_and_mapping(rig):
    def in_use():
        gc.collect()
        shared = [m for m in psutil.Process().memory_maps(False) if "memfd:gradpool" in m.path]
        return np.array([threading.active_count(), psutil.Process().num_fds(), len(shared)])

    def train():
        with Rig(rig.transport) as own:
            ones = [np.ones(100_000, np.float32)]
            own.start(ones, optimizer=SGD)
            for node in range(3):
                client = own.client(node)
                client.push_pull(ones)
                client.push_pull(client.gradient_arrays())
                client.snapshot()

    before = in_use()
    train()
    eventually(lambda: (in_use() <= before).all())


def test_a_server_out_of_memory_refuses_that_request_only(wired):
    process = wired.enter_context(ServerProcess(env={"GRADPOOL_NUM_THREADS": "1"}))
    ones = {"large": np.ones(1 << 23, np.float32), "small": f32(1)}
    client = wired.client_at(process.address, 0)
    client.initialize_parameters(ones)
    server = psutil.Process(process.pid)
    unlimited = server.rlimit(resource.RLIMIT_AS)
    server.rlimit(resource.RLIMIT_AS, (server.memory_info().vms + (8 << 20), unlimited[1]))

    with pytest.raises(MemoryError, match="server"):
        client.push_gradients(ones, optimizer=gp.optim.Adam())
    stats = client.get_server_stats()
    assert (stats.current_version, stats.total_pushes, stats.rejected_updates) == (0, 0, 1)
    assert client.pull_parameters()["large"].all()
    server.rlimit(resource.RLIMIT_AS, unlimited)
    assert not client.push_pull(ones, optimizer=SGD)["large"].any()


def test_a_server_out_of_descriptors_serves_those_it_has_and_recovers(wired):
    process = wired.enter_context(ServerProcess("--optimizer", "sgd", "--lr", 1))
    ones = {"w": np.ones(20_000, np.float32)}
    veteran, novice = wired.client_at(process.address, 0), wired.client_at(process.address, 1)
    veteran.initialize_parameters(ones)
    veteran.push_gradients(ones)
    server = psutil.Process(process.pid)
    limits = server.rlimit(resource.RLIMIT_NOFILE)
    server.rlimit(resource.RLIMIT_NOFILE, (4, limits[1]))

    with pytest.raises(gp.ServerUnavailableError):
        wired.client_at(process.address, connect_timeout=0.3)
    held = [veteran.snapshot() for _ in range(3) if veteran.push_pull(ones)]
    assert [snapshot["w"][0] for snapshot in held] == [-1, -2, -3]
    assert (novice.push_pull(ones)["w"] == -4).all()
    server.rlimit(resource.RLIMIT_NOFILE, limits)
    assert (wired.client_at(process.address, 2).push_pull(ones)["w"] == -5).all()


def test_a_client_out_of_descriptors_loses_nothing(wired):
    server = wired.start({"w": np.ones(20_000, np.float32)}, optimizer=SGD)
    source = """
        import resource
        client = gp.ParameterServerClient(sys.argv[1], 0, transport=sys.argv[2])
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        for step in range(3):
            assert (client.push_pull({"w": np.ones(20_000, np.float32)})["w"] == -step).all()
        assert (client.snapshot()["w"] == -2).all()
    """
    with Script(source, wired.target(), wired.transport) as script:
        script.succeeds()
    assert server.current_round() == 3
