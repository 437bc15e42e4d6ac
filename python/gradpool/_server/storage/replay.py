"""Brings a checkpoint up to date with its journal. It only reads, so a kill here costs nothing."""

import contextlib
import dataclasses
import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from time import monotonic

import msgspec

from ..._base.wording import printable
from ..._native import Tensors
from ..._protocol.settings import Settings
from ...errors import CheckpointError, NotInitializedError
from .. import records
from ..image import ServerImage
from ..state import ServerState
from . import entries
from .entries import ClosedEntry, ContributedEntry, SavedContribution
from .head import Head, decode_head, open_round
from .journal import JournalEnd, model_identity, segment_path, segments_of
from .manifest import JournalLink
from .segment import SegmentEntry, SegmentReader

_log = logging.getLogger("gradpool.checkpoint")

# A contribution to the open round, its tensors, and where the journal has it.
_Carried = tuple[SavedContribution, Tensors, tuple[str, int] | None]


def replayed(
    path: str, image: ServerImage, link: JournalLink, numbers: Iterable[int]
) -> tuple[ServerState, JournalEnd]:
    """The state after every entry that follows a checkpoint. `numbers` lists the segments."""
    number, head = link.segment, _head_of(path, link.segment)
    later = {each for each in numbers if each > number}
    with _damage_refused(path, number):
        if head.token.hex() != link.token:
            raise ValueError("it belongs to another checkpoint")
    while True:
        following = _head_of(path, number + 1) if number + 1 in later else None
        previous = following and following.previous
        with _damage_refused(path, number):
            if previous and previous[0] != head.token:
                raise ValueError("it is not the segment that the next one continues")
            state, length = _replay_segment(
                segment_path(path, number), image, head, previous[1] if previous else None
            )
        if following is None or previous is None:
            break
        number, head, image = number + 1, following, state.image()

    # A start that was killed before its checkpoint leaves a segment that continues nothing.
    for stray in later:
        if stray > number and _head_of(path, stray).previous is not None:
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
    with contextlib.suppress(OSError, ValueError), open(segment_path(path, 1), "rb") as file:
        stored = SegmentReader(file).entries()
        carried = decode_head(_first(stored).message).carried
        return next(itertools.islice(stored, carried, None), None) is not None
    return True


def with_settings(state: ServerState, settings: Settings) -> ServerState:
    """The same server, open round and all, under other settings."""
    carried = ((saved, tensors, old.journalled_at) for old, saved, tensors in open_round(state))
    changed = _assembled(state.image(), settings, Head.of(state, b"", None, b""), carried)
    if state.model is not None:
        changed.initialized().rounded = state.model.rounded
    return changed


def _assembled(
    image: ServerImage, settings: Settings, head: Head, carried: Iterable[_Carried]
) -> ServerState:
    state = ServerState.from_image(dataclasses.replace(image, settings=settings, workers=[]))
    for saved, tensors, place in carried:
        record = saved.build(state, tensors, monotonic(), None)
        record.contribution.journalled_at = place
        state.apply(record)
    head.restore(state)
    return state


def _replay_segment(
    path: str, image: ServerImage, head: Head, length: int | None
) -> tuple[ServerState, int]:
    """The state at the end of a segment, and where that end is. Only the last has no `length`."""
    end = 0

    def carried() -> Iterator[_Carried]:
        nonlocal end
        for _ in range(head.carried):
            stored = next(remaining, None)
            entry = stored and entries.decode(stored.message)
            if stored is None or not isinstance(entry, ContributedEntry):
                raise ValueError("it lacks a contribution to the open round")
            tensors = entry.contribution.payload_in(stored.payload, image.layout)
            end = stored.end
            yield entry.contribution, tensors, (path, stored.start)

    with open(path, "rb") as file:
        reader = SegmentReader(file)
        remaining = reader.entries(0, length)
        end = _first(remaining).end
        state, same_bits = _assembled(image, head.settings.build(), head, carried()), True
        for stored in remaining:
            entry = entries.decode(stored.message)
            if same_bits and isinstance(entry, ClosedEntry):
                same_bits = entry.sample == entries.sample_of(state.initialized())
            record = entries.record_of(entry, stored.payload, state)
            if isinstance(record, records.Contributed):
                record.contribution.journalled_at = path, stored.start
            state.apply(record)
            end = stored.end
    if not same_bits:
        _log.warning(
            "replaying %r did not give the bits of the first run, which must have had another kind "
            "of processor, C library or gradpool; every contribution still counts once",
            path,
        )
    if length is None and end < reader.size:
        _log.info("dropped the torn last %d bytes of %r", reader.size - end, path)
    return state, end


def _head_of(checkpoint: str, number: int) -> Head:
    with _damage_refused(checkpoint, number), open(segment_path(checkpoint, number), "rb") as file:
        return decode_head(_first(SegmentReader(file).entries()).message)


def _first(stored: Iterator[SegmentEntry]) -> SegmentEntry:
    if (first := next(stored, None)) is None:
        raise ValueError("its first entry is truncated or altered")
    return first


@contextlib.contextmanager
def _damage_refused(checkpoint: str, number: int) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        ValueError,
        TypeError,
        LookupError,
        OverflowError,
        RecursionError,
        NotInitializedError,
        msgspec.DecodeError,
    ) as error:
        name = os.path.basename(segment_path(checkpoint, number))
        reason = error.strerror if isinstance(error, OSError) else printable(str(error))
        raise CheckpointError(
            f"cannot load checkpoint {checkpoint!r} with its journal {name!r}: {reason}. To give "
            "up what the journal holds, call ParameterServer.load(path, journal=False).save(path)"
        ) from error
