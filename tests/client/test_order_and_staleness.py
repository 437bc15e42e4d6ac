"""Which array belongs to which name, and which version a push is judged by."""

import numpy as np
import pytest
import torch

import gradpool as gp
from gradpool._client.client import core_of
from gradpool._client.remote_model import RemoteModel
from gradpool._tensors.layout import Layout
from gradpool._update.optimizers import OptimizerMap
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
    mark = remote.mark()
    other.push_gradients({"b": f32(1)})
    assert remote.changed_since(mark) == [2]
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
