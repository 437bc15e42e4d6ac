"""Once its residual has drained, a compressed worker has moved the model as a plain one would."""

import numpy as np
import pytest

import gradpool as gp
from gradpool._client.client import core_of
from support.servers import Rig, f32

SGD = gp.optim.SGD(1)
SIZE = 8
RANDOM = np.random.default_rng(0).integers(1, 100, (30, 2)).tolist()
# Each round's weights: the compressed worker's, and then any other's.
SCHEDULES = {
    "a short batch": [(1, 99), (50, 50)],
    "a masked batch": [(50, 50), (0, 50), (50, 50)],
    "a short batch everywhere": [(256, 256), (3, 3), (256, 256)],
    "smaller for good": [(99, 1), (1, 99)],
    "another's changes": [(1, 1), (1, 50), (1, 0), (1, 1)],
    "random": RANDOM,
    "alone": [(100,), (1,), (0,), (7,)],
}


def trained(rig, compression, weights, *, pulls=True, shards=1, by_node=False):
    """The model after one round for each of `weights`, and then some with zero gradients."""
    nodes, rng = len(weights[0]), np.random.default_rng(1)
    servers = [gp.ParameterServer(num_nodes=nodes, optimizer=SGD) for _ in range(shards)]
    own = rig.client(0, shards=servers, compression=compression)
    other = rig.client(nodes - 1, shards=servers) if nodes > 1 else None
    own.initialize_parameters({"w": np.zeros(SIZE), "scalar": np.float64(0)})
    for step, (weight, *others) in enumerate([*weights, *weights[-1:] * 40]):
        scale = float(step < len(weights))
        gradients = {"w": rng.normal(size=SIZE) * scale, "scalar": np.float64(scale)}
        if step % 5 == 4:
            del gradients["w"]
        if by_node:
            servers[0].set_node_weight(0, weight)
        own.push_gradients(gradients, weight=None if by_node else weight)
        if other is not None:
            other.push_gradients({}, weight=others[0])
        if pulls:
            own.pull_parameters()
    return np.append(*own.pull_parameters().values())


@pytest.mark.parametrize("compression", [gp.TopK(0.25), "int8"], ids=str)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_what_is_held_back_counts_with_its_own_pushs_share(schedule, compression):
    with Rig("local") as rig:
        plain = trained(rig, None, SCHEDULES[schedule])
        np.testing.assert_allclose(trained(rig, compression, SCHEDULES[schedule]), plain, atol=1e-6)


@pytest.mark.parametrize("way", [{"pulls": False}, {"shards": 2}, {"by_node": True}], ids=str)
def test_the_share_is_learnt_however_the_client_is_used(rig, way):
    weights = RANDOM[:6]
    np.testing.assert_allclose(
        trained(rig, gp.TopK(0.25), weights, **way), trained(rig, None, weights), atol=1e-6
    )


def test_saved_residuals_keep_a_change_of_share_that_they_have_yet_to_take():
    def final(replaced_at):
        with Rig("local") as rig:
            rig.start({name: f32(0, 0) for name in "abc"}, num_nodes=2, optimizer=SGD)
            other, own = rig.client(1), rig.client(0, compression=gp.TopK(0.5))
            for step, (name, weight) in enumerate(zip("abbab", [1, 3, 7, 9, 1], strict=True)):
                if step == replaced_at:
                    saved = core_of(own).residuals()
                    own = rig.client(0, compression=gp.TopK(0.5))
                    own.pull_parameters()
                    assert core_of(own).restore_residuals(saved)
                other.push_gradients({}, weight=1)
                model = own.push_pull({name: f32(4, 3)}, weight=weight)
            return {name: array.tolist() for name, array in model.items()}

    assert final(replaced_at=3) == final(replaced_at=None)


def test_a_light_round_does_not_magnify_the_residual(rig):
    rig.start([f32(0, 0)], num_nodes=2, optimizer=SGD)
    own, other = rig.client(0, compression=gp.TopK(0.5)), rig.client(1)
    for gradient, weight, expected in [(f32(4, 2), 256, [-2, 0]), (f32(0, 0), 1, [-2, -1])]:
        other.push_gradients({}, weight=weight)
        assert own.push_pull([gradient], weight=weight)["0"].tolist() == expected


@pytest.mark.parametrize("compression", ["fp16", "bf16", "int8", gp.TopK(0.25)], ids=str)
def test_a_residual_that_would_overflow_can_still_be_cancelled(compression):
    with Rig("local") as rig:
        rig.start([np.zeros(4, "f")], optimizer=gp.optim.SGD(1e-38))
        client = rig.client(0, compression=compression)
        for value in [3e38] * 3:
            client.push_gradients([np.full(4, value, "f")])
        before = client.pull_parameters()["0"]
        for value in [-3e38] * 12:
            after = client.push_pull([np.full(4, value, "f")])["0"]
        assert after[0] > before[0]


@pytest.mark.parametrize("compression", ["fp16", "bf16", "int8", gp.TopK(0.05)], ids=str)
def test_under_clipping_a_spike_costs_a_few_steps(compression):
    with Rig("local") as rig:
        rig.start([np.zeros(100, "f")], optimizer=SGD, clip_grad_norm=1)
        client = rig.client(0, compression=compression)
        model = client.push_pull([np.full(100, 1e9, "f")])["0"]
        travelled = 0
        for _ in range(50):
            before, model = model, client.push_pull([np.zeros(100, "f")])["0"]
            travelled += np.linalg.norm(model - before)
        assert travelled < 3
