"""The names and the bytes of the objects under a prefix. This is a stored format."""

import contextlib
import re
import struct
from typing import NamedTuple

import msgspec
import numpy as np

from ...._protocol.messages import Count, Identity
from ...._tensors.arrays import Array
from ...crc import crc32
from ...machine.records import Amount, Stored
from .store import Data, ObjectStore

FORMAT = 1
JOURNAL, LARGE, CHECKPOINTS, GOOD = "journal", "large", "checkpoints", "good"
HEARTBEAT, STANDBY = "heartbeat", "standby"

_MAGIC = b"GPOLBTCH"
_FOOTER = struct.Struct("<QI8s")  # the length of the `Batch`, the format and the magic
_CRC_BYTES = 4
_INLINE_BYTES = 64 << 20  # more goes up in parts, and so cannot be a conditional write
_NAME = re.compile(r"\w+/(\d{20})(?:-([0-9a-f]{32}))?(?:\.safetensors)?")


class Batch(Stored):
    """What one object of the journal holds, beside its entries' payloads."""

    term: Count  # the number of its writer's first object
    token: Identity  # random
    previous: Identity | None  # the token of the batch before; None if this begins a new history
    entries: list[tuple[bytes, Count]]  # each one's message, and the size of its payload
    head: bool = False  # whether the first is a `Head`, which a checkpoint may go with
    released: bool = False  # its writer has stopped, and anyone may write the next
    large: Count | None = None  # the payloads' CRC-32, if they are an object of their own


class Heartbeat(msgspec.Struct):
    """Only for noticing silence. Nothing that is safe depends on it."""

    term: Count
    count: Count
    seconds: Amount  # until the next
    next: Count  # the number of the holder's next batch


class Named(NamedTuple):
    number: int
    token: bytes  # empty for an object of the journal
    name: str
    size: int


def batch_name(number: int) -> str:
    return f"{JOURNAL}/{number:020}"


def checkpoint_name(number: int, token: bytes) -> str:
    """No two servers ever write the same name, so one that was replaced overwrites nothing."""
    return f"{CHECKPOINTS}/{number:020}-{token.hex()}.safetensors"


def listing(store: ObjectStore, folder: str) -> list[Named]:
    """A folder's numbered objects, in order."""
    found = ((_NAME.fullmatch(name), size) for name, size in store.sizes(folder).items())
    return sorted(Named(int(m[1]), bytes.fromhex(m[2] or ""), m[0], n) for m, n in found if m)


def holds_a_job(journal: list[Named], checkpoints: list[Named]) -> bool:
    """A first start that was killed leaves its checkpoint, with nothing acknowledged."""
    return any(each.size for each in journal) or any(each.number > 1 for each in checkpoints)


def is_written(url: str) -> bool:
    store = ObjectStore(url)
    return holds_a_job(listing(store, JOURNAL), listing(store, CHECKPOINTS))


def has_checkpoint_after(store: ObjectStore, number: int) -> bool:
    """If so, an object of that number may be missing only because it has been deleted."""
    return any(each.number > number for each in listing(store, CHECKPOINTS))


def pack(store: ObjectStore, number: int, batch: Batch, payloads: list[Data]) -> bytearray:
    """The object's bytes, which may take over the first payload's. Large ones are uploaded now."""
    first, *rest = payloads or [b""]
    stored = first if isinstance(first, bytearray) else bytearray(first)
    for each in rest:
        stored += each
    if len(stored) > _INLINE_BYTES:
        store.put(_large_name(number, batch), stored)
        batch.large, stored = crc32(stored), bytearray()
    described = msgspec.msgpack.encode(batch)
    stored += described + _FOOTER.pack(len(described), FORMAT, _MAGIC)
    stored += crc32(stored).to_bytes(_CRC_BYTES, "little")
    return stored


def describe(stored: memoryview) -> Batch:
    """What an object that is no fence says. Damage is a ValueError."""
    end = len(stored) - _FOOTER.size - _CRC_BYTES
    length, declared, magic = _FOOTER.unpack_from(stored, end) if end >= 0 else (0, 0, b"")
    crc = int.from_bytes(stored[-_CRC_BYTES:], "little")
    if magic != _MAGIC or length > end or crc32(stored[:-_CRC_BYTES]) != crc:
        raise ValueError("it is truncated or altered")
    if declared != FORMAT:
        raise ValueError(
            f"its format version is {declared}, and this gradpool reads up to {FORMAT}; upgrade "
            "gradpool to open a newer format"
        )
    return msgspec.msgpack.decode(stored[end - length : end], type=Batch)


def payloads_of(
    store: ObjectStore, number: int, batch: Batch, stored: memoryview
) -> list[Array] | None:
    """A copy of each entry's payload. None if their own object has been deleted."""
    if batch.large is not None:
        if (large := store.get(_large_name(number, batch))) is None:
            return None
        if crc32(stored := large) != batch.large:
            raise ValueError("its payloads are truncated or altered")
    start, payloads = 0, []
    for _, size in batch.entries:
        payloads.append(np.frombuffer(stored, np.uint8, size, start).copy())
        start += size
    return payloads


def read_payload(store: ObjectStore, number: int, index: int) -> Array:
    stored = store.get(batch_name(number))
    if not stored or (payloads := payloads_of(store, number, describe(stored), stored)) is None:
        raise ValueError(f"{batch_name(number)} of {store.url!r} is missing")
    return payloads[index]


def read_heartbeat(store: ObjectStore) -> Heartbeat | None:
    with contextlib.suppress(msgspec.DecodeError):
        return msgspec.json.decode(store.get(HEARTBEAT) or b"", type=Heartbeat)
    return None


def _large_name(number: int, batch: Batch) -> str:
    return f"{LARGE}/{number:020}-{batch.token.hex()}"
