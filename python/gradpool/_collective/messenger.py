"""Point-to-point messages between a group's ranks, matched by source and tag as in MPI.

    sender: Offer, with the bytes if they are few
    receiver, once a receive matches: Wanted, unless it has the bytes    sender: Delivery
    receiver: Acknowledgement

So large messages go straight into their receive's memory, and what waits unreceived is bounded by
the sends that are unfinished. They cannot share the collectives' links, on which all ranks move in
step: a rank dials each rank that it writes to, and only ever writes on that connection.
"""

import collections
import dataclasses
import functools
import itertools
import select
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from time import monotonic
from typing import NamedTuple

import msgspec

from .. import errors
from .._base.checks import ClosedError
from .._base.job_thread import JobThread
from .._base.wording import printable
from .._transport import (
    Address,
    Broken,
    Cancelled,
    Connection,
    Deadline,
    Expired,
    Listener,
    dial,
)
from .communicator import Communicator
from .forming.links import LOOPBACK

_SERVICE = "group's messenger"
_SMALL_BYTES = 16 << 10  # a message this small travels with its offer, which saves a round trip
_DIAL_SECONDS = 60.0
_CHECK_SECONDS = 0.05  # between looks for lost ranks
_GRACE_SECONDS = 2.0  # for a rank's last letters to arrive after the news that it has left


class _Letter(msgspec.Struct, tag=True, array_like=True):
    """What one messenger writes to another. A subclass's name is its tag on the wire."""

    rank: int  # the writer's
    number: int  # of the message that it is about, as the message's sender counts them


class Offer(_Letter):
    label: int  # the user's tag
    contents: str
    small: bytes | None


class Wanted(_Letter):
    pass


class Delivery(_Letter):
    """The message's bytes follow as the frame's payload."""


class Acknowledgement(_Letter):
    problem: str  # why the message was not taken, if it was not


_decoder = msgspec.msgpack.Decoder(Offer | Wanted | Delivery | Acknowledgement)


@dataclasses.dataclass(eq=False)
class _Passage:
    """A send or a receive that has not finished."""

    call: str  # for errors
    rank: int | None  # the other end. None for a receive from any rank, until it is matched.
    buffer: memoryview
    contents: str
    finish: Callable[[], object] | None = None
    future: Future[int] = dataclasses.field(default_factory=Future)
    doubted: float | None = None  # when its other end was first seen to be gone


class _Outbox(NamedTuple):
    """The way to one rank: where it listens, and the thread that writes to it."""

    address: Address
    writer: JobThread


class Messenger:
    """One rank's sends and receives. Construction is a collective. Any thread may call the methods.

    Messages from one rank with one tag are received in the order they were sent. Each side gives
    `contents`, a few words such as "float32[8]" that fix the size; if those differ, both futures
    raise TensorMismatchError and nothing is written. A future raises WorkerLostError if the other
    end leaves, but never times out: that is for whoever waits.
    """

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._rank = communicator.rank
        self._lock = threading.Condition()
        self._lifetime = Deadline()  # cancelled by `close`
        self._numbers = itertools.count()
        self._unfinished: set[_Passage] = set()
        self._sends: dict[int, _Passage] = {}  # by number
        # By tag, oldest first: receives without an offer, and offers without a receive.
        self._receives: dict[int, list[_Passage]] = collections.defaultdict(list)
        self._offers: dict[int, list[Offer]] = collections.defaultdict(list)
        self._wanted: dict[tuple[int, int], _Passage] = {}  # by the offer's rank and number
        self._outboxes: dict[int, _Outbox] = {}
        self._outgoing: dict[int, Connection] = {}
        self._incoming: set[Connection] = set()
        self._cut: dict[int, str] = {}  # the ranks whose connection failed, with the reason
        self._watcher = JobThread("gradpool-watch")

        interface = LOOPBACK
        if len(set(communicator.hosts)) > 1:
            interface = "::" if any(":" in ip for ip in communicator.ips) else "0.0.0.0"
        credentials = communicator.settings.credentials
        self._listener = Listener(Address(interface, 0), _SERVICE, credentials, self._read)
        try:
            port = self._listener.address.port.to_bytes(2)
            self._ports = communicator.all_gather(port, call="opening the group for messages")
            self._listener.start()
        except BaseException:
            self._listener.close()
            raise
        self._watcher.post(self._watch)

    def send(self, buffer: memoryview, contents: str, rank: int, tag: int) -> Future[int]:
        """Sends flat bytes, which must not change meanwhile. Done once `rank` has received them."""
        passage = _Passage(f"the send to rank {rank} with tag {tag}", rank, buffer, contents)
        small = bytes(buffer) if len(buffer) <= _SMALL_BYTES else None
        with self._lock:
            self._begin(passage)
            number = next(self._numbers)
            self._sends[number] = passage
            self._post(rank, Offer(self._rank, number, tag, contents, small))
        return passage.future

    def receive(
        self,
        buffer: memoryview,
        contents: str,
        rank: int | None,
        tag: int,
        finish: Callable[[], object],
    ) -> Future[int]:
        """Fills flat bytes from `rank`, or from any rank if None. The result is the sender.

        `finish` is called once the bytes are in, before the future is done.
        """
        source = "any rank" if rank is None else f"rank {rank}"
        call = f"the receive from {source} with tag {tag}"
        passage = _Passage(call, rank, buffer, contents, finish)
        with self._lock:
            self._begin(passage)
            self._receives[tag].append(passage)
            self._match(tag)
        return passage.future

    def close(self) -> None:
        """Ends the connections and the threads. What is unfinished raises."""
        with self._lock:
            self._lifetime.cancelled = True
            self._lock.notify()
            for connection in (*self._incoming, *self._outgoing.values()):
                connection.interrupt()
        self._listener.close()
        self._listener.join(1.0)
        self._watcher.stop()
        for outbox in self._outboxes.values():
            outbox.writer.stop()
        for connection in self._outgoing.values():
            connection.close()
        for passage in list(self._unfinished):
            self._end(passage, ClosedError(f"the group was closed during {passage.call}"))

    def _begin(self, passage: _Passage) -> None:
        self._communicator.check_usable()
        passage.future.set_running_or_notify_cancel()
        self._unfinished.add(passage)
        if len(self._unfinished) == 1:
            self._lock.notify()

    def _end(self, passage: _Passage, error: Exception | None = None) -> None:
        """Completes a passage's future, unless it has ended. Call it without the lock."""
        with self._lock:
            if passage not in self._unfinished:
                return
            self._unfinished.remove(passage)
        if error is None and passage.finish is not None:
            try:
                passage.finish()
            except Exception as failure:
                error = failure
        if error is None:
            assert passage.rank is not None
            passage.future.set_result(passage.rank)
        else:
            passage.future.set_exception(error)

    def _match(self, tag: int) -> None:
        """Pairs the oldest receive and offer that fit. Each new one makes at most one pair."""
        receives, offers = self._receives[tag], self._offers[tag]
        for passage, offer in itertools.product(receives, offers):
            if passage.rank in (None, offer.rank) and passage in self._unfinished:
                receives.remove(passage)
                offers.remove(offer)
                self._take(passage, offer)
                break
        if not receives and not offers:
            del self._receives[tag], self._offers[tag]

    def _take(self, passage: _Passage, offer: Offer) -> None:
        passage.rank, passage.doubted = offer.rank, None
        if offer.contents != passage.contents:
            problem = (
                f"rank {offer.rank} sent {printable(offer.contents)} with tag {offer.label}, "
                f"but rank {self._rank} expected {passage.contents}"
            )
            self._acknowledge(passage, offer, problem)
        elif offer.small is not None:
            passage.buffer[:] = offer.small
            self._acknowledge(passage, offer)
        else:
            self._wanted[offer.rank, offer.number] = passage
            self._post(offer.rank, Wanted(self._rank, offer.number))

    def _acknowledge(self, passage: _Passage, letter: _Letter, problem: str = "") -> None:
        """Tells the sender, and only then ends the receive, since the process may exit after it."""
        error = errors.TensorMismatchError(problem) if problem else None
        reply = Acknowledgement(self._rank, letter.number, problem)
        self._post(letter.rank, reply, then=functools.partial(self._end, passage, error))

    def _post(
        self,
        rank: int,
        letter: _Letter,
        payload: Sequence[memoryview] = (),
        then: Callable[[], None] | None = None,
    ) -> None:
        """Queues a letter on that rank's writer, so that no reader ever waits to write."""
        if self._lifetime.cancelled:
            return
        if rank not in self._outboxes:
            address = Address(self._communicator.ips[rank], int.from_bytes(self._ports[rank]))
            self._outboxes[rank] = _Outbox(address, JobThread("gradpool-send"))
        self._outboxes[rank].writer.post(
            functools.partial(self._write, rank, letter, payload, then)
        )

    def _write(
        self,
        rank: int,
        letter: _Letter,
        payload: Sequence[memoryview],
        then: Callable[[], None] | None,
    ) -> None:
        """Runs on a rank's writer. A failure is left for `_watch` to report."""
        try:
            if rank not in self._cut:
                connection = self._outgoing.get(rank) or self._dial(rank)
                connection.send(msgspec.msgpack.encode(letter), self._lifetime, payload)
        except Exception as error:
            self._cut.setdefault(rank, str(error))
        if then is not None:
            then()

    def _dial(self, rank: int) -> Connection:
        hosts, settings = self._communicator.hosts, self._communicator.settings
        connection = dial(
            self._outboxes[rank].address,
            _SERVICE,
            settings.credentials,
            "auto" if hosts[rank] == hosts[self._rank] else "tcp",
            self._lifetime.within(_DIAL_SECONDS),
        )
        with self._lock:
            self._outgoing[rank] = connection
        return connection

    def _read(self, connection: Connection) -> None:
        """The listener's handler: acts on one rank's letters until its connection ends."""
        letter = None
        with self._lock:
            self._incoming.add(connection)
        try:
            while not self._lifetime.cancelled:
                if not connection.buffered:
                    connection.wait(select.POLLIN, None, patient=True)
                letter = _decoder.decode(connection.receive(self._lifetime))
                self._handle(letter, connection)
        except (Broken, Cancelled, Expired, errors.ProtocolError, msgspec.DecodeError) as error:
            if letter is not None:
                self._cut.setdefault(letter.rank, str(error))
        finally:
            with self._lock:
                self._incoming.remove(connection)
            connection.close()

    def _handle(self, letter: _Letter, connection: Connection) -> None:
        match letter:
            case Offer(label=tag):
                with self._lock:
                    self._offers[tag].append(letter)
                    self._match(tag)
            case Wanted(rank, number):
                with self._lock:
                    if (passage := self._sends[number]) in self._unfinished:
                        self._post(rank, Delivery(self._rank, number), [passage.buffer])
            case Delivery(rank, number):
                passage = self._wanted.pop((rank, number))
                if passage not in self._unfinished:
                    raise Broken(f"{passage.call} has failed")  # so its memory may be in use again
                connection.receive_into([passage.buffer], self._lifetime)
                with self._lock:
                    self._acknowledge(passage, letter)
            case Acknowledgement(_, number, problem):
                error = errors.TensorMismatchError(printable(problem)) if problem else None
                self._end(self._sends.pop(number), error)

    def _watch(self) -> None:
        """Runs until `close`, and fails the passages whose other end has been gone for a while."""
        while True:
            with self._lock:
                self._lock.wait_for(lambda: self._unfinished or self._lifetime.cancelled)
                if self._lock.wait_for(lambda: self._lifetime.cancelled, _CHECK_SECONDS):
                    return
                passages = list(self._unfinished)
            while passages:
                self._judge(passages.pop())

    def _judge(self, passage: _Passage) -> None:
        try:
            self._communicator.check_usable()
        except Exception as error:
            return self._end(passage, error)
        if (loss := self._loss(passage.rank)) is None:
            return
        now = monotonic()
        passage.doubted = doubted = passage.doubted or now
        if now - doubted > _GRACE_SECONDS:
            problem = f"{passage.call} cannot finish: {loss}"
            self._end(passage, errors.WorkerLostError(problem, loss.worker_ids))

    def _loss(self, rank: int | None) -> errors.WorkerLostError | None:
        """Why a message cannot pass between this rank and that one, if it cannot.

        A receive from any rank fails if one has died, since that may be the one it waits for.
        """
        communicator = self._communicator
        if rank is None:
            others = [each for each in range(communicator.world_size) if each != self._rank]
            return communicator.lost() or communicator.gone(others)
        if (loss := communicator.gone([rank])) is None and rank in self._cut:
            return errors.WorkerLostError(
                f"the connection with rank {rank} failed: {self._cut[rank]}", [rank]
            )
        return loss
