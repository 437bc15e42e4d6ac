"""What a journal in a bucket costs, and how long a standby takes.

The store is moto's S3 server on loopback, so these are ratios and no cloud's times. Each contestant
is one job in a network namespace that has nothing else; tests/support/s3.py says why.
"""

import contextlib
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import gradpool as gp

from ..harness.processes import Unavailable, require, run
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import time_steps
from ..harness.work import LR, MB, MOMENTUM, Work, verify_sgd
from .journal import mean

_URL = "s3://jobs/benchmark"
_TAKEOVER_SECONDS = 2
_SERVE = [sys.executable, "-m", "gradpool", "serve", "--log-level", "warning", "--optimizer", "sgd"]


def _isolated(work: Work, function: Callable[[Work], list[float]]) -> Any:
    require("pytest", "moto", "obstore")
    import pytest
    from tests.support import namespaces

    with contextlib.ExitStack() as stack:
        try:
            name = stack.enter_context(namespaces.loopback_only())
        except pytest.skip.Exception as reason:
            raise Unavailable(str(reason)) from None
        direct = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
        launcher = ["ip", "netns", "exec", name, sys.executable]
        return run(_beside_a_store, function, work, launcher=launcher, env=direct)


def _beside_a_store(function: Callable[[Work], list[float]], work: Work) -> list[float]:
    from tests.support import s3

    with s3.server():
        return function(work)


@contextlib.contextmanager
def _server(*flags: object) -> Iterator[tuple[subprocess.Popen[str], str]]:
    command = [*_SERVE, *map(str, ("--lr", LR, "--momentum", MOMENTUM, *flags))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


def _steps(work: Work, address: str, before_each: Callable[[], object]) -> list[float]:
    gradients, parameters = work.gradients(), work.parameters()
    with gp.ParameterServerClient(address, 0) as client:
        client.initialize_parameters(parameters)

        def step() -> None:
            before_each()
            client.push_pull(gradients, out=parameters)

        seconds = time_steps(step, work)
    verify_sgd(parameters, work, work.all_steps)
    return seconds


def _step_with_a_bucket(work: Work) -> list[float]:
    with _server("--checkpoint", _URL) as (process, address):
        seconds = _steps(work, address, lambda: None)
        process.terminate()
        process.wait()
    verify_sgd(gp.ParameterServer.load(_URL).snapshot().values(), work, work.all_steps)
    return seconds


def _step_and_put(work: Work) -> list[float]:
    import obstore.store

    store = obstore.store.from_url(_URL, client_options={"allow_http": True})
    push = b"".join(array.tobytes() for array in work.gradients())
    names = map(str, itertools.count())  # a put that replaced the last push would keep no journal
    with _server("--no-checkpoint") as (_, address):
        return _steps(work, address, lambda: store.put(next(names), push, mode="create"))


def _pause(work: Work) -> list[float]:
    """The seconds by which the step after a kill takes longer than `--takeover-after`."""
    flags = "--checkpoint", _URL, "--standby", "--takeover-after", _TAKEOVER_SECONDS
    gradients, parameters = work.gradients(), work.parameters()
    with (
        _server(*flags) as (holder, first),
        _server(*flags) as (_, second),
        gp.ParameterServerClient(f"{first}|{second}", 0) as client,
    ):
        client.initialize_parameters(parameters)
        for _ in range(work.all_steps - 1):
            client.push_pull(gradients, out=parameters)
        holder.kill()
        began = time.perf_counter()
        client.push_pull(gradients, out=parameters)
        seconds = time.perf_counter() - began
    verify_sgd(parameters, work, work.all_steps)
    return [max(seconds - _TAKEOVER_SECONDS, 0.0)]


_STEP = Work.of(20 * MB, steps=48)  # two whole intervals between checkpoints

ROWS = [
    Row(
        "bucket/20mb",
        "Server step with its journal in a bucket, 20 MB, checkpoints included",
        Contestant(GRADPOOL, _isolated, _STEP, (_step_with_a_bucket,)),
        (Contestant("gradpool, plus one put", _isolated, _STEP, (_step_and_put,)),),
        1.3,
        "cost",
        figure=mean,
    ),
    Row(
        "bucket/takeover",
        "Pause beyond --takeover-after when a server of 1 MB is killed after 200 steps",
        Contestant(GRADPOOL, _isolated, Work.of(MB, steps=182), (_pause,)),
        target=2,
        kind="limit",
    ),
]
