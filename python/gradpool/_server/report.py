"""A server's statistics, gathered when someone asks."""

import heapq
import math
from time import monotonic
from typing import Literal

from .._protocol.stats import ParameterServerStats, WorkerStats
from .coordinator import Coordinator
from .state import ServerState

_RATE_SECONDS = 10.0
_REPORTED_WORKERS = 4096


def report(coordinator: Coordinator) -> ParameterServerStats:
    coordinator.closer.tick(may_run_rule=False)
    coordinator.closer.trim()
    return coordinator.read(_stats, coordinator)


def _stats(coordinator: Coordinator) -> ParameterServerStats:
    state = coordinator.state
    model, rounds, workers = state.model, state.rounds, state.workers
    now = monotonic()
    traffic = state.clients.traffic()
    held = sum(c.tensors.nbytes for c in rounds.pending.values() if c.tensors is not None)
    held += sum(rows.values.nbytes for c in rounds.pending.values() for rows in c.rows)
    memory = held + coordinator.staging.free_bytes + (model.nbytes if model else 0)
    recent = [at for at in coordinator.closer.close_times if at > now - _RATE_SECONDS]
    span = now - recent[0] if recent else 0.0
    latest = heapq.nlargest(
        _REPORTED_WORKERS, workers.by_id, key=lambda node: workers.by_id[node].last_seen
    )
    active = state.clients.active()
    if state.journal is not None:  # whose restart must not shrink the n of DiLoCo's SGD(0.7 / n)
        active += sum(
            worker.is_expected_back(now) and not state.clients.is_connected(node)
            for node, worker in workers.by_id.items()
        )
    return ParameterServerStats(
        num_parameters=len(model.layout) if model else 0,
        total_pushes=workers.accepted,
        total_pulls=traffic.pulls,
        current_version=rounds.version,
        active_workers=active,
        memory_usage_mb=memory / 2**20,
        pending_updates=len(rounds.pending),
        waiting_for=rounds.waiting_for(),
        rejected_updates=workers.rejected,
        bytes_received=traffic.received,
        bytes_sent=traffic.sent,
        staleness_histogram=dict(sorted(workers.staleness.items())),
        staleness_sum=workers.staleness_sum,
        rounds_per_second=(len(recent) - 1) / span if span else 0.0,
        last_gradient_norm=model.gradient_norm if model else None,
        workers=[_worker_stats(state, node, now) for node in sorted(latest)],
        settings=state.settings.summary(),
        elastic=coordinator.arbiter.stats(),
        transfers=coordinator.transfers.report(),
    )


def _worker_stats(state: ServerState, node: int, now: float) -> WorkerStats:
    worker = state.workers.by_id[node]
    # Not `rounds.lost` alone, which holds only members, and only while a round misses them.
    overdue = worker.dropped_at is not None and now >= worker.dropped_at + state.settings.lost_after
    presence: Literal["connected", "disconnected", "left", "lost"]
    if worker.left:
        presence = "left"
    elif overdue or node in state.rounds.lost:
        presence = "lost"
    else:
        presence = "connected" if state.clients.is_connected(node) else "disconnected"
    note = worker.last_sync
    reported = {} if note is None else note.report
    return WorkerStats(
        worker_id=node,
        state=presence,
        updates=worker.updates,
        seconds_since_update=None if worker.last_update is None else now - worker.last_update,
        last_staleness=worker.last_staleness,
        refused=worker.refused,
        last_refusal=worker.last_refusal,
        steps=None if note is None else note.steps,
        host=None if note is None else note.host,
        report={name: value if math.isfinite(value) else None for name, value in reported.items()},
    )
