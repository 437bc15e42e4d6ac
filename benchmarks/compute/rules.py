"""A round under the median or the trimmed mean, in one process and on one thread.

gradpool's time is eight `submit_update` calls and reading the result, so it includes the finite
checks and the copies of the seven models that wait. Flower is timed on `aggregate_median` and
`aggregate_trimmed_avg` alone.
"""

from collections.abc import Callable

import numpy as np

import gradpool as gp

from ..harness.processes import require, run
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import time_steps
from ..harness.work import MB, Array, Work, verify

_MODELS = 8
_WORK = Work.of(20 * MB, steps=7)

Models = list[list[Array]]


def _gradpool_round(work: Work, fraction: float | None) -> list[float]:
    """A whole round: the server also checks each model, and copies those that must wait."""
    gp.set_num_threads(1)
    strategies = gp.AveragingStrategy
    strategy = strategies.median() if fraction is None else strategies.trimmed_mean(fraction)
    server = gp.ParameterServer(strategy, num_nodes=_MODELS)
    server.initialize(work.parameters())

    def close_round(models: Models) -> list[Array]:
        for node, model in enumerate(models):
            server.submit_update(node, model)
        return server.get_global_parameters()

    return _time(work, fraction, close_round)


def _flower_round(work: Work, fraction: float | None) -> list[float]:
    """Flower's function on arrays. A whole round would add deserialising each model."""
    from flwr.server.strategy.aggregate import aggregate_median, aggregate_trimmed_avg

    def combine(models: Models) -> list[Array]:
        results = [(model, 1) for model in models]
        combined: list[Array] = (
            aggregate_median(results)
            if fraction is None
            else aggregate_trimmed_avg(results, fraction)
        )
        return combined

    return _time(work, fraction, combine)


def _time(
    work: Work, fraction: float | None, combine: Callable[[Models], list[Array]]
) -> list[float]:
    """Times `combine`, and checks it against sorting. A `fraction` of None is the median."""
    models = [work.gradients(index) for index in range(_MODELS)]
    seconds = time_steps(lambda: combine(models), work)
    dropped = (_MODELS - 1) // 2 if fraction is None else int(fraction * _MODELS)
    expected = [
        np.sort(arrays, axis=0)[dropped : _MODELS - dropped].mean(axis=0, dtype=np.float64)
        for arrays in zip(*models, strict=True)
    ]
    verify(combine(models), (1, expected), tolerance=1e-6)
    return seconds


def _gradpool(work: Work, fraction: float | None) -> object:
    return run(_gradpool_round, work, fraction)


def _flower(work: Work, fraction: float | None) -> object:
    require("flwr")
    return run(_flower_round, work, fraction)


ROWS = [
    Row(
        f"rules/{name}",
        f"A round of 8 models of 20 MB, {title}",
        Contestant(GRADPOOL, _gradpool, _WORK, (fraction,)),
        (Contestant("Flower", _flower, _WORK, (fraction,)),),
        target=10,
    )
    for name, title, fraction in (
        ("median", "median", None),
        ("trimmed-mean", "trimmed mean of 0.2", 0.2),
    )
]
