"""The server's part in DiLoCo: how far the job has come, and which fragment is due."""

import dataclasses
from collections.abc import Collection, Iterable
from time import monotonic
from typing import Self

from .._base import checks
from .._protocol.messages import SyncNote
from ..errors import StaleUpdateError
from .clients import ClientTable
from .contribution import Contribution
from .rounds import Rounds
from .workers import WorkerTable


@dataclasses.dataclass(frozen=True)
class JobProgress:
    """What the last closed round says about a DiLoCo job."""

    steps: int = 0  # the highest among its workers
    plan: int = 0  # stands for the way the model is cut into fragments; 0 if it is not
    due: int = 0  # the fragment of the next round

    def after(self, closed: Iterable[Contribution]) -> Self:
        notes = [each.sync for each in closed if each.sync is not None]
        steps = max((note.steps for note in notes), default=self.steps)
        if not notes or (turn := notes[0].turn) is None:
            return type(self)(steps)
        return type(self)(steps, turn.plan, (turn.fragment + 1) % turn.count)


def plan_in_use(
    asker: int | None, pending: Collection[Contribution], workers: WorkerTable, clients: ClientTable
) -> int | None:
    """The plan of the open round, or else of another worker that has pushed and is still there.

    Without either, a job may go on with other fragments than it had.
    """
    for first in pending:
        return _plan(first.sync)
    now = monotonic()
    for node, worker in workers.by_id.items():
        there = clients.is_connected(node) or worker.is_expected_back(now)
        if node != asker and worker.last_push and not worker.left and there:
            owner = clients.owner_of(node)
            if owner is not None and owner[0] == worker.last_push[0]:
                return _plan(worker.last_sync)
    return None


def admit(
    new: Contribution,
    progress: JobProgress,
    rounds: Rounds[Contribution],
    workers: WorkerTable,
    clients: ClientTable,
) -> None:
    """Raises if a push does not belong in the open round. Otherwise gives it its share."""
    note, plan, pending = new.sync, _plan(new.sync), rounds.pending.values()
    changes = pending or plan != progress.plan
    if changes and plan_in_use(new.node, pending, workers, clients) not in (None, plan):
        raise ValueError(
            f"worker {new.node} cuts the model into other fragments than the job's other workers; "
            "give all the same fragments="
        )
    for first in pending:
        if _is_weighted(first.sync) != _is_weighted(note):
            raise ValueError(
                f"of workers {first.node} and {new.node}, only one gives its steps a weight=; "
                "give it on all workers or on none"
            )
        break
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


def _plan(note: SyncNote | None) -> int:
    return 0 if note is None or note.turn is None else note.turn.plan


def _is_weighted(note: SyncNote | None) -> bool:
    return note is not None and note.weighted
