"""Closes rounds when a contribution or a deadline calls for it, and tells those who wait.

It has no thread of its own. Deadlines are applied by `tick`, which every caller passes through, so
nobody can observe a round that should have closed.
"""

import collections
import logging
import math
import threading
from collections.abc import Callable
from time import monotonic
from typing import Protocol, TypeVar

from .._base.long_wait import LongWait
from .._protocol.messages import Done
from ..errors import CheckpointError
from . import records
from .clients import Numbered
from .custom_rule import CustomRule
from .records import receipt_for
from .round_watch import RoundFeed
from .staging import Staging
from .state import ServerState
from .state_lock import StateLock
from .waiters import Waiters

_log = logging.getLogger("gradpool.server")

_IDLE_SECONDS = 2.0  # after which spare memory goes back to the system
_RETRY_SECONDS = 1.0  # until a round that is due, but failed to close, is tried again

_Item = TypeVar("_Item")


class Recorder(Protocol):
    """Saves some versions."""

    def capture(self, version: int) -> None:
        """Called with the lock held, once a version is set, the first too. Must not raise."""

    def flush(self) -> None:
        """Called once the lock is released again."""


class RoundCloser:
    """Thread-safe, but for the methods that say they are for use inside a change."""

    def __init__(self, state: ServerState, lock: StateLock, staging: Staging) -> None:
        self._state = state
        self._lock = lock
        self._staging = staging
        rule, check_finite = state.settings.averaging.rule, state.settings.check_finite
        self.rule = None if rule is None else CustomRule(rule, lock, check_finite)
        self.close_times: collections.deque[float] = collections.deque(maxlen=256)
        self.recorders: tuple[Recorder, ...] = ()
        self.feeds: tuple[RoundFeed, ...] = ()
        self.next_deadline = math.inf  # when `tick` next has something to look at
        self._waiters = Waiters()
        self._failed_close: tuple[int, str] | None = None  # a version, and the rule's error there
        self._logged_wait = 0, LongWait()  # a version, and the longest wait for the next
        self._next_trim = 0.0

    # Inside a change

    def close(
        self, now: float, last: records.Contributed | None = None, request: Numbered | None = None
    ) -> None:
        """Commits what is pending, with `last`, which counts only if the commit succeeds."""
        state, combined = self._state, None
        watched = state.round_with(last) if self.feeds else []
        if self.rule is not None:
            combined = self.rule.combine(state.initialized().layout, state.round_with(last))
            if request:  # a client that has reconnected meanwhile was told that it did not count
                request[0].replay(request[1], Done)
        version = state.rounds.version + 1
        receipt = receipt_for(request, Done()) if last is None else last.receipt
        state.apply(records.RoundClosed(version, last, combined, now, receipt))
        for feed in self.feeds:
            feed.note_round(version, watched)
        watched.clear()  # or their memory would be held while the woken workers push again
        self.close_times.append(now)
        self.announce_version()
        if now >= self._next_trim:
            self._trim(now)

    def announce_version(self) -> None:
        """A new version, or a new first one, is there."""
        self._waiters.wake_all()
        for recorder in self.recorders:
            recorder.capture(self._state.rounds.version)

    def settle(self, may_run_rule: bool = True) -> None:
        """Marks overdue workers as lost, and closes the round if it is complete."""
        rounds, now = self._state.rounds, monotonic()
        for node in rounds.overdue(now):
            _log.warning("lost worker %d: its connection dropped, and it has not returned", node)
            self._state.apply(records.MemberChanged(node, "lost", now))
            self._waiters.wake_all()
        if rounds.complete(now):
            if self.rule is not None and (self.rule.runner is not None or not may_run_rule):
                return  # with the deadline still due
            try:
                self.close(now)
            except (MemoryError, ValueError, CheckpointError) as error:
                self._state.finish(abandoned=True)
                reason = "no memory" if isinstance(error, MemoryError) else error
                _log.error("cannot close round %d: %s; trying again", rounds.version + 1, reason)
                self.next_deadline = monotonic() + _RETRY_SECONDS
                self._failed_close = (rounds.version, str(error)) if self.rule else None
                return
        self.next_deadline = rounds.next_deadline(now)

    def look_again(self) -> None:
        """A member has gone, so the round may be complete or have a new deadline."""
        self.next_deadline = 0
        self._waiters.wake_all()

    # From outside

    def tick(self, *, may_run_rule: bool = True) -> None:
        """Applies the deadlines that have passed. Cheap when none has.

        A caller that only looks leaves a custom rule, which may be slow, to the next one.
        """
        due = self.next_deadline != math.inf and monotonic() >= self.next_deadline
        if due or self._lock.postponed:
            self._lock.change_soon(lambda: self.settle(may_run_rule))
            self.flush()

    def flush(self) -> None:
        """Lets the recorders write what they captured, now that the lock is free."""
        for recorder in self.recorders:
            recorder.flush()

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
        state, rounds = self._state, self._state.rounds
        self.tick(may_run_rule=False)
        if state.model is not None and rounds.version >= version:
            return None
        began, long_wait = monotonic(), LongWait(waited)
        while state.model is None or rounds.version < version:
            pause = check_caller()
            self.tick()
            gate = self._lock.read(self._enlist, version, began - waited)
            if gate is None:
                break
            now = monotonic()
            until = min(now + pause, began + seconds)
            if self.rule is None or self.rule.runner is None:
                until = min(until, self.next_deadline)
            self._waiters.sleep(gate, until - now)
            if state.model is not None and rounds.version >= version:
                break
            if long_wait.is_due(so_far := monotonic() - began + waited):
                tell_caller(self._lock.read(self._log_wait, version, so_far))
            if not now < began + seconds:
                return f"version {version} did not come: {self._lock.read(self._lack)}"
        return None

    def _log_wait(self, version: int, seconds: float) -> str:
        """The news of a long wait, which is logged once however many wait for that round."""
        news = f"waited {seconds:.0f} s for version {version}: {self._lack()}"
        if self._logged_wait[0] != self._state.rounds.version:
            self._logged_wait = self._state.rounds.version, LongWait()
        if self._logged_wait[1].is_due(seconds):
            _log.warning("%s", news)
        return news

    def _lack(self) -> str:
        """Whom the round waits for, and why, if one of them was refused."""
        if self._state.model is None:
            return "the server has no model"
        rounds, workers = self._state.rounds, self._state.workers.by_id
        for node in rounds.waiting_for():
            if node in workers and (reason := workers[node].last_refusal):
                return f"{rounds.describe()}; worker {node} was last refused: {reason}"
        return rounds.describe()

    def _enlist(self, version: int, waiting_since: float) -> "threading.Lock | None":
        """A gate to sleep at, or None if the version has come. Raises if waiting is of no use."""
        rounds = self._state.rounds
        if self._state.model is not None and rounds.version >= version:
            return None
        if self.rule is None or self.rule.runner is None:
            failed = self._failed_close
            if failed and failed[0] == rounds.version and rounds.complete(monotonic()):
                raise ValueError(failed[1])
            now = monotonic()
            # A round that is complete has failed to close, and will be tried again.
            if (obstacle := rounds.obstacle(now, waiting_since)) and not rounds.complete(now):
                raise obstacle
        return self._waiters.enlist()

    def wake(self) -> None:
        """Has every waiter look at its caller now."""
        self._lock.read(self._waiters.wake_all)

    def set_recorder(self, recorder: Recorder, on: bool) -> None:
        """Starts or stops telling a recorder about each version."""

        def replace() -> None:
            self.recorders = _with(self.recorders, recorder, on)

        self._lock.read(replace)

    def set_feed(self, feed: RoundFeed, on: bool) -> None:
        """Starts or stops telling a feed about each round."""

        def replace() -> None:
            self.feeds = _with(self.feeds, feed, on)

        self._lock.read(replace)

    def trim(self) -> None:
        """Gives back the memory that a burst left unused."""
        if monotonic() >= self._next_trim:
            self._trim(monotonic())

    def _trim(self, now: float) -> None:
        self._next_trim = now + _IDLE_SECONDS / 4
        self._staging.trim(_IDLE_SECONDS)
        if self._state.model is not None:
            self._state.model.store.trim(int(_IDLE_SECONDS * 1000))


def _with(items: tuple[_Item, ...], item: _Item, present: bool) -> tuple[_Item, ...]:
    return tuple(each for each in items if each is not item) + (item,) * present
