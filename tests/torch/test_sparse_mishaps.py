"""Remote tables beside the parts of torch and of a server that could lose or double a gradient."""

import pytest
import torch
from torch import nn, optim

import gradpool as gp
from gradpool.torch import RemoteEmbedding, RemoteEmbeddingBag, RemoteOptimizer
from support.servers import Rig

ROW = torch.tensor([1])
TABLE = torch.arange(8.0).reshape(4, 2)


@pytest.fixture
def rig():
    with Rig("local") as rig:
        yield rig


def start(rig, **settings):
    return rig.start({"table": TABLE}, optimizer=gp.optim.SGD(1.0), **settings)


def moved(server):
    return (TABLE[1, 0] - server.snapshot()["table"][1, 0]).item()


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_gradient_that_another_optimizer_cleared_is_not_lost_silently(rig, options, set_to_none):
    start(rig)
    model = nn.Sequential(table := RemoteEmbedding(rig.client(0), "table"), nn.Linear(2, 1))
    dense = optim.Adam(model.parameters(), **options)
    table.push()
    model(ROW).sum().backward()
    dense.step()
    dense.zero_grad(set_to_none)
    model(ROW).sum().backward()
    with pytest.raises(ValueError, match="push before zeroing"):
        table.push()


def test_the_dense_layers_can_be_clipped_by_their_largest_element(rig):
    start(rig)
    model = nn.Sequential(RemoteEmbedding(rig.client(0), "table"), nn.Linear(2, 1))
    model(ROW).sum().backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 1, norm_type="inf") == 3


def test_a_skipped_step_casts_no_vote(rig):
    server = start(rig, strategy=gp.AveragingStrategy.median(), num_nodes=3)
    for worker, factor in enumerate([torch.inf, torch.inf, 1.0]):
        table, scaler = RemoteEmbedding(rig.client(worker), "table"), torch.amp.GradScaler("cpu")
        scaler.scale(table(ROW).sum() * factor).backward()
        scaler.step(RemoteOptimizer(table))
    assert moved(server) == 1


def test_a_repeated_step_does_not_count_twice_on_the_server_that_took_it(rig):
    servers, tables = [], nn.ModuleList()
    for _ in range(2):
        servers.append(start(rig, staleness=gp.Staleness(limit=0)))
        tables.append(RemoteEmbedding(rig.client(0), "table"))
    remote = RemoteOptimizer(tables)
    sum(table(ROW).sum() for table in tables).backward()
    rig.client(1).push_gradients({"table": torch.zeros(4, 2)}, base_version=0)
    for _ in range(2):
        with pytest.raises(gp.StaleUpdateError, match="version 0"):
            remote.step()
    assert list(map(moved, servers)) == [1, 0]


def test_a_bag_takes_jagged_input(rig):
    start(rig)
    ids, weights = (
        torch.nested.nested_tensor_from_jagged(values, torch.tensor([0, 1, 3]))
        for values in (torch.tensor([3, 0, 1]), torch.tensor([0.5, 2.0, -1.0]))
    )
    actual = RemoteEmbeddingBag(rig.client(0), "table", "sum")(ids, per_sample_weights=weights)
    assert actual.tolist() == [[3, 3.5], [-2, -1]]
