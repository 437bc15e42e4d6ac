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
from .._protocol.messages import (
    MOST_LINEAGES,
    Accepted,
    Claimed,
    ClaimId,
    Digests,
    Done,
    Enrol,
    ExpectRanks,
    GetJobStatus,
    JobStatus,
    Kind,
    tensor_label,
)
from .._protocol.settings import Settings
from .._protocol.stats import ParameterServerStats
from .._server.parameter_server import ParameterServer
from .._tensors.arrays import Array
from .._tensors.compression import Compression, PullCompression, pull_encoding, push_encoding
from .._tensors.error_feedback import Residuals
from .._tensors.layout import Indices, Layout, Output
from .._tensors.rows import TableRows
from .._tensors.snapshot import Snapshot
from .._transport import Address, Credentials, Deadline, Expired, Tls, check_transport
from .._update.state import State
from ..errors import NotInitializedError, ServerUnavailableError
from .backend import GRACE_SECONDS, Backend, Offer, Push
from .base_versions import BaseVersions, Mark, Pulled
from .call_lock import Call, CallLock
from .channels.channel import Channel, LocalChannel
from .channels.socket_channel import SocketChannel
from .lease_sweeper import LeaseSweeper
from .requester import ClientOptions
from .server_proxy import ServerProxy
from .shards.shards import Shards
from .user_warnings import users_level, warn

Server: TypeAlias = ParameterServer | str | Sequence[str | ParameterServer]

_Result = TypeVar("_Result")

_FEW_PUSHES = 10  # in one client's life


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
        self.lock = CallLock(checks.seconds("timeout", timeout))
        self._credentials = Credentials.of(token, tls, insecure)
        self._wanted_transport = check_transport(transport)
        self._servers = _parsed(server)
        self.sharded = len(self._servers) > 1
        self._backend = self._new_backend(self.options)
        self.wrappers = weakref.WeakSet[Wrapper]()  # that push through it
        self._sweeper = LeaseSweeper(self.lock)
        self._gradients: tuple[Layout, list[Array]] | None = None
        self._changing = False  # whether a call that must take effect once is in progress
        # Of the last push, so that a warning is not repeated at each step.
        self._warned_settings: Settings | None = None
        self._warned_kind: Kind | None = None

        if compression is not None and worker_id is None:
            warn("compression has no effect without a worker_id; for pulls, use pull_compression")
        if any(isinstance(each, Address) for each in self._servers):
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
        return self._backend.transport

    @property
    def settings(self) -> Settings:
        """The server's."""
        return self._backend.settings

    @property
    def run(self) -> bytes:
        """Names the server's run: the same for all its clients, and new after each restart."""
        return self._backend.runs[0]

    @property
    def restarts(self) -> int:
        """How many restarts of its servers it has met."""
        return self._backend.restarts

    @property
    def version(self) -> int:
        """The server's, in the last reply to an initialise, a contribution or a pull."""
        return self._backend.version

    # Whole calls

    def connect(self, scope: Deadline | None = None) -> None:
        """Reaches every server within `connect_timeout`. After a failure it may be tried again."""
        seconds = self.options.connect_timeout + GRACE_SECONDS
        cut_short = scope is not None and scope.remaining() < seconds
        try:
            self._backend.connect(Deadline(seconds) if scope is None else scope.within(seconds))
        except BaseException as error:
            self._backend.close(dropped=False)
            self.options = dataclasses.replace(self.options, instance=secrets.token_bytes(16))
            self._backend = self._new_backend(self.options)
            if isinstance(error, Expired) and not cut_short:
                reason = str(error) or "no reply"
                raise ServerUnavailableError(f"connect_timeout passed: {reason}") from None
            raise

    def layout(self, scope: Deadline | None = None) -> Layout:
        """The server's model, in the server's order."""
        with self.call(scope) as call:
            return self.describe(call)

    def set_member(self, member: bool, scope: Deadline | None = None) -> None:
        """Makes rounds wait for this node, or stop waiting for it."""
        with self.call(scope) as call:
            self._backend.set_member(member, call)

    def force(self, scope: Deadline | None = None) -> None:
        """Closes the open round with what it has."""
        with self.call(scope) as call:
            if not self._changing:
                return self._once(self._backend.force, call)
            # A signal handler has interrupted a push. Forcing needs no worker id, so it can have a
            # connection of its own, and leave the push's request the last one of this client.
            helper = self._new_backend(ClientOptions(None, self.options.connect_timeout))
            try:
                helper.force(call)
            finally:
                helper.close(dropped=False)

    def stats(self, scope: Deadline | None = None) -> ParameterServerStats:
        with self.call(scope) as call:
            return self._backend.stats(call)

    def job_status(self, scope: Deadline | None = None) -> JobStatus:
        """How far a DiLoCo job has come."""
        with self.call(scope) as call:
            return self._proxies()[0].exchange(GetJobStatus(), JobStatus, call)

    def enrol(self, request: Enrol, scope: Deadline | None = None) -> Digests:
        """Returns what the job began with. Raises if a DiLoCo worker does not fit it."""
        with self.call(scope) as call:
            began, *_ = [proxy.enrol(request, call) for proxy in self._proxies()]
            return began

    def expect_ranks(self, count: int, scope: Deadline | None = None, *, first: bool) -> None:
        """While this client is connected, an elastic job begins only with that many ranks."""
        with self.call(scope) as call:
            self._proxies()[0].exchange(ExpectRanks(count, first), Done, call)

    def claim_id(self, preferred: int | None = None, scope: Deadline | None = None) -> int:
        """A worker id that is free. Among shards, the first one chooses."""
        with self.call(scope) as call:
            return self._proxies()[0].exchange(ClaimId(preferred), Claimed, call).node

    def keep_an_id(self) -> None:
        """Claims another worker id if a restarted server has given this one's to a newcomer."""
        if self.job_status().id_taken:
            node = self.claim_id()
            with self.call():
                # As a newer client, or one that had this id before the restart would take it over.
                self.options = dataclasses.replace(self.options, node=node, created=time.time_ns())
                for proxy in self._proxies():
                    proxy.rename(self.options)

    def residuals(self) -> list[Residuals]:
        """What compression owes each server, until the next push. A pull may be in progress."""
        return [each for proxy in self._proxies() if (each := proxy.residuals()) is not None]

    def restore_residuals(self, saved: list[Residuals]) -> bool:
        """The inverse of `residuals`. Returns whether they fitted."""
        with self.call():
            proxies = self._proxies()
            return not saved or (
                len(saved) == len(proxies)
                and all(map(ServerProxy.restore_residuals, proxies, saved))
            )

    def get_state(self, scope: Deadline | None = None) -> State:
        """A copy of the server's optimizer state."""
        with self.call(scope) as call:
            self.describe(call)
            return self._backend.get_state(call)

    def close(self, dropped: bool = False) -> None:
        """Disconnects. With `dropped`, the server counts this node as lost unless it returns."""
        if not self._inherited and self.lock.close():
            self._sweeper.stop()
            self._gradients = None
            self._backend.close(dropped)

    # Parts of a call

    def call(self, scope: Deadline | None = None) -> Call:
        return Call(self.lock, scope)

    def describe(self, call: Call, wait: bool = False) -> Layout:
        """The server's model, which is asked for only once in each run. It may `wait` for one."""
        layout = self._backend.describe(call, wait)
        if layout is None:
            raise NotInitializedError(
                "the server has no model yet; call initialize_parameters(), or wait for one with "
                "min_version=0"
            )
        return layout

    def initialize(self, layout: Layout, values: Tensors, base: BaseVersions, call: Call) -> bool:
        """Sets the model and returns True, or checks it against the one that the server has."""
        created = self._once(self._backend.initialize, layout, values, call)
        self.describe(call).check_same(layout, "the given model", "the server's")
        base.record_initial(self._backend.runs)
        return created

    def set_state(self, values: Tensors, state: State, call: Call) -> bool:
        """Replaces the server's parameters and state. Returns False if it has begun to step."""
        return self._once(self._backend.set_state, values, state, call)

    def lineages(self) -> list[int]:
        """Those of the model that `describe` last gave."""
        described = filter(None, (proxy.description for proxy in self._proxies()))
        return list({n: None for each in described for n in each.lineages})[:MOST_LINEAGES]

    def hand_back(self, values: Tensors, offer: Offer, call: Call) -> bool:
        """Replaces the model of a server that has not come as far. Returns whether it did.

        One that began afresh may be a replacement, but another job's checkpoint is refused.
        """
        own = set(offer[1])
        for proxy in self._proxies():
            theirs = proxy.description
            known = theirs.lineages if theirs and theirs.resumed and theirs.version else []
            if known and own.isdisjoint(known):
                raise ValueError(
                    f"{proxy.channel.name} has come back with another job's checkpoint, so this "
                    "worker keeps its model; give the server this job's checkpoint, or a new one"
                )
        return self._once(self._backend.hand_back, values, offer, call)

    def refill(self, values: Tensors, call: Call) -> None:
        """Gives their parts to shards that have come back empty. `values` are in the old order."""
        self._once(self._backend.refill, values, call)

    def contribute(self, push: Push, call: Call) -> Accepted:
        self._check(push, call)
        return self._once(self._backend.contribute, push, call)

    def push_pull(self, push: Push, out: Output, base: BaseVersions, call: Call) -> None:
        """Contributes, waits for that round, and fills and finishes `out`."""
        self._check(push, call)
        try:
            pulled = self._once(self._backend.push_pull, push, out.tensors, call)
        except BaseException:
            out.abandon()
            raise
        out.finish()
        base.record(pulled)

    def pull(self, out: Output, min_version: int | None, base: BaseVersions, call: Call) -> None:
        """Fills and finishes `out`."""
        try:
            pulled = self._backend.pull(out.tensors, min_version, call)
        except BaseException:
            out.abandon()
            raise
        out.finish()
        base.record(pulled)

    def pull_rows(self, tables: Sequence[TableRows], min_version: int | None, call: Call) -> Pulled:
        """Fills in the values of these tables' rows. The tables are in the layout's order."""
        return self._backend.pull_rows(tables, min_version, call)

    def snapshot(self, min_version: int | None, base: BaseVersions, call: Call) -> Snapshot:
        """Every tensor of one version, in read-only arrays."""
        layout = self.describe(call, wait=min_version is not None)
        arrays, pulled = self._backend.snapshot(min_version, call)
        if arrays[0].flags.writeable:
            for array in arrays:
                array.flags.writeable = False
        elif not self._sweeper.running and self._backend.transport == "shm":
            assert isinstance(self._backend, ServerProxy)  # shards copy
            self._sweeper.start(self._backend)
        snapshot = Snapshot(layout.by_name(arrays), min([version for _, _, version in pulled]))
        base.record(pulled)
        return snapshot

    def gradient_arrays(self, call: Call) -> list[Array]:
        """Writable arrays, the same at each call, that shared memory can push without a copy."""
        layout = self.describe(call)
        if self._gradients is None or self._gradients[0] is not layout:
            self._gradients = layout, self._backend.gradient_arrays(layout)
        return self._gradients[1]

    def changed_since(self, mark: Mark, call: Call) -> Indices:
        """The tensors that rounds may have written after `mark`."""
        return self._backend.changed_since(mark, call)

    def note_refusal(self, call: Call) -> None:
        """Has the server count a contribution that was refused before it was sent."""
        self._backend.note_refusal(call)

    def _check(self, push: Push, call: Call) -> None:
        """Warns of settings that a push ignores, and makes the checks that the server cannot."""
        settings = self._backend.settings
        compresses = self.options.push_encoding is not None
        if settings is not self._warned_settings or push.kind != self._warned_kind:
            for wrapper in list(self.wrappers):
                wrapper.check_settings(settings)
            self._warn_of_unused(settings, push.kind)
            self._warned_settings, self._warned_kind = settings, push.kind
        # A NaN would spoil the residual, or be refused by one shard while the others step.
        if not push.checked and (
            (compresses and push.kind == "gradient") or (self.sharded and settings.check_finite)
        ):
            if (index := push.tensors.first_refused()) is not None:
                label = tensor_label(push.kind, self.options.node)
                error = self.describe(call).non_finite(index, label)
                self.note_refusal(call)
                raise error
            push.checked = True

    def _warn_of_unused(self, settings: Settings, kind: Kind) -> None:
        if unused := settings.unused_by(kind):
            warn(unused)
        if (encoding := self.options.push_encoding) is None:
            return
        if kind == "parameter":
            warn(
                "compression has no effect on submit_update(), which sends its parameters whole; "
                "leave it out, or push the difference from the pulled model with push_gradients() "
                "and gp.optim.SGD(1)"
            )
        # Top-k takes about 1 / fraction pushes to get round to every element.
        elif 0 < (pushes := self._backend.earlier_pushes) < _FEW_PUSHES + 1 / encoding.fraction:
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

    def _proxies(self) -> list[ServerProxy]:
        if isinstance(self._backend, Shards):
            return self._backend.proxies
        assert isinstance(self._backend, ServerProxy)
        return [self._backend]

    def _new_backend(self, options: ClientOptions) -> Backend:
        channels: list[Channel] = [
            SocketChannel(each, self._credentials, self._wanted_transport)
            if isinstance(each, Address)
            else LocalChannel(each)
            for each in self._servers
        ]
        return Shards(channels, options) if self.sharded else ServerProxy(channels[0], options)


def _parsed(server: object) -> list[Address | ParameterServer]:
    """The servers that a `server` argument names."""
    servers = server if isinstance(server, list | tuple) else [server]
    if not servers:
        raise ValueError("the list of shards is empty")
    parsed: list[Address | ParameterServer] = []
    for each in servers:
        if not isinstance(each, ParameterServer | str):
            raise TypeError(
                "server must be a ParameterServer, an address such as endpoint.address, or a list "
                f"of addresses, not {type(each).__name__}"
            )
        parsed.append(Address.parse(each) if isinstance(each, str) else each)
    return parsed
