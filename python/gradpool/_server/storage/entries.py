"""A record and its payload as the bytes of a journal's entry, and the way back.

An entry holds what was decided, such as a contribution's weight and damping or that a round closed,
so a replay judges nothing again and reads no clock. Files and buckets store the same entries.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from ..._native import Tensors
from ..._protocol.messages import Count, Identity
from ..._tensors import row_payload
from ..._tensors.arrays import Array
from ..._tensors.layout import Layout
from ..._update.optimizers import OptimizerMap
from ..._update.state import join_state, split_state, state_layout
from ..fingerprint import fingerprint
from ..machine import records
from ..machine.capture import Capture, carried_records
from ..machine.model import ServedModel
from ..machine.payloads import PushedTensors, Replacement
from ..machine.records import Contribution, Record, Stored
from ..machine.state import Payload, ServerState
from ..tables import Tables

_SAMPLE_ELEMENTS = 1024


class Head(Stored):
    """A segment's first entry. With the model that it follows, it is enough to go on from."""

    token: bytes  # random; how the checkpoint and the next segment name this one
    # The token and the length of the segment that this one continues. Without it, the segment is
    # of use only with a checkpoint that names it.
    previous: tuple[bytes, Count] | None
    run: Identity  # the id by which clients know the server
    capture: Capture  # without its tensors, optimizer state and shard, which go with the model
    carried: Count  # how many of the entries after this one complete the capture

    def __post_init__(self) -> None:
        self.capture = replace(self.capture, tensors=[], state=[], shard=None)


def decode_optimizers(kind: type, encoded: object) -> OptimizerMap:
    if not isinstance(encoded, bytes):
        raise TypeError("an optimizer is not bytes")
    return OptimizerMap.decode(encoded)


encode_message = msgspec.msgpack.Encoder(enc_hook=lambda optimizers: optimizers.encoded).encode
decode_record = msgspec.msgpack.Decoder[Record](Record, dec_hook=decode_optimizers).decode
decode_head = msgspec.msgpack.Decoder(Head).decode


def encode(
    state: ServerState, record: Record, payload: Payload
) -> tuple[bytes, Sequence[memoryview]]:
    """The entry for a record that is about to be applied. Its bytes are views, not a copy."""
    if isinstance(record, records.RoundClosed):
        record.sample = sample_of(state.initialized())
    match payload:
        case PushedTensors(tensors, rows):
            if rows and tensors is not None:
                tensors = row_payload.pack(state.initialized().layout, tensors, rows)
        case ServedModel():
            tensors = payload.store.pin(None)
        case Replacement(values, stepper):
            kept, arrays = split_state(stepper.export(copy=False))
            layout = state_layout(stepper.layout, kept, after_model=True)
            tensors = layout.read(values.arrays() + arrays, "array {}")
        case _:
            tensors = payload
    return encode_message(record), () if tensors is None else tensors.segments()


def carried(state: ServerState) -> Iterator[tuple[Record, Payload, PushedTensors | None]]:
    """The records that follow a head, with their payloads, and the open round's own if any.

    Tensors that have gone into a running sum are read back from the journal, one push at a time.
    """
    for record, payload in carried_records(state):
        if not (isinstance(record, records.Contributed) and isinstance(payload, PushedTensors)):
            yield record, payload, None
        elif payload.tensors is not None:
            yield record, payload, payload
        else:
            yield record, _pushed(state, record.contribution, read_back_of(payload)()), payload


def read_back_of(summed: PushedTensors) -> Callable[[], Array]:
    if summed.read_back is None:
        raise ValueError(
            "a journal cannot begin in the middle of a round under deterministic=False; serve "
            "before the first contribution, call force_aggregation(), or pass journal=False"
        )
    return summed.read_back


def decode_payload(state: ServerState, record: Record, stored: Array) -> Payload:
    """The payload in an entry's bytes. Raises if the record cannot follow those before it."""
    rounds = state.rounds
    if (node := getattr(record, "node", None)) is not None:
        state.settings.check_node(node)
    match record:
        case records.RoundClosed(version, last):
            if version != rounds.version + 1 or not (last or rounds.pending):
                raise ValueError(f"version {version} cannot follow: {rounds.describe()}")
            payload: Payload = None
            if isinstance(record, records.RoundCombined):
                payload = _tensors_in(stored, state.initialized().layout, record.indices)
            elif state.settings.averaging.kind == "custom":
                raise ValueError("a round lacks the result of the custom rule")
            elif last is not None:
                payload = _pushed(state, last, stored)
            if last is not None:
                check_fits(state, last)
            return payload
        case records.Contributed(new):
            payload = _pushed(state, new, stored)
            check_fits(state, new)
            return payload
        case records.Initialized(specs, shard):
            if state.model is not None or not specs:
                raise ValueError("the model is initialised twice, or with nothing")
            values = _tensors_in(stored, layout := Layout(specs))
            if record.origin is None:  # as in format 1
                record.origin = fingerprint(layout.by_name(values.arrays()))
            return ServedModel(layout, values, state.settings, shard=shard)
        case records.Restored(kept):
            if rounds.version or rounds.pending:
                raise ValueError("the model is replaced after a round has begun")
            model, layout = state.initialized(), state.initialized().layout
            arrays = _tensors_in(stored, state_layout(layout, kept, after_model=True)).arrays()
            stepper = model.stepper.restored(join_state(kept, arrays[len(layout) :]))
            return Replacement(layout.read(arrays[: len(layout)], "parameter {}"), stepper)
        case records.HandedBack(version):
            if version <= rounds.version:
                raise ValueError(f"version {version} cannot follow: {rounds.describe()}")
            return _tensors_in(stored, state.initialized().layout)
        case records.DeltaPullsStarted(_, indices) if stored.size:
            return _tensors_in(stored, state.initialized().layout, indices)
        case records.JobChanged(_, sets_quorum) if sets_quorum and not state.settings.has_no_quorum:
            raise ValueError("the quorum is set twice")
        case records.Excused() if not rounds.pending:
            raise ValueError("a worker is excused from a round that has not begun")
        case records.Withdrawn(node) if (
            node not in rounds.contributors or not state.settings.deterministic
        ):
            raise ValueError("a contribution is withdrawn that the round does not hold whole")
        case records.Resumed(grace) if not grace.keys() <= state.members.by_id.keys():
            raise ValueError("it waits for a worker that it does not know")
    return None


def check_fits(state: ServerState, new: Contribution) -> None:
    """Raises if the open round could not close with a contribution that was accepted earlier."""
    state.settings.check_node(new.node, "a pending contribution's node id")
    state.initialized().check(new)
    partial = new.kind == "parameter" and (new.indices is not None or new.rows)
    if partial or new.weight is None or (new.node, new.number) in state.rounds.pending:
        raise ValueError("a contribution is repeated, or lacks its weight or some parameters")


def _pushed(state: ServerState, new: Contribution, stored: Array) -> PushedTensors:
    model = state.initialized()
    if not new.rows:
        pushed = PushedTensors(_tensors_in(stored, model.layout, new.indices))
    else:
        tables, dense_bytes = Tables(model.layout, model.shard), model.layout.native.packed_bytes
        tables.check_sets(new.rows, new.indices)
        layout = row_payload.payload_layout(model.layout, dense_bytes(new.indices), new.rows)
        whole = _tensors_in(stored, layout)
        pushed = PushedTensors(*row_payload.unpack(whole, new.rows, model.layout, new.indices))
        tables.check_ids(pushed.rows)
    assert pushed.tensors is not None
    new.indices = pushed.tensors.indices
    return pushed


def _tensors_in(stored: Array, layout: Layout, indices: Sequence[int] | None = None) -> Tensors:
    if layout.native.packed_bytes(indices) != stored.size:
        raise ValueError("an entry's payload is not the size of its tensors")
    return layout.native.packed(stored.data, indices)


def sample_of(model: ServedModel) -> int:
    """A checksum of a little of the current version, from each tensor in turn.

    It tells a replay that it computes other bits than the first run did, as it may on another kind
    of processor. A checksum of the whole model would cost more than the step.
    """
    [array] = model.store.pin([model.store.version % len(model.layout)]).arrays()
    return zlib.crc32(array.reshape(-1)[:_SAMPLE_ELEMENTS].tobytes())
