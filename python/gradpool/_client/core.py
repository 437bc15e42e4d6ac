"""The client's inner interface, which both public clients and all wrappers are built on."""

import dataclasses
import secrets
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, TypeVar

from .._base import checks
from .._base.forks import ProcessBound
from .._native import Tensors
from .._protocol import messages as protocol
from .._protocol.messages import Accepted, Done, Kind, tensor_label
from .._protocol.settings import Settings
from .._protocol.stats import ParameterServerStats
from .._server.parameter_server import ParameterServer
from .._tensors.arrays import Array
from .._tensors.compression import (
    LOSSLESS,
    Compression,
    PullCompression,
    pull_encoding,
    push_encoding,
)
from .._tensors.error_feedback import Residuals
from .._tensors.layout import Layout, Output
from .._tensors.snapshot import Snapshot
from .._transport import Credentials, Deadline, Expired, Patience, Tls, check_transport
from .._update.state import State
from ..errors import NotInitializedError, ServerUnavailableError
from .backend import GRACE_SECONDS, Answer, Backend, Push
from .base_versions import BaseVersions
from .call_lock import Call, CallLock
from .channels.channel import Channel, LocalChannel
from .channels.failover import ServerAddresses
from .channels.socket_channel import SocketChannel
from .lease_sweeper import LeaseSweeper
from .requester import ClientOptions
from .server_proxy import ServerProxy
from .shards.shards import Shards
from .user_warnings import users_level, warn

Server: TypeAlias = ParameterServer | str | Sequence[str | ParameterServer]

_Result = TypeVar("_Result")

_FEW_PUSHES = 10  # in one client's life
_BY_SPEED = "local", "shm", "tcp"


class Wrapper(Protocol):
    def check_settings(self, settings: Settings) -> None:
        """Raises if they contradict the wrapper. Called before a push if they may have changed."""


class ClientCore(ProcessBound):
    """A worker's connection to a server or its shards, in terms of tensors that are already bound.

    The constructor takes the arguments of `ParameterServerClient`, and only checks them; `connect`
    comes next. Any thread may then use it. Its methods are of two kinds:

    - One that takes a `scope` is a whole call. It ends early if that deadline passes or is
      cancelled.
    - One that takes a `call` belongs inside `with core.call(scope) as call:`. Its tensors are in
      the order of `describe(call)`, which a restart of the server can change between calls.

    Attributes:
        backend: Its server or shards. Inside a call, a read may go straight there.
        wrappers: Those that push through it.
    """

    def __init__(
        self,
        server: Server,
        worker_id: int | None = None,
        *,
        token: str | None = None,
        tls: Tls = None,
        insecure: bool = False,
        transport: str = "auto",
        timeout: float = 1800.0,
        connect_timeout: float = 30.0,
        compression: Compression = None,
        pull_compression: PullCompression = None,
    ) -> None:
        super().__init__()
        self.options = ClientOptions(
            None if worker_id is None else checks.integer("worker_id", worker_id),
            checks.seconds("connect_timeout", connect_timeout),
            push_encoding(compression),
            pull_encoding(pull_compression),
        )
        self.meters = self.options.meters
        self.lock = CallLock(checks.seconds("timeout", timeout), self.meters)
        self._credentials = Credentials.of(token, tls, insecure)
        self._wanted_transport = check_transport(transport)
        self._servers = _parsed(server)
        self.sharded, self.meters.servers = len(self._servers) > 1, len(self._servers)
        self.backend = self._new_backend(self.options)
        self.wrappers = weakref.WeakSet[Wrapper]()
        self._sweeper = LeaseSweeper(self.lock)
        self._gradients: tuple[Layout, list[Array]] | None = None
        self._changing = False  # whether a call that must take effect once is in progress
        # Of the last push, so that a warning is not repeated at each step.
        self._warned_settings: Settings | None = None
        self._warned_kind: Kind | None = None

        if compression is not None and worker_id is None:
            warn("compression has no effect without a worker_id; for pulls, use pull_compression")
        if any(isinstance(each, ServerAddresses) for each in self._servers):
            self._credentials.warn_if_unverified(stacklevel=users_level())
        else:
            given = {
                "token": token,
                "tls": tls,
                "insecure": insecure or None,
                "transport": transport != "auto" or None,
            }
            for name in (name for name, value in given.items() if value is not None):
                warn(
                    f"{name} has no effect on a server in this process; leave it out, or connect "
                    "to gp.serve(server).address"
                )

    @property
    def transport(self) -> str:
        """Among shards, the slowest."""
        return max([proxy.channel.transport for proxy in self.backend.proxies], key=_BY_SPEED.index)

    @property
    def settings(self) -> Settings:
        """The server's."""
        return self.backend.settings

    @property
    def run(self) -> bytes:
        """Names the server's run: the same for all its clients, and new after each restart."""
        return self.backend.proxies[0].run

    @property
    def version(self) -> int:
        """The server's, in the last reply to an initialise, a contribution or a pull."""
        return min(proxy.version for proxy in self.backend.proxies)

    # Whole calls

    def connect(self, scope: Deadline | None = None, *, visiting: bool = False) -> None:
        """Reaches every server within `connect_timeout`. After a failure it may be tried again.

        A client that is `visiting` has no worker id until `arrive`, which should come at once.
        """
        seconds = self.options.connect_timeout + GRACE_SECONDS
        cut_short = scope is not None and scope.remaining() < seconds
        try:
            # A server that waits for its store has answered, so for that `timeout` is the limit.
            longest = max(seconds, self.lock.timeout + GRACE_SECONDS)
            deadline = Patience(seconds, (scope or Deadline()).within(longest))
            if visiting:
                self._begin_as(None, deadline)
            self.backend.connect(deadline)
        except BaseException as error:
            self.backend.close(dropped=False)
            self.options = dataclasses.replace(self.options, instance=secrets.token_bytes(16))
            self.backend = self._new_backend(self.options)
            if isinstance(error, Expired) and not cut_short:
                reason = str(error) or "no reply"
                raise ServerUnavailableError(f"connect_timeout passed: {reason}") from None
            raise

    def arrive(self, node: int) -> protocol.JobStatus | None:
        """Takes a worker id after a visit. Unless there are shards, see `Hello.arriving`."""
        with self.call() as call:
            self._begin_as(node, call)
            return self.backend.proxies[0].arrival

    def ask(
        self, request: protocol.Request, expected: type[Answer], scope: Deadline | None = None
    ) -> Answer:
        """Makes any request in which no tensors travel, and returns the reply."""
        with self.call(scope) as call:
            return self.backend.ask(request, expected, call)

    def layout(self, scope: Deadline | None = None) -> Layout:
        """The server's model, in the server's order."""
        with self.call(scope) as call:
            return self.describe(call)

    def set_member(self, member: bool, scope: Deadline | None = None) -> None:
        """Makes rounds wait for this node, or stop waiting for it."""
        self.ask(protocol.Membership(member), Done, scope)

    def force(self, scope: Deadline | None = None) -> None:
        """Closes the open round with what it has."""
        request = protocol.Force(0)  # which is numbered for each server
        with self.call(scope) as call:
            if not self._changing:
                self._once(self.backend.ask, request, Done, call)
                return
            # A signal handler has interrupted a push. Forcing needs no worker id, so it can have a
            # connection of its own, and leave the push's request the last one of this client.
            helper = self._new_backend(ClientOptions(None, self.options.connect_timeout))
            try:
                helper.ask(request, Done, call)
            finally:
                helper.close(dropped=False)

    def stats(self, scope: Deadline | None = None) -> ParameterServerStats:
        return self.ask(protocol.GetStats(), protocol.Stats, scope).stats

    def rename(self, node: int) -> None:
        """Goes on under another worker id."""
        with self.call():
            # As a newer client, or one that had this id before a restart would take it over.
            self.options = dataclasses.replace(self.options, node=node, created=time.time_ns())
            for proxy in self.backend.proxies:
                proxy.rename(self.options)

    def release_dropped(self) -> None:
        """Gives back the tensors that a server has lent, now and not with the next request."""
        with self.call():
            self.backend.proxies[0].release_dropped()

    def residuals(self) -> list[Residuals]:
        """Error feedback's state for each server, until the next push. A pull may be under way."""
        return [each for proxy in self.backend.proxies if (each := proxy.residuals()) is not None]

    def restore_residuals(self, saved: list[Residuals]) -> bool:
        """The inverse of `residuals`. Returns whether they fitted."""
        with self.call():
            proxies = self.backend.proxies
            return not saved or (
                len(saved) == len(proxies)
                and all(map(ServerProxy.restore_residuals, proxies, saved))
            )

    def close(self, dropped: bool = False) -> None:
        """Disconnects. With `dropped`, the server counts this node as lost unless it returns."""
        if not self._inherited and self.lock.close():
            self._sweeper.stop()
            self._gradients = None
            self.backend.close(dropped)

    # Parts of a call

    def call(self, scope: Deadline | None = None) -> Call:
        return Call(self.lock, scope)

    def describe(self, call: Call, wait: bool = False) -> Layout:
        """The server's model, which is asked for only once in each run. It may `wait` for one."""
        layout = self.backend.describe(call, wait)
        if layout is None:
            raise NotInitializedError(
                "the server has no model yet; call initialize_parameters(), or wait for one with "
                "min_version=0"
            )
        return layout

    def initialize(self, layout: Layout, values: Tensors, base: BaseVersions, call: Call) -> bool:
        """Sets the model and returns True, or checks it against the one that the server has."""
        created = self._once(self.backend.initialize, layout, values, call)
        self.describe(call).check_same(layout, "the given model", "the server's")
        base.record_initial([proxy.run for proxy in self.backend.proxies])
        return created

    def set_state(self, values: Tensors, state: State, call: Call) -> bool:
        """Replaces the server's parameters and state. Returns False if it has begun to step."""
        return self._once(self.backend.set_state, values, state, call)

    def lineages(self) -> list[int]:
        """The ids of the initialisations that the model stems from, as of the last `describe`."""
        described = filter(None, (proxy.description for proxy in self.backend.proxies))
        return [lineage for each in described for lineage in each.lineages]

    def hand_back(
        self, values: Tensors, position: protocol.JobPosition, lineages: list[int], call: Call
    ) -> bool:
        """Replaces the model of a server that has not come as far. Returns whether it did.

        One that began afresh may be a replacement, but another job's checkpoint is refused.
        """
        own = set(lineages)
        for proxy in self.backend.proxies:
            theirs = proxy.description
            known = theirs.lineages if theirs and theirs.resumed and theirs.version else []
            if known and own.isdisjoint(known):
                raise ValueError(
                    f"{proxy.channel.name} has come back with another job's checkpoint, so this "
                    "worker keeps its model; give the server this job's checkpoint, or a new one"
                )
        distinct = list(dict.fromkeys(lineages))[: protocol.MOST_LINEAGES]
        request = protocol.HandBack(0, position, distinct)  # which is numbered for each server
        return self._once(self.backend.hand_back, request, values, call)

    def refill(self, values: Tensors, call: Call) -> None:
        """Gives their parts to shards that have come back empty. `values` are in the old order."""
        if isinstance(self.backend, Shards):
            self._once(self.backend.refill, values, call)

    def contribute(self, push: Push, call: Call) -> Accepted:
        self._check(push, call)
        return self._once(self.backend.contribute, push, call)

    def push_pull(self, push: Push, out: Output, base: BaseVersions, call: Call) -> None:
        """Contributes, waits for that round, and fills and finishes `out`."""
        self._check(push, call)
        try:
            pulled = self._once(self.backend.push_pull, push, out.tensors, call)
        except BaseException:
            out.abandon()
            raise
        out.finish()
        base.record(pulled)

    def pull(self, out: Output, min_version: int | None, base: BaseVersions, call: Call) -> None:
        """Fills and finishes `out`."""
        try:
            pulled = self.backend.pull(out.tensors, min_version, call)
        except BaseException:
            out.abandon()
            raise
        out.finish()
        base.record(pulled)

    def snapshot(self, min_version: int | None, base: BaseVersions, call: Call) -> Snapshot:
        """Every tensor of one version, in read-only arrays."""
        layout = self.describe(call, wait=min_version is not None)
        arrays, pulled = self.backend.snapshot(min_version, call)
        if arrays[0].flags.writeable:
            for array in arrays:
                array.flags.writeable = False
        elif not self._sweeper.running:
            assert isinstance(self.backend, ServerProxy)  # shards copy
            if self.backend.channel.transport == "shm":
                self._sweeper.start(self.backend)
        snapshot = Snapshot(layout.by_name(arrays), min([version for _, _, version in pulled]))
        base.record(pulled)
        return snapshot

    def gradient_arrays(self, call: Call) -> list[Array]:
        """Writable arrays, the same at each call, that shared memory can push without a copy."""
        layout = self.describe(call)
        if self._gradients is None or self._gradients[0] is not layout:
            shared = None if self.sharded else self.backend.proxies[0].channel.shared_gradients()
            self._gradients = layout, layout.zeros() if shared is None else shared.arrays()
        return self._gradients[1]

    def _check(self, push: Push, call: Call) -> None:
        """Warns of settings that a push ignores, and makes the checks that the server cannot."""
        settings = self.backend.settings
        compresses = self.options.push_encoding not in (None, LOSSLESS)
        if settings is not self._warned_settings or push.kind != self._warned_kind:
            for wrapper in list(self.wrappers):
                wrapper.check_settings(settings)
            self._warn_of_unused(settings, push)
            self._warned_settings, self._warned_kind = settings, push.kind
        # A NaN would spoil the residual, or be refused by one shard while the others step.
        if not push.checked and (
            (compresses and push.kind == "gradient") or (self.sharded and settings.check_finite)
        ):
            if (index := push.tensors.first_refused()) is not None:
                label = tensor_label(push.kind, self.options.node)
                error = self.describe(call).non_finite(index, label)
                self.backend.ask(protocol.NoteRefusal(), Done, call)
                raise error
            push.checked = True

    def _warn_of_unused(self, settings: Settings, push: Push) -> None:
        kind = push.kind
        if unused := settings.unused_by(kind):
            warn(unused)
        if (encoding := self.options.push_encoding) is None:
            return
        if encoding == LOSSLESS:
            if kind == "gradient":
                warn(
                    "compression='lossless' has no effect on gradients, which are sent whole; it "
                    "is for submit_update()"
                )
        elif kind == "parameter":
            warn(
                "compression has no effect on submit_update(), which sends its parameters whole; "
                "use 'lossless', or push the difference from the pulled model with "
                "push_gradients() and gp.optim.SGD(1)"
            )
        # Top-k takes about 1 / fraction pushes to get round to every element. A DiLoCo worker
        # keeps its client for life, so its predecessor was preempted, which is no mistake.
        elif push.sync is None and (
            0
            < (pushes := self.backend.proxies[0].earlier_pushes)
            < _FEW_PUSHES + 1 / encoding.fraction
        ):
            warn(
                f"compression's error feedback has little effect: worker {self.options.node}'s "
                f"last client ended after push {pushes}, and what it had held back was lost with "
                "it; keep one client for the whole job"
            )

    def _once(self, change: Callable[..., _Result], *arguments: object) -> _Result:
        """Makes a change that must take effect once.

        A server remembers only a client's last such request, so a signal handler may not start one
        in the middle of another.
        """
        if self._changing:
            raise RuntimeError(
                "a signal handler cannot contribute through a client whose own change to the "
                "server it has interrupted; set a flag in the handler, and push afterwards"
            )
        try:
            self._changing = True
            return change(*arguments)
        finally:
            self._changing = False

    def _begin_as(self, node: int | None, deadline: Deadline) -> None:
        self.options = dataclasses.replace(self.options, node=node)
        for proxy in self.backend.proxies:
            proxy.begin_as(self.options, node is not None and not self.sharded, deadline)

    def _new_backend(self, options: ClientOptions) -> Backend:
        channels: list[Channel] = [
            SocketChannel(each, self._credentials, self._wanted_transport)
            if isinstance(each, ServerAddresses)
            else LocalChannel(each)
            for each in self._servers
        ]
        return Shards(channels, options) if self.sharded else ServerProxy(channels[0], options)


def _parsed(server: object) -> list[ServerAddresses | ParameterServer]:
    """The servers that a `server` argument names."""
    servers = server if isinstance(server, list | tuple) else [server]
    if not servers:
        raise ValueError("the list of shards is empty")
    parsed: list[ServerAddresses | ParameterServer] = []
    for each in servers:
        if not isinstance(each, ParameterServer | str):
            raise TypeError(
                "server must be a ParameterServer, an address such as endpoint.address, or a list "
                f"of addresses, not {type(each).__name__}"
            )
        parsed.append(ServerAddresses.parse(each) if isinstance(each, str) else each)
    return parsed
