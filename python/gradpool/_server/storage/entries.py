"""The server's records as a journal stores them, and the way back.

An entry holds what was decided, such as a contribution's weight and damping or that a round closed,
so a replay judges nothing again and reads no clock. Like the manifest's, these structs are frozen.
"""

import time
import zlib
from collections.abc import Sequence
from itertools import starmap
from typing import Annotated, Literal, Self, TypeAlias, assert_never

import msgspec
import numpy as np

from ..._native import Tensors
from ..._protocol.messages import Accepted, Done, SyncNote
from ..._tensors import row_payload
from ..._tensors.arrays import Array
from ..._tensors.layout import Layout
from ..._tensors.row_payload import RowSet
from ..._update.optimizers import OptimizerMap
from ..._update.state import join_state, split_state, state_layout
from .. import records
from ..clients import KnownClient
from ..contribution import Contribution
from ..model import ServedModel
from ..state import ServerState
from .manifest import Count, Saved, SavedProgress, SavedShard, SavedTensor, SavedTensorState

Weight = Annotated[float, msgspec.Meta(ge=0, le=np.finfo(float).max.item())]
Index = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]  # of a tensor
Instance = Annotated[bytes, msgspec.Meta(max_length=64)]  # a client's random id
# A client that has a node id, and for one that came from an earlier run, when it was created.
SavedOwner: TypeAlias = tuple[Instance, int | None]

_SAMPLE_ELEMENTS = 1024
_OLDEST_SECONDS = 1e9


class SavedReceipt(Saved, array_like=True):
    """A client's request that took effect, and the reply that a resend of it gets."""

    client: Instance
    sequence: Count
    outcome: tuple[Count, bool, Count] | bool  # the fields of `Accepted`, or of `Done`

    @classmethod
    def of(cls, client: KnownClient, sequence: int, outcome: Accepted | Done) -> Self:
        if isinstance(outcome, Done):
            return cls(client.instance, sequence, outcome.effective)
        return cls(client.instance, sequence, (outcome.holding, outcome.closed, outcome.version))

    def build(self, state: ServerState) -> records.Receipt:
        outcome = Done(self.outcome) if isinstance(self.outcome, bool) else Accepted(*self.outcome)
        return records.Receipt(state.clients.remember(self.client), self.sequence, outcome)


class SavedSync(Saved, array_like=True):
    """What came with a DiLoCo push."""

    steps: Count
    share: Weight
    weighted: bool
    turn: tuple[Count, Count, Count, Count] | None  # plan, fragments, fragment, version
    host: str
    report: dict[str, float]

    @classmethod
    def of(cls, note: SyncNote | None) -> Self | None:
        return None if note is None else msgspec.convert(msgspec.to_builtins(note), cls)

    def build(self) -> SyncNote:
        return msgspec.convert(msgspec.to_builtins(self), SyncNote)


class SavedContribution(Saved, array_like=True):
    """A contribution without its tensors, which are the entry's payload, uncompressed."""

    node: Count
    number: Count  # among its node's contributions, from 1
    kind: Literal["gradient", "parameter"]
    indices: list[Index] | None
    weight: Weight
    staleness: Count
    damping: Annotated[float, msgspec.Meta(ge=0, le=1)]
    optimizers: bytes | None  # as the push brought them
    push: tuple[Instance, Count] | None
    compressed: bool
    sync: SavedSync | None = None
    # Its rows, as the fields of `RowSet`. The payload is then as in _tensors/row_payload.py.
    rows: list[tuple[Count, Count, Count, Count]] | None = None

    @classmethod
    def of(cls, new: Contribution, number: int) -> Self:
        assert new.weight is not None
        tables = {each.tensor for each in new.rows}
        return cls(
            new.node,
            number,
            new.kind,
            [i for i in new.indices or () if i not in tables] if tables else new.indices,
            new.weight,
            new.staleness,
            new.damping,
            None if new.optimizers is None else new.optimizers.encoded,
            new.push_id,
            new.compressed,
            SavedSync.of(new.sync),
            rows=[msgspec.structs.astuple(RowSet.of(each)) for each in new.rows] or None,
        )

    def payload_in(self, stored: Array, model: Layout) -> Tensors:
        """An entry's bytes in the form that `payload_of` gave them, and that `build` takes."""
        if not self.rows:
            return tensors_in(stored, model, self.indices)
        sets, dense_bytes = (
            list(starmap(RowSet, self.rows)),
            model.native.packed_bytes(self.indices),
        )
        return tensors_in(stored, row_payload.payload_layout(model, dense_bytes, sets))

    def build(
        self,
        state: ServerState,
        tensors: Tensors | None,
        at: float,
        receipt: records.Receipt | None,
    ) -> records.Contributed:
        """The record that adds it to the open round. Raises if that round could not close then."""
        new = Contribution(
            state.settings.check_node(self.node, "a pending contribution's node id"),
            self.kind,
            tensors,
            self.weight,
            optimizers=None if self.optimizers is None else OptimizerMap.decode(self.optimizers),
            push_id=self.push,
            compressed=self.compressed,
            borrowed=False,
            sync=None if self.sync is None else self.sync.build(),
            staleness=self.staleness,
            damping=self.damping,
            indices=self.indices if tensors is None else tensors.indices,
        )
        if self.rows and tensors is not None:
            model, sets = state.initialized(), list(starmap(RowSet, self.rows))
            model.tables.check_sets(sets, self.indices)
            new.tensors, new.rows = row_payload.unpack(tensors, sets, model.layout, self.indices)
            model.tables.check_ids(new.rows)
            new.indices = self.indices
        rounds = state.rounds
        state.initialized().check(new, rounds.pending.values())
        partial = self.kind == "parameter" and new.indices is not None
        if partial or (self.node, self.number) in rounds.pending:
            raise ValueError("a contribution is repeated, or lacks some parameters")
        position = len(rounds.pending)
        return records.Contributed(new, self.number, rounds.version + 1, position, at, receipt)


class _Entry(Saved, array_like=True):
    pass


class InitializedEntry(_Entry, tag="initialized"):
    """The payload is the model."""

    tensors: list[SavedTensor]
    shard: SavedShard | None
    receipt: SavedReceipt | None
    lineages: list[Count] = msgspec.field(default_factory=list)


class RestoredEntry(_Entry, tag="restored"):
    """The payload is the model, then the arrays of the optimizer state."""

    state: list[SavedTensorState]
    shard: SavedShard | None
    receipt: SavedReceipt | None


class HandedBackEntry(_Entry, tag="handed back"):
    """The payload is the model."""

    version: Count
    keeps_state: bool
    progress: SavedProgress
    receipt: SavedReceipt | None


class JobEntry(_Entry, tag="job"):
    progress: SavedProgress
    sets_quorum: bool


class ContributedEntry(_Entry, tag="contributed"):
    contribution: SavedContribution
    time: float
    receipt: SavedReceipt | None


class ClosedEntry(_Entry, tag="closed"):
    version: Count
    last: SavedContribution | None  # the contribution that closed the round, if one did
    sample: Count  # `sample_of` the version before
    time: float
    receipt: SavedReceipt | None


class CombinedEntry(ClosedEntry, tag="combined"):
    """A round that a custom rule closed. The payload is the rule's result, not `last`'s tensors."""

    indices: list[Index] | None  # the tensors in that result


class AnsweredEntry(_Entry, tag="answered"):
    receipt: SavedReceipt


class RefusedEntry(_Entry, tag="refused"):
    node: Count | None
    total: Count
    reason: str
    time: float
    push: tuple[Instance, Count] | None


class MemberEntry(_Entry, tag="member"):
    node: Count
    change: Literal["joined", "left", "closed", "dropped", "lost", "excused"]
    owner: SavedOwner | None
    time: float


class WeightEntry(_Entry, tag="weight"):
    node: Count
    weight: Weight


class ForgottenEntry(_Entry, tag="forgotten"):
    nodes: list[Count]


class FollowedEntry(_Entry, tag="followed"):
    """The payload is the tensors' rounded values, or nothing if they begin as the exact ones."""

    kind: Annotated[str, msgspec.Meta(pattern=r"^int[48]\Z")]
    indices: Annotated[list[Index], msgspec.Meta(min_length=1)]


ChangeEntry: TypeAlias = (
    InitializedEntry
    | RestoredEntry
    | HandedBackEntry
    | JobEntry
    | ContributedEntry
    | ClosedEntry
    | CombinedEntry
    | AnsweredEntry
    | RefusedEntry
    | MemberEntry
    | WeightEntry
    | ForgottenEntry
    | FollowedEntry
)

decode = msgspec.msgpack.Decoder[ChangeEntry](ChangeEntry).decode


def entry_of(record: records.Record, state: ServerState) -> tuple[ChangeEntry, Tensors | None]:
    """The entry and the payload for a record that is about to be applied."""
    match record:
        case records.RoundClosed(version, last, combined, at, receipt):
            saved = None if last is None else SavedContribution.of(last.contribution, last.number)
            fields = version, saved, sample_of(state.initialized()), wall_time(at), _saved(receipt)
            if combined is not None:
                return CombinedEntry(*fields, combined.indices), combined
            tensors = None if last is None else payload_of(last.contribution, state)
            return ClosedEntry(*fields), tensors
        case records.Contributed(new, number, _, _, at, receipt):
            saved = SavedContribution.of(new, number)
            return ContributedEntry(saved, wall_time(at), _saved(receipt)), payload_of(new, state)
        case records.Initialized(model, receipt, lineages):
            specs = list(map(SavedTensor.of, model.layout.specs))
            shard = None if model.shard is None else SavedShard.of(model.shard)
            return InitializedEntry(specs, shard, _saved(receipt), lineages), model.store.pin(None)
        case records.Restored(values, stepper, receipt, new_shard):
            kept, arrays = split_state(stepper.export(copy=False))
            layout = state_layout(state.initialized().layout, kept, after_model=True)
            entry = RestoredEntry(
                [SavedTensorState(r.tensor, r.optimizer, r.steps, r.arrays) for r in kept],
                None if new_shard is None else SavedShard.of(new_shard),
                _saved(receipt),
            )
            return entry, layout.read(values.arrays() + arrays, "array {}")
        case records.HandedBack(values, version, keeps_state, progress, receipt):
            job = SavedProgress.of(progress)
            return HandedBackEntry(version, keeps_state, job, _saved(receipt)), values
        case records.JobChanged(progress, sets_quorum):
            return JobEntry(SavedProgress.of(progress), sets_quorum), None
        case records.Answered(receipt):
            answer = SavedReceipt.of(receipt.client, receipt.sequence, receipt.outcome)
            return AnsweredEntry(answer), None
        case records.Refused(node, total, reason, at, push):
            sender = None if push is None else (push[0].instance, push[1])
            return RefusedEntry(node, total, plain_text(reason), wall_time(at), sender), None
        case records.MemberChanged(node, change, at):
            return MemberEntry(node, change, state.clients.owner_of(node), wall_time(at)), None
        case records.WeightSet(node, weight):
            return WeightEntry(node, weight), None
        case records.Forgotten(nodes):
            return ForgottenEntry(nodes), None
        case records.Followed(kind, indices, rounded):
            return FollowedEntry(kind, indices), rounded
        case _:
            assert_never(record)


def record_of(entry: ChangeEntry, payload: Array, state: ServerState) -> records.Record:
    """The inverse of `entry_of`. Raises if the entry cannot follow those that made `state`."""
    rounds = state.rounds
    saved_receipt = getattr(entry, "receipt", None)
    receipt = None if saved_receipt is None else saved_receipt.build(state)
    match entry:
        case ClosedEntry(version, saved, _, wall):
            at, layout = local_time(wall), state.initialized().layout
            combined, tensors = None, None
            if isinstance(entry, CombinedEntry):
                combined = tensors_in(payload, layout, entry.indices)
            elif state.settings.averaging.kind == "custom":
                raise ValueError("a round lacks the result of the custom rule")
            elif saved is not None:
                tensors = saved.payload_in(payload, layout)
            last = None if saved is None else saved.build(state, tensors, at, receipt)
            if version != rounds.version + 1 or not (last or rounds.pending):
                raise ValueError(f"version {version} cannot follow: {rounds.describe()}")
            return records.RoundClosed(version, last, combined, at, receipt)
        case ContributedEntry(saved, wall):
            tensors = saved.payload_in(payload, state.initialized().layout)
            return saved.build(state, tensors, local_time(wall), receipt)
        case InitializedEntry(specs, shard, _, lineages):
            if state.model is not None or not specs:
                raise ValueError("the model is initialised twice, or with nothing")
            layout = Layout(spec.build() for spec in specs)
            values, place = tensors_in(payload, layout), None if shard is None else shard.build()
            model = ServedModel(layout, values, state.settings, shard=place)
            return records.Initialized(model, receipt, lineages)
        case RestoredEntry(saved_state, shard):
            if rounds.version or rounds.pending:
                raise ValueError("the model is replaced after a round has begun")
            model, kept = state.initialized(), [each.build() for each in saved_state]
            arrays = tensors_in(
                payload, state_layout(model.layout, kept, after_model=True)
            ).arrays()
            return records.Restored(
                model.layout.read(arrays[: len(model.layout)], "parameter {}"),
                model.stepper.restored(join_state(kept, arrays[len(model.layout) :])),
                receipt,
                None if shard is None else shard.build(),
            )
        case HandedBackEntry(version, keeps_state, job):
            if version <= rounds.version:
                raise ValueError(f"version {version} cannot follow: {rounds.describe()}")
            values = tensors_in(payload, state.initialized().layout)
            return records.HandedBack(values, version, keeps_state, job.build(), receipt)
        case JobEntry(job, sets_quorum):
            if sets_quorum and not state.settings.has_no_quorum:
                raise ValueError("the quorum is set twice")
            return records.JobChanged(job.build(), sets_quorum)
        case AnsweredEntry(answer):
            return records.Answered(answer.build(state))
        case RefusedEntry(node, total, reason, wall, push):
            sender = None if push is None else (state.clients.remember(push[0]), push[1])
            return records.Refused(node, total, reason, local_time(wall), sender)
        case MemberEntry(node, change, owner, wall):
            if change == "excused" and not rounds.pending:
                raise ValueError("a worker is excused from a round that has not begun")
            if owner is not None:
                state.clients.restore_owner(node, *owner, said_goodbye=change == "closed")
            return records.MemberChanged(state.settings.check_node(node), change, local_time(wall))
        case WeightEntry(node, weight):
            return records.WeightSet(node, weight)
        case ForgottenEntry(nodes):
            return records.Forgotten(nodes)
        case FollowedEntry(kind, indices):
            layout = state.initialized().layout
            rounded = tensors_in(payload, layout, indices) if payload.size else None
            return records.Followed(kind, indices, rounded)
        case _:
            assert_never(entry)


def payload_of(new: Contribution, state: ServerState) -> Tensors | None:
    """A contribution's tensors and rows, or None once its tensors are in a running sum."""
    if new.rows and new.tensors is not None:
        return row_payload.pack(state.initialized().layout, new.tensors, new.rows)
    return new.tensors


def tensors_in(payload: Array, layout: Layout, indices: Sequence[int] | None = None) -> Tensors:
    if layout.native.packed_bytes(indices) != payload.size:
        raise ValueError("an entry's payload is not the size of its tensors")
    return layout.native.packed(payload.data, indices)


def sample_of(model: ServedModel) -> int:
    """A checksum of a little of the current version, from each tensor in turn.

    It tells a replay that it computes other bits than the first run did, as it may on another kind
    of processor. A checksum of the whole model would cost more than the step.
    """
    [array] = model.store.pin([model.store.version % len(model.layout)]).arrays()
    return zlib.crc32(array.reshape(-1)[:_SAMPLE_ELEMENTS].tobytes())


def wall_time(at: float) -> float:
    """A time of the monotonic clock, which a reboot resets, in seconds since the epoch."""
    return at + time.time() - time.monotonic()


def local_time(wall: float) -> float:
    """The inverse of `wall_time`. It is never in the future, whatever the clock has done."""
    return time.monotonic() - min(_OLDEST_SECONDS, max(0.0, time.time() - wall))


def plain_text(text: str) -> str:
    """Text without the lone surrogates that a file name can bring, and MessagePack cannot hold."""
    return text.encode(errors="replace").decode()


def _saved(receipt: records.Receipt | None) -> SavedReceipt | None:
    if receipt is None:
        return None
    return SavedReceipt.of(receipt.client, receipt.sequence, receipt.outcome)
