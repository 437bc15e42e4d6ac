"""A server step: a worker sends gradients, a server process takes a momentum-SGD step, and the
worker has the new parameters in its own arrays.

That is `push_pull(out=)`, with the finite check on. "No copies" is a push of `gradient_arrays()`
and a `snapshot()`; the peers then do not copy their reply either. Ray and torch RPC step on one
thread and on every core, and the faster counts. They keep float32 master weights for bfloat16.

A model given by its size alone is one float32 tensor. ResNet-50 and GPT-2 are those architectures'
shapes.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

import gradpool as gp

from ..harness.limit import Pass, bare_loop
from ..harness.processes import Job, pause, rank, ranks, run
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import time_each, time_steps
from ..harness.work import KB, LR, MB, MOMENTUM, Sweep, Work, gpt2, resnet50, verify_sgd
from . import server_peers


@contextlib.contextmanager
def serving(work: Work, **settings: Any) -> Iterator[tuple[Job, str]]:
    """A process that serves `work.parameters()`, and its address."""
    # The server copies its model, so it need not import torch to allocate one.
    with Job(_serve, dataclasses.replace(work, memory="NumPy"), settings) as job:
        yield job, job.receive()


def _serve(work: Work, settings: dict[str, Any]) -> None:
    server = gp.ParameterServer(**{"optimizer": gp.optim.SGD(LR, momentum=MOMENTUM), **settings})
    server.initialize(work.parameters())
    with gp.serve(server) as endpoint:
        pause(endpoint.address)


def push_pull(work: Work, transport: str = "auto") -> list[float]:
    with serving(work) as (_, address):
        return run(_push_pull, work, address, transport)


def synchronous_rounds(work: Work, workers: int) -> list[float]:
    with serving(work, num_nodes=workers) as (_, address):
        return run(_push_pull, work, address, "auto", launcher=ranks(workers))


def _push_pull(work: Work, address: str, transport: str) -> list[float]:
    gradients, parameters = work.gradients(), work.parameters()
    with gp.ParameterServerClient(address, rank(), transport=transport) as client:
        seconds = time_steps(lambda: client.push_pull(gradients, out=parameters), work)
    verify_sgd(parameters, work, work.all_steps)
    return seconds


def _zero_copy(work: Work) -> list[float]:
    with serving(work) as (_, address):
        return run(_push_and_snapshot, work, address)


def _push_and_snapshot(work: Work, address: str) -> list[float]:
    with gp.ParameterServerClient(address, 0) as client:
        gradients = client.gradient_arrays()
        for array, values in zip(gradients.values(), work.gradients(), strict=True):
            np.copyto(array, values)
        snapshot = client.snapshot()

        def step() -> None:
            nonlocal snapshot  # held from step to step, as by a worker that computes on it
            client.push_gradients(gradients)
            snapshot = client.snapshot()

        seconds = time_steps(step, work)
    verify_sgd(snapshot.values(), work, work.all_steps)
    return seconds


def _row(
    name: str, title: str, sweep: Sweep, target: float | None, *passes: Pass, copies: bool = True
) -> Row:
    peers = (
        Contestant("Ray", server_peers.ray_actor, sweep, (copies,)),
        Contestant("torch RPC", server_peers.torch_rpc, sweep, (copies,)),
    )
    subject = Contestant(GRADPOOL, time_each, sweep, (push_pull if copies else _zero_copy,))
    floor = bare_loop(sweep, *passes) if passes else None
    return Row(f"server/{name}", f"Server step, {title}", subject, peers, target, floor=floor)


def _only(work: Work) -> Sweep:
    return Sweep((work,))


_LARGE = Sweep.alternating(23_456_789, 25_000_000, 26_214_400, steps=7)
# The arrays: the worker's gradients, those in shared memory, the momentum, this version of the
# parameters, the next, and the worker's own. No step may begin before all are known to be finite.
_COPY_IN, _CHECK = Pass("g", writes="s"), Pass("s")
_STEP, _COPY_OUT = Pass("sv", "m", "n"), Pass("n", writes="w")
_LARGE_ROW = _row("100mb", "about 100 MB", _LARGE, 2.5, _COPY_IN, _STEP, _COPY_OUT)

ROWS = [
    _LARGE_ROW,
    _LARGE_ROW.beside_avx2(),
    _row("100mb-zero-copy", "about 100 MB, no copies", _LARGE, 3.5, _CHECK, _STEP, copies=False),
    _row("4mb", "about 4 MB", Sweep.alternating(876_543, 10**6, 2**20, steps=40), 4.5),
    _row("4kb", "about 4 KB", Sweep.alternating(877, 1000, 2**10, steps=400), 20),
    _row("1000-tensors", "1,000 tensors of 1 KB", _only(Work.of(KB, steps=20, tensors=1000)), 60),
    Row(
        "server/100mb-tcp",
        "Server step, about 100 MB over TCP",
        Contestant(GRADPOOL, time_each, _LARGE, (push_pull, "tcp")),
        (
            Contestant(
                "bare socket echo", time_each, _LARGE, (server_peers.socket_echo,), is_bound=True
            ),
        ),
        1.2,
        "cost",
    ),
    _row("bfloat16", "50 MB of bfloat16", _only(Work.of(50 * MB, 7, dtype="bfloat16")), None),
    _row("resnet50", "ResNet-50 (102 MB)", _only(Work(resnet50(), steps=7)), None),
    _row("gpt2", "GPT-2 (498 MB)", _only(Work(gpt2(), steps=3)), None),
]
