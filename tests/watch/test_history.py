"""What a server keeps of its past, and what its workers tell it."""

import asyncio
import math
import random
import socket
import time

import numpy as np
import pytest

import gradpool as gp
from gradpool._protocol import history
from gradpool._protocol.history import History, JobSample, WorkerNews, decode_sample
from gradpool._server.sampler import Sampler, sample_between
from support.processes import gradpool
from support.proxy import UP, Proxy
from support.servers import Rig, eventually, f32

MODEL = {"w": f32(0)}


@pytest.mark.parametrize(("workers", "count"), [(3, 2000), (40, 400)])
def test_a_history_is_bounded_and_loses_no_count_and_no_loss(monkeypatch, workers, count):
    monkeypatch.setattr(history, "MOST_SAMPLES", 100)
    monkeypatch.setattr(history, "MOST_BYTES", 100_000)
    generator, kept, names = random.Random(0), History(), [*map(str, range(workers))]
    rounds, losses = 0, sorted(generator.sample(range(count), 5))
    for second in range(count):
        states = dict.fromkeys(names, "present") | ({"1": "lost"} if second in losses else {})
        news = {name: WorkerNews(second, second, "h", (3, 2, 1), {"x": second}) for name in names}
        rounds += (closed := generator.randrange(3))
        kept.add(JobSample(second, second + 1, False, rounds, closed, 5, 7, states, news, None))
        encoded = kept.since(0)
        assert len(encoded) <= 100 and sum(map(len, encoded)) <= 100_000

    samples = [*map(decode_sample, encoded)]
    assert [each.start for each in samples] == [0, *(each.end for each in samples[:-1])]
    assert samples[-1].end - samples[-1].start < samples[0].end - samples[0].start < count / 10
    totals = np.sum([(s.rounds, s.received, s.sent, *s.news["0"].spent) for s in samples], axis=0)
    assert totals.tolist() == [rounds, 5 * count, 7 * count, 3 * count, 2 * count, count]
    for each in samples:
        assert each.news["0"].report == {"x": each.news["0"].at} == {"x": each.end - 1}
        assert (each.states["1"] == "lost") == any(each.start <= at < each.end for at in losses)


def test_a_sample_says_who_was_there_lost_or_awaited(rig):
    server = rig.start(MODEL, num_nodes=5, lost_after=0.01)
    before = server.stats()
    there, _, gone, left = map(rig.client, range(4))
    there.submit_update(MODEL, report={"loss": 0.5, "<b>": math.inf})
    gone._core.close(dropped=True)
    left.leave()
    eventually(lambda: server.stats().workers[2].state == "lost")

    sample = sample_between(before, middle := server.stats(), 10.0, 20.0)
    assert sample.states == {"0": "present", "1": "awaited", "2": "lost", "4": "awaited"}
    assert sample.news["0"].report == {"loss": 0.5, "<b>": None}
    assert (sample.news["0"].host, sample.rounds) == (socket.gethostname(), 0)

    there.force_aggregation()
    there.close()
    sample = sample_between(middle, server.stats(), 20.0, 30.0)
    assert (sample.states["0"], sample.states["1"], sample.rounds) == ("away", "present", 1)
    assert not any(news.report for news in sample.news.values())


def test_a_server_that_is_costly_to_sample_is_sampled_less_often(monkeypatch):
    clocks = {"monotonic": 0.0, "thread_time": 0.0}
    stats = gp.ParameterServer().stats()

    def read():
        clocks["thread_time"] += 0.01
        return stats

    with monkeypatch.context() as patch:
        for name in clocks:
            patch.setattr(time, name, lambda name=name: clocks[name])
        sampler = Sampler()
        for _ in range(200):
            clocks["monotonic"] += 0.5
            sampler.tick(read)
    assert 39 <= len(sampler.history.since(0)) <= 50  # in 100 s, so at most 0.5 s of work


@pytest.mark.parametrize("shards", [1, 2])
def test_a_silos_time_is_compute_transfer_or_wait_across_its_connections(shards):
    model, pause = {"w": np.zeros(64, "f")}, 0.3
    with Rig("tcp") as rig:
        servers = [rig.start(num_nodes=2) for _ in range(shards)]
        addresses = [*map(rig.target, servers)]
        proxy = rig.enter_context(Proxy(addresses[0]))
        fast = rig.client(0, shards=servers)
        fast.initialize_parameters(model)
        for _ in range(2):  # a client for each round, as in the manual
            fast.submit_update(model)
            pull = rig.background(fast.pull_parameters)
            route = [proxy.address, *addresses[1:]]
            with gp.ParameterServerClient(route, 1, transport="tcp") as slow:
                slow.pull_parameters(min_version=0)
                time.sleep(pause)
                proxy.stall(UP, 10)
                push = rig.background(slow.submit_update, model)
                assert proxy.fired.wait(30)
                time.sleep(pause)
                proxy.resume()
                push.result(30), pull.result(30)
        fast.close()
        waiter, silo = (each.timings for each in servers[0].stats().workers)
        assert silo["compute"] >= 2 * pause and silo["transfer"] >= 2 * pause
        assert silo["wait"] < pause < 2 * pause < waiter["wait"]
        if shards == 1:
            shown = gradpool("status", addresses[0], env={"COLUMNS": "80"}).stdout
            shares = [f"{silo[kind] / sum(silo.values()):.0%}" for kind in silo]
            assert ["1", *shares] in [line.split()[:4] for line in shown.splitlines()]


def test_every_kind_of_push_takes_a_report_and_a_bad_one_changes_nothing():
    server = gp.ParameterServer(optimizer=gp.optim.SGD())
    server.initialize(MODEL)

    async def push():
        async with gp.AsyncParameterServerClient(server, 0) as client:
            for n, call in enumerate([client.push_gradients, client.push_pull]):
                await call(MODEL, report={"loss": np.float32(n), "array": np.array([2])})
                assert server.stats().workers[0].report == {"loss": n, "array": 2}
            await client.submit_update(MODEL, report={"accuracy": 1})
            for bad in [0.5, {"a": "1"}, {"a": np.ones(2)}, {"a": 1j}, {"\n": 1}, {1: 1}]:
                with pytest.raises((TypeError, ValueError), match="report"):
                    await client.submit_update(MODEL, report=bad)

    asyncio.run(push())
    assert server.current_round() == 3
    assert server.stats().workers[0].report == {"loss": 1, "array": 2, "accuracy": 1}

    with gp.ParameterServerClient(server, 0) as client:  # the oldest names make room
        client.push_gradients(MODEL, report={"loss": 5} | {str(n): n for n in range(14)})
    assert list(server.stats().workers[0].report) == ["loss", "accuracy", *map(str, range(14))]
