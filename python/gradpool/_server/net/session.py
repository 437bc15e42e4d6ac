"""The one request handler, which local, shared-memory and TCP clients all reach."""

import logging
from collections.abc import Callable, Sequence

from ..._base import checks
from ..._base.wording import quoted
from ..._native import Tensors
from ..._protocol import messages as protocol
from ..._protocol.messages import Reply, Request
from ..._protocol.settings import Staleness
from ..._tensors.layout import Indices, Layout, Spec
from ..._tensors.rows import TableRows
from ..._transport import Broken, Cancelled
from ..._update.optimizers import OptimizerMap
from ..._update.state import join_state, split_state, state_layout
from ...errors import GradpoolError, NonFiniteError, ProtocolError, TensorMismatchError
from ..contribution import Contribution
from ..coordinator import Coordinator
from ..progress import last_sync_of_others, plan_of
from ..report import _stats, report
from ..staging import Staged

_log = logging.getLogger("gradpool.server")

Answer = tuple[Reply, Tensors | None]  # with the reply's payload


class Session:
    """One connection's requests, handled on one thread at a time.

    `check_caller` is called during waits. It raises Broken or Cancelled if the client has gone, and
    says how soon to ask again. `tell_caller` is given the news of a wait that has become long.
    """

    def __init__(
        self,
        coordinator: Coordinator,
        hello: protocol.Hello,
        check_caller: Callable[[], float],
        tell_caller: Callable[[str], None] = lambda news: None,
    ) -> None:
        self._coordinator = coordinator
        self._caller = check_caller, tell_caller
        self._was_optional = coordinator.members.is_optional(hello.node)
        self._connection = coordinator.members.connect(hello)
        self._encoded: Staged | None = None  # the payload of the last compressed pull
        self.traffic = self._connection.traffic
        worker = None if hello.node is None else coordinator.state.workers.by_id.get(hello.node)
        succeeds = worker and worker.last_push and worker.last_push[0] != hello.instance
        self.welcome = protocol.Welcome(
            coordinator.run,
            coordinator.settings.plain(),
            self._connection.client.applied,
            coordinator.state.rounds.version,
            worker.compressed_pushes if worker and succeeds else 0,
        )
        coordinator.sync()

    def close(self, dropped: bool) -> None:
        self._coordinator.arbiter.stop_expecting(self._connection)
        self._coordinator.members.disconnect(self._connection, dropped)

    def abandon(self) -> None:
        """Closes as dropped, a little later. Takes no lock, so a finalizer may call it."""
        self._coordinator.members.abandon(self._connection)

    def payload_layout(self, request: Request) -> tuple[Layout, Indices] | None:
        """Which tensors come with a request."""
        if isinstance(request, protocol.Contribute):
            layout = self._coordinator.initialized().layout
            if request.rows:
                return self._coordinator.initialized().tables.push_layout(request), None
            if request.encoding is None:
                return layout, request.indices
            return request.encoding.payload_layout(layout, request.indices), None
        if isinstance(request, protocol.Initialize):
            return Layout(request.specs), None
        if isinstance(request, protocol.HandBack):
            return self._coordinator.initialized().layout, None
        if isinstance(request, protocol.SetState):
            layout = self._coordinator.initialized().layout
            return state_layout(layout, request.records, after_model=True), None
        return None

    def handle(self, request: Request, payload: Tensors | Staged | None) -> Answer:
        """Answers a request. A staged payload is handed over; any other is only lent.

        If a journal has failed, no answer would be true, and this raises `JournalFailedError`.
        """
        tensors = payload.tensors if isinstance(payload, Staged) else payload
        if tensors is not None:
            self.traffic.received += tensors.nbytes
        try:
            if isinstance(request, protocol.Contribute):
                assert tensors is not None
                staged = payload if isinstance(payload, Staged) else None
                answer = self._contribute(request, tensors, staged)
            elif isinstance(request, protocol.Pull):
                answer = self._pull(request)
            else:
                answer = self._administer(request, tensors)
        except (Broken, Cancelled):
            raise
        except Exception as error:
            return self._failure(error), None
        # After the answer is made, so that it shows nothing that a power cut could take back.
        if (journal := self._coordinator.state.journal) is not None:
            journal.sync()
        if answer[1] is not None:
            self.traffic.sent += answer[1].nbytes
        return answer

    def refuse(self, request: Request, error: Exception) -> Reply:
        """The reply to a request whose payload could not be taken."""
        # Shared memory that cannot be attached is no refusal: the tensors then come by socket.
        if isinstance(request, protocol.Contribute) and not isinstance(error, OSError):
            self._count_refusal(request, error)
        return self._failure(error)

    def _count_refusal(self, request: protocol.Contribute, error: Exception) -> None:
        connection = self._connection
        self._coordinator.count_refusal(
            connection.node, error, request.weight, request.base, (connection, request.sequence)
        )

    def _failure(self, error: Exception) -> Reply:
        if not isinstance(error, GradpoolError | ValueError | TypeError | MemoryError | OSError):
            _log.error("a request failed unexpectedly", exc_info=error)
        failure = protocol.Failure.of(error, self._connection.client.applied)
        self._coordinator.sync()
        return failure

    def _contribute(
        self, request: protocol.Contribute, tensors: Tensors, staged: Staged | None
    ) -> Answer:
        coordinator, pull = self._coordinator, request.pull
        contribution = None
        # A sender that stays for the round's result lends its tensors, which saves copying them.
        waits = pull is not None and not coordinator.settings.repeats
        numbered = self._connection, request.sequence
        try:
            try:
                if request.encoding is None:
                    contribution = self.contribution_of(request, tensors, staged)
                    accepted = coordinator.contribute(
                        contribution, numbered, checked=request.checked, lent=waits
                    )
                else:
                    with coordinator.initialized().pending.decoding:
                        contribution = self.contribution_of(request, tensors, staged)
                        accepted = coordinator.contribute(
                            contribution, numbered, checked=True, lent=waits
                        )
            except Exception as error:
                self._count_refusal(request, error)
                raise
            if pull is None:
                return accepted, None
            pull.min_version = accepted.holding if waits else accepted.version
            return self._pull(pull)
        finally:
            if contribution is not None and waits:
                coordinator.end_loan(contribution)

    def contribution_of(
        self, request: protocol.Contribute, tensors: Tensors, staged: Staged | None
    ) -> Contribution:
        """What a request contributes. Its payload is read only to decode it or check its rows."""
        node = self._connection.node
        if node is None:
            raise ValueError("a client without a worker_id cannot contribute")
        resent = request.sequence == self._connection.client.applied  # and so without its tensors
        if request.parameters and request.indices is not None and not resent:
            raise TensorMismatchError(f"the parameters from worker {node} lack some tensors")
        rows: Sequence[TableRows] = ()
        if request.rows:
            tables = self._coordinator.initialized().tables
            tensors, rows = tables.split(request, tensors, node, self._coordinator.settings)
        if request.encoding is not None:
            layout = self._coordinator.initialized().layout
            decoded = self._coordinator.staging.take(layout, request.indices)
            request.encoding.decode(tensors, decoded.tensors)
            if staged is not None:
                staged.release()
            tensors, staged = decoded.tensors, decoded
            # An encoder never makes these, so they are refused even without check_finite.
            if (index := tensors.first_refused()) is not None:
                name = quoted(layout.names[index])
                raise NonFiniteError(f"compressed gradient {name} from worker {node} is not finite")
        return Contribution(
            node,
            "parameter" if request.parameters else "gradient",
            tensors,
            None if request.weight is None else checks.number("weight", request.weight),
            request.base,
            None if request.optimizer is None else OptimizerMap.decode(request.optimizer),
            None
            if request.staleness is None
            else Staleness(*request.staleness, exponent=request.staleness_exponent),
            (self._connection.client.instance, request.sequence),
            request.encoding is not None,
            borrowed=staged is None and not rows,  # a client makes a payload with rows afresh
            rows=rows,
            staged=staged,
            sync=request.sync,
        )

    def _pull(self, request: protocol.Pull) -> Answer:
        coordinator, version, node = self._coordinator, request.min_version, self._connection.node
        worker = None if node is None else coordinator.state.workers.by_id.get(node)
        if version is None:
            coordinator.initialized()
            version = 0 if worker is None or coordinator.settings.repeats else worker.target_version
        if lacking := coordinator.closer.wait_for(
            version, request.wait, *self._caller, request.waited
        ):
            return protocol.NotYet(lacking), None
        coordinator.setup.complete = True  # even if the initialiser died before it said so
        model = coordinator.initialized()
        self.traffic.pulls += 1
        weights = worker.last_weights if worker else None
        if request.rows is not None:
            version, rows = model.tables.take(model.store, request.rows)
            return protocol.Parameters(version, None, weights), rows
        if request.encoding is not None and request.encoding.pulls_changes:
            version, catch_up, payload = coordinator.pull_changes(
                request.encoding, request.held, request.indices
            )
            return protocol.Parameters(version, None, weights, catch_up), payload
        pinned = model.store.pin(request.indices)
        reply = protocol.Parameters(pinned.version, None, weights)
        if request.encoding is None:
            return reply, pinned
        layout = request.encoding.payload_layout(model.layout, request.indices)
        self._encoded = None
        self._encoded = encoded = coordinator.staging.take(layout, None)
        request.encoding.encode(pinned, encoded.tensors)
        return reply, encoded.tensors

    def finish(self) -> None:
        """The last answer's payload has been delivered."""
        self._encoded = None

    def _job_status(self) -> protocol.JobStatus:
        state, node = self._coordinator.state, self._connection.node
        pending = state.rounds.pending.values()
        other = last_sync_of_others(node, pending, state.workers, state.clients)
        plan = state.progress.plan if other is None else plan_of(other[1])
        stats = _stats(self._coordinator)
        states = {each.worker_id: each.state for each in stats.workers}
        gone = {each for each in states if states[each] in ("left", "lost")}
        return protocol.JobStatus(
            state.rounds.version,
            state.progress.steps,
            plan,
            other is not None,
            state.progress.due if plan == state.progress.plan else 0,
            self._was_optional,
            node is not None and not state.clients.owns_node(self._connection),
            stats.active_workers,
            min((states.keys() | stats.waiting_for) - gone, default=None),
            bool(pending) and node in stats.waiting_for,
            any(states.get(each) == "lost" for each in stats.waiting_for),
        )

    def _administer(self, request: Request, tensors: Tensors | None) -> Answer:
        coordinator, connection = self._coordinator, self._connection
        match request:
            case protocol.Describe(wait):
                if wait is not None and (
                    lacking := coordinator.closer.wait_for(0, wait, *self._caller)
                ):
                    return protocol.NotYet(lacking), None
                coordinator.closer.tick(may_run_rule=False)
                if (model := coordinator.state.model) is None:
                    return protocol.Description(None), None
                return protocol.Description(
                    list(model.layout.specs),
                    model.store.version,
                    model.first_version,
                    model.shard,
                    coordinator.setup.progress(),
                    coordinator.state.progress.lineages,
                    coordinator.resumed,
                ), None
            case protocol.CompleteSetup():
                coordinator.setup.complete = coordinator.state.model is not None
            case protocol.Initialize(sequence, specs, shard, replaces):
                layout, values = _rebound(specs, tensors)
                _check_place(layout, shard)
                numbered = connection, sequence
                created = coordinator.initialize(layout, values, shard, numbered, replaces)
                return protocol.Done(created), None
            case protocol.CheckPush(parameters, indices, optimizer):
                kind: protocol.Kind = "parameter" if parameters else "gradient"
                optimizers = None if optimizer is None else OptimizerMap.decode(optimizer)
                trial = Contribution(
                    connection.node or 0, kind, None, optimizers=optimizers, indices=indices
                )
                check, rounds = coordinator.initialized().check, coordinator.state.rounds
                coordinator.read(lambda: check(trial, rounds.pending.values()))
            case protocol.NoteRefusal():
                coordinator.count_refusal(connection.node, "its client found it malformed")
            case protocol.Force(sequence):
                coordinator.force((connection, sequence))
            case protocol.Membership(member):
                coordinator.members.set_member(connection, member)
            case protocol.Realign(marks):
                coordinator.realign(marks)
            case protocol.GetStats():
                return protocol.Stats(report(coordinator)), None
            case protocol.GetChanges(since):
                written = coordinator.read(coordinator.initialized().writes.written_since, since)
                return protocol.Changes(written), None
            case protocol.GetJobStatus():
                coordinator.closer.tick(may_run_rule=False)
                return coordinator.read(self._job_status), None
            case protocol.ClaimId():
                return protocol.Claimed(
                    coordinator.members.claim_id(connection.client.instance, request.preferred)
                ), None
            case protocol.SkipRound():
                coordinator.members.excuse(connection)
            case protocol.GetWeights():
                coordinator.closer.tick(may_run_rule=False)
                node = connection.node
                worker = None if node is None else coordinator.state.workers.by_id.get(node)
                return protocol.Weighed(worker.last_weights if worker else None), None
            case protocol.GetLastPushes():
                return protocol.LastPushes(
                    coordinator.read(coordinator.state.workers.last_pushes)
                ), None
            case protocol.GetState():
                model = coordinator.initialized()
                records, arrays = split_state(coordinator.read(lambda: model.stepper.export()))
                return protocol.SavedState(records), state_layout(model.layout, records).read(
                    arrays, "{}"
                )
            case protocol.SetState(sequence, records):
                assert tensors is not None
                layout, arrays = coordinator.initialized().layout, tensors.arrays()
                values = layout.read(arrays[: len(layout)], "parameter {}")
                state = join_state(records, arrays[len(layout) :])
                return protocol.Done(
                    coordinator.restore(values, state, (connection, sequence))
                ), None
            case protocol.HandBack(sequence):
                assert tensors is not None
                values = coordinator.initialized().layout.read(tensors.arrays(), "parameter {}")
                taken = coordinator.hand_back(request, values, (connection, sequence))
                return protocol.Done(taken), None
            case protocol.Enrol():
                return coordinator.enrol(request), None
            case protocol.ExpectRanks(count, first):
                coordinator.arbiter.expect(count, first, connection)
            case protocol.Goodbye():
                self.close(dropped=False)
            case _:
                raise ProtocolError(f"unexpected {type(request).__name__}")
        return protocol.Done(), None


def _check_place(layout: Layout, shard: protocol.Shard | None) -> None:
    """Every later client is given these, so ones that it could not use must not be kept."""
    if not (layout if shard is None else Layout(shard.specs)):
        raise ValueError("a model needs at least one tensor")


def _rebound(specs: list[Spec], tensors: Tensors | None) -> tuple[Layout, Tensors]:
    """A layout of the server's own, and a request's tensors as tensors of it."""
    assert tensors is not None
    layout = Layout(specs)
    return layout, layout.read(tensors.arrays(), "tensor {}")
