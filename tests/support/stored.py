"""Programs that store each kind of file, in words that every release understands.

To freeze a release's files for tests/stored, run this with that release installed:

    PYTHONPATH=tests python -m support.stored tests/stored/COMMIT [KIND ...]

A server's files come with a digest of where that release arrived when it trained on.
"""

import contextlib
import hashlib
import json
import pathlib
import shutil
import sys
import tempfile

import gradpool as gp
from support import samples
from support.samples import BUFFERS, bits

SAVED_AT, ROUNDS = 3, 6
LENGTH = 40
CUT_LENGTH = 3000  # which three shards cut


def groups():
    names = [name for name in samples.model(0) if name not in (*BUFFERS, "count", "seen")]
    kinds = [gp.optim.AdamW(0.01), gp.optim.SGD(0.1, momentum=0.9), gp.optim.Adagrad(0.1)]
    return {name: kinds[index % 3] for index, name in enumerate(names)}


GRADIENTS = {
    "sgd": lambda: {"optimizer": gp.optim.SGD(0.1, momentum=0.9, dampening=0.3)},
    "adam": lambda: {"optimizer": gp.optim.Adam(0.01, betas=(0.8, 0.9)), "clip_grad_norm": 0.5},
    "adamw": lambda: {"optimizer": gp.optim.AdamW(0.01), "staleness": gp.Staleness(None, 0.7)},
    "adagrad": lambda: {"optimizer": gp.optim.Adagrad(0.1), "deterministic": False},
    "rmsprop": lambda: {"optimizer": gp.optim.RMSprop(0.01, momentum=0.5, centered=True)},
    "groups": lambda: {"optimizer": groups(), "check_finite": False},
    "brought": dict,
    "shards": lambda: {"optimizer": gp.optim.SGD(0.1, momentum=0.9, nesterov=True)},
    "journal": lambda: {"optimizer": gp.optim.Adam(0.01)},
}
PARAMETERS = {
    "weighted": lambda: {"staleness": gp.Staleness(9, 0.5), "min_updates_per_round": 1},
    "ema": lambda: {"strategy": gp.AveragingStrategy.ema(0.9), "round_timeout": 600},
    "momentum": lambda: {"strategy": gp.AveragingStrategy.momentum(0.5), "lost_after": None},
    "median": lambda: {"strategy": gp.AveragingStrategy.median()},
    "yogi": lambda: {"optimizer": gp.optim.Yogi(0.1), "staleness": gp.Staleness(exponent=0.5)},
}
SERVERS = GRADIENTS | PARAMETERS


def train(servers, kind, rounds):
    """Two nodes' contributions, of which the second is stale. Returns a digest of the outcome."""
    length = CUT_LENGTH if kind == "shards" else LENGTH
    with contextlib.ExitStack() as stack:
        target = servers if len(servers) > 1 else servers[0]
        nodes = [stack.enter_context(gp.ParameterServerClient(target, n)) for n in range(2)]
        nodes[0].initialize_parameters(samples.model(0, length), buffers=BUFFERS)
        for version in rounds:
            for node, client in enumerate(nodes):
                values = samples.model(10 * version + node, length)
                base = {"base_version": max(version - node, 0)}
                if kind in PARAMETERS:
                    client.submit_update(values, **base)
                    continue
                optimizer = gp.optim.Adam(0.1 / (1 + version)) if kind == "brought" else None
                client.push_gradients(values, optimizer=optimizer, **base)
        counts = [
            (s.current_round(), s.get_update_count(0), s.get_update_count(1)) for s in servers
        ]
        return hashlib.sha256(repr((bits(nodes[0].pull_parameters()), counts)).encode()).hexdigest()


def _store_server(folder, kind):
    count = 3 if kind == "shards" else 1
    servers = [gp.ParameterServer(num_nodes=2, **SERVERS[kind]()) for _ in range(count)]
    for server in servers:
        server.set_node_weight(1, 3.0)
    if kind == "journal":  # as a kill leaves it
        with tempfile.TemporaryDirectory() as live:
            train(servers, kind, ())
            with gp.serve(servers[0], checkpoint=f"{live}/journal.0.safetensors", journal=True):
                train(servers, kind, range(SAVED_AT))
                for path in pathlib.Path(live).glob("journal.*"):
                    if path.stat().st_size:
                        shutil.copy(path, folder)
    else:
        train(servers, kind, range(SAVED_AT))
        for index, server in enumerate(servers):
            server.save(folder / f"{kind}.{index}.safetensors")
    return train(servers, kind, range(SAVED_AT, ROUNDS))


def run_numpy(strategy, steps, saved=None):
    """Like the two below, returns the weights and the wrapper's state after these steps."""
    weights = samples.model(0, LENGTH) if saved is None else saved[0]
    with gp.DistributedOptimizer(weights, groups(), strategy, buffers=BUFFERS) as optimizer:
        if saved is not None:
            optimizer.load_state_dict(saved[1])
        for step in steps:
            gradients = samples.model(step, LENGTH)
            optimizer.step({name: gradients[name] for name in groups()})
        return weights, optimizer.state_dict()


def _run_module(wrap, steps, saved):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Linear(3, 2))
    adam = torch.optim.AdamW([{"params": each.parameters()} for each in model], 0.01)
    adam.param_groups[1]["lr"] = 0.1
    with wrap(model, adam) as optimizer:
        if saved is not None:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        for step in steps:
            optimizer.zero_grad()
            model(torch.full((2, 4), step / 7)).sin().mean().backward()
            optimizer.step()
        return {k: v.clone() for k, v in model.state_dict().items()}, optimizer.state_dict()


def run_torch(strategy, steps, saved=None):
    from gradpool.torch import DistributedOptimizer

    return _run_module(lambda *both: DistributedOptimizer(*both, strategy), steps, saved)


def run_diloco(steps, saved=None):
    """Each sync gives the server the worker's model, so a new server loses nothing."""
    from gradpool.torch import DiLoCo

    server = gp.ParameterServer(expected_updates_per_round="all", optimizer=gp.optim.SGD(1.0))
    return _run_module(lambda *both: DiLoCo(*both, server, 0, sync_every=2), steps, saved)


def _store_wrapper(folder, kind):
    import pickle

    import torch

    library, _, strategy = kind.partition("-")
    if library == "numpy":
        saved = run_numpy(strategy, range(SAVED_AT))
        (folder / f"{kind}.pickle").write_bytes(pickle.dumps(saved))
    elif library == "torch":
        torch.save(run_torch(strategy, range(SAVED_AT)), folder / f"{kind}.pt")
    else:
        torch.save(run_diloco(range(SAVED_AT)), folder / f"{kind}.pt")


WRAPPERS = [
    *(f"{a}-{b}" for a in ("numpy", "torch") for b in ("all_reduce", "parameter_server")),
    "diloco",
]

if __name__ == "__main__":
    folder, kinds = pathlib.Path(sys.argv[1]), sys.argv[2:] or [*SERVERS, *WRAPPERS]
    folder.mkdir(parents=True)
    digests = {kind: _store_server(folder, kind) for kind in kinds if kind in SERVERS}
    (folder / "digests.json").write_text(json.dumps(digests, indent=1) + "\n")
    for kind in set(kinds) - set(SERVERS):
        _store_wrapper(folder, kind)
