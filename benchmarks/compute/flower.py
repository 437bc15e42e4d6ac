"""`aggregate_train` of `gradpool.flower.Strategy` and of Flower's own strategies, on one thread.

Both are given the same serialised replies, and return a serialised model.
"""

import logging

import numpy as np

import gradpool as gp

from ..harness.processes import require, run
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import time_steps
from ..harness.work import MB, Work, verify

_MODELS = 8
_WORK = Work.of(20 * MB, steps=7)


def _aggregate(work: Work, median: bool, ours: bool) -> list[float]:
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
    from flwr.serverapp.strategy import FedAvg, FedMedian
    from flwr.supercore.task_identity import TaskIdentity

    from gradpool.flower import Strategy

    logging.getLogger("flwr").setLevel(logging.WARNING)
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = (
        1  # as Flower's runtime does
    )
    gp.set_num_threads(1)
    rule = gp.AveragingStrategy.median() if median else gp.AveragingStrategy.weighted()
    theirs = FedMedian() if median else FedAvg()
    strategy = Strategy(gp.ParameterServer(rule, _MODELS)) if ours else theirs
    models = [work.gradients(index) for index in range(_MODELS)]
    records = [ArrayRecord(model) for model in models]

    def reply(node: int) -> Message:
        arrays = ArrayRecord(dict(records[node]))  # a new record, since FedMedian empties it
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 1})})
        return Message(content, reply_to=Message(RecordDict(), node, "train"))

    def aggregate() -> ArrayRecord:
        return strategy.aggregate_train(1, [reply(node) for node in range(_MODELS)])[0]

    seconds = time_steps(aggregate, work)
    combine = np.median if median else np.mean
    expected = [combine(np.array(each, np.float64), axis=0) for each in zip(*models, strict=True)]
    verify(aggregate().to_numpy_ndarrays(), (1, expected), tolerance=1e-6)
    return seconds


def _measure(work: Work, median: bool, ours: bool) -> object:
    require("flwr")
    return run(_aggregate, work, median, ours)


ROWS = [
    Row(
        f"flower/{name}",
        f"Flower's `aggregate_train`, 8 models of 20 MB, {name}",
        Contestant(GRADPOOL, _measure, _WORK, (median, True)),
        (Contestant(peer, _measure, _WORK, (median, False)),),
        target=target,
    )
    for name, median, peer, target in (
        ("mean", False, "FedAvg", 2),
        ("median", True, "FedMedian", 10),
    )
]
