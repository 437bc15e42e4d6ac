"""What a save costs in memory."""

import math
import os
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradpool as gp
from gradpool._server.storage import checkpoint, memory
from support.processes import Script
from support.servers import assert_same_bits, eventually

ONES = {"w": np.ones(1_000_000, np.float32)}
STATE_BYTES = 2 * ONES["w"].nbytes  # Adam's


def test_spare_memory_is_the_least_that_any_limit_leaves(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    assert memory.spare_bytes() == math.inf
    (tmp_path / "meminfo").write_text(
        "MemTotal:  9000 kB\nMemFree:  1 kB\nMemAvailable:   8000 kB\n"
    )
    assert memory.spare_bytes() == 8000 * 1024
    monkeypatch.setattr(memory.cgroups, "spare_memory", lambda _: [2**40, 800])
    assert memory.spare_bytes() == 800


@pytest.fixture
def trained():
    """A server with Adam's state, while NumPy's allocations are traced."""
    server = gp.ParameterServer(optimizer=gp.optim.Adam())
    server.initialize(ONES)
    push(server, 0)
    tracemalloc.start()
    yield server
    tracemalloc.stop()


@pytest.fixture
def copies(monkeypatch):
    """How many copies of the optimizer state were alive as each was made. They are not traced."""
    copy, made, alive = checkpoint._copies, [], []

    def counted(arrays):
        made.append(weakref.ref((result := copy(arrays))[0]))
        alive.append(sum(each() is not None for each in made))
        return result

    monkeypatch.setattr(checkpoint, "_copies", counted)
    return alive


@pytest.fixture
def slow_disk(monkeypatch):
    """Two events: one set when a sync begins, and one that lets syncs end."""
    syncing, go_on = threading.Event(), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: syncing.set() or go_on.wait(60))
    yield syncing, go_on
    go_on.set()


def push(server, node):
    with gp.ParameterServerClient(server, node) as client:
        return client.push_gradients(ONES)


def test_with_memory_short_a_save_copies_nothing_and_training_goes_on_during_its_sync(
    trained, slow_disk, copies, tmp_path, monkeypatch
):
    monkeypatch.setattr(memory, "spare_bytes", lambda: STATE_BYTES)
    with ThreadPoolExecutor() as pool:
        saving = pool.submit(trained.save, tmp_path / "model")
        assert slow_disk[0].wait(60)
        assert push(trained, 0) == 2
        slow_disk[1].set()
        saving.result()
    assert not copies and tracemalloc.get_traced_memory()[1] < STATE_BYTES / 2
    resumed = gp.ParameterServer.load(tmp_path / "model")
    assert push(resumed, 0) == 2
    assert_same_bits(resumed.snapshot(), trained.snapshot())


def test_saves_behind_a_slow_disk_do_not_queue_up_with_a_copy_each(
    trained, slow_disk, copies, tmp_path
):
    path = tmp_path / "model"
    slow_disk[1].set()
    endpoint = gp.serve(trained, checkpoint=path, checkpoint_every=1, journal=False)
    for event in slow_disk:
        event.clear()
    with ThreadPoolExecutor(16) as pool, endpoint:
        calls = [pool.submit(push, trained, 0)]
        assert slow_disk[0].wait(60)
        calls += [pool.submit(trained.save, tmp_path / f"copy{n}") for n in range(4)]
        calls += [pool.submit(push, trained, node) for node in range(1, 9)]
        eventually(lambda: trained.current_round() == 10)
        slow_disk[1].set()
        for call in calls:
            call.result()
        assert gp.ParameterServer.load(path).current_round() == 10
    assert set(copies) == {1}


def test_a_server_with_just_the_memory_to_train_saves_as_it_goes_and_at_the_end(tmp_path):
    source = """
        import psutil, resource
        ones = [np.ones(10_000_000, np.float32)]  # 40 MB, so 80 MB of state
        server = gp.ParameterServer(optimizer=gp.optim.Adam())
        server.initialize(ones)
        client = gp.ParameterServerClient(server, 0)
        with gp.serve(server, checkpoint=sys.argv[1], checkpoint_every=3, journal=False):
            client.push_gradients(ones), client.push_gradients(ones)
            most = psutil.Process().memory_info().vms + 30_000_000
            resource.setrlimit(resource.RLIMIT_AS, (most, most))
            client.push_gradients(ones), client.push_gradients(ones)
            os.link(sys.argv[1], sys.argv[2])
    """
    with Script(source, tmp_path / "last", tmp_path / "periodic") as script:
        script.succeeds()
    saved = [gp.ParameterServer.load(tmp_path / name) for name in ("periodic", "last")]
    assert [server.current_round() for server in saved] == [3, 4]
