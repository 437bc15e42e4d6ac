"""Released DiLoCo workers beside today's, and today's on a released server."""

import pytest

import gradpool as gp
from support.diloco import counters, run, served, together, values
from support.servers import Rig


def released_worker(address, steps):
    """Worker 1, each of whose steps lowers two numbers by 3. Returns the first, or an error."""
    import torch

    import gradpool.torch

    model = torch.nn.ParameterList([torch.zeros(1) for _ in range(2)])
    for parameter in model:
        parameter.grad = torch.tensor([3.0])
    inner, options = torch.optim.SGD(model.parameters(), 1), {"outer_optimizer": gp.optim.SGD(1)}
    try:
        with gradpool.torch.DiLoCo(model, inner, address, 1, sync_every=2, **options) as opt:
            for _ in range(steps):
                opt.step()
    except ValueError as error:
        return str(error)
    return model[0].item()


def test_a_released_worker_shares_rounds_with_a_new_one(released):
    with Rig("tcp") as rig:
        server = rig.start(num_nodes=2)
        _, opt = counters(rig.target(), 0, size=2, delay=1, mix=1.0)
        theirs, _ = together(
            rig, lambda: released.call(released_worker, rig.target(), 2), lambda: run(opt, 2)
        )
        # The new worker's first push comes after one step of two, and so weighs a half.
        assert served(server) == [theirs] * 2 == pytest.approx([-(1 / 2 + 6) / (3 / 2)] * 2)


@pytest.mark.parametrize(
    ("options", "weight", "text"), [({"fragments": 2}, None, "fragments="), ({}, 5, "weight=")]
)
def test_a_released_worker_is_refused_beside_fragments_or_weights(released, options, weight, text):
    with Rig("tcp") as rig:
        server = rig.start(num_nodes=2)
        _, opt = counters(rig.target(), 0, size=2, sync_every=4, **options)
        opt.step(weight=weight)
        opt.leave()
        assert text in released.call(released_worker, rig.target(), 2)
        assert server.current_round() == 0


def test_a_released_server_serves_plain_diloco_and_the_rest_is_refused(released):
    with released.serving(lambda: gp.ParameterServer(expected_updates_per_round="all")) as address:
        for worker_id, options in ((None, {}), (0, {"fragments": 2})):
            with pytest.raises(ValueError, match="first release"):
                counters(address, worker_id, size=2, **options)
        model, opt = counters(address, 0, size=2)
        with opt:
            for options in ({"weight": 1}, {"report": {"loss": 1}}):
                with pytest.raises(ValueError, match="first release"):
                    opt.step(**options)
            run(opt, 3)
            opt.load_state_dict(opt.state_dict())
        assert (values(model), opt.steps) == ([-3, -3], 3)
