"""The blocking client: the public face of a `ClientCore`."""

from collections.abc import Iterable, Mapping
from typing import Any, overload

from .._base.closing import Closing
from .._base.fixed_settings import fixed_settings
from .._base.forks import ProcessBound
from .._protocol.settings import Staleness
from .._protocol.stats import ParameterServerStats
from .._tensors.arrays import Array, ModelLike
from .._tensors.compression import Compression, PullCompression
from .._tensors.snapshot import Snapshot
from .._transport import Tls
from .._update.optimizers import Optimizers
from . import row_calls, user_calls
from .base_versions import BaseVersions
from .core import ClientCore, Server


@fixed_settings()
class ParameterServerClient(ProcessBound, Closing):
    """A worker's connection to a server. The constructor connects.

    Calls are serialised. One that a broken connection cuts reconnects, and takes effect once.

    Args:
        server: A `ParameterServer`, an address, or a list of addresses of shards.
        worker_id: The node id. Without one, a client can do everything but contribute.
        token: The secret shared with the server; $GRADPOOL_TOKEN by default. It encrypts the
            connection, unless that stays on loopback.
        tls: False for no encryption, as on the server, or a client-side context if the server has
            a certificate of its own.
        insecure: Without a token, accept a server on loopback that another user runs.
        transport: "shm", "tcp", or "auto" for shared memory when the server is on this host.
        timeout: The most seconds that a whole call may take.
        connect_timeout: The most seconds to spend connecting or reconnecting.
        compression: For gradients, with error feedback: "fp16", "bf16", "int8", "int4" or `TopK`.
        pull_compression: For pulled parameters: "fp16" or "bf16", or "int8" or "int4", which carry
            the change since the last pull.
    """

    _remedy = "pass the server's address, and create a new client in each process"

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
        self._core = ClientCore(
            server,
            worker_id,
            token=token,
            tls=tls,
            insecure=insecure,
            transport=transport,
            timeout=timeout,
            connect_timeout=connect_timeout,
            compression=compression,
            pull_compression=pull_compression,
        )
        self._base = BaseVersions()
        self._core.connect()

    @property
    def transport(self) -> str:
        """The one in use: "local", "shm" or "tcp"."""
        return self._core.transport

    def initialize_parameters(
        self, parameters: ModelLike, *, buffers: Iterable[str] | None = None
    ) -> bool:
        """Sets the model unless the server has one, and returns whether it did.

        Safe for every worker to call. Raises if names, shapes or dtypes differ from the server's.
        """
        return user_calls.initialize(core_of(self), self._base, None, parameters, buffers)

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
        alone. `base_version` defaults to the oldest version at which these tensors were pulled.
        An entry that is `Rows` or a sparse torch tensor costs only its rows.
        """
        return user_calls.contribute(
            core_of(self),
            self._base,
            None,
            "gradient",
            gradients,
            weight,
            base_version,
            optimizer,
            staleness,
        ).holding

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
        return user_calls.push_pull(
            core_of(self),
            self._base,
            None,
            gradients,
            out,
            weight,
            base_version,
            optimizer,
            staleness,
        )

    def submit_update(
        self, parameters: ModelLike, *, weight: float | None = None, base_version: int | None = None
    ) -> bool:
        """Contributes parameters. Returns whether that closed the round."""
        return user_calls.contribute(
            core_of(self), self._base, None, "parameter", parameters, weight, base_version
        ).closed

    def pull_parameters(
        self,
        names: Iterable[str] | None = None,
        *,
        out: ModelLike | None = None,
        min_version: int | None = None,
    ) -> dict[str, Array]:
        """Writable copies of some or all tensors, from a single version.

        Waits for `min_version`: by default, for the round that holds this node's contribution. A
        list given as `out` is in the order of `names`.
        """
        return user_calls.pull(core_of(self), self._base, None, names, out, min_version)

    @overload
    def pull_rows(
        self, name: str, indices: Any, *, out: Any = None, min_version: int | None = None
    ) -> Array: ...

    @overload
    def pull_rows(
        self, name: Mapping[str, Any], *, out: Any = None, min_version: int | None = None
    ) -> dict[str, Array]: ...

    def pull_rows(
        self,
        name: str | Mapping[str, Any],
        indices: Any = None,
        *,
        out: Any = None,
        min_version: int | None = None,
    ) -> Any:
        """Some rows of one tensor, in the order of `indices`, from a single version.

        The result has shape `indices.shape + tensor.shape[1:]`. It waits as `pull_parameters` does.
        Given a mapping of names to indices, it returns a dict of such arrays in one round trip, all
        of one version; `out` is then a mapping too.
        """
        return row_calls.pull_rows(core_of(self), self._base, None, name, indices, out, min_version)

    def snapshot(self, *, min_version: int | None = None) -> Snapshot:
        """A pull of read-only arrays, which copies nothing locally or over shared memory."""
        return user_calls.snapshot(core_of(self), self._base, None, min_version)

    def gradient_arrays(self) -> dict[str, Array]:
        """Writable arrays, the same at each call, that shared memory can push without a copy."""
        return user_calls.gradient_arrays(core_of(self), None)

    def force_aggregation(self) -> None:
        """Closes the round with what it has. With nothing pending, nothing happens."""
        core_of(self).force()

    def get_server_stats(self) -> ParameterServerStats:
        """The server's counters. Those of shards are combined."""
        return core_of(self).stats()

    def get_local_version(self) -> int:
        """The server's version in the last reply to an initialise, a contribution or a pull."""
        return core_of(self).version

    def leave(self) -> None:
        """Ends this node's membership, so that rounds stop waiting for it until it contributes."""
        core_of(self).set_member(False)

    def close(self) -> None:
        """Only disconnects: a pending contribution stays, and rounds still wait for this node."""
        self._core.close(dropped=False)

    def _close_after(self, error: BaseException) -> None:
        self._core.close(dropped=True)


def core_of(client: ParameterServerClient) -> ClientCore:
    """A client's inner interface. Raises if the client was inherited through a fork."""
    client._check_process()
    return client._core
