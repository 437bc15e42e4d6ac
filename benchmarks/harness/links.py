"""Hosts with slow links, for the rows that need them, and the model that those rows share.

    with network(3, "200mbit") as (server, *workers), start(server, serve) as job:
        results = run_on(workers, work, job.receive())

A host is a network namespace on a bridge that leads nowhere else, and its link is limited each way.
Compute is a sleep, as an accelerator's is to its host.
"""

import contextlib
import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .processes import Job, Unavailable, require
from .work import MB, Work

Host = Any  # a tests.support.namespaces.Host, with `ip` and `bytes_sent()`

PORT = 5000  # any port is free on a new host
BLOCKS, MODEL_BYTES = 20, 16 * MB
_TOKEN = secrets.token_hex(16)


def model_work(steps: int) -> Work:
    """The model of 16 MB in 20 blocks."""
    return Work.of(MODEL_BYTES // BLOCKS, steps, tensors=BLOCKS)


@contextlib.contextmanager
def network(count: int, rate: str | list[str | None] | None, **links: Any) -> Iterator[list[Host]]:
    """`count` hosts. `rate` is as "200mbit", or a list of one for each, with None for no limit.

    `links` are `rtt_ms`, `loss` and `congestion`, as in `tests.support.namespaces.cluster`.
    """
    require("pytest")
    import pytest
    from tests.support import namespaces

    with contextlib.ExitStack() as stack:
        try:
            hosts = stack.enter_context(namespaces.cluster(count, rate=rate, **links))
        except pytest.skip.Exception as reason:
            raise Unavailable(str(reason)) from None
        yield hosts


def start(host: Host, function: Callable[..., Any], *args: Any) -> Job:
    """Calls `function(*args)` in a process on `host`. All such processes share a token."""
    variables = ["GLOO_SOCKET_IFNAME=eth0", "GRADPOOL_NUM_THREADS=1"]
    launcher = host.command("env", *variables, sys.executable)
    return Job(function, *args, launcher=launcher, env={**os.environ, "GRADPOOL_TOKEN": _TOKEN})


def run_on(hosts: Sequence[Host], function: Callable[..., Any], *args: Any) -> list[Any]:
    """What `function(index, *args)` returns on each of the hosts, where they all run at once."""
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(start(h, function, i, *args)) for i, h in enumerate(hosts)]
        return [job.result() for job in jobs]


def sleeping_model(work: Work, worker: int, seconds: float) -> Any:
    """A torch module that starts as `work.parameters()`, and whose `model()` is a loss.

    Its gradients are always `work.gradients(worker)`. A forward and a backward pass take `seconds`
    together, two thirds of it in the backward pass, and less in proportion if the work is scaled.
    """
    import torch

    gradients = [torch.from_numpy(array) for array in work.gradients(worker)]
    share = seconds * sum(each.nbytes for each in gradients) / MODEL_BYTES / len(gradients)

    class Block(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, x: Any, weight: Any, gradient: Any) -> Any:
            time.sleep(share / 3)
            context.gradient = gradient
            return x.clone()

        @staticmethod
        def backward(context: Any, upstream: Any) -> Any:
            time.sleep(share * 2 / 3)
            return upstream, context.gradient * upstream, None

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weights = torch.nn.ParameterList(map(torch.from_numpy, work.parameters()))

        def forward(self, loss: Any = None) -> Any:
            loss = torch.zeros(()) if loss is None else loss
            for weight, gradient in zip(self.weights, gradients, strict=True):
                loss = Block.apply(loss, weight, gradient)
            return loss

    return Model()
