"""Checkpoints that the released gradpool writes open today, and training goes on to the same bits.

The released code trains, saves and trains on. Today's code loads the save and must arrive where the
released code did.
"""

import contextlib
import pickle

import pytest

import gradpool as gp
from support import samples
from support.samples import BUFFERS, bits

LENGTH = 3000


def groups():
    names = [name for name in samples.model(0) if name not in (*BUFFERS, "count", "seen")]
    kinds = [gp.optim.AdamW(0.01), gp.optim.SGD(0.1, momentum=0.9), gp.optim.Adagrad(0.1)]
    return {name: kinds[index % 3] for index, name in enumerate(names)}


GRADIENTS = {
    "plain sgd": lambda: {"optimizer": gp.optim.SGD(0.1, weight_decay=0.01)},
    "sgd": lambda: {"optimizer": gp.optim.SGD(0.1, momentum=0.9, dampening=0.3)},
    "nesterov": lambda: {"optimizer": gp.optim.SGD(0.1, momentum=0.9, nesterov=True)},
    "adam": lambda: {"optimizer": gp.optim.Adam(0.01, betas=(0.8, 0.9)), "clip_grad_norm": 0.5},
    "adamw": lambda: {"optimizer": gp.optim.AdamW(0.01), "staleness": gp.Staleness(None, 0.7)},
    "adagrad": lambda: {"optimizer": gp.optim.Adagrad(0.1), "deterministic": False},
    "rmsprop": lambda: {"optimizer": gp.optim.RMSprop(0.01), "check_finite": False},
    "centered": lambda: {"optimizer": gp.optim.RMSprop(0.01, momentum=0.5, centered=True)},
    "parameter groups": lambda: {"optimizer": groups()},
    "the pushes' optimizer": dict,
}
PARAMETERS = {
    "weighted": lambda: {"staleness": gp.Staleness(9, 0.5)},
    "arithmetic": lambda: {"strategy": gp.AveragingStrategy.arithmetic()},
    "ema": lambda: {"strategy": gp.AveragingStrategy.ema(0.9)},
    "momentum": lambda: {"strategy": gp.AveragingStrategy.momentum(0.5)},
    "fedadam": lambda: {"optimizer": gp.optim.Adam(0.1)},
    "deadlines": lambda: {"min_updates_per_round": 1, "round_timeout": 600, "lost_after": None},
}
KINDS = GRADIENTS | PARAMETERS


def train(servers, kind, rounds):
    """Two nodes' contributions, of which the second is stale. Returns all that can be observed."""
    with contextlib.ExitStack() as stack:
        target = servers if len(servers) > 1 else servers[0]
        nodes = [stack.enter_context(gp.ParameterServerClient(target, n)) for n in range(2)]
        nodes[0].initialize_parameters(samples.model(0, LENGTH), buffers=BUFFERS)
        for version in rounds:
            for node, client in enumerate(nodes):
                values = samples.model(10 * version + node, LENGTH)
                base = {"base_version": max(version - node, 0)}
                if kind in PARAMETERS:
                    client.submit_update(values, **base)
                    continue
                if version == 1:
                    del values["scalar"]  # so that tensors' step counts differ
                optimizer = gp.optim.Adam(0.1 / (1 + version)) if KINDS[kind] is dict else None
                client.push_gradients(values, optimizer=optimizer, **base)
        counts = [
            (s.current_round(), s.get_update_count(0), s.get_update_count(1)) for s in servers
        ]
        return bits(nodes[0].pull_parameters()), counts


def train_save_and_go_on(kind, paths, saved_at):
    servers = [gp.ParameterServer(num_nodes=2, **KINDS[kind]()) for _ in paths]
    for server in servers:
        server.set_node_weight(1, 3.0)
    train(servers, kind, range(saved_at))
    for server, path in zip(servers, paths, strict=True):
        server.save(path)
    return train(servers, kind, range(saved_at, 6))


@pytest.mark.parametrize(
    ("kind", "shards", "saved_at"),
    [
        *((kind, 1, 3) for kind in KINDS),
        *((kind, 3, 3) for kind in ("adamw", "parameter groups", "momentum")),
        ("adam", 1, 0),
    ],
)
def test_a_servers_checkpoint_resumes(released, tmp_path, kind, shards, saved_at):
    paths = [tmp_path / f"{shard}.safetensors" for shard in range(shards)]
    expected = released.call(train_save_and_go_on, kind, paths, saved_at)
    for path in paths:  # and once more through a file that today's code writes
        gp.ParameterServer.load(path).save(path.with_suffix(".again"))
    for files in paths, [path.with_suffix(".again") for path in paths]:
        servers = [gp.ParameterServer.load(path) for path in files]
        assert train(servers, kind, range(saved_at, 6)) == expected


def version_or_refusal(path):
    try:
        return gp.ParameterServer.load(path).current_round()
    except gp.CheckpointError as error:
        return str(error)


def test_it_refuses_a_checkpoint_whose_journal_has_work_and_opens_one_after_a_clean_stop(
    released, tmp_path
):
    server, path = gp.ParameterServer(), tmp_path / "model"
    server.initialize(samples.model(0))
    with gp.serve(server, checkpoint=path, journal=True):
        server.submit_update(0, samples.model(1))
        assert "upgrade gradpool" in released.call(version_or_refusal, path)
    assert released.call(version_or_refusal, path) == 1


@pytest.mark.parametrize("strategy", ["all_reduce", "parameter_server"])
def test_the_numpy_wrappers_state_resumes(released, strategy):
    def run(steps, weights, state=None):
        with gp.DistributedOptimizer(weights, groups(), strategy, buffers=BUFFERS) as optimizer:
            if state is not None:
                optimizer.load_state_dict(state)
            for step in steps:
                gradients = samples.model(step, LENGTH)
                optimizer.step({name: gradients[name] for name in groups()})
            return weights, optimizer.state_dict()

    saved = released.call(run, range(3), samples.model(0, LENGTH))
    expected = released.call(run, range(6), samples.model(0, LENGTH))
    assert bits(run(range(3, 6), *saved)) == bits(expected)


@pytest.mark.parametrize("strategy", ["all_reduce", "parameter_server"])
def test_the_torch_wrappers_state_resumes(released, strategy):
    def run(steps, saved=None):
        import torch

        import gradpool.torch

        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 2))
        adam = torch.optim.AdamW([{"params": each.parameters()} for each in model], 0.01)
        adam.param_groups[1]["lr"] = 0.1
        with gradpool.torch.DistributedOptimizer(model, adam, strategy) as optimizer:
            if saved is not None:
                weights, state = pickle.loads(saved)
                model.load_state_dict(weights)
                optimizer.load_state_dict(state)
            for step in steps:
                optimizer.zero_grad()
                model(torch.full((2, 4), step / 7)).sin().mean().backward()
                optimizer.step()
            state = optimizer.state_dict()
        return pickle.dumps((model.state_dict(), state)), bits(model.state_dict())

    saved, _ = released.call(run, range(3))
    assert run(range(3, 6), saved)[1] == released.call(run, range(6))[1]
