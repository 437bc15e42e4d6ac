"""The two sides of forming a group: rank 0, which listens, and the ranks that join it."""

import contextlib
import errno
import queue
import secrets
import socket

from ... import errors
from ..._base.wording import quoted
from ..._native import Exchange, Region
from ..._transport import Address, Broken, Connection, Expired, dial, dial_any
from .. import messages
from ..messages import SERVICE, GroupMessage, RankGoodbye, RankInfo, RankList, Ready, Waiting, named
from .launchers import Placement
from .links import peer_credentials
from .rendezvous import Formed, GroupSettings, Rendezvous, error_from, may_share

_LINGER_SECONDS = 5.0  # for which rank 0 tells ranks that are still starting why the group failed
_NOT_THIS_MACHINE = (errno.EADDRNOTAVAIL, socket.EAI_NONAME, socket.EAI_AGAIN)  # from a bind


def form(place: Placement, settings: GroupSettings) -> Formed:
    """Returns once every rank is linked to every other."""
    if place.address is None:
        slot = 4096  # any size will do, since nothing travels
        mailbox = Region.allocate(Exchange.mailbox_bytes(1, slot))
        return Formed(None, [settings.host], {}, Exchange(0, [mailbox], [0], slot))
    return (_Joiner if place.rank else _RankZero)(place, place.address, settings).run()


class _RankZero(Rendezvous):
    """Listens at the group's address, checks who joins, and introduces the ranks to each other."""

    def __init__(self, place: Placement, address: Address, settings: GroupSettings) -> None:
        super().__init__(place, address, settings)
        self._members = {0: self.me}
        self._ready: set[int] = set()

    def gather(self) -> list[RankInfo]:
        try:
            self._listen_on_own_host()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                self._report_to_other_rank_zero()
                error.add_note("pass address=, or set $GRADPOOL_ADDRESS, to use another port")
            raise
        if self.place.announce is not None:
            assert self.listener is not None
            self.address = self.listener.address
            self.place.announce(self.address.port)
        while self.missing:
            self.take_arrival()
        members = [self._members[rank] for rank in range(self.size)]
        for strict in (member for member in members if member.transport == "shm"):
            if apart := [member.rank for member in members if not may_share(strict, member)]:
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

    def _listen_on_own_host(self) -> None:
        """Listens at the first of the launcher's addresses that is this machine's.

        If none is, as behind NAT or a Kubernetes Service, it listens on every interface, which
        needs a token as ever. An address that the user gave is taken as it is.
        """
        credentials, failures = self.settings.credentials, []
        for address in self.place.addresses:
            self.address = address
            try:
                self.listen(address, credentials)
                return
            except OSError as error:
                if not self.place.job or error.errno not in _NOT_THIS_MACHINE:
                    raise
                failures.append(error)
        if all(error.errno != errno.EADDRNOTAVAIL for error in failures):
            raise failures[0]  # no name resolves, so the other ranks could not dial it either
        first = self.place.addresses[0]
        self.address = Address("::" if ":" in first.host else "0.0.0.0", first.port)
        self.listen(self.address, credentials)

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
            raise error_from(0, answer) from None


class _Joiner(Rendezvous):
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
