"""Decides who fits the server's job, and when a worker's model is newer than the server's."""

import logging

import msgspec

from .._base.wording import listed, quoted
from .._native import Tensors
from .._protocol.messages import MOST_LINEAGES, Digests, Enrol, HandBack
from . import records
from .contribution import Contribution
from .state import ServerState

_log = logging.getLogger("gradpool.server")


def enrolment(request: Enrol, state: ServerState) -> records.JobChanged | None:
    """What a DiLoCo worker's coming changes, if anything. Raises if it belongs to another job."""
    job = state.progress
    if request.name and job.name and request.name != job.name:
        raise ValueError(other_job(job.name, request.name))
    if differing := _differing(request.base, job.began):
        raise ValueError(
            f"this worker's base model differs from the job's in {listed(differing)}, and "
            "share_frozen=False never sends it; load the same base as the other workers, or give "
            "a new job a server and a checkpoint of its own"
        )
    vouched_for = bool(job.name) and request.name == job.name
    differing = _differing(request.frozen, job.began)
    if differing and state.rounds.version and not vouched_for:
        raise ValueError(
            f"this worker's frozen {listed(differing)} is not what the server's job began with, "
            "and would be overwritten; give a new job a server and a checkpoint of its own, or "
            "give all of one job's workers the same job= or $GRADPOOL_JOB"
        )
    sets_quorum = state.settings.has_no_quorum
    if sets_quorum:
        _check_no_lone_steps(state)
        _log.info("a DiLoCo worker has come, so each round now waits for every worker")
    began = job.began | request.base | request.began
    changed = msgspec.structs.replace(job, name=job.name or request.name, began=began)
    return records.JobChanged(changed, sets_quorum) if changed != job or sets_quorum else None


def other_job(held: str, given: str) -> str:
    """Why a worker or a rank with another job's name is refused."""
    return (
        f"this server belongs to the job {quoted(held)}, not {quoted(given)}; give each job a "
        "server and a checkpoint of its own, or correct job= or $GRADPOOL_JOB"
    )


def _differing(given: Digests, known: Digests) -> list[str]:
    return [name for name, digest in given.items() if known.get(name, digest) != digest]


def _check_no_lone_steps(state: ServerState) -> None:
    """Raises if rounds of every worker would change the algorithm of those that are at work."""
    workers = state.workers.by_id
    connected = filter(state.clients.is_connected, workers)
    if busy := [n for n in connected if workers[n].last_push and workers[n].last_sync is None]:
        raise ValueError(
            f"this server takes each push of worker {listed(busy)} as a step, but DiLoCo needs "
            "rounds of all workers; give each job a server of its own, or start this one with "
            "--quorum"
        )


def check_publisher(new: Contribution, state: ServerState) -> None:
    """Raises if a server that was given no quorum would let one node's model replace another's."""
    settings, first = state.settings, state.progress.publisher
    damps = settings.staleness.factor < 1 or settings.staleness.exponent > 0
    averages = settings.averaging.kind in ("weighted", "arithmetic") and settings.optimizer is None
    if first not in (None, new.node) and settings.has_no_quorum and averages and not damps:
        raise ValueError(
            f"the parameters from worker {new.node} would replace those from worker {first}, since "
            "this server was given no quorum; to average them, start it with --workers N "
            "(num_nodes=N), or to let the last one win, with --quorum 1 "
            "(expected_updates_per_round=1)"
        )


def handing_back(
    request: HandBack, values: Tensors, receipt: records.Receipt | None, state: ServerState
) -> records.HandedBack | None:
    """The record by which a worker's model becomes the server's, if it has come further."""
    model, job, offered = state.initialized(), state.progress, request.position
    current = state.rounds.version
    if not offered.is_beyond(current, job.steps) and (
        current or _same_bits(values, model.store.pin(None))
    ):
        return None
    _log.warning(
        "a worker has a newer model than this server's, of version %d against %d, and it replaces "
        "the server's",
        offered.version,
        current,
    )
    version = max(offered.version, current + 1)
    progress = msgspec.structs.replace(
        job,
        steps=max(offered.steps, job.steps),
        plan=offered.plan,
        due=offered.due,
        began=offered.began,
        replaced_at=version,
        lineages=list(dict.fromkeys(request.lineages + job.lineages))[:MOST_LINEAGES],
    )
    # Momentum from an earlier point of training would throw the model off.
    keeps_state = not (current or offered.version or offered.steps)
    return records.HandedBack(values, version, keeps_state, progress, receipt)


def _same_bits(these: Tensors, those: Tensors) -> bool:
    pairs = zip(these.arrays(), those.arrays(), strict=True)
    return all(a.tobytes() == b.tobytes() for a, b in pairs)
