"""Brings a checkpoint up to date with its journal. It only reads, so a kill here costs nothing."""

import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import msgspec
from msgspec.structs import replace

from ..._base.progress_bar import progress_bar
from ..._base.wording import printable
from ..._protocol.settings import Settings
from ..._tensors.arrays import Array
from ...errors import CheckpointError, NotInitializedError
from ..machine import records
from ..machine.capture import Capture, capture, restore
from ..machine.payloads import PushedTensors
from ..machine.state import ServerState, apply
from . import entries, format1
from .entries import Head
from .journal import JournalEnd, model_identity, segment_path, segments_of
from .manifest import JournalLink
from .segment import SegmentEntry, SegmentReader, read_payload

_log = logging.getLogger("gradpool.checkpoint")

# What reading a damaged entry can raise.
DAMAGE = (
    ValueError,
    TypeError,
    LookupError,
    OverflowError,
    RecursionError,
    NotInitializedError,
    msgspec.DecodeError,
)


class Replay:
    """The state that a segment's entries build, one by one, wherever they are kept."""

    def __init__(self, state: ServerState, name: str) -> None:
        self.state = state
        self._name = name
        self._same_bits = True

    @classmethod
    def after(cls, model: Capture, arrays: list[Array], head: Head, name: str) -> Self:
        """The model is a checkpoint's, or that of the state at the end of the segment before."""
        if head.capture.version != model.version:
            raise ValueError(f"it begins at version {head.capture.version}, not {model.version}")
        whole = replace(head.capture, tensors=model.tensors, state=model.state, shard=model.shard)
        return cls(restore(whole, arrays, Settings.from_plain(whole.settings)), name)

    def apply(self, record: records.Record, stored: Array, read_back: Callable[[], Array]) -> None:
        """`read_back` gives the same `stored` bytes again."""
        payload = entries.decode_payload(self.state, record, stored)
        if isinstance(payload, PushedTensors):
            payload.read_back = read_back
        if self._same_bits and isinstance(record, records.RoundClosed):
            self._same_bits = record.sample == entries.sample_of(self.state.initialized())
            if not self._same_bits:
                _log.warning(
                    "replaying %r did not give the bits of the first run, which must have had "
                    "another kind of processor, C library or gradpool; every contribution still "
                    "counts once",
                    self._name,
                )
        apply(self.state, record, payload)


def with_settings(state: ServerState, settings: Settings) -> ServerState:
    """The same server, open round and all, under other settings."""
    changed = restore(*capture(state), settings)
    for record, payload, pending in entries.carried(state):
        if isinstance(record, records.Contributed) and isinstance(payload, PushedTensors):
            assert payload.tensors is not None and pending is not None
            entries.check_fits(changed, record.contribution)
            tensors = changed.initialized().layout.adopt(
                payload.tensors, state.initialized().layout
            )
            payload = replace(payload, tensors=tensors, read_back=pending.read_back)
        elif isinstance(record, records.DeltaPullsStarted):
            continue
        apply(changed, record, payload)
    if state.model is not None:
        changed.initialized().rounded = state.model.rounded
    return changed


# Journals in files


def replayed(
    path: str, model: Capture, arrays: list[Array], link: JournalLink, numbers: Iterable[int]
) -> tuple[ServerState, JournalEnd]:
    """The state after every entry that follows a checkpoint. `numbers` lists the segments."""
    number, head = link.segment, _head_of(path, link.segment, model)
    later = {each for each in numbers if each > number}
    with _damage_refused(path, number):
        if head.token.hex() != link.token:
            raise ValueError("it belongs to another checkpoint")
    while True:
        following = _head_of(path, number + 1, model) if number + 1 in later else None
        previous = following and following.previous
        with _damage_refused(path, number):
            if previous and previous[0] != head.token:
                raise ValueError("it is not the segment that the next one continues")
            state, length = _replay_segment(
                segment_path(path, number), model, arrays, previous[1] if previous else None
            )
        if following is None or previous is None:
            break
        number, head, (model, arrays) = number + 1, following, capture(state)

    # A start that was killed before its checkpoint leaves a segment that continues nothing.
    for stray in later:
        if stray > number and _head_of(path, stray, model).previous is not None:
            with _damage_refused(path, stray):
                raise ValueError("the segment that it continues is missing")
    return state, JournalEnd(
        number, head.token, length, head.run, model_identity(state), link.required
    )


def holds_work(path: str) -> bool:
    """Whether a journal lies beside `path`, beyond what a first start writes before its save."""
    numbers = list(segments_of(path))
    if numbers != [1]:
        return bool(numbers)
    with contextlib.suppress(OSError, *DAMAGE), open(segment_path(path, 1), "rb") as file:
        stored = SegmentReader(file).entries()
        carried = msgspec.msgpack.decode(_first(stored).message)["carried"]  # in either format
        return next(itertools.islice(stored, carried, None), None) is not None
    return True


def _replay_segment(
    path: str, model: Capture, arrays: list[Array], length: int | None
) -> tuple[ServerState, int]:
    """The state at the end of a segment, and where that end is. Only the last has no `length`."""
    with open(path, "rb") as file:
        reader = SegmentReader(file)
        decode = format1.decode_record if reader.format == 1 else entries.decode_record
        remaining = reader.entries(0, length)
        last, count = _first(remaining), 0
        head, excused = _decode_head(reader, last, model)
        replay = Replay.after(model, arrays, head, path)
        with progress_bar("Replaying the journal", reader.size, lambda: last.end):
            for count, last in enumerate(remaining, 1):
                read_back = functools.partial(read_payload, path, last.start)
                replay.apply(decode(last.message), last.payload, read_back)
                for record in excused if count == head.carried else ():
                    replay.apply(record, last.payload, read_back)
    if count < head.carried:
        raise ValueError("it lacks a contribution to the open round")
    if length is None and last.end < reader.size:
        _log.info("dropped the torn last %d bytes of %r", reader.size - last.end, path)
    return replay.state, last.end


def _head_of(checkpoint: str, number: int, model: Capture) -> Head:
    with _damage_refused(checkpoint, number), open(segment_path(checkpoint, number), "rb") as file:
        reader = SegmentReader(file)
        return _decode_head(reader, _first(reader.entries()), model)[0]


def _decode_head(
    reader: SegmentReader, first: SegmentEntry, model: Capture
) -> tuple[Head, list[records.Excused]]:
    if reader.format == 1:
        return format1.decode_head(first.message, model)
    return entries.decode_head(first.message), []


def _first(stored: Iterator[SegmentEntry]) -> SegmentEntry:
    if (first := next(stored, None)) is None:
        raise ValueError("its first entry is truncated or altered")
    return first


@contextlib.contextmanager
def _damage_refused(checkpoint: str, number: int) -> Iterator[None]:
    try:
        yield
    except (OSError, *DAMAGE) as error:
        name = os.path.basename(segment_path(checkpoint, number))
        reason = error.strerror if isinstance(error, OSError) else printable(str(error))
        raise CheckpointError(
            f"cannot load checkpoint {checkpoint!r} with its journal {name!r}: {reason}. To give "
            "up what the journal holds, call ParameterServer.load(path, journal=False).save(path)"
        ) from error
