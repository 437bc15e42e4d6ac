"""DiLoCo workers that resume, sync or leave at awkward moments."""

import copy

import pytest

import gradpool as gp
from support.diloco import counters, run, values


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
