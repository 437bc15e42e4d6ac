"""Sparse gradients under a GradScaler."""

import torch

import gradpool.torch as gpt
from support.ranks import run_threads


def test_a_step_unscales_sparse_gradients():
    def work(group):
        model = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
        scaler = torch.amp.GradScaler("cpu", init_scale=8)
        sgd = torch.optim.SGD(model.parameters(), 1.0)
        with gpt.DistributedOptimizer(model, sgd, group=group) as opt:
            scaler.scale(model(torch.tensor([group.rank, 2])).sum()).backward()
            scaler.step(opt)
        return model.weight.flatten().tolist()

    assert run_threads(2, work) == [[-0.5, -0.5, -1]] * 2
