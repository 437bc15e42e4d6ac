"""Federated training on real data, against central training and torch's optimizers."""

import numpy as np
import pytest
import torch

import gradpool as gp
from gradpool._demo import digits, network
from support.servers import f32


@pytest.fixture(scope="module")
def silos():
    """Of unequal sizes, and with no label in common."""
    train, _ = digits.load()
    return [train.take(np.isin(train.labels, own)) for own in ([0], [1, 2, 3], [4, 5, 6, 7, 8, 9])]


def start():
    return {name: array.astype(np.float64) for name, array in network.initial().items()}


def descend(model, data):
    return {name: model[name] - 0.2 * g for name, g in network.gradients(model, data).items()}


def visit(rig, silo_id, data):
    """A silo that connects for one round."""
    with rig.client(silo_id) as client:
        update = descend(client.pull_parameters(), data)
        client.submit_update(update, weight=len(data.labels))


def joined(parts):
    return digits.Digits(*map(np.concatenate, zip(*parts, strict=True)))


def assert_close(model, expected):
    for name, array in expected.items():
        np.testing.assert_allclose(model[name], array, rtol=0, atol=1e-7, err_msg=name)


def test_fedavg_with_one_full_batch_step_is_central_gradient_descent(rig, silos):
    central = start()
    server = rig.start(central, num_nodes=3, lost_after=0)
    for _ in range(5):
        for silo_id, data in enumerate(silos):
            visit(rig, silo_id, data)
        central = descend(central, joined(silos))
    assert server.current_round() == 5
    assert_close(server.snapshot(), central)


@pytest.mark.parametrize("rig", ["local"], indirect=True)
@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({}, lambda p: torch.optim.SGD(p, 1)),
        ({"strategy": gp.AveragingStrategy.momentum(0.9)}, lambda p: torch.optim.SGD(p, 1, 0.9)),
        (
            {"optimizer": gp.optim.Adam(0.01, eps=1e-3)},
            lambda p: torch.optim.Adam(p, 0.01, eps=1e-3),
        ),
    ],
    ids=["FedAvg", "FedAvgM", "FedAdam"],
)
def test_partial_participation_steps_on_the_mean_of_those_who_came(rig, silos, settings, reference):
    central = start()
    server = rig.start(central, num_nodes=3, expected_updates_per_round=2, **settings)
    tensors = {name: torch.from_numpy(array) for name, array in central.items()}
    optimizer = reference(tensors.values())
    for cohort in [(0, 1), (2, 0), (1, 2), (2, 1), (0, 2)]:
        for silo_id in cohort:
            visit(rig, silo_id, silos[silo_id])
        for name, mean in descend(central, joined(silos[k] for k in cohort)).items():
            tensors[name].grad = torch.from_numpy(central[name] - mean)
        optimizer.step()
        assert_close(server.snapshot(), central)


def test_batchnorm_statistics_are_averaged_and_its_counter_kept_under_fedadam(rig, silos):
    norms = [torch.nn.BatchNorm1d(64) for _ in silos]
    buffers = [name for name, _ in norms[0].named_buffers()]
    server = rig.start(norms[0].state_dict(), buffers, num_nodes=3, optimizer=gp.optim.Adam(0.1))
    sizes = [len(data.labels) for data in silos]
    for _ in range(2):
        for silo_id, (norm, data) in enumerate(zip(norms, silos, strict=True)):
            with rig.client(silo_id) as client:
                client.pull_parameters(out=norm.state_dict())
                for _ in range(3 - silo_id):
                    norm(torch.from_numpy(data.images))
                norm.bias.data += 1
                client.submit_update(norm.state_dict(), weight=sizes[silo_id])
        for name in ("running_mean", "running_var"):
            mean = np.average([getattr(norm, name).numpy() for norm in norms], 0, sizes)
            np.testing.assert_allclose(server.snapshot()[name], mean, rtol=1e-5)
    model = server.snapshot()
    assert (model["num_batches_tracked"], model["num_batches_tracked"].dtype) == (6, np.int64)
    np.testing.assert_allclose(model["bias"], 0.2, rtol=1e-5)  # two of Adam's steps, not the mean


def test_a_silo_that_returns_early_waits_for_the_round_that_holds_its_update(rig):
    server = rig.start([f32(0)], num_nodes=2)
    with rig.client(0) as client:
        client.submit_update([f32(2)])
    with rig.client(0, timeout=0.2) as client, pytest.raises(gp.TimeoutError):
        client.pull_parameters()
    server.submit_update(1, [f32(4)])
    assert rig.client(0).pull_parameters()["0"] == 3


def test_an_evaluator_follows_each_version_from_before_the_first(rig):
    server = rig.start(num_nodes=1)
    evaluator, seen = rig.client(), []
    for version in range(4):
        waiting = rig.background(evaluator.snapshot, min_version=version)
        if version:
            server.submit_update(0, [f32(version)])
        else:
            server.initialize([f32(0)])
        seen.append(waiting.result())
    assert [(s.version, s["0"].item()) for s in seen] == [(k, k) for k in range(4)]


def test_a_server_without_a_quorum_lets_no_silo_replace_anothers_model(rig, tmp_path):
    server = rig.start({"w": f32(0)})
    first, second = rig.client(0), rig.client(1)
    for value in (1, 2):
        first.submit_update({"w": f32(value)})
    with pytest.raises(ValueError, match=r"would replace those from worker 0.*--workers N"):
        second.submit_update({"w": f32(9)})
    assert server.snapshot()["w"] == 2
    server.save(tmp_path / "model")
    with pytest.raises(ValueError, match="would replace those from worker 0"):
        gp.ParameterServer.load(tmp_path / "model").submit_update(1, {"w": f32(9)})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"expected_updates_per_round": 1}, 8),
        ({"strategy": gp.AveragingStrategy.ema(0.5)}, 5),
        ({"optimizer": gp.optim.SGD(0.5)}, 5),
    ],
)
def test_silos_may_take_turns_where_that_was_asked_for(settings, expected):
    server = gp.ParameterServer(**settings)
    server.initialize({"w": f32(0)})
    server.submit_update(0, {"w": f32(4)})
    server.submit_update(1, {"w": f32(8)})
    assert server.snapshot()["w"] == expected


@pytest.mark.parametrize(("buffers", "expected"), [({}, 0.25), ({"buffers": []}, -0.125)])
def test_running_statistics_are_buffers_unless_the_buffers_are_given(rig, buffers, expected):
    server, model = rig.start(optimizer=gp.optim.SGD(1.5)), {"bn.running_var": f32(1)}
    client = rig.client(0)
    client.initialize_parameters(model, **buffers)
    client.submit_update({"bn.running_var": f32(0.25)})
    assert server.snapshot()["bn.running_var"] == expected
