"""After any mix of calls and failures, a replay gives the state of the server that lived on."""

import contextlib
import dataclasses
import errno
import os
import random
from unittest import mock

import msgspec
import numpy as np
import pytest

import gradpool as gp
from gradpool._client.client import core_of
from gradpool._client.remote_model import RemoteModel
from gradpool._protocol.messages import Enrol, Enrolled, JobPosition
from gradpool._server.machine.capture import capture
from gradpool._server.machine.model import ServedModel
from gradpool._server.parameter_server import checkpointer_of, coordinator_of
from gradpool._server.storage import loading
from gradpool._server.storage.schedule import Schedule
from gradpool._tensors.layout import Layout
from gradpool._update.stepper import Stepper
from support.disk import finish_checkpoints
from support.journalled import Journalled, failing
from support.servers import f32


def largest(contributions):
    names = set.intersection(*(set(each.tensors) for each in contributions))
    return {name: np.max([c.tensors[name] for c in contributions], 0) for name in sorted(names)}


SETTINGS = {
    "asynchronous": {"expected_updates_per_round": 1, "staleness": gp.Staleness(None, 0.5)},
    "no quorum": {},
    "elastic": {"expected_updates_per_round": "all"},
    "summed": {"expected_updates_per_round": "all", "deterministic": False},
    "backup workers": {"num_nodes": 4, "expected_updates_per_round": 3, "min_updates_per_round": 1},
    "custom": {"num_nodes": 4, "strategy": gp.AveragingStrategy.custom(largest)},
}


def filling_disk(generator):
    """Takes a few more bytes, if any, and then no more."""
    room, write = generator.choice([0, 0, 30, 150, 1500]), os.pwrite

    def pwrite(fd, data, position):
        nonlocal room
        if not room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        room -= (written := write(fd, data[:room], position))
        return written

    return mock.patch.object(os, "pwrite", pwrite)


FAILURES = [
    filling_disk,
    lambda _: mock.patch.object(Stepper, "commit", side_effect=MemoryError),
    lambda _: mock.patch.object(ServedModel, "commit", side_effect=KeyboardInterrupt),
    lambda _: mock.patch.object(ServedModel, "overwrite", side_effect=MemoryError),
    lambda _: mock.patch.object(ServedModel, "add_to_sum", side_effect=MemoryError),
    lambda _: mock.patch("safetensors.numpy.save_file", failing(errno.ENOSPC)),
]


def enrol(generator, client):
    """As a DiLoCo worker does, which may be refused."""
    request = Enrol(generator.choice(["", "ours", "theirs"]), {f"{generator.random():.1}": 7})
    with contextlib.suppress(ValueError):
        core_of(client).ask(request, Enrolled)


def hand_back(generator, client, version):
    layout, values = Layout.of({name: f32(generator.random()) for name in "ab"})
    position = JobPosition(version + generator.randrange(3), generator.randrange(100))
    RemoteModel(core_of(client), layout).offer(values, position)


def call_at_random(generator, server, clients, path):
    node = generator.randrange(4)
    names = generator.choice(["a", "b", "ab", "ab"])
    gradients = {name: f32(generator.random()) for name in names}
    if node not in clients or generator.random() < 0.05:
        clients[node] = gp.ParameterServerClient(server, node)
        return
    version = coordinator_of(server).state.rounds.version
    base = generator.randint(max(version - 3, 0), version)
    calls = {
        lambda: enrol(generator, clients[node]): 1,
        lambda: hand_back(generator, clients[node], version): 0.5,
        lambda: clients[node].push_gradients(gradients, base_version=base): 10,
        lambda: clients[node].push_gradients({"a": f32(np.nan)}): 1,
        lambda: clients.pop(node).close(): 1,
        lambda: clients.pop(node).__exit__(KeyError, KeyError(), None): 1,  # which drops it
        clients[node].leave: 1,
        clients[node].force_aggregation: 1,
        lambda: server.set_node_weight(node, generator.random()): 1,
        lambda: server.save(path): 1,
    }
    generator.choices(list(calls), list(calls.values()))[0]()


def results(state):
    """What no failure may take from the journal even for a moment."""
    saved, arrays = capture(state)
    bits = [array.tobytes() for array in arrays]
    return saved.version, list(state.rounds.pending), bits, saved.job, saved.settings


def tables(state):
    """All else that a restart brings back, less traffic."""
    saved, _ = capture(state)
    return (
        saved.workers,
        saved.clients,
        msgspec.structs.replace(saved.counters, pulls=0, bytes_received=0, bytes_sent=0),
        state.rounds.waiting_for(),
        [state.model.writes.rounds_since(0, [index]) for index in range(2)],
    )


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", SETTINGS)
def test_the_replayed_state_is_the_live_one(name, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    generator, path, clients = random.Random(seed), str(tmp_path / "model"), {}
    server = gp.ParameterServer(optimizer=gp.optim.Adam(0.1), lost_after=0, **SETTINGS[name])
    server.initialize({"a": f32(0), "b": f32(0)})
    live = coordinator_of(server).state
    # No endpoint, whose thread would apply deadlines between the two looks.
    schedule = Schedule(coordinator_of(server), checkpointer_of(server), path, None)
    schedule.start(None, lambda: None)

    def with_rule(saved):
        return dataclasses.replace(saved, strategy=live.settings.strategy)

    for _ in range(150):
        failures = [each for each in FAILURES if generator.random() < 0.2]
        with contextlib.ExitStack() as stack:
            for failure in failures:
                stack.enter_context(failure(generator))
            with contextlib.suppress(gp.GradpoolError, MemoryError, KeyboardInterrupt):
                call_at_random(generator, server, clients, path)
            finish_checkpoints()
        if caught_up := generator.random() < 0.3:
            server.set_node_weight(0, 1)  # any change that counts
        replayed = loading.load(path, with_rule, True).state
        assert results(replayed) == results(live)
        assert not caught_up or tables(replayed) == tables(live)
    assert live.rounds.version > 1
    schedule.close()


def test_a_join_on_a_full_disk_outlasts_the_next_rounds_failure(tmp_path):
    with Journalled(tmp_path / "run", expected_updates_per_round="all") as run:
        first = run.client(0)
        run.client(1)
        first.submit_update([f32(1)])
        with mock.patch.object(os, "pwrite", failing(errno.ENOSPC)):
            run.client(2)
        with (
            mock.patch.object(ServedModel, "commit", side_effect=MemoryError),
            pytest.raises(MemoryError),
        ):
            run.server.force_aggregation()
        run.restart()
        assert run.server.stats().waiting_for == [1, 2]
