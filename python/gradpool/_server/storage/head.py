"""The first entry of a journal's segment: all that a server remembers, except its tensors.

With the model of a checkpoint, a head is enough to go on from, so older segments can be deleted.
"""

from collections.abc import Iterator
from typing import Self

import msgspec

from ..._native import Tensors
from ..clients import Traffic
from ..contribution import Contribution
from ..state import ServerState
from ..workers import Worker
from .entries import (
    FollowedEntry,
    Instance,
    SavedContribution,
    SavedOwner,
    SavedReceipt,
    SavedSync,
    Weight,
    local_time,
    payload_of,
    plain_text,
    wall_time,
)
from .manifest import Count, Saved, SavedCounters, SavedSettings
from .segment import SegmentReader

_TIMES = ("last_update", "last_seen", "dropped_at")


class SavedWorker(Saved):
    """A `Worker`, its standing in the rounds, and the client that has its id."""

    weight: Weight
    updates: Count
    refused: Count
    last_refusal: str | None
    target_version: Count
    last_push: tuple[Instance, Count] | None
    last_weights: tuple[Weight, Weight] | None
    compressed_pushes: Count
    last_update: float | None
    interval: Weight
    last_staleness: Count | None
    last_seen: float
    connected: bool
    left: bool
    dropped_at: float | None
    member: bool
    lost: bool
    excused: bool
    owner: SavedOwner | None
    last_sync: SavedSync | None = None

    @classmethod
    def of(cls, state: ServerState, node: int, worker: Worker) -> Self:
        """A field that this struct lacks is a TypeError, so none can be left out unnoticed."""
        values = {name: getattr(worker, name) for name in Worker.__dataclass_fields__}
        values |= {name: wall_time(values[name]) for name in _TIMES if values[name] is not None}
        values["last_refusal"] = worker.last_refusal and plain_text(worker.last_refusal)
        values["last_sync"] = SavedSync.of(worker.last_sync)
        rounds = state.rounds
        return cls(
            **values,
            member=rounds.is_member(node),
            lost=node in rounds.lost,
            excused=node in rounds.excused,
            owner=state.clients.owner_of(node),
        )

    def restore(self, state: ServerState, node: int) -> None:
        values = {name: getattr(self, name) for name in Worker.__dataclass_fields__}
        values |= {name: local_time(values[name]) for name in _TIMES if values[name] is not None}
        values["last_sync"] = self.last_sync and self.last_sync.build()
        state.workers.any_synced |= self.last_sync is not None
        state.workers.by_id[node] = Worker(**values)
        if self.owner is not None:
            state.clients.restore_owner(node, *self.owner)
        # The settings may differ from those that this was saved under, and so may the members.
        rounds, num_nodes = state.rounds, state.settings.num_nodes
        if num_nodes is not None and node >= num_nodes:
            return
        if self.left:
            rounds.leave(node)
        elif self.member or self.lost or self.connected:
            rounds.join(node)
            if self.lost and rounds.is_member(node):
                rounds.lose(node)
        if self.excused and rounds.pending:
            rounds.excused.add(node)


class Head(Saved):
    token: bytes  # random; how the checkpoint and the next segment name this one
    # The token and the length of the segment that this one continues. Without it, the segment is
    # of use only with a checkpoint that names it.
    previous: tuple[bytes, Count] | None
    run: Instance  # the id by which clients know the server
    settings: SavedSettings
    version: Count
    first_version: Count
    written_at: list[Count]  # by tensor, the last version that may have changed it
    workers: dict[Count, SavedWorker]
    receipts: list[SavedReceipt]  # each client's last
    refused: dict[Instance, Count]  # by client, its last push that was counted as refused
    counters: SavedCounters
    # How many of the entries after this one carry the open round over. The above counts them.
    carried: Count
    # See _server/write_history.py.
    partial_rounds: list[tuple[bytes, list[Count]]] = msgspec.field(default_factory=list)

    @classmethod
    def of(
        cls, state: ServerState, token: bytes, previous: tuple[bytes, int] | None, run: bytes
    ) -> Self:
        model, table, traffic = state.model, state.workers, state.clients.traffic()
        clients = state.clients.known()
        return cls(
            token,
            previous,
            run,
            SavedSettings.of(state.settings),
            state.rounds.version,
            0 if model is None else model.first_version,
            [] if model is None else model.writes.last_writes(),
            {node: SavedWorker.of(state, node, worker) for node, worker in table.by_id.items()},
            [SavedReceipt.of(c, c.applied, c.outcome) for c in clients if c.outcome is not None],
            {client.instance: client.refused for client in clients if client.refused},
            SavedCounters(
                table.accepted,
                table.rejected,
                traffic.pulls,
                traffic.received,
                traffic.sent,
                dict(table.staleness),
                None if model is None else model.gradient_norm,
                table.staleness_sum,
            ),
            len(state.rounds.pending),
            [] if model is None else model.writes.partial_rounds(),
        )

    def restore(self, state: ServerState) -> None:
        """Fills the tables of a state that has the model, and the open round's contributions."""
        if state.rounds.version != self.version:
            raise ValueError(f"it begins at version {self.version}, not {state.rounds.version}")
        table, clients, counters = state.workers, state.clients, self.counters
        for saved in self.receipts:
            receipt = saved.build(state)
            receipt.client.applied, receipt.client.outcome = receipt.sequence, receipt.outcome
        for instance, sequence in self.refused.items():
            clients.remember(instance).refused = sequence
        for node, worker in self.workers.items():
            worker.restore(state, node)
        if any(table.by_id[node].updates < number for node, number in state.rounds.pending):
            raise ValueError("it does not count the contributions that it carries")
        clients.past = Traffic(counters.bytes_received, counters.bytes_sent, counters.pulls)
        table.accepted, table.rejected = counters.accepted, counters.rejected
        table.any_compressed |= any(worker.compressed_pushes for worker in self.workers.values())
        table.restore_staleness(counters.staleness, counters.staleness_sum)
        if state.model is not None:
            state.model.first_version = self.first_version
            state.model.gradient_norm = counters.gradient_norm
            state.model.writes.restore(self.written_at, self.partial_rounds)


decode_head = msgspec.msgpack.Decoder(Head).decode


def open_round(state: ServerState) -> Iterator[tuple[Contribution, SavedContribution, Tensors]]:
    """The pending contributions in the order that they came, each as saved and with its tensors.

    Those that have gone into a running sum are read back from the journal, one at a time.
    """
    for (_, number), pending in state.rounds.pending.items():
        saved, tensors = SavedContribution.of(pending, number), payload_of(pending, state)
        if tensors is None:
            if pending.journalled_at is None:
                raise ValueError(
                    "a journal cannot begin in the middle of a round under deterministic=False; "
                    "serve before the first contribution, call force_aggregation(), or pass "
                    "journal=False"
                )
            path, start = pending.journalled_at
            with open(path, "rb") as file:
                payload = next(SegmentReader(file).entries(start, start + 1)).payload
            tensors = saved.payload_in(payload, state.initialized().layout)
        yield pending, saved, tensors


def rounded_copies(state: ServerState) -> Iterator[tuple[FollowedEntry, Tensors]]:
    """What pulls of changes would be given now, which no checkpoint holds."""
    if (model := state.model) is not None:
        for kind, indices in model.rounded.followed.items():
            yield FollowedEntry(kind, sorted(indices)), model.rounded.export(kind, model.store)
