"""Requests that take effect once, across broken connections and restarts."""

import abc
import contextlib
import dataclasses
import logging
import secrets
import time
from collections.abc import Callable
from typing import NoReturn, TypeVar

import msgspec

from .._native import Tensors
from .._protocol import messages as protocol
from .._protocol.settings import PlainSettings, Settings
from .._tensors.compression import Encoding
from .._tensors.layout import Layout
from .._transport import Broken, Cancelled, Deadline, Expired
from ..errors import GradpoolError, ProtocolError, ServerRestartedError, ServerUnavailableError
from .backend import GRACE_SECONDS, WaitExpired
from .channels.channel import Channel

_log = logging.getLogger("gradpool.client")

_Reply = TypeVar("_Reply", bound=protocol.Message)

_RETURN_SECONDS = 0.4  # to reconnect after an abandoned call, so that the node is not lost
_GOODBYE_SECONDS = 0.8
_STABLE_SECONDS = 5.0  # a connection that lasted this long ends an outage


@dataclasses.dataclass(frozen=True)
class ClientOptions:
    """A client's checked arguments, and the identity that it shows to every server."""

    node: int | None
    connect_timeout: float
    push_encoding: Encoding | None = None
    pull_encoding: Encoding | None = None
    instance: bytes = dataclasses.field(default_factory=lambda: secrets.token_bytes(16))
    created: int = dataclasses.field(default_factory=time.time_ns)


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
        self._options = options
        self._plain_settings: PlainSettings | None = None  # as in the last `Welcome`
        self._connected = False  # and between requests, so one that is cut short leaves it False
        self._exchanging = False  # True at the start of a request only in a signal handler
        self._closed = False
        self._attempts = 0  # at connecting
        self._left: int | None = None  # after a leave, the last sequence number before it
        self._restart_unreported = False
        self._resumed_bytes = 0  # the channel's, at the last cut

    @property
    @abc.abstractmethod
    def layout(self) -> Layout:
        """The server's model, once it is known."""

    @abc.abstractmethod
    def _forget_run(self) -> None:
        """The server has restarted."""

    @abc.abstractmethod
    def _took_effect(self, sequence: int) -> None:
        """The server has applied this request."""

    @property
    def node(self) -> int | None:
        return self._options.node

    def needs_attention(self) -> bool:
        """Whether `connect` has anything to do."""
        return not self._connected or self._restart_unreported or self.channel.hung_up()

    def connect(self, deadline: Deadline) -> None:
        """Makes sure of a connection, and reports a restart."""
        if self.needs_attention():
            if not self._restart_unreported:
                self._disconnect()
            self._ensure(deadline.within(self._options.connect_timeout), deadline)

    def exchange(
        self,
        request: protocol.Request,
        expected: type[_Reply],
        deadline: Deadline,
        payload: Tensors | None = None,
        take: Callable[[_Reply], None] | None = None,
    ) -> _Reply:
        """Sends a request until it is answered. `take` reads the expected reply's tensors."""
        outage: Deadline | None = None
        interrupts = self._exchanging
        try:
            self._exchanging = True
            if interrupts:
                self._connected = False
            while True:
                if not self._connected or self._restart_unreported:
                    outage = outage or deadline.within(self._options.connect_timeout)
                    self._ensure(outage, deadline)
                    if isinstance(request, protocol.Contribute):
                        request, payload = self._resumed(request, payload, deadline)
                    elif isinstance(request, protocol.Pull):
                        request.wait = min(request.wait, time_to_wait(deadline))
                began, attempt = time.monotonic(), self._attempts
                try:
                    self._connected = False
                    reply = self.channel.call(request, payload, deadline)
                    if take is not None and isinstance(reply, expected):
                        take(reply)
                    if self._attempts == attempt:
                        break
                    self._connected = False  # a signal handler has replaced the connection
                except Broken as error:
                    self._disconnect()
                    _log.info("the connection to %s broke: %s", self.channel.name, error)
                    before, self._resumed_bytes = self._resumed_bytes, self.channel.resumed_bytes
                    if self._resumed_bytes > before or time.monotonic() - began > _STABLE_SECONDS:
                        outage = None
                except BaseException as error:
                    if self._attempts == attempt or not isinstance(error, ProtocolError):
                        self.abandon()
                        raise
                    self._connected = False  # the reply's tensors went with its connection

            if isinstance(reply, protocol.Failure):
                self._learn_applied(reply.applied)
            elif isinstance(request, protocol.Contribute):
                self._learn_applied(request.sequence)
            if (
                self._left is not None
                and isinstance(request, protocol.Contribute)
                and self._left < request.sequence == self.applied
            ):
                self._left = None  # contributing is joining again
            self._connected = True
        finally:
            self._exchanging = interrupts
        if not isinstance(reply, expected):
            self._unexpected(reply, expected)
        return reply

    def release_dropped(self) -> bool:
        """Gives back the snapshots that were dropped. Returns whether any others are still held."""
        if not self._connected:
            return False
        try:
            return self.channel.release_dropped(Deadline(_GOODBYE_SECONDS))
        except (Broken, Expired):
            self._disconnect()
            return False

    def note_refusal(self, deadline: Deadline) -> None:
        """Has the server count a refused push, if it can be told at once."""
        if self._connected and not self._exchanging:
            try:
                self._connected = False
                self.channel.call(protocol.NoteRefusal(), None, deadline.within(1.0))
                self._connected = True
            except BaseException as error:
                self.abandon()
                if not isinstance(error, Exception):
                    raise

    def set_member(self, member: bool, deadline: Deadline) -> None:
        self._left = None if member else self.sequence
        self.exchange(protocol.Membership(member), protocol.Done, deadline)
        if not member:  # a push that a signal handler's leave overtook will join again
            self._left = self.applied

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
            self._attempts += 1  # so that a call which this one interrupts goes no further
            self._disconnect()

    def _say_goodbye(self) -> None:
        """Tells the server that this client is closing, or it would take the node for lost."""
        deadline = Deadline(_GOODBYE_SECONDS)
        if self._connected and not self._exchanging:
            with contextlib.suppress(Broken):
                self.channel.call(protocol.Goodbye(), None, deadline)
                return
        self._connect(Deadline(_RETURN_SECONDS / 4))
        self.channel.call(protocol.Goodbye(), None, deadline)

    def _resumed(
        self, request: protocol.Contribute, payload: Tensors | None, deadline: Deadline
    ) -> tuple[protocol.Contribute, Tensors | None]:
        """A contribution as it goes out on a new connection: bare, if the server has it already."""
        request = msgspec.structs.replace(request, arena=None, attach=False, checked=False)
        if request.pull is not None:
            request.pull.wait = min(request.pull.wait, time_to_wait(deadline))
        if self.applied < request.sequence:
            return request, payload
        request.indices, request.encoding, request.rows = [], None, None
        return request, self.layout.native.empty([])

    def _unexpected(self, reply: protocol.Reply, expected: type[_Reply]) -> NoReturn:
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
        while not self._connected:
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
        if self._closed:  # by a signal handler, in the middle of this call
            raise Cancelled
        deadline.slice()
        self._attempts = attempt = self._attempts + 1
        options = self._options
        hello = protocol.Hello(
            options.instance, options.node, attempt, self.run or None, options.created, self._left
        )
        try:
            welcome = self.channel.open(hello, deadline)
            if self._attempts != attempt:
                raise Broken("a signal handler has made a newer connection")
            if not isinstance(welcome, protocol.Welcome):
                self._unexpected(welcome, protocol.Welcome)
            # With a journal, a server that restarts under other settings is still the same run.
            if welcome.run != self.run or welcome.settings != self._plain_settings:
                self._take_settings(welcome.settings)
        except BaseException:
            self._disconnect()
            raise
        # An old copy of a journal brings the same run back, without all that it had acknowledged.
        if self.run and (self.run != welcome.run or welcome.version < self.version):
            self._restart_unreported = True
            self._forget_run()
            self.restarts, self.applied, self.version = self.restarts + 1, 0, 0
        if not self.run:
            self.earlier_pushes = welcome.earlier_pushes
        self.run = welcome.run
        self._learn_applied(welcome.applied)
        self._connected = True

    def _take_settings(self, plain: PlainSettings) -> None:
        self.settings, self._plain_settings = Settings.from_plain(plain), plain

    def _disconnect(self) -> None:
        self._connected = False
        self.channel.drop()

    def _learn_applied(self, sequence: int) -> None:
        """Notes the last request that took effect. Word of it may come with a later reply."""
        if sequence > self.applied:
            self._took_effect(sequence)
            self.applied = sequence

    def _number(self) -> int:
        self.sequence += 1
        return self.sequence


def time_to_wait(deadline: Deadline) -> float:
    """How long the server should wait on behalf of a call."""
    left = deadline.at - GRACE_SECONDS - time.monotonic()
    return left if left > 0 else 0.0
