"""`opt.timings`. A sleep is a lower bound on its kind of time, however loaded the machine is."""

import os
import time

import pytest
import torch

import gradpool as gp
import gradpool.torch as gpt
from gradpool._server.sampler import sample_between
from support import elastic_jobs
from support.diloco import counters, together
from support.proxy import DOWN, Proxy
from support.ranks import reserved_address
from support.servers import Rig, eventually

PAUSE = 0.4


@pytest.fixture
def rig():
    with Rig("tcp") as rig:
        yield rig


def one_slow_step(wrap, slow, then=lambda opt: None):
    """What a step adds to the timings, which together are the wrapper's whole life."""
    model = torch.nn.Linear(2, 1)
    began = time.monotonic()
    with wrap(model, torch.optim.SGD(model.parameters(), 0.1)) as opt:
        made, before = time.monotonic(), opt.timings
        time.sleep(PAUSE * slow)
        (loss := model(torch.ones(2)).sum()).backward()
        opt.step(report={"loss": loss, "slow": slow})
        least, after = time.monotonic() - made, opt.timings
        assert least <= sum(after.values()) <= time.monotonic() - began
        then(opt)
    assert opt.timings == opt.timings and list(after) == ["compute", "transfer", "wait"]
    return {kind: after[kind] - before[kind] for kind in after}


def check_waited(fast, slow):
    assert slow["compute"] >= PAUSE and fast["wait"] > max(PAUSE / 2, slow["wait"])
    assert fast["transfer"] > 0 and slow["transfer"] > 0


@pytest.mark.parametrize(
    "options", [{}, {"overlap": True}, {"average": "step"}, {"strategy": "parameter_server"}]
)
def test_a_rank_waits_while_a_slow_one_computes(rig, options):
    def rank(number):
        with gp.Group(number, 2, address) as group:
            return one_slow_step(
                lambda *parts: gpt.DistributedOptimizer(*parts, group=group, **options), number
            )

    with reserved_address() as address:
        check_waited(*together(rig, lambda: rank(0), lambda: rank(1)))


def test_a_diloco_worker_waits_for_a_slow_one_and_tells_the_server(rig):
    server = rig.start(num_nodes=2)
    address = rig.target()

    def worker(number):
        return one_slow_step(
            lambda *parts: gpt.DiLoCo(*parts, address, number, sync_every=1), number
        )

    check_waited(*together(rig, lambda: worker(0), lambda: worker(1)))
    fast, slow = (each.timings for each in server.stats().workers)
    check_waited(fast, slow)


@pytest.mark.parametrize("delay", [0, 1])
def test_a_slow_link_is_transfer_unless_steps_hide_it(rig, delay):
    server = rig.start(num_nodes=1)
    proxy = rig.enter_context(Proxy(rig.target()))
    _, opt = counters(proxy.address, 0, sync_every=1 + delay, delay=delay, transport="tcp")
    with opt:
        before = opt.timings
        proxy.stall(DOWN, 1)
        step = rig.background(opt.step)
        assert proxy.fired.wait(30)
        if delay:
            step.result(30)
        time.sleep(PAUSE)
        proxy.resume()
        step.result(30)
        eventually(lambda: server.stats().total_pulls == 2)
        opt.step()
        spent = {kind: seconds - before[kind] for kind, seconds in opt.timings.items()}
    assert spent["compute" if delay else "transfer"] >= PAUSE > 2 * spent["wait"]
    assert (spent["transfer"] < spent["compute"]) == bool(delay)


def test_elastic_ranks_report_their_loss_and_their_time(rig, tmp_path):
    with elastic_jobs.arbiter(founders=2) as (server, address):
        readings = []

        def told(opt):
            eventually(lambda: all(each.report for each in server.stats().elastic.members))
            readings.append(server.stats())
            opt.join()

        def rank(slow):
            elastic = gp.Elastic(address, checkpoint=tmp_path / "job.safetensors")
            return one_slow_step(
                lambda *parts: gpt.DistributedOptimizer(*parts, elastic=elastic), slow, told
            )

        check_waited(*together(rig, lambda: rank(0), lambda: rank(1)))
        assert server.stats().elastic.saved_steps == 1
    fast, slow = sorted(readings[0].elastic.members, key=lambda each: each.report["slow"])
    assert slow.timings["compute"] >= PAUSE and fast.timings["wait"] > PAUSE / 2
    assert fast.report["loss"] == slow.report["loss"] and fast.bytes_sent > 0
    sample = sample_between(readings[0], readings[0], 0.0, 1.0)
    assert sample.elastic and all(name.endswith(f":{os.getpid()}") for name in sample.states)
