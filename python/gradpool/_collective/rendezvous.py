"""How ranks become a group.

    each rank: Member     rank 0: Waiting, ..., Roster
    every pair of ranks links
    each rank: Ready      rank 0: Ready

A failure anywhere becomes a Goodbye, which rank 0 passes on. Rank 0 stops listening before its
Ready, so the job's next group can use the same address without meeting this one.
"""

import contextlib
import errno
import ipaddress
import queue
import secrets
import sys
import threading
from collections.abc import Callable, Iterable
from typing import NamedTuple

from .. import errors
from .._checks import printable, quoted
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
    dial,
)
from . import messages
from .launchers import Placement
from .links import Peer, peer_credentials
from .messages import SERVICE, Goodbye, Link, Member, Message, Ready, Roster, Waiting, named

_LINGER_SECONDS = 5.0  # for which rank 0 tells ranks that are still starting why the group failed
_SLOTS_BYTES = 4 << 20  # of one slot for each rank; a rank touches at most six times this
_MAPPED_SLOT_BYTES = 256 << 10  # stays in the cache
_NETWORK_SLOT_BYTES = 1 << 20  # outweighs the system calls and latency of a round


class Settings(NamedTuple):
    host: str
    credentials: Credentials
    insecure: bool
    transport: str
    timeout: float
    connect_timeout: float


class Formed(NamedTuple):
    hosts: list[str]  # each rank's label
    peers: dict[int, Peer]
    exchange: Exchange


def form(place: Placement, settings: Settings) -> Formed:
    """Returns once every rank is linked to every other."""
    if place.address is None:
        slot = _MAPPED_SLOT_BYTES
        mailbox = Region.allocate(Exchange.mailbox_bytes(1, slot))
        return Formed([settings.host], {}, Exchange(0, [mailbox], [0], slot))
    return (_Joiner if place.rank else _Coordinator)(place, place.address, settings).run()


class _Rendezvous:
    """What rank 0 and the others have in common. Used once."""

    def __init__(self, place: Placement, address: Address, settings: Settings) -> None:
        self.rank, self.size, self.address = place.rank, place.world_size, address
        self.settings = settings
        self.me = Member(self.rank, self.size, place.job, settings.host, settings.transport)
        self.deadline = Deadline(settings.connect_timeout)
        self.listener: Listener | None = None
        self.lines: dict[int, Connection] = {}  # between rank 0 and each other rank
        self.peers = {rank: Peer() for rank in range(self.size) if rank != self.rank}
        self.step = "join"
        self.missing = set(self.peers)  # whom the current step waits for
        # From other threads: new connections with their first message, and how dialling ended.
        self.arrivals: queue.SimpleQueue[tuple[Message, Connection] | Exception | None]
        self.arrivals = queue.SimpleQueue()
        self.dialler: threading.Thread | None = None

    def gather(self) -> list[Member]:
        raise NotImplementedError

    def conclude(self) -> None:
        raise NotImplementedError

    def heard(self, rank: int, message: Message) -> None:
        raise NotImplementedError

    def joined(self, member: Member, connection: Connection) -> None:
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
                raise _error(rank, message)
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
                messages.send(connection, message, Deadline(_LINGER_SECONDS))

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
        everyone_mapped = all(_may_share(members[0], member) for member in members)
        slot = _MAPPED_SLOT_BYTES if everyone_mapped else _NETWORK_SLOT_BYTES
        slot = min(slot, _SLOTS_BYTES // self.size // 4096 * 4096)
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
                if not _may_share(member, self.me):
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


class _Coordinator(_Rendezvous):
    def __init__(self, place: Placement, address: Address, settings: Settings) -> None:
        super().__init__(place, address, settings)
        self._members = {0: self.me}
        self._ready: set[int] = set()

    def gather(self) -> list[Member]:
        try:
            self.listen(self.address, self.settings.credentials)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                self._report_to_other_rank_zero()
                error.add_note("pass address=, or set $GRADPOOL_ADDRESS, to use another port")
            raise
        while self.missing:
            self.take_arrival()
        members = [self._members[rank] for rank in range(self.size)]
        for strict in (member for member in members if member.transport == "shm"):
            if apart := [member.rank for member in members if not _may_share(strict, member)]:
                raise ValueError(
                    f"rank {strict.rank} has transport='shm', but cannot share memory with "
                    f"{named(apart)}, whose host or transport differs; use 'auto'"
                )
        self.tell(self.lines.values(), Roster(members))
        return members

    def joined(self, member: Member, connection: Connection) -> None:
        with contextlib.ExitStack() as refused:
            refused.callback(connection.close)
            if member.job and self.me.job and member.job != self.me.job:
                reason = f"{self.address} is taken by another job; set $GRADPOOL_ADDRESS"
                self.tell([connection], Goodbye("invalid", reason))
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
                self._members[member.rank], self.lines[member.rank] = member, connection
                self.missing.discard(member.rank)
                if self.missing:
                    self.tell(self.lines.values(), Waiting(sorted(self.missing)))
                return
            self.tell([connection, *self.lines.values()], Goodbye("mismatch", problem))
        self._linger(max(member.world_size, self.size) - len(self._members) - 1, problem)
        raise errors.TensorMismatchError(problem)

    def heard(self, rank: int, message: Message) -> None:
        if isinstance(message, Ready):
            self._ready.add(rank)

    def conclude(self) -> None:
        while missing := self.peers.keys() - self._ready:
            self.missing = missing
            self.read_lines(self.deadline.slice())
        assert self.listener is not None
        self.listener.close()
        self.tell(self.lines.values(), Ready())

    def _linger(self, expected: int, problem: str) -> None:
        """Refuses the ranks yet to come, which would otherwise wait out their timeout."""
        deadline = self.deadline.within(_LINGER_SECONDS)
        with contextlib.suppress(Expired):
            while expected > 0:
                with contextlib.suppress(queue.Empty):
                    if isinstance(arrival := self.arrivals.get(timeout=deadline.slice()), tuple):
                        self.tell([arrival[1]], Goodbye("mismatch", problem))
                        arrival[1].close()
                        expected -= 1

    def _report_to_other_rank_zero(self) -> None:
        """If a forming group holds the address, both it and this process name the duplicate."""
        deadline = self.deadline.within(2.0)
        try:
            line = dial(self.address, SERVICE, self.settings.credentials, "tcp", deadline)
            with contextlib.closing(line):
                messages.send(line, self.me, deadline)
                answer = messages.receive(line, deadline)
        except (Broken, Expired, errors.GradpoolError, ValueError):
            return
        if isinstance(answer, Goodbye):
            raise _error(0, answer) from None


class _Joiner(_Rendezvous):
    def __init__(self, place: Placement, address: Address, settings: Settings) -> None:
        super().__init__(place, address, settings)
        self._roster: list[Member] = []
        self._all_ready = False

    def gather(self) -> list[Member]:
        self.missing = {0}
        credentials = self.settings.credentials
        line = self.lines[0] = dial(self.address, SERVICE, credentials, "tcp", self.deadline)
        self.me.ip = line.socket.getsockname()[0]  # the interface that leads to rank 0
        if self.size > 2:
            self.me.key = secrets.token_bytes(32)
            credentials = peer_credentials(credentials, self.me.key, listening=True)
            self.me.port = self.listen(Address(self.me.ip, 0), credentials).address.port
        self.tell([line], self.me)
        while not self._roster:
            self.read_lines(self.deadline.slice())
        return self._roster

    def heard(self, rank: int, message: Message) -> None:
        match message:
            case Waiting(missing):
                self.missing = set(missing)
            case Roster(members) if [m.rank for m in members] == list(range(self.size)):
                self._roster = members
            case Ready():
                self._all_ready = True
            case _:
                raise errors.ProtocolError(f"rank 0 sent an unexpected {type(message).__name__}")

    def conclude(self) -> None:
        self.missing = {0}
        self.tell(self.lines.values(), Ready())
        while not self._all_ready:
            self.read_lines(self.deadline.slice())


def _may_share(a: Member, b: Member) -> bool:
    return a is b or (a.host == b.host and "tcp" not in (a.transport, b.transport))


def _lost(rank: int, reason: str) -> errors.WorkerLostError:
    return errors.WorkerLostError(f"rank {rank} was lost while the group formed: {reason}", [rank])


def _error(rank: int, goodbye: Goodbye) -> Exception:
    reason = printable(goodbye.reason)
    match goodbye.kind:
        case "timeout":
            return errors.TimeoutError(reason)
        case "mismatch":
            return errors.TensorMismatchError(reason)
        case "invalid":
            return ValueError(reason)
    return errors.WorkerLostError(reason, goodbye.ranks or [rank])
