"""What ranks tell each other apart from tensors: how a group forms, and how a rank leaves it."""

import logging
import select
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypeAlias

import msgspec

from .. import errors
from .._base.wording import listed, printable
from .._transport import Connection, Deadline

_log = logging.getLogger("gradpool.group")

SERVICE = "group"


class _RankMessage(msgspec.Struct, tag=True, array_like=True):
    """A subclass's name is its tag on the wire."""


class RankInfo(_RankMessage):
    """One rank's description of itself, which it sends to rank 0 in order to join."""

    rank: int
    world_size: int
    job: str  # as `Placement.job`
    host: str
    transport: str
    # Where it listens for the other ranks, and the secret they must prove. Unset for rank 0.
    ip: str = ""
    port: int = 0
    key: bytes = b""
    round_trip: float = 0.0  # the seconds to rank 0 and back


class Ping(_RankMessage):
    """To rank 0 before joining, which sends it back."""


class Waiting(_RankMessage):
    """From rank 0, the ranks that have not joined yet, so that a timeout can name them."""

    missing: list[int]


class RankList(_RankMessage):
    """From rank 0, every rank's description in rank order, once all have joined."""

    members: list[RankInfo]


class LinkRequest(_RankMessage):
    """Opens a connection between two ranks. On a Unix socket it brings the sender's mailbox."""

    rank: int
    track: int
    is_stream: bool = False  # or else the control connection


class Ready(_RankMessage):
    """To rank 0, that a rank has all its links; from rank 0, that every rank has."""


class RankGoodbye(_RankMessage):
    """A rank's last message. It tells the others whom to blame, so that all name the same ranks."""

    kind: Literal["closed", "failed", "lost", "timeout", "mismatch", "invalid"]
    reason: str = ""
    ranks: list[int] = []  # that were lost, or that the sender timed out on
    completed: int = 0  # how many collectives the sender finished; the others can finish those too


GroupMessage: TypeAlias = RankInfo | Ping | Waiting | RankList | LinkRequest | Ready | RankGoodbye
_decoder = msgspec.msgpack.Decoder(GroupMessage)


def send(
    connection: Connection, message: GroupMessage, deadline: Deadline, fds: Sequence[int] = ()
) -> None:
    connection.send(msgspec.msgpack.encode(message), deadline, fds=fds)


def receive(connection: Connection, deadline: Deadline) -> GroupMessage:
    try:
        message: GroupMessage = _decoder.decode(connection.receive(deadline))
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise errors.ProtocolError(
            f"{connection.peer} sent a malformed message: {printable(str(error))}"
        ) from None
    return message


def readable(connections: Mapping[int, Connection], seconds: float) -> list[int]:
    """The ranks that have sent something or hung up, waiting up to `seconds` for one."""
    if buffered := [rank for rank, connection in connections.items() if connection.buffered]:
        return buffered
    ranks = {connection.socket.fileno(): rank for rank, connection in connections.items()}
    poller = select.poll()
    for fd in ranks:
        poller.register(fd, select.POLLIN)
    return [ranks[fd] for fd, _ in poller.poll(seconds * 1000)]


def named(ranks: Iterable[int]) -> str:
    """For a message: "rank 2", or "rank 2, rank 5"; a long list is shortened."""
    ranks = sorted(ranks)
    return ", ".join(f"rank {r}" for r in ranks) if len(ranks) <= 4 else f"ranks {listed(ranks)}"


def log_wait(rank: int, seconds: float, awaited: Iterable[int], purpose: str) -> None:
    """Logs a long wait of `rank`. `purpose` is such as "in barrier()" or "to join the group"."""
    _log.warning("rank %d has waited %.0f s for %s %s", rank, seconds, named(awaited), purpose)


def summary(error: BaseException) -> str:
    """An exception's type and text on one line, to tell another rank."""
    return printable(f"{type(error).__name__}: {error}".removesuffix(": "))
