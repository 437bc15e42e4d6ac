"""Averages gradients in buckets while the backward pass is still computing the others.

Every averaging reduces each bucket exactly once, in one order, on a communicator of its own. A rank
sends a bucket early, from a copy, if it thinks the gradients final, and otherwise at the step.

Early work is only a guess. At the step, each rank compares its copies with the real gradients, bit
for bit, and the roll call tells all ranks which buckets no longer match. Those are averaged again,
with the buffers, in the ordinary way. A mean is taken element by element in rank order, so the
result has the same bits however the tensors were grouped.
"""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from time import perf_counter

import msgspec
import numpy as np

from .._collective import Background
from .._native import Reduced, Tensors
from .._tensors.arrays import Array
from .._tensors.layout import Layout
from .averager import Bucket, GradientAverager, Mean
from .bucket_plan import LEAST_BUCKET_BYTES, Readiness, cut_into_buckets
from .gradients import RankGradients, travelling_of
from .options import StrategyOptions
from .subset import Subset
from .team import Notes, RollCall, Team

_MISSES_FORGIVEN = 2  # steps in a row whose early work was wasted, before it is paused
_LONGEST_PAUSE = 64  # steps
_CHUNK = 1 << 16  # elements compared at once, so that the temporary stays in the cache


class _Note(msgspec.Struct, array_like=True):
    """What a stepping rank says in the roll call."""

    proposal: bytes
    weight: float
    changed: list[int]  # the buckets that it sent early, and whose gradients now differ
    order: list[int]  # in which its gradients became final, while the plan does not follow one


_decoder = msgspec.msgpack.Decoder(_Note)


@dataclasses.dataclass
class _Sent:
    """A bucket whose reduction has been queued. `copies` is None if it was sent at the step."""

    future: Future[Reduced]
    copies: dict[int, Array] | None


class OverlappingAverager(GradientAverager):
    """A `GradientAverager` that `gradient_grew` can set to work ahead of `average`.

    Constructing it is a collective.

    Attributes:
        planned: The tensors that are in buckets. It is replaced when that changes.
    """

    def __init__(
        self,
        team: Team,
        layout: Layout,
        options: StrategyOptions,
        background: Background,
        trained: Subset,
    ) -> None:
        super().__init__(team, layout, options)
        self._background = background
        self._latency = _latency(team)
        self._copies = layout.native.empty(None).arrays()  # cost nothing until they are written
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._readiness = Readiness()
        self._buckets: list[Bucket] = []
        self._sent: list[_Sent] = []  # the first of them
        self._weight = 1.0  # that the next step is expected to have
        self._last_weight: float | None = None
        self._factor = 1.0  # by which its gradients are expected to be multiplied before it
        self._misses = 0
        self._pause = 0  # steps still to go without early work
        self._plan(trained.members, [])
        self._readiness.begin_step(self._members)

    def gradient_grew(self, index: int, read: Callable[[int], Array | None]) -> None:
        """Notes a backward pass's addition to a gradient, and sends the buckets that seem final.

        `read` gives any tensor's gradient as it is now.
        """
        with self._lock:
            self._readiness.count(index)
            while (
                not self._pause
                and (position := len(self._sent)) < len(self._buckets)
                and self._readiness.is_ready(position)
            ):
                copies = {}
                for member in self._buckets[position].indices:
                    if (gradient := read(member)) is not None:
                        copies[member] = self._copy(gradient, self._copies[member])
                self._sent.append(_Sent(self._send(position, copies, self._weight), copies))

    def release(self) -> None:
        self._background.close()
        self._sent, self._buckets, self._copies = [], [], []
        super().release()

    def _note(self, own: RankGradients) -> bytes:
        final = _by_index(own.tensors)
        changed: list[int] = []
        for position, sent in enumerate(self._sent):
            copies, indices = sent.copies or {}, self._buckets[position].indices
            stale = next((i for i in indices if not _same(copies.get(i), final.get(i))), None)
            if stale is not None:
                if not changed and stale in copies and stale in final:
                    self._learn_factor(copies[stale], final[stale])
                changed.append(position)
        order = [] if self._follows_backward else list(self._readiness.counts)
        return msgspec.msgpack.encode(_Note(own.proposal(), own.weight, changed, order))

    def _exchange(self, own: RankGradients | None, notes: Notes) -> Mean:
        team, layout = self._team, self._layout
        heard = {rank: _decoder.decode(note) for rank, note in notes.items()}
        proposals = {rank: note.proposal for rank, note in heard.items()}
        travelling = travelling_of(proposals, layout)
        if own is not None:
            own.agree(proposals, team.rank, layout, self._options.buffer_sync)

        early = len(self._sent)
        results = self._finish_buckets(own)
        weights = [heard[rank].weight if rank in heard else 0.0 for rank in range(team.size)]
        changed = {position for note in heard.values() for position in note.changed}
        usable = [
            position
            for position, reduced in enumerate(results)
            if position not in changed and reduced.weights == weights
        ]
        parts = [(self._buckets[position], results[position]) for position in usable]
        rest = travelling.members.difference(*(bucket.indices for bucket, _ in parts))
        if rest or not parts:
            parts.append(self._reduce_now(own, Subset.of(len(layout.specs), rest)))
        mean = self._mean_of(own, parts)
        mean.in_place = rest.intersection(mean.in_place)

        self._adapt(own, early, sum(position < early for position in usable))
        order = next((note.order for note in heard.values() if note.order), [])
        if (trained := travelling.members - layout.buffers) != self.planned or order:
            self._plan(trained, order)
        self._readiness.begin_step(self._members)
        self._add_sparse(mean, own, proposals)
        return mean

    def _finish_buckets(self, own: RankGradients | None) -> list[Reduced]:
        """Sends the buckets that were not sent early, and waits for all."""
        final, weight = ({}, 0.0) if own is None else (_by_index(own.tensors), own.weight)
        sent, self._sent = self._sent, []
        futures = [each.future for each in sent]
        futures += [self._send(i, final, weight) for i in range(len(sent), len(self._buckets))]
        return [self._background.result(future) for future in futures]

    def _send(
        self, position: int, gradients: Mapping[int, Array], weight: float
    ) -> Future[Reduced]:
        bucket = self._buckets[position]
        arrays = list(map(gradients.get, bucket.indices))
        reduce = functools.partial(
            self._background.communicator.reduce,
            bucket.layout,
            bucket.layout.read(arrays, "gradient {}", partial=True),
            bucket.means,
            weight=weight,
            hierarchical=self._options.hierarchical,
            check=True,
            call="step",
        )
        return self._background.submit(reduce)

    def _plan(self, trained: frozenset[int], order: list[int]) -> None:
        """Cuts the buckets anew. Until a backward pass shows its `order`, that is last to first."""
        known = [index for index in order if index in trained]
        known += sorted(trained.difference(known), reverse=True)
        count = len(self._layout.specs)
        self.planned, self._follows_backward = trained, bool(order)
        self._members = cut_into_buckets(self._layout, known, self._latency)
        self._buckets = [
            Bucket(self._layout, Subset.of(count, members), self.means) for members in self._members
        ]

    def _adapt(self, own: RankGradients | None, sent_early: int, used: int) -> None:
        """Updates the guesses. Early work that is wasted in step after step would slow the link."""
        if own is not None:
            # One odd weight, as of an epoch's short last batch, does not change the guess. Nor does
            # 0, which would be taken for a rank in join().
            if own.weight and self._last_weight in (None, own.weight):
                self._weight = own.weight
            self._last_weight = own.weight
        if self._pause:
            self._pause -= 1
        elif sent_early:
            self._misses = 0 if 2 * used >= sent_early else min(self._misses + 1, _LONGEST_PAUSE)
            if self._misses > _MISSES_FORGIVEN:
                self._pause = min(1 << self._misses, _LONGEST_PAUSE)

    def _copy(self, gradient: Array, copy: Array) -> Array:
        if self._factor == 1:
            np.copyto(copy, gradient)
        else:
            with np.errstate(all="ignore"):
                np.multiply(gradient, self._factor, out=copy, casting="unsafe")
        return copy

    def _learn_factor(self, copy: Array, final: Array) -> None:
        """Notices a multiplication by a power of two, as a GradScaler's, to do it early too."""
        with np.errstate(all="ignore"):
            before, after = (
                np.abs(each.astype(np.float64)).max(initial=0) for each in (copy, final)
            )
            factor = self._factor * float(after / before)
        mantissa, exponent = math.frexp(factor)
        if mantissa == 0.5 and abs(exponent) < 100:
            self._factor = factor


def overlapping_averager(
    team: Team, layout: Layout, options: StrategyOptions, trained: list[int], wanted: bool | None
) -> OverlappingAverager | None:
    """An averager for the `trained` tensors, or None for no overlap. It is a collective.

    `wanted` None means where it helps. On one host, the copies cost more than the wait they hide.
    """
    count = len(layout.specs)
    with RollCall(team, "the choice of overlap", everyone=True) as roll:
        roll.note = f"overlap={wanted if wanted is None else bool(wanted)}".encode()
    roll.check_unanimous()
    helps = len(set(team.communicator.hosts)) > 1
    if team.size == 1 or not (helps if wanted is None else wanted):
        return None
    with RollCall(team, "the choice of tensors", everyone=True) as roll:
        roll.note = Subset.of(count, trained).mask
    everyones = Subset.union(count, roll.notes.values())
    if wanted is None and layout.native.packed_bytes(everyones.indices) < 2 * LEAST_BUCKET_BYTES:
        return None
    background = Background.open(team.communicator, required=wanted is not None)
    if background is None:
        return None
    return OverlappingAverager(team, layout, options, background, everyones)


def _latency(team: Team) -> float:
    """The seconds that a small message takes between the ranks. All get the same figure."""
    seconds = []
    for _ in range(4):
        start = perf_counter()
        team.communicator.all_gather(b"", call="the start of overlap")
        seconds.append(perf_counter() - start)
    with RollCall(team, "the measuring of latency", everyone=True) as roll:
        roll.note = msgspec.msgpack.encode(
            min(seconds[0] + seconds[1], seconds[2] + seconds[3]) / 2
        )
    return float(min(map(msgspec.msgpack.decode, roll.notes.values())))


def _by_index(tensors: Tensors) -> dict[int, Array]:
    arrays = tensors.arrays()
    indices: Iterable[int] = range(len(arrays)) if tensors.indices is None else tensors.indices
    return dict(zip(indices, arrays, strict=True))


def _same(first: Array | None, second: Array | None) -> bool:
    """Whether two gradients have the same bits, or are both absent.

    Nothing cheaper will do, since torch does not record an edit through `.data`.
    """
    if first is None or second is None:
        return first is second
    ours, theirs = (each.reshape(-1).view(f"u{each.itemsize}") for each in (first, second))
    return all(
        (ours[start : start + _CHUNK] == theirs[start : start + _CHUNK]).all()
        for start in range(0, ours.size, _CHUNK)
    )
