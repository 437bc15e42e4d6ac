"""The way in to one server: a method for each change, which has the runner decide and apply it.

What it adds to the machine is what only a live server has: connections, memory and a log of events.
"""

import functools
import logging
import math
import secrets
import threading
from collections.abc import Callable
from typing import Protocol

from .._native import Tensors
from .._protocol.messages import (
    Accepted,
    Enrol,
    Enrolled,
    HandBack,
    Hello,
    Kind,
    PushId,
    Shard,
    TakeRows,
)
from .._protocol.settings import Settings
from .._protocol.stats import StorageStats
from .._tensors.arrays import Array
from .._tensors.changes import CatchUp, HeldMoves, Submitters
from .._tensors.compression import LOSSLESS, Encoding
from .._tensors.layout import Indices, Layout
from .._update import state as optimizer_state
from ..errors import AuthenticationError, StaleUpdateError
from .connections import ClientConnection, Connections
from .fingerprint import fingerprint
from .machine import decide, job, records
from .machine.capture import Capture, capture
from .machine.model import ServedModel
from .machine.payloads import PushedTensors, Replacement
from .machine.records import Contribution
from .machine.state import ServerState
from .net.arbiter import Arbiter
from .net.preview import Previews
from .net.transfers import Transfers
from .pulses import Pulses
from .round_watch import ContributionRecord
from .runner import Runner
from .sampler import Sampler
from .shard_setup import ShardSetup
from .tables import Tables

_log = logging.getLogger("gradpool.server")

Numbered = tuple[ClientConnection, int]  # a request's connection and sequence number


class Storage(Protocol):
    def stats(self) -> StorageStats: ...


class Following(Protocol):
    def followed(self) -> tuple[bytes, Capture | None]:
        """The run, and its closed rounds so far."""

    def awaits_store(self) -> bool: ...


class Coordinator:
    """Thread-safe.

    Attributes:
        resumed: Whether the model came from a file.
        run: A random id, by which clients tell that the server has restarted.
        term: Grows with each server that holds a bucket's prefix. 0 without one.
        following: On a standby, how far it has come.
        serving: Set unless this is a standby.
        decoding: Under a running sum, held from a compressed push's decoding until it is in the
            sum, or each of the workers that push at once would have a decoded copy.
    """

    def __init__(self, state: ServerState) -> None:
        self.state = state
        self.runner = runner = Runner(state)
        self.initialized, self.read, self.staging = state.initialized, runner.read, runner.staging
        self.resumed = state.model is not None
        self.run = secrets.token_bytes(16)
        self.storage: Storage | None = None
        self.term = 0
        self.following: Following | None = None
        self.serving = threading.Event()
        self.serving.set()
        self.connections = Connections()
        self.setup = ShardSetup(state)
        self.arbiter = Arbiter()  # apart from `state`: it is relearnt after a restart, not saved
        self.pulses, self.sampler = Pulses(), Sampler()  # which only watchers need
        self.transfers = Transfers(state)
        self.previews = Previews(state, self.read, self.transfers)
        self.submitters = Submitters()
        self.decoding = threading.RLock()
        self._tables: Tables | None = None
        self._kinds_seen: set[Kind] = set()
        self._shared = False
        self._stopping = False  # the server itself is ending the connections

    @property
    def settings(self) -> Settings:
        return self.state.settings

    @property
    def tables(self) -> Tables:
        if self._tables is None:
            self._tables = Tables(self.initialized().layout, self.initialized().shard)
        return self._tables

    def capture(self, *, closed_rounds_only: bool = False) -> tuple[Capture, list[Array]]:
        """The machine's capture, with this run's traffic. Call it with the lock."""
        saved, arrays = capture(self.state, closed_rounds_only=closed_rounds_only)
        counters, traffic = saved.counters, self.connections.traffic(saved.counters)
        counters.bytes_received, counters.bytes_sent = traffic.received, traffic.sent
        counters.pulls = traffic.pulls
        return saved, arrays

    def share(self) -> None:
        """Keeps the model in memory that clients on this host can map."""

        def share() -> None:
            if self.state.model is not None:
                self.state.model.store.share()
            self._shared = True

        self.read(share)

    # A standby

    def stand_by(self, following: Following) -> None:
        self.following = following
        self.serving.clear()

    def stand_down(self) -> None:
        self.following = None
        self.serving.set()

    def adopt(self, state: ServerState, run: bytes) -> None:
        """Becomes the server whose journal gave that state. Call it with the lock."""
        if state.model is not None and self._shared:
            state.model.store.share()
        self.runner.adopt(state)
        self.run, self.resumed, self._tables = run, state.model is not None, None
        self.arbiter = Arbiter()  # which first hears the ranks out
        self.previews = Previews(self.state, self.read, self.transfers)

    # The model

    def initialize(
        self,
        layout: Layout,
        values: Tensors,
        shard: Shard | None = None,
        request: Numbered | None = None,
        replaces: str | None = None,
    ) -> bool:
        """Returns whether this call set the model, or replaced the unfinished shard so named."""

        def step(push: PushId | None) -> bool:
            held = self.state.model
            may_replace = held is not None and self.setup.may_replace(replaces, shard)
            record = decide.initialize(self.state, list(layout.specs), shard, push, may_replace)
            if record is None:
                return False
            self.setup.initializer = request and request[0]
            if isinstance(record, records.Initialized):
                model = ServedModel(layout, values, self.settings, shard=shard, shared=self._shared)
                record.lineages = [secrets.randbits(63)]
                record.origin = fingerprint(layout.by_name(model.store.pin(None).arrays()))
                _log.info("initialised with %d tensors, %d bytes", len(layout), layout.nbytes)
                return self.runner.apply(record, model)
            assert held is not None
            _log.warning("replacing the model of an initialisation that was never finished")
            own = Replacement(held.layout.adopt(values, layout), held.stepper.restored({}))
            return self.runner.apply(record, own)

        return self.runner.change(self._once, request, step)

    def restore(self, values: Tensors, state: optimizer_state.State, request: Numbered) -> bool:
        """Replaces the parameters and the optimizer state, unless a round has begun."""

        def step(push: PushId | None) -> bool:
            if (record := decide.restore(self.state, push)) is None:
                return False
            stepper = self.initialized().stepper.restored(state)
            record.state = optimizer_state.split_state(stepper.export(copy=False))[0]
            return self.runner.apply(record, Replacement(values, stepper))

        return self.runner.change(self._once, request, step, of_round=True)

    def hand_back(self, offer: HandBack, values: Tensors, request: Numbered) -> bool:
        """Takes a worker's model if that has come further. Returns whether it did."""

        def step(push: PushId | None) -> bool:
            if record := job.hand_back(self.state, offer, values, push):
                _log.warning(
                    "a worker has a newer model than this server's, of version %d against %d, and "
                    "it replaces the server's",
                    offer.position.version,
                    self.state.rounds.version,
                )
            return self.runner.apply(record, values)

        return self.runner.change(self._once, request, step, of_round=True)

    def enrol(self, request: Enrol) -> Enrolled:
        """Raises if a DiLoCo worker belongs to another job."""

        def step() -> Enrolled:
            if (record := job.enrol(self.state, request)) and record.sets_quorum:
                _log.info("a DiLoCo worker has come, so each round now waits for every worker")
            self.runner.apply(record)
            return Enrolled(self.settings.plain(), self.state.job.began)

        return self.runner.change(step)

    def take_rows(self, request: TakeRows) -> int:
        """Returns where they begin."""

        def step() -> int:
            self.runner.apply(job.take_rows(self.state, request))
            return self.state.job.rows - request.count

        return self.runner.change(step)

    def pull_changes(
        self, encoding: Encoding, held: HeldMoves | None, indices: Indices
    ) -> tuple[int, CatchUp, Tensors]:
        """See `RoundedCopies.pull`. Under a journal, a restart would give the same bits."""
        model, runner = self.initialized(), self.runner
        pin = functools.partial(model.store.pin, indices)
        if encoding.kind == LOSSLESS.kind or (runner.log is None and not model.rounded.followed):
            return model.rounded.pull(encoding, held, pin)
        pin()  # which refuses bad indices before they are recorded
        runner.change_soon(
            lambda: runner.apply(decide.start_delta_pulls(self.state, encoding.kind, indices))
        )
        # Under the lock, since a round's moves come just after its commit.
        return model.rounded.pull(encoding, held, functools.partial(self.read, pin))

    def _once(self, request: Numbered | None, step: Callable[[PushId | None], bool]) -> bool:
        """Takes a step, unless the request has taken effect already."""
        if request is None:
            return step(None)
        request[0].check_current()
        push = request[0].hello.instance, request[1]
        outcome = decide.earlier_outcome(self.state, push, bool)
        return step(push) if outcome is None else outcome

    # Rounds

    def contribute(
        self,
        new: Contribution,
        pushed: PushedTensors,
        sender: ClientConnection | None = None,
        *,
        checked: bool = False,
        lent: bool = False,
    ) -> Accepted:
        """Accepts a contribution, or raises with nothing changed.

        `checked` tensors are known to be finite. `lent` ones stay valid until `end_loan`.
        """
        state, runner = self.state, self.runner
        model, rounds, settings = state.model or state.initialized(), state.rounds, state.settings
        assert pushed.tensors is not None
        check = settings.check_finite and not checked
        # Copy a push that will probably wait before taking the lock, so that other pushes are not
        # held up. The copy also does the finite check. With a journal, every push is copied, or
        # its sender could change it between its entry and its round.
        will_wait = len(rounds.pending) + 1 < (rounds.quorum or 0)
        copies = will_wait and settings.deterministic and not lent
        if pushed.borrowed and (copies or runner.log is not None):
            pushed.staged = self.staging.take(model.layout, new.indices)
            non_finite = pushed.keep(check)
        else:
            non_finite = pushed.tensors.first_refused() if check else None
        return runner.change(self._accept, new, pushed, sender, non_finite, lent, of_round=True)

    def _accept(
        self,
        new: Contribution,
        pushed: PushedTensors,
        sender: ClientConnection | None,
        non_finite: int | None,
        lent: bool,
    ) -> Accepted:
        state, runner = self.state, self.runner
        if runner.log is not None:
            runner.make_room(pushed.nbytes)
        if sender is not None and new.push is not None:
            if not sender.current:
                sender.check_current()
            if outcome := decide.earlier_outcome(state, new.push, tuple):
                return Accepted(*outcome)
        if new.node not in state.members.by_id:
            runner.apply(decide.forget_nodes(state, runner.now()))
        record = decide.push(state, runner.now(), new, non_finite)
        if new.kind not in self._kinds_seen:
            self._kinds_seen.add(new.kind)
            if unused := state.settings.unused_by(new.kind):
                _log.warning("%s", unused)
        version, closes = state.rounds.version, type(record) is records.RoundClosed
        if pushed.borrowed and not closes and state.settings.deterministic:
            # Memory is taken even for a loan that may never need it: nothing may fail afterwards.
            pushed.staged = self.staging.take(state.initialized().layout, new.indices)
            if not lent:
                pushed.keep()
        runner.apply(record, pushed, sender)
        return Accepted(version + 1, closes, version + closes)

    def end_loan(self, pushed: PushedTensors) -> None:
        """The sender of `lent` tensors wants them back, so they are copied if still needed."""

        def keep() -> None:
            if any(each is pushed for _, each in self.state.rounds.pending.values()):
                pushed.keep()

        if pushed.borrowed:
            self.runner.change_soon(keep, of_round=True)

    def count_refusal(
        self,
        node: int | None,
        reason: object,
        weight: float | None = None,
        base: int | None = None,
        request: Numbered | None = None,
    ) -> None:
        """Counts a push once: not its resend, nor what a replaced connection still brings."""

        def step() -> None:
            state, runner = self.state, self.runner
            push = request and (request[0].hello.instance, request[1])
            record = decide.count_refusal(state, runner.now(), node, str(reason), push)
            if record is None or (request and not request[0].current):
                return
            runner.apply(decide.forget_nodes(state, runner.now()))
            runner.apply(record)
            # Stale contributions are a normal part of asynchronous training.
            level = logging.DEBUG if isinstance(reason, StaleUpdateError) else logging.INFO
            if not isinstance(reason, AuthenticationError):  # which is logged with the address
                _log.log(level, "refused a contribution from worker %s: %s", node, reason)
            staleness = None if base is None else state.rounds.version - base
            for feed in runner.feeds:
                feed.note_refusal(ContributionRecord(node, weight, staleness, record.reason))

        self.runner.change_soon(step)

    def force(self, request: Numbered | None = None) -> None:
        """Closes the round with what it has."""

        def step(push: PushId | None) -> bool:
            record = decide.force(self.state, self.runner.now(), push)
            return self.runner.apply(record, None, request and request[0])

        self.runner.change_soon(lambda: self._once(request, step), of_round=True)

    def realign(self, pushes: dict[int, PushId]) -> None:
        def step() -> None:
            if record := decide.realign(self.state, self.runner.now(), pushes):
                described = self.state.rounds.describe()
                _log.warning("closing short to catch up with other shards: %s", described)
                self.runner.apply(record)

        self.runner.change_soon(step)

    def skip_round(self, connection: ClientConnection) -> None:
        def step() -> None:
            if connection.current and (record := decide.skip_round(self.state, connection.hello)):
                _log.warning("worker %d has no push for this round; going on without", record.node)
                self.runner.apply(record)

        self.runner.change_soon(step)

    # Nodes and their clients

    def connect(self, hello: Hello) -> ClientConnection:
        state, runner = self.state, self.runner

        def step() -> None:
            if record := decide.connect(state, runner.now(), hello):
                _log.info("worker %d %s", record.node, "reconnected" if hello.run else "connected")
                runner.apply(decide.forget_nodes(state, runner.now()))
                runner.apply(record)

        if hello.node is not None:
            state.settings.check_node(hello.node, "worker_id")
        known = state.clients.get(hello.instance)
        connection = self.read(self.connections.open, hello, known.attempt if known else 0)
        try:
            runner.change_soon(step)
        except Exception:
            self.read(self.connections.close, connection)
            raise
        return connection

    def disconnect(self, connection: ClientConnection, dropped: bool) -> None:
        self.runner.change_soon(lambda: self._disconnect(connection, dropped))

    def abandon(self, connection: ClientConnection) -> None:
        """Disconnects as dropped, at the next `tick`. Takes no lock, so a finalizer may call it."""
        self.runner.postponed.append(lambda: self._disconnect(connection, dropped=True))

    def _disconnect(self, connection: ClientConnection, dropped: bool) -> None:
        state, runner = self.state, self.runner
        how: records.Parting = "goodbye" if not dropped else "cut" if self._stopping else "dropped"
        if self.connections.close(connection):
            record = decide.disconnect(state, runner.now(), connection.hello, how)
            if record and record.node is not None:
                _log.info("worker %d %s", record.node, "dropped" if dropped else "disconnected")
            runner.apply(record)
            runner.apply(decide.forget_clients(state, self.connections.newest))

    def set_member(self, connection: ClientConnection, member: bool) -> None:
        def step() -> None:
            record = decide.set_member(self.state, self.runner.now(), connection.hello, member)
            if record and connection.current:
                _log.info("worker %d %s", record.node, "joined again" if member else "left")
                self.runner.apply(record)

        self.runner.tick()
        self.runner.change_soon(step)

    def claim_id(self, client: bytes, preferred: int | None) -> int:
        def step() -> int:
            record = decide.claim_id(self.state, self.runner.now(), client, preferred)
            self.runner.apply(record)
            return record.node

        return self.runner.change(step)

    def set_weight(self, node: int, weight: float) -> None:
        self.runner.change_soon(lambda: self.runner.apply(records.WeightSet(node, weight)))

    def begin_outage(self) -> None:
        """Connections that break from now on were cut by the server, so nobody is lost by it."""
        self._stopping = True

    def end_outage(self, *, restarted: bool = False) -> None:
        """Gives the workers that the server has cut off, or a restart has, time to come back."""

        def step() -> None:
            self._stopping = False
            self.runner.apply(decide.resume(self.state, self.runner.now(), restarted))

        self.runner.next_deadline = math.inf  # those that passed meanwhile are about to be renewed
        self.runner.change_soon(step)
