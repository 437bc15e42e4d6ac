"""A client's relation with one server, across broken connections and restarts."""

import contextlib
import dataclasses
import logging
import math
import secrets
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec

from .. import _protocol as protocol
from .._arrays import Array
from .._compression import Compressor, Encoding
from .._layout import Layout
from .._native import Tensors
from .._settings import Settings
from .._stats import ParameterServerStats
from .._step import State, join_state, split_state, state_layout
from .._transport import Broken, Deadline, Expired
from ..errors import GradpoolError, ProtocolError, ServerRestartedError, ServerUnavailableError
from .backend import GRACE_SECONDS, NotYet, Push
from .channel import Channel

_log = logging.getLogger("gradpool.client")

_Reply = TypeVar("_Reply", bound=protocol.Message)

_RETURN_SECONDS = 0.4  # to reconnect after an abandoned call, so that the node is not lost
_GOODBYE_SECONDS = 0.8
_STABLE_SECONDS = 5.0  # a connection that lasted this long ends an outage


@dataclasses.dataclass(frozen=True)
class Options:
    node: int | None
    connect_timeout: float
    push_encoding: Encoding | None
    pull_encoding: Encoding | None
    instance: bytes = dataclasses.field(default_factory=lambda: secrets.token_bytes(16))
    created: int = dataclasses.field(default_factory=time.time_ns)


class Link:
    """A `Backend`. Requests that change the server are numbered, so resending one is safe."""

    settings: Settings

    def __init__(self, channel: Channel, options: Options, *, is_shard: bool = False) -> None:
        self.channel = channel
        self.version = 0
        self.base: int | None = None
        self.sequence = 0
        self.run: bytes | None = None
        self.description: protocol.Description | None = None  # of this run, once it has a model
        self._options = options
        self._is_shard = is_shard
        self._layout: Layout | None = None
        self._connected = False  # and between calls, so one that is cut short leaves it False
        self._attempts = 0
        self._applied = 0
        self._left: int | None = None  # after a leave, the last sequence number before it
        self._restart_unreported = False
        self._compressor: Compressor | None = None
        self._compressed = 0  # the sequence number of the push that the compressor last encoded

    @property
    def transport(self) -> str:
        return self.channel.transport

    @property
    def layout(self) -> Layout:
        assert self._layout is not None
        return self._layout

    # The model

    def describe(self, deadline: Deadline, wait: bool = False) -> Layout | None:
        if self.description is None:
            request = protocol.Describe(_patience(deadline) if wait else None)
            description = self.exchange(request, protocol.Description, deadline)
            if description.specs is None:
                return None
            if description.shard is not None and not self._is_shard:
                raise ValueError(
                    f"{self.channel.name} is shard {description.shard.index} of "
                    f"{description.shard.count}; give the client every shard's address, in order"
                )
            if self._layout is None or self._layout.specs != tuple(description.specs):
                self._layout = Layout(description.specs)
                encoding = self._options.push_encoding
                self._compressor = Compressor(self._layout, encoding) if encoding else None
            self.channel.share(self._layout, self.settings.check_finite)
            self.description = description
        return self._layout

    def initialize(
        self,
        layout: Layout,
        values: Tensors,
        deadline: Deadline,
        shard: protocol.Shard | None = None,
    ) -> bool:
        created = False
        self.description = None  # for the version now
        if self.describe(deadline) is None:
            request = protocol.Initialize(self._number(), list(layout.specs), shard)
            created = self.exchange(request, protocol.Done, deadline, values).effective
            self.describe(deadline)
        self.take_initial_base(created)
        return created

    def take_initial_base(self, created: bool) -> None:
        assert self.description is not None
        self.version = 0 if created else self.description.version
        if self.base is None:
            self.base = self.version

    def gradient_arrays(self, layout: Layout) -> list[Array]:
        shared = self.channel.shared_gradients()
        return layout.zeros() if shared is None else shared.arrays()

    # Pushing and pulling

    def contribute(self, push: Push, deadline: Deadline) -> protocol.Accepted:
        request, payload = self._contribution(push, None, deadline)
        accepted = self.exchange(request, protocol.Accepted, deadline, payload)
        self.version = accepted.version
        return accepted

    def push_pull(
        self, push: Push, target: Tensors, deadline: Deadline, patience: float = math.inf
    ) -> None:
        pull = protocol.Pull(None, None, 0.0, self._options.pull_encoding)
        request, payload = self._contribution(push, pull, deadline)
        try:
            self._fetch(request, pull, payload, target, deadline, patience)
        except Exception as error:
            if self._applied == request.sequence:
                error.add_note("The push was accepted. Do not repeat it; resume with a pull.")
            raise

    def pull(
        self,
        target: Tensors,
        min_version: int | None,
        deadline: Deadline,
        patience: float = math.inf,
    ) -> None:
        pull = protocol.Pull(target.indices, min_version, 0.0, self._options.pull_encoding)
        self._fetch(pull, pull, None, target, deadline, patience)

    def snapshot(self, min_version: int | None, deadline: Deadline) -> list[Array]:
        if self._options.pull_encoding is not None:
            decoded = self.layout.native.empty(None)
            self.pull(decoded, min_version, deadline)
            return decoded.arrays()
        borrowed: list[Tensors] = []
        reply = self.exchange(
            protocol.Pull(None, min_version, _patience(deadline), in_place=True),
            protocol.Parameters,
            deadline,
            take=lambda _: borrowed.append(self.channel.borrow(self.layout, None, deadline)),
        )
        self.version = self.base = reply.version
        return borrowed[-1].arrays()

    def _contribution(
        self, push: Push, pull: protocol.Pull | None, deadline: Deadline
    ) -> tuple[protocol.Contribute, Tensors]:
        staleness, payload = push.staleness, push.tensors
        request = protocol.Contribute(
            self._number(),
            push.parameters,
            payload.indices,
            push.weight,
            self.base if push.base is None else push.base,
            None if push.groups is None else push.groups.encoded,
            None if staleness is None else (staleness.limit, staleness.factor),
            None,
            pull,
        )
        if self._compressor is not None and not push.parameters:
            if not self._connected:  # and so perhaps unsure whether the last push counted
                self.connect(deadline)
            request.encoding, payload = (
                self._options.push_encoding,
                self._compressor.encode(payload),
            )
            self._compressed = request.sequence
        return request, payload

    def _fetch(
        self,
        request: protocol.Request,
        pull: protocol.Pull,
        payload: Tensors | None,
        target: Tensors,
        deadline: Deadline,
        patience: float,
    ) -> None:
        def take(_: protocol.Parameters) -> None:
            if pull.encoding is None:
                return self.channel.receive(self.layout, target, deadline)
            encoded = pull.encoding.payload_layout(self.layout, pull.indices)
            received = encoded.native.empty(None)
            self.channel.receive(encoded, received, deadline)
            pull.encoding.decode(received, target)

        pull.wait = min(patience, _patience(deadline))
        self.version = self.exchange(request, protocol.Parameters, deadline, payload, take).version
        if pull.indices is None:
            self.base = self.version

    # The rest

    def note_refusal(self, deadline: Deadline) -> None:
        if self._connected:
            try:
                self._connected = False
                self.channel.call(protocol.NoteRefusal(), None, deadline.within(1.0))
                self._connected = True
            except BaseException as error:
                self._abandon()
                if not isinstance(error, Exception):
                    raise

    def force(self, deadline: Deadline) -> None:
        self.exchange(protocol.Force(self._number()), protocol.Done, deadline)

    def set_member(self, member: bool, deadline: Deadline) -> None:
        self._left = None if member else self.sequence
        self.exchange(protocol.Membership(member), protocol.Done, deadline)

    def stats(self, deadline: Deadline) -> ParameterServerStats:
        return self.exchange(protocol.GetStats(), protocol.Stats, deadline).stats

    def get_state(self, deadline: Deadline) -> State:
        arrays: list[Array] = []

        def take(reply: protocol.SavedState) -> None:
            layout = state_layout(self.layout, reply.records)
            arrays[:] = [a.copy() for a in self.channel.borrow(layout, None, deadline).arrays()]

        reply = self.exchange(protocol.GetState(), protocol.SavedState, deadline, take=take)
        return join_state(reply.records, arrays)

    def set_state(self, values: Tensors, state: State, deadline: Deadline) -> bool:
        records, arrays = split_state(state)
        layout = state_layout(self.layout, records, after_model=True)
        payload = layout.read(values.arrays() + arrays, "state array {}")
        request = protocol.SetState(self._number(), records)
        return self.exchange(request, protocol.Done, deadline, payload).effective

    def close(self, dropped: bool) -> None:
        try:
            if not dropped and self.run is not None:
                with contextlib.suppress(Broken, Expired, GradpoolError, ValueError):
                    self._say_goodbye()
        finally:
            self._disconnect()
            self._compressor = None
            self.channel.share(None, False)

    def _say_goodbye(self) -> None:
        """Without it, the server would take this node for lost."""
        deadline = Deadline(_GOODBYE_SECONDS)
        if self._connected:
            with contextlib.suppress(Broken):
                self.channel.call(protocol.Goodbye(), None, deadline)
                return
        self._connect(Deadline(_RETURN_SECONDS / 4))
        self.channel.call(protocol.Goodbye(), None, deadline)

    # Connections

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
        while True:
            if not self._connected or self._restart_unreported:
                outage = outage or deadline.within(self._options.connect_timeout)
                self._ensure(outage, deadline)
                if isinstance(request, protocol.Contribute):
                    request, payload = self._resumed(request, payload, deadline)
                elif isinstance(request, protocol.Pull):
                    request.wait = min(request.wait, _patience(deadline))
            began = time.monotonic()
            try:
                self._connected = False
                reply = self.channel.call(request, payload, deadline)
                if take is not None and isinstance(reply, expected):
                    take(reply)
                break
            except Broken as error:
                self._disconnect()
                _log.info("the connection to %s broke: %s", self.channel.name, error)
                if time.monotonic() - began > _STABLE_SECONDS:
                    outage = None
            except BaseException:
                self._abandon()
                raise

        if isinstance(reply, protocol.Failure):
            self._learn_applied(reply.applied)
        elif isinstance(request, protocol.Contribute):
            self._learn_applied(request.sequence)
        if isinstance(request, protocol.Contribute) and self._applied == request.sequence:
            self._left = None
        self._connected = True
        return reply if isinstance(reply, expected) else self._unexpected(reply, expected)

    def _resumed(
        self, request: protocol.Contribute, payload: Tensors | None, deadline: Deadline
    ) -> tuple[protocol.Contribute, Tensors | None]:
        """A contribution as it goes out on a new connection: bare, if the server has it already."""
        request = msgspec.structs.replace(request, arena=None, attach=False, checked=False)
        if request.pull is not None:
            request.pull.wait = min(request.pull.wait, _patience(deadline))
        if self._applied < request.sequence:
            return request, payload
        request.indices, request.encoding = [], None
        return request, self.layout.native.empty([])

    def _unexpected(self, reply: protocol.Reply, expected: type[_Reply]) -> _Reply:
        if isinstance(reply, protocol.Failure):
            raise reply.error()
        if isinstance(reply, protocol.NotYet):
            raise NotYet(reply.reason)
        self._disconnect()
        raise ProtocolError(
            f"{self.channel.name} sent {type(reply).__name__}, not {expected.__name__}"
        )

    def _ensure(self, outage: Deadline, deadline: Deadline) -> None:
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
        self._disconnect()
        deadline.slice()
        self._attempts += 1
        options = self._options
        hello = protocol.Hello(
            options.instance, options.node, self._attempts, self.run, options.created, self._left
        )
        try:
            reply = self.channel.open(hello, deadline)
            welcome = (
                reply
                if isinstance(reply, protocol.Welcome)
                else self._unexpected(reply, protocol.Welcome)
            )
            if welcome.run != self.run:
                self.settings = Settings.from_plain(welcome.settings)
        except BaseException:
            self._disconnect()
            raise
        if self.run not in (None, welcome.run):
            self._restart_unreported = True
            self.description = self.base = None
            self._applied = 0
        self.run = welcome.run
        self._learn_applied(welcome.applied)
        self._connected = True

    def _disconnect(self) -> None:
        self._connected = False
        self.channel.drop()

    def _abandon(self) -> None:
        """Leaves a call in mid-air. Coming straight back keeps the node from being lost, and
        settles whether the call took effect: the server ignores the old connection from then on."""
        with contextlib.suppress(Broken, Expired, GradpoolError, ValueError):
            self._connect(Deadline(_RETURN_SECONDS))

    def _learn_applied(self, sequence: int) -> None:
        """The server's word on the last request that took effect, which may come late."""
        if sequence > self._applied:
            if self._compressor is not None and sequence == self._compressed:
                self._compressor.accept()
            self._applied = sequence

    def _number(self) -> int:
        self.sequence += 1
        return self.sequence


def _patience(deadline: Deadline) -> float:
    return max(deadline.remaining() - GRACE_SECONDS, 0.0)
