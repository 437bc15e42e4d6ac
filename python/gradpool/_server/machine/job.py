"""Decides who fits the server's job, and when a worker's model is newer than the server's."""

from msgspec.structs import replace

from ..._base.checks import LARGEST_ID
from ..._base.wording import listed, quoted
from ..._native import Tensors
from ..._protocol.messages import (
    MOST_LINEAGES,
    Digests,
    Enrol,
    HandBack,
    PushId,
    SyncNote,
    TakeRows,
)
from ..._protocol.settings import damps
from ..._tensors.arrays import same_bits
from ...errors import StaleUpdateError
from . import records
from .records import Contribution, Receipt
from .state import ServerState


def enrol(state: ServerState, request: Enrol) -> records.JobChanged | None:
    """What a DiLoCo worker's coming changes, if anything. Raises if it belongs to another job."""
    job = state.job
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
    began = job.began | request.base | request.began
    changed = replace(job, name=job.name or request.name, began=began)
    return records.JobChanged(changed, sets_quorum) if changed != job or sets_quorum else None


def take_rows(state: ServerState, request: TakeRows) -> records.JobChanged:
    end = max(state.job.rows, request.at_least) + request.count
    if end > LARGEST_ID:
        raise ValueError(f"a job cannot hand out {end} rows; the most is {LARGEST_ID}")
    return records.JobChanged(replace(state.job, rows=end), False)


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
    rows = state.members.by_id.items()
    if busy := [n for n, w in rows if w.link == "connected" and w.last_push and not w.last_sync]:
        raise ValueError(
            f"this server takes each push of worker {listed(busy)} as a step, but DiLoCo needs "
            "rounds of all workers; give each job a server of its own, or start this one with "
            "--quorum"
        )


def check_second_publisher(state: ServerState, node: int) -> None:
    """Raises if a server that was given no quorum would let one node's model replace another's."""
    settings = state.settings
    averages = settings.averaging.kind in ("weighted", "arithmetic") and settings.optimizer is None
    if settings.has_no_quorum and averages and not damps(settings.staleness):
        raise ValueError(
            f"the parameters from worker {node} would replace those from worker "
            f"{state.job.publisher}, since this server was given no quorum; to average them, start "
            "it with --workers N (num_nodes=N), or to let the last one win, with --quorum 1 "
            "(expected_updates_per_round=1)"
        )


def check_turn(state: ServerState, now: float, new: Contribution) -> None:
    """Raises unless a push is cut and weighed as the others' are, and is the fragment now due."""
    note, plan, version = new.sync, plan_of(new.sync), state.rounds.version
    if peer := active_peer(state, now, new.node):
        if plan_of(peer[1]) != plan:
            raise ValueError(
                f"worker {new.node} cuts the model into other fragments than the job's other "
                "workers; give all the same fragments="
            )
        if bool(peer[1] and peer[1].weighted) != bool(note and note.weighted):
            raise ValueError(
                f"of workers {peer[0]} and {new.node}, only one gives its steps a weight=; "
                "give it on all workers or on none"
            )
    if note is not None and (turn := note.turn) is not None:
        due = state.job.due if plan == state.job.plan else 0
        if (turn.version, turn.fragment) != (version, due):
            raise StaleUpdateError(
                f"worker {new.node} has missed a round: it sent fragment {turn.fragment} after "
                f"version {turn.version}, but fragment {due} is due after version {version}"
            )


def active_peer(
    state: ServerState, now: float, asker: int | None
) -> tuple[int, SyncNote | None] | None:
    """Another worker that has pushed and is still there, and the note that came with its push.

    A newcomer must sync as that one does. Without one, a job may go on with other fragments.
    """
    for first, _ in state.rounds.pending.values():
        return first.node, first.sync
    for node, worker in state.members.by_id.items():
        there = worker.link == "connected" or worker.is_expected_back(now)
        pushed = worker.last_push and state.members.owned_by(node, worker.last_push[0])
        if node != asker and pushed and there and worker.standing != "left":
            return node, worker.last_sync
    return None


def plan_of(note: SyncNote | None) -> int:
    return 0 if note is None or note.turn is None else note.turn.plan


def hand_back(
    state: ServerState, offer: HandBack, values: Tensors, request: PushId | None
) -> records.HandedBack | None:
    """A worker's model becomes the server's if it has come further, as after a lost checkpoint."""
    job, offered, current = state.job, offer.position, state.rounds.version
    if not offered.is_beyond(current, job.steps) and (
        current or same_bits(values.arrays(), state.initialized().store.pin(None).arrays())
    ):
        return None
    version = max(offered.version, current + 1)
    changed = replace(
        job,
        steps=max(offered.steps, job.steps),
        plan=offered.plan,
        due=offered.due,
        began=offered.began,
        replaced_at=version,
        lineages=list(dict.fromkeys(offer.lineages + job.lineages))[:MOST_LINEAGES],
    )
    # Momentum from an earlier point of training would throw the model off.
    keeps_state = not (current or offered.version or offered.steps)
    return records.HandedBack(version, keeps_state, changed, request and Receipt(*request, True))
