"""The client as users hold it."""

import ssl
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from .._base import checks
from .._base.closing import Closing
from .._base.forks import ProcessBound
from .._protocol.messages import tensor_label
from .._protocol.settings import Settings, Staleness, check_staleness
from .._protocol.stats import ParameterServerStats
from .._server.parameter_server import ParameterServer
from .._tensors.arrays import Array, ModelLike
from .._tensors.compression import Compression, PullCompression, pull_encoding, push_encoding
from .._tensors.layout import Indices, Layout, Output
from .._tensors.snapshot import Snapshot
from .._transport import Address, Credentials, Deadline, Expired, check_transport
from .._update.optimizers import OptimizerMap, Optimizers
from .._update.state import State
from ..errors import NotInitializedError, ServerUnavailableError
from .backend import GRACE_SECONDS, Backend, Push
from .call_lock import CallLock, cancel_scope
from .channels.channel import Channel, LocalChannel
from .channels.socket_channel import SocketChannel
from .requester import ClientOptions
from .server_proxy import ServerProxy
from .shards.shards import Shards

Server: TypeAlias = ParameterServer | str | Sequence[str | ParameterServer]


class ParameterServerClient(ProcessBound, Closing):
    """A worker's connection to a server. The constructor connects.

    Calls are serialised. One that a broken connection cuts reconnects, and takes effect once.

    Args:
        server: A `ParameterServer`, an address, or a list of addresses of shards.
        worker_id: The node id. Without one, a client can do everything but contribute.
        token: The secret shared with the server; $GRADPOOL_TOKEN by default.
        tls: A client-side context, if the server has TLS.
        transport: "shm", "tcp", or "auto" for shared memory when the server is on this host.
        timeout: The most seconds that a whole call may take.
        connect_timeout: The most seconds to spend connecting or reconnecting.
        compression: For gradients, with error feedback: "fp16", "bf16", "int8" or `TopK`.
        pull_compression: For pulled parameters: "fp16" or "bf16".
    """

    _remedy = "pass the server's address, and create a new client in each process"

    def __init__(
        self,
        server: Server,
        worker_id: int | None = None,
        *,
        token: str | None = None,
        tls: ssl.SSLContext | None = None,
        transport: str = "auto",
        timeout: float = 1800.0,
        connect_timeout: float = 30.0,
        compression: Compression = None,
        pull_compression: PullCompression = None,
    ) -> None:
        super().__init__()
        self._options = options = ClientOptions(
            None if worker_id is None else checks.integer("worker_id", worker_id),
            checks.seconds("connect_timeout", connect_timeout),
            push_encoding(compression),
            pull_encoding(pull_compression),
        )
        self._call_lock = CallLock(checks.seconds("timeout", timeout))
        self._wording = (
            tensor_label("gradient", options.node),
            tensor_label("parameter", options.node),
        )
        self._gradients: tuple[Layout, list[Array]] | None = None
        channels = _channels(server, Credentials.of(token, tls), check_transport(transport))
        self._backend: Backend = (
            ServerProxy(channels[0], options) if len(channels) == 1 else Shards(channels, options)
        )
        self._connect()

    def _connect(self) -> None:
        try:
            seconds = self._options.connect_timeout + GRACE_SECONDS
            self._backend.connect(Deadline(seconds, cancel_scope.current))
        except BaseException as error:
            self._backend.close(dropped=False)
            if isinstance(error, Expired):
                reason = str(error) or "no reply"
                raise ServerUnavailableError(f"connect_timeout passed: {reason}") from None
            raise

    @property
    def transport(self) -> str:
        """The one in use: "local", "shm" or "tcp"."""
        return self._backend.transport

    def initialize_parameters(self, parameters: ModelLike, *, buffers: Iterable[str] = ()) -> bool:
        """Sets the model unless the server has one, and returns whether it did.

        Safe for every worker to call. Raises if names, shapes or dtypes differ from the server's.
        """
        with self._call() as deadline:
            layout, values = Layout.of(parameters, buffers)
            created = self._backend.initialize(layout, values, deadline)
            self._layout(deadline).check_same(layout, "the given model", "the server's")
            return created

    def push_gradients(
        self,
        gradients: ModelLike,
        *,
        weight: float | None = None,
        optimizer: Optimizers | None = None,
        staleness: Staleness | None = None,
        base_version: int | None = None,
    ) -> int:
        """Contributes gradients, and returns the version that holds or will hold them.

        A missing or None entry counts as zero. `optimizer` and `staleness` hold for this push
        alone. `base_version` defaults to the version of the last full pull or snapshot.
        """
        with self._call() as deadline:
            push = self._push(
                gradients, False, weight, base_version, deadline, optimizer, staleness
            )
            return self._backend.contribute(push, deadline).holding

    def push_pull(
        self,
        gradients: ModelLike,
        *,
        out: ModelLike | None = None,
        weight: float | None = None,
        optimizer: Optimizers | None = None,
        staleness: Staleness | None = None,
        base_version: int | None = None,
    ) -> dict[str, Array]:
        """`push_gradients`, then `pull_parameters`, in one round trip."""
        with self._call() as deadline:
            push = self._push(
                gradients, False, weight, base_version, deadline, optimizer, staleness
            )
            layout = self._layout(deadline)
            output = _output(layout, out, None)
            self._backend.push_pull(push, output.tensors, deadline)
            output.finish()
            return layout.by_name(output.arrays())

    def submit_update(
        self, parameters: ModelLike, *, weight: float | None = None, base_version: int | None = None
    ) -> bool:
        """Contributes parameters. Returns whether that closed the round."""
        with self._call() as deadline:
            push = self._push(parameters, True, weight, base_version, deadline)
            return self._backend.contribute(push, deadline).closed

    def pull_parameters(
        self,
        names: Iterable[str] | None = None,
        *,
        out: ModelLike | None = None,
        min_version: int | None = None,
    ) -> dict[str, Array]:
        """Writable copies of some or all tensors, from a single version.

        Waits for `min_version`: by default, for the round that holds this node's contribution.
        """
        with self._call() as deadline:
            min_version = _version("min_version", min_version)
            layout = self._layout(deadline, wait=min_version is not None)
            indices = layout.select(names)
            output = _output(layout, out, indices)
            self._backend.pull(output.tensors, min_version, deadline)
            output.finish()
            return layout.by_name(output.arrays(), indices)

    def snapshot(self, *, min_version: int | None = None) -> Snapshot:
        """A pull of read-only arrays, which copies nothing locally or over shared memory."""
        with self._call() as deadline:
            min_version = _version("min_version", min_version)
            layout = self._layout(deadline, wait=min_version is not None)
            arrays = self._backend.snapshot(min_version, deadline)
            if arrays[0].flags.writeable:
                for array in arrays:
                    array.flags.writeable = False
            return Snapshot(layout.by_name(arrays), self._backend.version)

    def gradient_arrays(self) -> dict[str, Array]:
        """Writable arrays, the same at each call, that shared memory can push without a copy."""
        with self._call() as deadline:
            layout = self._layout(deadline)
            if self._gradients is None or self._gradients[0] is not layout:
                self._gradients = layout, self._backend.gradient_arrays(layout)
            return layout.by_name(self._gradients[1])

    def force_aggregation(self) -> None:
        """Closes the round with what it has. With nothing pending, nothing happens."""
        with self._call() as deadline:
            self._backend.force(deadline)

    def get_server_stats(self) -> ParameterServerStats:
        with self._call() as deadline:
            return self._backend.stats(deadline)

    def get_local_version(self) -> int:
        """The server's version in the last reply to an initialise, a contribution or a pull."""
        self._check_process()
        return self._backend.version

    def leave(self) -> None:
        """Ends this node's membership, so that rounds stop waiting for it until it contributes."""
        self._set_member(False)

    def close(self) -> None:
        """Only disconnects: a pending contribution stays, and rounds still wait for this node."""
        self._close(dropped=False)

    def _close_after(self, error: BaseException) -> None:
        self._close(dropped=True)

    # For the wrappers built on a client

    @property
    def _settings(self) -> Settings:
        return self._backend.settings

    @property
    def _run(self) -> bytes:
        """The same for all clients of one run of one server."""
        return self._backend.run or b""

    def _model_layout(self) -> Layout:
        with self._call() as deadline:
            return self._layout(deadline)

    def _set_member(self, member: bool) -> None:
        with self._call() as deadline:
            self._backend.set_member(member, deadline)

    def _get_state(self) -> State:
        """A copy of the server's optimizer state."""
        with self._call() as deadline:
            self._layout(deadline)
            return self._backend.get_state(deadline)

    def _set_state(self, parameters: ModelLike, state: State) -> bool:
        """Replaces the server's parameters and state. Returns False if it has begun to step."""
        with self._call() as deadline:
            values = self._layout(deadline).read(parameters, "parameter {}")
            return self._backend.set_state(values, state, deadline)

    def _close(self, dropped: bool) -> None:
        if not self._inherited and self._call_lock.close():
            self._gradients = None
            self._backend.close(dropped)

    # Steps that the calls share

    def _call(self) -> CallLock:
        self._check_process()
        return self._call_lock

    def _layout(self, deadline: Deadline, wait: bool = False) -> Layout:
        layout = self._backend.describe(deadline, wait)
        if layout is None:
            raise NotInitializedError(
                "the server has no model yet; call initialize_parameters(), or wait for one with "
                "min_version=0"
            )
        return layout

    def _push(
        self,
        model: ModelLike,
        parameters: bool,
        weight: float | None,
        base: int | None,
        deadline: Deadline,
        optimizer: Optimizers | None = None,
        staleness: Staleness | None = None,
    ) -> Push:
        if self._options.node is None:
            raise ValueError("a client without a worker_id cannot contribute; give it one")
        layout = self._layout(deadline)
        try:
            what = self._wording[parameters]
            push = Push(
                layout.read(model, what, partial=not parameters),
                parameters,
                None if weight is None else checks.number("weight", weight),
                _version("base_version", base),
                None if optimizer is None else OptimizerMap.of(optimizer, layout),
                None if staleness is None else check_staleness(staleness),
            )
            # The server checks the others. These would be encoded, or applied by some shards.
            compressed = self._options.push_encoding is not None and not parameters
            if compressed or (isinstance(self._backend, Shards) and self._settings.check_finite):
                refused = push.tensors.first_refused()
                if refused is not None:
                    raise layout.non_finite(refused, what)
        except (ValueError, TypeError):
            self._backend.note_refusal(deadline)
            raise
        return push


def _channels(server: object, credentials: Credentials, transport: str) -> list[Channel]:
    servers = server if isinstance(server, list | tuple) else [server]
    if not servers:
        raise ValueError("the list of shards is empty")
    channels: list[Channel] = []
    for each in servers:
        if isinstance(each, ParameterServer):
            channels.append(LocalChannel(each))
        elif isinstance(each, str):
            channels.append(SocketChannel(Address.parse(each), credentials, transport))
        else:
            raise TypeError(
                "server must be a ParameterServer, an address such as endpoint.address, or a list "
                f"of addresses, not {type(each).__name__}"
            )
    return channels


def _output(layout: Layout, out: ModelLike | None, indices: Indices) -> Output:
    if out is None:
        return Output(layout.native.empty(indices))
    return layout.write(out, "output {}", indices)


def _version(name: str, version: int | None) -> int | None:
    return None if version is None else checks.integer(name, version)
