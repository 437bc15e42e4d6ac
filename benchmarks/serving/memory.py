"""What gradpool holds on to: memory, threads, descriptors, and the processor while idle.

Memory is the proportional set size, in which a page that several processes share counts once.
Server rows use TCP, so that the server shares no page with a worker that is left out of the sum.
"""

import contextlib
import operator
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

import gradpool as gp

from ..harness.processes import Job, pause, rank, ranks
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.work import MB, Work, verify_mean, verify_sgd
from .server import serving

_STEPS_PER_CONNECTION = 10
_SETTLE_SECONDS = 0.3  # for a server to finish with connections that have closed
_IDLE_STEP_SECONDS = 0.1


def _bytes(processes: Iterable[psutil.Process]) -> int:
    return sum(process.memory_full_info().pss for process in processes)


def _peak(job: Job, processes: list[psutil.Process]) -> int:
    """The most that `processes` are seen to hold until `job` pauses. It then runs to its end."""
    samples = []
    job.receive(lambda: samples.append(_bytes(processes)))
    samples.append(_bytes(processes))
    job.resume()
    job.result()
    return max(samples)


def _server(work: Work, nodes: int, *options: tuple[str, object]) -> list[float]:
    """The server's peak while `nodes` workers push in turn. `options` are its settings."""
    settings = dict(options, num_nodes=nodes) if nodes > 1 else {}
    with (
        serving(work, **settings) as (server, address),
        Job(_nodes_in_turn, work, address, nodes) as worker,
    ):
        return [_peak(worker, server.processes())]


def _nodes_in_turn(work: Work, address: str, nodes: int) -> None:
    gradients, parameters = work.gradients(), work.parameters()
    with contextlib.ExitStack() as stack:
        clients = [
            stack.enter_context(gp.ParameterServerClient(address, node, transport="tcp"))
            for node in range(nodes)
        ]
        for _ in range(work.steps):
            for client in clients[:-1]:
                client.push_gradients(gradients)
            clients[-1].push_pull(gradients, out=parameters)
        pause()
    verify_sgd(parameters, work, work.steps)


def _all_reduce(work: Work) -> list[float]:
    """How much each of two ranks grows, counted from before the group is made."""
    with Job(_all_reduce_rank, work, launcher=ranks(2)) as job:
        job.receive()
        processes = job.processes()
        before = _bytes(processes)
        job.resume()
        return [(_peak(job, processes) - before) / 2]


def _all_reduce_rank(work: Work) -> None:
    tensors = work.gradients(rank())
    # The ranks meet through a file, since a group would be counted among the caller's arrays.
    ready = Path(tempfile.gettempdir(), "ready")
    if rank() == 1:
        ready.touch()
    while not ready.exists():
        time.sleep(0.01)
    pause()
    with gp.Group() as group:
        for _ in range(work.steps):
            group.all_reduce(tensors)
        _pause_all(group)
    verify_mean(tensors, [work.gradients(0), work.gradients(1)])


def _reconnects(work: Work) -> dict[str, float]:
    """The growth from a tenth of the steps to the end, in whichever process grew more."""
    with serving(work) as (server, address), Job(_reconnecting_worker, work, address) as worker:
        readings = []
        for _ in range(2):
            worker.receive()
            time.sleep(_SETTLE_SECONDS)
            processes = server.processes() + worker.processes()
            readings.append([(_bytes([p]), p.num_threads(), p.num_fds()) for p in processes])
            worker.resume()
        worker.result()
    pairs = list(zip(*readings, strict=True))
    return {
        "memory": max(100 * (late[0] / early[0] - 1) for early, late in pairs),
        "threads": max(late[1] - early[1] for early, late in pairs),
        "descriptors": max(late[2] - early[2] for early, late in pairs),
    }


def _reconnecting_worker(work: Work, address: str) -> None:
    gradients, parameters = work.gradients(), work.parameters()
    connections = max(2, work.steps // _STEPS_PER_CONNECTION)
    for connection in range(connections):
        transport = ("tcp", "shm")[(connections - connection) % 2]
        with gp.ParameterServerClient(address, 0, transport=transport) as client:
            for _ in range(_STEPS_PER_CONNECTION):
                client.push_pull(gradients, out=parameters)
        if connection in (connections // 10, connections - 1):
            pause()
    verify_sgd(parameters, work, connections * _STEPS_PER_CONNECTION)


def _idle(work: Work) -> list[float]:
    """A server and two workers, which are also a group, for `work.steps` tenths of a second."""
    with (
        serving(work, num_nodes=2) as (server, address),
        Job(_idle_worker, work, address, launcher=ranks(2)) as workers,
    ):
        workers.receive()
        processes = server.processes() + workers.processes()
        before, seconds = _busy_seconds(processes), work.steps * _IDLE_STEP_SECONDS
        time.sleep(seconds)
        busy = _busy_seconds(processes) - before
        workers.resume()
        workers.result()
    return [100 * busy / seconds]


def _idle_worker(work: Work, address: str) -> None:
    with gp.Group() as group, gp.ParameterServerClient(address, rank()) as client:
        verify_sgd(client.push_pull(work.gradients()).values(), work, 1)
        _pause_all(group)


def _busy_seconds(processes: list[psutil.Process]) -> float:
    """Their CPU time. /proc counts in 10 ms ticks, so this reads `clock_getcpuclockid`'s clocks."""
    return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)


def _pause_all(group: gp.Group) -> None:
    group.barrier()
    pause()
    group.barrier()


_M = 100 * MB
_NODES = Work.of(20 * MB, steps=3)
_SUMMED = ("deterministic", False)
_MEDIAN = ("strategy", gp.AveragingStrategy.median())
_RECONNECTS = Contestant(GRADPOOL, _reconnects, Work.of(4 * MB, steps=1000))

ROWS = [
    Row(
        "memory/server",
        "Server's peak memory: 100 MB model, momentum SGD, one TCP worker",
        Contestant(GRADPOOL, _server, Work.of(_M, steps=10), (1,)),
        target=4.5 * _M + 100 * MB,
        kind="limit",
        unit="B",
    ),
    Row(
        "memory/64-nodes",
        "Server's peak memory: 20 MB model, `deterministic=False`, 64 nodes in turn",
        Contestant(GRADPOOL, _server, _NODES, (64, _SUMMED)),
        (Contestant(f"{GRADPOOL}, 4 nodes", _server, _NODES, (4, _SUMMED)),),
        target=1.1,
        kind="cost",
        unit="B",
    ),
    Row(
        "memory/median",
        "Server's peak memory: 20 MB model, median of 8 nodes",
        Contestant(GRADPOOL, _server, _NODES, (8, _MEDIAN)),
        (Contestant(f"{GRADPOOL}, their mean", _server, _NODES, (8,)),),
        target=1.05,
        kind="cost",
        unit="B",
    ),
    *(
        Row(
            f"memory/all-reduce-{size}mb",
            f"All-reduce of {size} MB: peak memory a rank, beyond the caller's arrays",
            Contestant(GRADPOOL, _all_reduce, Work.of(size * MB, steps=3)),
            target=64 * MB,
            kind="limit",
            unit="B",
        )
        for size in (100, 500)
    ),
    *(
        Row(
            f"memory/reconnects-{what}",
            f"1,000 steps with 100 reconnects: growth in {what}",
            _RECONNECTS,
            target=limit,
            kind="limit",
            unit=unit,
            figure=operator.itemgetter(what),
        )
        for what, limit, unit in (("memory", 5, "%"), ("threads", 0, ""), ("descriptors", 0, ""))
    ),
    Row(
        "memory/idle",
        "A server and two workers, connected and idle: share of a core",
        Contestant(GRADPOOL, _idle, Work.of(4 * MB, steps=50)),
        target=1,
        kind="limit",
        unit="%",
    ),
]
