"""A kill or a power cut at every boundary between a journal's writes, syncs and renames.

The reference is a server with no files at all, which is given the same calls and never stops.
"""

import contextlib

import ml_dtypes
import numpy as np
import pytest

import gradpool as gp
from gradpool._server.storage import journal
from support.disk import Disk, contents, finish_checkpoints, restore

ADAM = gp.optim.Adam(0.1)
SETTINGS = {
    "asynchronous": {"optimizer": ADAM, "staleness": gp.Staleness(None, 0.7), "clip_grad_norm": 1},
    "synchronous": {"num_nodes": 3, "optimizer": ADAM},
    "summed": {"num_nodes": 3, "optimizer": ADAM, "deterministic": False},
    "median": {"num_nodes": 3, "optimizer": ADAM, "strategy": gp.AveragingStrategy.median()},
    "repeats": {"expected_updates_per_round": 4, "optimizer": ADAM, "repeats": True},
}


def values(seed):
    generator = np.random.default_rng(seed)
    return {
        "w": generator.normal(size=(5, 60)).astype(np.float32),
        "half": generator.normal(size=9).astype(ml_dtypes.bfloat16),
        "count": np.array([seed]),
    }


def initialize(server, path):
    with gp.ParameterServerClient(server) as client:
        client.initialize_parameters(values(0))


def push(seed, node, names=("w", "half", "count"), compression=None, **options):
    def call(server, path):
        with gp.ParameterServerClient(server, node, compression=compression) as client:
            gradients = {name: values(seed)[name] for name in names}
            client.push_gradients(gradients, base_version=0, **options)

    return call


def submit(seed, node):
    return lambda server, path: server.submit_update(node, values(seed), base_version=0)


def force(server, path):
    server.force_aggregation()


def save(server, path):
    if path is not None:
        server.save(path)


CALLS = [
    initialize,
    lambda server, path: server.set_node_weight(1, 0.3),
    push(1, 2),
    push(2, 1, ["half"]),
    save,  # in the middle of a round
    push(3, 0, compression="int8", optimizer=gp.optim.Adam(0.5)),
    force,
    submit(4, 1),
    submit(5, 0),
    force,
    push(6, 0, weight=2.5),
    push(7, 1),
    push(8, 2),
    push(9, 1),  # which leaves a round open
]


def seen(server):
    """What clients can see of a server."""
    stats = server.stats()
    model = server.get_global_parameters() if stats.num_parameters else []
    updates = {worker.worker_id: worker.updates for worker in stats.workers if worker.updates}
    counts = stats.current_version, stats.pending_updates, stats.total_pushes
    return counts, updates, stats.staleness_histogram, [array.tobytes() for array in model]


class Reference:
    def __init__(self, settings):
        server = gp.ParameterServer(**settings)
        self.after = [seen(server)]  # by the number of calls
        for call in CALLS:
            call(server, None)
            self.after.append(seen(server))
        server.force_aggregation()
        self.end = seen(server)

    def check(self, path, acknowledged):
        """The files hold each acknowledged call, perhaps the next, and lead to the same end."""
        server = gp.ParameterServer.load(path)
        done = acknowledged + (seen(server) != self.after[acknowledged])
        assert seen(server) == self.after[done]
        for call in CALLS[done:]:
            call(server, None)
        server.force_aggregation()
        assert seen(server) == self.end


@pytest.fixture(autouse=True)
def _frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(journal, "_LEAST_BYTES", 0)
    monkeypatch.setattr(journal, "_CHECKPOINT_SIZES", 1)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("checkpoints", ["between calls", "beside calls"])
def test_no_crash_loses_an_acknowledged_call_or_changes_a_bit(name, checkpoints, tmp_path):
    reference, server = Reference(SETTINGS[name]), gp.ParameterServer(**SETTINGS[name])
    path = restore({}, tmp_path / "live") / "model"
    with Disk(path.parent) as disk:
        disk.progress = -1
        with gp.serve(server, checkpoint=path, journal=True):
            for disk.progress, call in enumerate(CALLS):
                disk.note()
                call(server, path)
                if checkpoints == "between calls":
                    finish_checkpoints()
            disk.progress = len(CALLS)

    changing = {n for n in range(len(CALLS)) if reference.after[n] != reference.after[n + 1]}
    assert changing <= {acknowledged for _, acknowledged in disk.crashes}
    if checkpoints == "between calls":  # a late one stands for two, which leaves fewer crashes
        assert len(disk.crashes) > 100
    for files, acknowledged in disk.crashes:
        if acknowledged >= 0 or "model" in files:
            reference.check(restore(files, tmp_path / "crashed") / "model", max(acknowledged, 0))


@pytest.mark.parametrize("name", ["asynchronous", "summed"])
@pytest.mark.parametrize("stop", ["killed", "killed in a write", "closed"])
@pytest.mark.parametrize("calls", [0, 4, 10])
def test_no_crash_during_a_restart_loses_anything_either(name, stop, calls, tmp_path):
    reference, server = Reference(SETTINGS[name]), gp.ParameterServer(**SETTINGS[name])
    path = restore({}, tmp_path / "first") / "model"
    with Disk(path.parent) as first, contextlib.ExitStack() as serving:
        serving.enter_context(gp.serve(server, checkpoint=path, journal=True))
        for call in CALLS[:calls]:
            call(server, path)
        if stop == "closed":
            serving.close()
        files = first.after_a_power_cut()
    if stop == "killed in a write":
        segments = [name for name in files if name.rpartition(".")[2].isdigit()]
        last = max(segments, key=lambda name: int(name.rpartition(".")[2]))
        files[last] += files[last][24:100]

    path = restore(files, tmp_path / "second") / "model"
    with Disk(path.parent) as disk:
        disk.progress = calls
        server = gp.ParameterServer.load(path)
        assert contents(path.parent) == files
        with gp.serve(server, checkpoint=path, journal=True):
            CALLS[calls](server, path)
            disk.progress += 1
    for files, acknowledged in disk.crashes:
        reference.check(restore(files, tmp_path / "crashed") / "model", acknowledged)


def test_what_a_restart_has_shown_survives_a_power_cut_though_the_killed_server_never_synced_it(
    tmp_path,
):
    settings, path = SETTINGS["asynchronous"], restore({}, tmp_path / "first") / "model"
    server = gp.ParameterServer(**settings)
    initialize(server, None)
    CALLS[1](server, None)
    with gp.serve(server, checkpoint=path, journal=True):
        synced = contents(path.parent)
        CALLS[2](server, None)
        cached = contents(path.parent)

    path = restore(cached, tmp_path / "second") / "model"
    with (
        Disk(path.parent, synced) as disk,
        gp.serve(gp.ParameterServer.load(path), checkpoint=path, journal=True),
    ):
        files = disk.after_a_power_cut()
    Reference(settings).check(restore(files, tmp_path / "crashed") / "model", 3)
