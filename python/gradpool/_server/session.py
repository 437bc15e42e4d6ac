"""The one request handler, which local, shared-memory and TCP clients all reach."""

import contextlib
import logging
from collections.abc import Callable

from .._base import checks
from .._base.wording import quoted
from .._native import Tensors
from .._protocol import messages as protocol
from .._protocol.messages import Reply, Request
from .._protocol.settings import Staleness
from .._tensors.layout import Indices, Layout, Spec
from .._transport import Broken, Cancelled
from .._update.optimizers import OptimizerMap
from .._update.state import join_state, split_state, state_layout
from ..errors import GradpoolError, NonFiniteError, ProtocolError, TensorMismatchError
from .contribution import Contribution
from .coordinator import Coordinator
from .report import report
from .staging import Staged

_log = logging.getLogger("gradpool.server")
_AT_ONCE = contextlib.nullcontext()

Answer = tuple[Reply, Tensors | None]  # with the reply's payload


class Session:
    """One connection's requests, handled on one thread at a time.

    `check_caller` is called during waits. It raises Broken or Cancelled if the client has gone, and
    says how soon to ask again.
    """

    def __init__(
        self, coordinator: Coordinator, hello: protocol.Hello, check_caller: Callable[[], float]
    ) -> None:
        self._coordinator = coordinator
        self._check_caller = check_caller
        self._seat = coordinator.connect(hello)
        self._encoded: Staged | None = None  # the payload of the last compressed pull
        self.traffic = self._seat.traffic
        self.welcome = protocol.Welcome(
            coordinator.run, coordinator.settings.plain(), self._seat.client.applied
        )

    def close(self, dropped: bool) -> None:
        self._coordinator.disconnect(self._seat, dropped)

    def abandon(self) -> None:
        """Closes as dropped, a little later. Takes no lock, so a finalizer may call it."""
        self._coordinator.abandoned.append(self._seat)

    def payload_layout(self, request: Request) -> tuple[Layout, Indices] | None:
        """Which tensors come with a request."""
        if isinstance(request, protocol.Contribute):
            layout = self._coordinator.initialized().layout
            if request.encoding is None:
                return layout, request.indices
            return request.encoding.payload_layout(layout, request.indices), None
        if isinstance(request, protocol.Initialize):
            return Layout(request.specs), None
        if isinstance(request, protocol.SetState):
            layout = self._coordinator.initialized().layout
            return state_layout(layout, request.records, after_model=True), None
        return None

    def handle(self, request: Request, payload: Tensors | Staged | None) -> Answer:
        """Answers a request. A staged payload is handed over; any other is only lent."""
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
        """Once for each push: not for a resend, nor for what a replaced connection still brings."""
        seat, client = self._seat, self._seat.client
        if client.seat is seat and request.sequence not in (client.refused, client.applied):
            client.refused = request.sequence
            self._coordinator.count_refusal(seat.node, error)

    def _failure(self, error: Exception) -> Reply:
        if not isinstance(error, GradpoolError | ValueError | TypeError | MemoryError | OSError):
            _log.error("a request failed unexpectedly", exc_info=error)
        return protocol.Failure.of(error, self._seat.client.applied)

    def _contribute(
        self, request: protocol.Contribute, tensors: Tensors, staged: Staged | None
    ) -> Answer:
        coordinator, pull = self._coordinator, request.pull
        contribution = None
        # A running sum promises memory that does not grow with the nodes that push at once.
        queues = request.encoding is not None and not coordinator.settings.deterministic
        try:
            try:
                with coordinator.decoding if queues else _AT_ONCE:
                    contribution = self._contribution(request, tensors, staged)
                    accepted = coordinator.contribute(
                        contribution, self._seat, checked=request.checked, waits=pull is not None
                    )
            except Exception as error:
                self._count_refusal(request, error)
                raise
            if pull is None:
                return accepted, None
            pull.min_version = accepted.holding
            return self._pull(pull)
        finally:
            if contribution is not None:
                coordinator.end_loan(contribution)

    def _contribution(
        self, request: protocol.Contribute, tensors: Tensors, staged: Staged | None
    ) -> Contribution:
        node, layout = self._seat.node, self._coordinator.initialized().layout
        if node is None:
            raise ValueError("a client without a worker_id cannot contribute")
        resent = request.sequence == self._seat.client.applied  # and so without its tensors
        if request.parameters and request.indices is not None and not resent:
            raise TensorMismatchError(f"the parameters from worker {node} lack some tensors")
        if request.encoding is not None:
            decoded = self._coordinator.staging.take(layout, request.indices)
            request.encoding.decode(tensors, decoded.tensors)
            if staged is not None:
                staged.release()
            tensors, staged = decoded.tensors, decoded
            # An encoder never makes these, so they are refused even without check_finite.
            if (index := tensors.first_refused()) is not None:
                name = quoted(layout.names[index])
                raise NonFiniteError(f"compressed gradient {name} from worker {node} is not finite")
            request.checked = True
        return Contribution(
            node,
            request.parameters,
            tensors,
            None if request.weight is None else checks.number("weight", request.weight),
            request.base,
            None if request.optimizer is None else OptimizerMap.decode(request.optimizer),
            None if request.staleness is None else Staleness(*request.staleness),
            (self._seat.client.instance, request.sequence),
            borrowed=staged is None,
            staged=staged,
        )

    def _pull(self, request: protocol.Pull) -> Answer:
        coordinator, version = self._coordinator, request.min_version
        if version is None:
            coordinator.initialized()
            node = self._seat.node
            version = 0 if node is None else coordinator.roster.nodes[node].holding
        if lacking := coordinator.wait_for(version, request.wait, self._check_caller):
            return protocol.NotYet(lacking), None
        model = coordinator.initialized()
        pinned = model.store.pin(request.indices)
        self.traffic.pulls += 1
        if request.encoding is None:
            return protocol.Parameters(pinned.version), pinned
        layout = request.encoding.payload_layout(model.layout, request.indices)
        self._encoded = None
        self._encoded = encoded = coordinator.staging.take(layout, None)
        request.encoding.encode(pinned, encoded.tensors)
        return protocol.Parameters(pinned.version), encoded.tensors

    def finish(self) -> None:
        """The last answer's payload has been delivered."""
        self._encoded = None

    def _administer(self, request: Request, tensors: Tensors | None) -> Answer:
        coordinator, seat = self._coordinator, self._seat
        match request:
            case protocol.Describe(wait):
                if wait is not None and (
                    lacking := coordinator.wait_for(0, wait, self._check_caller)
                ):
                    return protocol.NotYet(lacking), None
                coordinator.tick()
                if (model := coordinator.model) is None:
                    return protocol.Description(None), None
                specs, version = list(model.layout.specs), model.store.version
                return protocol.Description(specs, version, model.first_version, model.shard), None
            case protocol.Initialize(sequence, specs, shard):
                layout, values = _rebound(specs, tensors)
                _check_place(layout, shard)
                created = coordinator.initialize(layout, values, shard, (seat, sequence))
                return protocol.Done(created), None
            case protocol.Vet(parameters, indices, optimizer):
                groups = None if optimizer is None else OptimizerMap.decode(optimizer)
                trial = Contribution(
                    seat.node or 0, parameters, None, groups=groups, indices=indices
                )
                with coordinator.lock:
                    coordinator.initialized().check(trial, coordinator.rounds.pending)
            case protocol.NoteRefusal():
                coordinator.count_refusal(seat.node, "its client found it malformed")
            case protocol.Force(sequence):
                coordinator.force((seat, sequence))
            case protocol.Membership(member):
                coordinator.set_member(seat, member)
            case protocol.Realign(marks):
                coordinator.realign(marks)
            case protocol.GetStats():
                return protocol.Stats(report(coordinator)), None
            case protocol.GetMarks():
                with coordinator.lock:
                    nodes = coordinator.roster.nodes.items()
                    return protocol.Marks({k: node.mark for k, node in nodes if node.mark}), None
            case protocol.GetState():
                model = coordinator.initialized()
                with coordinator.lock:
                    records, arrays = split_state(model.stepper.export())
                return protocol.SavedState(records), state_layout(model.layout, records).read(
                    arrays, "{}"
                )
            case protocol.SetState(sequence, records):
                assert tensors is not None
                layout, arrays = coordinator.initialized().layout, tensors.arrays()
                values = layout.read(arrays[: len(layout)], "parameter {}")
                state = join_state(records, arrays[len(layout) :])
                return protocol.Done(coordinator.restore(values, state, seat, sequence)), None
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
