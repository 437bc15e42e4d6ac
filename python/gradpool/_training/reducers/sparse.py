"""Averages sparse gradients as sparse ones: each rank gets all the rows, and sums them alike."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from ..._base.wording import quoted
from ..._collective import Communicator
from ..._tensors.arrays import Array, numpy_dtype
from ..._tensors.layout import Layout
from ..._tensors.rows import sum_repeats

_PIECE_BYTES = 32 << 20  # of a rank's rows, in one message


class SparseGradient(NamedTuple):
    """A gradient that is zero except at some positions of its first `dimensions`."""

    dimensions: int
    ids: Array  # the positions, flattened, as int64
    values: Array  # a flat row for each


class _SentGradient(msgspec.Struct, array_like=True):
    """A `SparseGradient` in a message. Its values are of the tensor's dtype."""

    dimensions: int
    width: int
    ids: bytes
    values: bytes


# By tensor. None says that the rank has a dense gradient for it.
_decoder = msgspec.msgpack.Decoder(dict[int, _SentGradient | None])


def average_sparse(
    communicator: Communicator,
    layout: Layout,
    own: Mapping[int, SparseGradient],
    dense: Collection[int],
    weights: Sequence[float],
) -> tuple[dict[int, SparseGradient], tuple[int, int] | None]:
    """The weighted means, and the lowest rank and tensor that are not finite. It is a collective.

    `dense` lists this rank's dense gradients that are sparse on another rank, which is a TypeError
    on all. A mean has the rows of the ranks with weight, and the same bits on every rank.
    """
    message: dict[int, _SentGradient | None] = dict.fromkeys(dense)
    for index, (dimensions, ids, values) in own.items():
        message[index] = _SentGradient(dimensions, values.shape[1], ids.tobytes(), values.tobytes())
    heard = list(map(_decoder.decode, _gather(communicator, msgspec.msgpack.encode(message))))
    shares = np.array(weights) / (max(weights) or 1)  # so that their sum cannot overflow
    shares /= shares.sum() or 1

    means, refused = {}, []
    for index in sorted(set().union(*heard)):
        spec = layout.specs[index]
        given = _alike(
            {rank: each[index] for rank, each in enumerate(heard) if index in each}, spec.name
        )
        all_ids, terms = [], []
        for rank, rows in given.items():
            values = np.frombuffer(rows.values, numpy_dtype(spec.dtype)).astype(spec.wide_dtype)
            if weights[rank]:
                if not np.isfinite(values).all():
                    refused.append((rank, index))
                with np.errstate(all="ignore"):
                    values *= shares[rank]
                all_ids.append(np.frombuffer(rows.ids, np.int64))
                terms.append(values.reshape(len(all_ids[-1]), rows.width))
        if terms:
            summed = sum_repeats(np.concatenate(all_ids), np.concatenate(terms))
            means[index] = SparseGradient(rows.dimensions, *summed)
    return means, min(refused, default=None)


def _alike(given: dict[int, _SentGradient | None], name: str) -> dict[int, _SentGradient]:
    """One tensor's gradients by rank. Raises unless all are sparse, and in the same way."""
    sparse = {rank: rows for rank, rows in given.items() if rows is not None}
    first = min(sparse)
    for rank, rows in given.items():
        if rows is None or rows.dimensions != sparse[first].dimensions:
            other = "dense" if rows is None else "sparse in other dimensions"
            raise TypeError(
                f"gradient {quoted(name)} is sparse on rank {first} but {other} on rank {rank}; "
                "build the same model on every rank"
            )
    return sparse


def _gather(communicator: Communicator, message: bytes) -> list[bytes]:
    """Every rank's message, however long. Each piece begins by saying whether more follow."""
    pieces: list[list[bytes]] = []
    while not pieces or any(piece[0] for piece in pieces[-1]):
        start = len(pieces) * _PIECE_BYTES
        more = bytes([start + _PIECE_BYTES < len(message)])
        piece = more + message[start : start + _PIECE_BYTES]
        pieces.append(communicator.all_gather(piece, call="step"))
    return [b"".join(piece[1:] for piece in each) for each in zip(*pieces, strict=True)]
