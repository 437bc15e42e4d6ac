"""Released clients work with a server whose rules they have never heard of."""

import contextlib

import numpy as np
import pytest

import gradpool as gp
from support import samples
from support.samples import BUFFERS, bits

pytestmark = pytest.mark.parametrize("transport", ["shm", "tcp"])

STRATEGY = gp.AveragingStrategy
NODES = 5
FLOATS = [name for name in samples.model(0) if name not in (*BUFFERS, "count", "seen")]


def last_one_wins(contributions):
    return contributions[-1].tensors


RULES = {
    "median": lambda: {"strategy": STRATEGY.median()},
    "trimmed mean": lambda: {"strategy": STRATEGY.trimmed_mean(0.2)},
    "custom": lambda: {"strategy": STRATEGY.custom(last_one_wins)},
    "yogi": lambda: {"optimizer": gp.optim.Yogi(0.1)},
    "yogi for each tensor": lambda: {"optimizer": dict.fromkeys(FLOATS, gp.optim.Yogi(0.1))},
    "sparse adam": lambda: {"optimizer": gp.optim.SparseAdam(0.1)},
    "exponent": lambda: {"staleness": gp.Staleness(exponent=0.5)},
    "repeats": lambda: {"repeats": True},
}


def rounds(address, transport, kind):
    """Three rounds, in which the odd nodes grow stale."""
    with contextlib.ExitStack() as stack:
        options = {"transport": transport, "timeout": 60}
        clients = [
            stack.enter_context(gp.ParameterServerClient(address, node, **options))
            for node in range(NODES)
        ]
        clients[0].initialize_parameters(samples.model(0), buffers=BUFFERS)
        for version in range(3):
            for node, client in enumerate(clients):
                contribute = client.push_gradients if kind == "gradients" else client.submit_update
                base = 0 if node % 2 else version
                contribute(samples.model(10 * version + node), weight=1 + node, base_version=base)
        return bits(clients[-1].pull_parameters()), clients[0].get_server_stats().current_version


@pytest.mark.parametrize("kind", ["gradients", "parameters"])
@pytest.mark.parametrize("rule", RULES)
def test_a_released_client_gets_what_todays_does(released, transport, rule, kind):
    def outcome(call, **settings):
        if kind == "gradients":
            settings.setdefault("optimizer", gp.optim.SGD(0.1))
        with gp.serve(gp.ParameterServer(num_nodes=NODES, **settings)) as endpoint:
            return call(rounds, endpoint.address, transport, kind)

    def today(function, *args):
        return function(*args)

    expected = outcome(today, **RULES[rule]())
    assert outcome(released.call, **RULES[rule]()) == expected
    if rule != "repeats":  # which changes nothing until a node repeats
        assert outcome(today) != expected


def test_a_released_client_may_repeat_and_its_pulls_do_not_wait(released, transport):
    def push_thrice(address):
        with gp.ParameterServerClient(address, 0, transport=transport, timeout=20) as client:
            seen = [client.push_pull([np.full(1, 3.0)])]
            client.push_gradients([np.full(1, 6.0)])
            seen += [client.pull_parameters(), client.push_pull([np.full(1, 9.0)])]
            return [each["0"].item() for each in seen]

    sgd = gp.optim.SGD(1.0)
    server = gp.ParameterServer(
        num_nodes=2, expected_updates_per_round=3, optimizer=sgd, repeats=True
    )
    server.initialize([np.zeros(1)])
    with gp.serve(server) as endpoint:
        assert released.call(push_thrice, endpoint.address) == [0, 0, -6]


def test_released_diloco_leaves_the_outer_step_to_a_servers_yogi(released, transport):
    """Shown no optimizer, it would send its default one, which would replace the server's."""

    def one_sync(address):
        import torch

        import gradpool.torch

        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        sgd = torch.optim.SGD(model.parameters(), 1.0)
        with (
            gp.ParameterServerClient(address, 0, transport=transport) as client,
            gradpool.torch.DiLoCo(model, sgd, client, 0, sync_every=1) as optimizer,
        ):
            model(torch.tensor([2.0])).backward()
            optimizer.step()
            return model.weight.item()

    server = gp.ParameterServer(optimizer=gp.optim.Yogi(0.1), expected_updates_per_round="all")
    with gp.serve(server) as endpoint:
        weight = released.call(one_sync, endpoint.address)
    first_moment, second_moment = 0.1 * 2, 0.01 * 2**2
    assert weight == pytest.approx(-0.1 * first_moment / (second_moment**0.5 + 1e-3))


@pytest.mark.parametrize("rule", ["custom", "repeats"])
def test_a_released_client_cannot_shard_what_must_not_be(released, transport, rule):
    def initialise(addresses):
        with (
            pytest.raises(ValueError, match="shard"),
            gp.ParameterServerClient(addresses, 0, transport=transport) as client,
        ):
            client.initialize_parameters(samples.model(0))

    with (
        gp.serve(gp.ParameterServer(num_nodes=2, **RULES[rule]())) as first,
        gp.serve(gp.ParameterServer(num_nodes=2, **RULES[rule]())) as second,
    ):
        released.call(initialise, [first.address, second.address])
