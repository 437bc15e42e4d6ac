"""`Group`, the public class: it checks a user's arrays and hands them to a `Communicator`."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, Self

import numpy as np

from .. import _native
from .._base import checks
from .._base.closing import Closing
from .._base.fixed_settings import fixed_settings
from .._base.forks import ProcessBound
from .._base.wording import printable, quoted
from .._tensors.arrays import FLOATS, Array
from .._transport import Address, Credentials, Deadline, Tls, check_transport
from .communicator import Communicator
from .forming.launchers import Placement, detect_host, locate
from .forming.links import peer_credentials
from .forming.mesh import GroupSettings
from .gathering import gather_arrays, gatherable
from .layouts import LayoutCache, keep


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupStats:
    """What one rank has sent in collectives since construction, by socket or shared memory."""

    bytes_sent: int
    bytes_sent_between_hosts: int


@fixed_settings()
class Group(ProcessBound, Closing):
    """Processes, called ranks, that reduce and broadcast tensors among themselves.

    Construction returns once every rank has joined. Every rank must then call the same collectives
    in the same order; ranks that do not all raise `TensorMismatchError`, with nothing written, and
    may go on. So may ranks of which one had a bad argument.

    A rank that dies or leaves makes the others raise `WorkerLostError` within five seconds, or
    about 17 if its host vanishes. That ends the group, as a timeout does, and may leave arrays
    partly written. A rank that is only slow, or holds the GIL, is never taken for lost.

    A job may have several groups at one address, if every rank constructs them in the same order.
    Ranks may be threads. A group cannot be pickled, nor used in a forked child. It has at most
    1,024 ranks, each of which holds two descriptors for every rank on another host, and under
    30 MB of buffers. On long links that becomes up to 16 connections more, and 128 MB, for the
    program's collectives and again for overlap's. Nothing listens once the group has formed.

    Args:
        rank, world_size: by default from the first of `gradpool run` or torchrun, mpirun and srun
            whose variables are set. With no launcher, the group is this process alone.
        address: where rank 0 listens. By default $GRADPOOL_ADDRESS, or else $MASTER_ADDR or any
            Slurm node, at a port from 20000 to 29399 that follows from the job. With a token, rank
            0 listens on every interface if its own name is loopback to it, or if a derived address
            is on none of its interfaces, as behind NAT.
        advertise: the "host:port" at which the others reach this rank, as behind NAT or a firewall.
            It listens on that port of every interface. The host "0.0.0.0" or the port 0 keeps the
            default, which is the IP address by which it reaches rank 0, and any port. Rank 0 is
            reached at `address` instead, and in a group of two nobody dials rank 1.
        host: a label for this rank's machine. Ranks with different labels use TCP.
        token: a secret that all ranks share, by default $GRADPOOL_TOKEN. It encrypts the links that
            leave loopback. Without one, all ranks must run as the same user on one host.
        tls: False on every rank for no encryption. For certificates of your own, a server's context
            on rank 0 and a client's on the others.
        insecure: without a token, accepts ranks of any user and any host.
        transport: "auto" takes shared memory within a host, "shm" insists on it, "tcp" never does.
        timeout: the seconds a collective may wait for slow ranks.
        connect_timeout: the seconds construction may wait for the other ranks.
    """

    def __init__(
        self,
        rank: int | None = None,
        world_size: int | None = None,
        address: str | None = None,
        *,
        advertise: str | None = None,
        host: str | None = None,
        token: str | bytes | None = None,
        tls: Tls = None,
        insecure: bool = False,
        transport: str = "auto",
        timeout: float = 1800.0,
        connect_timeout: float = 60.0,
    ) -> None:
        super().__init__()
        if not isinstance(host, str | None):
            raise TypeError(f"host must be a string, not {quoted(host)}")
        settings = GroupSettings(
            host=detect_host() if host is None else printable(host),
            credentials=Credentials.of(token, tls, insecure),
            transport=check_transport(transport),
            timeout=checks.seconds("timeout", timeout),
            connect_timeout=checks.seconds("connect_timeout", connect_timeout),
            advertise=None if advertise is None else Address.parse(advertise),
        )
        settings.credentials.warn_if_unverified()
        self._open(locate(rank, world_size, address), settings)

    def _open(self, place: Placement, settings: GroupSettings) -> None:
        self._communicator = Communicator.form(place, settings)
        self._layouts = LayoutCache()
        self._reducers: dict[Hashable, Callable[[Array], bool]] = {}  # for lone arrays seen before
        # The last of those to be used, after its options. Trying it costs less than finding one.
        self._last: tuple[str, bool, Callable[[Array], bool]] = "", False, lambda array: False

    @property
    def rank(self) -> int:
        return self._communicator.rank

    @property
    def world_size(self) -> int:
        return self._communicator.world_size

    def all_reduce(self, tensors: Any, op: str = "mean", *, hierarchical: bool = False) -> None:
        """Replaces an array, or each array of a model, with its "mean", "sum", "max" or "min".

        They are NumPy arrays or CPU tensors, and mappings match by name. Pass a whole model in one
        call, since its tensors then travel together. Those that are not contiguous, or that
        overlap, take a temporary copy.

        Every rank ends with the same bits: sums run in rank order, with half types in float32.
        NaNs pass through, and integer sums wrap. The mean of only integers or booleans is refused.
        Beside floats, as a model's counters are, they take their maximum. `hierarchical` reduces
        inside each host first, so that one copy per host crosses the network; it rounds otherwise.
        """
        self._check_process()
        kind = None
        if type(tensors) is np.ndarray:
            last_op, last_hierarchical, reducer = self._last
            if op is last_op and hierarchical is last_hierarchical and reducer(tensors):
                return
            if type(op) is str and type(hierarchical) is bool:
                kind = tensors.shape, tensors.dtype, op, hierarchical
                if (known := self._reducers.get(kind)) and known(tensors):
                    self._last = op, hierarchical, known
                    return
        try:
            if not isinstance(op, str) or op not in _native.OPS:
                raise ValueError(f"op must be 'mean', 'sum', 'max' or 'min', not {quoted(op)}")
            hierarchical = checks.flag("hierarchical", hierarchical)
            layout, output = self._layouts.write(tensors, read_first=True)
            source = target = output.tensors
            if len(layout.specs) > 1 and (tied := _native.overlapping(target)):
                arrays = target.arrays()
                # Read copies of arrays that overlap, or one would be read after the other had
                # been overwritten with its result.
                for index in tied:
                    arrays[index] = arrays[index].copy()
                source = layout.read(arrays, "tensor {}")
        except Exception as error:
            self._communicator.refuse("all_reduce", error)
            raise
        if op == "mean" and layout.specs and all(s.dtype not in FLOATS for s in layout.specs):
            self._communicator.compare_reductions(layout, op, hierarchical)
            raise ValueError(
                "the mean of integers or booleans would not fit their dtype; pass op='sum', "
                "'max' or 'min', or convert them to floats"
            )
        self._communicator.reduce(layout, source, target, op=op, hierarchical=hierarchical)
        output.finish()
        if kind and target.arrays()[0] is tensors:  # it needed no conversion
            keep(self._reducers, kind, self._communicator.array_reducer(layout, op, hierarchical))

    def broadcast(self, tensors: Any, root: int = 0) -> None:
        """Overwrites an array, or each array of a model, with the root's, which is only read."""
        self._check_process()
        try:
            root = checks.integer("root", root, at_most=self.world_size - 1)
            bind = self._layouts.read if root == self.rank else self._layouts.write
            layout, output = bind(tensors)
        except Exception as error:
            self._communicator.refuse("broadcast", error)
            raise
        self._communicator.broadcast(layout, output.tensors, root)
        output.finish()

    def all_gather(self, array: Any) -> list[Array]:
        """Every rank's array, in rank order, as new NumPy arrays.

        They must have the same dtype and shape, except that first dimensions may differ.
        """
        self._check_process()
        try:
            array = gatherable(array)
        except Exception as error:
            self._communicator.refuse("all_gather", error)
            raise
        return gather_arrays(self._communicator, array)

    def barrier(self) -> None:
        """Returns once every rank has called it."""
        self._check_process()
        self._communicator.all_gather(b"", call="barrier()")

    def stats(self) -> GroupStats:
        """What this rank has sent so far. It needs no other rank."""
        self._check_process()
        sent, hosts = self._communicator.bytes_sent(), self._communicator.hosts
        far = [count for count, host in zip(sent, hosts, strict=True) if host != hosts[self.rank]]
        return GroupStats(bytes_sent=sum(sent), bytes_sent_between_hosts=sum(far))

    def close(self) -> None:
        """Leaves without waiting. The others can finish every collective that this rank has."""
        self._communicator.close()

    def __enter__(self) -> Self:
        self._check_process()
        return self

    def _close_after(self, error: BaseException) -> None:
        self._communicator.abort(error)
        self.close()

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, world_size={self.world_size})"


def communicator_of(group: Group) -> Communicator:
    """The collectives beneath a group, for the packages that build training on them."""
    return group._communicator


def keyed_group(
    rank: int,
    size: int,
    address: Address,
    *,
    key: bytes,
    credentials: Credentials,
    transport: str,
    timeout: float,
    connect_timeout: float,
    lost_after: float,
    scope: Deadline,
    advertise: Address | None = None,
) -> Group:
    """A group whose ranks a server has introduced to each other, and given a secret `key`.

    Any rank may be rank 0, so none has a certificate: with TLS, all links are authenticated by the
    key. Cancelling `scope` makes the forming raise Cancelled.
    """
    credentials = peer_credentials(credentials, key)
    settings = GroupSettings(
        detect_host(),
        credentials,
        transport,
        timeout,
        connect_timeout,
        advertise,
        lost_after,
        scope,
    )
    group = Group.__new__(Group)
    ProcessBound.__init__(group)
    Group._open(group, Placement(rank, size, address if size > 1 else None), settings)
    return group
