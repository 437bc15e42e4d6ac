"""Requests that take effect once, across broken connections and restarts."""

import abc
import contextlib
import dataclasses
import enum
import itertools
import logging
import secrets
import time
from collections.abc import Callable
from typing import NoReturn, cast

import msgspec

from .._native import Tensors
from .._protocol import messages as protocol
from .._protocol.settings import PlainSettings, Settings
from .._tensors.compression import Encoding
from .._tensors.layout import Layout
from .._transport import Broken, Cancelled, Deadline, Expired, Patience
from ..errors import GradpoolError, ProtocolError, ServerRestartedError, ServerUnavailableError
from .backend import GRACE_SECONDS, Answer, WaitExpired
from .channels.channel import Channel
from .meters import Meters

_log = logging.getLogger("gradpool.client")

_RETURN_SECONDS = 0.4  # to reconnect after an abandoned call, so that the node is not lost
_GOODBYE_SECONDS = 0.8
_STABLE_SECONDS = 5.0  # a connection that lasted this long ends an outage
_PULSE_SECONDS = 0.1  # between pulses with no new report, so that small steps do not pay for them


class _State(enum.Enum):
    """What a requester's connection is doing. Only an idle one can take a request."""

    DISCONNECTED = enum.auto()
    IDLE = enum.auto()
    IN_REQUEST = enum.auto()  # which only a signal handler finds at the start of a request
    INTERRUPTED = enum.auto()  # still in a request, but a handler has replaced its connection


DISCONNECTED, IDLE, IN_REQUEST, INTERRUPTED = _State  # as globals, they are read without a call
_BUSY = IN_REQUEST, INTERRUPTED


@dataclasses.dataclass(frozen=True)
class ClientOptions:
    """A client's checked arguments, and the identity that it shows to every server."""

    node: int | None
    connect_timeout: float
    push_encoding: Encoding | None = None
    pull_encoding: Encoding | None = None
    instance: bytes = dataclasses.field(default_factory=lambda: secrets.token_bytes(16))
    created: int = dataclasses.field(default_factory=time.time_ns)
    meters: Meters = dataclasses.field(default_factory=Meters)


class Requester(abc.ABC):
    """Sends requests to one server, and reconnects and resends until each is answered.

    Requests that change the server are numbered, so resending one is safe. A signal handler may
    make a call in the middle of another. It then takes a new connection, and to the interrupted
    call that is one more broken connection.
    """

    settings: Settings

    def __init__(self, channel: Channel, options: ClientOptions) -> None:
        self.channel = channel
        self.sequence = 0  # the last number given to a request
        self.applied = 0  # the last number that the server is known to have applied
        self.run = b""  # names the server's run, once connected
        self.restarts = 0  # of the server, that this client has met
        self.version = 0  # the server's, in the last reply that gave one
        self.earlier_pushes = 0  # as in the first `Welcome`
        self.welcomed: protocol.Description | None = None  # as in the last, until it is used
        self.arrival: protocol.JobStatus | None = None  # as in the `Welcome` to `begin_as`
        self._arriving = False
        self._options = options
        self._plain_settings: PlainSettings | None = None  # as in the last `Welcome`
        self._state = DISCONNECTED
        self._closed = False
        self._connection_numbers = itertools.count(1)
        self._left: int | None = None  # after a leave, the last sequence number before it
        # A request's number, and what to call once that request is known to have taken effect.
        self._if_applied: tuple[int, Callable[[], None]] | None = None
        self._restart_unreported = False
        self._pulse_due, self._reported = 0.0, options.meters.told.report
        self._resumed_bytes = 0  # the channel's, at the last cut

    @property
    @abc.abstractmethod
    def layout(self) -> Layout:
        """The server's model, once it is known."""

    @abc.abstractmethod
    def _forget_run(self) -> None:
        """The server has restarted."""

    @property
    def node(self) -> int | None:
        return self._options.node

    def needs_attention(self) -> bool:
        """Whether `connect` has anything to do."""
        return self._state is not IDLE or self._restart_unreported or self.channel.hung_up()

    def connect(self, deadline: Deadline) -> None:
        """Makes sure of a connection, and reports a restart."""
        if not self.needs_attention():
            return
        interrupts = self._state in _BUSY
        try:
            if not self._restart_unreported:
                self._disconnect()
            self._ensure(Patience(self._options.connect_timeout, deadline), deadline)
        finally:
            if interrupts:
                self._state = INTERRUPTED

    def begin_as(self, options: ClientOptions, arriving: bool, deadline: Deadline) -> None:
        """Becomes a new client, on the same connection if there is one. See `Hello.arriving`."""
        self._options, self.run, self._arriving = options, b"", arriving
        self._forget_run()
        try:
            if self._state is IDLE:
                with contextlib.suppress(Broken):
                    self._greet(deadline)
            self.connect(deadline)
        finally:
            self._arriving = False

    def ask(self, request: protocol.Request, expected: type[Answer], deadline: Deadline) -> Answer:
        """`exchange` for a request without tensors, with the bookkeeping that its kind needs."""
        match request:
            case protocol.Force():
                request = protocol.Force(self._number())
            case protocol.Membership(member):
                self._left = None if member else self.sequence
            case protocol.NoteRefusal():
                self._try_telling(request, deadline)
                return cast(Answer, protocol.Done())
        reply = self.exchange(request, expected, deadline)
        if isinstance(request, protocol.Membership) and not request.member:
            self._left = self.applied  # a push that a signal handler's leave overtook joins again
        elif isinstance(reply, protocol.Enrolled) and reply.settings != self._plain_settings:
            self._take_settings(reply.settings)
        return reply

    def exchange(
        self,
        request: protocol.Request,
        expected: type[Answer],
        deadline: Deadline,
        payload: Tensors | None = None,
        take: Callable[[Answer], None] | None = None,
    ) -> Answer:
        """Sends a request until it is answered. `take` reads the expected reply's tensors."""
        outage: Deadline | None = None
        interrupts, resending = self._state in _BUSY, False
        try:
            while True:
                if resending or self._state is not IDLE or self._restart_unreported:
                    outage = outage or Patience(self._options.connect_timeout, deadline)
                    self._ensure(outage, deadline)
                    request, payload = self._resumed(request, payload, deadline)
                began, resending = time.monotonic(), True
                if type(request) is protocol.Contribute:
                    meter = self._options.meters.told
                    if began >= self._pulse_due or meter.report is not self._reported:
                        request.pulse, self._reported = meter.pulse(), meter.report
                        self._pulse_due = began + _PULSE_SECONDS
                try:
                    self._state = IN_REQUEST
                    reply = self.channel.call(request, payload, deadline)
                    if take is not None and isinstance(reply, expected):
                        take(reply)
                    if self._state is IN_REQUEST:
                        break
                except Broken as error:
                    self._disconnect()
                    _log.info("the connection to %s broke: %s", self.channel.name, error)
                    before, self._resumed_bytes = self._resumed_bytes, self.channel.resumed_bytes
                    if self._resumed_bytes > before or time.monotonic() - began > _STABLE_SECONDS:
                        outage = None
                except BaseException as error:
                    # After an interruption, the reply's tensors went with its connection.
                    if self._state is IN_REQUEST or not isinstance(error, ProtocolError):
                        self.abandon()
                        raise
                self._state = DISCONNECTED  # a handler's connection is not this request's

            if type(reply) is protocol.Failure:
                self._learn_applied(reply.applied)
            elif isinstance(request, protocol.Contribute):
                self._learn_applied(request.sequence)
            if (
                self._left is not None
                and isinstance(request, protocol.Contribute)
                and self._left < request.sequence == self.applied
            ):
                self._left = None  # contributing is joining again
            if waited := getattr(reply, "waited", 0.0):
                self._options.meters.waited += waited
            self._state = IDLE
        finally:
            if interrupts:
                self._state = INTERRUPTED
            elif self._state is not IDLE:
                self._state = DISCONNECTED
        if not isinstance(reply, expected):
            self._unexpected(reply, expected)
        return reply

    def release_dropped(self) -> bool:
        """Gives back the snapshots that were dropped. Returns whether any others are still held."""
        if self._state is not IDLE:
            return False
        try:
            return self.channel.release_dropped(Deadline(_GOODBYE_SECONDS))
        except (Broken, Expired):
            self._disconnect()
            return False

    def rename(self, options: ClientOptions) -> None:
        """Goes on under another node id, from the next request."""
        self._options = options
        self._disconnect()

    def abandon(self) -> None:
        """Gives up on a request in flight by reconnecting at once.

        That keeps the node from being lost, and settles whether the request took effect: the server
        ignores the old connection from then on.
        """
        with contextlib.suppress(Broken, Cancelled, Expired, GradpoolError, ValueError):
            self._connect(Deadline(_RETURN_SECONDS))

    def close(self, dropped: bool) -> None:
        try:
            if not dropped and self.run:
                with contextlib.suppress(Broken, Expired, GradpoolError, ValueError):
                    self._say_goodbye()
        finally:
            self._closed = True
            self._disconnect()

    def _try_telling(self, request: protocol.Request, deadline: Deadline) -> None:
        """Sends a request that is worth neither a wait nor an error."""
        if self._state is IDLE:
            try:
                self._state = IN_REQUEST
                self.channel.call(request, None, deadline.within(1.0))
                self._state = IDLE if self._state is IN_REQUEST else DISCONNECTED
            except BaseException as error:
                self.abandon()
                if not isinstance(error, Exception):
                    raise

    def _say_goodbye(self) -> None:
        """Tells the server that this client is closing, or it would take the node for lost."""
        deadline = Deadline(_GOODBYE_SECONDS)
        goodbye = protocol.Goodbye(self._options.meters.told.pulse())
        if self._state is IDLE:
            with contextlib.suppress(Broken):
                self.channel.call(goodbye, None, deadline)
                return
        self._connect(Deadline(_RETURN_SECONDS / 4))
        self.channel.call(goodbye, None, deadline)

    def _resumed(
        self, request: protocol.Request, payload: Tensors | None, deadline: Deadline
    ) -> tuple[protocol.Request, Tensors | None]:
        """A request as it goes out on a new connection: without tensors that the server has."""
        if (pull := protocol.pull_of(request)) is not None:
            pull.wait = min(pull.wait, time_to_wait(deadline))
        if not isinstance(request, protocol.Contribute):
            return request, payload
        request = msgspec.structs.replace(request, arena=None, attach=False, checked=False)
        if self.applied < request.sequence:
            return request, payload
        request.indices, request.encoding, request.rows, request.changes = [], None, None, None
        return request, self.layout.native.empty([])

    def _unexpected(self, reply: protocol.Reply, expected: type[Answer]) -> NoReturn:
        """Raises the error that a reply of the wrong type stands for."""
        if isinstance(reply, protocol.Failure):
            raise reply.error()
        if isinstance(reply, protocol.NotYet):
            raise WaitExpired(reply.reason)
        self._disconnect()
        raise ProtocolError(
            f"{self.channel.name} sent {type(reply).__name__}, not {expected.__name__}"
        )

    def _ensure(self, outage: Deadline, deadline: Deadline) -> None:
        """Connects before `outage` ends, and raises once if the server is a new run."""
        while self._state is not IDLE:
            try:
                self._connect(outage)
            except (Broken, Expired, ServerUnavailableError) as error:
                if not deadline.remaining():
                    raise Expired(str(error)) from None
                if isinstance(error, ServerUnavailableError):
                    raise
                if not outage.remaining():
                    raise ServerUnavailableError(
                        f"{self.channel.name} did not answer within connect_timeout "
                        f"({self._options.connect_timeout:g} s): {str(error) or 'no reply'}"
                    ) from None
                time.sleep(0.01)
        if self._restart_unreported:
            self._restart_unreported = False
            raise ServerRestartedError(
                f"{self.channel.name} has restarted, and this call was not applied; "
                "pull, then go on"
            )

    def _connect(self, deadline: Deadline) -> None:
        """Replaces the connection, and learns from the greeting what became of the last request."""
        self._disconnect()
        self._greet(deadline)

    def _greet(self, deadline: Deadline) -> None:
        if self._closed:  # by a signal handler, in the middle of this call
            raise Cancelled
        deadline.slice()
        options, number = self._options, next(self._connection_numbers)
        hello = protocol.Hello(
            options.instance, options.node, number, self.run or None, options.created, self._left
        )
        hello.arriving = self._arriving
        try:
            self._state = IN_REQUEST
            welcome = self.channel.open(hello, deadline)
            if self._state is not IN_REQUEST or self._closed:
                raise Broken("a signal handler has replaced the connection")
            if not isinstance(welcome, protocol.Welcome):
                self._unexpected(welcome, protocol.Welcome)
            self._take_welcome(welcome)
            self._state = IDLE
        except BaseException:
            self._disconnect()
            raise

    def _take_welcome(self, welcome: protocol.Welcome) -> None:
        # With a journal, a server that restarts under other settings is still the same run.
        if welcome.run != self.run or welcome.settings != self._plain_settings:
            self._take_settings(welcome.settings)
        # An old copy of a journal brings the same run back, without all that it had acknowledged.
        if self.run and (self.run != welcome.run or welcome.version < self.version):
            self._restart_unreported = True
            self._forget_run()
            self.restarts, self.applied, self.version = self.restarts + 1, 0, 0
        if not self.run:
            self.earlier_pushes = welcome.earlier_pushes
        self.run, self.welcomed = welcome.run, welcome.description
        if welcome.status is not None:
            self.arrival = welcome.status
            self._left = 0 if welcome.status.may_step_aside else None
        self._learn_applied(welcome.applied)

    def _take_settings(self, plain: PlainSettings) -> None:
        self.settings, self._plain_settings = Settings.from_plain(plain), plain

    def _disconnect(self) -> None:
        self._state = DISCONNECTED
        self.channel.drop()

    def _learn_applied(self, sequence: int) -> None:
        """Notes the last request that took effect. Word of it may come with a later reply."""
        if sequence > self.applied:
            if self._if_applied is not None and self._if_applied[0] == sequence:
                self._if_applied[1]()
            self.applied = sequence

    def _number(self) -> int:
        self.sequence += 1
        return self.sequence


def time_to_wait(deadline: Deadline) -> float:
    """How long the server should wait on behalf of a call."""
    left = deadline.at - GRACE_SECONDS - time.monotonic()
    return left if left > 0 else 0.0
