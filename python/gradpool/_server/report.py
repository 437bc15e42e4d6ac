"""What a server says about itself, gathered when someone asks."""

import dataclasses
import heapq
from time import monotonic
from typing import Literal

from .._base.stopwatch import by_kind
from .._protocol.messages import Hello, JobStatus
from .._protocol.pulse import Pulse, finite
from .._protocol.settings import Settings
from .._protocol.stats import MOST_WORKERS, ParameterServerStats, WorkerStats
from .coordinator import Coordinator
from .machine import job
from .machine.capture import Capture, restored_counters
from .machine.members import Worker

_RATE_SECONDS = 10.0


def report(coordinator: Coordinator) -> ParameterServerStats:
    coordinator.runner.tick(may_run_rule=False)
    coordinator.runner.trim()
    following, storage = coordinator.following, coordinator.storage
    followed = None if following is None else following.followed()[1]
    stats = coordinator.read(_stats, coordinator) if followed is None else stats_of(followed)
    return stats if storage is None else dataclasses.replace(stats, storage=storage.stats())


def stats_of(saved: Capture) -> ParameterServerStats:
    """Those of a server that had just loaded a checkpoint, without the cost of loading it."""
    counters = restored_counters(saved.counters)
    return ParameterServerStats(
        num_parameters=len(saved.tensors),
        total_pushes=counters.accepted,
        total_pulls=counters.pulls,
        current_version=saved.version,
        active_workers=0,
        memory_usage_mb=0.0,
        pending_updates=0,
        waiting_for=[],
        rejected_updates=counters.rejected,
        bytes_received=counters.bytes_received,
        bytes_sent=counters.bytes_sent,
        staleness_histogram=dict(counters.staleness),
        staleness_sum=counters.staleness_sum or 0.0,
        last_gradient_norm=counters.gradient_norm,
        workers=[_worker_stats(node, saved.workers[node], 0, 0) for node in sorted(saved.workers)],
        settings=Settings.from_plain(saved.settings).summary(),
    )


def job_status(coordinator: Coordinator, asker: Hello, may_step_aside: bool) -> JobStatus:
    """How far a DiLoCo job has come, and what it expects of one worker. Call it with the lock."""
    state, now, node = coordinator.state, coordinator.runner.now(), asker.node
    peer, awaited = job.active_peer(state, now, node), state.rounds.waiting_for()
    plan = state.job.plan if peer is None else job.plan_of(peer[1])
    lost_after, rows = state.settings.lost_after, state.members.by_id
    presence = {each: _presence(worker, now, lost_after) for each, worker in rows.items()}
    gone = {each for each in rows if presence[each] in ("left", "lost")}
    return JobStatus(
        version=state.rounds.version,
        steps=state.job.steps,
        plan=plan,
        plan_in_use=peer is not None,
        due=state.job.due if plan == state.job.plan else 0,
        may_step_aside=may_step_aside,
        id_taken=node is not None and not state.members.owned_by(node, asker.instance),
        workers=_active_workers(coordinator, now),
        lowest_worker=min((rows.keys() | awaited) - gone, default=None),
        awaited=bool(state.rounds.pending) and node in awaited,
        awaits_lost=any(presence.get(each) == "lost" for each in awaited),
    )


def _stats(coordinator: Coordinator) -> ParameterServerStats:
    state, now = coordinator.state, coordinator.runner.now()
    model, rounds, rows, counters = state.model, state.rounds, state.members.by_id, state.counters
    traffic = coordinator.connections.traffic(counters)
    held = sum(pushed.nbytes for _, pushed in rounds.pending.values())
    memory = held + coordinator.staging.free_bytes + coordinator.submitters.nbytes
    memory += model.nbytes if model else 0
    ages = [monotonic() - at for at in coordinator.runner.close_times]
    recent = [age for age in ages if age < _RATE_SECONDS]
    latest = heapq.nlargest(MOST_WORKERS, rows, key=lambda node: rows[node].last_seen)
    lost_after = state.settings.lost_after
    return ParameterServerStats(
        num_parameters=len(model.layout) if model else 0,
        total_pushes=counters.accepted,
        total_pulls=traffic.pulls,
        current_version=rounds.version,
        active_workers=_active_workers(coordinator, now),
        memory_usage_mb=memory / 2**20,
        pending_updates=len(rounds.pending),
        waiting_for=rounds.waiting_for(),
        rejected_updates=counters.rejected,
        bytes_received=traffic.received,
        bytes_sent=traffic.sent,
        staleness_histogram=dict(sorted(counters.staleness.items())),
        staleness_sum=counters.staleness_sum or 0.0,
        rounds_per_second=(len(recent) - 1) / recent[0] if recent and recent[0] > 0 else 0.0,
        last_gradient_norm=model.gradient_norm if model else None,
        workers=[
            _worker_stats(node, rows[node], now, lost_after, coordinator.pulses.of(node))
            for node in sorted(latest)
        ],
        settings=state.settings.summary(),
        elastic=coordinator.arbiter.stats(),
        transfers=coordinator.transfers.report(),
    )


def _active_workers(coordinator: Coordinator, now: float) -> int:
    members = coordinator.state.members
    if coordinator.runner.log is None:
        return members.connected()
    # A restart from a journal must not shrink the n of DiLoCo's SGD(0.7 / n).
    return members.connected() + sum(each.is_expected_back(now) for each in members.by_id.values())


def _presence(
    worker: Worker, now: float, lost_after: float
) -> Literal["connected", "disconnected", "left", "lost"]:
    if worker.standing == "left":
        return "left"
    # Not the standing alone, which is "lost" only for members, and only while a round misses them.
    overdue = worker.dropped_at is not None and now >= worker.dropped_at + lost_after
    if overdue or worker.standing == "lost":
        return "lost"
    return "connected" if worker.link == "connected" else "disconnected"


def _worker_stats(
    node: int, worker: Worker, now: float, lost_after: float, pulse: Pulse | None = None
) -> WorkerStats:
    note, updated = worker.last_sync, worker.last_update  # perhaps by another machine's clock
    said = note or pulse  # DiLoCo's note outlasts a restart
    return WorkerStats(
        worker_id=node,
        state=_presence(worker, now, lost_after),
        updates=worker.updates,
        seconds_since_update=None if updated is None else max(0.0, now - updated),
        last_staleness=worker.last_staleness,
        refused=worker.refused,
        last_refusal=worker.last_refusal,
        steps=None if note is None else note.steps,
        host=None if said is None else said.host,
        report={} if said is None else finite(said.report),
        timings={} if pulse is None else by_kind(pulse.spent),
    )
