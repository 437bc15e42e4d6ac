"""Everything that a server remembers, and the one function that changes it.

A caller in the server's own process can be interrupted after any call, by Ctrl-C or by a signal
handler that looks at the server. So `apply` has two steps. The first is a single native call, such
as the commit, which happens whole or not at all. The second brings the tables into line, and may be
repeated. Whoever finds an `apply` unfinished asks `has_landed`, and if so calls `update_tables`.
"""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import TypeAlias, assert_never

import msgspec
from msgspec.structs import replace

from ..._native import Tensors
from ..._protocol.messages import Count, Identity
from ..._protocol.settings import Settings
from ...errors import NotInitializedError
from . import records
from .members import Members, Worker
from .model import ServedModel
from .payloads import Push, PushedTensors, Replacement
from .records import Amount, Contribution, JobState, Outcome, Record, Stored
from .rounds import Rounds

Payload: TypeAlias = PushedTensors | ServedModel | Replacement | Tensors | None

_EXACT_STALENESS = 64


class KnownClient(Stored, array_like=True):
    """A client's last request that took effect. A resend gets its outcome, and does nothing."""

    instance: Identity
    applied: Count = 0  # that request's sequence number
    outcome: Outcome | None = None
    refused: Count = 0  # the sequence number of its last push to be counted as refused
    attempt: Count = 0  # the number of its last connection to end


class Counters(msgspec.Struct):
    """Statistics. No result depends on them, so here alone a reader skips what it does not know."""

    accepted: Count
    rejected: Count = 0
    # The traffic of earlier runs. This run's makes no records, so its connections count it.
    pulls: Count = 0
    bytes_received: Count = 0
    bytes_sent: Count = 0
    staleness: dict[Count, Count] = {}  # by `staleness_bin`
    staleness_sum: Amount | None = None  # None in old files
    gradient_norm: float | None = None  # only in a capture; the model has it
    refused_by_node: dict[Count, Count] = {}  # only in a checkpoint; the rows have it


class ServerState:
    """One server. Its `model` is set once."""

    def __init__(
        self, settings: Settings, version: int = 0, workers: dict[int, Worker] | None = None
    ) -> None:
        self.settings = settings
        self.model: ServedModel | None = None
        self.members = Members(settings, workers or {})
        self.rounds = Rounds(settings, self.members, version)
        self.clients: dict[bytes, KnownClient] = {}  # those that vanished longest ago first
        self.counters = Counters(0, staleness=collections.defaultdict(int), staleness_sum=0.0)
        self.job = JobState(0)
        self.origin: int | None = None  # the first model's fingerprint; old checkpoints lack it
        self.edits = 0  # grows with each change that a checkpoint should have, except a round
        # Whether any push has been DiLoCo's, or compressed. Until then, rounds skip their parts.
        self.any_synced = self.any_compressed = False

    def initialized(self) -> ServedModel:
        if self.model is None:
            raise NotInitializedError(
                "the server has no model yet; call initialize() on it, or "
                "initialize_parameters() on a client"
            )
        return self.model

    def applied(self, client: bytes) -> int:
        """The sequence number of a client's last request that took effect, or 0."""
        known = self.clients.get(client)
        return 0 if known is None else known.applied

    def describe_wait(self) -> str:
        """Whom the round waits for, and why, if one of them was refused."""
        if self.model is None:
            return "the server has no model"
        rounds, rows = self.rounds, self.members.by_id
        for node in rounds.waiting_for():
            if node in rows and (reason := rows[node].last_refusal):
                return f"{rounds.describe()}; worker {node} was last refused: {reason}"
        return rounds.describe()


# Events


class Published(msgspec.Struct, gc=False):
    """There is a new version, or a new first one."""

    version: int
    contributions: Sequence[Contribution] = ()  # in node order, if a round made it


class DeadlinesMoved(msgspec.Struct):
    """`Rounds.next_deadline`, or the obstacle to a wait, may have changed."""


class FewerAwaited(DeadlinesMoved):
    """The round has stopped waiting for a node, so it may be complete."""


Event: TypeAlias = Published | DeadlinesMoved


def apply(state: ServerState, record: Record, payload: Payload = None) -> Sequence[Event]:
    """Carries out a change, or raises with nothing changed."""
    model = state.model
    # Every push makes one of the first two, for which `match` would cost a microsecond more.
    if isinstance(record, records.RoundClosed):
        assert model is not None
        combined = payload if isinstance(payload, Tensors) else None
        pushed = payload if type(payload) is PushedTensors else PushedTensors(None)
        pushes = state.rounds.in_order(None if record.last is None else (record.last, pushed))
        model.commit(pushes, combined, record.version)
        return _close_round(state, record, pushes)
    if type(record) is records.Contributed:
        assert model is not None and type(payload) is PushedTensors
        if model.running_sum is not None:
            model.add_to_sum(record.contribution, payload.tensors)
        return _add_to_round(state, record, payload)
    match record, payload:
        case records.Restored(), Replacement(values, stepper):
            state.initialized().overwrite(values, stepper)
        case records.HandedBack(version, keeps_state), Tensors() as values:
            state.initialized().advance_to(version, values, keeps_state)
        case records.DeltaPullsStarted(kind, indices), Tensors() | None as rounded:
            exact = state.initialized().store.pin(indices)
            state.initialized().rounded.follow(kind, indices, rounded or exact, exact.version)
    return update_tables(state, record, payload)


def has_landed(state: ServerState, record: Record, payload: Payload) -> bool:
    """Whether the first step of an unfinished `apply` has happened. Most records need none."""
    model, pending = state.model, state.rounds.pending
    match record, payload:
        case records.RoundClosed(version) | records.HandedBack(version), _:
            return state.initialized().store.version == version
        case records.Contributed(new), _ if model and model.running_sum is not None:
            return (new.node, new.number) in pending or model.running_sum.count > len(pending)
        case records.Restored(), Replacement(_, stepper):
            return state.initialized().stepper is stepper
        case records.DeltaPullsStarted(kind, indices), _:
            return not state.initialized().rounded.unfollowed(kind, indices)
    return True


def update_tables(state: ServerState, record: Record, payload: Payload) -> Sequence[Event]:
    """The second step of `apply`."""
    events: Sequence[Event] = ()
    match record:
        case records.RoundClosed(_, last):
            pushes = state.rounds.in_order(None if last is None else (last, PushedTensors(None)))
            return _close_round(state, record, pushes)
        case records.Contributed():
            assert isinstance(payload, PushedTensors)
            return _add_to_round(state, record, payload)
        case records.Initialized(_, _, receipt, lineages, origin):
            assert isinstance(payload, ServedModel)
            state.job, state.origin = replace(state.job, lineages=lineages), origin
            state.model, events = payload, [Published(0)]
        case records.Restored(_, shard, receipt):
            model, events = state.initialized(), [Published(0)]
            model.shard = shard or model.shard
        case records.HandedBack(version, _, job, receipt):
            state.job, events = job, [Published(version)]
            state.initialized().end_round()
            state.rounds.close(version)
        case records.JobChanged(job, sets_quorum):
            state.job, receipt = job, None
            if sets_quorum:
                _wait_for_all(state)
                events = [DeadlinesMoved()]
        case records.Excused(node):
            state.rounds.excused.add(node)
            return [FewerAwaited()]
        case records.Withdrawn(node):
            _withdraw(state, node)
            return [DeadlinesMoved()]
        case records.Answered(receipt):
            _remember(state, receipt)
            return ()
        case records.Refused():
            _count_refusal(state, record)
            return ()
        case records.DeltaPullsStarted():
            return ()
        case _:
            return _change_member(state, record)
    state.edits += 1
    if receipt is not None:
        _remember(state, receipt)
    return events


# Rounds


def _add_to_round(
    state: ServerState, record: records.Contributed, pushed: PushedTensors
) -> Sequence[Event]:
    model, rounds, new = state.model, state.rounds, record.contribution
    assert model is not None
    starts_clock = not rounds.pending and rounds.timeout != math.inf
    if model.running_sum is not None:
        pushed.let_go()
    model.note_pending(new)
    rounds.add((new, pushed), record.at)
    _count(state, new, rounds.version + 1, record.at)
    if record.receipt is not None:
        _remember(state, record.receipt)
    return [DeadlinesMoved()] if starts_clock else ()


def _close_round(
    state: ServerState, record: records.RoundClosed, pushes: list[Push]
) -> Sequence[Event]:
    assert state.model is not None
    last, closed = record.last, [each for each, _ in pushes]
    if last is not None:
        _count(state, last, record.version, record.at)
        publishes = last.kind == "parameter" and state.job.publisher is None
        if publishes and state.settings.has_no_quorum:
            state.job = replace(state.job, publisher=last.node)
    if state.rounds.version < record.version:  # not on a repeat, whose round has been emptied
        if state.any_compressed:
            total = sum(each.weight or 0.0 for each in closed)
            for each in closed:
                if each.compressed:
                    state.members.row(each.node).last_weights = each.weight or 0.0, total
        if state.any_synced:
            state.job = _job_after(state.job, closed)
        for each in closed:
            if each.rows or each.kind != state.job.kind:
                skips = state.job.row_skips | {rows.tensor: rows.skip for rows in each.rows or ()}
                state.job = replace(state.job, kind=each.kind, row_skips=skips)
    state.model.end_round()
    state.rounds.close(record.version)
    if record.receipt is not None:
        _remember(state, record.receipt)
    return (Published(record.version, closed),)


def _withdraw(state: ServerState, node: int) -> None:
    model = state.initialized()
    state.members.row(node).target_version = 0  # or its next pull would wait for this round
    state.rounds.withdraw(node)
    model.end_round()
    for contribution, _ in state.rounds.pending.values():
        model.note_pending(contribution)


def _count(state: ServerState, new: Contribution, target_version: int, now: float) -> None:
    """Counts an accepted contribution, unless its number shows that it has been counted."""
    members, counters = state.members, state.counters
    worker = members.by_id.get(new.node) or members.row(new.node)
    late = new.staleness and staleness_bin(new.staleness)
    returns = worker.standing != members.joined or worker.dropped_at is not None
    if returns and worker.updates < new.number:
        members.place(new.node, members.joined)
    if worker.updates < new.number:  # no calls below, so no signal handler can run among them
        last, push = worker.last_push, new.push
        earlier = worker.compressed_pushes if last and push and last[0] == push[0] else 0
        worker.compressed_pushes = earlier + 1 if new.compressed else 0
        worker.updates, worker.target_version = new.number, target_version
        worker.last_push, worker.last_staleness = push, new.staleness
        worker.last_weights, worker.last_sync, worker.last_refusal = None, new.sync, None
        since = worker.last_update or worker.last_seen or now
        worker.interval = now - since if now > since else 0.0
        worker.last_update = worker.last_seen = now
        state.any_compressed |= new.compressed
        state.any_synced |= new.sync is not None
        counters.accepted += 1
        counters.staleness[late] += 1
        counters.staleness_sum = (counters.staleness_sum or 0.0) + new.staleness


def staleness_bin(staleness: int) -> int:
    """The histogram's key: a small staleness itself, and otherwise the next power of two."""
    return staleness if staleness <= _EXACT_STALENESS else 1 << (staleness - 1).bit_length()


def _count_refusal(state: ServerState, record: records.Refused) -> None:
    worker = Worker() if record.node is None else state.members.row(record.node)
    if state.counters.rejected < record.total:
        state.counters.rejected = record.total
        worker.refused += 1
        worker.last_refusal, worker.last_seen = record.reason, record.at
    if record.push is not None:
        instance, sequence = record.push
        state.clients.setdefault(instance, KnownClient(instance)).refused = sequence


def _remember(state: ServerState, receipt: records.Receipt) -> None:
    clients, instance = state.clients, receipt.client
    client = clients.get(instance) or clients.setdefault(instance, KnownClient(instance))
    client.applied, client.outcome = receipt.sequence, receipt.outcome


def _job_after(job: JobState, closed: Sequence[Contribution]) -> JobState:
    """A DiLoCo job's steps, and the fragment that is due, after a round."""
    notes = [each.sync for each in closed if each.sync is not None]
    plan = due = 0
    if notes and (turn := notes[0].turn) is not None:
        plan, due = turn.plan, (turn.fragment + 1) % turn.count
    return replace(job, steps=max([job.steps, *(n.steps for n in notes)]), plan=plan, due=due)


def _wait_for_all(state: ServerState) -> None:
    """Makes the quorum "all". It was 1, so no round is open."""
    state.settings = dataclasses.replace(state.settings, expected_updates_per_round="all")
    state.members = Members(state.settings, state.members.by_id)
    state.rounds.configure(state.settings, state.members)


# Nodes and their clients


def _change_member(state: ServerState, record: records.MemberRecord) -> Sequence[Event]:
    members, clients = state.members, state.clients
    match record:
        case records.Joined(node, owner, at) | records.Left(node, owner, at):
            worker, left = members.row(node), isinstance(record, records.Left)
            worker.link, worker.owner = "connected", owner
            worker.last_seen, worker.reserved = at, None
            members.place(node, "left" if left else members.joined)
            return [FewerAwaited()] if left else ()
        case records.Disconnected(instance, attempt, orphan, how, at):
            if how == "goodbye":
                clients.pop(instance, None)
            elif (client := clients.get(instance)) is not None:  # which may yet resend
                del clients[instance]  # no calls, so no Ctrl-C until it is back, at the end
                clients[instance], client.attempt = client, attempt
            if orphan is not None:
                worker = members.row(orphan)
                worker.link, worker.last_seen = "expected" if how == "cut" else "disconnected", at
                if how == "dropped":
                    members.place(orphan, worker.standing, at)
                    return [DeadlinesMoved()]
        case records.Lost(node, at):
            worker = members.row(node)
            worker.link, worker.last_seen = "disconnected", at
            members.place(node, "lost", worker.dropped_at)
            return [DeadlinesMoved()]
        case records.Resumed(grace, at):
            for node, seconds in grace.items():
                worker = members.row(node)
                worker.link = "expected" if worker.link == "connected" else worker.link
                members.place(node, worker.standing, at + seconds)
            state.rounds.restart_timeout(at)
            return [DeadlinesMoved()]
        case records.IdReserved(node, instance, at):
            worker = members.row(node)
            worker.reserved, worker.last_seen = (instance, at), at
        case records.WeightSet(node, weight):
            members.row(node).weight = weight
            state.edits += 1
        case records.Forgotten(nodes, instances):
            members.forget(nodes)
            for instance in instances:
                clients.pop(instance, None)
        case _:
            assert_never(record)
    return ()
