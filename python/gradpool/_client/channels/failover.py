"""Addresses such as "a:5000|b:5000": finding the server that serves, and noticing a takeover.

A machine that vanishes or is suspended breaks no connection. So a client asks every address at once
to say when it serves, takes the first that does, and leaves the question open at the others. When
one of those answers with a later term, it ends the connection, and the client reconnects as after
any other break.

Workers must not split between two jobs, as after a mistyped prefix. So the first connection, and
any after a sign of another job, waits briefly for every address, and refuses if two are served.
"""

import contextlib
import dataclasses
import threading
import time
import weakref
from collections.abc import Callable
from typing import Self

from ..._base.wording import quoted
from ..._protocol import messages as protocol
from ..._transport import (
    Address,
    Broken,
    Cancelled,
    Connection,
    Credentials,
    Deadline,
    Expired,
    dial,
)
from ...errors import GradpoolError, ProtocolError, ServerUnavailableError

_MOST_ADDRESSES = 16
_SILENT_SECONDS = 5 * protocol.STANDBY_TICK_SECONDS  # after which a question is asked anew
_CONNECT_SECONDS = 10.0  # to a server that has just said that it serves, or was silent before
_REFUSAL_SECONDS = 1.0  # for another address to answer, after one has refused the client
_COMPARE_SECONDS = 1.0  # for the others to answer, so that their jobs can be compared
_PAUSE_SECONDS = 0.2


@dataclasses.dataclass
class ServerAddresses:
    """Where one server may be: its address, and those of its standbys."""

    addresses: tuple[Address, ...]
    compared: bool = False  # whether they have been found to serve one job

    @classmethod
    def parse(cls, text: object) -> Self:
        parts = [text]
        if isinstance(text, str) and "|" in text:
            parts = [part.strip() for part in text.split("|")]
        if len(parts) > _MOST_ADDRESSES:
            raise ValueError(f"{quoted(text)} has more than {_MOST_ADDRESSES} alternatives")
        return cls(tuple(dict.fromkeys(map(Address.parse, parts))))

    def __str__(self) -> str:
        return "|".join(map(str, self.addresses))

    def connect(
        self,
        credentials: Credentials,
        deadline: Deadline,
        reach: Callable[[Address, Deadline], Connection],
    ) -> Connection:
        """What `reach` makes of the address that serves. A takeover interrupts that connection."""
        if len(self.addresses) == 1:
            return reach(self.addresses[0], deadline)
        search = _Search(self, credentials, deadline)
        try:
            return search.watch(reach(search.first(), search.begin_attempt()))
        except BaseException as error:
            search.cancelled = True
            moved_on = isinstance(error, Cancelled | ServerUnavailableError) and search.has_answer
            if moved_on and deadline.slice():
                raise Broken("that server has stopped serving") from None
            raise


def _has_ended(connection: Connection | None) -> bool:
    return connection is None or connection.closed


class _Search(Deadline):
    """A thread for each address. As their deadline, it ends them with the connection."""

    def __init__(self, where: ServerAddresses, credentials: Credentials, call: Deadline) -> None:
        super().__init__()
        self._where, self._credentials, self._call = where, credentials, call
        self._changed = threading.Condition()
        self._first: tuple[Address, int, bytes] | None = None  # to serve, its term and its run
        self._unheard = set(where.addresses)
        self._stranger: Address | None = None  # that serves another job than the first
        self._superseded = False
        self._reasons = dict.fromkeys(where.addresses, "no answer")
        self._refusal: tuple[Exception, Deadline] | None = None
        self._attempt = Deadline()
        self._connection: weakref.ref[Connection] | None = None

    @property
    def has_answer(self) -> bool:
        return self._first is not None

    def check_cancelled(self) -> None:
        ended = self._connection is not None and _has_ended(self._connection())
        if self.cancelled or ended:
            raise Cancelled

    def first(self) -> Address:
        began = time.monotonic()
        for address in self._where.addresses:
            name = "gradpool-failover"
            threading.Thread(target=self._ask, args=(address,), name=name, daemon=True).start()
        with contextlib.suppress(Expired), self._changed:
            while self._first is None:
                if self._refusal is not None and not self._refusal[1].remaining():
                    break
                self._changed.wait(self._call.slice())
        if self._first is not None:
            if not self._where.compared:
                self._compare(self._first[0])
            return self._first[0]
        if self._refusal is not None:
            raise self._refusal[0]
        reasons = "; ".join(f"{address}: {why}" for address, why in self._reasons.items())
        raise ServerUnavailableError(
            f"no gradpool server serves at {self._where} after {time.monotonic() - began:.1f} s "
            f"({reasons})"
        )

    def _compare(self, first: Address) -> None:
        limit = self._call.within(min(_COMPARE_SECONDS, self._call.remaining() / 3))
        with self._changed:
            with contextlib.suppress(Expired):
                while self._unheard and self._stranger is None:
                    self._changed.wait(limit.slice())
            if self._stranger is not None:
                raise ValueError(
                    f"{first} and {self._stranger} both serve, and not the same job, so neither is "
                    "the other's standby; start both with the same --checkpoint URL and --standby"
                )
            self._where.compared = True

    def begin_attempt(self) -> Deadline:
        with self._changed:
            self._attempt = self._call.within(_CONNECT_SECONDS)
            self._attempt.cancelled = self._superseded
            return self._attempt

    def watch(self, connection: Connection) -> Connection:
        with self._changed:
            self._connection = weakref.ref(connection)
            if self._superseded:
                connection.interrupt()
        return connection

    def _ask(self, address: Address) -> None:
        patience = _SILENT_SECONDS
        with contextlib.suppress(Cancelled):
            while True:
                pause = _PAUSE_SECONDS
                try:
                    if self._note(address, *self._await_serving(address, patience)):
                        return
                    pause = _SILENT_SECONDS  # it is the same server, or an older one
                except (Broken, Expired, ServerUnavailableError, OSError) as error:
                    why = self._reasons[address] = str(error).rpartition(" s: ")[2] or "no answer"
                    # A busy or distant server needs more time, and not more questions.
                    patience = _CONNECT_SECONDS if why == "no answer" else _SILENT_SECONDS
                except (GradpoolError, ValueError) as error:
                    self._refusal = self._refusal or (error, Deadline(_REFUSAL_SECONDS))
                    pause = _SILENT_SECONDS
                rest = self.within(pause)
                with contextlib.suppress(Expired):
                    while True:
                        time.sleep(rest.slice())

    def _await_serving(self, address: Address, patience: float) -> tuple[int, bytes]:
        """The term and the run of the server there, once it serves."""
        limit = self.within(patience)
        connection = dial(address, protocol.SERVICE, self._credentials, "tcp", limit)
        with contextlib.closing(connection):
            connection.send(protocol.encode(protocol.AwaitServing()), limit)
            while True:
                reply = protocol.decode_reply(connection.receive(self.within(patience)))
                if isinstance(reply, protocol.Failure):
                    raise reply.error()
                if isinstance(reply, protocol.AwaitingStore):
                    self._reasons[address] = "it is waiting for its store"
                    self._call.renew()
                    continue
                if not isinstance(reply, protocol.Serving):
                    raise ProtocolError(f"the server at {address} sent {type(reply).__name__}")
                if reply.term is not None:
                    return reply.term, reply.run
                with self._changed:
                    self._reasons[address] = "it is a standby"
                    self._unheard.discard(address)
                    self._changed.notify_all()

    def _note(self, address: Address, term: int, run: bytes) -> bool:
        """Takes an answer. Returns False if it changes nothing."""
        with self._changed:
            self._unheard.discard(address)
            self._changed.notify_all()
            if self._first is None:
                self._first = address, term, run
            elif term <= self._first[1] and run == self._first[2]:
                return False
            else:
                if run != self._first[2]:  # the next search sees whether the first still serves
                    self._stranger, self._where.compared = address, False
                self._superseded = self._attempt.cancelled = True
                if self._connection is not None and (connection := self._connection()):
                    connection.interrupt()
        return True
