"""Runs the machine: it owns the lock, the clock, the log and the threads that wait.

It has no thread of its own. Every change begins by applying the deadlines that have passed, and so
does every look (`tick`), so nobody can observe a round that should have closed.

A signal handler runs on the thread that it interrupts, so it cannot wait for that thread's change
to end. It may look at the state. A change of its own is put off until the other is complete, or
refused if its caller needs the result.
"""

import collections
import functools
import logging
import math
import threading
import time
from collections.abc import Callable
from time import monotonic
from typing import Protocol, TypeVar, TypeVarTuple

from .._base.long_wait import LongWait
from ..errors import CheckpointError
from .connections import ClientConnection
from .custom_rule import CustomRule
from .machine import decide, records
from .machine import state as machine
from .machine.payloads import PushedTensors
from .machine.records import Record
from .machine.state import Payload, ServerState
from .round_watch import RoundFeed
from .staging import Staging
from .waiters import Waiters

_log = logging.getLogger("gradpool.server")

_IDLE_SECONDS = 2.0  # after which spare memory goes back to the system
_RETRY_SECONDS = 1.0  # until a round that is due, but failed to close, is tried again

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


class JournalFailedError(CheckpointError):
    """The journal can take no more, so nobody can say whether the last changes will last."""


class Log(Protocol):
    """Where records are kept. Any thread may `sync`, and `make_room` runs without the lock."""

    def lacks_room(self, size: int) -> bool:
        """Whether `make_room` should come before a push of this size."""

    def make_room(self, size: int) -> None: ...

    def propose(self, record: Record, payload: Payload) -> None:
        """Takes a record that is about to be applied, or raises to prevent that."""

    def resolve(self, applied: bool) -> None:
        """Keeps the proposed record for good, or drops it. Does nothing if there is none."""

    def sync(self, since: float = math.inf, meanwhile: Callable[[], None] | None = None) -> None:
        """Returns once every change so far will outlive the server. Raises JournalFailedError.

        `since` is when the caller's request came, by `monotonic`. `meanwhile` is called several
        times a second while an object store holds it up.
        """


class Recorder(Protocol):
    """Saves some versions."""

    def capture(self, version: int) -> None:
        """Called with the lock held, once a version is set, the first too. Must not raise."""

    def flush(self) -> None:
        """Called after each change, once the lock is released again."""


class Runner:
    """Thread-safe, but for the methods that are for use inside a change.

    Attributes:
        state: Only its `settings`, `model` and `rounds.version` may be looked at outside the lock.
        postponed: Changes to make as soon as possible. A finalizer may add to it.
        next_deadline: When the passing of time may next change something.
    """

    def __init__(self, state: ServerState) -> None:
        self.state = state
        self.log: Log | None = None
        self.staging = Staging()
        self.rule = CustomRule.of(state.settings, self._released)
        self.recorders: tuple[Recorder, ...] = ()
        self.feeds: tuple[RoundFeed, ...] = ()
        self.close_times: collections.deque[float] = collections.deque(maxlen=256)
        self.postponed: collections.deque[Callable[[], object]] = collections.deque()
        self.next_deadline = math.inf
        self._epoch = time.time() - monotonic()
        self._stopped_at: float | None = None  # by `monotonic`
        self._lock = threading.RLock()
        self._busy = False  # only ever seen as True by the thread that holds the lock
        self._in_flight: tuple[Record, Payload] | None = None  # of an unfinished `apply`
        self._waiters = Waiters()
        self._failed_close: tuple[int, str] | None = None  # a version, and the rule's error there
        self._logged_wait = 0, LongWait()  # a version, and the longest wait for the next
        self._next_trim = 0.0

    def now(self) -> float:
        """Seconds since the epoch, which mean something after a reboot, but never jump."""
        return (self._stopped_at or monotonic()) + self._epoch

    def stop_clock(self) -> None:
        """No deadline comes nearer until `start_clock`, as while the server waits for its store."""
        self._stopped_at = self._stopped_at or monotonic()

    def start_clock(self) -> None:
        if (stopped_at := self._stopped_at) is not None:
            self._epoch, self._stopped_at = self._epoch - (monotonic() - stopped_at), None

    def adopt(self, state: ServerState) -> None:
        """Goes on from another state, in the same object, which all its parts refer to."""
        vars(self.state).update(vars(state))
        self.rule = CustomRule.of(state.settings, self._released)

    # The lock

    def change(
        self,
        step: Callable[[*_Arguments], _Result],
        *arguments: *_Arguments,
        of_round: bool = False,
    ) -> _Result:
        """Calls a function that may apply records.

        A change `of_round` waits for a custom rule that is running, and runs one that is due. Any
        other leaves that, which may be slow, to the next caller.
        """
        with self._lock:
            if self._busy:
                raise RuntimeError(
                    "a signal handler cannot push to, or initialise, a server that it has "
                    "interrupted; have it set a flag, and make the call from the loop"
                )
            try:
                self._busy = True
                if self._in_flight is not None:  # a second Ctrl-C cut the `_finish` below
                    self._finish(abandoned=True)
                if self.postponed:
                    self._catch_up()
                if self.next_deadline != math.inf and self.now() >= self.next_deadline:
                    self._settle(may_run_rule=of_round)
                if of_round and self.rule is not None:
                    self.rule.wait()
                result = step(*arguments)
            except BaseException:
                self._finish(abandoned=True)
                raise
            finally:
                try:
                    if self.postponed:
                        self._catch_up()
                finally:
                    self._busy = False
        for recorder in self.recorders:
            recorder.flush()
        return result

    def change_soon(self, step: Callable[[], object], *, of_round: bool = False) -> None:
        """`change`, or in a signal handler that has interrupted one, right after it."""

        def after_rule() -> None:
            if of_round and self.rule is not None:
                self.rule.wait()
            step()

        if self.is_interrupted():
            self.postponed.append(after_rule)
        else:
            self.change(step, of_round=of_round)

    def read(self, look: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        """Calls a function that applies no record, with no change half made."""
        with self._lock:
            nested = self._busy
            try:
                self._busy = True
                if self._in_flight is not None:
                    self._finish(abandoned=not nested)
                return look(*arguments)
            finally:
                self._busy = nested

    def tick(self, *, may_run_rule: bool = True) -> None:
        """Applies the deadlines that have passed. Cheap when none has."""
        if self.postponed or (self.next_deadline != math.inf and self.now() >= self.next_deadline):
            self.change_soon(self._settle_if_due if may_run_rule else lambda: None)

    def is_interrupted(self) -> bool:
        """Whether the caller is a signal handler that has interrupted a change or a look."""
        if not self._busy or not self._lock.acquire(blocking=False):
            return False
        try:
            return self._busy
        finally:
            self._lock.release()

    def sync(self, meanwhile: Callable[[], None] | None = None) -> None:
        """Returns once the log, if there is one, holds all that the caller can have seen."""
        if (log := self.log) is not None:
            log.sync(math.inf, meanwhile)

    def _released(self, call: Callable[[], _Result]) -> _Result:
        """Lets others in during a slow call. For use inside a change, with no record in flight."""
        try:
            self._busy = False
            self._lock.release()
            return call()
        finally:
            self._lock.acquire()
            self._busy = True

    def _catch_up(self) -> None:
        while self.postponed:
            try:
                self.postponed.popleft()()
            except Exception as error:  # its caller has long returned
                self._finish(abandoned=True)
                _log.error("a call from a signal handler failed: %s", error)

    # Inside a change

    def apply(
        self, record: Record | None, payload: Payload = None, asker: ClientConnection | None = None
    ) -> bool:
        """Logs a decision and carries it out, or raises with nothing changed. None is no change."""
        if record is None:
            return False
        if self.rule is not None and type(record) is records.RoundClosed:
            last = (
                (record.last, payload) if record.last and type(payload) is PushedTensors else None
            )
            record, payload = self.rule.combine(self.state, record, last)
            if asker is not None:  # if it has reconnected meanwhile, it was told that this failed
                asker.check_current()
        if (log := self.log) is None:
            self._in_flight = record, payload
            events = machine.apply(self.state, record, payload)
        else:
            log.propose(record, payload)
            self._in_flight = record, payload
            events = machine.apply(self.state, record, payload)
            log.resolve(True)
        self._in_flight = None
        for event in events:
            if type(event) is machine.Published:
                self._announce(event)
            else:
                self._look_again()
                if type(event) is machine.FewerAwaited:
                    self._settle()
        return True

    def make_room(self, size: int) -> None:
        """Waits until the log can take a push, as long as waiting helps."""
        while (log := self.log) is not None and log.lacks_room(size):
            self._released(functools.partial(log.make_room, size))
            if self.rule is not None:
                self.rule.wait()

    def _finish(self, *, abandoned: bool) -> None:
        """Completes the record in flight if its first step has happened.

        `abandoned` says that its `apply` has raised, and is not just waiting for a signal handler.
        """
        landed = False
        if self._in_flight is not None and machine.has_landed(self.state, *self._in_flight):
            machine.update_tables(self.state, *self._in_flight)
            self._look_again()
            landed = True
        if self.log is not None and (landed or abandoned):
            self.log.resolve(landed)
        if abandoned:
            self._in_flight = None

    def _announce(self, event: machine.Published) -> None:
        for feed in self.feeds if event.contributions else ():
            feed.note_round(event.version, event.contributions)
        self._waiters.wake_all()
        for recorder in self.recorders:
            recorder.capture(event.version)
        if event.contributions:
            self.close_times.append(now := monotonic())
            if now >= self._next_trim:
                self.trim()

    def _look_again(self) -> None:
        self.next_deadline = 0
        self._waiters.wake_all()

    def _settle_if_due(self) -> None:
        if self.now() >= self.next_deadline:
            self._settle()

    def _settle(self, may_run_rule: bool = True) -> None:
        """Marks overdue workers as lost, and closes the round if it is complete."""
        state, now = self.state, self.now()
        for lost in decide.overdue(state, now):
            _log.warning(
                "lost worker %d: its connection dropped, and it has not returned", lost.node
            )
            self.apply(lost)
        if (closing := decide.close_if_complete(state, now)) is not None:
            if self.rule is not None and (self.rule.is_running or not may_run_rule):
                return  # with the deadline still due
            try:
                self.apply(closing)
            except (MemoryError, ValueError, CheckpointError) as error:
                self._finish(abandoned=True)
                reason = "no memory" if isinstance(error, MemoryError) else error
                _log.error("cannot close round %d: %s; trying again", closing.version, reason)
                self.next_deadline = self.now() + _RETRY_SECONDS
                self._failed_close = (state.rounds.version, str(error)) if self.rule else None
                return
        self.next_deadline = state.rounds.next_deadline(now)

    # Waiting

    def wait_for(
        self,
        version: int,
        seconds: float,
        check_caller: Callable[[], float],
        tell_caller: Callable[[str], None],
        waited: float = 0.0,
    ) -> str | None:
        """Waits until the model exists at that version. Returns what is lacking if time runs out.

        `check_caller` raises if the caller has gone, and says how soon to ask again. The time that
        it has `waited` already counts towards `round_timeout`, and towards `tell_caller`.
        """
        state = self.state
        if self.next_deadline != math.inf or self.postponed:
            self.tick(may_run_rule=False)
        if state.model is not None and state.rounds.version >= version:
            return None
        began, long_wait = self.now(), LongWait(waited)
        while True:
            pause = check_caller()
            self.tick()
            if (gate := self.read(self._enlist, version, began - waited)) is None:
                return None
            now = self.now()
            until = min(now + pause, began + seconds)
            if self.rule is None or not self.rule.is_running:
                until = min(until, self.next_deadline)
            self._waiters.sleep(gate, until - now)
            if state.model is not None and state.rounds.version >= version:
                return None
            if long_wait.is_due(so_far := self.now() - began + waited):
                tell_caller(self.read(self._log_wait, version, so_far))
            if not now < began + seconds:
                return f"version {version} did not come: {self.read(state.describe_wait)}"

    def _enlist(self, version: int, waiting_since: float) -> "threading.Lock | None":
        """A gate to sleep at, or None if the version has come. Raises if waiting is of no use."""
        rounds, now, failed = self.state.rounds, self.now(), self._failed_close
        if self.state.model is not None and rounds.version >= version:
            return None
        if self.rule is None or not self.rule.is_running:
            if failed and failed[0] == rounds.version and rounds.complete(now):
                raise ValueError(failed[1])
            # A round that is complete has failed to close, and will be tried again.
            if (obstacle := rounds.obstacle(now, waiting_since)) and not rounds.complete(now):
                raise obstacle
        return self._waiters.enlist()

    def _log_wait(self, version: int, seconds: float) -> str:
        """The news of a long wait, which is logged once however many wait for that round."""
        news = f"waited {seconds:.0f} s for version {version}: {self.state.describe_wait()}"
        if self._logged_wait[0] != self.state.rounds.version:
            self._logged_wait = self.state.rounds.version, LongWait()
        if self._logged_wait[1].is_due(seconds):
            _log.warning("%s", news)
        return news

    def wake(self) -> None:
        """Has every waiter look at its caller now."""
        self.read(self._waiters.wake_all)

    # Observers and memory

    def set_recorder(self, recorder: Recorder, on: bool) -> None:
        """Starts or stops telling a recorder about each version."""
        with self._lock:
            self.recorders = (*(r for r in self.recorders if r is not recorder), *[recorder] * on)

    def set_feed(self, feed: RoundFeed, on: bool) -> None:
        """Starts or stops telling a feed about each round."""
        with self._lock:
            self.feeds = (*(each for each in self.feeds if each is not feed), *[feed] * on)

    def trim(self) -> None:
        """Gives back the memory that a burst left unused."""
        if (now := monotonic()) >= self._next_trim:
            self._next_trim = now + _IDLE_SECONDS / 4
            self.staging.trim(_IDLE_SECONDS)
            if self.state.model is not None:
                self.state.model.store.trim(int(_IDLE_SECONDS * 1000))
