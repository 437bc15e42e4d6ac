"""torch's collectives on CPU tensors, made from a `Communicator`'s.

Each method checks its arguments and returns a `PlannedCall`, to run now or on another thread. Its
`call` spells out all that the ranks must agree on, so that ranks which differ raise before anything
is written.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from ..._collective import Communicator, LayoutCache, gather_arrays
from ..._tensors.arrays import Array, as_array
from ...errors import TensorMismatchError
from .failures import UnusableArgumentError
from .memory import WrittenTensor, apart, described, flat, overwrite, raw, usable

_NATIVE_OPS = {"SUM": "sum", "AVG": "mean", "MIN": "min", "MAX": "max"}
_FOLDS: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}
_HALVES = (torch.float16, torch.bfloat16)
_OPS_OF_DTYPE = {
    **dict.fromkeys((torch.complex32, torch.complex64, torch.complex128), ("SUM", "AVG")),
    **dict.fromkeys(
        (*_HALVES, torch.float32, torch.float64), ("SUM", "AVG", "PRODUCT", "MIN", "MAX")
    ),
    **dict.fromkeys(
        (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
        ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"),
    ),
}
_NOTHING = np.empty(0, np.uint8)


class PlannedCall(NamedTuple):
    """A collective whose arguments have been checked."""

    call: str
    run: Callable[[], object]
    written: list[Tensor]


class _Shares(msgspec.Struct, array_like=True):
    """How many elements one rank of an all-to-all sends to each rank, and expects of each."""

    sent: list[int]
    expected: list[int]


class TensorCollectives:
    """One rank's collectives. Plans may be made on any thread, and are run one at a time."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._rank, self._size = communicator.rank, communicator.world_size
        self._layouts = LayoutCache()

    def check_rank(self, rank: int) -> None:
        if not 0 <= rank < self._size:
            raise UnusableArgumentError(f"there is no rank {rank} in a group of {self._size}")

    def barrier(self) -> PlannedCall:
        return PlannedCall(
            "barrier()", lambda: self._communicator.all_gather(b"", call="barrier()"), []
        )

    def broadcast(self, tensor: Tensor, root: int) -> PlannedCall:
        self.check_rank(root)
        receiving = root != self._rank
        tensor = usable(tensor, written=receiving)
        call = f"broadcast of {described(tensor)} "

        def run() -> None:
            destination = WrittenTensor(tensor)
            layout, output = self._layouts.write(raw(destination.flat))
            self._communicator.broadcast(layout, output.tensors, root, call=call)
            if receiving:
                destination.finish()

        return PlannedCall(call.strip(), run, [tensor] if receiving else [])

    def reduce(self, tensor: Tensor, op: str, root: int | None = None) -> PlannedCall:
        """Reduces into every rank's tensor, or only into the root's."""
        if root is not None:
            self.check_rank(root)
        receiving = root in (None, self._rank)
        tensor = usable(tensor, written=receiving, sparse=root is None)
        _check_op(tensor, op)
        if tensor.is_sparse:
            return self._sum_sparse(tensor, op)
        name = "all_reduce" if root is None else f"reduce to rank {root}"
        call = f"{name} of {described(tensor, shape=True)} "

        def run() -> None:
            destination = WrittenTensor(tensor if receiving else tensor.clone())
            values = _real(destination.flat)
            if op in _NATIVE_OPS:
                layout, output = self._layouts.write(as_array(values, "a tensor"), read_first=True)
                self._communicator.reduce(
                    layout, output.tensors, output.tensors, op=_NATIVE_OPS[op], call=call
                )
            else:  # each rank reduces a share, and then all gather the shares
                shares, whole_call = values.tensor_split(self._size), f"{call}({op})"
                own = self._fold_shares(shares, op, whole_call)
                self._move([own], shares, whole_call)
            destination.finish()

        return PlannedCall(call.strip(), run, [tensor] if receiving else [])

    def reduce_coalesced(self, tensors: Sequence[Tensor], op: str) -> PlannedCall:
        """An all-reduce of several tensors, joined into one for each dtype."""
        tensors = [usable(tensor, written=True) for tensor in tensors]
        by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for tensor in tensors:
            _check_op(tensor, op)
            by_dtype.setdefault(tensor.dtype, []).append(tensor)
        contents = ", ".join(described(tensor, shape=True) for tensor in tensors)
        call = f"all_reduce_coalesced of {contents} ({op})"

        def run() -> None:
            self._communicator.all_gather(b"", call=call)
            for alike in by_dtype.values():
                with torch.autocast("cpu", enabled=False):  # which refuses the other half type
                    joined = torch.cat([flat(tensor) for tensor in alike])
                self.reduce(joined, op).run()
                for tensor, part in zip(alike, _cut(joined, alike), strict=True):
                    overwrite(tensor, part)

        return PlannedCall(call, run, list(tensors))

    def all_gather(self, outputs: Sequence[Tensor], tensor: Tensor) -> PlannedCall:
        tensor = usable(tensor)
        outputs = self._one_for_each_rank(outputs, tensor, written=True)
        call = f"all_gather of {_sizes(outputs)}"
        own = outputs[self._rank]

        def run() -> None:
            in_place = own.data_ptr() == tensor.data_ptr()  # as `fully_shard` gathers
            self._move([tensor] if in_place else apart([tensor], outputs), outputs, call)

        return PlannedCall(call, run, outputs)

    def all_gather_single(self, output: Tensor, tensor: Tensor) -> PlannedCall:
        output, tensor = usable(output, written=True), usable(tensor)
        self._check_whole(output, tensor, "output", "input")

        def run() -> None:
            destination = WrittenTensor(output)
            self.all_gather(destination.flat.tensor_split(self._size), tensor).run()
            destination.finish()

        return PlannedCall(f"all_gather of {described(tensor)}", run, [output])

    def gather(self, outputs: Sequence[Tensor], tensor: Tensor, root: int) -> PlannedCall:
        self.check_rank(root)
        tensor = usable(tensor)
        call = f"gather to rank {root} of {described(tensor)}"
        outputs = self._at_root(outputs, tensor, root, written=True)

        def run() -> None:
            outgoing = self._only(root, apart([tensor], outputs)[0])
            self._move(outgoing, outputs or [None] * self._size, call)

        return PlannedCall(call, run, outputs)

    def gather_single(self, output: Tensor, tensor: Tensor, root: int) -> PlannedCall:
        if root != self._rank:
            return self.gather([], tensor, root)
        output, tensor = usable(output, written=True), usable(tensor)
        self._check_whole(output, tensor, "output", "input")

        def run() -> None:
            destination = WrittenTensor(output)
            self.gather(destination.flat.tensor_split(self._size), tensor, root).run()
            destination.finish()

        return PlannedCall(f"gather to rank {root} of {described(tensor)}", run, [output])

    def scatter(self, output: Tensor, inputs: Sequence[Tensor], root: int) -> PlannedCall:
        self.check_rank(root)
        output = usable(output, written=True)
        call = f"scatter from rank {root} of {described(output)}"
        inputs = self._at_root(inputs, output, root, written=False)

        def run() -> None:
            outgoing = apart(inputs, [output])
            self._move(outgoing or [None] * self._size, self._only(root, output), call)

        return PlannedCall(call, run, [output])

    def reduce_scatter(self, output: Tensor, inputs: Sequence[Tensor], op: str) -> PlannedCall:
        output = usable(output, written=True)
        inputs = self._one_for_each_rank(inputs, output, written=False)
        _check_op(output, op)
        call = f"reduce_scatter of {_sizes(inputs)} ({op})"

        def run() -> None:
            result = self._fold_shares([_real(flat(each)) for each in inputs], op, call)
            overwrite(output, result.view(output.dtype))

        return PlannedCall(call, run, [output])

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, op: str) -> PlannedCall:
        output, tensor = usable(output, written=True), usable(tensor)
        self._check_whole(tensor, output, "input", "output")
        _check_op(output, op)

        def run() -> None:
            self.reduce_scatter(output, flat(tensor).tensor_split(self._size), op).run()

        return PlannedCall(f"reduce_scatter of {described(output)} ({op})", run, [output])

    def all_to_all(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> PlannedCall:
        self._check_count(inputs)
        self._check_count(outputs)
        inputs = [usable(tensor) for tensor in inputs]
        outputs = [usable(tensor, written=True) for tensor in outputs]
        _check_dtypes([*inputs, *outputs])
        call = f"all_to_all of {inputs[0].dtype}"
        own = _Shares([t.numel() for t in inputs], [t.numel() for t in outputs])

        def run() -> None:
            encoded = self._communicator.all_gather(msgspec.msgpack.encode(own), call=call)
            _check_shares([msgspec.msgpack.decode(each, type=_Shares) for each in encoded], call)
            self._move(apart(inputs, outputs), outputs, call)

        return PlannedCall(call, run, list(outputs))

    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
    ) -> PlannedCall:
        """The rows are each rank's part of the first dimension, or empty for equal parts."""
        output, tensor = usable(output, written=True), usable(tensor)
        _check_dtypes([output, tensor])
        expected = self._split(output, output_rows, "output")
        sent = self._split(tensor, input_rows, "input")

        def run() -> None:
            destination = WrittenTensor(output)
            parts = destination.flat.split_with_sizes(expected)
            self.all_to_all(parts, flat(tensor).split_with_sizes(sent)).run()
            destination.finish()

        return PlannedCall(f"all_to_all of {tensor.dtype}", run, [output])

    def in_turn(self, name: str, plans: Sequence[PlannedCall]) -> PlannedCall:
        """Several collectives as one, which writes nothing unless the ranks agree on them all."""
        call = f"{name}({'; '.join(plan.call for plan in plans)})"

        def run() -> None:
            if len(plans) != 1:
                self._communicator.all_gather(b"", call=call)
            for plan in plans:
                plan.run()

        return PlannedCall(call, run, [tensor for plan in plans for tensor in plan.written])

    def _sum_sparse(self, tensor: Tensor, op: str) -> PlannedCall:
        """Gathers every rank's entries, and adds up those that have the same index."""
        if op != "SUM":
            raise UnusableArgumentError(f"a sparse tensor can be reduced only by SUM, not by {op}")
        dims, shape = tensor.sparse_dim(), list(tensor.shape)
        call = f"all_reduce of {tensor.dtype}{shape} with {dims} sparse dimensions"

        def run() -> None:
            own = tensor.detach().coalesce()
            entries = as_array(own.indices().T.contiguous(), "a tensor's indices")
            indices = gather_arrays(self._communicator, entries, call)
            counts = [len(each) for each in indices]
            values = own.values().new_empty(sum(counts), *shape[dims:])
            self._move([own.values()], values.split_with_sizes(counts), call)
            joined = torch.tensor(np.concatenate(indices).T, device="cpu")
            total = torch.sparse_coo_tensor(
                joined, values, shape, device="cpu", check_invariants=True
            )
            overwrite(tensor, total.coalesce())

        return PlannedCall(call, run, [tensor])

    def _move(
        self, outgoing: Sequence[Tensor | None], incoming: Sequence[Tensor | None], call: str
    ) -> None:
        """`Communicator.all_to_all` for tensors. None stands for nothing to send or to receive."""
        destinations = [None if each is None else WrittenTensor(each) for each in incoming]
        sources: list[Array] = [_NOTHING if each is None else raw(each) for each in outgoing]
        targets = [_NOTHING if each is None else raw(each.flat) for each in destinations]
        self._communicator.all_to_all(sources, targets, call=call)
        for destination in filter(None, destinations):
            destination.finish()

    def _fold_shares(self, shares: Sequence[Tensor], op: str, call: str) -> Tensor:
        """Sends each rank its flat share, and reduces those that come, in rank order.

        Half floats are reduced in float32 and rounded once, as in the native reduction.
        """
        own = shares[self._rank]
        received = [torch.empty_like(own) for _ in shares]
        self._move(shares, received, call)
        first = received[0].float() if own.dtype in _HALVES else received[0]
        total = functools.reduce(lambda a, b: _FOLDS[op](a, b, out=a), received[1:], first)
        return (total.div_(self._size) if op == "AVG" else total).to(own.dtype)

    def _only(self, rank: int, tensor: Tensor) -> list[Tensor | None]:
        return [tensor if each == rank else None for each in range(self._size)]

    def _check_count(self, tensors: Sequence[Tensor]) -> None:
        if len(tensors) != self._size:
            raise UnusableArgumentError(
                f"the list has {len(tensors)} tensors, but the group has {self._size} ranks"
            )

    def _one_for_each_rank(
        self, tensors: Sequence[Tensor], own: Tensor, *, written: bool
    ) -> list[Tensor]:
        """Checks a list whose entry for this rank must be like `own`."""
        self._check_count(tensors)
        tensors = [usable(tensor, written=written) for tensor in tensors]
        _check_dtypes([own, *tensors])
        _check_entry(tensors, self._rank, own)
        return tensors

    def _at_root(
        self, tensors: Sequence[Tensor], own: Tensor, root: int, *, written: bool
    ) -> list[Tensor]:
        """Checks the list that only the root has, whose entries must all be like `own`."""
        if root != self._rank:
            return []
        tensors = self._one_for_each_rank(tensors, own, written=written)
        for rank in range(self._size):
            _check_entry(tensors, rank, own)
        return tensors

    def _check_whole(self, whole: Tensor, part: Tensor, whole_name: str, part_name: str) -> None:
        _check_dtypes([whole, part])
        if whole.numel() != self._size * part.numel():
            raise UnusableArgumentError(
                f"the {whole_name} has {whole.numel()} elements, but must have {self._size} times "
                f"the {part_name}'s {part.numel()}"
            )

    def _split(self, tensor: Tensor, rows: Sequence[int], name: str) -> list[int]:
        """How many elements each rank's rows hold."""
        length = len(tensor) if tensor.ndim else 1
        counts = [int(each) for each in rows] or [length // self._size] * self._size
        if len(counts) != self._size or sum(counts) != length or min(counts) < 0:
            raise UnusableArgumentError(
                f"the {name}'s first dimension, {length}, cannot be split among {self._size} ranks "
                + (f"as {counts}" if len(rows) else "equally")
            )
        return [count * tensor.shape[1:].numel() for count in counts]


def _real(values: Tensor) -> Tensor:
    """Flat values, with each complex number as two real ones."""
    return values.view(values.dtype.to_real()) if values.is_complex() else values


def _cut(joined: Tensor, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return joined.split_with_sizes([tensor.numel() for tensor in tensors])


def _sizes(tensors: Sequence[Tensor]) -> str:
    """Describes one tensor for each rank, and only once if they are alike."""
    each = [described(tensor) for tensor in tensors]
    return each[0] if len(set(each)) == 1 else ", ".join(each)


def _check_op(tensor: Tensor, op: str) -> None:
    if op not in (ops := _OPS_OF_DTYPE.get(tensor.dtype, ())):
        choices = f"use {', '.join(ops)}" if ops else "convert it to another dtype"
        raise UnusableArgumentError(f"{tensor.dtype} cannot be reduced by {op}; {choices}")


def _check_dtypes(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor.dtype != tensors[0].dtype:
            raise UnusableArgumentError(
                f"the tensors must have one dtype, not {tensors[0].dtype} and {tensor.dtype}"
            )


def _check_entry(tensors: Sequence[Tensor], rank: int, own: Tensor) -> None:
    if tensors[rank].numel() != own.numel():
        raise UnusableArgumentError(
            f"the list's tensor {rank} has {tensors[rank].numel()} elements, "
            f"but this rank's own tensor has {own.numel()}"
        )


def _check_shares(shares: Sequence[_Shares], call: str) -> None:
    """Raises, alike on every rank, if any pair of ranks disagrees on a size."""
    sent = np.array([each.sent for each in shares])
    expected = np.array([each.expected for each in shares]).T
    for source, target in np.argwhere(sent != expected)[:1]:
        raise TensorMismatchError(
            f"{call}: rank {source} sends {sent[source, target]} elements to rank {target}, "
            f"which expects {expected[source, target]}"
        )
