"""The C++ core. `indices` is always an increasing list of tensor indices, or None for all."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from _typeshed import ReadableBuffer
from numpy.typing import NDArray

_Indices = Sequence[int] | None
_Contribution = tuple[Tensors, float, float]  # with its weight and damping

DTYPES: dict[str, int]  # the code of each dtype, by NumPy's name
OPS: dict[str, int]  # the code of each operation of `Exchange.reduce`
OPTIMIZERS: dict[str, int]  # the code of each class in gradpool.optim; 0 is no optimizer
MASTER_SLOT: int  # the number of a half type's float32 copy among a tensor's state arrays

def fold_for_crc32(data: ReadableBuffer, crc: int, /) -> bytes | None:
    """See cpp/kernels/crc32.h."""

def simd_level() -> str: ...
def select_simd(name: str, /) -> None: ...
def num_threads() -> int: ...
def set_num_threads(count: int, /) -> None: ...
def send_now(fd: int, data: bytes, /) -> int:
    """Returns 0 in place of any error."""

def receive_now(fd: int, target: memoryview, fds: list[int] | None, /) -> int | None:
    """Returns None if it would block."""

def readable(fd: int, /) -> bool: ...
def array_over(capsule: object, dtype: np.dtype[Any], /) -> NDArray[Any]:
    """A writable array over the memory of a DLPack capsule, which it keeps."""

class Spinner:
    def receive(self, fd: int, target: memoryview, fds: list[int] | None, /) -> int | None:
        """`receive_now` after a brief wait without sleeping, or None if nothing came."""

class Region:
    """Zeroed memory that costs nothing until touched. See cpp/store/region.h."""

    @staticmethod
    def allocate(size: int, /) -> Region: ...
    @staticmethod
    def allocate_shared(size: int, /) -> Region: ...
    @staticmethod
    def attach(fd: int, writable: bool, /) -> Region: ...
    @property
    def size(self) -> int: ...
    @property
    def fd(self) -> int: ...
    def resident_bytes(self) -> int: ...
    def use_huge_pages(self) -> None: ...
    def evict(self) -> None: ...
    def divorce(self) -> None: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

class Tensors:
    """Pointers to some or all of a layout's tensors. Keeps their memory alive."""

    @property
    def writable(self) -> bool: ...
    @property
    def nbytes(self) -> int:
        """The packed size: end to end, each padded to 64 bytes."""
    @property
    def indices(self) -> list[int] | None: ...
    def __len__(self) -> int: ...
    def lies_in(self, others: Tensors, /) -> bool:
        """Whether each tensor here is at the same address as the same tensor of `others`."""
    def packed_copy(self) -> Tensors: ...
    def arrays(self) -> list[NDArray[Any]]: ...
    def crosses(self, other: Tensors, /) -> bool:
        """Whether any memory is shared, other than by the same tensor in the same place."""
    def segments(self) -> list[memoryview]:
        """Flat byte buffers over the tensors' own memory that together are the packed form."""
    def copy_to(self, target: Tensors, check: bool, /) -> int | None:
        """Copies every tensor here; with `check`, also returns `first_refused()`."""
    def first_refused(self) -> int | None:
        """The first tensor with a NaN, or with an infinity unless it is a buffer."""

class Layout:
    """A model's tensors, each as (dtype, its code, shape, whether it is a buffer)."""

    def __init__(
        self, specs: Sequence[tuple[np.dtype[Any], int, Sequence[int], bool]], /
    ) -> None: ...
    def packed_bytes(self, indices: _Indices, /) -> int: ...
    def bind(
        self,
        objects: list[Any],
        indices: _Indices,
        unwrap: Callable[[Any], Any],
        convert: Callable[[int, Any], NDArray[Any]],
        writable: bool,
        /,
    ) -> Tensors:
        """Points at a user's arrays, one for each index, skipping None.

        `unwrap` makes an array of another object. `convert` copies or refuses an array that has
        the wrong dtype, shape or memory order.
        """
    def bind_plain(self, model: object, names: list[str], writable: bool, /) -> Tensors | None:
        """`bind` for a whole list, or a dict in the order of `names`, that needs no converting."""
    def empty(self, indices: _Indices, /) -> Tensors: ...
    def packed(self, buffer: ReadableBuffer, indices: _Indices, /) -> Tensors: ...

class Codec:
    """See cpp/compression/codec.h. A payload is one tensor of bytes."""

    def __init__(self, kind: int, fraction: float, /) -> None: ...
    def payload_bytes(self, layout: Layout, indices: _Indices, /) -> int: ...
    def encode(
        self,
        source: Tensors,
        payload: Tensors,
        before: Tensors | None,
        after: Tensors | None,
        spike: float,
        decay: float,
        shares: tuple[float, float],
        /,
    ) -> None: ...
    def decode(self, payload: Tensors, target: Tensors, /) -> bool: ...

class CatchUp:
    """See cpp/compression/catch_up.h."""

    def __init__(
        self, history: int, moves: Sequence[int], sent: bytes, sizes: Sequence[int], /
    ) -> None: ...

class RoundedModel:
    """A server's copy of its model for pulls of changes. See cpp/compression/rounded_model.h."""

    def __init__(self, layout: Layout, codec: Codec, history: int, /) -> None: ...
    def note_round(self, version: int, indices: Sequence[int], /) -> None: ...
    def pull(
        self, exact: Tensors, version: int, history: int, moves: Sequence[int], /
    ) -> tuple[int, list[int], bytes, list[int], NDArray[np.uint8]] | None:
        """A `CatchUp`'s arguments and its payload, or None if a later version has been pulled."""
    @property
    def resident_bytes(self) -> int: ...

class RoundedReplica:
    """A client's copy of a `RoundedModel`."""

    def __init__(self, layout: Layout, codec: Codec, /) -> None: ...
    def progress(self, indices: _Indices, /) -> tuple[int, list[int]]: ...
    def payload_bytes(self, indices: _Indices, plan: CatchUp, /) -> int: ...
    def apply(self, plan: CatchUp, payload: Tensors, target: Tensors, /) -> bool: ...

class LosslessModel:
    """A sender's copy for exact changes. See cpp/compression/lossless_model.h."""

    def __init__(self, layout: Layout, history: int, /) -> None: ...
    def pull(
        self, exact: Tensors, version: int, history: int, moves: Sequence[int], /
    ) -> tuple[int, list[int], bytes, list[int], NDArray[np.uint8]]: ...
    @property
    def resident_bytes(self) -> int: ...

class LosslessReplica:
    """A receiver's copy of a `LosslessModel`."""

    def __init__(self, layout: Layout, /) -> None: ...
    def progress(self, indices: _Indices, /) -> tuple[int, list[int]]: ...
    def payload_bytes(self, indices: _Indices, plan: CatchUp, /) -> int: ...
    def apply(self, plan: CatchUp, payload: Tensors, target: Tensors, /) -> bool: ...

class Pinned(Tensors):
    """Tensors of one version of a store, which stay unchanged while they are referenced."""

    @property
    def version(self) -> int: ...
    def placement(self) -> tuple[list[tuple[int, int]], list[int] | None]:
        """The version's planes as (id, descriptor), and each tensor's plane if they are several."""
    def retire(self) -> None:
        """Ensures that this memory is never written again, even once it is unpinned."""

def in_planes(
    layout: Layout,
    planes: tuple[Region, ...],
    table: Sequence[int] | None,
    indices: _Indices,
    lease: object,
    /,
) -> Tensors:
    """The tensors that another process's `Pinned.placement()` describes. Keeps `lease` alive."""

class Store:
    """A model's immutable versions. See cpp/store/store.h."""

    def __init__(self, initial: Tensors, version: int, shared: bool, /) -> None: ...
    def pin(self, indices: _Indices, /) -> Pinned: ...
    def share(self) -> None: ...
    def overwrite(self, values: Tensors, advance: int = 0) -> None: ...
    def trim(self, idle_milliseconds: int, /) -> None: ...
    @property
    def version(self) -> int: ...
    @property
    def resident_bytes(self) -> int: ...
    @property
    def planes_dropped(self) -> int: ...

class Reduced:
    """What a reduction found out. It is the same on every rank."""

    @property
    def weights(self) -> list[float]:
        """Each rank's."""
    @property
    def indices(self) -> list[int]:
        """The tensors that were written."""
    @property
    def refused(self) -> tuple[int, int] | None:
        """The lowest rank that failed the finite check, and its first such tensor."""

class ArrayPlan:
    """What repeated reductions of one array in place have in common."""

    def __init__(self, layout: Layout, op: int, hierarchical: bool, signature: int, /) -> None: ...

def reduce_array(
    plan: ArrayPlan, exchange: Exchange, network: object, array: Any, /
) -> bool | None:
    """Whether the ranks agreed. None, with nothing sent, if the plan is not for such an array."""

class Exchange:
    """One rank's end of a group, with its collectives. See cpp/collective.

    A collective returns None or False if the ranks passed different signatures.

    `network` has `carry(transfers)` and `check(awaited)`, which are called back.
    """

    HEADER_BYTES: int
    @staticmethod
    def largest_part(team: int, /) -> int: ...
    @staticmethod
    def mailbox_bytes(ranks: int, slot_bytes: int, /) -> int: ...
    def __init__(
        self,
        rank: int,
        mailboxes: Sequence[Region | None],
        hosts: Sequence[int],
        slot_bytes: int,
        long_part_bytes: int,
        long_one_hop_bytes: int,
        /,
    ) -> None: ...
    @property
    def bytes_sent(self) -> list[int]:
        """To each rank."""
    def reduce(
        self,
        network: object,
        signature: int,
        source: Tensors,
        target: Tensors,
        op: int,
        weight: float,
        hierarchical: bool,
        check: bool,
        /,
    ) -> Reduced | None: ...
    def broadcast(
        self, network: object, signature: int, tensors: Tensors, root: int, /
    ) -> bool: ...
    def all_gather(
        self, network: object, signature: int, message: bytes, limit: int, /
    ) -> list[bytes] | None: ...
    def all_to_all(
        self,
        network: object,
        signature: int,
        outgoing: Sequence[NDArray[Any]],
        incoming: Sequence[NDArray[Any]],
        /,
    ) -> bool: ...

def overlapping(tensors: Tensors, /) -> list[int]:
    """The indices of the tensors that share memory with another."""

class Rule:
    """An optimizer, by its code, and its hyperparameters."""

    def __init__(
        self,
        optimizer: int,
        lr: float,
        momentum: float = ...,
        dampening: float = ...,
        weight_decay: float = ...,
        betas: tuple[float, float] = ...,
        eps: float = ...,
        alpha: float = ...,
        nesterov: bool = ...,
        centered: bool = ...,
    ) -> None: ...

class Rules:
    """The rule of each tensor: `groups` indexes `rules`, or is empty if all take the first."""

    def __init__(self, rules: Sequence[Rule], groups: Sequence[int], /) -> None: ...

class OptimizerState:
    """The step counts and state arrays of a model's tensors. See cpp/step/optimizer.h."""

    def __init__(self, layout: Layout, /) -> None: ...
    def record(self, index: int, /) -> tuple[int, int, int]:
        """A tensor's optimizer class, step count and mask of arrays in use."""
    def set_record(self, index: int, optimizer: int, steps: int, slots: int, /) -> None: ...
    def array(self, index: int, slot: int, /) -> NDArray[np.uint8]: ...
    def conflict(self, rules: Rules, indices: _Indices, /) -> int | None: ...
    @property
    def resident_bytes(self) -> int: ...

class Accumulator:
    """A running weighted sum of contributions."""

    def __init__(self, layout: Layout, /) -> None: ...
    def add(self, tensors: Tensors, weight: float, damping: float, /) -> None: ...
    def clear(self) -> None: ...
    @property
    def count(self) -> int: ...
    @property
    def resident_bytes(self) -> int: ...

def commit(
    store: Store,
    contributions: tuple[_Contribution, ...],
    accumulator: Accumulator | None,
    rules: Rules | None,
    state: OptimizerState,
    parameters: bool,
    clip_norm: float | None,
    trim: float | None,
    /,
) -> float:
    """Combines, steps and publishes the next version. Returns the gradient's norm."""

def apply(
    layout: Layout,
    contributions: tuple[_Contribution, ...],
    mean: bool,
    outputs: tuple[Tensors, ...],
    rules: Rules | None,
    state: OptimizerState | None,
    clip_norm: float | None,
    /,
) -> float:
    """Combines, steps from `outputs[0]` if there are rules, and writes every output."""

# A tensor, how many elements of row 0 lie before it, int64 ids, and a row of values for each.
_Rows = tuple[int, int, NDArray[Any], NDArray[Any]]

def write_drift(anchors: Tensors, current: Tensors, target: Tensors, /) -> bool:
    """See cpp/step/drift.h."""

def copy_to_both(source: Tensors, first: Tensors, second: Tensors, /) -> None:
    """See cpp/step/drift.h."""

def take_rows(table: Tensors, rows: _Rows, /) -> None:
    """Fills in the rows' values. See cpp/step/rows.h."""

def sum_rows(ids: NDArray[Any], values: NDArray[Any], /) -> tuple[NDArray[Any], NDArray[Any]]:
    """The distinct ids in increasing order, and the sum of each one's float32 or float64 rows."""

def commit_rows(
    store: Store,
    contributions: tuple[tuple[Tensors | None, float, float, tuple[_Rows, ...]], ...],
    accumulator: Accumulator | None,
    rules: Rules,
    state: OptimizerState,
    clip_norm: float | None,
    trim: float | None,
    /,
) -> float:
    """`commit` for gradients with rows. Tensors that are None are in the accumulator."""
