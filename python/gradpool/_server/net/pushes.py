"""Turns a `Contribute` and its payload, in whatever encoding, into what a round holds."""

from collections.abc import Sequence

from ..._base import checks
from ..._base.wording import quoted
from ..._native import Tensors
from ..._protocol import messages as protocol
from ..._protocol.settings import Staleness
from ..._tensors.changes import CatchUp, MissingBaseError
from ..._tensors.rows import TableRows
from ..._update.optimizers import OptimizerMap
from ...errors import NonFiniteError, ProtocolError, TensorMismatchError
from ..coordinator import Coordinator
from ..machine.payloads import Push, PushedTensors, Staged
from ..machine.records import Contribution


def push_of(
    coordinator: Coordinator,
    sender: protocol.Hello,
    request: protocol.Contribute,
    tensors: Tensors,
    staged: Staged | None,
) -> Push:
    """What a request contributes. Its payload is read only to decode it or check its rows."""
    state = coordinator.state
    if (node := sender.node) is None:
        raise ValueError("a client without a worker_id cannot contribute")
    partial = request.parameters and request.indices is not None
    # A resend of what has been applied comes without its tensors.
    if partial and request.sequence != state.applied(sender.instance):
        raise TensorMismatchError(f"the parameters from worker {node} lack some tensors")
    if request.changes is not None:
        if not request.parameters or request.rows or request.encoding is not None:
            raise ProtocolError("only parameters can be sent as lossless changes")
        staged = _reconstruct(coordinator, node, request.changes, tensors)
        tensors = staged.tensors
    rows: Sequence[TableRows] = ()
    if request.rows:
        tensors, rows = coordinator.tables.split(request, tensors, node, state.settings)
    if request.encoding is not None:
        layout = state.initialized().layout
        decoded = coordinator.staging.take(layout, request.indices)
        request.encoding.decode(tensors, decoded.tensors)
        if staged is not None:
            staged.release()
        tensors, staged = decoded.tensors, decoded
        # An encoder never makes these, so they are refused even without check_finite.
        if (index := tensors.first_refused()) is not None:
            name = quoted(layout.names[index])
            raise NonFiniteError(f"compressed gradient {name} from worker {node} is not finite")
    policy = None
    if request.staleness is not None:
        policy = Staleness(*request.staleness, exponent=request.staleness_exponent)
    contribution = Contribution(
        node,
        kind="parameter" if request.parameters else "gradient",
        indices=tensors.indices,
        weight=None if request.weight is None else checks.number("weight", request.weight),
        optimizers=None if request.optimizer is None else OptimizerMap.decode(request.optimizer),
        push=(sender.instance, request.sequence),
        compressed=request.encoding is not None,
        sync=request.sync,
        rows=request.rows or None,
        base=request.base,
        policy=policy,
    )
    # A client makes a payload with rows afresh, so that is never borrowed.
    return contribution, PushedTensors(tensors, rows, staged is None and not rows, staged)


def _reconstruct(coordinator: Coordinator, node: int, changes: CatchUp, payload: Tensors) -> Staged:
    """The parameters of a lossless submission."""
    state = coordinator.state
    layout, worker = state.initialized().layout, state.members.by_id.get(node)
    rounds = worker.target_version if worker else 0, state.rounds.version + 1
    receiver = coordinator.submitters.receiver(node, layout, *rounds)
    decoded = coordinator.staging.take(layout, None)
    if not receiver.receive(changes, decoded.tensors, lambda _: payload):
        raise MissingBaseError(f"the server does not hold worker {node}'s last parameters")
    return decoded
