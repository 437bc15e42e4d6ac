"""The rendezvous: ranks that know where rank 0 is become a group.

1. Each rank dials rank 0 and sends its `RankInfo`. These bootstrap connections last until step 4.
2. Rank 0 answers `Waiting` until all have joined, and then sends everyone the `RankList`.
3. The ranks make their first tracks (mesh.py), and each rank then tells rank 0 that it is `Ready`.
4. Rank 0 stops listening and answers `Ready`. The job's next group can now use the same address.

A failure anywhere becomes a `RankGoodbye`, which rank 0 passes on, so all raise the same error.
"""

import abc
import contextlib
import errno
import queue
import socket
from collections.abc import Iterable
from time import monotonic

from ... import errors
from ..._base.long_wait import LongWait
from ..._base.wording import printable, quoted
from ..._transport import Address, Broken, Connection, Deadline, Expired, dial, dial_any
from .. import messages
from ..messages import SERVICE, GroupMessage, RankGoodbye, RankInfo, RankList, Ready, Waiting, named
from .distance import measure_round_trip
from .launchers import Placement
from .mesh import GroupSettings, Mesh, MeshTrack, every_interface, may_share

_TELL_SECONDS = 1.0  # to send a message; apart from the deadline, since a timeout is told too
_LINGER_SECONDS = 5.0  # for which rank 0 tells ranks that are still starting why the group failed
_NOT_THIS_MACHINE = (errno.EADDRNOTAVAIL, socket.EAI_NONAME, socket.EAI_AGAIN)  # from a bind


def form(place: Placement, settings: GroupSettings) -> tuple[Mesh, list[MeshTrack]]:
    """Returns once every rank is linked to every other.

    On long links there is a second track, for the background: it would take longer to make later.
    """
    mesh = Mesh(place, settings)
    if place.address is None:
        return mesh, mesh.link(1, Deadline(), lambda missing: None)
    return mesh, (_Joiner if place.rank else _RankZero)(place, mesh).run()


class _Rendezvous(abc.ABC):
    """One rank's part in forming one group. `_RankZero` and `_Joiner` are its two sides."""

    def __init__(self, place: Placement, mesh: Mesh) -> None:
        self.rank, self.size, self.me, self.settings = mesh.rank, mesh.size, mesh.me, mesh.settings
        self.place, self.mesh = place, mesh
        self.deadline = Deadline(self.settings.connect_timeout, self.settings.scope)
        self.bootstrap: dict[int, Connection] = {}  # between rank 0 and each other rank
        self.step = "join"  # completes "rank 2 did not ... the group", for a timeout
        self.missing = set(range(1, self.size))  # whom the current step waits for
        self._began, self._long_wait = monotonic(), LongWait()

    @property
    def address(self) -> Address:
        return self.mesh.address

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

    def run(self) -> list[MeshTrack]:
        """Forms the group, or tells the other ranks why not and raises."""
        tracks: list[MeshTrack] = []
        try:
            try:
                self.mesh.introduce(self.gather())
                self.step = "link up with the rest of"
                tracks = self.mesh.link(1 + self.mesh.plan.long, self.deadline, self._look)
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
            for track in tracks:
                track.close()
            raise
        finally:
            self.mesh.stop_listening()
            for connection in self.bootstrap.values():
                connection.close()
        return tracks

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

    def take_applicant(self, seconds: float) -> None:
        self.read_bootstrap(0)
        with contextlib.suppress(queue.Empty):
            self.joined(*self.mesh.applicants.get(timeout=seconds))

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

    def _look(self, unlinked: set[int]) -> None:
        self.missing = unlinked
        self.take_applicant(0)


class _RankZero(_Rendezvous):
    """Listens at the group's address, checks who joins, and introduces the ranks to each other."""

    def __init__(self, place: Placement, mesh: Mesh) -> None:
        super().__init__(place, mesh)
        self._members = {0: self.me}
        self._ready: set[int] = set()

    def gather(self) -> list[RankInfo]:
        try:
            port = self._listen_on_own_host()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                self._report_to_other_rank_zero()
                error.add_note("pass address=, or set $GRADPOOL_ADDRESS, to use another port")
            raise
        if self.place.announce is not None:
            self.mesh.address = Address(self.address.host, port)
            self.place.announce(port)
        while self.missing:
            self.take_applicant(self.deadline.slice())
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
            elif member.rank in self._members or member.rank not in range(self.size):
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
        while missing := self.bootstrap.keys() - self._ready:
            self.missing = missing
            self.read_bootstrap(self.deadline.slice())
        self.mesh.stop_listening()
        self.tell(self.bootstrap.values(), Ready())

    def timeout_hint(self) -> str:
        listener = self.mesh.listener
        if listener and listener.loopback_only and self.address.names_a_machine:
            return (
                f"; on rank 0's machine {self.address.host} is loopback, so for other machines to "
                "join, set a token ($GRADPOOL_TOKEN or token=) or pass insecure=True"
            )
        return ""

    def _listen_on_own_host(self) -> int:
        """Listens at the launcher's first address that is this machine's, and returns the port.

        If none is, as behind NAT or a Kubernetes Service, it listens on every interface, which
        needs a token as ever. An address that the user gave is taken as it is.
        """
        failures = []
        for address in self.place.addresses:
            self.mesh.address = address
            try:
                return self.mesh.listen(address)
            except OSError as error:
                if not self.place.job or error.errno not in _NOT_THIS_MACHINE:
                    raise
                failures.append(error)
        if all(error.errno != errno.EADDRNOTAVAIL for error in failures):
            raise failures[0]  # no name resolves, so the other ranks could not dial it either
        self.mesh.address = every_interface(self.place.addresses[0])
        return self.mesh.listen(self.mesh.address)

    def _linger(self, expected: int, problem: str) -> None:
        """Refuses the ranks yet to come, which would otherwise wait out their timeout."""
        deadline = self.deadline.within(_LINGER_SECONDS)
        with contextlib.suppress(Expired):
            while expected > 0:
                with contextlib.suppress(queue.Empty):
                    _, connection = self.mesh.applicants.get(timeout=deadline.slice())
                    self.tell([connection], RankGoodbye("mismatch", problem))
                    connection.close()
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

    def __init__(self, place: Placement, mesh: Mesh) -> None:
        super().__init__(place, mesh)
        self._members: list[RankInfo] = []
        self._all_ready = False

    def gather(self) -> list[RankInfo]:
        self.missing = {0}
        credentials = self.settings.credentials
        self.mesh.address, connection = dial_any(
            self.place.addresses, SERVICE, credentials, "tcp", self.deadline, "rank 0 of a group"
        )
        self.bootstrap[0] = connection
        try:
            self.me.round_trip = measure_round_trip(connection, self.deadline)
        except Broken as error:
            raise _lost(0, str(error)) from None
        self.me.ip = connection.socket.getsockname()[0]  # the interface that leads to rank 0
        if self.size > 2:
            self._listen()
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

    def _listen(self) -> None:
        """Listens for the later joiners, and notes in `me` where they are to dial."""
        address = Address(self.me.ip, 0)
        if (advertised := self.settings.advertise) is not None:
            address = every_interface(advertised)
            self.me.ip = self.me.ip if advertised == address else advertised.host
        self.me.port = self.mesh.listen(address)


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
