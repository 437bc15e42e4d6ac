import resource
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import gradpool as gp
from support.processes import ServerProcess

WORKERS = 500


@pytest.fixture
def many_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_one_server_holds_500_workers_through_synchronous_rounds(many_descriptors, wired):
    process = wired.enter_context(
        ServerProcess("--workers", WORKERS, "--optimizer", "sgd", "--lr", WORKERS)
    )
    observer = wired.client_at(process.address)
    observer.initialize_parameters([np.zeros(WORKERS)])

    def work(node):
        client = wired.client_at(process.address, node, timeout=100, connect_timeout=100)
        own = [np.eye(1, WORKERS, node)[0]]
        for step in range(1, 5):
            np.testing.assert_allclose(client.push_pull(own)["0"], -step, rtol=1e-12)

    with ThreadPoolExecutor(WORKERS) as threads:
        list(threads.map(work, range(WORKERS)))
    stats = observer.get_server_stats()
    assert (stats.active_workers, stats.total_pushes) == (WORKERS, 4 * WORKERS)
    assert (stats.current_version, stats.rejected_updates) == (4, 0)


def test_a_running_sum_decodes_one_compressed_push_at_a_time(rig):
    workers, ones = 12, [np.ones(1 << 19, np.float32)]
    server = rig.start(ones, num_nodes=workers + 1, optimizer=gp.optim.SGD(), deterministic=False)
    clients = [rig.client(node, compression="int8") for node in range(workers)]
    for client in clients:
        client.pull_parameters()

    def push_all():  # with the server held up, as during a long commit
        pushes = [rig.background(client.push_gradients, ones) for client in clients]
        wait(pushes, 0.5)
        return pushes

    for each in server._coordinator.read(push_all):
        each.result()
    # The model, the sum, one decoded push and the payloads; not a decoded push for each worker.
    assert server.stats().memory_usage_mb < 2 + 2 + 2 + workers * 0.51 + 1
