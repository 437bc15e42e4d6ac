"""Sparse gradients in `gradpool.torch.DistributedOptimizer`, against one process's."""

import pytest
import torch
from torch import nn, optim

import gradpool as gp
import gradpool.torch as gpt
from gradpool._training.reducers import sparse
from support.ranks import run_threads

OPTIMIZERS = {
    "SGD with momentum": lambda model: optim.SGD(model.parameters(), 0.1, momentum=0.9),
    "Adagrad": lambda model: optim.Adagrad(model.parameters(), 0.1),
    "SparseAdam": lambda model: optim.SparseAdam(model.table.parameters(), 0.1),
}
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


class Scorer(nn.Module):
    def __init__(self, rows=30):
        super().__init__()
        table = torch.randn(rows, 4, generator=torch.Generator().manual_seed(0)).double()
        self.table = nn.Embedding.from_pretrained(table, freeze=False, sparse=True)
        self.scale = nn.Parameter(torch.ones(4, dtype=torch.float64))

    def loss(self, rank, step):
        """Rank 1 leaves the table unused in step 1, and so does every rank in step 2."""
        if step == 2 or (rank, step) == (1, 1):
            return self.scale.square().sum()
        ids = torch.randint(30, (3, 4), generator=torch.Generator().manual_seed(10 * step + rank))
        return (self.table(ids) * self.scale).sin().sum()


def trained_alone(name, weights_by_step, clip=None):
    model = Scorer()
    inner = OPTIMIZERS[name](model)
    for step, weights in enumerate(weights_by_step):
        model.zero_grad()
        losses = [w * model.loss(rank, step) for rank, w in enumerate(weights) if w]
        (sum(losses) / sum(weights)).backward()
        if clip is not None:
            gradients = [p.grad for p in model.parameters() if p.grad is not None]
            norm = torch.cat([each.to_dense().flatten() for each in gradients]).norm()
            for each in gradients:
                each.mul_(min(clip / (norm + 1e-6), 1))
        inner.step()
    return model.state_dict()


def train(group, name, weights_by_step, **options):
    model = Scorer()
    with gpt.DistributedOptimizer(model, OPTIMIZERS[name](model), group=group, **options) as opt:
        for step, weights in enumerate(weights_by_step):
            if group.rank >= len(weights):
                break
            model.zero_grad()
            model.loss(group.rank, step).backward()
            opt.step(weight=weights[group.rank])
            assert model.table.weight.grad is None or model.table.weight.grad.is_sparse
        opt.join()
    return model.state_dict()


@pytest.mark.parametrize("options", [{}, {"strategy": "hierarchical"}, {"overlap": True}])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_equal_one_process_with_weights_unused_tables_and_a_rank_that_joins(name, options):
    weights = [(1, 2, 3), (1, 1, 1), (1, 1, 1), (2, 0, 1), (1, 3), (1,)]
    results = run_threads(3, lambda group: train(group, name, weights, **options))
    for result in results:
        torch.testing.assert_close(result, trained_alone(name, weights))
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


def test_clipping_counts_sparse_gradients_and_long_messages_go_in_pieces(monkeypatch):
    monkeypatch.setattr(sparse, "_PIECE_BYTES", 100)
    name, weights = "SGD with momentum", [(1, 2)] * 4
    for result in run_threads(2, lambda group: train(group, name, weights, clip_grad_norm=0.5)):
        torch.testing.assert_close(result, trained_alone(name, weights, clip=0.5))


@pytest.mark.parametrize("overlap", [False, True])
def test_traffic_follows_the_rows(overlap):
    def work(group):
        model = Scorer(rows=100_000)
        inner = optim.SGD(model.parameters(), 0.1)
        with gpt.DistributedOptimizer(model, inner, group=group, overlap=overlap) as opt:
            before = group.stats().bytes_sent
            for step in range(4):
                opt.zero_grad()
                model.loss(group.rank, step).backward()
                opt.step()
            return group.stats().bytes_sent - before

    assert max(run_threads(2, work)) < 100_000  # of a table of 3,200,000


def test_a_row_that_is_not_finite_is_refused_on_every_rank():
    def work(group):
        model = Scorer()
        with gpt.DistributedOptimizer(model, OPTIMIZERS["Adagrad"](model), group=group) as opt:
            (model.table(torch.tensor([3])).sum() * (torch.inf if group.rank else 1)).backward()
            with pytest.raises(gp.NonFiniteError, match=r"'table\.weight' from rank 1"):
                opt.step()
        torch.testing.assert_close(model.state_dict(), Scorer().state_dict())

    run_threads(2, work)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
def test_a_gradient_that_is_sparse_in_every_dimension_keeps_its_elements(dtype):
    def work(group):
        model = nn.ParameterList([torch.zeros(3, 4, dtype=dtype)])
        with gpt.DistributedOptimizer(model, optim.SGD(model.parameters(), 1), group=group) as opt:
            gradient = torch.zeros(3, 4, dtype=dtype)
            gradient[2, group.rank] = 4
            model[0].grad = gradient.to_sparse()
            opt.synchronize()
        assert model[0].grad.indices().tolist() == [[2, 2], [0, 1]]
        assert model[0].grad.values().tolist() == [2, 2]

    run_threads(2, work)


@pytest.mark.parametrize("strategy", ["parameter_server", "asynchronous"])
def test_a_server_strategy_refuses_them_and_names_the_remedy(strategy):
    def work(group):
        model = Scorer()
        inner = OPTIMIZERS["Adagrad"](model)
        with gpt.DistributedOptimizer(model, inner, strategy, group=group) as opt:
            model.loss(group.rank, 0).backward()
            with pytest.raises(TypeError, match=r"'table\.weight' is sparse.*RemoteEmbedding"):
                opt.step()

    run_threads(2, work)
