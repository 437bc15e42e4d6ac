"""How ranks become a group.

1. Each rank dials rank 0 and sends its `RankInfo`. These bootstrap connections last until step 4.
2. Rank 0 answers `Waiting` until all have joined, and then sends everyone the `RankList`.
3. Every pair of ranks makes its link, and each rank then tells rank 0 that it is `Ready`.
4. Rank 0 stops listening and answers `Ready`. The job's next group can now use the same address.

A failure anywhere becomes a `RankGoodbye`, which rank 0 passes on, so all raise the same error.
"""

import abc
import collections
import contextlib
import ipaddress
import queue
import threading
from collections.abc import Callable, Iterable
from time import monotonic
from typing import NamedTuple

from ... import errors
from ..._base.long_wait import LongWait
from ..._base.wording import printable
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
)
from .. import messages
from ..messages import SERVICE, GroupMessage, LinkRequest, RankGoodbye, RankInfo, named
from .launchers import Placement
from .links import RankLink, peer_credentials

_TELL_SECONDS = 1.0  # to send a message; apart from the deadline, since a timeout is told too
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


class Rendezvous(abc.ABC):
    """One rank's part in forming one group. roles.py subclasses it for rank 0 and the rest."""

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
        self.listener = Listener(
            address, SERVICE, credentials, self._greet, insecure=self.settings.insecure
        )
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
                raise error_from(rank, message)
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
        """The message from which `error_from` makes the same error on another rank."""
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
        everyone_mapped = all(may_share(members[0], member) for member in members)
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
                if not may_share(member, self.me):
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


def _usable_transport(wanted: str) -> str:
    """The transport to announce: "auto" becomes "tcp" if this process cannot make shared memory."""
    if wanted == "auto":
        try:
            Region.allocate_shared(1)
        except OSError:
            return "tcp"
    return wanted


def may_share(a: RankInfo, b: RankInfo) -> bool:
    """Whether two ranks should try shared memory. They use TCP if their Unix socket fails."""
    return a is b or (a.host == b.host and "tcp" not in (a.transport, b.transport))


def _lost(rank: int, reason: str) -> errors.WorkerLostError:
    return errors.WorkerLostError(f"rank {rank} was lost while the group formed: {reason}", [rank])


def error_from(rank: int, goodbye: RankGoodbye) -> Exception:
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
