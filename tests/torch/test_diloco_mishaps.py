"""DiLoCo workers that resume, sync or leave at awkward moments."""

import copy

import pytest

import gradpool as gp
from gradpool._client.client import core_of
from support.diloco import counters, run, values
from support.ranks import reserved_address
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


@pytest.mark.parametrize("lacking", [(), ("synced_steps",)])
@pytest.mark.parametrize(("steps", "expected"), [(2, ([-5], 5)), (4, ([4], 4))])
def test_a_checkpoint_replaces_only_a_model_from_before_its_last_sync(
    checkpoint, steps, expected, lacking
):
    for key in lacking:
        del checkpoint[1]["gradpool_diloco"][key]
    with counters(server := gp.ParameterServer(), slope=-1.0, sync_every=2)[1] as other:
        run(other, steps)
    model, opt = counters(server, sync_every=2)
    with opt:
        resume(model, opt, checkpoint)
        assert (values(model), opt.steps) == expected
    model, joiner = counters(server)
    with joiner:
        assert (values(model), joiner.steps) == expected


def test_a_survivor_whose_id_a_replaced_server_gave_away_gets_another():
    with reserved_address() as address:
        with gp.serve(gp.ParameterServer(), address):
            model, survivor = counters(address, insecure=True)
            run(survivor, 3)
        with (
            gp.serve(gp.ParameterServer(), address),
            gp.ParameterServerClient(address, 0) as newcomer,
            survivor,
        ):
            newcomer.leave()
            survivor.step()
    assert (survivor.worker_id, values(model)) == (1, [-4])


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
