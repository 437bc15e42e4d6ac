"""Averaging and optimizer steps inside one process, every contestant on one thread."""

from collections.abc import Callable
from typing import Any

import numpy as np

import gradpool as gp

from ..harness.limit import FRESH, Pass, bare_loop
from ..harness.processes import require, run
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import Seconds, time_each, time_steps
from ..harness.work import LR, Array, Sweep, Work, verify, verify_mean

_MODELS = 8
_INPUTS = "abcdefgh"  # their names in a bare loop


def _average(work: Work, into_out: bool) -> list[float]:
    gp.set_num_threads(1)
    out = work.parameters() if into_out else None
    return _time_mean(work, lambda models: gp.average(models, out=out))


def _flower(work: Work) -> list[float]:
    """Flower's weighted mean of arrays. `aggregate_inplace` would add deserialising each model."""
    from flwr.server.strategy.aggregate import aggregate

    return _time_mean(work, lambda models: aggregate([(model, 1) for model in models]))


def _numpy(work: Work) -> list[float]:
    """NumPy's best case: with equal weights it adds in place, scales once, allocates nothing."""
    out = work.parameters()

    def mean(models: list[list[Array]]) -> list[Array]:
        for total, first, second, *rest in zip(out, *models, strict=True):
            np.add(first, second, out=total)
            for array in rest:
                total += array
            total *= 1 / len(models)
        return out

    return _time_mean(work, mean)


def _time_mean(work: Work, mean: Callable[[list[list[Array]]], list[Array]]) -> list[float]:
    models = [work.gradients(index) for index in range(_MODELS)]
    seconds = time_steps(lambda: mean(models), work)
    verify_mean(mean(models), models)
    return seconds


def _local_update(work: Work, count: int) -> list[float]:
    gp.set_num_threads(1)
    parameters, gradients = _adam_inputs(work, count)
    with gp.LocalParameterServer(gp.optim.Adam(LR)) as local:
        local.init(0, parameters)
        seconds = time_steps(lambda: local.update(0, gradients, parameters), work)
    _verify_adam(parameters, gradients, work)
    return seconds


def _torch_adam(work: Work, count: int) -> list[float]:
    """Fused Adam. Gradients are added into one kept buffer; a lone one is used as it is."""
    import torch

    parameters, gradients = _adam_inputs(work, count)
    parameter = torch.from_numpy(parameters[0])
    first, *rest = map(torch.from_numpy, gradients)
    parameter.grad = total = torch.empty_like(first) if rest else first
    optimizer = torch.optim.Adam([parameter], LR, fused=True)

    def step() -> None:
        if rest:
            torch.add(first, rest[0], out=total)
            for gradient in rest[1:]:
                total.add_(gradient)
        optimizer.step()

    seconds = time_steps(step, work)
    _verify_adam(parameters, gradients, work)
    return seconds


def _adam_inputs(work: Work, count: int) -> tuple[list[Array], list[Array]]:
    """Parameters and gradients.

    The gradients have both signs: Adam's step hides a sum's size, so only its sign would show that
    one was left out.
    """
    return work.parameters(), [work.gradients(index)[0] - 0.5 for index in range(count)]


def _verify_adam(parameters: list[Array], gradients: list[Array], work: Work) -> None:
    """On a constant gradient g, each of Adam's steps is lr * g / (|g| + eps)."""
    total = sum(gradients[1:], gradients[0])
    verify(
        parameters, (1, work.parameters()), (-LR * work.all_steps, [total / (abs(total) + 1e-8)])
    )


def _alone(sweep: Sweep, package: str, *call: Any) -> Seconds:
    require(package, "torch")
    return run(time_each, sweep, *call)


def _contestant(name: str, sweep: Sweep, package: str, *call: object) -> Contestant:
    return Contestant(name, _alone, sweep, (package, *call))


_LARGE = Sweep.alternating(23_456_789, 25_000_000, 26_214_400, steps=7)
_ADAM_4, _ADAM_1 = (
    Row(
        f"kernels/adam-{count}",
        f"Adam on about 100 MB, {gradients}",
        _contestant(GRADPOOL, _LARGE, "gradpool", _local_update, count),
        (_contestant("torch fused", _LARGE, "torch", _torch_adam, count),),
        target,
        floor=bare_loop(_LARGE, Pass(_INPUTS[:count], updates="pmv"), threads=1),
    )
    for count, gradients, target in ((4, "4 gradients", 1.6), (1, "1 gradient", 1.1))
)

ROWS = [
    Row(
        "kernels/average",
        "Average 8 models of about 100 MB",
        _contestant(GRADPOOL, _LARGE, "gradpool", _average, False),
        (_contestant("Flower", _LARGE, "flwr", _flower),),
        target=5,
        floor=bare_loop(_LARGE, Pass(_INPUTS, writes=FRESH), threads=1),
    ),
    Row(
        "kernels/average-out",
        "Average 8 models of about 100 MB into `out`",
        _contestant(GRADPOOL, _LARGE, "gradpool", _average, True),
        (_contestant("NumPy in place", _LARGE, "numpy", _numpy),),
        target=2,
        floor=bare_loop(_LARGE, Pass(_INPUTS, writes="o"), threads=1),
    ),
    _ADAM_4,
    _ADAM_1,
    _ADAM_1.beside_avx2(),
]
