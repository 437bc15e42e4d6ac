"""DiLoCo workers that resume, sync or leave at awkward moments."""

import copy

import pytest

import gradpool as gp
from gradpool._client.client import core_of
from support.diloco import counters, run, values
from support.servers import eventually, impatient


@pytest.fixture
def checkpoint():
    """A model's and a DiLoCo's state after five steps, between two syncs."""
    model, opt = counters(gp.ParameterServer(), 0, sync_every=2)
    with opt:
        run(opt, 5)
        return copy.deepcopy((model.state_dict(), opt.state_dict()))


def resume(model, opt, checkpoint):
    model.load_state_dict(checkpoint[0])
    opt.load_state_dict(checkpoint[1])


def test_a_worker_that_resumes_while_the_first_round_is_open_keeps_its_steps(checkpoint):
    server = gp.ParameterServer(num_nodes=2)
    (first, quick), (model, slow) = (counters(server, i, sync_every=2) for i in range(2))
    with quick, slow:
        resume(first, quick, checkpoint)
        quick.step()
        quick.leave()
        resume(model, slow, checkpoint)
        assert (values(model), slow.steps) == ([-5], 5)


def test_sync_takes_the_model_that_another_worker_has_resumed_from(checkpoint):
    server = gp.ParameterServer(num_nodes=2)
    (first, resumed), (model, fresh) = (counters(server, i, sync_every=2) for i in range(2))
    with resumed, fresh:
        resume(first, resumed, checkpoint)
        fresh.sync()
        assert values(model) == [-5]


def test_another_thread_may_leave_while_a_step_waits_for_the_round_of_a_failed_sync(rig):
    server = rig.start(num_nodes=2)
    client = rig.client(0)
    _, opt = counters(client)
    with impatient(client, timeout=0.5), pytest.raises(gp.TimeoutError):
        opt.step()
    step = rig.background(opt.step)
    eventually(lambda: core_of(client).lock.calls)
    rig.background(opt.leave).result(30)
    step.result(30)
    assert (server.stats().workers[0].state, server.stats().pending_updates) == ("left", 1)
