"""The class that torch.distributed calls. Its names and arguments are torch's."""

import datetime
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import BarrierOptions, Store

from ..._base.wording import listed
from ..._collective import Communicator
from .._untraced import untraced
from . import NAME
from .failures import RankTimeoutError, UnusableArgumentError, for_torch
from .rank import BackendRank
from .work import BackendWork

_T = TypeVar("_T")
_Tensors = Tensor | Sequence[Tensor]  # torch passes one tensor bare, or as a list of one
_Lists = Sequence[Tensor] | Sequence[Sequence[Tensor]]  # and a list bare, or in a list of one


def create(options: Any) -> "GradpoolProcessGroup":
    """Forms a process group. torch calls it on each of the group's ranks."""
    rank, size, everyone = options.group_rank, options.group_size, options.global_ranks_in_group
    timeout, note = options.timeout.total_seconds(), ""
    if everyone and everyone != list(range(size)):
        note = f" (ranks count within the subgroup of the global ranks {listed(everyone)})"
    try:
        communicator = Communicator.from_store(options.store, rank, size, timeout)
        return GradpoolProcessGroup(options.store, rank, size, BackendRank(communicator, note))
    except Exception as error:
        raise for_torch(error, note) from None


# torch's stubs give most of these methods several signatures, and each one here takes them all.
# mypy: disable-error-code="override, assignment"
@untraced
class GradpoolProcessGroup(dist.ProcessGroup):
    """A process group whose calls go to a `BackendRank`.

    Methods that torch has renamed are here under both names, for the releases that use each.
    """

    supports_coalescing = supports_splitting = False  # which torch asks of `_get_backend()`

    def __init__(self, store: Store, rank: int, size: int, backend: BackendRank) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._store, self._backend = store, backend
        self._group_name = self._group_description = ""

    def allreduce(self, tensors: _Tensors, opts: Any = None) -> BackendWork:
        tensor = _one(tensors)
        return self._backend.start(
            "all_reduce", lambda c: c.reduce(tensor, _op(opts)), [tensor], opts
        )

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> BackendWork:
        return self._backend.start(
            "all_reduce_coalesced", lambda c: c.reduce_coalesced(tensors, _op(opts)), tensors, opts
        )

    def reduce(self, tensors: _Tensors, opts: Any = None, op: Any = None) -> BackendWork:
        tensor = _one(tensors)
        op = opts if op is None else op
        return self._backend.start(
            "reduce", lambda c: c.reduce(tensor, _op(op), _root(opts)), [tensor], opts
        )

    def broadcast(self, tensors: _Tensors, opts: Any = None) -> BackendWork:
        tensor = _one(tensors)
        return self._backend.start(
            "broadcast", lambda c: c.broadcast(tensor, _root(opts)), [tensor], opts
        )

    def allgather(self, outputs: _Lists, inputs: _Tensors, opts: Any = None) -> BackendWork:
        gathered, tensor = _list(outputs), _one(inputs)
        return self._backend.start(
            "all_gather", lambda c: c.all_gather(gathered, tensor), gathered, opts, [tensor]
        )

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> BackendWork:
        return self._backend.start(
            "all_gather", lambda c: c.all_gather_single(output, tensor), [output], opts, [tensor]
        )

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> BackendWork:
        """`outputs` has a list for each rank, with a tensor for each input."""
        name = "all_gather_coalesced"
        return self._backend.start(
            name,
            lambda c: c.in_turn(
                name, [c.all_gather(each, tensor) for tensor, *each in _zipped(inputs, *outputs)]
            ),
            [tensor for each in outputs for tensor in each],
            opts,
            inputs,
        )

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> BackendWork:
        name = "all_gather_coalesced"
        return self._backend.start(
            name,
            lambda c: c.in_turn(name, [c.all_gather_single(*p) for p in _zipped(outputs, inputs)]),
            outputs,
            opts,
            inputs,
        )

    def gather(self, outputs: _Lists, inputs: _Tensors, opts: Any = None) -> BackendWork:
        gathered, tensor = _list(outputs), _one(inputs)
        return self._backend.start(
            "gather", lambda c: c.gather(gathered, tensor, _root(opts)), gathered, opts, [tensor]
        )

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> BackendWork:
        return self._backend.start(
            "gather",
            lambda c: c.gather_single(output, tensor, _root(opts)),
            [output],
            opts,
            [tensor],
        )

    def scatter(self, outputs: _Tensors, inputs: _Lists, opts: Any = None) -> BackendWork:
        output, parts = _one(outputs), _list(inputs)
        return self._backend.start(
            "scatter", lambda c: c.scatter(output, parts, _root(opts)), [output], opts, parts
        )

    def reduce_scatter(self, outputs: _Tensors, inputs: _Lists, opts: Any = None) -> BackendWork:
        output, parts = _one(outputs), _list(inputs)
        return self._backend.start(
            "reduce_scatter",
            lambda c: c.reduce_scatter(output, parts, _op(opts)),
            [output],
            opts,
            parts,
        )

    def reduce_scatter_single(
        self, output: Tensor, tensor: Tensor, opts: Any = None
    ) -> BackendWork:
        return self._backend.start(
            "reduce_scatter",
            lambda c: c.reduce_scatter_single(output, tensor, _op(opts)),
            [output],
            opts,
            [tensor],
        )

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> BackendWork:
        name, op = "reduce_scatter_coalesced", _op(opts)
        return self._backend.start(
            name,
            lambda c: c.in_turn(
                name, [c.reduce_scatter_single(a, b, op) for a, b in _zipped(outputs, inputs)]
            ),
            outputs,
            opts,
            inputs,
        )

    def alltoall(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> BackendWork:
        return self._backend.start(
            "all_to_all", lambda c: c.all_to_all(outputs, inputs), outputs, opts, inputs
        )

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
    ) -> BackendWork:
        return self._backend.start(
            "all_to_all",
            lambda c: c.all_to_all_single(output, tensor, output_split_sizes, input_split_sizes),
            [output],
            opts,
            [tensor],
        )

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, opts: Any = None) -> BackendWork:
        return self._backend.start("barrier", lambda c: c.barrier(), [], opts)

    def monitored_barrier(
        self, timeout: datetime.timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier, since every barrier here names the ranks that it waited for in vain."""
        opts = BarrierOptions()
        if timeout is not None:
            opts.timeout = max(timeout, datetime.timedelta(milliseconds=1))  # 0 would mean none
        try:
            self.barrier(opts).wait()
        except RankTimeoutError as error:  # in Gloo's words, for programs that look for them
            message = f"Rank {self.rank()} timed out in monitoredBarrier: {error}"
            raise RankTimeoutError(message) from None

    def send(self, tensors: list[Tensor], rank: int, tag: int) -> BackendWork:
        return self._backend.send(_one(tensors), rank, tag)

    def recv(self, tensors: list[Tensor], rank: int, tag: int) -> BackendWork:
        return self._backend.receive(_one(tensors), rank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> BackendWork:
        return self._backend.receive(_one(tensors), None, tag)

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._backend.timeout = timeout.total_seconds()

    def shutdown(self) -> None:
        self._backend.close()

    def abort(self) -> None:
        self._backend.abort()

    # torch keeps what follows in a C++ backend object, which a group written in Python lacks.

    def _get_backend(self, device: torch.device) -> "GradpoolProcessGroup":
        if device.type != "cpu":
            raise UnusableArgumentError(f"the gradpool backend takes CPU tensors, not {device}'s")
        return self

    get_backend = _get_backend

    def split_group(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            "a gradpool group cannot be split or merged; use torch.distributed.new_group"
        )

    merge_remote_group = splitGroup = mergeRemoteGroup = split_group

    def getBackendName(self) -> str:
        return NAME

    _get_backend_name = getBackendName

    def getGroupName(self) -> str:
        return self._group_name

    def setGroupName(self, name: str) -> None:
        self._group_name = name

    def getGroupDesc(self) -> str:
        return self._group_description

    def setGroupDesc(self, description: str) -> None:
        self._group_description = description

    def get_group_store(self) -> Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        """None while torch sets the group up, or it would attach C++ hooks to that object."""
        return [torch.device("cpu")] if self in dist.distributed_c10d._world.pg_map else []


def _one(tensors: _Tensors) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise UnusableArgumentError(f"this call takes one tensor, not a list of {len(tensors)}")
    return tensors[0]


def _list(tensors: Any) -> list[Tensor]:
    return list(tensors[0] if len(tensors) == 1 and not isinstance(tensors[0], Tensor) else tensors)


def _zipped(*lists: Sequence[_T]) -> list[tuple[_T, ...]]:
    if len(lengths := {len(each) for each in lists}) > 1:
        raise UnusableArgumentError(f"the lists must have one length, not {sorted(lengths)}")
    return list(zip(*lists, strict=True))


def _op(opts: Any) -> str:
    """The name of the operation in a call's options, which may also be a bare operation."""
    op = getattr(opts, "reduceOp", opts)
    return str(getattr(getattr(op, "op", op), "name", "SUM"))


def _root(opts: Any) -> int:
    """The root in a call's options, which may also be a bare rank."""
    return int(getattr(opts, "rootRank", opts) or 0)
