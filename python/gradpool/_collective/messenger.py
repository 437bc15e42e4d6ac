"""Point-to-point messages between a group's ranks, matched by source and tag as in MPI.

    sender: RequestToSend, an offer that has the bytes with it if they are few (the eager protocol)
    receiver, once a receive matches: ClearToSend, unless it has the bytes
    sender: Delivery
    receiver: Acknowledgement

So large messages go straight into their receive's memory, and what waits unreceived is bounded by
the sends that are unfinished. They cannot share a track, on which all ranks move in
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

import msgspec

from .. import errors
from .._base.checks import ClosedError
from .._base.job_thread import JobThread
from .._base.wording import printable
from .._transport import Broken, Cancelled, Connection, Deadline, Expired
from .communicator import Communicator
from .tracks import listen_again

_SMALL_BYTES = 16 << 10  # a message this small travels with its offer, which saves a round trip
_DIAL_SECONDS = 60.0
_CHECK_SECONDS = 0.05  # between looks for lost ranks
_GRACE_SECONDS = 2.0  # for a rank's last envelopes to arrive after the news that it has left


class _Envelope(msgspec.Struct, tag=True, array_like=True):
    """What one messenger writes to another. A subclass's name is its tag on the wire."""

    rank: int  # the writer's
    number: int  # of the message that it is about, as the message's sender counts them


class RequestToSend(_Envelope):
    label: int  # the user's tag
    contents: str
    small: bytes | None


class ClearToSend(_Envelope):
    pass


class Delivery(_Envelope):
    """The message's bytes follow as the frame's payload."""


class Acknowledgement(_Envelope):
    problem: str  # why the message was not taken, if it was not


_decoder = msgspec.msgpack.Decoder(RequestToSend | ClearToSend | Delivery | Acknowledgement)


@dataclasses.dataclass(eq=False)
class _Request:
    """A send or a receive that has not finished."""

    call: str  # for errors
    rank: int | None  # the other end. None for a receive from any rank, until it is matched.
    buffer: memoryview
    contents: str
    finish: Callable[[], object] | None = None
    future: Future[int] = dataclasses.field(default_factory=Future)
    peer_gone_since: float | None = None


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
        self._unfinished: set[_Request] = set()
        self._sends: dict[int, _Request] = {}  # by number
        # By tag, oldest first: receives without an offer, and offers without a receive.
        self._receives: dict[int, list[_Request]] = collections.defaultdict(list)
        self._offers: dict[int, list[RequestToSend]] = collections.defaultdict(list)
        self._wanted: dict[tuple[int, int], _Request] = {}  # by the offer's rank and number
        self._writers: dict[int, JobThread] = {}
        self._outgoing: dict[int, Connection] = {}
        self._incoming: set[Connection] = set()
        self._cut: dict[int, str] = {}  # the ranks whose connection failed, with the reason
        self._watcher = JobThread("gradpool-watch")
        listen_again(communicator, "opening the group for messages", self._read)
        self._watcher.post(self._watch)

    def send(self, buffer: memoryview, contents: str, rank: int, tag: int) -> Future[int]:
        """Sends flat bytes, which must not change meanwhile. Done once `rank` has received them."""
        request = _Request(f"the send to rank {rank} with tag {tag}", rank, buffer, contents)
        small = bytes(buffer) if len(buffer) <= _SMALL_BYTES else None
        with self._lock:
            self._begin(request)
            number = next(self._numbers)
            self._sends[number] = request
            self._post(rank, RequestToSend(self._rank, number, tag, contents, small))
        return request.future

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
        request = _Request(call, rank, buffer, contents, finish)
        with self._lock:
            self._begin(request)
            self._receives[tag].append(request)
            self._match(tag)
        return request.future

    def close(self) -> None:
        """Ends the connections and the threads. What is unfinished raises."""
        with self._lock:
            self._lifetime.cancelled = True
            self._lock.notify()
            for connection in (*self._incoming, *self._outgoing.values()):
                connection.interrupt()
        self._communicator.mesh.stop_listening()
        self._watcher.stop()
        for writer in self._writers.values():
            writer.stop()
        for connection in self._outgoing.values():
            connection.close()
        for request in list(self._unfinished):
            self._end(request, ClosedError(f"the group was closed during {request.call}"))

    def _begin(self, request: _Request) -> None:
        self._communicator.check_usable()
        request.future.set_running_or_notify_cancel()
        self._unfinished.add(request)
        if len(self._unfinished) == 1:
            self._lock.notify()

    def _end(self, request: _Request, error: Exception | None = None) -> None:
        """Completes a request's future, unless it has ended. Call it without the lock."""
        with self._lock:
            if request not in self._unfinished:
                return
            self._unfinished.remove(request)
        if error is None and request.finish is not None:
            try:
                request.finish()
            except Exception as failure:
                error = failure
        if error is None:
            assert request.rank is not None
            request.future.set_result(request.rank)
        else:
            request.future.set_exception(error)

    def _match(self, tag: int) -> None:
        """Pairs the oldest receive and offer that fit. Each new one makes at most one pair."""
        receives, offers = self._receives[tag], self._offers[tag]
        for request, offer in itertools.product(receives, offers):
            if request.rank in (None, offer.rank) and request in self._unfinished:
                receives.remove(request)
                offers.remove(offer)
                self._take(request, offer)
                break
        if not receives and not offers:
            del self._receives[tag], self._offers[tag]

    def _take(self, request: _Request, offer: RequestToSend) -> None:
        request.rank, request.peer_gone_since = offer.rank, None
        if offer.contents != request.contents:
            problem = (
                f"rank {offer.rank} sent {printable(offer.contents)} with tag {offer.label}, "
                f"but rank {self._rank} expected {request.contents}"
            )
            self._acknowledge(request, offer, problem)
        elif offer.small is not None:
            request.buffer[:] = offer.small
            self._acknowledge(request, offer)
        else:
            self._wanted[offer.rank, offer.number] = request
            self._post(offer.rank, ClearToSend(self._rank, offer.number))

    def _acknowledge(self, request: _Request, envelope: _Envelope, problem: str = "") -> None:
        """Tells the sender, and only then ends the receive, since the process may exit after it."""
        error = errors.TensorMismatchError(problem) if problem else None
        reply = Acknowledgement(self._rank, envelope.number, problem)
        self._post(envelope.rank, reply, then=functools.partial(self._end, request, error))

    def _post(
        self,
        rank: int,
        envelope: _Envelope,
        payload: Sequence[memoryview] = (),
        then: Callable[[], None] | None = None,
    ) -> None:
        """Queues an envelope on that rank's writer, so that no reader ever waits to write."""
        if self._lifetime.cancelled:
            return
        if rank not in self._writers:
            self._writers[rank] = JobThread("gradpool-send")
        self._writers[rank].post(functools.partial(self._write, rank, envelope, payload, then))

    def _write(
        self,
        rank: int,
        envelope: _Envelope,
        payload: Sequence[memoryview],
        then: Callable[[], None] | None,
    ) -> None:
        """Runs on a rank's writer. A failure is left for `_watch` to report."""
        try:
            if rank not in self._cut:
                connection = self._outgoing.get(rank) or self._dial(rank)
                connection.send(msgspec.msgpack.encode(envelope), self._lifetime, payload)
        except Exception as error:
            self._cut.setdefault(rank, str(error))
        if then is not None:
            then()

    def _dial(self, rank: int) -> Connection:
        connection = self._communicator.mesh.dial(rank, self._lifetime.within(_DIAL_SECONDS))
        with self._lock:
            self._outgoing[rank] = connection
        return connection

    def _read(self, connection: Connection) -> None:
        """The listener's handler: acts on one rank's envelopes until its connection ends."""
        envelope = None
        with self._lock:
            self._incoming.add(connection)
        try:
            while not self._lifetime.cancelled:
                if not connection.buffered:
                    connection.wait(select.POLLIN, None, patient=True)
                envelope = _decoder.decode(connection.receive(self._lifetime))
                self._handle(envelope, connection)
        except (Broken, Cancelled, Expired, errors.ProtocolError, msgspec.DecodeError) as error:
            if envelope is not None:
                self._cut.setdefault(envelope.rank, str(error))
        finally:
            with self._lock:
                self._incoming.remove(connection)
            connection.close()

    def _handle(self, envelope: _Envelope, connection: Connection) -> None:
        match envelope:
            case RequestToSend(label=tag):
                with self._lock:
                    self._offers[tag].append(envelope)
                    self._match(tag)
            case ClearToSend(rank, number):
                with self._lock:
                    if (request := self._sends[number]) in self._unfinished:
                        self._post(rank, Delivery(self._rank, number), [request.buffer])
            case Delivery(rank, number):
                request = self._wanted.pop((rank, number))
                if request not in self._unfinished:
                    raise Broken(f"{request.call} has failed")  # so its memory may be in use again
                connection.receive_into([request.buffer], self._lifetime)
                with self._lock:
                    self._acknowledge(request, envelope)
            case Acknowledgement(_, number, problem):
                error = errors.TensorMismatchError(printable(problem)) if problem else None
                self._end(self._sends.pop(number), error)

    def _watch(self) -> None:
        """Runs until `close`, and fails the requests whose other end has been gone for a while."""
        while True:
            with self._lock:
                self._lock.wait_for(lambda: self._unfinished or self._lifetime.cancelled)
                if self._lock.wait_for(lambda: self._lifetime.cancelled, _CHECK_SECONDS):
                    return
                requests = list(self._unfinished)
            while requests:
                self._fail_if_hopeless(requests.pop())

    def _fail_if_hopeless(self, request: _Request) -> None:
        try:
            self._communicator.check_usable()
        except Exception as error:
            return self._end(request, error)
        if (loss := self._loss(request.rank)) is None:
            return
        now = monotonic()
        request.peer_gone_since = since = request.peer_gone_since or now
        if now - since > _GRACE_SECONDS:
            problem = f"{request.call} cannot finish: {loss}"
            self._end(request, errors.WorkerLostError(problem, loss.worker_ids))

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
