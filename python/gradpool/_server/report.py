"""A server's statistics, gathered when someone asks."""

from time import monotonic

from .._protocol.stats import ParameterServerStats
from .coordinator import Coordinator

_RATE_SECONDS = 10.0


def report(coordinator: Coordinator) -> ParameterServerStats:
    coordinator.tick()
    coordinator.trim()
    with coordinator.lock:
        model, rounds, roster = coordinator.model, coordinator.rounds, coordinator.roster
        now = monotonic()
        traffic = roster.traffic()
        held = sum(c.tensors.nbytes for c in rounds.pending.values() if c.tensors is not None)
        memory = held + coordinator.staging.free_bytes + (model.nbytes if model else 0)
        recent = [at for at in coordinator.closes if at > now - _RATE_SECONDS]
        span = now - recent[0] if recent else 0.0
        return ParameterServerStats(
            num_parameters=len(model.layout) if model else 0,
            total_pushes=roster.accepted,
            total_pulls=traffic.pulls,
            current_version=rounds.version,
            active_workers=roster.active(),
            memory_usage_mb=memory / 2**20,
            pending_updates=len(rounds.pending),
            waiting_for=rounds.waiting_for(),
            rejected_updates=roster.rejected,
            bytes_received=traffic.received,
            bytes_sent=traffic.sent,
            staleness_histogram=dict(sorted(roster.staleness.items())),
            rounds_per_second=(len(recent) - 1) / span if span else 0.0,
            last_gradient_norm=model.gradient_norm if model else None,
            workers=roster.workers(rounds, now),
        )
