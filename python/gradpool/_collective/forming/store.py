"""Finds rank 0 through a key-value store that the ranks share, such as torch.distributed's.

1. Rank 0 writes a random prefix for the keys of this attempt.
2. Each other rank answers under that prefix with its host's label and a random key of its own.
3. Rank 0 listens on a free port, on loopback if all share its host, and writes an `_Invitation`
   with a random token under each rank's key. The rendezvous follows.

A store can outlive a group, as under torchrun's restarts. The random keys keep a rank from acting
on what an earlier group left there.

Whoever can read the store learns that token, so $GRADPOOL_TOKEN, if it is set, is appended to it.
"""

import contextlib
import fcntl
import functools
import ipaddress
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable
from typing import Protocol

import msgspec

from ... import errors
from ..._base import checks, limits
from ..._base.long_wait import LongWait
from ..._base.wording import printable
from ..._transport import Address, Credentials, Deadline, Expired
from ..messages import log_wait, named
from .launchers import Placement, detect_host
from .links import LOOPBACK

_LATEST = "gradpool/latest"  # holds the prefix of the latest attempt
_SIOCGIFADDR = 0x8915  # Linux's ioctl for an interface's IPv4 address


class KeyValueStore(Protocol):
    """What is used of a torch.distributed.Store."""

    def set(self, key: str, value: str, /) -> None: ...
    def get(self, key: str, /) -> bytes: ...
    def check(self, keys: list[str], /) -> bool: ...


class _Applicant(msgspec.Struct):
    host: str  # the label of the rank's machine
    key: str  # where it expects its invitation


class _Invitation(msgspec.Struct):
    hosts: list[str]  # where rank 0 may be reached, the likeliest first
    port: int
    token: str


def locate_in_store(
    store: KeyValueStore, rank: int, world_size: int, timeout: float
) -> tuple[Placement, Credentials]:
    """Where this rank finds rank 0, and what it proves itself with there."""
    checks.integer("world_size", world_size, at_least=1, at_most=limits.RANKS)
    host, token = detect_host(), secrets.token_hex(32)
    if world_size == 1:
        place = Placement(0, 1, None)
    elif rank == 0:
        place = _invite(store, world_size, host, token, timeout)
    else:
        invitation = _await_invitation(store, rank, world_size, host, timeout)
        first, *others = (Address(each, invitation.port) for each in invitation.hosts)
        place = Placement(rank, world_size, first, alternatives=tuple(others))
        token = invitation.token
    return place, Credentials.of(token.encode() + Credentials.of(None, None).token, None)


def _invite(
    store: KeyValueStore, world_size: int, host: str, token: str, timeout: float
) -> Placement:
    """Rank 0's part. The placement sends the invitations, once rank 0 knows its port."""
    prefix = f"gradpool/{secrets.token_hex(16)}"
    store.set(_LATEST, prefix)
    keys = [f"{prefix}/{rank}" for rank in range(1, world_size)]
    awaited = functools.partial(_unanswered, store, prefix, world_size)
    if not _poll(lambda: store.check(keys), timeout, 0, awaited) and (missing := awaited()):
        error = _too_late(missing, timeout)
        store.set(f"{prefix}/timeout", str(error))
        raise error
    answers = [msgspec.json.decode(store.get(key), type=_Applicant) for key in keys]
    public, interface = [], LOOPBACK
    if any(answer.host != host for answer in answers):
        public = _own_addresses(store)
        interface = "::" if any(":" in each for each in public) else "0.0.0.0"

    def announce(port: int) -> None:
        for answer in answers:
            hosts = [LOOPBACK] if answer.host == host else public
            store.set(answer.key, msgspec.json.encode(_Invitation(hosts, port, token)).decode())

    return Placement(0, world_size, Address(interface, 0), announce=announce)


def _await_invitation(
    store: KeyValueStore, rank: int, world_size: int, host: str, timeout: float
) -> _Invitation:
    """Another rank's part. It answers every attempt that it sees, since the first may be over."""
    own = _Applicant(host, f"gradpool/{secrets.token_hex(16)}")
    prefix, under_way = "", False

    def ended() -> bool:
        nonlocal prefix, under_way
        if store.check([_LATEST]) and (latest := store.get(_LATEST).decode()) != prefix:
            prefix, under_way = latest, not store.check([f"{latest}/timeout"])
            store.set(f"{prefix}/{rank}", msgspec.json.encode(own).decode())
        if under_way and store.check([f"{prefix}/timeout"]):
            raise errors.TimeoutError(printable(store.get(f"{prefix}/timeout").decode()))
        return store.check([own.key])

    def awaited() -> list[int]:
        return (_unanswered(store, prefix, world_size) if under_way else []) or [0]

    if not _poll(ended, timeout, rank, awaited):
        raise _too_late(awaited(), timeout)
    return msgspec.json.decode(store.get(own.key), type=_Invitation)


def _unanswered(store: KeyValueStore, prefix: str, world_size: int) -> list[int]:
    return [rank for rank in range(1, world_size) if not store.check([f"{prefix}/{rank}"])]


def _too_late(ranks: list[int], timeout: float) -> errors.TimeoutError:
    return errors.TimeoutError(f"{named(ranks)} did not join the group within {timeout:g} s")


def _poll(
    condition: Callable[[], bool], seconds: float, rank: int, awaited: Callable[[], list[int]]
) -> bool:
    """Whether the condition came true in time. A store's own waits would not heed Ctrl-C."""
    deadline, began = Deadline(seconds), time.monotonic()
    pause, long_wait = 0.001, LongWait()
    try:
        while not condition():
            if long_wait.is_due(waited := time.monotonic() - began) and (missing := awaited()):
                log_wait(rank, waited, missing, "to join the group")
            time.sleep(min(pause, deadline.slice()))
            pause = min(1.5 * pause, 1.0)
    except Expired:
        return False
    return True


def _own_addresses(store: KeyValueStore) -> list[str]:
    """How other machines may reach this one, the likeliest first.

    Jobs written for Gloo name their network in $GLOO_SOCKET_IFNAME, so that comes first. Every
    rank reaches the machine that serves the store, so the interface that leads there is next.
    """
    while hasattr(store, "underlying_store"):  # of a PrefixStore
        store = store.underlying_store
    store_host = getattr(store, "host", None)  # of a TCPStore
    preferred = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
    ips = [_interface_ip(name) for name in preferred if name]
    ips += [_ip_towards(store_host)] if store_host else []
    ips += [_interface_ip(name) for _, name in socket.if_nameindex()]
    found = [ip for ip in ips if ip and not ipaddress.ip_address(ip).is_loopback]
    return list(dict.fromkeys(found)) or [socket.gethostname()]


def _interface_ip(name: str) -> str | None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as sock:
            request = os.fsencode(name).ljust(40, b"\0")  # a struct ifreq
            return socket.inet_ntoa(fcntl.ioctl(sock, _SIOCGIFADDR, request)[20:24])
    return None


def _ip_towards(host: str) -> str | None:
    """The address from which this machine would reach another. Nothing is sent."""
    with contextlib.suppress(OSError):
        family, target = Address(host, 1).resolve()[0]
        with socket.socket(family, socket.SOCK_DGRAM) as sock:
            sock.connect(target)
            return str(sock.getsockname()[0])
    return None
