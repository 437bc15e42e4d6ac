"""How ranks become a group.

    each rank: Member     rank 0: Waiting, ..., Roster
    every pair of ranks links
    each rank: Ready      rank 0: Ready

A failure anywhere becomes a Goodbye, which rank 0 passes on. Rank 0 stops listening before its
Ready, so the job's next group can use the same address without meeting this one.
"""

import abc
import collections
import contextlib
import ipaddress
import queue
import sys
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .. import errors
from .._base.wording import printable
from .._native import Exchange, Region
from .._transport import (
    Address,
    Broken,
    Cancelled,
    Connection,
    Credentials,
    Deadline,
    Expired,
    Listener,
)
from . import messages
from .launchers import Placement
from .links import RankLink, peer_credentials
from .messages import SERVICE, Goodbye, Link, Member, Message, named

_TELL_SECONDS = 1.0  # apart from the deadline, since a timeout has to be told too
_MAPPED_SLOT_BYTES = 256 << 10  # stays in the cache
_NETWORK_SLOT_BYTES = 1 << 20  # outweighs the system calls and latency of a round


class GroupSettings(NamedTuple):
    host: str
    credentials: Credentials
    insecure: bool
    transport: str
    timeout: float
    connect_timeout: float


class Formed(NamedTuple):
    hosts: list[str]  # each rank's label
    peers: dict[int, RankLink]
    exchange: Exchange


class Rendezvous(abc.ABC):
    """What rank 0 and the others have in common. Used once."""

    def __init__(self, place: Placement, address: Address, settings: GroupSettings) -> None:
        self.rank, self.size, self.address = place.rank, place.world_size, address
        self.settings = settings
        self.me = Member(self.rank, self.size, place.job, settings.host, settings.transport)
        self.deadline = Deadline(settings.connect_timeout)
        self.listener: Listener | None = None
        self.lines: dict[int, Connection] = {}  # between rank 0 and each other rank
        self.peers = {rank: RankLink() for rank in range(self.size) if rank != self.rank}
        self.step = "join"
        self.missing = set(self.peers)  # whom the current step waits for
        # From other threads: new connections with their first message, and how dialling ended.
        self.arrivals: queue.SimpleQueue[tuple[Message, Connection] | Exception | None]
        self.arrivals = queue.SimpleQueue()
        self.dialler: threading.Thread | None = None

    @abc.abstractmethod
    def gather(self) -> list[Member]:
        """The roster, once every rank has joined."""

    @abc.abstractmethod
    def conclude(self) -> None:
        """Returns once every rank has its links."""

    @abc.abstractmethod
    def heard(self, rank: int, message: Message) -> None:
        """Takes a message, other than a goodbye, from a line."""

    def joined(self, member: Member, connection: Connection) -> None:
        """Takes a request to join, and its connection. Only rank 0 grants any."""
        connection.close()

    def run(self) -> Formed:
        try:
            try:
                members = self.gather()
                self.step = "link up with the rest of"
                exchange = self._link(members)
                self.conclude()
            except (Expired, errors.ServerUnavailableError) as error:
                raise errors.TimeoutError(
                    f"{named(self.missing)} did not {self.step} the group at {self.address} within "
                    f"{self.settings.connect_timeout:g} s" + (f" ({error})" if error.args else "")
                ) from None
        except BaseException as error:
            self.tell(self.lines.values(), self.goodbye(error))
            self._stop()
            for peer in self.peers.values():
                peer.close()
            raise
        self._stop()
        return Formed([member.host for member in members], self.peers, exchange)

    def listen(self, address: Address, credentials: Credentials) -> Listener:
        self.listener = Listener(
            address, SERVICE, credentials, self._greet, insecure=self.settings.insecure
        )
        self.listener.start()
        return self.listener

    def read_lines(self, seconds: float) -> None:
        for rank in messages.readable(self.lines, seconds):
            try:
                message = messages.receive(self.lines[rank], self.deadline)
            except Broken as error:
                raise _lost(rank, str(error)) from None
            if isinstance(message, Goodbye):
                raise error_from(rank, message)
            self.heard(rank, message)

    def take_arrival(self, linked: Callable[[Link, Connection], None] | None = None) -> None:
        """Handles what the other threads report next, watching the lines meanwhile."""
        self.read_lines(0)
        try:
            arrival = self.arrivals.get(timeout=self.deadline.slice())
        except queue.Empty:
            return
        match arrival:
            case (Member() as member, connection):
                self.joined(member, connection)
            case (Link() as link, connection) if linked and link.rank in self.peers:
                linked(link, connection)
            case (_, connection):
                connection.close()
            case Broken():
                pass  # that rank is gone, and rank 0 is about to say why
            case Exception():
                raise arrival

    def tell(self, connections: Iterable[Connection], message: Message) -> None:
        """A rank that cannot be told is noticed when its line is next read."""
        for connection in connections:
            with contextlib.suppress(Broken, Expired):
                messages.send(connection, message, Deadline(_TELL_SECONDS))

    def goodbye(self, error: BaseException) -> Goodbye:
        reason = printable(str(error))
        match error:
            case errors.WorkerLostError():
                return Goodbye("lost", reason, error.worker_ids)
            case errors.TimeoutError():
                return Goodbye("timeout", reason)
            case errors.TensorMismatchError():
                return Goodbye("mismatch", reason)
            case ValueError():
                return Goodbye("invalid", reason)
        return Goodbye("lost", str(_lost(self.rank, messages.summary(error))), [self.rank])

    def _greet(self, connection: Connection) -> None:
        try:
            self.arrivals.put((messages.receive(connection, self.deadline), connection))
        except (Broken, Expired, Cancelled, errors.ProtocolError):
            connection.close()

    def _link(self, members: list[Member]) -> Exchange:
        everyone_mapped = all(may_share(members[0], member) for member in members)
        slot = _MAPPED_SLOT_BYTES if everyone_mapped else _NETWORK_SLOT_BYTES
        largest_host = max(collections.Counter(member.host for member in members).values())
        slot = min(slot, Exchange.largest_part(largest_host))
        shared = sys.platform == "linux" and self.me.transport != "tcp"
        allocate = Region.allocate_shared if shared else Region.allocate
        mailbox = allocate(Exchange.mailbox_bytes(self.size, slot))

        def accept(link: Link, connection: Connection) -> None:
            with contextlib.suppress(Broken):
                self.peers[link.rank].accept(self.rank, mailbox, link, connection, self.deadline)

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

    def _dial(self, members: list[Member], mailbox: Region) -> None:
        try:
            for member in members:
                address, credentials = self.address, self.settings.credentials
                if member.rank != 0:
                    address = Address(member.ip, member.port)
                    credentials = peer_credentials(credentials, member.key, listening=False)
                transport = "shm" if "shm" in (member.transport, self.me.transport) else "auto"
                if not may_share(member, self.me):
                    transport = "tcp"
                peer = self.peers[member.rank]
                peer.connect(self.rank, mailbox, address, credentials, transport, self.deadline)
            self.arrivals.put(None)
        except Exception as error:
            self.arrivals.put(error)

    def _stop(self) -> None:
        self.deadline.cancelled = True
        if self.listener is not None:
            self.listener.close()
            self.listener.join(0.5)
        if self.dialler is not None:
            self.dialler.join(0.5)
        while not self.arrivals.empty():
            if isinstance(arrival := self.arrivals.get(), tuple):
                arrival[1].close()
        for connection in self.lines.values():
            connection.close()


def may_share(a: Member, b: Member) -> bool:
    return a is b or (a.host == b.host and "tcp" not in (a.transport, b.transport))


def _lost(rank: int, reason: str) -> errors.WorkerLostError:
    return errors.WorkerLostError(f"rank {rank} was lost while the group formed: {reason}", [rank])


def error_from(rank: int, goodbye: Goodbye) -> Exception:
    reason = printable(goodbye.reason)
    match goodbye.kind:
        case "timeout":
            return errors.TimeoutError(reason)
        case "mismatch":
            return errors.TensorMismatchError(reason)
        case "invalid":
            return ValueError(reason)
    return errors.WorkerLostError(reason, goodbye.ranks or [rank])
