"""A weighted mean whose gradients cross between hosts in fewer bits, with error feedback.

Each host's first rank is its leader. The tensors are cut into blocks, which the hosts own in turn.

1. A host's other ranks give their leader their gradients, exactly, and it takes their mean.
2. Each leader adds its residual, encodes, and sends every owner its blocks.
3. An owner decodes and averages them, encodes that once, and sends it to the other leaders.
4. The leaders pass it on, and every rank decodes the same bytes.

Steps 1 and 4 are left out if each host has one rank. What either encoding drops is owed to the
mean, and becomes that leader's residual. A block's owner follows from its place in the model, so
the result does not depend on how the tensors are grouped into buckets.
"""

import functools
import itertools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..._collective import Communicator
from ..._native import Tensors
from ..._tensors.arrays import Array
from ..._tensors.compression import Encoding, bytes_layout
from ..._tensors.layout import Layout, Spec
from .residuals import Residuals

KINDS = ("bf16", "int8", "int4")

_BLOCK = 256  # elements: a multiple of each encoding's own block, so any can be sent by itself
_STATUS = struct.Struct("<d?")  # a rank's weight, and whether its gradients' norm is finite
_NOTHING = np.empty(0, np.uint8)


class CompressedMean(NamedTuple):
    """As a `Reduced`, with what `Residuals.propose` takes."""

    weights: list[float]
    indices: list[int]
    residuals: dict[str, Array]
    share: float
    refused: None = None


class _Statuses(NamedTuple):
    """What all ranks have said of their gradients."""

    weights: list[float]
    finite: bool
    held: list[int]  # the positions in the bucket of the tensors that any rank has


class CompressedReducer:
    """One rank's part. `reduce` changes nothing here, so any thread may call it."""

    def __init__(
        self, communicator: Communicator, model: Layout, encoding: Encoding, residuals: Residuals
    ) -> None:
        self._model, self._encoding, self._residuals = model, encoding, residuals
        by_label: dict[str, list[int]] = {}
        for rank, label in enumerate(communicator.hosts):
            by_label.setdefault(label, []).append(rank)
        self._hosts = list(by_label.values())  # each one's ranks
        self._host = list(by_label).index(communicator.hosts[communicator.rank])
        self._leader, *self._followers = self._hosts[self._host]
        self._leads = self._leader == communicator.rank
        self._tiered = len(self._hosts) < communicator.world_size
        self._sizes = [math.prod(spec.shape) for spec in model.specs]
        self._first_blocks = list(itertools.accumulate(map(_blocks, self._sizes), initial=0))
        self._block_bytes = encoding.codec().payload_bytes(_floats_layout(_BLOCK).native, None)

    def reduce(
        self,
        communicator: Communicator,
        indices: Sequence[int],
        gradients: Mapping[int, Array],
        targets: Sequence[Array],
        weight: float,
    ) -> CompressedMean | None:
        """Averages the model's tensors at `indices`. `gradients` are by position among those.

        If any rank's are huge or not finite, all return None with nothing written.
        """
        hosts, (spans, count) = len(self._hosts), self._spans(indices)
        values = np.zeros(count, np.float32)
        with np.errstate(over="ignore"):
            for position, gradient in gradients.items():
                values[spans[position]] = gradient.reshape(-1)
            # A norm that float32 can square leaves room for any sum of gradients and residuals.
            status = _STATUS.pack(weight, math.isfinite(_norm(values)))
        status += np.packbits([position in gradients for position in range(len(spans))]).tobytes()
        hop = _Hops(communicator, f"step of {count} values in {self._encoding.kind}", status)
        if self._tiered:
            self._average_host(hop, values)

        # A host's share of the weight is known only after the next hop, so it is guessed. A guess
        # that is too high repays slowly, and one that is too low could repay more than is owed.
        guess = max(self._residuals.share, 1 / hosts)
        others = [(n, ranks[0]) for n, ranks in enumerate(self._hosts) if n != self._host]
        others = others if self._leads else []
        payload = np.empty((count // _BLOCK // hosts, hosts, self._block_bytes), np.uint8)
        if self._leads:
            owed = self._owed(indices, spans, values)
            left = self._encode(values, owed / np.float32(guess), payload)
        parts = hop({r: payload[:, n] for n, r in others}, {r: payload[:, n] for n, r in others})
        weights, finite, held = hop.statuses(len(spans))
        if not finite:
            return None
        if not any(weights):
            return CompressedMean(weights, [], {}, 0.0)

        shares = _shares([sum(weights[r] / max(weights) for r in each) for each in self._hosts])
        share, residuals = shares[self._host], {}
        if self._leads:
            mean, repaid = self._own_blocks(values) * np.float32(share), self._own_blocks(owed)
            for host, rank in others:
                mean += self._decoded(parts[rank]).reshape(mean.shape) * np.float32(shares[host])
            if not share and self._residuals.unseen:  # it has no gradient to judge them by
                repaid[np.abs(repaid).max(1) > np.abs(mean).max(1)] = 0
            mean += repaid
            left *= np.float32(share)
            if share != guess:
                left += owed * np.float32(1 - share / guess)
            result = np.empty_like(payload[:, 0], order="C")
            self._own_blocks(left)[:] = self._encode(mean, np.zeros_like(mean), result)
            payload[:, self._host] = result
            residuals = {self._model.names[indices[p]]: left[spans[p]] for p in held}
        self._spread(hop, payload, others)

        self._encoding.decode(_as_tensors(payload), _as_tensors(values))
        for position in held:
            mean, target = values[spans[position]], targets[position]
            if target.dtype == np.float16:  # whose largest value a residual could carry past
                mean = mean.clip(-65504, 65504)
            np.copyto(target, mean.reshape(target.shape), "unsafe")
        return CompressedMean(weights, held, residuals, share)

    def _spans(self, indices: Sequence[int]) -> tuple[list[slice], int]:
        """Where each tensor lies in a flat array whose blocks the hosts own in turn; its size."""
        spans, block, hosts = [], 0, len(self._hosts)
        for index in indices:
            block += (self._first_blocks[index] - block) % hosts
            spans.append(slice(block * _BLOCK, block * _BLOCK + self._sizes[index]))
            block += _blocks(self._sizes[index])
        return spans, (block + -block % hosts) * _BLOCK

    def _own_blocks(self, flat: Array) -> Array:
        return flat.reshape(-1, len(self._hosts), _BLOCK)[:, self._host]

    def _owed(self, indices: Sequence[int], spans: list[slice], values: Array) -> Array:
        flat, residuals = np.zeros_like(values), self._residuals
        for index, span in zip(indices, spans, strict=True):
            if (owed := residuals.owed.get(name := self._model.names[index])) is None:
                continue
            most = residuals.most_repaid(name)
            if most == math.inf or not 0 < most * _norm(values[span]) < _norm(owed):
                flat[span] = owed
        return flat

    def _average_host(self, hop: "_Hops", values: Array) -> None:
        """Step 1. On a leader, `values` becomes its host's weighted mean."""
        if not self._leads:
            hop({self._leader: values}, {})
            return
        parts = hop({}, dict.fromkeys(self._followers, values))
        weights, finite, _ = hop.statuses(0)
        own = [weights[rank] for rank in self._hosts[self._host]]
        if finite and any(own):
            first, *shares = _shares([weight / max(own) for weight in own])
            values *= np.float32(first)
            for rank, share in zip(self._followers, shares, strict=True):
                values += parts[rank] * np.float32(share)

    def _spread(self, hop: "_Hops", payload: Array, others: list[tuple[int, int]]) -> None:
        """Steps 3 and 4, after which every rank has every owner's part of `payload`."""
        own = payload[:, self._host]
        parts = hop({rank: own for _, rank in others}, {rank: own for _, rank in others})
        for host, rank in others:
            payload[:, host] = parts[rank]
        if self._tiered and self._leads:
            hop(dict.fromkeys(self._followers, payload), {})
        elif self._tiered:
            payload[:] = hop({}, {self._leader: payload})[self._leader]

    def _encode(self, values: Array, residual: Array, payload: Array) -> Array:
        """Fills `payload` with the sum of the two, and returns what that leaves out."""
        left = np.empty_like(values)
        source, encoded, before, after = map(_as_tensors, (values, payload, residual, left))
        self._encoding.encode(source, encoded, before, after)
        return left

    def _decoded(self, payload: Array) -> Array:
        values = np.empty(payload.size // self._block_bytes * _BLOCK, np.float32)
        self._encoding.decode(_as_tensors(payload), _as_tensors(values))
        return values


class _Hops:
    """The all-to-alls of one reduction. Every message ends with its sender's status."""

    def __init__(self, communicator: Communicator, call: str, status: bytes) -> None:
        self._communicator, self._call = communicator, call
        self._status = np.frombuffer(status, np.uint8)
        self._heard: list[bytes] = []

    def __call__(
        self, outgoing: Mapping[int, Array], alike: Mapping[int, Array]
    ) -> dict[int, Array]:
        """Sends some ranks an array, and returns one from each rank in `alike`, shaped like it."""
        ranks, tail = range(self._communicator.world_size), len(self._status)
        sent = [
            np.concatenate([outgoing.get(rank, _NOTHING).ravel().view(np.uint8), self._status])
            for rank in ranks
        ]
        received = [np.empty(alike.get(rank, _NOTHING).nbytes + tail, np.uint8) for rank in ranks]
        self._communicator.all_to_all(sent, received, call=self._call)
        self._heard = [each[-tail:].tobytes() for each in received]
        return {r: received[r][:-tail].view(a.dtype).reshape(a.shape) for r, a in alike.items()}

    def statuses(self, tensors: int) -> _Statuses:
        weights, finite = zip(*map(_STATUS.unpack_from, self._heard), strict=True)
        masks = [np.frombuffer(each, np.uint8, offset=_STATUS.size) for each in self._heard]
        held = np.unpackbits(np.bitwise_or.reduce(masks), count=tensors).nonzero()[0]
        return _Statuses(list(weights), all(finite), held.tolist())


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _shares(weights: list[float]) -> list[float]:
    total = sum(weights)
    return [weight / total for weight in weights]


def _norm(values: Array) -> float:
    return math.sqrt(np.einsum("i,i", values, values))  # not a dot product, which starts threads


@functools.lru_cache(maxsize=256)
def _floats_layout(count: int) -> Layout:
    return Layout([Spec("values", "float32", (count,))])


def _as_tensors(array: Array) -> Tensors:
    """A contiguous array of float32 or of bytes, as the codec takes it."""
    layout = bytes_layout(array.size) if array.dtype == np.uint8 else _floats_layout(array.size)
    return layout.write([array.reshape(-1)], "{}").tensors
