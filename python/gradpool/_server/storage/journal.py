"""Writes down each change to a server before it is made, so that a restart can make it again.

A journal is a chain of numbered segments beside the checkpoint. Each checkpoint starts a segment
and names it, and once the checkpoint is in place the earlier segments are deleted.
"""

import contextlib
import functools
import logging
import math
import os
import re
import secrets
from collections.abc import Callable
from typing import NamedTuple

from ...errors import CheckpointError
from ..coordinator import Coordinator
from ..machine import records
from ..machine.capture import count_carried
from ..machine.payloads import PushedTensors
from ..machine.state import Payload, ServerState
from ..runner import JournalFailedError
from . import entries
from .files import free_bytes, sync_file
from .manifest import JournalLink
from .segment import DRAFT, SegmentWriter, read_payload

_log = logging.getLogger("gradpool.checkpoint")

_CHECKPOINT_SIZES = 4  # how much is journalled between checkpoints
_LEAST_BYTES = 1 << 20  # or a tiny model would spend its time on checkpoints
# However small an entry is, replaying it takes about as long as loading this much. So it counts
# as that towards the next checkpoint, or as less if checkpoints would come too few entries apart.
_ENTRY_BYTES = 32 << 10
_LEAST_ENTRIES = 4096
_HEADER_BYTES = 64 << 10  # room for a checkpoint's manifest and a segment's head


class JournalEnd(NamedTuple):
    """The end of a journal that nobody is writing, from which the next `Journal` goes on."""

    number: int  # of its last segment
    token: bytes
    length: int
    run: bytes
    model: tuple[int, object]  # the `model_identity` there
    required: bool  # the checkpoint says that it is incomplete without the journal


class Journal:
    """A `Log` in files. Any thread may `sync`; the rest needs the runner's lock.

    Attributes:
        settled_bytes: What its entries count as, except the open round's. It only grows.
        checkpoint_due: The `settled_bytes` at which it should have a checkpoint.
        checkpoint_bytes: The distance between two of those.
    """

    def __init__(
        self,
        path: str,
        coordinator: Coordinator,
        run: bytes,
        end: JournalEnd | None,
        turn: contextlib.AbstractContextManager[object],
        save: Callable[[], None],
    ) -> None:
        """Touches no file before the first `begin_segment`. `end` is continued if it can be.

        `save` takes a checkpoint, and no other is being taken by anyone who lacks the `turn`.
        """
        self._turn, self._save = turn, save
        self._freed = 0  # the `settled_bytes` for which `make_room` has done what it can
        self._slack = 0.0  # what may be written before the disk's room is looked at again
        self.path = path
        self.run = run
        self.settled_bytes = self.checkpoint_due = self.checkpoint_bytes = 0
        self._coordinator, self._runner = coordinator, coordinator.runner
        self._state = state = coordinator.state
        self._proposed_at: int | None = None  # the start of an entry whose change may yet fail
        self._segment: SegmentWriter | None = None
        self._round_bytes = 0
        self._entry_bytes = 0  # the least that an entry counts as
        self._behind: OSError | None = None  # what has kept a change that was made from the disk
        self._full = False
        self._end = end if end and end.required and end.model == model_identity(state) else None
        self._number = self._end.number if self._end else max(segments_of(path), default=0)
        self._token = b""

    @property
    def continues(self) -> bool:
        """Whether the files on disk lead up to its first segment, with no new checkpoint."""
        return self._end is not None

    @property
    def failure(self) -> JournalFailedError | None:
        """Why nothing more can be acknowledged, if that is so."""
        if self._segment is None or self._segment.failure is None:
            return None
        return JournalFailedError(
            f"cannot sync the journal of checkpoint {self.path!r}: {self._segment.failure}; the "
            "server has stopped, and a restart resumes from what it had acknowledged"
        )

    def lacks_room(self, size: int) -> bool:
        """Whether `make_room` should come before an entry, which might take a checkpoint's room."""
        if self._slack < 2 * size + _LEAST_BYTES:
            # A checkpoint carries the open round over, which may have this entry in it.
            self._slack = free_bytes(self.path) - tensor_bytes(self._state) - self._round_bytes
        return self._slack < 2 * size + _HEADER_BYTES and self.settled_bytes > self._freed

    def make_room(self, size: int) -> None:
        """Takes a checkpoint, if that is still needed and fits. Call it without the lock."""
        with self._turn:
            if self._runner.log is self and self.lacks_room(size):
                settled = self.settled_bytes
                # The entry may fit all the same, and its refusal says why if it does not.
                with contextlib.suppress(CheckpointError, MemoryError):
                    if self._slack >= 0:
                        self._save()
                self._freed = settled

    def propose(self, record: records.Record, payload: Payload) -> None:
        """Writes a record ahead of its change, so that a full disk can still refuse that."""
        if self._behind is not None:
            try:
                self._next_segment()  # whose head has every change, written or not
            except OSError as error:
                return self._not_written(record, error.with_traceback(None))
        assert self._segment is not None
        segment = self._segment
        self._proposed_at = start = segment.end
        try:
            segment.append(*entries.encode(self._state, record, payload))
        except OSError as error:
            return self._not_written(record, error.with_traceback(None))
        size = max(segment.end - start, self._entry_bytes)
        self._slack -= 2 * size
        if type(record) is records.Contributed and isinstance(payload, PushedTensors):
            payload.read_back = functools.partial(read_payload, segment.path, start)
            self._round_bytes += size
        elif isinstance(record, records.RoundClosed):
            self.settled_bytes += self._round_bytes + size
            self._round_bytes, self._full = 0, False
        else:
            self.settled_bytes += size
            if type(record) is records.Initialized:
                self.checkpoint_due = 0  # so that the file soon holds a model

    def _not_written(self, record: records.Record, error: OSError) -> None:
        """Refuses the change, unless it has happened whatever the disk says, as a dropped line has.

        So clients can still connect and pull. Nothing else changes until the journal has caught up.
        """
        if isinstance(record, records.Observation):
            self._behind = error
            return
        refusal = self._unwritable(error, "; this call changed nothing")
        if not self._full:
            _log.error("%s", refusal)
        self._full = True
        raise refusal from error

    def _unwritable(self, error: OSError, outcome: str = "") -> CheckpointError:
        return self.failure or CheckpointError(
            f"cannot write the journal of checkpoint {self.path!r}: {error.strerror}{outcome}"
        )

    def resolve(self, applied: bool) -> None:
        start, segment = self._proposed_at, self._segment
        if not applied and start is not None and segment is not None and segment.end > start:
            segment.take_back(start)
        self._proposed_at = None

    def sync(self, since: float = math.inf, meanwhile: object = None) -> None:
        """Returns once every change so far would survive a power cut."""
        try:
            if self._segment is not None:
                self._segment.sync()
        except OSError as error:
            raise self.failure or error from error

    def begin_segment(self, *, last: bool = False) -> JournalLink:
        """Starts a segment from the state as it is now, for a checkpoint of that state to name.

        After the `last` one, changes are no longer journalled.
        """
        try:
            head_bytes = self._next_segment()
        except OSError as error:
            raise self._unwritable(error) from error
        model = self._state.model
        size = head_bytes + tensor_bytes(self._state)
        self.checkpoint_bytes = max(_CHECKPOINT_SIZES * size, _LEAST_BYTES)
        self.checkpoint_due = self.settled_bytes + self.checkpoint_bytes
        self._entry_bytes = min(_ENTRY_BYTES, self.checkpoint_bytes // _LEAST_ENTRIES)
        complete = last and model is not None and not self._state.rounds.pending
        if last:
            self._stop(required=not complete)
        return JournalLink(self._number, self._token.hex(), not complete)

    def _next_segment(self) -> int:
        """Goes on in a new segment, and returns the size of its head. Raises OSError."""
        state, token, previous = self._state, secrets.token_bytes(16), self._seal()
        new = SegmentWriter(segment_path(self.path, self._number + 1), like=self.path)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(new.discard)
            saved = self._coordinator.capture()[0]
            head = entries.Head(token, previous, self.run, saved, count_carried(state))
            new.append(entries.encode_message(head))
            head_bytes, round_bytes, places = new.end, 0, []
            for record, payload, pending in entries.carried(state):
                start = new.end
                new.append(*entries.encode(state, record, payload))
                if pending is not None:
                    places.append((pending, start))
                    round_bytes += new.end - start
            new.sync_alone()
            on_failure.pop_all()

        # From the rename on, a restart ignores whatever is added to the old segment.
        self._segment, self._token, self._number = new, token, self._number + 1
        self._round_bytes, self._behind, self._slack = round_bytes, None, 0.0
        self._proposed_at = None
        self._runner.log = self
        new.publish()  # whose failure the sync reports
        for pending, start in places:
            pending.read_back = functools.partial(read_payload, new.path, start)
        new.sync_alone()
        return head_bytes

    def _seal(self) -> tuple[bytes, int] | None:
        """Syncs the segment that the next will continue, and gives its token and length."""
        if self._segment is not None:
            self._segment.sync_alone()
            return self._token, self._segment.end
        if self._end is None:
            return None
        # A killed server's last entries may be only in the page cache, and they have been replayed.
        with open(segment_path(self.path, self._end.number), "rb") as file:
            sync_file(file.fileno())
        return self._end.token, self._end.length

    def close(self) -> JournalEnd | None:
        """Stops journalling, and returns the end. One that has failed goes on refusing calls."""
        if self._runner.log is self and self._segment is not None:
            try:
                self._segment.sync_alone()
            except OSError:
                self._segment.drop_unsynced()
                return None
            self._stop(required=True)
        return self._end

    def _stop(self, required: bool) -> None:
        assert self._segment is not None
        self._runner.log = None
        identity = model_identity(self._state)
        self._end = JournalEnd(
            self._number, self._token, self._segment.end, self.run, identity, required
        )


def tensor_bytes(state: ServerState) -> int:
    """Those of a checkpoint: the model's, and its optimizer state's."""
    return 0 if state.model is None else state.model.layout.nbytes + state.model.stepper.nbytes


def model_identity(state: ServerState) -> tuple[int, object]:
    """Equal at two moments only if the model and its optimizer state have not changed between."""
    return state.rounds.version, state.model and state.model.stepper


def segment_path(checkpoint: str, number: int) -> str:
    return f"{checkpoint}.journal.{number}"


def segments_of(checkpoint: str) -> dict[int, int]:
    """The size of each segment beside a checkpoint, by its number."""
    sizes = {}
    for number, path in _files_of(checkpoint):
        if not path.endswith(DRAFT):
            with contextlib.suppress(FileNotFoundError):  # its server has just deleted it
                sizes[number] = os.stat(path).st_size
    return sizes


def delete_segments(checkpoint: str, link: JournalLink | None) -> None:
    """Deletes what a new checkpoint has made useless. What stays is only clutter."""
    for number, path in sorted(_files_of(checkpoint)):
        if link is None or number < link.segment:
            with contextlib.suppress(OSError):
                os.unlink(path)


def _files_of(checkpoint: str) -> list[tuple[int, str]]:
    parent, name = os.path.split(checkpoint)
    pattern = re.compile(rf"{re.escape(name)}\.journal\.([1-9][0-9]*)(?:{re.escape(DRAFT)})?")
    try:
        matches = map(pattern.fullmatch, os.listdir(parent))
    except OSError:  # a checkpoint can be readable in a directory that is not
        return []
    return [(int(match[1]), os.path.join(parent, match[0])) for match in matches if match]
