"""A torch script with a loader, validation and a checkpoint, and one plain process to compare."""

import dataclasses

import torch
import torch._dynamo  # so that ranks are forked with it
from torch.utils.data import TensorDataset

import gradpool as gp
import gradpool.torch

COUNT, SIZE, EPOCHS, PER_EPOCH = 35, 8, 3, 5  # the last batch has 3 rows, which only one rank gets
_generator = torch.Generator().manual_seed(0)
DATA, HELD_OUT = (
    TensorDataset(*(torch.randn(n, k, generator=_generator, dtype=torch.float64) for k in (4, 1)))
    for n in (COUNT, 23)
)


def build(seed=0):
    """The rate follows the steps, and the weight decay the validation, so that neither may slip."""
    generator = torch.Generator().manual_seed(seed)
    model = torch.nn.Linear(4, 1, dtype=torch.float64)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, generator=generator)
    adam = torch.optim.AdamW(model.parameters(), 0.05)
    return model, adam, torch.optim.lr_scheduler.ExponentialLR(adam, 0.95)


def errors(model, x, y):
    return (model(x) - y).square()


def one_process(steps=EPOCHS * PER_EPOCH):
    """Its weights, and each epoch's error on the held-out rows."""
    model, adam, scheduler = build()
    history = {}
    with gp.DistributedOptimizer([torch.zeros(1)], gp.optim.SGD(), group=gp.Group(0, 1)) as order:
        for step, rows in zip(range(steps), order.batches(COUNT, SIZE, epochs=10**6), strict=False):
            order.step([None])
            adam.zero_grad()
            errors(model, *DATA[rows]).mean().backward()
            adam.step()
            scheduler.step()
            if (step + 1) % PER_EPOCH == 0:
                history[step // PER_EPOCH] = error = errors(model, *HELD_OUT[:]).sum().item()
                adam.param_groups[0]["weight_decay"] = error / 1000
    return flat(model), history


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


@dataclasses.dataclass
class Run:
    """One rank's account of its job."""

    began: int
    steps: int = 0
    weights: object = None
    history: dict = dataclasses.field(default_factory=dict)
    evaluated: int = 0  # rows


def train(hook=lambda where, opt: None, *, seed=0, epochs=EPOCHS, loading=None, **where):
    """`hook` is called in each "batch", after each "step", and "in" and "after evaluate"."""
    model, adam, scheduler = build(seed)
    if "elastic" in where:
        where["carry"] = [scheduler]

    def validate(batch):
        hook("in evaluate", opt)
        run.evaluated += len(batch[0])
        return {"error": errors(model, *batch).sum(), "rows": len(batch[0])}

    with gradpool.torch.DistributedOptimizer(model, adam, **where) as opt:
        run = Run(opt.steps)
        loader = opt.loader(DATA, SIZE, epochs=epochs, **loading or {})
        for epoch in range(loader.epoch, epochs):
            for x, y in loader:
                hook("batch", opt)
                opt.zero_grad()
                errors(model, x, y).mean().backward()
                opt.step()
                if opt.stepped:
                    scheduler.step()
                hook("step", opt)
            totals = opt.evaluate(HELD_OUT, 4, validate)
            assert totals["rows"] == len(HELD_OUT)
            if opt.steps != (epoch + 1) * PER_EPOCH:  # it has stopped, or has been left behind
                if opt.steps < (epoch + 1) * PER_EPOCH:
                    break
            else:
                run.history[epoch] = totals["error"]
            adam.param_groups[0]["weight_decay"] = totals["error"] / 1000
            hook("after evaluate", opt)
    run.steps, run.weights = opt.steps, flat(model)
    return run


def check(runs, steps=EPOCHS * PER_EPOCH):
    """That they have the same bits, and one process's weights and validation errors."""
    weights, history = one_process(steps)
    assert runs and len({run.weights.tobytes() for run in runs}) == 1, "the ranks differ"
    assert {run.steps for run in runs} == {steps}
    torch.testing.assert_close(runs[0].weights, weights, rtol=1e-8, atol=1e-10)
    for run in runs:
        torch.testing.assert_close(run.history, {epoch: history[epoch] for epoch in run.history})
