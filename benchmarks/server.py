"""A server step: a worker sends gradients, a server process takes a momentum-SGD step, and the
worker has the new parameters in its own arrays."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

import gradpool as gp

from . import server_peers
from .processes import Job, pause, rank, ranks, run
from .rows import GRADPOOL, Contestant, Row
from .timing import time_steps
from .work import KB, LR, MB, MOMENTUM, Work, gpt2, resnet50, verify_sgd


@contextlib.contextmanager
def serving(work: Work, **settings: Any) -> Iterator[tuple[Job, str]]:
    """A process that serves `work.parameters()`, and its address."""
    with Job(_serve, work, settings) as job:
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


def _row(name: str, title: str, work: Work, target: float | None, ours: Any = push_pull) -> Row:
    peers = (
        Contestant("Ray", server_peers.ray_actor, work),
        Contestant("torch RPC", server_peers.torch_rpc, work),
    )
    subject = Contestant(GRADPOOL, ours, work)
    return Row(f"server/{name}", f"Server step, {title}", subject, peers, target)


_LARGE = Work.of(100 * MB, steps=15)

ROWS = [
    _row("100mb", "100 MB", _LARGE, 2),
    _row("100mb-zero-copy", "100 MB, no copies", _LARGE, 4, _zero_copy),
    _row("4mb", "4 MB", Work.of(4 * MB, steps=80), 3),
    _row("4kb", "4 KB", Work.of(4 * KB, steps=800), 6),
    _row("1000-tensors", "1,000 tensors of 1 KB", Work.of(KB, steps=30, tensors=1000), 25),
    Row(
        "server/100mb-tcp",
        "Server step, 100 MB over TCP",
        Contestant(GRADPOOL, push_pull, _LARGE, ("tcp",)),
        (Contestant("bare socket echo", server_peers.socket_echo, _LARGE),),
        1.25,
        "cost",
    ),
    _row("bfloat16", "50 MB of bfloat16", Work.of(50 * MB, steps=11, dtype="bfloat16"), None),
    _row("resnet50", "ResNet-50 (102 MB)", Work(resnet50(), steps=11), None),
    _row("gpt2", "GPT-2 (498 MB)", Work(gpt2(), steps=5), None),
]
