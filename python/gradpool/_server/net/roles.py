"""What the holder of a derived token may do. The root's connections never come here.

`session.HANDLERS` gives each request the least role that may make it, and names the guards below,
which look at what it holds. All that is decided before its payload is given any memory.
"""

import collections
import contextlib
import enum
import itertools
import logging
import math
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

import msgspec
from msgspec.structs import replace

from ..._protocol import messages as protocol
from ..._transport import Claims
from ..._update.optimizers import OptimizerMap
from ...errors import AuthenticationError, DuplicateUpdateError
from ..coordinator import Coordinator
from ..machine import records
from ..machine.state import ServerState

_log = logging.getLogger("gradpool.server")

# Of one holder. Each can keep a message, a payload and a version of the model in memory.
MOST_CONNECTIONS = 16
_MOST_ROWS, _FURTHEST_ROW = 1 << 30, 1 << 50  # that a worker may take at once, and skip to
_MOST_BASE_BYTES = 16 << 20  # of digests, which every checkpoint's header then holds

_LONGEST_PLAIN_REQUEST = 1 << 20
# These name tensors or rows, so they grow with the model.
_MAY_BE_LONG = "Pull", "Contribute", "CheckPush", "Enrol", "HandBack"

# How a refusal puts what a role lacks, and its remedy.
_WORDING: dict[type, tuple[str, ...]] = {
    protocol.Pull: ("read tensors", "use a worker's"),
    protocol.Contribute: ("contribute", "use a worker's"),
    protocol.Initialize: ("initialise the model", "give the server --init, or use the root token"),
    protocol.Force: ("force a round",),
    protocol.GetState: ("read the optimizer state",),
    protocol.SetState: ("replace the model or the optimizer state",),
    protocol.ExpectRanks: ("launch an elastic job",),
}


class Role(enum.IntEnum):
    """Each may do all that those before it may."""

    OBSERVER = enum.auto()
    WORKER = enum.auto()
    ROOT = enum.auto()


class Gate:
    """Admits an endpoint's derived tokens, each to a few connections. Thread-safe."""

    def __init__(self, coordinator: Coordinator, denied: Collection[int]) -> None:
        self._coordinator = coordinator
        self._denied = {coordinator.settings.check_node(n, "a denied worker") for n in denied}
        self._lock = threading.Lock()
        self._connections = collections.Counter[object]()  # only the root can add a holder

    def dismiss_denied(self) -> None:
        """Has the denied workers leave, so that no round counts them or waits for them."""
        runner, state = self._coordinator.runner, self._coordinator.state

        def step() -> None:
            for node in self._denied & state.rounds.contributors:  # before a leaving closes it
                if state.settings.deterministic:
                    runner.apply(records.Withdrawn(node))
                else:
                    _log.warning("denied worker %d's last push is already in a running sum", node)
            for node in self._denied:
                runner.apply(records.Left(node, (b"", None), runner.now()))
                runner.apply(records.Disconnected(b"", 0, node, "goodbye", runner.now()))

        runner.change(step, of_round=True)

    def check_claims(self, claims: Claims) -> None:
        """For the handshake."""
        with counted(self._coordinator, claims):
            if claims.worker_id in self._denied:
                raise AuthenticationError(f"the server was started to deny {claims.holder}")
            _check_unexpired(claims)
            if self._connections[_holder(claims)] >= MOST_CONNECTIONS:
                action = f"hold more than {MOST_CONNECTIONS} connections"
                raise _forbidden(claims, action, "close some of its clients")

    @contextlib.contextmanager
    def place_for(self, claims: Claims | None) -> Iterator[bool]:
        """Counts a connection. False if others took the last places during its handshake."""
        holder = None if claims is None else _holder(claims)
        with self._lock:
            self._connections[holder] += 1
            has_room = claims is None or self._connections[holder] <= MOST_CONNECTIONS
        try:
            yield has_room
        finally:
            with self._lock:
                self._connections[holder] -= 1


@contextlib.contextmanager
def counted(coordinator: Coordinator, claims: Claims) -> Iterator[None]:
    """Shows a refusal in `status`: in its worker's row, if the server can have that worker."""
    try:
        yield
    except AuthenticationError as error:
        node, count = claims.worker_id, coordinator.settings.num_nodes or math.inf
        if coordinator.serving.is_set():  # a standby's state is only ever the journal's
            coordinator.count_refusal(None if node is None or node >= count else node, error)
        raise


class _Tagged(msgspec.Struct, array_like=True):
    """Any message, of which the decoder builds only the name."""

    name: str


def check_length(claims: Claims, message: bytes) -> None:
    """Judges a message before it is decoded, which takes many times its bytes."""
    if len(message) <= _LONGEST_PLAIN_REQUEST:
        return
    with contextlib.suppress(msgspec.DecodeError, ValueError, RecursionError):
        name = msgspec.msgpack.decode(message, type=_Tagged).name
        if claims.worker_id is not None and name in _MAY_BE_LONG:
            return
    raise _forbidden(claims, f"send this request in over {_LONGEST_PLAIN_REQUEST >> 20} MiB")


def check_opening(claims: Claims, opening: object) -> protocol.Hello:
    """Judges a connection's first message, and returns the one to act on."""
    _check_unexpired(claims)
    if not isinstance(opening, protocol.Hello):
        raise _forbidden(claims, "join an elastic job")
    if opening.node not in (None, claims.worker_id):
        raise _forbidden(claims, f"act as worker {opening.node}", "leave out worker_id")
    # A client is known by the name that it gives itself. With another's, it could use up that
    # one's sequence numbers or end its transfers. The root's clients have 16 random bytes.
    name = b"%s:%s" % (claims.holder.encode(), opening.instance[:32].ljust(16))
    return replace(opening, instance=name)


def check_role(claims: Claims, request: protocol.Request, needed: Role) -> None:
    if not isinstance(request, protocol.Goodbye):
        _check_unexpired(claims)
    if needed > (Role.OBSERVER if claims.worker_id is None else Role.WORKER):
        unworded = f"send {type(request).__name__}", f"use a {needed.name.lower()} token"
        raise _forbidden(claims, *_WORDING.get(type(request), unworded))
    if pull := protocol.pull_of(request):  # or it would be given versions from after its expiry
        pull.wait = min(pull.wait, claims.seconds_left)


def _check_unexpired(claims: Claims) -> None:
    if claims.seconds_left <= 0:
        raise AuthenticationError(f"{claims.holder}'s token has expired; derive a new one")


def _forbidden(claims: Claims, action: str, remedy: str = "use the root token") -> Exception:
    return AuthenticationError(f"{claims.holder}'s token cannot {action}; {remedy}")


def _holder(claims: Claims) -> object:
    """All of one worker's tokens count together, and each observer's alone."""
    return claims if claims.worker_id is None else claims.worker_id


# Guards. Each is called under the lock, and may narrow its request. It raises to refuse that, and
# returns a reply if the request would have no effect, since honest clients make those routinely.

Guard: TypeAlias = Callable[[ServerState, Claims, Any], protocol.Reply | None]


def guard_push(state: ServerState, claims: Claims, push: protocol.Contribute) -> None:
    guard_trial(state, claims, push)
    rounds, settings, node = state.rounds, state.settings, claims.worker_id
    if push.base is not None and push.base > rounds.version:
        action = f"claim base version {push.base}, while the server is at {rounds.version}"
        raise _forbidden(claims, action, "pull, then go on")
    _limit_weight(state, claims, push)
    known = state.job.row_skips
    if any(known.get(each.tensor, each.skip) != each.skip for each in push.rows or ()):
        raise _forbidden(claims, "cut a table's rows otherwise than earlier rounds did")
    if push.sync is not None or state.any_synced:
        _check_sync(state, claims, push.sync)
    # It could outvote the others, or fill the server's memory while the round waits for them.
    once = settings.repeats and (settings.averaging.replaces_mean or settings.quorum is None)
    if once and node in rounds.contributors:
        raise DuplicateUpdateError(
            f"worker {node} has already contributed, which its token allows once a round"
        )


def guard_trial(
    state: ServerState, claims: Claims, push: protocol.Contribute | protocol.CheckPush
) -> None:
    """A push's kind and its optimizer would decide for the whole round."""
    model = state.initialized()
    if push.optimizer is not None:
        own, brought = model.optimizers_for(()), OptimizerMap.decode(push.optimizer)
        if own is None or not own.steps_like(brought, model.layout):
            remedy = "set it on the server (--optimizer), and give the worker none"
            raise _forbidden(claims, "bring an optimizer other than the server's", remedy)
    kind = "parameter" if push.parameters else "gradient"
    # Also while a round is open, since that may have closed when the payload is in.
    usual = next((first.kind for first, _ in state.rounds.pending.values()), state.job.kind)
    if state.rounds.quorum != 1 and usual not in (None, kind):
        raise _forbidden(claims, f"send {kind}s to a job whose rounds hold {usual}s")


def _check_sync(state: ServerState, claims: Claims, note: protocol.SyncNote | None) -> None:
    """The others are held to the way that a round's first push is cut and weighed."""
    rounds, rows = state.rounds, state.members.by_id.values()
    latest = itertools.chain(
        (first.sync for first, _ in rounds.pending.values()),
        (row.last_sync for row in rows if row.target_version == rounds.version > 0),
    )
    if _manner(note) != _manner(next(latest, note)):
        action = "change the job's fragments=, or whether its steps have a weight="
        raise _forbidden(claims, action, "sync as the last round did, or use the root token")


def _manner(note: protocol.SyncNote | None) -> object:
    turn = note and note.turn
    return turn and (turn.plan, turn.count), bool(note and note.weighted)


def _limit_weight(state: ServerState, claims: Claims, push: protocol.Contribute) -> None:
    """A token without a weight has the server's, if the server gives its nodes weights."""
    rows, most = state.members.by_id, claims.max_weight
    usual = rows[claims.worker_id].weight if claims.worker_id in rows else 1.0
    if push.weight is None and most is not None and usual > most:
        push.weight = most
    weight = (usual if push.weight is None else push.weight) * (push.sync.share if push.sync else 1)
    if most is None and weight > usual:
        most = usual if any(row.weight != 1 for row in rows.values()) else math.inf
    if most is not None and weight > most:
        action = f"contribute a weight of {weight:g}, which is above its {most:g}"
        raise _forbidden(claims, action, "derive one with a greater --max-weight")


def guard_hand_back(state: ServerState, claims: Claims, offer: protocol.HandBack) -> protocol.Reply:
    if offer.position.is_beyond(state.rounds.version, state.job.steps):
        remedy = "resume the server from its newest checkpoint, or use the root token"
        raise _forbidden(claims, "replace the server's model with its own newer one", remedy)
    return protocol.Done(False)


def guard_realign(state: ServerState, claims: Claims, _: object) -> protocol.Reply | None:
    """A shard cannot verify what another has seen, so it closes short only where that is harmless.

    A worker gains nothing from a mean that half the members are in, at most every other round.
    """
    rounds, rows = state.rounds, state.members.by_id
    if state.initialized().shard is None:
        raise _forbidden(claims, "force a round")
    missing = rounds.waiting_for()
    in_last_round = all(n in rows and rows[n].target_version == rounds.version for n in missing)
    harmless = in_last_round and len(missing) <= len(rounds.pending)
    return None if harmless and not state.settings.averaging.replaces_mean else protocol.Done()


def guard_claim_id(state: ServerState, claims: Claims, _: object) -> protocol.Reply:
    assert claims.worker_id is not None
    return protocol.Claimed(claims.worker_id)


def guard_take_rows(state: ServerState, claims: Claims, request: protocol.TakeRows) -> None:
    """One worker must not use up the count, and so stop the others' loaders."""
    request.at_least = min(request.at_least, max(state.job.rows, _FURTHEST_ROW))
    if request.count > _MOST_ROWS:
        raise _forbidden(claims, f"take more than {_MOST_ROWS} rows at once")


def guard_enrol(state: ServerState, claims: Claims, request: protocol.Enrol) -> None:
    """Later workers are held to what is recorded, so a worker adds to it only at a job's start."""
    job, has_begun = state.job, state.rounds.version > 0
    if request.began:
        raise _forbidden(claims, "say what model the job began with")
    if has_begun or job.began:
        request.base = {name: request.base[name] for name in request.base.keys() & job.began.keys()}
    elif (model := state.model) is not None:  # a base is what the server does not hold
        served = {spec.name for spec in (model.shard or model.layout).specs}
        request.base = {name: each for name, each in request.base.items() if name not in served}
    if len(msgspec.json.encode(request.base)) > _MOST_BASE_BYTES:
        raise _forbidden(claims, f"describe a base model in over {_MOST_BASE_BYTES >> 20} MiB")
    if has_begun and not job.name:
        request.name = ""
