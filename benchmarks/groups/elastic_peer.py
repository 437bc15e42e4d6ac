"""torchft under the kill of the elastic rows: three replicas of one process each, on Gloo.

They run in a network namespace of their own, because torchft listens on every interface.

torchft waits out its lighthouse's heartbeat timeout: 5 s by default, and 0.5 s where it is "tuned".
A shorter one would shorten its pause further. If it crashes or hangs, it is "not measured".
"""

import contextlib
import os
import signal
import time
from typing import Any

from ..harness import links
from ..harness.processes import JobFailed, Unavailable, pause, require
from ..harness.work import Work
from .elastic_work import (
    RANKS,
    VICTIM,
    build,
    cost_of_kill,
    examples,
    loss,
    verify_training,
    whole_batches,
)

_LOOPBACK = "127.0.0.1"
_LIGHTHOUSE = f"{_LOOPBACK}:{links.PORT}"
_JOIN_TIMEOUT_MS = 60_000  # the default of the command `torchft_lighthouse`, but not of its class
_PATIENCE = 18  # seconds for all the steps, of which the pause takes five at torchft's defaults


def kill_one(work: Work, heartbeat_timeout_ms: int | None) -> dict[str, float]:
    """The cost of a kill. A job that does not survive it is not measured, and fails no row."""
    require("torch", "torchft")
    with links.network(1, [None]) as [host], contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(links.start(host, _replica, index, work, heartbeat_timeout_ms))
            for index in range(RANKS)
        ]
        for job in jobs:
            job.receive()
        for job in jobs:
            job.resume()
        deadline = time.monotonic() + _PATIENCE

        def give_up_when_late() -> None:
            if time.monotonic() > deadline:
                raise Unavailable(f"its steps did not end in {_PATIENCE} s")

        try:
            cost, _ = (job.receive(give_up_when_late) for job in jobs if job is not jobs[VICTIM])
        except JobFailed:
            raise Unavailable("a survivor crashed") from None
        jobs[0].resume()
        jobs[0].receive()
    return cost


def _replica(index: int, work: Work, heartbeat_timeout_ms: int | None) -> None:
    """Pauses when it is ready, and again with the cost. Then it checks its model."""
    for name in [name for name in os.environ if name.startswith("TORCHFT_")]:
        del os.environ[name]  # they override its timeouts, and turn on the export of telemetry
    import torch.distributed as dist
    import torchft
    from torchft.coordination import LighthouseServer

    if index == 0:
        _lighthouse = LighthouseServer(
            bind=_LIGHTHOUSE,
            min_replicas=RANKS - 1,
            join_timeout_ms=_JOIN_TIMEOUT_MS,
            heartbeat_timeout_ms=heartbeat_timeout_ms,
        )
    model, sgd = build(work)

    def load_state(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        sgd.load_state_dict(state["sgd"])

    store = dist.TCPStore(_LOOPBACK, 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(),
        load_state_dict=load_state,
        state_dict=lambda: {"model": model.state_dict(), "sgd": sgd.state_dict()},
        min_replica_size=RANKS - 1,
        rank=0,
        world_size=1,
        store_addr=_LOOPBACK,
        store_port=store.port,
        lighthouse_addr=f"http://{_LIGHTHOUSE}",
        replica_id=f"replica{index}",
        hostname=_LOOPBACK,
        init_sync=False,  # every replica has built the same model
    )
    ddp = torchft.DistributedDataParallel(manager, model)
    optimizer = torchft.Optimizer(manager, sgd)
    data, batches = examples(work), list(whole_batches(work))
    pause()

    applied, ends = [], []
    for rows in batches:
        optimizer.zero_grad(set_to_none=False)
        share = rows[manager.participating_rank() :: manager.num_participants()]
        loss(ddp, data[share]).backward()
        optimizer.step()
        if manager.current_step() > len(applied):
            applied.append(rows)
            ends.append(time.perf_counter())
        if index == VICTIM and len(applied) == work.warm_up:
            os.kill(os.getpid(), signal.SIGKILL)
    pause(cost_of_kill(work, ends))
    verify_training(work, model, applied)
