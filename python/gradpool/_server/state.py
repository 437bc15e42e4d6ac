"""Everything that a server remembers, and the one function that changes it.

A caller in the server's own process can be interrupted after any call, by Ctrl-C or by a signal
handler that looks at the server. So a record is applied in two steps. The first is a single native
call, such as the commit, which happens whole or not at all. The second brings the tables into line,
and may be repeated. The record stays in `in_flight` meanwhile, and whoever finds it there calls
`finish`, which does the second step if the first has happened.

With a journal, the record is written to it before either step, and taken back if the first fails.
"""

import collections
import dataclasses
from typing import Protocol, Self, assert_never

import msgspec

from .._protocol.settings import Settings
from .._tensors.layout import Layout
from ..errors import CheckpointError, NotInitializedError
from . import records
from .clients import ClientTable, Traffic
from .contribution import Contribution
from .fingerprint import fingerprint
from .image import Counters, ServerImage, WorkerImage
from .model import ServedModel
from .progress import JobProgress
from .records import Record
from .rounds import Rounds
from .workers import Worker, WorkerTable, staleness_bin

# After a restart, a worker has this long to reconnect before its `lost_after` begins, and twice its
# usual time between contributions: it notices the restart only at its next call.
_RECONNECT_SECONDS = 15.0

# The records that are not worth a timed save.
_BOOKKEEPING = (
    records.Answered,
    records.Refused,
    records.MemberChanged,
    records.Forgotten,
    records.Followed,
)


class JournalFailedError(CheckpointError):
    """The journal could not be synced, so nobody can say whether the last changes will last."""


class RecordLog(Protocol):
    """What the state needs of a journal. See `storage.journal.Journal`."""

    def lacks_room(self, size: int) -> bool: ...
    def make_room(self, size: int) -> None: ...
    def prepare(self) -> int: ...
    def write(self, record: Record) -> None: ...
    def take_back(self, position: int) -> None: ...
    def sync(self) -> None: ...


class ServerState:
    """Any thread may read `model`, which is set once. The rest needs the coordinator's lock."""

    def __init__(self, settings: Settings, version: int = 0, past: Traffic | None = None) -> None:
        self.settings = settings
        self.model: ServedModel | None = None
        self.rounds = Rounds[Contribution](settings, version)
        self.workers = WorkerTable()
        self.clients = ClientTable(past or Traffic())
        self.progress = JobProgress()
        self.origin: int | None = None  # the first model's fingerprint; old checkpoints lack it
        self.edits = 0  # grows with each change to the closed rounds' `image`, except by a round
        self.in_flight: Record | None = None
        self.journal: RecordLog | None = None
        self._entry_start = 0  # in the journal, of the record in flight

    def initialized(self) -> ServedModel:
        if self.model is None:
            raise NotInitializedError(
                "the server has no model yet; call initialize() on it, or "
                "initialize_parameters() on a client"
            )
        return self.model

    def apply(self, record: Record) -> None:
        """Carries out a change, or raises with nothing changed."""
        if self.journal is None:
            self.in_flight = record
        else:
            self._write_ahead(record, self.journal)
        if type(record) is records.RoundClosed:
            assert self.model is not None
            self.model.commit(self.round_with(record.last), record.combined, record.version)
            if self.model.rounded.followed:
                self.model.rounded.advance(self.model.store)
        elif type(record) is records.Contributed:
            self.initialized().add(record.contribution)
        elif type(record) is records.Restored:
            self.initialized().overwrite(record.values, record.stepper)
        elif type(record) is records.HandedBack:
            self.initialized().advance_to(record.version, record.values, record.keeps_state)
        elif type(record) is records.Followed:
            model, values = self.initialized(), record.values
            exact = model.store.pin(record.indices)
            model.rounded.follow(record.kind, record.indices, values or exact, exact.version)
        self._update_tables(record)
        self.in_flight = None

    def _write_ahead(self, record: Record, journal: RecordLog) -> None:
        self._entry_start = journal.prepare()
        try:
            journal.write(record)
            self.in_flight = record
        except BaseException:
            journal.take_back(self._entry_start)
            raise

    def finish(self, *, abandoned: bool) -> None:
        """Completes the record in flight if its first step has happened.

        `abandoned` says that its `apply` has raised, and is not just waiting for a signal handler.
        """
        record = self.in_flight
        if record is not None and self._has_happened(record):
            self._update_tables(record)
        elif record is not None and abandoned and self.journal is not None:
            self.journal.take_back(self._entry_start)
        if abandoned:
            self.in_flight = None

    def round_with(self, last: records.Contributed | None) -> list[Contribution]:
        """The open round's contributions and one more, by node and then by arrival."""
        held = self.rounds.pending
        if last is not None:
            if not held:
                return [last.contribution]
            held = held | {(last.contribution.node, last.number): last.contribution}
        return list(map(held.__getitem__, sorted(held)))

    def _has_happened(self, record: Record) -> bool:
        match record:
            case records.RoundClosed() | records.HandedBack():
                return self.initialized().store.version == record.version
            case records.Contributed():
                return self.initialized().pending.has_added(record.position)
            case records.Restored():
                return self.initialized().stepper is record.stepper
            case records.Followed():
                return not self.initialized().rounded.unfollowed(record.kind, record.indices)
        return True

    def _update_tables(self, record: Record) -> None:
        # Every push makes one of the first two, for which `match` would cost a microsecond more.
        if isinstance(record, records.RoundClosed):
            assert self.model is not None
            last, receipt = record.last, record.receipt
            if last is not None:
                self.rounds.join(last.contribution.node)
                self.workers.count(last.contribution, last.number, record.version, last.at)
                if last.contribution.kind == "parameter":
                    self._note_publisher(last.contribution.node)
            if self.workers.any_compressed and self.rounds.version < record.version:
                self.workers.note_weights(self.round_with(last))
            if self.workers.any_synced and self.rounds.version < record.version:
                self.progress = self.progress.after(self.round_with(last))
            self._begin_round(record.version)
        elif isinstance(record, records.Contributed):
            assert self.model is not None
            new, receipt = record.contribution, record.receipt
            self.model.pending.release(new)
            self.rounds.add(new.node, new, record.at, record.number)
            self.workers.count(new, record.number, record.target_version, record.at)
        else:
            receipt = self._update_for_rare(record)
        if receipt is not None:
            receipt.client.applied, receipt.client.outcome = receipt.sequence, receipt.outcome

    def _begin_round(self, version: int) -> None:
        assert self.model is not None
        if self.model.pending.accumulator is not None:
            self.model.pending.accumulator.clear()
        self.rounds.close(version)

    def _note_publisher(self, node: int) -> None:
        if self.progress.publisher is None and self.settings.has_no_quorum:
            self.progress = msgspec.structs.replace(self.progress, publisher=node)

    def _wait_for_all(self) -> None:
        """Makes the quorum "all". It was 1, so no round is open."""
        self.settings = dataclasses.replace(self.settings, expected_updates_per_round="all")
        self.rounds.configure(self.settings)
        for node, worker in self.workers.by_id.items():
            if worker.connected and not worker.left:
                self.rounds.join(node)

    def _update_for_rare(self, record: records.RareRecord) -> records.Receipt | None:
        receipt: records.Receipt | None = None
        self.edits += not isinstance(record, _BOOKKEEPING)
        match record:
            case records.Initialized(model, receipt, lineages):
                self.progress = msgspec.structs.replace(self.progress, lineages=lineages)
                self.origin = fingerprint(model.layout.by_name(model.store.pin(None).arrays()))
                self.model = model
            case records.Restored(_, _, receipt, shard):
                if shard is not None:
                    self.initialized().shard = shard
            case records.HandedBack(_, version, _, progress, receipt):
                self.progress = progress
                self._begin_round(version)
            case records.JobChanged(progress, sets_quorum):
                self.progress = progress
                if sets_quorum:
                    self._wait_for_all()
            case records.Answered(receipt):
                pass
            case records.Followed():
                pass
            case records.Refused(node, total, reason, at, push):
                self.workers.count_refusal(node, total, reason, at)
                if push is not None:
                    push[0].refused = push[1]
            case records.MemberChanged():
                self._change_member(record)
            case records.WeightSet(node, weight):
                self.workers.entry(node).weight = weight
            case records.Forgotten(nodes):
                self.workers.forget(nodes)
                for node in nodes:
                    self.clients.forget(node)
            case _:
                assert_never(record)
        return receipt

    def _change_member(self, record: records.MemberChanged) -> None:
        node, worker = record.node, self.workers.entry(record.node)
        worker.last_seen = record.at
        worker.connected = record.change in ("joined", "left", "excused")
        match record.change:
            case "joined":
                worker.left, worker.dropped_at = False, None
                self.rounds.join(node)
            case "left":
                worker.left, worker.dropped_at = True, None
                self.rounds.leave(node)
            case "dropped":
                worker.dropped_at = record.at
                self.rounds.drop(node, record.at)
            case "lost":
                self.rounds.lose(node)
            case "excused":
                self.rounds.excused.add(node)

    def expect_workers_back(self, now: float) -> None:
        """Starts the clocks again after an outage of the server, which was no worker's fault."""
        for node, worker in self.workers.by_id.items():
            was_due_back = worker.dropped_at is not None and self.rounds.is_member(node)
            if (worker.connected or was_due_back) and not self.clients.is_connected(node):
                worker.dropped_at = now + _RECONNECT_SECONDS + 2 * worker.interval
                self.rounds.drop(node, worker.dropped_at, again=True)
        self.rounds.restart_timeout(now)

    # Images

    def image(self) -> ServerImage:
        """The closed rounds. The optimizer state is not copied, so the next commit changes it."""
        if self.model is None:
            return ServerImage(
                self.settings, Layout([]), None, 0, [], {}, [], Counters(0), self.progress
            )
        model, table, traffic = self.model, self.workers, self.clients.traffic()
        pending = self.rounds.pending.values()
        open_counts = collections.Counter(each.node for each in pending)
        histogram = collections.Counter(table.staleness)
        histogram -= collections.Counter(staleness_bin(each.staleness) for each in pending)
        pinned = model.store.pin(None)
        return ServerImage(
            self.settings,
            model.layout,
            model.shard,
            pinned.version,
            pinned.arrays(),
            model.stepper.export(copy=False),
            [
                WorkerImage(node, each.weight, each.updates - open_counts[node], each.refused)
                for node, each in table.by_id.items()
                if each.updates or each.refused or each.weight != 1
            ],
            Counters(
                table.accepted - len(pending),
                table.rejected,
                traffic.pulls,
                traffic.received,
                traffic.sent,
                dict(histogram),
                model.gradient_norm,
                max(0.0, table.staleness_sum - sum(each.staleness for each in pending)),
            ),
            self.progress,
            self.origin,
        )

    @classmethod
    def from_image(cls, image: ServerImage) -> Self:
        """Raises ValueError if the image's parts do not fit each other."""
        settings, layout, counters = image.settings, image.layout, image.counters
        past = Traffic(counters.bytes_received, counters.bytes_sent, counters.pulls)
        state = cls(settings, image.version, past)
        state.progress, state.workers.any_synced = image.progress, image.progress.plan != 0
        if not len(layout):
            return state
        values = layout.read(image.parameters, "parameter {}")
        state.model = ServedModel(
            layout, values, settings, version=image.version, shard=image.shard
        )
        state.model.stepper.restore(image.state)
        state.model.gradient_norm = counters.gradient_norm
        state.origin = image.origin
        table = state.workers
        table.by_id = {w.id: Worker(w.weight, w.updates, w.refused) for w in image.workers}
        table.accepted, table.rejected = counters.accepted, counters.rejected
        table.restore_staleness(counters.staleness, counters.staleness_sum)
        return state
