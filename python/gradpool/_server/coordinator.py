"""A server's state and its one lock: accepting contributions, closing rounds and waiting for them.

It has no thread of its own. Deadlines are applied by `tick`, which every caller passes through, so
nobody can observe a round that should have closed.

Callers in this process can get KeyboardInterrupt after any call. So the bookkeeping that follows a
change to the model asks the model whether it happened, is safe to repeat, and is repeated then.
"""

import collections
import logging
import math
import secrets
import threading
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from .._native import Tensors
from .._protocol.messages import Accepted, Done, Hello, PushId, Shard
from .._protocol.settings import Settings
from .._tensors.layout import Layout
from .._update.state import State
from ..errors import DuplicateUpdateError, GradpoolError, NotInitializedError, StaleUpdateError
from .contribution import Contribution, wording
from .model import ServedModel
from .roster import Roster, Seat
from .rounds import Rounds
from .staging import Staging
from .waiters import Waiters

_log = logging.getLogger("gradpool.server")

_IDLE_SECONDS = 2.0  # after which spare memory goes back to the system


class Recorder(Protocol):
    """Saves some versions."""

    def capture(self, version: int) -> None:
        """Called with the lock held, once a version is set, the first too. Must not raise."""

    def flush(self) -> None:
        """Called once the lock is released again."""


class Coordinator:
    """Thread-safe. Pulls of a version that exists do not take the lock."""

    def __init__(self, settings: Settings, version: int = 0) -> None:
        self.settings = settings
        self.run = secrets.token_bytes(16)
        self.model: ServedModel | None = None  # set once
        self.staging = Staging()
        self.decoding = threading.Lock()  # from a push's decoding until a running sum has taken it
        self.recorders: tuple[Recorder, ...] = ()
        self.abandoned: collections.deque[Seat] = collections.deque()  # by collected clients

        # Guards everything below, and the model's state. Reentrant, for signal handlers.
        self.lock = threading.RLock()
        self.rounds = Rounds[Contribution](settings, version)
        self.roster = Roster()
        self._waiters = Waiters()
        self._shared = False
        self._next_deadline = math.inf
        self._next_trim = 0.0
        self.closes: collections.deque[float] = collections.deque(maxlen=256)  # their times

    def initialized(self) -> ServedModel:
        if self.model is None:
            raise NotInitializedError(
                "the server has no model yet; call initialize() on it, or "
                "initialize_parameters() on a client"
            )
        return self.model

    def initialize(
        self,
        layout: Layout,
        values: Tensors,
        shard: Shard | None = None,
        request: tuple[Seat, int] | None = None,
    ) -> bool:
        """Returns whether this call set the model."""
        with self.lock:
            if request and (outcome := request[0].replay(request[1], Done)):
                return outcome.effective
            if self.model is not None:
                return False
            self.model = ServedModel(
                layout, values, self.settings, shard=shard, shared=self._shared
            )
            if request:
                request[0].record(request[1], Done())
            self._waiters.wake_all()
            self._capture()
        self._flush()
        _log.info("initialised with %d tensors, %d bytes", len(layout), layout.nbytes)
        return True

    def share(self) -> None:
        """Keeps the model in memory that clients on this host can map."""
        with self.lock:
            if self.model is not None:
                self.model.store.share()
            self._shared = True

    def restore(self, values: Tensors, state: State, seat: Seat, sequence: int) -> bool:
        """Replaces the parameters and the optimizer state, unless a round has begun."""
        model = self.initialized()
        with self.lock:
            if outcome := seat.replay(sequence, Done):
                return outcome.effective
            if self.rounds.version or self.rounds.pending:
                return False
            stepper = model.stepper.restored(state)
            model.store.overwrite(values)
            model.stepper = stepper
            seat.record(sequence, Done())
            self._capture()
        self._flush()
        return True

    # Contributions

    def contribute(
        self,
        new: Contribution,
        seat: Seat | None = None,
        *,
        checked: bool = False,
        waits: bool = False,
    ) -> Accepted:
        """Accepts a contribution, or raises with nothing changed.

        A caller that `waits` for the round lends its tensors until it calls `end_loan`.
        """
        model = self.initialized()
        assert new.tensors is not None
        new.indices = new.tensors.indices
        check = self.settings.check_finite and not checked
        # A guess, made without the lock, so that the copy is too and the check rides on it.
        holds = self.settings.deterministic and new.borrowed
        if holds and not waits and len(self.rounds.pending) + 1 < (self.settings.quorum or 0):
            new.staged = self.staging.take(model.layout, new.indices)
            refused = new.keep(check)
        else:
            refused = new.tensors.first_refused() if check else None

        self.tick()
        with self.lock:
            if seat is not None:
                assert new.mark is not None
                if outcome := seat.replay(new.mark[1], Accepted):
                    return outcome
                self._check_owner(seat)
            if refused is not None:
                raise model.layout.non_finite(refused, wording(new.parameters, new.node))
            accepted = self._accept(model, new, seat, waits)
        self._flush()
        return accepted

    def end_loan(self, contribution: Contribution) -> None:
        if contribution.borrowed and self.rounds.pending.get(contribution.node) is contribution:
            with self.lock:
                if self.rounds.pending.get(contribution.node) is contribution:
                    contribution.keep()

    def count_refusal(self, node: int | None, reason: object) -> None:
        with self.lock:
            self.roster.rejected += 1
        # Stale contributions are a normal part of asynchronous training.
        level = logging.DEBUG if isinstance(reason, StaleUpdateError) else logging.INFO
        _log.log(level, "refused a contribution from worker %s: %s", node, reason)

    def force(self, request: tuple[Seat, int] | None = None) -> None:
        self.tick()
        with self.lock:
            if request and request[0].replay(request[1], Done):
                return
            if self.rounds.pending:
                self._close_round(monotonic())
            if request:
                request[0].record(request[1], Done())
        self._flush()

    def realign(self, marks: dict[int, PushId]) -> None:
        """See `Realign`, and `Shards` for why."""
        with self.lock:
            nodes, missing = self.roster.nodes, self.rounds.waiting_for()
            delivered = all(
                n in marks and n in nodes and nodes[n].mark == marks[n] for n in missing
            )
            if missing and delivered and self.rounds.pending:
                _log.warning(
                    "closing short to catch up with other shards: %s", self.rounds.describe()
                )
                self._close_round(monotonic())
        self._flush()

    def _accept(
        self, model: ServedModel, new: Contribution, seat: Seat | None, waits: bool
    ) -> Accepted:
        rounds, now = self.rounds, monotonic()
        if new.node in rounds.pending:
            raise DuplicateUpdateError(
                f"worker {new.node} has already contributed: {rounds.describe()}; pull first"
            )
        staleness = new.weigh(self.settings, rounds.version, self.roster.weight(new.node))
        model.check(new, rounds.pending)
        holding, closes = rounds.version + 1, rounds.complete(now, new.node)
        accepted = Accepted(holding, closes, holding if closes else rounds.version)

        def admit() -> None:
            rounds.add(new.node, new, now)
            self.roster.count(new, holding, staleness, now)
            if seat is not None and new.mark is not None:
                seat.record(new.mark[1], accepted)

        if closes:
            self._close_round(now, new, admit)
        else:
            self._hold(model, new, admit, waits, now)
        return accepted

    def _hold(
        self,
        model: ServedModel,
        new: Contribution,
        admit: Callable[[], None],
        waits: bool,
        now: float,
    ) -> None:
        """Keeps a contribution for a round that stays open."""
        sums, summed = not self.settings.deterministic, model.summed
        if not sums and new.borrowed:
            # Taken now even if it is never needed, since nothing may fail after acceptance.
            new.staged = self.staging.take(model.layout, new.indices)
            if not waits:
                new.keep()

        def keep_books() -> None:
            if sums:
                if model.summed == summed:
                    return
                new.let_go()
            admit()
            self._next_deadline = min(self._next_deadline, self.rounds.next_deadline(now))

        try:
            if sums:
                model.add_to_sum(new)
            keep_books()
        except BaseException:
            keep_books()
            raise

    def _close_round(
        self, now: float, last: Contribution | None = None, admit: Callable[[], None] | None = None
    ) -> None:
        """Commits what is pending, with `last`, which is admitted only if the commit succeeds."""
        model, rounds = self.initialized(), self.rounds
        contributions = list(rounds.pending.values())
        if last is not None:
            contributions.append(last)

        def keep_books() -> None:
            if model.store.version > rounds.version:
                if admit is not None:
                    admit()
                model.end_round()
                rounds.close()

        try:
            model.commit(contributions)
            keep_books()
        except BaseException:
            keep_books()
            raise
        contributions.clear()  # or their memory would be held while the woken workers push again
        self.closes.append(now)
        self._waiters.wake_all()
        self._capture()
        if now >= self._next_trim:
            self._trim(now)

    def _capture(self) -> None:
        for recorder in self.recorders:
            recorder.capture(self.rounds.version)

    def _flush(self) -> None:
        for recorder in self.recorders:
            recorder.flush()

    # Members

    def connect(self, hello: Hello) -> Seat:
        node = None if hello.node is None else self.settings.check_node(hello.node, "worker_id")
        self.tick()
        with self.lock:
            seat = self.roster.seat(hello)
            if node is not None and self.roster.speaks_for_node(seat):
                self._set_member(node, self.roster.belongs(seat, hello.left))
                _log.info("worker %d %s", node, "reconnected" if hello.run else "connected")
        self._flush()
        return seat

    def disconnect(self, seat: Seat, dropped: bool) -> None:
        with self.lock:
            if self.roster.unseat(seat, for_good=not dropped) and seat.node is not None:
                _log.info("worker %d %s", seat.node, "dropped" if dropped else "disconnected")
                if dropped:
                    self.rounds.drop(seat.node, monotonic())
                    self._next_deadline = 0
                    self._waiters.wake_all()

    def set_member(self, seat: Seat, member: bool) -> None:
        self.tick()
        with self.lock:
            if (
                seat.node is not None
                and seat.client.seat is seat
                and self.roster.speaks_for_node(seat)
            ):
                _log.info("worker %d %s", seat.node, "joined again" if member else "left")
                self._set_member(seat.node, member)
        self._flush()

    def _set_member(self, node: int, member: bool) -> None:
        if member:
            self.rounds.join(node)
        else:
            self.rounds.leave(node)
            self._settle(monotonic())

    def _check_owner(self, seat: Seat) -> None:
        if not self.roster.speaks_for_node(seat):
            raise GradpoolError(
                f"a newer client has taken over worker id {seat.node}; give each worker its own id"
            )

    # Time

    def tick(self) -> None:
        """Applies the deadlines that have passed. Cheap when none has."""
        while self.abandoned:
            try:
                self.disconnect(self.abandoned.popleft(), dropped=True)
            except IndexError:  # another thread took the last one
                break
        if self._next_deadline != math.inf and monotonic() >= self._next_deadline:
            with self.lock:
                self._settle(monotonic())
            self._flush()

    def _settle(self, now: float) -> None:
        for node in self.rounds.lose_overdue(now):
            _log.warning("lost worker %d: its connection dropped, and it has not returned", node)
        try:
            if self.rounds.complete(now):
                self._close_round(now)
            self._next_deadline = self.rounds.next_deadline(now)
        except MemoryError:
            _log.error("no memory to close round %d; trying again", self.rounds.version + 1)
            self._next_deadline = now + 1
        self._waiters.wake_all()

    def wait_for(
        self, version: int, seconds: float, check_caller: Callable[[], float]
    ) -> str | None:
        """Waits until the model exists at that version. Returns what is lacking if time runs out.

        `check_caller` raises if the caller has gone, and says how soon to ask again.
        """
        self.tick()
        if self.model is not None and self.rounds.version >= version:
            return None
        began = monotonic()
        while True:
            pause = check_caller()
            with self.lock:
                now = monotonic()
                if self.model is not None and self.rounds.version >= version:
                    return None
                if obstacle := self.rounds.obstacle(now, began):
                    raise obstacle
                if not now < began + seconds:
                    lacking = self.rounds.describe() if self.model else "the server has no model"
                    return f"version {version} did not come: {lacking}"
                gate = self._waiters.enlist()
            self._waiters.sleep(gate, min(pause, began + seconds - now, self._next_deadline - now))
            if self.model is not None and self.rounds.version >= version:
                return None
            self.tick()

    def wake(self) -> None:
        """Has every waiter look at its caller now."""
        with self.lock:
            self._waiters.wake_all()

    def trim(self) -> None:
        """Gives back the memory that a burst left unused."""
        if monotonic() >= self._next_trim:
            self._trim(monotonic())

    def _trim(self, now: float) -> None:
        self._next_trim = now + _IDLE_SECONDS / 4
        self.staging.trim(_IDLE_SECONDS)
        if self.model is not None:
            self.model.store.trim(int(_IDLE_SECONDS * 1000))
