"""Which array belongs to which name, and which version a push is judged by."""

import collections

import numpy as np
import pytest
import torch

import gradpool as gp
from gradpool._client.client import core_of
from gradpool._client.remote_model import RemoteModel
from gradpool._server.machine import write_history
from gradpool._server.parameter_server import coordinator_of
from gradpool._tensors.layout import Layout
from gradpool._update.optimizers import OptimizerMap
from support.journalled import Journalled
from support.servers import eventually, f32

SGD = gp.optim.SGD(1)
ABC = {"a": f32(1), "b": f32(2), "c": f32(3)}


def items(model):
    return {name: array.item() for name, array in model.items()}


@pytest.fixture(params=[1, 2], ids=["one server", "shards"])
def servers(request):
    return [
        gp.ParameterServer(optimizer=SGD, staleness=gp.Staleness(factor=0.5))
        for _ in range(request.param)
    ]


def test_a_list_goes_by_its_names_whatever_the_servers_order(rig, servers):
    numbers = [f32(index) for index in range(12)]
    client = rig.client(0, shards=servers)
    client.initialize_parameters({name: f32(0) for name in sorted(map(str, range(12)))})
    client.submit_update(numbers)  # a step of SGD(1) onto them
    assert items(client.pull_parameters()) == {str(index): index for index in range(12)}
    out = [f32(0) for _ in numbers]
    client.push_pull(numbers[::-1], out=out)
    assert [array.item() for array in out] == [2 * index - 11 for index in range(12)]
    client.pull_parameters(["10"], out=numbers)
    assert [array.item() for array in numbers] == [*range(10), 9, 11]


@pytest.mark.parametrize("names", ["ba", "cab"])
def test_a_list_of_outputs_is_in_the_order_of_the_names(rig, servers, names):
    client, out = rig.client(shards=servers), [f32(0) for _ in names]
    client.initialize_parameters(ABC)
    client.pull_parameters(iter(names), out=out)
    assert out == [ABC[name] for name in names]


def test_each_tensor_has_a_base_and_a_push_takes_its_oldest(rig, servers):
    client = rig.client(0, shards=servers)
    client.initialize_parameters({"a": f32(0), "b": f32(0), "n": np.int8(0), "rest": f32(0, 0, 0)})
    for _ in range(3):
        client.pull_parameters(["a"])
        client.push_gradients({"a": f32(1), "n": np.int8(1)})
    assert client.pull_parameters(["a"])["a"] == -3
    client.push_gradients({"a": f32(8), "b": f32(8)})  # b is three versions old
    assert items(client.pull_parameters(["a", "b"])) == {"a": -4, "b": -1}


def test_a_lost_initialisation_counts_as_version_0_until_a_pull(rig, servers):
    first, late = (rig.client(node, shards=servers) for node in range(2))
    first.initialize_parameters(ABC)
    for _ in range(2):
        first.push_pull({"a": f32(0)})
    assert late.initialize_parameters(ABC) is False
    assert late.push_pull({"a": f32(4)})["a"] == 0
    late.initialize_parameters(ABC)
    assert late.push_pull({"a": f32(4)})["a"] == -4


@pytest.mark.parametrize("restarts", [False, True])
def test_staleness_is_the_number_of_rounds_that_wrote_a_pushed_tensor(tmp_path, restarts):
    """Against a plain list of what each round held. The buffer is in most, and never counts."""
    model = {f"t{number}": f32(0, 0) for number in range(9)}
    random, rounds, expected = np.random.default_rng(0), [], collections.Counter()
    with Journalled(tmp_path / "run", model | {"n": np.int8(0)}, optimizer=SGD) as run:
        client = run.client(0)
        for version in range(120):
            names = set(random.choice(list(model), random.choice([0, 1, 1, 2, 4, 9]), False))
            base = int(random.integers(max(version - 30, 0), version + 1))
            late = sum(bool(names & held) for held in rounds[base:])
            push = {n: gp.Rows([1], f32(1)) if random.random() < 0.5 else f32(1, 1) for n in names}
            push |= {"n": np.int8(1)} if names else {}
            if late:
                with pytest.raises(gp.StaleUpdateError):
                    client.push_gradients(push, base_version=base, staleness=gp.Staleness(late - 1))
            client.push_gradients(push, base_version=base, staleness=gp.Staleness(late))
            rounds.append(names)
            expected[late] += 1
            if restarts and version % 25 == 24:
                run.restart(version % 2 == 0)
        assert run.server.stats().staleness_histogram == expected


def test_the_history_of_writes_is_bounded_and_errs_towards_stale(rig, monkeypatch):
    monkeypatch.setattr(write_history, "_MOST_ROUNDS", 8)
    server = rig.start(ABC, optimizer=SGD)
    client, writes = rig.client(0), coordinator_of(server).initialized().writes
    for name in "a" * 30 + "b" + "a" * 30:
        client.push_gradients({name: f32(0)})
        assert sum(len(versions) for _, versions in writes.partial_rounds()) <= 8
    late = [
        writes.rounds_since(base, [index]) for base, index in [(0, 1), (31, 1), (0, 2), (58, 0)]
    ]
    assert late == [31, 0, 0, 3]  # the first is truly 1


def test_a_pull_that_one_shard_fails_moves_no_base(rig):
    shards = [
        gp.ParameterServer(optimizer=SGD, staleness=gp.Staleness(factor=0.5)) for _ in range(2)
    ]
    client = rig.client(0, shards=shards, timeout=1)
    client.initialize_parameters([f32(0, 0)])
    shards[0].submit_update(1, [f32(0)], base_version=0)
    with pytest.raises(gp.TimeoutError):
        client.pull_parameters(min_version=1)
    assert client.push_pull([f32(2, 2)])["0"].tolist() == [-1, -2]


def test_a_wrapper_has_its_own_order_subset_and_base(rig, servers):
    client, other = rig.client(0, shards=servers), rig.client(1, shards=servers)
    client.initialize_parameters(ABC)
    own = {"c": f32(0), "a": f32(0), "b": f32(0)}
    layout, _ = Layout.of(own)
    remote = RemoteModel(core_of(client), layout)
    remote.pull(layout.write(own, "{}"))
    assert items(own) == items(ABC)
    versions = remote.versions
    other.push_gradients({"b": f32(1)})
    assert remote.changed_since(versions) == [2]
    remote.pull(layout.write(own, "{}"))
    other.push_gradients({"a": f32(0), "b": f32(1), "c": f32(0)})
    client.snapshot()

    gradients = layout.read({"c": f32(2), "a": f32(2)}, "{}", partial=True)
    groups = OptimizerMap.of({"a": SGD, "b": SGD, "c": gp.optim.SGD(10)}, layout)
    remote.push_pull(gradients, layout.write(own, "{}", [0, 1]), groups=groups)
    assert items(own) == {"a": 0, "b": 1, "c": -7}


def test_autograd_is_told_of_a_pull_into_a_torch_tensor(rig, servers):
    client, weight = rig.client(shards=servers), torch.nn.Parameter(torch.ones(2))
    client.initialize_parameters([f32(5, 5)])
    loss = weight.square().sum()
    client.pull_parameters(out=[weight])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_dropped_snapshot_is_given_back_by_an_idle_client(rig):
    model = [np.zeros(2**18, "f")]  # 1 MiB
    server, held = rig.start(model), []
    reader = rig.client()
    for _ in range(8):
        held.append(reader.snapshot())
        server.submit_update(0, model)
    assert rig.transport == "tcp" or server.stats().memory_usage_mb >= 9
    held.clear()
    eventually(lambda: server.stats().memory_usage_mb < 3.1)
