"""Rank 0's part in the rendezvous, and the other ranks'."""

import contextlib
import errno
import queue
import secrets

from .. import errors
from .._base.wording import quoted
from .._native import Exchange, Region
from .._transport import Address, Broken, Connection, Expired, dial
from . import messages
from .launchers import Placement
from .links import peer_credentials
from .messages import SERVICE, Goodbye, Member, Message, Ready, Roster, Waiting, named
from .rendezvous import Formed, GroupSettings, Rendezvous, error_from, may_share

_LINGER_SECONDS = 5.0  # for which rank 0 tells ranks that are still starting why the group failed


def form(place: Placement, settings: GroupSettings) -> Formed:
    """Returns once every rank is linked to every other."""
    if place.address is None:
        slot = 4096  # nothing travels
        mailbox = Region.allocate(Exchange.mailbox_bytes(1, slot))
        return Formed([settings.host], {}, Exchange(0, [mailbox], [0], slot))
    return (_Joiner if place.rank else _Coordinator)(place, place.address, settings).run()


class _Coordinator(Rendezvous):
    def __init__(self, place: Placement, address: Address, settings: GroupSettings) -> None:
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
            if apart := [member.rank for member in members if not may_share(strict, member)]:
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
            raise error_from(0, answer) from None


class _Joiner(Rendezvous):
    def __init__(self, place: Placement, address: Address, settings: GroupSettings) -> None:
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
