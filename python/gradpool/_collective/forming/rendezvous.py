"""The rendezvous: ranks that know where rank 0 is become a group.

1. Each rank dials rank 0 and sends its `RankInfo`. These bootstrap connections last until step 4.
2. Rank 0 answers `Waiting` until all have joined, and then sends everyone the `RankList`.
3. Every pair of ranks makes its link, and each rank then tells rank 0 that it is `Ready`.
4. Rank 0 stops listening and answers `Ready`. The job's next group can now use the same address.

A failure anywhere becomes a `RankGoodbye`, which rank 0 passes on, so all raise the same error.
"""

import abc
import collections
import contextlib
import errno
import ipaddress
import queue
import secrets
import socket
import threading
from collections.abc import Callable, Iterable
from time import monotonic
from typing import NamedTuple

from ... import errors
from ..._base.long_wait import LongWait
from ..._base.wording import printable, quoted
from ..._native import Exchange, Region
from ..._transport import (
    Address,
    Broken,
    Cancelled,
    Connection,
    Credentials,
    Deadline,
    Expired,
    Listener,
    dial,
    dial_any,
)
from .. import messages
from ..messages import (
    SERVICE,
    GroupMessage,
    LinkRequest,
    RankGoodbye,
    RankInfo,
    RankList,
    Ready,
    Waiting,
    named,
)
from .launchers import Placement
from .links import RankLink, peer_credentials

_TELL_SECONDS = 1.0  # to send a message; apart from the deadline, since a timeout is told too
_LINGER_SECONDS = 5.0  # for which rank 0 tells ranks that are still starting why the group failed
_NOT_THIS_MACHINE = (errno.EADDRNOTAVAIL, socket.EAI_NONAME, socket.EAI_AGAIN)  # from a bind
# A slot holds what one rank sends to one other in a round of a collective.
_MAPPED_SLOT_BYTES = 256 << 10  # in shared memory: small enough to stay in the cache
_NETWORK_SLOT_BYTES = 1 << 20  # over TCP: large enough to outweigh system calls and latency


class GroupSettings(NamedTuple):
    """`Group`'s keyword arguments, checked."""

    host: str
    credentials: Credentials
    transport: str
    timeout: float
    connect_timeout: float
    # For an elastic job: how soon a silent link breaks, and what cancels the forming of the group.
    lost_after: float | None = None
    scope: Deadline | None = None

    @property
    def insecure(self) -> bool:
        return self.credentials.insecure


class Formed(NamedTuple):
    """What a rank has once its group has formed."""

    address: Address | None  # as `Communicator.address`
    hosts: list[str]  # each rank's label
    peers: dict[int, RankLink]
    exchange: Exchange


def form(place: Placement, settings: GroupSettings) -> Formed:
    """Returns once every rank is linked to every other."""
    if place.address is None:
        slot = 4096  # any size will do, since nothing travels
        mailbox = Region.allocate(Exchange.mailbox_bytes(1, slot))
        return Formed(None, [settings.host], {}, Exchange(0, [mailbox], [0], slot))
    return (_Joiner if place.rank else _RankZero)(place, place.address, settings).run()


class _Rendezvous(abc.ABC):
    """One rank's part in forming one group. `_RankZero` and `_Joiner` are its two sides."""

    def __init__(self, place: Placement, address: Address, settings: GroupSettings) -> None:
        self.rank, self.size, self.address = place.rank, place.world_size, address
        self.settings = settings
        self.place = place
        transport = _usable_transport(settings.transport)
        self.me = RankInfo(self.rank, self.size, place.job, settings.host, transport)
        self.deadline = Deadline(settings.connect_timeout, settings.scope)
        self.listener: Listener | None = None
        self.bootstrap: dict[int, Connection] = {}  # between rank 0 and each other rank
        self.peers = {rank: RankLink() for rank in range(self.size) if rank != self.rank}
        self.step = "join"  # completes "rank 2 did not ... the group", for a timeout
        self.missing = set(self.peers)  # whom the current step waits for
        self._began, self._long_wait = monotonic(), LongWait()
        # From other threads: new connections with their first message, and how dialling ended.
        self.arrivals: queue.SimpleQueue[tuple[GroupMessage, Connection] | Exception | None]
        self.arrivals = queue.SimpleQueue()
        self.dialler: threading.Thread | None = None

    @abc.abstractmethod
    def gather(self) -> list[RankInfo]:
        """Waits until every rank has joined, and returns their descriptions in rank order."""

    @abc.abstractmethod
    def conclude(self) -> None:
        """Returns once every rank has its links."""

    @abc.abstractmethod
    def heard(self, rank: int, message: GroupMessage) -> None:
        """Takes a message, other than a goodbye, from a bootstrap connection."""

    def joined(self, member: RankInfo, connection: Connection) -> None:
        """Takes a request to join, and its connection. Only rank 0 grants any."""
        connection.close()

    def timeout_hint(self) -> str:
        """A likely cause of a timeout, to add to its message."""
        return ""

    def run(self) -> Formed:
        """Forms the group, or tells the other ranks why not and raises."""
        try:
            try:
                members = self.gather()
                self.step = "link up with the rest of"
                exchange = self._link(members)
                self.conclude()
            except (Expired, errors.ServerUnavailableError) as error:
                raise errors.TimeoutError(
                    f"{named(self.missing)} did not {self.step} the group at {self.address} within "
                    f"{self.settings.connect_timeout:g} s"
                    + (f" ({error})" if error.args else "")
                    + self.timeout_hint()
                ) from None
        except BaseException as error:
            self.tell(self.bootstrap.values(), self.goodbye(error))
            self._stop()
            for peer in self.peers.values():
                peer.close()
            raise
        self._stop()
        if self.settings.lost_after is not None:
            for peer in self.peers.values():
                peer.break_when_silent(self.settings.lost_after)
        return Formed(self.address, [member.host for member in members], self.peers, exchange)

    def listen(self, address: Address, credentials: Credentials) -> Listener:
        self.listener = Listener(address, SERVICE, credentials, self._greet)
        self.listener.start()
        return self.listener

    def read_bootstrap(self, seconds: float) -> None:
        """Handles the messages on the bootstrap connections, waiting up to `seconds` for one."""
        if self.missing and self._long_wait.is_due(waited := monotonic() - self._began):
            purpose = f"to {self.step} the group at {self.address}"
            messages.log_wait(self.rank, waited, self.missing, purpose)
        for rank in messages.readable(self.bootstrap, seconds):
            try:
                message = messages.receive(self.bootstrap[rank], self.deadline)
            except Broken as error:
                raise _lost(rank, str(error)) from None
            if isinstance(message, RankGoodbye):
                raise _error_from(rank, message)
            self.heard(rank, message)

    def take_arrival(self, linked: Callable[[LinkRequest, Connection], None] | None = None) -> None:
        """Waits briefly for the next of `arrivals`, and gives a request for a link to `linked`."""
        self.read_bootstrap(0)
        try:
            arrival = self.arrivals.get(timeout=self.deadline.slice())
        except queue.Empty:
            return
        match arrival:
            case (RankInfo() as member, connection):
                self.joined(member, connection)
            case (LinkRequest() as request, connection) if linked and request.rank in self.peers:
                linked(request, connection)
            case (_, connection):
                connection.close()
            case Broken():
                pass  # that rank is gone, and rank 0 is about to say why
            case Exception():
                raise arrival

    def tell(self, connections: Iterable[Connection], message: GroupMessage) -> None:
        """Sends a message to each. A connection that fails is noticed when it is next read."""
        for connection in connections:
            with contextlib.suppress(Broken, Expired):
                messages.send(connection, message, Deadline(_TELL_SECONDS))

    def goodbye(self, error: BaseException) -> RankGoodbye:
        """The message from which `_error_from` makes the same error on another rank."""
        reason = printable(str(error))
        match error:
            case errors.WorkerLostError():
                return RankGoodbye("lost", reason, error.worker_ids)
            case errors.TimeoutError():
                return RankGoodbye("timeout", reason)
            case errors.TensorMismatchError():
                return RankGoodbye("mismatch", reason)
            case ValueError():
                return RankGoodbye("invalid", reason)
        return RankGoodbye("lost", str(_lost(self.rank, messages.summary(error))), [self.rank])

    def _greet(self, connection: Connection) -> None:
        """The listener's handler: queues a new connection with its first message."""
        try:
            self.arrivals.put((messages.receive(connection, self.deadline), connection))
        except (Broken, Expired, Cancelled, errors.ProtocolError):
            connection.close()

    def _link(self, members: list[RankInfo]) -> Exchange:
        """Links this rank to every other, and returns the native object that runs collectives."""
        everyone_mapped = all(_may_share(members[0], member) for member in members)
        slot = _MAPPED_SLOT_BYTES if everyone_mapped else _NETWORK_SLOT_BYTES
        largest_host = max(collections.Counter(member.host for member in members).values())
        slot = min(slot, Exchange.largest_part(largest_host))
        allocate = Region.allocate if self.me.transport == "tcp" else Region.allocate_shared
        mailbox = allocate(Exchange.mailbox_bytes(self.size, slot))

        def accept(request: LinkRequest, connection: Connection) -> None:
            with contextlib.suppress(Broken):
                self.peers[request.rank].accept(
                    self.rank, mailbox, request, connection, self.deadline
                )

        # A rank dials those before it. Ranks that listen on loopback come last: they are on rank
        # 0's host, and can reach the others though the others cannot reach them.
        order = sorted(
            members, key=lambda m: m.rank != 0 and ipaddress.ip_address(m.ip).is_loopback
        )
        earlier = order[: order.index(members[self.rank])]
        self.dialler = threading.Thread(
            target=self._dial, args=(earlier, mailbox), name="gradpool-link", daemon=True
        )
        self.dialler.start()
        while missing := {rank for rank, peer in self.peers.items() if not peer.linked}:
            self.missing = missing
            self.take_arrival(accept)
        self.dialler.join()

        numbers: dict[str, int] = {}
        hosts = [numbers.setdefault(member.host, len(numbers)) for member in members]
        mailboxes = [
            mailbox if m.rank == self.rank else self.peers[m.rank].mailbox for m in members
        ]
        return Exchange(self.rank, mailboxes, hosts, slot)

    def _dial(self, members: list[RankInfo], mailbox: Region) -> None:
        """Dials these ranks on a thread of its own, while the main one accepts the others."""
        try:
            for member in members:
                address, credentials = self.address, self.settings.credentials
                if member.rank != 0:
                    address = Address(member.ip, member.port)
                    credentials = peer_credentials(credentials, member.key)
                transport = "shm" if "shm" in (member.transport, self.me.transport) else "auto"
                if not _may_share(member, self.me):
                    transport = "tcp"
                peer = self.peers[member.rank]
                peer.connect(self.rank, mailbox, address, credentials, transport, self.deadline)
            self.arrivals.put(None)
        except Exception as error:
            self.arrivals.put(error)

    def _stop(self) -> None:
        """Ends the listener, the threads and the bootstrap connections. The links stay."""
        self.deadline.cancelled = True
        if self.listener is not None:
            self.listener.close()
            self.listener.join(0.5)
        if self.dialler is not None:
            self.dialler.join(0.5)
        while not self.arrivals.empty():
            if isinstance(arrival := self.arrivals.get(), tuple):
                arrival[1].close()
        for connection in self.bootstrap.values():
            connection.close()


class _RankZero(_Rendezvous):
    """Listens at the group's address, checks who joins, and introduces the ranks to each other."""

    def __init__(self, place: Placement, address: Address, settings: GroupSettings) -> None:
        super().__init__(place, address, settings)
        self._members = {0: self.me}
        self._ready: set[int] = set()

    def gather(self) -> list[RankInfo]:
        try:
            listener = self._listen_on_own_host()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                self._report_to_other_rank_zero()
                error.add_note("pass address=, or set $GRADPOOL_ADDRESS, to use another port")
            raise
        if self.place.announce is not None:
            self.address = listener.address
            self.place.announce(self.address.port)
        while self.missing:
            self.take_arrival()
        members = [self._members[rank] for rank in range(self.size)]
        for strict in (member for member in members if member.transport == "shm"):
            if apart := [member.rank for member in members if not _may_share(strict, member)]:
                raise ValueError(
                    f"rank {strict.rank} has transport='shm', but cannot share memory with "
                    f"{named(apart)}, whose host or transport differs; use 'auto'"
                )
        self.tell(self.bootstrap.values(), RankList(members))
        return members

    def joined(self, member: RankInfo, connection: Connection) -> None:
        with contextlib.ExitStack() as refused:
            refused.callback(connection.close)
            if member.job and self.me.job and member.job != self.me.job:
                reason = f"{self.address} is taken by another job; set $GRADPOOL_ADDRESS"
                self.tell([connection], RankGoodbye("invalid", reason))
                return
            if member.world_size != self.size:
                problem = (
                    f"rank {member.rank} has world_size {member.world_size}, "
                    f"but rank 0 has world_size {self.size}"
                )
            elif member.rank in self._members or member.rank not in self.peers:
                problem = (
                    f"duplicate rank: two processes joined as rank {member.rank}, the second from "
                    f"host {quoted(member.host)}"
                )
            else:
                refused.pop_all()
                self._members[member.rank], self.bootstrap[member.rank] = member, connection
                self.missing.discard(member.rank)
                if self.missing:
                    self.tell(self.bootstrap.values(), Waiting(sorted(self.missing)))
                return
            self.tell([connection, *self.bootstrap.values()], RankGoodbye("mismatch", problem))
        self._linger(max(member.world_size, self.size) - len(self._members) - 1, problem)
        raise errors.TensorMismatchError(problem)

    def heard(self, rank: int, message: GroupMessage) -> None:
        if isinstance(message, Ready):
            self._ready.add(rank)

    def conclude(self) -> None:
        while missing := self.peers.keys() - self._ready:
            self.missing = missing
            self.read_bootstrap(self.deadline.slice())
        assert self.listener is not None
        self.listener.close()
        self.tell(self.bootstrap.values(), Ready())

    def timeout_hint(self) -> str:
        if self.listener and self.listener.loopback_only and self.address.names_a_machine:
            return (
                f"; on rank 0's machine {self.address.host} is loopback, so for other machines to "
                "join, set a token ($GRADPOOL_TOKEN or token=) or pass insecure=True"
            )
        return ""

    def _listen_on_own_host(self) -> Listener:
        """Listens at the first of the launcher's addresses that is this machine's.

        If none is, as behind NAT or a Kubernetes Service, it listens on every interface, which
        needs a token as ever. An address that the user gave is taken as it is.
        """
        credentials, failures = self.settings.credentials, []
        for address in self.place.addresses:
            self.address = address
            try:
                return self.listen(address, credentials)
            except OSError as error:
                if not self.place.job or error.errno not in _NOT_THIS_MACHINE:
                    raise
                failures.append(error)
        if all(error.errno != errno.EADDRNOTAVAIL for error in failures):
            raise failures[0]  # no name resolves, so the other ranks could not dial it either
        first = self.place.addresses[0]
        self.address = Address("::" if ":" in first.host else "0.0.0.0", first.port)
        return self.listen(self.address, credentials)

    def _linger(self, expected: int, problem: str) -> None:
        """Refuses the ranks yet to come, which would otherwise wait out their timeout."""
        deadline = self.deadline.within(_LINGER_SECONDS)
        with contextlib.suppress(Expired):
            while expected > 0:
                with contextlib.suppress(queue.Empty):
                    if isinstance(arrival := self.arrivals.get(timeout=deadline.slice()), tuple):
                        self.tell([arrival[1]], RankGoodbye("mismatch", problem))
                        arrival[1].close()
                        expected -= 1

    def _report_to_other_rank_zero(self) -> None:
        """Asks to join whatever holds the address. If that is a rank 0, both name the duplicate."""
        deadline = self.deadline.within(2.0)
        try:
            connection = dial(self.address, SERVICE, self.settings.credentials, "tcp", deadline)
            with contextlib.closing(connection):
                messages.send(connection, self.me, deadline)
                answer = messages.receive(connection, deadline)
        except (Broken, Expired, errors.GradpoolError, ValueError):
            return
        if isinstance(answer, RankGoodbye):
            raise _error_from(0, answer) from None


class _Joiner(_Rendezvous):
    """Any other rank: it dials rank 0, and listens only for the links of its fellow joiners."""

    def __init__(self, place: Placement, address: Address, settings: GroupSettings) -> None:
        super().__init__(place, address, settings)
        self._members: list[RankInfo] = []
        self._all_ready = False

    def gather(self) -> list[RankInfo]:
        self.missing = {0}
        credentials = self.settings.credentials
        self.address, connection = dial_any(
            self.place.addresses, SERVICE, credentials, "tcp", self.deadline, "rank 0 of a group"
        )
        self.bootstrap[0] = connection
        self.me.ip = connection.socket.getsockname()[0]  # the interface that leads to rank 0
        if self.size > 2:
            self.me.key = secrets.token_bytes(32)
            credentials = peer_credentials(credentials, self.me.key)
            self.me.port = self.listen(Address(self.me.ip, 0), credentials).address.port
        self.tell([connection], self.me)
        while not self._members:
            self.read_bootstrap(self.deadline.slice())
        return self._members

    def heard(self, rank: int, message: GroupMessage) -> None:
        match message:
            case Waiting(missing):
                self.missing = set(missing)
            case RankList(members) if [m.rank for m in members] == list(range(self.size)):
                self._members = members
            case Ready():
                self._all_ready = True
            case _:
                raise errors.ProtocolError(f"rank 0 sent an unexpected {type(message).__name__}")

    def conclude(self) -> None:
        self.missing = {0}
        self.tell(self.bootstrap.values(), Ready())
        while not self._all_ready:
            self.read_bootstrap(self.deadline.slice())


def _usable_transport(wanted: str) -> str:
    """The transport to announce: "auto" becomes "tcp" if this process cannot make shared memory."""
    if wanted == "auto":
        try:
            Region.allocate_shared(1)
        except OSError:
            return "tcp"
    return wanted


def _may_share(a: RankInfo, b: RankInfo) -> bool:
    """Whether two ranks should try shared memory. They use TCP if their Unix socket fails."""
    return a is b or (a.host == b.host and "tcp" not in (a.transport, b.transport))


def _lost(rank: int, reason: str) -> errors.WorkerLostError:
    return errors.WorkerLostError(f"rank {rank} was lost while the group formed: {reason}", [rank])


def _error_from(rank: int, goodbye: RankGoodbye) -> Exception:
    """The error to raise for a goodbye that came from `rank` while the group formed."""
    reason = printable(goodbye.reason)
    match goodbye.kind:
        case "timeout":
            return errors.TimeoutError(reason)
        case "mismatch":
            return errors.TensorMismatchError(reason)
        case "invalid":
            return ValueError(reason)
    return errors.WorkerLostError(reason, goodbye.ranks or [rank])
