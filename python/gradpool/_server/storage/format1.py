"""Reads the two parts in which a journal of format 1 differs: its head, and its "member" entry."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from ..._protocol.messages import Count, Identity
from ..._protocol.settings import PlainSettings
from ..machine import records
from ..machine.capture import Capture
from ..machine.members import Worker
from ..machine.records import Amount, Owner, Receipt, Record, Stored
from ..machine.state import Counters, KnownClient
from .entries import Head, decode_optimizers


class _Row(Worker):
    connected: bool = False
    left: bool = False
    member: bool = False
    lost: bool = False
    excused: bool = False

    def upgraded(self) -> Worker:
        worker = Worker(**{name: getattr(self, name) for name in Worker.__struct_fields__})
        worker.link = "connected" if self.connected else "disconnected"
        if self.left or self.lost or self.member:
            worker.standing = "left" if self.left else "lost" if self.lost else "member"
        return worker


class _FirstEntry(Stored):
    token: bytes
    previous: tuple[bytes, Count] | None
    run: Identity
    settings: PlainSettings
    version: Count
    first_version: Count
    written_at: list[Count]
    workers: dict[Count, _Row]
    receipts: list[Receipt]
    refused: dict[Identity, Count]
    counters: Counters
    carried: Count


class _MemberChanged(Stored, array_like=True, tag="member"):
    node: Count
    change: Literal["joined", "left", "closed", "dropped", "lost", "excused"]
    owner: Owner | None
    at: Amount


_entries = msgspec.msgpack.Decoder[Record | _MemberChanged](
    Record | _MemberChanged, dec_hook=decode_optimizers
)


def decode_head(message: bytes, model: Capture) -> tuple[Head, list[records.Excused]]:
    """The head that follows a model, and the records that go after those which it carries."""
    old = msgspec.msgpack.decode(message, type=_FirstEntry)
    clients = {r.client: KnownClient(r.client, r.sequence, r.outcome) for r in old.receipts}
    for instance, sequence in old.refused.items():
        clients.setdefault(instance, KnownClient(instance)).refused = sequence
    capture = replace(
        model,
        version=old.version,
        settings=old.settings,
        counters=old.counters,
        workers={node: row.upgraded() for node, row in old.workers.items()},
        clients=list(clients.values()),
        first_version=old.first_version,
        last_writes=old.written_at,
        partial_rounds=[],
    )
    excused = [records.Excused(node) for node, row in old.workers.items() if row.excused]
    return Head(old.token, old.previous, old.run, capture, old.carried), excused


def decode_record(message: bytes) -> Record:
    old: Record | _MemberChanged = _entries.decode(message)
    if not isinstance(old, _MemberChanged):
        return old
    owner = old.owner or (b"", 0)
    match old.change:
        case "joined" | "left":
            return (records.Left if old.change == "left" else records.Joined)(
                old.node, owner, old.at
            )
        case "closed" | "dropped":
            how: records.Parting = "goodbye" if old.change == "closed" else "dropped"
            return records.Disconnected(owner[0], 0, old.node, how, old.at)
        case "lost":
            return records.Lost(old.node, old.at)
        case "excused":
            return records.Excused(old.node)
