"""A function for each request. It returns the record of what is to happen, or None if nothing is.

None changes the state, and a refusal is an exception. `request` is a client and the sequence number
that it gave the request, or None for a method call, which is never sent twice.
"""

import itertools
from collections.abc import Container
from typing import TypeVar

from msgspec.structs import replace

from ..._base import checks
from ..._protocol.messages import Hello, PushId, Shard, tensor_label
from ..._tensors.layout import Indices, Spec
from ...errors import DuplicateUpdateError, GradpoolError, StaleUpdateError
from . import job, records
from .members import KEPT, Worker
from .records import Contribution, Receipt
from .state import ServerState

# After a restart, a worker has this long to reconnect before its `lost_after` begins, and twice its
# usual time between contributions: it notices the restart only at its next call.
_RECONNECT_SECONDS = 15.0
_RESERVED_SECONDS = 60.0  # for a worker to connect under the id that it was given
_REMEMBERED_CLIENTS = 65536  # that vanished without a goodbye, and might yet resend
_LONGEST_REASON = 500

_Outcome = TypeVar("_Outcome")

OVERTAKEN = "this request came after a later one from the same client"


def earlier_outcome(state: ServerState, request: PushId, kind: type[_Outcome]) -> _Outcome | None:
    """The outcome, of this type, of a request that has taken effect already. None if it is new."""
    client = state.clients.get(request[0])
    if client is None or request[1] > client.applied:
        return None
    if request[1] == client.applied and isinstance(client.outcome, kind):
        return client.outcome
    raise GradpoolError(OVERTAKEN)


# The model


def initialize(
    state: ServerState,
    tensors: list[Spec],
    shard: Shard | None,
    request: PushId | None,
    may_replace: bool,
) -> records.Initialized | records.Restored | None:
    """The first model wins, unless it is a shard's whose initialiser died half way."""
    receipt = request and Receipt(*request, True)
    if state.model is None:
        return records.Initialized(tensors, shard, receipt)
    if may_replace and list(state.model.layout.specs) == tensors:
        return records.Restored([], shard, receipt)
    return None


def restore(state: ServerState, request: PushId | None) -> records.Restored | None:
    """The parameters and the optimizer state can be replaced until a round has begun."""
    state.initialized()
    if state.rounds.version or state.rounds.pending:
        return None
    return records.Restored([], None, request and Receipt(*request, True))


def start_delta_pulls(
    state: ServerState, kind: str, indices: Indices
) -> records.DeltaPullsStarted | None:
    new = state.initialized().rounded.unfollowed(kind, indices)
    return records.DeltaPullsStarted(kind, new) if new else None


# Rounds


def push(
    state: ServerState, now: float, new: Contribution, non_finite: int | None = None
) -> records.Contributed | records.RoundClosed:
    """Accepts a contribution. `non_finite` is the first of its tensors that has a NaN, if any."""
    model, rounds, node = state.model or state.initialized(), state.rounds, new.node
    worker = state.members.by_id.get(node)
    if new.push is not None and not (worker and worker.owner and worker.owner[0] == new.push[0]):
        raise GradpoolError(
            f"a newer client has taken over worker id {node}; give each worker its own id"
        )
    if non_finite is not None:
        raise model.layout.non_finite(non_finite, tensor_label(new.kind, node))
    if node in rounds.contributors and not state.settings.repeats:
        raise DuplicateUpdateError(
            f"worker {node} has already contributed: {rounds.describe()}; pull first"
        )
    if new.kind == "parameter" and state.job.publisher not in (None, node):
        job.check_second_publisher(state, node)
    if new.base is not None and new.base < state.job.replaced_at:
        raise StaleUpdateError(
            f"worker {node} computed on version {new.base}, which another worker's newer model "
            "has since replaced; pull, then go on"
        )
    if new.sync is not None or state.any_synced:
        job.check_turn(state, now, new)
    new = weighed(state, new, worker)
    model.check(new)

    target, closes = rounds.version + 1, rounds.complete(now, node)
    receipt = new.push and Receipt(*new.push, (target, closes, target - (not closes)))
    if closes:
        return records.RoundClosed(target, new, 0, now, receipt)
    return records.Contributed(new, now, receipt)


def weighed(state: ServerState, new: Contribution, worker: Worker | None) -> Contribution:
    """A contribution with its number, weight, staleness and damping. Raises if it is too stale."""
    weight = new.weight
    if weight is None:
        weight = 1.0 if worker is None else worker.weight
    if new.sync is not None:
        weight = checks.number("a push's weight", weight * new.sync.share)
    staleness, damping = 0, 1.0
    if new.base is None:
        if state.settings.staleness.limit is not None:
            raise StaleUpdateError(
                f"worker {new.node} gave no base version, which a server with a staleness limit "
                "needs; pull first, or pass base_version="
            )
    elif new.base != state.rounds.version:
        staleness, damping = _lateness(state, new, new.base)
    number = 1 if worker is None else worker.updates + 1
    return replace(new, number=number, weight=weight, staleness=staleness, damping=damping)


def _lateness(state: ServerState, new: Contribution, base: int) -> tuple[int, float]:
    """The staleness and the damping. A push's own policy can only tighten the server's limit."""
    policy = state.settings.staleness
    limit, factor, exponent = policy.limit, policy.factor, policy.exponent
    if (own := new.policy) is not None:
        factor, exponent = own.factor, own.exponent or exponent
        if own.limit is not None and (limit is None or own.limit < limit):
            limit = own.limit
    staleness = state.initialized().writes.rounds_since(base, new.held())
    if staleness < 0 or (limit is not None and staleness > limit):
        fault = "is in the future" if staleness < 0 else f"is past the staleness limit of {limit}"
        raise StaleUpdateError(
            f"worker {new.node} computed on version {base}, which {fault}: the server is "
            f"at version {state.rounds.version}; pull, then go on"
        )
    return staleness, factor**staleness * (1.0 + staleness) ** -exponent


def count_refusal(
    state: ServerState, now: float, node: int | None, reason: str, request: PushId | None
) -> records.Refused | None:
    """A push counts as refused once, however often it is sent, and not if it was accepted."""
    client = request and state.clients.get(request[0])
    if request and client and request[1] in (client.refused, client.applied):
        return None
    # A file name can bring lone surrogates, which MessagePack cannot hold.
    text = reason[:_LONGEST_REASON].encode(errors="replace").decode()
    return records.Refused(node, state.counters.rejected + 1, text, now, request)


def overdue(state: ServerState, now: float) -> list[records.Lost]:
    """The members whose `lost_after` has run out. Apply these before asking `close_if_complete`."""
    return [records.Lost(node, now) for node, at in state.members.deadlines.items() if at <= now]


def close_if_complete(state: ServerState, now: float) -> records.RoundClosed | None:
    """A round can be completed by a timeout, or by a member's going, as well as by a push."""
    return _close(state, now, None) if state.rounds.complete(now) else None


def force(
    state: ServerState, now: float, request: PushId | None
) -> records.RoundClosed | records.Answered | None:
    """Closes the round with what it has."""
    receipt = request and Receipt(*request, True)
    return _close(state, now, receipt) or (records.Answered(receipt) if receipt else None)


def realign(
    state: ServerState, now: float, pushes: dict[int, PushId]
) -> records.RoundClosed | None:
    """Closes the round short if every node that it lacks last sent its push in `pushes`.

    Those pushes closed this round on another shard, but fell into an earlier one here.
    """
    missing, workers = state.rounds.waiting_for(), state.members.by_id
    delivered = all(
        n in pushes and n in workers and workers[n].last_push == pushes[n] for n in missing
    )
    is_shardable = state.settings.averaging.kind != "custom"
    return _close(state, now, None) if missing and delivered and is_shardable else None


def skip_round(state: ServerState, asker: Hello) -> records.Excused | None:
    """Lets a round that has begun close without a node whose push was refused or went astray."""
    rounds, node = state.rounds, asker.node
    if node is None or not state.members.owned_by(node, asker.instance):
        return None
    return records.Excused(node) if rounds.pending and node not in rounds.contributors else None


def _close(state: ServerState, now: float, receipt: Receipt | None) -> records.RoundClosed | None:
    rounds = state.rounds
    return (
        records.RoundClosed(rounds.version + 1, None, 0, now, receipt) if rounds.pending else None
    )


# Nodes and their clients


def connect(state: ServerState, now: float, hello: Hello) -> records.Joined | records.Left | None:
    """A new client takes its id over. One that returns has it only if nobody has since.

    After a restart, only their clocks tell which of two returning clients is the newer.
    """
    if (node := hello.node) is None:
        return None
    worker = state.members.by_id.get(node) or Worker()
    owner = worker.owner
    if hello.run is None:
        owner = hello.instance, None
    elif owner is None or owner[0] != hello.instance:
        if owner is not None and (owner[1] is None or owner[1] >= hello.created):
            return None
        owner = hello.instance, hello.created
    # A client that has left is a member again only if it has contributed since.
    last = worker.last_push
    member = hello.left is None or (last and last[0] == hello.instance and last[1] > hello.left)
    return (records.Joined if member else records.Left)(node, owner, now)


def set_member(
    state: ServerState, now: float, asker: Hello, member: bool
) -> records.Joined | records.Left | None:
    node, owner = asker.node, state.members.owned_by(asker.node, asker.instance)
    if node is None or owner is None:
        return None
    return (records.Joined if member else records.Left)(node, owner, now)


def disconnect(
    state: ServerState, now: float, hello: Hello, how: records.Parting
) -> records.Disconnected | None:
    """A client's newest connection has ended. One that has only ever looked leaves no trace."""
    node = hello.node if state.members.owned_by(hello.node, hello.instance) else None
    if node is None and hello.instance not in state.clients:
        return None
    return records.Disconnected(hello.instance, hello.attempt, node, how, now)


def resume(state: ServerState, now: float, restarted: bool) -> records.Resumed | None:
    """Gives the workers that the server has cut off, or that its restart has, time to come back."""
    members = state.members
    cut_off = ("expected", "connected") if restarted else ("expected",)
    grace = {
        node: _RECONNECT_SECONDS + 2 * worker.interval
        for node, worker in members.by_id.items()
        if worker.link in cut_off or node in members.deadlines
    }
    return records.Resumed(grace, now) if grace or state.rounds.pending else None


def claim_id(
    state: ServerState, now: float, client: bytes, preferred: int | None
) -> records.IdReserved:
    """An id for a new worker: one never seen, or with `num_nodes`, that of one who has gone.

    The `preferred` one is given if nobody is using it. A client that asks again, as after a lost
    reply, gets the same.
    """
    count, known = state.settings.num_nodes, state.members.by_id
    reserved = {n: w.reserved[0] for n, w in known.items() if w.reserved and _is_reserved(w, now)}
    in_use = reserved.keys() | {node for node in known if known[node].link == "connected"}
    ids = itertools.count() if count is None else range(count)
    gone = (n for n in known if n in ids and n not in in_use and known[n].link != "expected")
    choices = itertools.chain(
        (node for node, holder in reserved.items() if holder == client),
        {preferred} - in_use if preferred is not None and 0 <= preferred < (count or 2**31) else (),
        (node for node in ids if node not in known),
        # One whose connection has only just dropped may be about to return.
        sorted(gone, key=lambda n: (n in state.members.deadlines, n)) if count else (),
    )
    if (node := next(choices, None)) is None:
        raise ValueError(
            f"all {count} worker ids are taken; start the server with more workers, or with "
            "--quorum all"
        )
    return records.IdReserved(node, client, now)


def _is_reserved(worker: Worker, now: float) -> bool:
    return worker.reserved is not None and now < worker.reserved[1] + _RESERVED_SECONDS


def forget_nodes(state: ServerState, now: float) -> records.Forgotten | None:
    """In a crowded table, the absent nodes seen longest ago, unless they were given a weight."""
    if len(state.members.by_id) < state.members.crowded_at:
        return None
    absent: dict[bool, list[int]] = {False: [], True: []}
    for node, worker in sorted(state.members.by_id.items(), key=lambda item: item[1].last_seen):
        in_round = node in state.rounds.contributors or worker.standing == "member"
        present = in_round or worker.link == "connected" or _is_reserved(worker, now)
        if worker.weight == 1 and not present:
            absent[worker.updates > 0].append(node)
    return records.Forgotten([n for kind, nodes in absent.items() for n in nodes[: -KEPT[kind]]])


def forget_clients(state: ServerState, connected: Container[bytes]) -> records.Forgotten | None:
    """The clients that vanished longest ago, many at a time, once there are too many."""
    if len(state.clients) <= _REMEMBERED_CLIENTS * 5 // 4:
        return None
    vanished = [client for client in state.clients if client not in connected]
    return records.Forgotten([], vanished[:-_REMEMBERED_CLIENTS])
