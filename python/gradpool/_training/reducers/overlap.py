"""Averages gradients in buckets while the backward pass is still computing the others.

Every averaging reduces each bucket exactly once, in one order, on a communicator of its own. A rank
sends a bucket as soon as the pass has reached all its gradients, and otherwise when the pass ends.

A gradient may yet change after it was sent, as under reentrant checkpointing. The roll call tells
all ranks of such buckets, which are then averaged again in the ordinary way. A mean is taken
element by element in rank order, so the result has the same bits however the tensors were grouped.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future

import msgspec

from ..._base.stopwatch import TRANSFER
from ..._collective import Background
from ..._tensors.arrays import Array
from ..gradients import RankGradients, Subset, by_index, synced_in
from ..options import Options
from ..replica import Replica
from ..roll_call import Notes, RollCall, Team
from .averager import Averager, Bucket, Mean, Outcome, cut_into_buckets

# The step ends a bucket's time after the link has gone idle or the last gradient has come, so
# buckets should be many. But each costs a few round trips, and some Python.
_BUCKETS = 32
_LEAST_BUCKET_BYTES = 256 << 10
_MOST_BUCKET_BYTES = 16 << 20
_BYTES_A_SECOND = 100e6  # assumed, to judge how much a bucket must hold to be worth its latency

# Gives a tensor's gradient, if it has one, and the target of its mean, if that has one.
_Read = Callable[[int], tuple[Array, Array | None] | None]


class _Note(msgspec.Struct, array_like=True):
    """What a stepping rank says in the roll call."""

    proposal: bytes
    weight: float
    outdated: list[int]  # the buckets that it sent early, and whose gradients have changed since
    order: list[int]  # in which its gradients became final, while the plan does not follow one


_decoder = msgspec.msgpack.Decoder(_Note)


class OverlappingAverager(Averager):
    """An `Averager` that `gradient_ready` can set to work ahead of `average`.

    Constructing it is a collective.
    """

    def __init__(
        self,
        team: Team,
        replica: Replica,
        options: Options,
        background: Background,
        trained: Subset,
    ) -> None:
        super().__init__(team, replica, options)
        self._background = background
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._accumulated: dict[int, None] = {}  # since the last mean, in order
        self._sent: list[Future[Outcome]] = []  # the first buckets
        self._outdated: set[int] = set()  # some of those
        self._buckets: list[Bucket] = []
        self._plan(trained.members, [])

    def gradient_ready(self, index: int, read: _Read, weight: float) -> None:
        """Notes a backward pass's addition to a gradient, and sends the buckets that are ready."""
        with self._lock:
            if index in self._accumulated:
                return self.outdate([index])
            self._accumulated[index] = None
            if index in self._bucket_of:
                self._lacking[self._bucket_of[index]] -= 1
            while weight and (position := len(self._sent)) < len(self._buckets):
                if self._lacking[position]:
                    break
                found = {i: pair for i in self._buckets[position].indices if (pair := read(i))}
                sources = {i: source for i, (source, _) in found.items()}
                targets = {i: target for i, (_, target) in found.items() if target is not None}
                self._sent.append(self._send(position, sources, targets, weight))

    def outdate(self, indices: Iterable[int]) -> None:
        """Notes that these gradients are no longer as they were when they were read."""
        positions = (self._bucket_of[index] for index in indices if index in self._bucket_of)
        self._outdated.update(each for each in positions if each < len(self._sent))

    def release(self) -> None:
        self._background.close()
        self._sent, self._buckets = [], []
        super().release()

    def offer(self, own: RankGradients) -> bytes:
        order = [] if self._follows_backward else list(self._accumulated)
        note = _Note(own.proposal(), own.weight, sorted(self._outdated), order)
        return msgspec.msgpack.encode(note)

    def exchange(self, own: RankGradients | None, notes: Notes) -> Mean:
        team, layout = self._team, self._layout
        heard = {rank: _decoder.decode(note) for rank, note in notes.items()}
        proposals = {rank: note.proposal for rank, note in heard.items()}
        synced = synced_in(proposals, layout)
        if own is not None:
            own.agree(proposals, team.rank, layout, ())

        results = self._finish_buckets(own)
        weights = [heard[rank].weight if rank in heard else 0.0 for rank in range(team.size)]
        outdated = {position for note in heard.values() for position in note.outdated}
        parts = [
            (self._buckets[position], reduced)
            for position, reduced in enumerate(results)
            if position not in outdated and reduced.weights == weights
        ]
        rest = synced.members.difference(*(bucket.indices for bucket, _ in parts))
        if rest or not parts:
            parts += self._reduce_now(own, Subset.of(len(layout.specs), rest))
        mean = self._mean_of(own, parts)

        order = next((note.order for note in heard.values() if note.order), [])
        if synced.members != self._planned or order:
            self._plan(synced.members, order)
        self._begin()
        self._add_sparse(mean, own, proposals)
        return mean

    def _finish_buckets(self, own: RankGradients | None) -> list[Outcome]:
        """Sends the buckets that were not sent early, and waits for all."""
        futures, self._sent = self._sent, []
        final = ({}, {}, 0.0) if own is None else (by_index(own.tensors), own.targets, own.weight)
        futures += [self._send(i, *final) for i in range(len(futures), len(self._buckets))]
        with self._team.stopwatch.held_up(TRANSFER):
            return [self._background.result(future) for future in futures]

    def _send(
        self,
        position: int,
        gradients: Mapping[int, Array],
        targets: Mapping[int, Array],
        weight: float,
    ) -> Future[Outcome]:
        if position == 0:
            self._before_sending()
        bucket = self._buckets[position]
        source, target = [bucket.source(gradients)], bucket.target(targets)
        reduce = functools.partial(self._reduce, self._background.communicator, bucket)
        # Popped, so that nothing refers to the gradients' memory once the result is there.
        return self._background.submit(lambda: reduce(source.pop(), target, weight))

    def _plan(self, trained: frozenset[int], order: list[int]) -> None:
        """Cuts the buckets anew. Until a backward pass shows its `order`, that is last to first.

        The tensors that the pass did not reach come last, where they hold up no others.
        """
        known = [index for index in order if index in trained]
        known += sorted(trained.difference(known), reverse=True)
        latency = self._team.communicator.mesh.plan.round_trip / 2
        even = self._layout.native.packed_bytes(sorted(trained)) / _BUCKETS
        size = min(max(even, _LEAST_BUCKET_BYTES, latency * _BYTES_A_SECOND), _MOST_BUCKET_BYTES)
        count, groups = len(self._layout), cut_into_buckets(self._layout, known, size)
        self._planned, self._follows_backward = trained, bool(order)
        self._buckets = [Bucket(self._layout, Subset.of(count, g), self.means) for g in groups]
        self._bucket_of = {index: n for n, group in enumerate(groups) for index in group}
        self._begin()

    def _begin(self) -> None:
        self._accumulated, self._outdated = {}, set()
        self._lacking = [len(bucket.indices) for bucket in self._buckets]


def overlapping_averager(
    team: Team, replica: Replica, options: Options, trained: list[int]
) -> OverlappingAverager | None:
    """An averager for the `trained` tensors, or None for no overlap. It is a collective.

    `overlap=None` means where it helps. On one host there is no idle link to use. On long links
    even a small model gains, since its gradients then travel beside the roll call.
    """
    layout, count, wanted = replica.layout, len(replica.layout), options.overlap
    helps = len(set(team.communicator.hosts)) > 1
    if team.size == 1 or not (helps if wanted is None else wanted):
        return None
    with RollCall(team, "the choice of tensors", everyone=True) as roll:
        roll.note = Subset.of(count, trained).mask
    everyones = Subset.union(count, roll.notes.values())
    small = layout.native.packed_bytes(everyones.indices) < 2 * _LEAST_BUCKET_BYTES
    if wanted is None and small and not team.communicator.mesh.plan.long:
        return None
    background = Background.open(team.communicator, required=wanted is not None)
    if background is None:
        return None
    return OverlappingAverager(team, replica, options, background, everyones)
