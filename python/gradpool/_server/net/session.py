"""The one request handler, which local, shared-memory and TCP clients all reach.

`HANDLERS`, at the end, lists every request with the role that it needs, and its handler.
"""

import contextlib
import functools
import logging
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..._native import Tensors
from ..._protocol import messages as protocol
from ..._protocol.messages import Reply, Request
from ..._tensors.changes import MissingBaseError
from ..._tensors.layout import Indices, Layout
from ..._transport import Broken, Cancelled, Claims
from ..._update.optimizers import OptimizerMap
from ..._update.state import join_state, split_state, state_layout
from ...errors import GradpoolError, ProtocolError
from ..connections import Traffic
from ..coordinator import Coordinator
from ..machine.payloads import Staged
from ..machine.records import Contribution
from ..report import job_status, report
from . import roles
from .pushes import push_of
from .roles import Role

_log = logging.getLogger("gradpool.server")

Answer = tuple[Reply, Tensors | None]  # with the reply's payload
Expected = tuple[Layout, Indices]  # the tensors that come with a request

_DONE: Answer = protocol.Done(), None


def _is_brief(layout: Layout) -> bool:
    """Whether its description may go to a client that has not asked for it."""
    return len(layout) <= 4096 and sum(map(len, layout.names)) <= 1 << 18


class Session:
    """One connection's requests, handled on one thread at a time.

    `check_caller` is called during waits. It raises Broken or Cancelled if the client has gone, and
    says how soon to ask again. `tell_caller` is given the messages that go ahead of a reply.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        hello: protocol.Hello,
        check_caller: Callable[[], float],
        tell_caller: Callable[[Reply], None] = lambda news: None,
    ) -> None:
        self._coordinator, self._runner = coordinator, coordinator.runner
        self._state = state = coordinator.state
        self._node, self._instance = hello.node, hello.instance
        self._tell_caller = tell_caller
        self._caller = check_caller, lambda news: tell_caller(protocol.StillWaiting(news))
        self._tell_of_store = functools.partial(tell_caller, protocol.AwaitingStore())
        self._was_optional = state.rounds.can_spare(hello.node)
        if hello.arriving:  # at an empty server, there is no job yet for it to hold up
            self._was_optional &= state.model is not None
            hello = replace(hello, left=0) if self._was_optional else hello
        self._connection = coordinator.connect(hello)
        if hello.node is not None and hello.run is None:
            coordinator.pulses.begin_client(hello.node)
        self._encoded: Staged | None = None  # the payload of the last compressed pull
        self.traffic = self._connection.traffic
        worker = None if hello.node is None else state.members.by_id.get(hello.node)
        succeeds = worker and worker.last_push and worker.last_push[0] != hello.instance
        self.welcome = protocol.Welcome(
            coordinator.run,
            state.settings.plain(),
            state.applied(hello.instance),
            state.rounds.version,
            worker.compressed_pushes if worker and succeeds else 0,
        )
        if hello.run is None and (state.model is None or _is_brief(state.model.layout)):
            self.welcome.description = self._description()
        if hello.arriving:
            self.welcome.status = self._status()
        try:
            self._runner.sync(self._tell_of_store)
        except Broken:
            self.close(dropped=True)
            raise

    def close(self, dropped: bool) -> None:
        self._coordinator.arbiter.stop_expecting(self._connection)
        self._coordinator.disconnect(self._connection, dropped)

    def abandon(self) -> None:
        """Closes as dropped, a little later. Takes no lock, so a finalizer may call it."""
        self._coordinator.abandon(self._connection)

    def screen(self, request: Request, claims: Claims) -> Reply | None:
        """Raises if a derived token may not make a request. A reply stands in for handling it."""
        if (handler := HANDLERS.get(type(request))) is None:
            raise ProtocolError(f"unexpected {type(request).__name__}")
        roles.check_role(claims, request, handler.role)
        if handler.guard is None or (
            isinstance(request, protocol.Contribute)  # a resend, which can change nothing
            and request.sequence <= self._state.applied(self._instance)
        ):
            return None
        return self._runner.read(handler.guard, self._state, claims, request)

    def payload_layout(self, request: Request) -> Expected | None:
        """Which tensors come with a request."""
        handler = HANDLERS.get(type(request))
        return (
            None if handler is None or handler.payload is None else handler.payload(self, request)
        )

    def handle(self, request: Request, payload: Tensors | Staged | None) -> Answer:
        """Answers a request. A staged payload is handed over; any other is only lent.

        If a journal has failed, no answer would be true, and this raises `JournalFailedError`.
        """
        came = 0.0 if self._runner.log is None else monotonic()
        try:
            if (handler := HANDLERS.get(type(request))) is None:
                raise ProtocolError(f"unexpected {type(request).__name__}")
            if handler.payload is None:
                answer = handler.answer(self, request)
            else:
                tensors, staged = (
                    (payload.tensors, payload) if isinstance(payload, Staged) else (payload, None)
                )
                assert tensors is not None
                self.traffic.received += tensors.nbytes
                answer = handler.answer(self, request, tensors, staged)
        except (Broken, Cancelled):
            raise
        except Exception as error:
            return self._failure(error), None
        # After the answer is made, so that it shows nothing that a power cut could take back.
        if (log := self._runner.log) is not None:
            log.sync(came, self._tell_of_store)
        if answer[1] is not None:
            self.traffic.sent += answer[1].nbytes
        return answer

    def finish(self) -> None:
        """The last answer's payload has been delivered."""
        self._encoded = None

    def refuse(self, request: Request, error: Exception) -> Reply:
        """The reply to a request whose payload could not be taken."""
        # Shared memory that cannot be attached is no refusal: the tensors then come by socket.
        if isinstance(request, protocol.Contribute) and not isinstance(error, OSError):
            self._count_refusal(request, error)
        return self._failure(error)

    def _failure(self, error: Exception) -> Reply:
        if not isinstance(error, GradpoolError | ValueError | TypeError | MemoryError | OSError):
            _log.error("a request failed unexpectedly", exc_info=error)
        failure = protocol.Failure.of(error, self._state.applied(self._instance))
        self._runner.sync(self._tell_of_store)
        return failure

    # Pushes

    def _push_layout(self, request: protocol.Contribute) -> Expected:
        layout = self._state.initialized().layout
        if request.rows:
            return self._coordinator.tables.push_layout(request), None
        if request.changes is not None:
            return request.changes.payload_layout(layout), None
        if request.encoding is None:
            return layout, request.indices
        return request.encoding.payload_layout(layout, request.indices), None

    def _contribute(
        self, request: protocol.Contribute, tensors: Tensors, staged: Staged | None
    ) -> Answer:
        coordinator, sender, settings = self._coordinator, self._connection, self._state.settings
        push, pull = None, request.pull
        if request.pulse is not None and self._node is not None:
            coordinator.pulses.latest[self._node] = request.pulse
        # A sender that stays for the round's result lends its tensors, which saves copying them.
        waits = pull is not None and not settings.repeats
        try:
            try:
                if request.encoding is None:
                    push = push_of(coordinator, sender.hello, request, tensors, staged)
                    checked = request.checked
                    accepted = coordinator.contribute(*push, sender, checked=checked, lent=waits)
                else:
                    summed = not settings.deterministic
                    with coordinator.decoding if summed else contextlib.nullcontext():
                        push = push_of(coordinator, sender.hello, request, tensors, staged)
                        accepted = coordinator.contribute(*push, sender, checked=True, lent=waits)
            except Exception as error:
                if not isinstance(error, MissingBaseError):  # after which it comes again, whole
                    self._count_refusal(request, error)
                raise
            if pull is None:
                accepted.kept = request.parameters and coordinator.submitters.keeps(self._node)
                return accepted, None
            pull.min_version = accepted.holding if waits else accepted.version
            return self._pull(pull) if request.sync is None else self._sync(request, pull, accepted)
        finally:
            if waits and push is not None and push[0].node in self._state.rounds.contributors:
                coordinator.end_loan(push[1])

    def _sync(
        self, request: protocol.Contribute, pull: protocol.Pull, accepted: protocol.Accepted
    ) -> Answer:
        """The pull of a DiLoCo sync, whose worker must be able to leave or save during the wait."""
        self._runner.sync()
        self._tell_caller(protocol.Acknowledged(accepted.holding))
        reply, tensors = self._pull(pull)
        if isinstance(reply, protocol.Parameters) and request.base is not None:
            written_since = self._state.initialized().writes.written_since
            reply.written = self._runner.read(written_since, request.base)
        return reply, tensors

    def _count_refusal(self, request: protocol.Contribute, error: Exception) -> None:
        numbered = self._connection, request.sequence
        self._coordinator.count_refusal(self._node, error, request.weight, request.base, numbered)

    def _check_push(self, request: protocol.CheckPush) -> Answer:
        trial = Contribution(
            self._node or 0,
            kind="parameter" if request.parameters else "gradient",
            indices=request.indices,
            optimizers=None
            if request.optimizer is None
            else OptimizerMap.decode(request.optimizer),
        )
        self._runner.read(self._state.initialized().check, trial)
        return _DONE

    def _note_refusal(self, request: protocol.NoteRefusal) -> Answer:
        self._coordinator.count_refusal(self._node, "its client found it malformed")
        return _DONE

    def _weights(self, request: protocol.GetWeights) -> Answer:
        self._runner.tick(may_run_rule=False)
        worker = None if self._node is None else self._state.members.by_id.get(self._node)
        return protocol.Weighed(worker.last_weights if worker else None), None

    # Pulls

    def _pull(self, request: protocol.Pull) -> Answer:
        coordinator, state, version = self._coordinator, self._state, request.min_version
        worker = None if self._node is None else state.members.by_id.get(self._node)
        if version is None:
            state.initialized()
            version = 0 if worker is None or state.settings.repeats else worker.target_version
        began = monotonic()
        lacking = self._runner.wait_for(version, request.wait, *self._caller, request.waited)
        waited = monotonic() - began
        if lacking:
            return protocol.NotYet(lacking, waited), None
        coordinator.setup.complete = True  # even if the initialiser died before it said so
        model = state.model or state.initialized()
        self.traffic.pulls += 1
        weights = worker.last_weights if worker else None
        if request.rows is not None:
            version, rows = coordinator.tables.take(model.store, request.rows)
            return protocol.Parameters(version, None, weights, waited=waited), rows
        if request.encoding is not None and request.encoding.pulls_changes:
            version, catch_up, payload = coordinator.pull_changes(
                request.encoding, request.held, request.indices
            )
            return protocol.Parameters(version, None, weights, catch_up, waited=waited), payload
        pinned = model.store.pin(request.indices)
        reply = protocol.Parameters(pinned.version, None, weights, waited=waited)
        if request.encoding is None:
            return reply, pinned
        layout = request.encoding.payload_layout(model.layout, request.indices)
        self._encoded = None
        self._encoded = encoded = coordinator.staging.take(layout, None)
        request.encoding.encode(pinned, encoded.tensors)
        return reply, encoded.tensors

    def _changes(self, request: protocol.GetChanges) -> Answer:
        writes = self._state.initialized().writes
        return protocol.Changes(self._runner.read(writes.written_since, request.since)), None

    def _describe(self, request: protocol.Describe) -> Answer:
        wait, began = request.wait, monotonic()
        if wait is not None and (lacking := self._runner.wait_for(0, wait, *self._caller)):
            return protocol.NotYet(lacking, monotonic() - began), None
        self._runner.tick(may_run_rule=False)
        return self._description(monotonic() - began), None

    def _description(self, waited: float = 0.0) -> protocol.Description:
        if (model := self._state.model) is None:
            return protocol.Description(None)
        return protocol.Description(
            list(model.layout.specs),
            model.store.version,
            model.first_version,
            model.shard,
            self._coordinator.setup.progress(),
            self._state.job.lineages,
            self._coordinator.resumed,
            waited=waited,
        )

    # The model and its optimizer state

    def _initialize(self, request: protocol.Initialize, tensors: Tensors, _: object) -> Answer:
        layout, shard = Layout(request.specs), request.shard
        values = layout.read(tensors.arrays(), "tensor {}")
        # Every later client is given these, so ones that it could not use must not be kept.
        if not (layout if shard is None else Layout(shard.specs)):
            raise ValueError("a model needs at least one tensor")
        numbered = self._connection, request.sequence
        created = self._coordinator.initialize(layout, values, shard, numbered, request.replaces)
        return protocol.Done(created, self._description()), None

    def _complete_setup(self, request: protocol.CompleteSetup) -> Answer:
        self._coordinator.setup.complete = self._state.model is not None
        return _DONE

    def _get_state(self, request: protocol.GetState) -> Answer:
        model = self._state.initialized()
        records, arrays = split_state(self._runner.read(lambda: model.stepper.export()))
        return protocol.SavedState(records), state_layout(model.layout, records).read(arrays, "{}")

    def _state_layout(self, request: protocol.SetState) -> Expected:
        layout = self._state.initialized().layout
        return state_layout(layout, request.records, after_model=True), None

    def _set_state(self, request: protocol.SetState, tensors: Tensors, _: object) -> Answer:
        layout, arrays = self._state.initialized().layout, tensors.arrays()
        values = layout.read(arrays[: len(layout)], "parameter {}")
        state = join_state(request.records, arrays[len(layout) :])
        numbered = self._connection, request.sequence
        return protocol.Done(self._coordinator.restore(values, state, numbered)), None

    def _model_layout(self, request: protocol.HandBack) -> Expected:
        return self._state.initialized().layout, None

    def _hand_back(self, request: protocol.HandBack, tensors: Tensors, _: object) -> Answer:
        values = self._state.initialized().layout.read(tensors.arrays(), "parameter {}")
        numbered = self._connection, request.sequence
        return protocol.Done(self._coordinator.hand_back(request, values, numbered)), None

    # Rounds and their members

    def _force(self, request: protocol.Force) -> Answer:
        self._coordinator.force((self._connection, request.sequence))
        return _DONE

    def _realign(self, request: protocol.Realign) -> Answer:
        self._coordinator.realign(request.pushes)
        return _DONE

    def _skip_round(self, request: protocol.SkipRound) -> Answer:
        self._coordinator.skip_round(self._connection)
        return _DONE

    def _last_pushes(self, request: protocol.GetLastPushes) -> Answer:
        return protocol.LastPushes(self._runner.read(self._state.members.last_pushes)), None

    def _set_member(self, request: protocol.Membership) -> Answer:
        self._coordinator.set_member(self._connection, request.member)
        return (self._status(), None) if request.asks_status else _DONE

    def _claim_id(self, request: protocol.ClaimId) -> Answer:
        return protocol.Claimed(self._coordinator.claim_id(self._instance, request.preferred)), None

    def _goodbye(self, request: protocol.Goodbye) -> Answer:
        if request.pulse is not None and self._node is not None:
            self._coordinator.pulses.latest[self._node] = request.pulse
        self.close(dropped=False)
        return _DONE

    # Jobs

    def _enrol(self, request: protocol.Enrol) -> Answer:
        return self._coordinator.enrol(request), None

    def _take_rows(self, request: protocol.TakeRows) -> Answer:
        return protocol.RowsTaken(self._coordinator.take_rows(request)), None

    def _job_status(self, request: protocol.GetJobStatus) -> Answer:
        self._runner.tick(may_run_rule=False)
        return self._status(), None

    def _status(self) -> protocol.JobStatus:
        hello = self._connection.hello
        return self._runner.read(job_status, self._coordinator, hello, self._was_optional)

    def _expect_ranks(self, request: protocol.ExpectRanks) -> Answer:
        self._coordinator.arbiter.expect(request.count, request.first, self._connection)
        return _DONE

    def _stats(self, request: protocol.GetStats) -> Answer:
        return protocol.Stats(report(self._coordinator)), None

    def _history(self, request: protocol.GetHistory) -> Answer:
        if self._node is None:
            self.traffic = Traffic()  # which nobody adds up, or a watcher would see its own
        now, history = monotonic(), self._coordinator.sampler.history
        return protocol.RecentHistory(now, history.since(now - request.seconds)), None


class Handler(NamedTuple):
    """How one type of request is answered. If tensors come with it, `answer` gets them too."""

    role: Role  # the least that may make it
    answer: Callable[..., Answer]
    payload: Callable[[Session, Any], Expected] | None = None
    guard: roles.Guard | None = None  # for a role below the root


HANDLERS: dict[type[Request], Handler] = {
    protocol.Contribute: Handler(
        Role.WORKER, Session._contribute, Session._push_layout, guard=roles.guard_push
    ),
    protocol.CheckPush: Handler(Role.WORKER, Session._check_push, guard=roles.guard_trial),
    protocol.NoteRefusal: Handler(Role.WORKER, Session._note_refusal),
    protocol.GetWeights: Handler(Role.WORKER, Session._weights),
    protocol.Pull: Handler(Role.WORKER, Session._pull),
    protocol.GetChanges: Handler(Role.WORKER, Session._changes),
    protocol.Describe: Handler(Role.OBSERVER, Session._describe),
    protocol.Initialize: Handler(
        Role.ROOT, Session._initialize, lambda _, new: (Layout(new.specs), None)
    ),
    protocol.CompleteSetup: Handler(Role.ROOT, Session._complete_setup),
    protocol.GetState: Handler(Role.ROOT, Session._get_state),
    protocol.SetState: Handler(Role.ROOT, Session._set_state, Session._state_layout),
    protocol.HandBack: Handler(
        Role.WORKER, Session._hand_back, Session._model_layout, guard=roles.guard_hand_back
    ),
    protocol.Force: Handler(Role.ROOT, Session._force),
    protocol.Realign: Handler(Role.WORKER, Session._realign, guard=roles.guard_realign),
    protocol.SkipRound: Handler(Role.WORKER, Session._skip_round),
    protocol.GetLastPushes: Handler(Role.WORKER, Session._last_pushes),
    protocol.Membership: Handler(Role.WORKER, Session._set_member),
    protocol.ClaimId: Handler(Role.WORKER, Session._claim_id, guard=roles.guard_claim_id),
    protocol.Goodbye: Handler(Role.OBSERVER, Session._goodbye),
    protocol.Enrol: Handler(Role.WORKER, Session._enrol, guard=roles.guard_enrol),
    protocol.TakeRows: Handler(Role.WORKER, Session._take_rows, guard=roles.guard_take_rows),
    protocol.GetJobStatus: Handler(Role.OBSERVER, Session._job_status),
    protocol.ExpectRanks: Handler(Role.ROOT, Session._expect_ranks),
    protocol.GetStats: Handler(Role.OBSERVER, Session._stats),
    protocol.GetHistory: Handler(Role.OBSERVER, Session._history),
}
