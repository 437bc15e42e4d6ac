"""A state as plain data and arrays, and back. Checkpoints and journals both begin with one."""

import collections
import math
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from ..._protocol.messages import Count, Shard
from ..._protocol.settings import PlainSettings, Settings
from ..._tensors.arrays import Array
from ..._tensors.layout import Layout, Spec
from ..._update.state import StateRecord, join_state, split_state, state_layout
from . import records
from .members import Worker
from .model import ServedModel
from .records import JobState, Stored
from .state import Counters, KnownClient, Payload, ServerState, staleness_bin


class Capture(Stored, kw_only=True):
    """All of a state but its arrays, and what `carried_records` gives. Its counts include that."""

    version: Count
    settings: PlainSettings
    tensors: list[Spec]  # none before the server has a model
    state: list[StateRecord]  # the optimizer's
    shard: Shard | None
    counters: Counters = msgspec.field(default_factory=lambda: Counters(0))
    job: JobState = msgspec.field(default=JobState(0), name="progress")
    origin: Count | None = None
    workers: dict[Count, Worker] = msgspec.field(default_factory=dict)
    clients: list[KnownClient] = msgspec.field(default_factory=list)
    first_version: Count | None = None  # where the run began, if it goes on
    # These two are as in write_history.py.
    last_writes: list[Count] = msgspec.field(default_factory=list)
    partial_rounds: list[tuple[bytes, list[Count]]] = msgspec.field(default_factory=list)


def capture(state: ServerState, *, closed_rounds_only: bool = False) -> tuple[Capture, list[Array]]:
    """A state, and its parameters followed by its optimizer state. The next change spoils both.

    With `closed_rounds_only` it is what a new run begins from: no open round, no members and no
    clients, and of each node only its weight and its counts.
    """
    model = state.model
    kept, arrays = split_state({} if model is None else model.stepper.export(copy=False))
    whole = Capture(
        version=state.rounds.version,
        settings=state.settings.plain(),
        tensors=[] if model is None else list(model.layout.specs),
        state=kept,
        shard=None if model is None else model.shard,
        counters=replace(state.counters, gradient_norm=model.gradient_norm if model else None),
        job=state.job,
        origin=state.origin,
    )
    if closed_rounds_only:
        _count_closed_rounds(whole, state)
    else:
        whole.workers, whole.clients = state.members.by_id, list(state.clients.values())
        if model is not None:
            whole.first_version, whole.last_writes = model.first_version, model.writes.last_writes()
            whole.partial_rounds = model.writes.partial_rounds()
    return whole, [] if model is None else model.store.pin(None).arrays() + arrays


def _count_closed_rounds(into: Capture, state: ServerState) -> None:
    pending, counters = [each for each, _ in state.rounds.pending.values()], into.counters
    by_node = collections.Counter(each.node for each in pending)
    into.workers = {
        node: Worker(weight=w.weight, updates=w.updates - by_node[node], refused=w.refused)
        for node, w in state.members.by_id.items()
        if w.updates or w.refused or w.weight != 1
    }
    late = collections.Counter(staleness_bin(each.staleness) for each in pending)
    total = (counters.staleness_sum or 0.0) - sum(each.staleness for each in pending)
    counters.accepted = max(0, counters.accepted - len(pending))
    counters.staleness = dict(collections.Counter(counters.staleness) - late)
    counters.staleness_sum = max(0.0, total)


def carried_records(state: ServerState) -> Iterator[tuple[records.Record, Payload]]:
    """The records that a restored capture needs, for the open round and the quantised copies.

    The contributions' numbers show that they have been counted, so they are not counted again.
    """
    for contribution, pushed in state.rounds.pending.values():
        yield records.Contributed(contribution, 0.0, None), pushed
    for node in sorted(state.rounds.excused):
        yield records.Excused(node), None
    if (model := state.model) is not None:
        for kind, indices in model.rounded.followed.items():
            values = model.rounded.export(kind, model.store)
            yield records.DeltaPullsStarted(kind, sorted(indices)), values


def count_carried(state: ServerState) -> int:
    copies = 0 if state.model is None else len(state.model.rounded.followed)
    return len(state.rounds.pending) + len(state.rounds.excused) + copies


def restore(saved: Capture, arrays: list[Array], settings: Settings) -> ServerState:
    """The inverse of `capture`, under any settings. Raises if the parts do not fit each other."""
    state = ServerState(settings, saved.version, {n: replace(w) for n, w in saved.workers.items()})
    state.job, state.origin = saved.job, saved.origin
    state.clients = {client.instance: replace(client) for client in saved.clients}
    state.counters = restored_counters(saved.counters)
    state.any_synced = bool(saved.job.plan) or any(w.last_sync for w in saved.workers.values())
    state.any_compressed = any(w.compressed_pushes for w in saved.workers.values())
    if not saved.tensors:
        if saved.version or arrays:
            raise ValueError("it has no model")
        return state

    layout = Layout(saved.tensors)
    arrays = state_layout(layout, saved.state, after_model=True).read(arrays, "array {}").arrays()
    values = layout.read(arrays[: len(layout)], "parameter {}")
    state.model = model = ServedModel(
        layout, values, settings, version=saved.version, shard=saved.shard
    )
    model.stepper.restore(join_state(saved.state, arrays[len(layout) :]))
    model.gradient_norm = saved.counters.gradient_norm
    if saved.first_version is not None:
        model.first_version = saved.first_version
        model.writes.restore(saved.last_writes, saved.partial_rounds)
    return state


def restored_counters(saved: Counters) -> Counters:
    """Old files have no sum of staleness, and a key for each value of it."""
    histogram: dict[int, int] = collections.defaultdict(int)
    for staleness, count in saved.staleness.items():
        histogram[staleness_bin(staleness)] += count
    total = saved.staleness_sum or float(sum(map(math.prod, saved.staleness.items())))
    return replace(saved, staleness=histogram, staleness_sum=total, refused_by_node={})
