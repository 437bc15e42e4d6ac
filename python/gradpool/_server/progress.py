"""How far the server's job has come, and which DiLoCo pushes belong in the open round."""

from collections.abc import Collection, Iterable
from time import monotonic
from typing import Self

import msgspec

from .._base import checks
from .._protocol.messages import Digests, SyncNote
from ..errors import StaleUpdateError
from .clients import ClientTable
from .contribution import Contribution
from .rounds import Rounds
from .workers import WorkerTable


class JobProgress(msgspec.Struct, frozen=True):
    """What the server knows of its job, beside the model."""

    steps: int = 0  # the highest of any DiLoCo worker in a closed round
    plan: int = 0  # stands for the way the model is cut into fragments; 0 if it is not
    due: int = 0  # the fragment of the next round
    name: str = ""
    began: Digests = {}  # of the parameters that a DiLoCo job began with, where those are known
    replaced_at: int = 0  # the version that a worker last handed back; older bases are void
    lineages: list[int] = []  # as in messages.py; files from before 0.2 have none
    publisher: int | None = None  # the first node to send parameters, while there is no quorum

    def after(self, closed: Iterable[Contribution]) -> Self:
        notes = [each.sync for each in closed if each.sync is not None]
        steps = max([self.steps, *(note.steps for note in notes)])
        plan = due = 0
        if notes and (turn := notes[0].turn) is not None:
            plan, due = turn.plan, (turn.fragment + 1) % turn.count
        return msgspec.structs.replace(self, steps=steps, plan=plan, due=due)


def last_sync_of_others(
    asker: int | None, pending: Collection[Contribution], workers: WorkerTable, clients: ClientTable
) -> tuple[int, SyncNote | None] | None:
    """Another worker that has pushed and is still there, and the note that came with its push.

    A newcomer is held to that one's ways. Without one, a job may go on in other ways than it had.
    """
    for first in pending:
        return first.node, first.sync
    now = monotonic()
    for node, worker in workers.by_id.items():
        there = clients.is_connected(node) or worker.is_expected_back(now)
        if node != asker and worker.last_push and not worker.left and there:
            owner = clients.owner_of(node)
            if owner is not None and owner[0] == worker.last_push[0]:
                return node, worker.last_sync
    return None


def admit(
    new: Contribution,
    progress: JobProgress,
    rounds: Rounds[Contribution],
    workers: WorkerTable,
    clients: ClientTable,
) -> None:
    """Raises if a push does not belong in the open round. Otherwise gives it its share."""
    note, plan = new.sync, plan_of(new.sync)
    if other := last_sync_of_others(new.node, rounds.pending.values(), workers, clients):
        if plan_of(other[1]) != plan:
            raise ValueError(
                f"worker {new.node} cuts the model into other fragments than the job's other "
                "workers; give all the same fragments="
            )
        if _is_weighted(other[1]) != _is_weighted(note):
            raise ValueError(
                f"of workers {other[0]} and {new.node}, only one gives its steps a weight=; "
                "give it on all workers or on none"
            )
    if note is None:
        return
    if (turn := note.turn) is not None:
        due = progress.due if plan == progress.plan else 0
        if (turn.version, turn.fragment) != (rounds.version, due):
            raise StaleUpdateError(
                f"worker {new.node} has missed a round: it sent fragment {turn.fragment} after "
                f"version {turn.version}, but fragment {due} is due after version {rounds.version}"
            )
    assert new.weight is not None
    new.weight = checks.number("a push's weight", new.weight * note.share)


def plan_of(note: SyncNote | None) -> int:
    return 0 if note is None or note.turn is None else note.turn.plan


def _is_weighted(note: SyncNote | None) -> bool:
    return note is not None and note.weighted
