"""The mesh: where each of a group's ranks listens, and the numbered tracks that they make.

A track is a link between every two ranks, for one sequence of collectives. Track 0 is the group's
own, and others are for collectives in the background. A rank listens only while tracks are being
made, or for as long as it takes point-to-point messages.
"""

import collections
import contextlib
import functools
import queue
import secrets
import threading
from collections.abc import Callable
from typing import NamedTuple

from ... import errors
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
    is_loopback,
)
from .. import messages
from ..messages import SERVICE, LinkRequest, Ping, RankInfo
from .distance import LinkPlan, plan_links
from .launchers import Placement
from .links import LOOPBACK, RankLink, peer_credentials

# A slot holds what one rank sends to one other in a round of a collective.
_MAPPED_SLOT_BYTES = 256 << 10  # in shared memory: small enough to stay in the cache
_NETWORK_SLOT_BYTES = 1 << 20  # over TCP: large enough to outweigh system calls and latency
_MOST_DIALLERS = 64  # threads, on long links, where each connection takes three slow round trips


class GroupSettings(NamedTuple):
    """`Group`'s keyword arguments, checked."""

    host: str
    credentials: Credentials
    transport: str
    timeout: float
    connect_timeout: float
    advertise: Address | None = None
    # For an elastic job: how soon a silent link breaks, and what cancels the forming of the group.
    lost_after: float | None = None
    scope: Deadline | None = None

    @property
    def insecure(self) -> bool:
        return self.credentials.insecure


class MeshTrack(NamedTuple):
    peers: dict[int, RankLink]
    mailbox: Region  # this rank's

    def close(self) -> None:
        for peer in self.peers.values():
            peer.close()


class Mesh:
    """One rank's listener, and its way to dial the others. Any thread may call `dial`.

    Attributes:
        address: Where this rank reaches rank 0. On rank 0, where it listens.
        members: Every rank's description, once `introduce` has been called.
        applicants: The requests to join that the listener has received, with their connections.
    """

    def __init__(self, place: Placement, settings: GroupSettings) -> None:
        self.rank, self.size, self.settings = place.rank, place.world_size, settings
        self.address = place.address or Address(LOOPBACK, 0)
        transport = _usable_transport(settings.transport) if self.size > 1 else "tcp"
        key = secrets.token_bytes(32) if self.rank else b""
        self.me = RankInfo(self.rank, self.size, place.job, settings.host, transport, key=key)
        self.members, self.plan = [self.me], LinkPlan()
        self.listener: Listener | None = None
        self.applicants: queue.SimpleQueue[tuple[RankInfo, Connection]] = queue.SimpleQueue()
        # From other threads: the others' connections, and how each dial of this rank's ended.
        self._arrivals: queue.SimpleQueue[tuple[LinkRequest, Connection] | Exception | None]
        self._arrivals = queue.SimpleQueue()
        self._greeting = Deadline()  # cancelled when the listener stops
        self._bound = self.address  # what the last listener was given, where 0 is any port
        self._tracks = 0

    def introduce(self, members: list[RankInfo]) -> None:
        far = [member.round_trip for member in members if member.host != members[0].host]
        self.members, self.plan = members, plan_links(self.size, max(far, default=0.0))

    def listen(self, address: Address, handler: Callable[[Connection], None] | None = None) -> int:
        """Returns the port. Connections are for `link`, unless there is a `handler` to own them."""
        self._greeting = Deadline()
        handler = handler or functools.partial(self._greet, self._greeting)
        self.listener = Listener(address, SERVICE, self._credentials_of(self.me), handler)
        self._bound = address
        self.listener.start()
        return self.listener.address.port

    def listen_again(self, handler: Callable[[Connection], None] | None = None) -> int:
        """Listens as when the group formed. Returns the port, or 0 if the others know it."""
        address = self._bound
        if self.rank and not self.me.port:  # the joiner of a pair, which had no need to listen
            if handler is None:
                return 0
            address = Address(self.me.ip, 0)
        if handler and self.rank and is_loopback(self.me.ip):
            for member in self.members[1:]:
                if not is_loopback(member.ip):  # which will dial it at rank 0's address
                    address = every_interface(Address(member.ip, address.port))
        port = self.listen(address, handler)
        return 0 if address.port else port

    def note_ports(self, ports: list[int]) -> None:
        """Takes every rank's result of `listen_again`."""
        for member, port in zip(self.members, ports, strict=True):
            member.port = port or member.port

    def stop_listening(self) -> None:
        """Closes the listener, and the connections that it took and that nobody has."""
        self._greeting.cancelled = True
        if self.listener is not None:
            self.listener.close()
            self.listener.join(0.5)
            self.listener = None
        for unclaimed in (self.applicants, self._arrivals):
            while not unclaimed.empty():
                if isinstance(arrival := unclaimed.get(), tuple):
                    arrival[1].close()

    def dial(self, rank: int, deadline: Deadline, *, shared_memory: bool = True) -> Connection:
        """A connection to a rank that is listening, through a Unix socket if that can be had."""
        member = self.members[rank]
        # A rank that listens on loopback is on rank 0's machine.
        beside_rank_zero = rank == 0 or (self.rank != 0 and is_loopback(member.ip))
        host = self.address.host if beside_rank_zero else member.ip
        if is_loopback(member.ip) and is_loopback(self.me.ip):
            host = member.ip
        transport = "tcp"
        if shared_memory and may_share(member, self.me):
            transport = "shm" if "shm" in (member.transport, self.me.transport) else "auto"
        address = Address(host, member.port or self.address.port)
        return dial(address, SERVICE, self._credentials_of(member), transport, deadline)

    def link(
        self, count: int, deadline: Deadline, look: Callable[[set[int]], None]
    ) -> list[MeshTrack]:
        """Makes the next `count` tracks, as every rank must. They must all be listening.

        `look` is called often with the ranks that are not yet linked, and may raise.
        """
        numbers, self._tracks = range(self._tracks, self._tracks + count), self._tracks + count
        tracks = {number: self._new_track(number) for number in numbers}
        links = [pair for track in tracks.values() for pair in track.peers.items()]
        dialling = deadline.within(deadline.remaining())
        diallers = self._start_dialling(links, dialling)
        try:
            while missing := {rank for rank, link in links if not link.linked}:
                look(missing)
                with contextlib.suppress(queue.Empty):
                    self._take(self._arrivals.get(timeout=deadline.slice()), tracks, deadline)
        except BaseException:
            dialling.cancelled = True
            for dialler in diallers:
                dialler.join(0.5)
            for track in tracks.values():
                track.close()
            raise
        for dialler in diallers:
            dialler.join()
        if self.settings.lost_after is not None:
            for _, link in links:
                link.break_when_silent(self.settings.lost_after)
        return list(tracks.values())

    def exchange(self, track: MeshTrack) -> Exchange:
        """The native object that runs a track's collectives."""
        numbers: dict[str, int] = {}
        hosts = [numbers.setdefault(member.host, len(numbers)) for member in self.members]
        mailboxes = [
            track.mailbox if rank == self.rank else track.peers[rank].mailbox
            for rank in range(self.size)
        ]
        plan, slot = self.plan, self._slot_bytes()
        return Exchange(self.rank, mailboxes, hosts, slot, plan.part_bytes, plan.one_hop_bytes)

    def _credentials_of(self, member: RankInfo) -> Credentials:
        own = self.settings.credentials
        return peer_credentials(own, member.key) if member.rank else own

    def _greet(self, deadline: Deadline, connection: Connection) -> None:
        """The listener's handler: answers pings, and queues a connection by what it then says."""
        try:
            limit = deadline.within(self.settings.connect_timeout)
            while isinstance(message := messages.receive(connection, limit), Ping):
                messages.send(connection, message, limit)
        except (Broken, Expired, Cancelled, errors.ProtocolError):
            return connection.close()
        if isinstance(message, RankInfo):
            self.applicants.put((message, connection))
        elif isinstance(message, LinkRequest):
            self._arrivals.put((message, connection))
        else:
            connection.close()

    def _slot_bytes(self) -> int:
        members = self.members
        everyone_mapped = all(may_share(members[0], member) for member in members)
        slot = _MAPPED_SLOT_BYTES if everyone_mapped else _NETWORK_SLOT_BYTES
        largest_host = max(collections.Counter(member.host for member in members).values())
        return max(min(slot, Exchange.largest_part(largest_host)), self.plan.part_bytes)

    def _new_track(self, number: int) -> MeshTrack:
        allocate = Region.allocate if self.me.transport == "tcp" else Region.allocate_shared
        mailbox = allocate(Exchange.mailbox_bytes(self.size, self._slot_bytes()))
        own, streams = LinkRequest(self.rank, number), self.plan.streams
        peers = {
            member.rank: RankLink(own, mailbox, 1 if member.host == self.me.host else streams)
            for member in self.members
            if member.rank != self.rank
        }
        return MeshTrack(peers, mailbox)

    def _start_dialling(
        self, links: list[tuple[int, RankLink]], deadline: Deadline
    ) -> list[threading.Thread]:
        """Dials the ranks before this one on other threads, while the caller accepts the rest.

        Ranks that listen on loopback come last, since those on other hosts cannot reach them.
        """
        order = sorted(range(self.size), key=lambda rank: is_loopback(self.members[rank].ip))
        earlier = set(order[: order.index(self.rank)])
        due: list[tuple[int, RankLink, bool]] = []
        for rank, link in links:
            if rank in earlier:
                due.append((rank, link, False))
                if not may_share(self.members[rank], self.me):
                    due += [(rank, link, True)] * link.stream_count
        count = min(len(due), _MOST_DIALLERS if self.plan.long else 1)

        def work(first: int) -> None:
            try:
                for each in due[first::count]:
                    self._connect(*each, deadline)
            except Exception as error:
                return self._arrivals.put(error)
            self._arrivals.put(None)

        threads = [
            threading.Thread(None, work, "gradpool-link", (n,), daemon=True) for n in range(count)
        ]
        for thread in threads:
            thread.start()
        return threads

    def _connect(self, rank: int, link: RankLink, is_stream: bool, deadline: Deadline) -> None:
        connection = self.dial(rank, deadline, shared_memory=not is_stream)
        link.offer(connection, is_stream, deadline)
        if not (is_stream or connection.is_local) and may_share(self.members[rank], self.me):
            self._connect(rank, link, True, deadline)  # since their Unix socket has failed

    def _take(
        self,
        arrival: tuple[LinkRequest, Connection] | Exception | None,
        tracks: dict[int, MeshTrack],
        deadline: Deadline,
    ) -> None:
        """Acts on one of `_arrivals`. A rank that is gone is for `look` to report, with why."""
        if isinstance(arrival, tuple):
            request, connection = arrival
            track = tracks.get(request.track)
            if track is None or request.rank not in track.peers:
                return connection.close()
            with contextlib.suppress(Broken):
                track.peers[request.rank].accept(connection, request.is_stream, deadline)
        elif arrival is not None and not isinstance(arrival, Broken):
            raise arrival


def may_share(a: RankInfo, b: RankInfo) -> bool:
    """Whether two ranks should try shared memory. They use TCP if their Unix socket fails."""
    return a is b or (a.host == b.host and "tcp" not in (a.transport, b.transport))


def every_interface(address: Address) -> Address:
    """The same port on all of this machine's interfaces."""
    return Address("::" if ":" in address.host else "0.0.0.0", address.port)


def _usable_transport(wanted: str) -> str:
    """The transport to announce: "auto" becomes "tcp" if this process cannot make shared memory."""
    if wanted == "auto":
        try:
            Region.allocate_shared(1)
        except OSError:
            return "tcp"
    return wanted
