"""Decides what happens to a server: which model it takes, and which contributions count.

Each public method takes the lock around a function that decides, and applies a record.
"""

import functools
import logging
import secrets
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

from .._native import Tensors
from .._protocol.messages import (
    Accepted,
    Done,
    Enrol,
    Enrolled,
    HandBack,
    Kind,
    PushId,
    Shard,
    tensor_label,
)
from .._protocol.settings import Settings
from .._tensors.compression import Encoding
from .._tensors.layout import Indices, Layout
from .._tensors.rounded_pulls import CatchUp, Progress
from .._update.state import State
from ..errors import DuplicateUpdateError, GradpoolError, StaleUpdateError
from . import job, progress, records
from .clients import Numbered
from .contribution import Contribution
from .image import ServerImage
from .members import Members
from .model import ServedModel
from .net.arbiter import Arbiter
from .net.preview import Previews
from .net.transfers import Transfers
from .records import Receipt, receipt_for
from .round_closer import RoundCloser
from .round_watch import ContributionRecord
from .shard_setup import ShardSetup
from .staging import Staging
from .state import ServerState
from .state_lock import StateLock

_log = logging.getLogger("gradpool.server")

_Result = TypeVar("_Result")


class Coordinator:
    """The way in to one server's state. Thread-safe.

    Attributes:
        state: Only its `model` and `rounds.version` may be looked at outside `read`.
        read: Calls a function while the state is held still.
        is_interrupted: Whether the caller is a signal handler whose thread holds the lock.
        resumed: Whether the model came from a file.
        run: A random id, by which clients tell that the server has restarted.
    """

    def __init__(self, state: ServerState) -> None:
        self.state = state
        self.initialized = state.initialized
        self.resumed = state.model is not None
        self.run = secrets.token_bytes(16)
        self.staging = Staging()
        self._lock = StateLock(state)
        self.read = self._lock.read
        self.is_interrupted = self._lock.is_held_here
        self.closer = RoundCloser(state, self._lock, self.staging)
        self.members = Members(state, self._lock, self.closer)
        self.setup = ShardSetup(state)
        self.arbiter = Arbiter()  # apart from `state`: it is relearnt after a restart, not saved
        self.transfers = Transfers()
        self.previews = Previews(state, self.read, self.transfers)
        self._rule = self.closer.rule
        self._quorum = state.settings.quorum or 0
        self._kinds_seen: set[Kind] = set()
        self._shared = False

    @property
    def settings(self) -> Settings:
        return self.state.settings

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

        def record() -> records.Initialized | records.Restored | None:
            held = self.state.model
            if held is not None and not (
                self.setup.may_replace(replaces, shard) and held.layout.specs == layout.specs
            ):
                return None
            self.setup.initializer = None if request is None else request[0]
            if held is not None:
                _log.warning("replacing the model of an initialisation that was never finished")
                stepper = held.stepper.restored({})
                own = held.layout.adopt(values, layout)
                return records.Restored(own, stepper, receipt_for(request, Done()), shard)
            model = ServedModel(layout, values, self.settings, shard=shard, shared=self._shared)
            _log.info("initialised with %d tensors, %d bytes", len(layout), layout.nbytes)
            return records.Initialized(model, receipt_for(request, Done()), [secrets.randbits(63)])

        return self._set_model(record, request)

    def restore(self, values: Tensors, state: State, request: Numbered) -> bool:
        """Replaces the parameters and the optimizer state, unless a round has begun."""

        def record() -> records.Restored | None:
            if self._rule is not None:
                self._rule.wait()
            stepper, rounds = self.initialized().stepper, self.state.rounds
            if rounds.version or rounds.pending:
                return None
            return records.Restored(values, stepper.restored(state), receipt_for(request, Done()))

        return self._set_model(record, request)

    def hand_back(self, offer: HandBack, values: Tensors, request: Numbered) -> bool:
        """Takes a worker's model if that has come further. Returns whether it did."""

        def record() -> records.HandedBack | None:
            if self._rule is not None:
                self._rule.wait()
            return job.handing_back(offer, values, receipt_for(request, Done()), self.state)

        return self._set_model(record, request)

    def enrol(self, request: Enrol) -> Enrolled:
        """Raises if a DiLoCo worker belongs to another job."""

        def decide() -> Enrolled:
            if (record := job.enrolment(request, self.state)) is not None:
                self.state.apply(record)
            return Enrolled(self.settings.plain(), self.state.progress.began)

        return self._lock.change(decide)

    def _set_model(
        self, make_record: Callable[[], records.Record | None], request: Numbered | None
    ) -> bool:
        def decide() -> bool:
            if request and (outcome := request[0].replay(request[1], Done)):
                return outcome.effective
            if (record := make_record()) is None:
                return False
            self.state.apply(record)
            self.closer.announce_version()
            return True

        effective = self._lock.change(decide)
        self.closer.flush()
        return effective

    def pull_changes(
        self, encoding: Encoding, held: Progress | None, indices: Indices
    ) -> tuple[int, CatchUp, Tensors]:
        """See `RoundedCopies.pull`. Under a journal, a restart would give the same bits."""
        model, kind = self.initialized(), encoding.kind
        pin = functools.partial(model.store.pin, indices)

        def follow() -> None:
            if new := model.rounded.unfollowed(kind, indices):
                self.state.apply(records.Followed(kind, new, None))

        if self.state.journal is None and not model.rounded.followed:
            return model.rounded.pull(encoding, held, pin)
        pin()  # which refuses bad indices before they are recorded
        self._lock.change_soon(follow)
        # Under the lock, since a round's moves come just after its commit.
        return model.rounded.pull(encoding, held, functools.partial(self.read, pin))

    def sync(self) -> None:
        """Returns once the journal, if there is one, holds all that the caller can have seen."""
        if (journal := self.state.journal) is not None:
            journal.sync()

    def share(self) -> None:
        """Keeps the model in memory that clients on this host can map."""

        def share() -> None:
            if self.state.model is not None:
                self.state.model.store.share()
            self._shared = True

        self.read(share)

    def paused(self, use: Callable[[ServerImage], _Result]) -> _Result:
        """Calls `use` with every change held off. The optimizer state is valid only meanwhile."""
        return self.read(lambda: use(self.state.image()))

    # Contributions

    def contribute(
        self,
        new: Contribution,
        request: Numbered | None = None,
        *,
        checked: bool = False,
        lent: bool = False,
    ) -> Accepted:
        """Accepts a contribution, or raises with nothing changed.

        `checked` tensors are known to be finite. `lent` ones stay valid until `end_loan`.
        """
        model = self.initialized()
        assert new.tensors is not None
        new.indices = new.tensors.indices
        check = self.settings.check_finite and not checked
        # Copy a push that will probably wait before taking the lock, so that other pushes are not
        # held up. The copy also does the finite check. With a journal, every push is copied, or
        # its sender could change it between its entry and its round.
        will_wait = len(self.state.rounds.pending) + 1 < self._quorum
        copies = will_wait and self.settings.deterministic and not lent
        if new.borrowed and (copies or self.state.journal is not None):
            new.staged = self.staging.take(model.layout, new.indices)
            non_finite = new.keep(check)
        else:
            non_finite = new.tensors.first_refused() if check else None
        self.closer.tick()
        accepted = self._lock.change(self._accept, model, new, request, non_finite, lent)
        if self.closer.recorders:
            self.closer.flush()
        return accepted

    def _accept(
        self,
        model: ServedModel,
        new: Contribution,
        request: Numbered | None,
        non_finite: int | None,
        lent: bool,
    ) -> Accepted:
        if self.state.journal is not None:
            self._make_room_for(new)
        if self._rule is not None:
            self._rule.wait()
        state, rounds, node, now = self.state, self.state.rounds, new.node, monotonic()
        if request is not None:
            if outcome := request[0].replay(request[1], Accepted):
                return outcome
            if not state.clients.owns_node(request[0]):
                raise GradpoolError(
                    f"a newer client has taken over worker id {node}; give each worker its own id"
                )
        if non_finite is not None:
            raise model.layout.non_finite(non_finite, tensor_label(new.kind, node))
        if node in rounds.contributors and not self.settings.repeats:
            raise DuplicateUpdateError(
                f"worker {node} has already contributed: {rounds.describe()}; pull first"
            )
        worker = state.workers.by_id.get(node)
        if worker is None:
            self.members.make_room()
        if new.weight is None:
            new.weight = 1.0 if worker is None else worker.weight
        if new.kind == "parameter":
            job.check_publisher(new, state)
        if new.base is not None and new.base < state.progress.replaced_at:
            raise StaleUpdateError(
                f"worker {node} computed on version {new.base}, which another worker's newer model "
                "has since replaced; pull, then go on"
            )
        if new.sync is not None or state.workers.any_synced:
            progress.admit(new, state.progress, rounds, state.workers, state.clients)
        model.judge_staleness(new)
        model.check(new, rounds.pending.values())
        if new.kind not in self._kinds_seen:
            self._kinds_seen.add(new.kind)
            if unused := self.settings.unused_by(new.kind):
                _log.warning("%s", unused)

        target, closes = rounds.version + 1, rounds.complete(now, node)
        accepted = Accepted(target, closes, target if closes else rounds.version)
        number = 1 if worker is None else worker.updates + 1
        receipt = receipt_for(request, accepted)
        record = records.Contributed(new, number, target, len(rounds.pending), now, receipt)
        if closes:
            self.closer.close(now, record, request)
        else:
            model.pending.reserve(new, self.staging, lent)
            self.closer.next_deadline = min(self.closer.next_deadline, now + rounds.timeout)
            state.apply(record)
        return accepted

    def _make_room_for(self, new: Contribution) -> None:
        """On a small disk, waits for a checkpoint to shorten the journal, as long as that helps."""
        assert new.tensors is not None
        size = new.tensors.nbytes + sum(rows.values.nbytes for rows in new.rows)
        while (journal := self.state.journal) is not None and journal.lacks_room(size):
            self._lock.released(functools.partial(journal.make_room, size))

    def end_loan(self, contribution: Contribution) -> None:
        """The sender of `lent` tensors wants them back, so they are copied if still needed."""

        def keep() -> None:
            if self._rule is not None:
                self._rule.wait()
            if contribution in self.state.rounds.pending.values():
                contribution.keep()

        if contribution.borrowed and contribution.node in self.state.rounds.contributors:
            self._lock.change_soon(keep)

    def count_refusal(
        self,
        node: int | None,
        reason: object,
        weight: float | None = None,
        base: int | None = None,
        request: Numbered | None = None,
    ) -> None:
        """Counts a push once: not its resend, nor what a replaced connection still brings."""

        def decide() -> None:
            push = None
            if request is not None:
                push = client, sequence = request[0].client, request[1]
                is_new = sequence not in (client.refused, client.applied)
                if client.connection is not request[0] or not is_new:
                    return
            state, text = self.state, str(reason)[:500]
            self.members.make_room()
            state.apply(records.Refused(node, state.workers.rejected + 1, text, monotonic(), push))
            # Stale contributions are a normal part of asynchronous training.
            level = logging.DEBUG if isinstance(reason, StaleUpdateError) else logging.INFO
            _log.log(level, "refused a contribution from worker %s: %s", node, reason)
            staleness = None if base is None else state.rounds.version - base
            for feed in self.closer.feeds:
                feed.note_refusal(ContributionRecord(node, weight, staleness, text))

        self._lock.change_soon(decide)

    def set_weight(self, node: int, weight: float) -> None:
        self._lock.change_soon(lambda: self.state.apply(records.WeightSet(node, weight)))

    # Closing a round early

    def force(self, request: Numbered | None = None) -> None:
        """Closes the round with what it has."""

        def decide() -> None:
            if self._rule is not None:
                self._rule.wait()
            if request and request[0].replay(request[1], Done):
                return
            if self.state.rounds.pending:
                self.closer.close(monotonic(), None, request)
            elif request:
                self.state.apply(records.Answered(Receipt(request[0].client, request[1], Done())))

        self._change_soon(decide)

    def realign(self, pushes: dict[int, PushId]) -> None:
        """Closes the round short if every node that it lacks last sent its push in `pushes`.

        Those pushes closed this round on another shard, but fell into an earlier one here.
        """

        def decide() -> None:
            rounds, workers = self.state.rounds, self.state.workers.by_id
            missing = rounds.waiting_for()
            delivered = all(
                n in pushes and n in workers and workers[n].last_push == pushes[n] for n in missing
            )
            if missing and delivered and rounds.pending and self._rule is None:
                _log.warning("closing short to catch up with other shards: %s", rounds.describe())
                self.closer.close(monotonic())

        self._change_soon(decide)

    def _change_soon(self, decide: Callable[[], object]) -> None:
        self.closer.tick()
        self._lock.change_soon(decide)
        self.closer.flush()
