"""DiLoCo workers whose numbers can be followed by hand."""

import torch
from torch import nn, optim

import gradpool as gp
import gradpool.torch as gpt

PLAIN = gp.optim.SGD(1)
EVERYONE = {"expected_updates_per_round": "all"}


def counters(server, worker_id=None, *, size=1, slope=1.0, **options):
    """A model of `size` numbers at 0, and a DiLoCo whose inner step lowers each by `slope`."""
    model = nn.ParameterList([torch.zeros(1) for _ in range(size)])
    for parameter in model:
        parameter.grad = torch.tensor([slope])
    options = {"outer_optimizer": PLAIN, "sync_every": size} | options
    return model, gpt.DiLoCo(model, optim.SGD(model.parameters(), 1), server, worker_id, **options)


def values(model):
    return [parameter.item() for parameter in model]


def served(server):
    return [array.item() for array in server.snapshot().values()]


def run(opt, steps, **options):
    for _ in range(steps):
        opt.step(**options)


def together(rig, *calls):
    """Each call's result, from a thread of its own."""
    return [future.result(60) for future in [rig.background(call) for call in calls]]
