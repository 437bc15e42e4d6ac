"""The collectives beneath `Group` and the training strategies.

They take tensors that are already checked against a `Layout`. Each call has a signature, a hash of
its name, options and layout, which the ranks compare in its first round.
"""

import contextlib
import copy
import functools
import hashlib
import math
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn, Self, TypeVar

import msgspec

from .. import errors
from .._base import limits
from .._base.checks import ClosedError
from .._base.forks import ProcessBound
from .._base.wording import printable
from .._native import OPS, ArrayPlan, Exchange, Reduced, Tensors, reduce_array
from .._tensors.arrays import Array
from .._tensors.layout import Layout, Spec
from .._transport import too_long
from . import messages
from .forming.launchers import Placement, detect_host
from .forming.mesh import GroupSettings, Mesh, MeshTrack
from .forming.rendezvous import form
from .forming.store import KeyValueStore, locate_in_store
from .network import Network

_T = TypeVar("_T")


class _SpelledCall(msgspec.Struct, array_like=True):
    """A call spelled out. The ranks exchange these only to explain why signatures differed."""

    name: str
    specs: tuple[Spec, ...]


class Communicator(ProcessBound):
    """One rank's end of one track of a formed group.

    Calls are serialised, and every rank must make the same ones in the same order.

    Each collective takes `call`, a few words such as "step" that name it in errors. Ranks whose
    words, options or layouts differ all raise TensorMismatchError, having written nothing, and may
    go on. Any other exception from a collective, Ctrl-C included, takes this rank out of the group.

    Attributes:
        hosts: each rank's host label.
        address: where this rank reached rank 0, or on rank 0 where it listened; None in a group of
            one. Another service of rank 0's should listen on, and be dialled at, `address.host`.
        mesh: shared by the communicators of all the group's tracks.
        settings: this rank's `credentials`, `insecure`, `transport`, `timeout`, `connect_timeout`.
    """

    def __init__(self, mesh: Mesh, track: MeshTrack, timeout: float) -> None:
        super().__init__()
        self.rank, self.world_size = mesh.rank, mesh.size
        self.mesh, self.settings = mesh, mesh.settings
        self.address = mesh.address if mesh.size > 1 else None
        self.hosts = [member.host for member in mesh.members]
        self._exchange: Exchange | None = mesh.exchange(track)
        self._network = Network(self.rank, track.peers, timeout)
        self._sent = self._exchange.bytes_sent  # kept for after the close
        self._lock = threading.Lock()
        self._failure: Exception | None = None
        self._children: list[Communicator] = []  # on the group's other tracks
        self._spare: Communicator | None = None  # one of them that nobody uses yet
        self._on_close: list[Callable[[], object]] = []
        self._digests: weakref.WeakKeyDictionary[Layout, int] = weakref.WeakKeyDictionary()
        self._finalizer = weakref.finalize(self, self._network.close)

    @classmethod
    def form(cls, place: Placement, settings: GroupSettings) -> Self:
        """Returns once every rank has joined."""
        mesh, (first, *others) = form(place, settings)
        self = cls(mesh, first, settings.timeout)
        for track in others:
            self._spare = self.adopt(track)
        return self

    @classmethod
    def from_store(cls, store: KeyValueStore, rank: int, world_size: int, timeout: float) -> Self:
        """For ranks that share a torch.distributed.Store. `timeout` is for joining too."""
        place, credentials = locate_in_store(store, rank, world_size, timeout)
        return cls.form(place, GroupSettings(detect_host(), credentials, "auto", timeout, timeout))

    @property
    def usable(self) -> bool:
        """False once this rank has closed the group, or left it after an error."""
        return self._exchange is not None and self._failure is None

    def reduce(
        self,
        layout: Layout,
        source: Tensors,
        target: Tensors,
        *,
        op: str = "mean",
        weight: float = 1.0,
        hierarchical: bool = False,
        check: bool = False,
        call: str = "all_reduce",
    ) -> Reduced:
        """Combines every rank's `source` into `target`, as a server combines a round.

        `source` holds any of the layout's tensors, or none (`layout.native.empty([])`). `target`
        holds all, each in its source's memory or apart from every source. In the weighted mean a
        missing gradient counts as zero, a float buffer takes the mean of its holders and an integer
        one their maximum. Tensors that no weight stands behind are left alone: the result's
        `indices` lists the others, and `weights` each rank's weight (finite and at least 0).

        With `check`, the result's `refused` is on every rank the same (rank, tensor index) of a
        non-finite source, or None. The target is written either way.
        """
        call = _with_options(call, op, hierarchical, check)
        return self._run(
            call, layout, Exchange.reduce, source, target, OPS[op], weight, hierarchical, check
        )

    def array_reducer(self, layout: Layout, op: str, hierarchical: bool) -> Callable[[Array], bool]:
        """A function that does what `reduce` does to one array in place, with less to set up.

        It returns False, having done nothing, unless the array is writable and contiguous, with the
        dtype and shape of the layout's tensor.
        """
        call = _with_options("all_reduce", op, hierarchical, False)
        signature, network, lock = self._signature(call, layout), self._network, self._lock
        plan = ArrayPlan(layout.native, OPS[op], hierarchical, signature)

        def reduce(array: Array) -> bool:
            # This is `_run` written out, since for a small array each Python call shows.
            with lock:
                if (exchange := self._exchange) is None or self._failure is not None:
                    self._raise_unusable()
                network.call = call
                try:
                    if agreed := reduce_array(plan, exchange, network, array):
                        network.completed += 1
                        return True
                    if agreed is None:
                        return False
                    mismatch = self._explain(exchange, call, layout, signature)
                except BaseException as error:
                    self.abort(error)
                    raise
            raise mismatch

        return reduce

    def compare_reductions(self, layout: Layout, op: str, hierarchical: bool) -> None:
        """Stands in for an all-reduce that each rank refuses, and raises if their calls differ."""
        call = _with_options("all_reduce", op, hierarchical, False)
        self._run(call, layout, Exchange.all_gather, b"", 0)

    def broadcast(
        self, layout: Layout, tensors: Tensors, root: int = 0, *, call: str = "broadcast"
    ) -> None:
        """Overwrites all of a layout's tensors with the root's, which are only read."""
        self._run(f"{call}(root={root})", layout, Exchange.broadcast, tensors, root)

    def all_gather(self, message: bytes, *, call: str = "all_gather") -> list[bytes]:
        """Every rank's message, of any length up to 64 MiB. Short ones take a single hop."""
        if len(message) > limits.MESSAGE_BYTES:
            self.refuse(call, error := too_long(message))
            raise error
        return self._run(call, None, Exchange.all_gather, message, limits.MESSAGE_BYTES)

    def all_to_all(
        self, outgoing: Sequence[Array], incoming: Sequence[Array], *, call: str
    ) -> None:
        """Sends the bytes of `outgoing[r]` to each rank r, and fills `incoming[r]` with r's.

        If `outgoing` has a single array, on every rank, it goes to all. The arrays are contiguous,
        and may be empty. Nothing here checks that a pair's sizes match: put them into `call`, or
        exchange them first.
        """
        self._run(call, None, Exchange.all_to_all, outgoing, incoming)

    def refuse(self, call: str, error: Exception) -> None:
        """Stands in for a collective whose arguments were bad, so that no other rank waits for it.

        They raise TensorMismatchError, quoting `error`, which the caller then raises here.
        """
        with contextlib.suppress(errors.GradpoolError):
            self.all_gather(b"", call=f"{call} with a bad argument ({messages.summary(error)})")

    def lost(self, needed: Collection[int] = ()) -> errors.WorkerLostError | None:
        """The error to raise if any rank has died or aborted, or one of `needed` has closed.

        Never waits, and any thread may call it, during a collective too.
        """
        self._check_process()
        if isinstance(self._failure, errors.WorkerLostError):
            return copy.copy(self._failure)
        return self._network.lost(needed)

    def gone(self, ranks: Collection[int]) -> errors.WorkerLostError | None:
        """The error to raise if all of `ranks` have left, whatever became of the others."""
        return self._network.gone(ranks)

    def check_usable(self) -> None:
        """Raises what a collective would, if this rank has closed the group or left it."""
        self._check_process()
        if not self.usable:
            self._raise_unusable()

    def set_timeout(self, seconds: float) -> None:
        """Changes how long a collective may wait for slow ranks."""
        self._network.timeout = seconds

    def abort(self, error: BaseException) -> None:
        """Leaves at once. The others raise WorkerLostError for this rank, quoting `error`.

        If `error` is what `lost` gave, they name the same ranks instead. Any thread may call it.
        """
        if self._inherited:
            return
        if self._failure is None:
            self._failure = _later_error(error)
        for child in self._children:
            child.abort(error)
        self._network.leave(error)

    def bytes_sent(self) -> list[int]:
        """How many bytes this rank has sent to each rank, on this track and its adopted ones."""
        exchange = self._exchange
        own = self._sent if exchange is None else exchange.bytes_sent
        others = (child.bytes_sent() for child in self._children)
        return list(map(sum, zip(own, *others, strict=True)))

    def adopt(self, track: MeshTrack) -> "Communicator":
        """A communicator on another track, with no timeout, which ends when this one does."""
        self._children.append(child := Communicator(self.mesh, track, math.inf))
        return child

    def take_spare(self) -> "Communicator | None":
        """One such that was made with the group, if there is one left."""
        spare, self._spare = self._spare, None
        return spare

    def call_on_close(self, function: Callable[[], object]) -> None:
        self._on_close.append(function)

    def close(self) -> None:
        """Leaves without waiting for the others. A collective on another thread raises."""
        if self._inherited:
            return
        self._network.leave()
        for close in (*self._on_close, *(child.close for child in self._children)):
            close()
        self._sent, self._exchange, self._children = self.bytes_sent(), None, []
        # The wait fails only for a signal handler that interrupted a collective. The descriptors
        # are then released with this object.
        if self._lock.acquire(timeout=0.5):
            try:
                self._finalizer()
            finally:
                self._lock.release()

    def _run(
        self, call: str, layout: Layout | None, collective: Callable[..., _T | None], *args: Any
    ) -> _T:
        """Calls a method of `Exchange`, whose result is false if the ranks' signatures differ."""
        self._check_process()
        signature, network = self._signature(call, layout), self._network
        with self._lock:
            if (exchange := self._exchange) is None or self._failure is not None:
                self._raise_unusable()
            network.call = call
            try:
                if result := collective(exchange, network, signature, *args):
                    network.completed += 1
                    return result
                mismatch = self._explain(exchange, call, layout, signature)
            except BaseException as error:
                self.abort(error)
                raise
        raise mismatch

    def _explain(
        self, exchange: Exchange, call: str, layout: Layout | None, signature: int
    ) -> errors.TensorMismatchError:
        """Follows a call whose signatures differed, as every rank has found."""
        network = self._network
        network.completed += 1
        own = _spell_out(call, layout, signature)
        calls = exchange.all_gather(network, 0, own, limits.MESSAGE_BYTES)
        assert calls is not None
        network.completed += 1
        return _mismatch([msgspec.msgpack.decode(each, type=_SpelledCall) for each in calls])

    def _signature(self, call: str, layout: Layout | None) -> int:
        if layout is None:
            return _call_digest(call)
        return _call_digest(call) ^ (self._digests.get(layout) or self._remember(layout))

    def _remember(self, layout: Layout) -> int:
        digest = self._digests[layout] = _digest(msgspec.msgpack.encode(layout.specs))
        return digest

    def _raise_unusable(self) -> NoReturn:
        if self._exchange is None or self._failure is None:
            raise ClosedError("the group is closed")
        raise copy.copy(self._failure)


def _spell_out(call: str, layout: Layout | None, signature: int) -> bytes:
    """An encoded `_SpelledCall`. A layout that is too long for a message is left out."""
    encoded = msgspec.msgpack.encode(_SpelledCall(call, layout.specs if layout else ()))
    if len(encoded) <= limits.MESSAGE_BYTES:
        return encoded
    return msgspec.msgpack.encode(
        _SpelledCall(f"{call} on tensors with the hash {signature:x}", ())
    )


def _later_error(error: BaseException) -> Exception:
    """What later calls raise after `error`. It holds no traceback, and so none of the tensors."""
    if isinstance(error, errors.WorkerLostError | errors.TimeoutError):
        return copy.copy(error)
    return ClosedError(f"this rank left the group after {messages.summary(error)}")


def _digest(data: bytes) -> int:
    """A 64-bit hash. It is cut from SHA-256, which a FIPS build of Python has too."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


@functools.lru_cache(maxsize=256)
def _call_digest(call: str) -> int:
    return _digest(call.encode())


@functools.lru_cache(maxsize=256)
def _with_options(call: str, op: str, hierarchical: bool, check: bool) -> str:
    """A reduction's name with its options, such as all_reduce(op='sum')."""
    options = [f"op={op!r}", "hierarchical=True" * hierarchical, "check=True" * check]
    return f"{call}({', '.join(filter(None, options))})"


def _mismatch(calls: list[_SpelledCall]) -> errors.TensorMismatchError:
    """The error for calls that differ. Every rank words it alike, from the first that differs."""
    first = calls[0]
    for rank, call in enumerate(calls):
        if call.name != first.name:
            problem = f"rank {rank} called {call.name}, but rank 0 called {first.name}"
            return errors.TensorMismatchError(printable(problem))
        if call.specs != first.specs:
            try:
                Layout(first.specs).check_same(Layout(call.specs), f"rank {rank}", "rank 0")
                problem = (
                    f"rank {rank} and rank 0 order their tensors, or choose buffers, differently"
                )
            except errors.TensorMismatchError as error:
                problem = str(error)
            return errors.TensorMismatchError(f"{printable(call.name)}: {problem}")
    return errors.TensorMismatchError("the ranks are not in the same collective")
