"""A `Log` in an object store, which also tells its server whether it still holds the prefix.

A thread puts all the entries that have queued as one object, with the next number. A successor has
written that very number first, as an empty *fence* that is never deleted, so the put fails however
long this server was away. A request that changes nothing needs the same assurance, or it might show
a replaced server's model as current: for that, the thread checks that the next number is free.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import secrets
import threading
from collections.abc import Callable
from time import monotonic

import msgspec
import numpy as np

from ...._tensors.arrays import Array
from ....errors import CheckpointError
from ...coordinator import Coordinator
from ...machine.capture import carried_records, count_carried
from ...machine.payloads import PushedTensors
from ...machine.records import Record
from ...machine.state import Payload
from ...runner import JournalFailedError
from .. import entries
from . import layout
from .store import Data, ObjectStore

_QUEUED_BYTES = 256 << 20  # past which a push waits for the put in progress
_STALL_SECONDS = 0.5  # of waiting, after which the workers' deadlines stand still
_LOOK_SECONDS = 0.1


@dataclasses.dataclass(eq=False)
class QueuedEntry:
    """An entry on its way to the store."""

    message: bytes
    size: int = 0  # of the payload, if that is in memory
    payload: Callable[[], Data] = bytes  # from the store, once it is there
    token: bytes = b""  # of a head, which begins a batch and gives it this token
    number: int = 0  # of its object, once it is stored


class ObjectLog:
    """Any thread may wait on it. What adds entries needs the runner's lock.

    Attributes:
        term: The number of its first object, which is greater for each later holder.
        token: That of its last object.
        bytes: Of the entries that it has taken.
    """

    def __init__(
        self, store: ObjectStore, coordinator: Coordinator, number: int, previous: bytes | None
    ) -> None:
        self.term = self._number = number
        self.token = previous
        self.failure: JournalFailedError | None = None
        self.bytes = self.batches = 0
        self._most_bytes = math.inf
        self._store, self._coordinator = store, coordinator
        self._lock = threading.RLock()  # entered directly: a Condition's `with` is not Ctrl-C safe
        self._work = threading.Condition(self._lock)  # there is more to put, or to confirm
        self._replied = threading.Condition(self._lock)
        self._proposed: tuple[QueuedEntry, int] | None = None  # and the thread that applies it
        self._queue: list[QueuedEntry] = []  # those being put included
        self._asked = 0.0  # someone needs to know that it held the prefix at this time, or later
        self._confirmed = -math.inf  # and it did at this
        self._releasing = False
        self._ended = threading.Event()
        self._threads: list[threading.Thread] = []

    # The `Log`

    def lacks_room(self, size: int) -> bool:
        queued = sum(each.size for each in self._queue)
        full = self.bytes > self._most_bytes or (queued > 0 and queued + size > _QUEUED_BYTES)
        return full and not self._ended.is_set()

    def make_room(self, size: int) -> None:
        self._await(lambda: not self.lacks_room(size))

    def propose(self, record: Record, payload: Payload) -> None:
        if self.failure is None:  # or else nothing is acknowledged, and so nothing need be refused
            self._proposed = self._entry(record, payload), threading.get_ident()

    def resolve(self, applied: bool) -> None:
        """Only a change that has been made joins the queue, so nothing is ever taken back."""
        with self._lock:
            proposed, self._proposed = self._proposed, None
            if proposed is not None and applied:  # no calls since it was taken, so no Ctrl-C
                self._queue += [proposed[0]]
                self.bytes += proposed[0].size + len(proposed[0].message)
            self._work.notify_all()

    def sync(self, since: float = math.inf, meanwhile: Callable[[], None] | None = None) -> None:
        since, proposed = min(since, monotonic()), self._proposed
        # Its new version may be visible already. A signal handler cannot wait for its own thread.
        if proposed is not None and proposed[1] != threading.get_ident():
            self._await(lambda: self._proposed is not proposed, self._work)
        with self._lock:
            last = self._queue[-1:]
            if since > self._asked:
                self._asked = since
                self._work.notify_all()
        self._await(
            lambda: self._confirmed >= since and all(each.number for each in last),
            meanwhile=meanwhile,
        )

    # For the keeper

    def begin_segment(self) -> QueuedEntry:
        """Queues a head of the state as it is now, for a checkpoint of that state to go with."""
        coordinator, token = self._coordinator, secrets.token_bytes(16)
        state, saved = coordinator.state, coordinator.capture()[0]
        head = entries.Head(token, None, coordinator.run, saved, count_carried(state))
        first = QueuedEntry(entries.encode_message(head), token=token)
        carried = [self._entry(*each) for each in carried_records(state)]
        with self._lock:
            self._queue += [first, *carried]
            self._work.notify_all()
        return first

    def number_of(self, entry: QueuedEntry) -> int:
        self._await(lambda: entry.number > 0)
        return entry.number

    def claim(self) -> bool:
        """Puts the first object, and returns whether that has made this server the holder."""
        if not self._put_batch():
            return False
        # A server that was long away may find a number free because its object has been deleted.
        # That happens only once a later checkpoint is in place.
        return not layout.has_checkpoint_after(self._store, self.term)

    def start(self, heartbeat_seconds: float) -> None:
        for target in self._keep_putting, functools.partial(self._keep_beating, heartbeat_seconds):
            self._threads.append(threading.Thread(target=target, name="gradpool-log", daemon=True))
            self._threads[-1].start()

    def release(self) -> None:
        """Puts what has queued, ends the log, and so lets a standby take over at once."""
        with self._lock:
            self._releasing = True
            self._work.notify_all()
        self._ended.wait()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def limit(self, most_bytes: float) -> None:
        """Has pushes wait once `bytes` has passed this."""
        with self._lock:
            self._most_bytes = most_bytes
            self._replied.notify_all()

    def fail(self, reason: object) -> None:
        self.failure = self.failure or JournalFailedError(str(reason))
        self._end()

    # Its threads

    def _keep_putting(self) -> None:
        try:
            while not self._ended.is_set():
                with self._lock:
                    if not (self._queue or self._releasing or self._asked > self._confirmed):
                        self._work.wait(10 * _LOOK_SECONDS)  # a Ctrl-C may cost it its waking
                        continue
                if not (self._put_batch() if self._queue or self._releasing else self._confirm()):
                    self.fail(
                        f"another server has taken {self._store.url!r} over, so this one has "
                        "stopped; nothing that it acknowledged is lost"
                    )
        except (CheckpointError, MemoryError, ValueError) as error:
            self.fail(
                f"{str(error) or 'out of memory'}; the server has stopped, and the next resumes "
                "from what it had acknowledged"
            )
        finally:
            if not self._ended.is_set():
                self.fail(f"the journal of {self._store.url!r} has failed unexpectedly")

    def _put_batch(self) -> bool:
        """Puts what has queued, up to the next head. Returns False if the number was taken."""
        with self._lock:
            rest = itertools.takewhile(lambda each: not each.token, self._queue[1:])
            taken, began = [*self._queue[:1], *rest], monotonic()
            released = self._releasing and len(taken) == len(self._queue)
        head = taken[0].token if taken else b""
        token, payloads = head or secrets.token_bytes(16), [each.payload() for each in taken]
        described = [(e.message, len(payload)) for e, payload in zip(taken, payloads, strict=True)]
        batch = layout.Batch(self.term, token, self.token, described, bool(head), released)
        stored = layout.pack(self._store, self._number, batch, payloads)
        if (outcome := self._store.create(layout.batch_name(self._number), stored)) == "taken":
            return False
        with self._lock:
            for index, each in enumerate(taken):
                each.payload = _as_bytes(layout.read_payload, self._store, self._number, index)
                each.number = self._number
            del self._queue[: len(taken)]
            self._number, self.token, self.batches = self._number + 1, token, self.batches + 1
            # A second attempt may have found its own first one deleted, by a successor.
            self._note_reply(math.inf if released else began if outcome == "created" else -math.inf)
        if released:
            self._end()
        return True

    def _confirm(self) -> bool:
        began = monotonic()
        if self._store.exists(layout.batch_name(self._number)):
            return False
        with self._lock:
            self._note_reply(began)
        return True

    def _note_reply(self, confirmed: float) -> None:
        self._confirmed = max(self._confirmed, confirmed)
        self._coordinator.runner.start_clock()
        self._replied.notify_all()

    def _keep_beating(self, seconds: float) -> None:
        with contextlib.suppress(CheckpointError):  # the store gives up only once it is closing
            for count in itertools.count():
                # One more follows a release, to tell a standby that lags how far the journal goes.
                began, is_last = monotonic(), self._ended.is_set()
                if self.failure is None:
                    beat = layout.Heartbeat(self.term, count, seconds, self._number)
                    self._store.put(layout.HEARTBEAT, msgspec.json.encode(beat))
                if is_last:
                    return
                with self._lock:  # so that an idle server too learns that it has been replaced
                    self._asked = max(self._asked, began - seconds)
                    self._work.notify_all()
                self._ended.wait(began + seconds - monotonic())

    def _end(self) -> None:
        with self._lock:
            self._ended.set()
            self._work.notify_all()
            self._note_reply(-math.inf)

    def _await(
        self,
        condition: Callable[[], bool],
        news: threading.Condition | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        began = monotonic()
        while True:
            with self._lock:
                if self.failure is not None:
                    raise self.failure.with_traceback(None)
                if condition():
                    return
                # No round times out, and no worker is lost, for the time that the store costs.
                if stalled := monotonic() - began > _STALL_SECONDS:
                    self._coordinator.runner.stop_clock()
                (news or self._replied).wait(_LOOK_SECONDS)
            if stalled and meanwhile is not None:
                meanwhile()

    def _entry(self, record: Record, payload: Payload) -> QueuedEntry:
        if isinstance(payload, PushedTensors) and payload.tensors is None:
            # It is in a running sum. The log's thread reads it back, which may take long.
            entry = QueuedEntry(
                entries.encode_message(record), 0, _as_bytes(entries.read_back_of(payload))
            )
        else:  # a copy, since the tensors' memory is reused as soon as their round has closed
            message, pieces = entries.encode(self._coordinator.state, record, payload)
            copy = bytearray().join(pieces)
            entry = QueuedEntry(message, len(copy), lambda: copy)
        if isinstance(payload, PushedTensors):
            payload.read_back = lambda: np.frombuffer(entry.payload(), np.uint8)
        return entry


def _as_bytes(read: Callable[..., Array], *arguments: object) -> Callable[[], Data]:
    return lambda: read(*arguments).data
