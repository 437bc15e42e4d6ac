"""How many round trips two ranks wait for, on a link with a long delay and no rate limit.

The delay is long enough to dwarf the processors' part. The job's model is small, so that no step
waits for TCP's window to open. A start runs from the constructors' call to their return.
Figures are rounded to the nearest hop, which is half a round trip.
"""

import contextlib
import operator
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import gradpool as gp

from ..harness import links
from ..harness.processes import pause, require
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import time_steps
from ..harness.work import KB, LR, Work, verify, verify_mean

_RANKS, _RTT = 2, 0.3
_SERVER_PORT = links.PORT + 1
_SERVERS_GRACE = 3.0  # seconds after its start in which a server founds no elastic job


def _round_trips(work: Work, how: str) -> dict[str, float]:
    require("torch")
    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(
            links.network(_RANKS, None, rtt_ms=[0, 1000 * _RTT], congestion="cubic")
        )
        if how == "elastic":
            stack.enter_context(links.start(hosts[0], _serve)).receive()
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        function = _all_reduce if how == "array" else _train
        each = links.run_on(hosts, function, work, how, hosts[0].ip, Path(folder))
    return {name: round(2 * max(own[name] for own in each) / _RTT) / 2 for name in each[0]}


def _serve() -> None:
    with gp.serve(gp.ParameterServer(), f"0.0.0.0:{_SERVER_PORT}"):
        time.sleep(_SERVERS_GRACE)
        pause()


def _all_reduce(rank: int, work: Work, how: str, ip: str, folder: Path) -> dict[str, float]:
    with gp.Group(rank, _RANKS, f"{ip}:{links.PORT}") as group:
        arrays = work.gradients(rank)
        seconds = time_steps(lambda: group.all_reduce(arrays), work)
    verify_mean(arrays, [work.gradients(each) for each in range(_RANKS)])
    return {"step": statistics.median(seconds)}


def _train(rank: int, work: Work, how: str, ip: str, folder: Path) -> dict[str, float]:
    import torch
    import torch.distributed as dist

    import gradpool.torch

    model = trained = links.sleeping_model(work, rank, 0)
    optimizer: Any = torch.optim.SGD(model.parameters(), LR)
    wrap, address = gradpool.torch.DistributedOptimizer, f"{ip}:{links.PORT}"

    def step() -> None:
        optimizer.zero_grad()
        trained().backward()
        optimizer.step()

    (folder / str(rank)).touch()
    while len(list(folder.iterdir())) < _RANKS:
        time.sleep(0.001)
    with contextlib.ExitStack() as stack:
        began = time.perf_counter()
        if how == "ddp":
            dist.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=_RANKS)
            stack.callback(dist.destroy_process_group)
            stack.callback(dist.barrier)
            trained = torch.nn.parallel.DistributedDataParallel(model)
        elif how == "elastic":
            elastic = gp.Elastic(f"{ip}:{_SERVER_PORT}", min_size=_RANKS)
            optimizer = stack.enter_context(wrap(model, optimizer, elastic=elastic))
        else:
            group = stack.enter_context(gp.Group(rank, _RANKS, address))
            optimizer = stack.enter_context(wrap(model, optimizer, how, group=group))
        start = time.perf_counter() - began
        seconds = time_steps(step, work)
    moves = [(-LR * work.all_steps / _RANKS, work.gradients(each)) for each in range(_RANKS)]
    verify([p.detach().numpy() for p in model.parameters()], (1, work.parameters()), *moves)
    return {"start": start, "step": statistics.fmean(seconds)}


def _row(name: str, title: str, subject: Contestant, target: float, *peers: Contestant) -> Row:
    figure = operator.itemgetter("start" if name.startswith("start") else "step")
    title = f"Round trips {title}"
    return Row(f"round-trips/{name}", title, subject, peers, target, "limit", "RTT", figure)


_SMALL = Work.of(KB, steps=4, tensors=4)
_ALL_REDUCE, _SERVED, _ELASTIC = (
    Contestant(GRADPOOL, _round_trips, _SMALL, (how,))
    for how in ("all_reduce", "parameter_server", "elastic")
)
_DDP = Contestant("DDP on Gloo", _round_trips, _SMALL, ("ddp",))
_ARRAY = Contestant(GRADPOOL, _round_trips, Work.of(32 << 20, steps=5), ("array",))

ROWS = [
    _row("start-all-reduce", "to start an `all_reduce` job", _ALL_REDUCE, 15, _DDP),
    _row("start-elastic", "to start an elastic job", _ELASTIC, 20, _DDP),
    _row("step-all-reduce", "of an `all_reduce` step", _ALL_REDUCE, 1, _DDP),
    _row("step-server", "of a `parameter_server` step", _SERVED, 2),
    _row("all-reduce-32mib", "of an all-reduce of 32 MiB", _ARRAY, 4),
]
