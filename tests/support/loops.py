"""Ordinary training loops, drawn from a seed. One program runs alone, under DDP or under a wrapper.

The loss is a mean over rows, so however the ranks share a batch, one process on all of it is right.
"""

import contextlib
import copy
import dataclasses
import random

import numpy as np
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import gradpool.torch as gpt
from support.modules import noise, seeded

ROWS, BATCH, EPOCHS = 26, 12, 2  # so an epoch ends with two rows, and a third rank has none
STEPS = 6
X, Y = noise(ROWS, 3, seed=1).double(), 3 * noise(ROWS, seed=2).double()
OVERFLOW_AT, SKIP_AT, RESUME_AT = 1, 3, 4

CHOICES = {
    "optimizer": ["sgd", "adamw"],
    # How the ranks' shares are weighed. They are equal, or else uneven and at times empty.
    "weights": ["equal", "batches", "weighted", "step", "synchronize"],
    "empty_backward": [False, True],  # whether an empty share has its backward pass all the same
    "passes": [1, 2, "uneven"],
    "no_sync": [False, True],
    "zeroing": ["optimizers", "model", "in place", ".data"],
    "clip": [None, None, "norm", "value", ".data", "hook", "argument"],
    "scaler": [None, None, "step", "unscale"],
    "scheduler": [None, "cosine", "chained"],
    "second": [None, None, "before", "after", "wrapped"],
    "teacher": [None, "hook", "loop", "apart"],
    "decay": [None, None, None, "before", "after"],
    "recompute": [None, None, "reentrant", "plain"],
    "skips": [False, False, True],
    "evaluates": [False, True],
    "resumes": [False, False, True],
    "overlap": [False, True],
}
Loop = dataclasses.make_dataclass("Loop", CHOICES, frozen=True, namespace={"__module__": __name__})


def draw(seed, **fixed):
    rng = random.Random(seed)
    loop = {name: rng.choice(values) for name, values in CHOICES.items()} | fixed
    if loop["scaler"] == "step" and loop["clip"] in ("norm", "value", ".data"):
        loop["scaler"] = "unscale"
    return Loop(**loop)


def reasons_to_refuse(loop, strategy):
    """Patterns of the refusals that a loop may meet. With none, it must give the right result."""
    clips = loop.clip in ("norm", "value", ".data")
    if strategy == "parameter_server":
        causes = {
            "was edited after backward": clips or loop.clip == "hook",
            "as under a second optimizer": loop.second in ("before", "after"),
            "the server steps its own copy": loop.decay,
            r"synchronize\(\) does not apply": loop.weights == "synchronize",
        }
    else:
        acts_early = clips or loop.scaler == "unscale" or loop.second == "before" or loop.skips
        sits_out = loop.weights != "equal" and not loop.empty_backward
        further = not loop.no_sync and loop.passes != 1 and (loop.passes == "uneven" or sits_out)
        waits = loop.weights == "synchronize"
        causes = {
            "a weight was given after": acts_early and loop.weights == "step",
            "has made a further backward pass": acts_early and further and not waits,
            "the ranks' values of 'head": sits_out and loop.second == "before" and not waits,
        }
    return [pattern for pattern, applies in causes.items() if applies]


class Net(nn.Module):
    """`rare` is used by a few rows only, `idle` by none, and `teacher` gives a part of the loss."""

    def __init__(self):
        super().__init__()
        self.trunk, self.middle, self.head = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.rare, self.idle = nn.Linear(4, 1), nn.Linear(1, 1)
        self.teacher = nn.Linear(3, 4).requires_grad_(False)

    def forward(self, rows, teacher, recompute=None):
        features = self.trunk(X[rows])
        loss = (features - teacher(X[rows])).square().sum()
        for _ in range(2):  # so that a reentrant pass adds to the same gradients twice
            if recompute:
                features = checkpoint(self.middle, features, use_reentrant=recompute == "reentrant")
            else:
                features = self.middle(features)
            features = features.tanh()
        if (chosen := rows % 7 == 0).any():
            loss = loss + self.rare(features[chosen]).square().sum()
        return loss + (self.head(features)[:, 0] - Y[rows]).square().sum()


class Program:
    """A loop's objects, and its body. `wrap` is given the module, an optimizer and the `carry`."""

    def __init__(self, loop, wrap=None, rank=0, size=1, seed=0):
        self.loop, self.rank, self.size, self.wrapped = loop, rank, size, wrap is not None
        self.model = self.forward = model = seeded(Net, seed).double()
        self.teacher = seeded(Net).double().teacher if loop.teacher == "apart" else model.teacher
        first = [p for n, p in model.named_parameters() if not (loop.second and "head" in n)]
        if loop.optimizer == "sgd":
            self.inner = optim.SGD(first, 0.02, momentum=0.5, weight_decay=0.1)
        else:
            self.inner = optim.AdamW(first, 0.02)
        self.second = loop.second and optim.SGD(model.head.parameters(), 0.03, momentum=0.5)
        self.scaler = torch.amp.GradScaler("cpu", 256, growth_interval=2, enabled=bool(loop.scaler))
        self.schedulers = []
        if loop.scheduler:
            self.schedulers.append(optim.lr_scheduler.CosineAnnealingLR(self.inner, 2 * STEPS))
        if loop.scheduler == "chained":
            self.schedulers.append(optim.lr_scheduler.ExponentialLR(self.inner, 0.9))
        if loop.teacher in ("hook", "apart"):
            self.inner.register_step_post_hook(lambda *_: self.move_teacher())
        if loop.clip == "hook":
            self.inner.register_step_pre_hook(lambda *_: self.clip("norm"))
        model.trunk.bias.register_hook(lambda gradient: gradient / 2)
        self.opt = self.inner
        if wrap is not None:
            self.scaler.scale(torch.ones(()))  # since a first share may be empty
            options = {"clip_grad_norm": 1.0} if loop.clip == "argument" else {}
            self.opt = wrap(model, self.inner, [self.scaler, self.teacher], **options)
            if loop.second == "wrapped":
                self.second = wrap(model, self.second, [])

    def run(self, each_batch=lambda: None):
        """Trains, and returns what all ways to do so must agree on."""
        for step, rows in self.shares():
            each_batch()
            self.one_step(step, torch.as_tensor(rows))
            if self.loop.evaluates and self.rank == 0:
                loss = self.model(torch.arange(ROWS), self.teacher)
                torch.autograd.grad(loss, self.model.trunk.weight)
            if self.loop.resumes and step == RESUME_AT:
                self.spoil_and_resume()
        return copy.deepcopy((self.model.state_dict(), self.teacher.state_dict()))

    def close(self):
        for each in (self.second, self.opt):
            if isinstance(each, gpt.DistributedOptimizer):
                each.close()

    def shares(self):
        if self.loop.weights == "batches" and self.wrapped:
            for rows in self.opt.batches(ROWS, BATCH, epochs=EPOCHS):
                yield self.opt.steps, rows
            return
        for step, batch in enumerate(whole_batches()):
            if self.loop.weights == "equal":
                yield step, np.resize(batch, BATCH)[self.rank :: self.size]
            else:
                cuts = [0, *[1, 5][: self.size - 1], BATCH]
                yield step, batch[cuts[self.rank] : cuts[self.rank + 1]]

    def one_step(self, step, rows):
        loop, opt, scaler = self.loop, self.opt, self.scaler
        weights = loop.weights if self.wrapped else None
        self.zero_grad()
        with opt.weighted(len(rows)) if weights == "weighted" else contextlib.nullcontext():
            if len(rows) or loop.empty_backward:
                self.backward(step, rows)
        if weights == "synchronize":
            opt.synchronize(weight=len(rows))
        has_gradients = self.model.trunk.weight.grad is not None
        if loop.scaler and not has_gradients:  # GradScaler raises for an optimizer that has none
            for parameter in (self.model.trunk.bias, self.model.head.bias):
                parameter.grad = torch.zeros_like(parameter)
        if loop.scaler == "unscale":
            scaler.unscale_(opt)
        self.clip(None if loop.clip == "argument" and self.wrapped else loop.clip)
        if loop.skips and step == SKIP_AT and not loop.scaler:
            # Only ranks that have made the same passes can leave out the step together.
            together = (loop.weights == "equal" or loop.empty_backward) and (
                loop.passes != "uneven" or loop.no_sync
            )
            if together and loop.weights != "batches":
                return
            self.model.zero_grad()
        late = {"weight": len(rows)} if weights == "step" else {}
        self.decay("before")
        if loop.second == "before":
            scaler.step(self.second)
        scaler.step(opt, **late)
        if loop.second == "after":
            scaler.step(self.second)
        elif loop.second == "wrapped":
            own = {"weight": len(rows)} if weights not in (None, "equal") else {}
            scaler.step(self.second, **own)
        scaler.update()
        for scheduler in self.schedulers:
            scheduler.step()
        self.decay("after")
        if loop.teacher == "loop":
            self.move_teacher()

    def backward(self, step, rows):
        loop, syncer = self.loop, self.opt if self.wrapped else self.forward
        passes = 1 + (self.rank + step) % 3 if loop.passes == "uneven" else loop.passes
        for number, part in enumerate(rows.tensor_split(passes), 1):
            quiet = loop.no_sync and number < passes and hasattr(syncer, "no_sync")
            with syncer.no_sync() if quiet else contextlib.nullcontext():
                loss = self.forward(part, self.teacher, loop.recompute) / len(rows)
                if loop.scaler and step == OVERFLOW_AT and self.rank == 0:
                    loss = loss * torch.inf
                self.scaler.scale(loss).backward()

    def zero_grad(self):
        if self.loop.zeroing == "optimizers":
            for each in filter(None, (self.opt, self.second)):
                each.zero_grad()
        elif self.loop.zeroing == ".data":
            for parameter in self.model.parameters():
                if parameter.grad is not None:
                    parameter.grad.data.zero_()
        else:
            self.model.zero_grad(set_to_none=self.loop.zeroing == "model")

    def clip(self, how):
        parameters = [p for p in self.inner.param_groups[0]["params"] if p.grad is not None]
        if how == "norm" or (how == "argument" and not self.loop.scaler):
            nn.utils.clip_grad_norm_(parameters, 1.0)
        elif how == "argument":  # which clips once the step has unscaled
            scale = 1.0 if self.loop.scaler == "unscale" else self.scaler.get_scale()
            norm = nn.utils.get_total_norm([p.grad for p in parameters]) / scale
            nn.utils.clip_grads_with_norm_(parameters, 1.0, norm.nan_to_num(1, 1))
        for parameter in parameters if how in ("value", ".data") else ():
            (parameter.grad if how == "value" else parameter.grad.data).clamp_(-0.3, 0.3)

    @torch.no_grad()
    def decay(self, when):
        if self.loop.decay == when:
            self.model.middle.weight.mul_(0.9)

    @torch.no_grad()
    def move_teacher(self):
        self.teacher.weight.lerp_(self.model.trunk.weight, 0.5)

    def spoil_and_resume(self):
        owners = [self.model, self.opt, self.scaler, *self.schedulers]
        saved = copy.deepcopy([each.state_dict() for each in owners])
        with torch.no_grad():
            self.model.trunk.weight.add_(1 + self.rank)
        self.inner.param_groups[0]["lr"] = 9.0
        for each, state in zip(owners, saved, strict=True):
            each.load_state_dict(state)


def whole_batches():
    """Those that `batches()` cuts into shares."""
    for epoch in range(EPOCHS):
        order = np.random.RandomState([0, 0, 0, epoch]).permutation(ROWS)
        yield from np.split(order, range(BATCH, ROWS, BATCH))
