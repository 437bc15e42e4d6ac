"""The blocking client."""

from .._base.closing import Closing
from .._base.fixed_settings import fixed_settings
from .._tensors.compression import Compression, PullCompression
from .._transport import Credentials, Tls
from .base_versions import BaseVersions
from .calls import ClientCalls, core_of
from .core import ClientCore, Server

__all__ = ["ParameterServerClient", "Visitor", "core_of", "id_in_token"]


def id_in_token(server: Server, token: str | None) -> int | None:
    """The worker whose token a client has. A server in this process asks for none."""
    servers = server if isinstance(server, list | tuple) else [server]
    if not any(isinstance(each, str) for each in servers):
        return None
    claims = Credentials.of(token, None).claims
    return None if claims is None else claims.worker_id


@fixed_settings()
class ParameterServerClient(ClientCalls, Closing):
    """A worker's connection to a server. The constructor connects.

    Calls are serialised. One that a broken connection cuts reconnects, and takes effect once.

    A model is a flat mapping of names to arrays, or a list, whose names are "0", "1" and so on. A
    list given for a model with other names is taken in the model's order. An array is anything
    with DLPack or `__array__` on the CPU, and costs a copy unless it is C-contiguous. Inputs are
    never changed, nor read once the call has returned. Results are NumPy arrays.

    Shards each hold an equal run of the model's bytes. With full rounds their result is one
    server's, bit for bit. But versions, rounds and checkpoints are each shard's own, and the lowest
    version is reported. A push that fails may have reached only some; pull, and go on.

    A setting that can have no effect gives a `UserWarning`, as does assigning to one later.

    Args:
        server: A `ParameterServer`, an address, or a list of shards, always in the same order.
            Shards need equal settings and a quorum of 1 or every node. They cannot have clipping,
            a staleness limit, `min_updates_per_round`, a custom rule or `repeats`.
        worker_id: The node id, by default that of a worker's token. Without one, a client can do
            everything but contribute.
        token: The server's, or one from `derive_token`; $GRADPOOL_TOKEN by default. It encrypts the
            connection, unless that stays on loopback.
        tls: False for no encryption, as on the server, or a client-side context if the server has
            a certificate of its own.
        insecure: Without a token, accept a server on loopback that another user runs.
        transport: "shm", "tcp", or "auto" for shared memory when the server is on this host and
            Unix sockets are allowed. A derived token always uses TCP.
        timeout: The most seconds that a whole call may take.
        connect_timeout: The most seconds to spend connecting or reconnecting. While a server says
            that it waits for its bucket, only `timeout` counts.
        compression: For dense gradients: "fp16", "bf16", "int8", "int4", `TopK` or `SparseLoCo`.
            What a push leaves out is added to later ones (error feedback), at its own share of a
            round but without its damping. That costs two float32 copies of the model, and ends with
            the client, so keep one for the whole job. Under `clip_grad_norm`, the remains of a
            spike over 1,024 times that norm are dropped. For `submit_update`, "lossless" sends the
            elements whose bits differ from this client's last one, and costs it a copy of the model
            and a byte an element. A server keeps the last parameters of two workers at most, the
            busiest; the others, and all after a restart, send whole tensors.
        pull_compression: For pulled parameters, buffers aside: "fp16" or "bf16", or "int8" or
            "int4". Those two carry each round's quantised change, whose error does not build up,
            and cost the client a copy of the model. A tensor comes whole at its first pull, after
            a restart, and when that is smaller: in float32, from 4 missed rounds of int8 or 8 of
            int4. So asynchronous workers save more with "bf16". "lossless" is exact, for buffers
            too: it carries the elements whose bits have changed since this client's last pull, or
            the whole tensor if that is smaller, or if others have meanwhile pulled 255 changed
            versions of it. It costs the client a copy of the model, and the server one and a byte
            an element, however many clients it has.

    Raises:
        ServerUnavailableError: No server answered within `connect_timeout`, here or in any call.
        ServerRestartedError: Once, from the call that meets a server which has restarted without
            a journal. That call was not applied, unless by other shards; pull, then go on.
        AuthenticationError: The tokens or the TLS settings differ, the server is another user's,
            or a call is beyond the token's role.
        ValueError: The list of shards is incomplete, out of order or of several models.
    """

    _default_id = staticmethod(id_in_token)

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
        core = ClientCore(
            server,
            self._default_id(server, token) if worker_id is None else worker_id,
            token=token,
            tls=tls,
            insecure=insecure,
            transport=transport,
            timeout=timeout,
            connect_timeout=connect_timeout,
            compression=compression,
            pull_compression=pull_compression,
        )
        super().__init__(core, BaseVersions())
        core.connect()

    @property
    def transport(self) -> str:
        """The one in use: "local", "shm" or "tcp"."""
        return self._core.transport

    def close(self) -> None:
        """Only disconnects: a pending contribution stays, and rounds still wait for this node."""
        self._core.close(dropped=False)

    def _close_after(self, error: BaseException) -> None:
        self._core.close(dropped=True)


class Visitor(ParameterServerClient):
    """A client that only looks. With a worker's token, it leaves that worker its id."""

    _default_id = staticmethod(lambda server, token: None)
