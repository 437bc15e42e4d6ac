"""How the time of a server step grows with the work. The peer is gradpool on the smaller work."""

import contextlib
from typing import Any, TypeAlias

import gradpool as gp

from ..harness.processes import run
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import time_steps
from ..harness.work import GB, KB, LR, MB, MOMENTUM, Work, verify_sgd
from .server import push_pull, serving, synchronous_rounds

_Call: TypeAlias = tuple[Any, ...]  # a `Contestant`'s fields after its name


def _partial_push(work: Work) -> list[float]:
    with serving(work) as (_, address):
        return run(_push_first_tensor, Work(work.shapes[:1], work.steps), address)


def _push_first_tensor(work: Work, address: str) -> list[float]:
    gradients = {"0": work.gradients()[0]}
    with gp.ParameterServerClient(address, 0) as client:
        seconds = time_steps(lambda: client.push_gradients(gradients), work)
        verify_sgd(client.pull_parameters(["0"]).values(), work, work.all_steps)
    return seconds


def _crowd(work: Work, workers: int) -> list[float]:
    return run(_push_among, work, workers)


def _push_among(work: Work, workers: int) -> list[float]:
    """The mean time of a push in each round. One thread is the server and all its workers."""
    server = gp.ParameterServer(num_nodes=workers, optimizer=gp.optim.SGD(LR, momentum=MOMENTUM))
    server.initialize(work.parameters())
    gradients = work.gradients()
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(gp.ParameterServerClient(server, w)) for w in range(workers)]
        rounds = time_steps(lambda: [each.push_gradients(gradients) for each in clients], work)
        verify_sgd(clients[0].pull_parameters().values(), work, work.all_steps)
    return [seconds / workers for seconds in rounds]


def _row(name: str, title: str, large: _Call, smaller: str, small: _Call, target: float) -> Row:
    baseline = Contestant(f"{GRADPOOL}, {smaller}", *small)
    return Row(f"growth/{name}", title, Contestant(GRADPOOL, *large), (baseline,), target, "cost")


_ROUNDS = Work.of(100 * KB, steps=100)
_CROWDED = Work.of(4 * KB, steps=20)
_ONE_TENSOR = Work.of(4 * KB, steps=800)
_AMONG_MANY = Work(_ONE_TENSOR.shapes + Work.of(GB // 250, 0, tensors=250).shapes, steps=800)

ROWS = [
    _row(
        "bytes",
        "Server step, 500 MB",
        (push_pull, Work.of(500 * MB, steps=7)),
        "50 MB",
        (push_pull, Work.of(50 * MB, steps=30)),
        12,
    ),
    _row(
        "tensors",
        "Server step, 10,000 tensors of 1 KB",
        (push_pull, Work.of(KB, steps=50, tensors=10_000)),
        "1,000 tensors",
        (push_pull, Work.of(KB, steps=200, tensors=1000)),
        12,
    ),
    _row(
        "workers",
        "Synchronous round of 100 KB, 40 workers",
        (synchronous_rounds, _ROUNDS, (40,)),
        "4 workers",
        (synchronous_rounds, _ROUNDS, (4,)),
        12,
    ),
    _row(
        "crowd",
        "Push of 4 KB in a round of 1,000 workers",
        (_crowd, _CROWDED, (1000,)),
        "50 workers",
        (_crowd, _CROWDED, (50,)),
        1.5,
    ),
    _row(
        "partial-push",
        "Push of one 4 KB tensor into a 1 GB model",
        (_partial_push, _AMONG_MANY),
        "4 KB model",
        (_partial_push, _ONE_TENSOR),
        3,
    ),
]
