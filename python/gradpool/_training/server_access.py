"""How a wrapper gets its client, and goes on after the server restarts."""

import logging
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias, TypeVar

from .._base import checks
from .._client.client import ParameterServerClient, Server
from .._client.shards.shards import Shards
from .._protocol.settings import Settings, Staleness
from .._tensors.arrays import Array, ModelLike
from .._tensors.compression import Compression, PullCompression, pull_encoding, push_encoding
from .._tensors.layout import Layout, Output
from ..errors import ServerRestartedError

_log = logging.getLogger("gradpool.training")

_Result = TypeVar("_Result")

ServerOrClient: TypeAlias = Server | ParameterServerClient

_MOST_RESTARTS = 8  # during one call; past that the server is in a crash loop


class ServerAccess:
    """A wrapper's client: its own, or a ready one that it borrows and so never closes.

    Args:
        server: Anything that the client takes, or a ready client.
        worker_id: The wrapper's node id.
        check: Raises if the server's settings contradict the wrapper. It is called now, and again
            after each restart.
        staleness: What the wrapper will push with, so that it is refused now and not at a step.
        compression, pull_compression: None leaves a ready client's as they are.
        options: The client's other arguments, which a ready client has no use for.
    """

    def __init__(
        self,
        server: ServerOrClient,
        worker_id: int,
        *,
        check: Callable[[Settings], None] = lambda settings: None,
        staleness: Staleness | None = None,
        compression: Compression = None,
        pull_compression: PullCompression = None,
        **options: Any,
    ) -> None:
        self.worker_id = checks.integer("worker_id", worker_id)
        self._check = check
        self._buffers: list[str] = []
        self._owned = not isinstance(server, ParameterServerClient)
        if isinstance(server, ParameterServerClient):
            _check_ready(server, self.worker_id, compression, pull_compression)
            self.client = server
        else:
            self.client = ParameterServerClient(
                server,
                worker_id,
                compression=compression,
                pull_compression=pull_compression,
                **options,
            )
        try:
            check(self.client._settings)
            limited = staleness is not None and staleness.limit is not None
            if limited and isinstance(self.client._backend, Shards):
                raise ValueError(
                    "shards cannot apply a staleness limit, since each would decide on its own; "
                    "use Staleness(limit=None), or AsyncSGDConfig(max_staleness=None)"
                )
        except BaseException:
            self.close()
            raise

    def start(
        self,
        parameters: ModelLike | None = None,
        buffers: Iterable[str] = (),
        *,
        out: ModelLike | None = None,
    ) -> dict[str, Array]:
        """Pulls the server's model. Given `parameters`, it first initialises an empty server."""
        offered = buffers if isinstance(buffers, str) else list(buffers)

        def attempt() -> dict[str, Array]:
            if parameters is not None:
                self.client.initialize_parameters(parameters, buffers=offered)
            return self._pull(out)

        return self.repeat(attempt)

    def offer(self, layout: Layout, parameters: Output, *, initialize: bool = True) -> None:
        """Initialises an empty server, and raises unless it has this model and these buffers."""
        values = layout.by_name(parameters.tensors.arrays())
        buffers = [spec.name for spec in layout.specs if spec.buffer]
        if initialize:
            self.repeat(lambda: self.client.initialize_parameters(values, buffers=buffers))
        theirs = self.repeat(self.client._model_layout)
        theirs.check_same(layout, "the given model", "the server's", buffers=True)

    def adopt(self, layout: Layout, parameters: Output) -> None:
        """Overwrites a model with the server's."""
        self.start(out=layout.by_name(parameters.tensors.arrays()))
        parameters.finish()

    def recover(self, parameters: ModelLike, *, out: ModelLike | None = None) -> dict[str, Array]:
        """What follows a `ServerRestartedError`: warns, and pulls the new run's model.

        A server that came back empty is first given `parameters`, the wrapper's latest, by name.
        The step that met the restart is not repeated, since its base is gone.
        """
        _log.warning(
            "worker %d: the server has restarted; skipping this step and pulling", self.worker_id
        )

        def attempt() -> dict[str, Array]:
            self._check(self.client._settings)
            if self.client.initialize_parameters(parameters, buffers=self._buffers):
                _log.warning(
                    "worker %d: the server came back empty, so it now has this worker's parameters "
                    "and a fresh optimizer state",
                    self.worker_id,
                )
            return self._pull(out)

        return self.repeat(attempt)

    def repeat(self, call: Callable[[], _Result]) -> _Result:
        """Makes a call that is as good on a new run of the server, again after each restart."""
        for _ in range(_MOST_RESTARTS):
            try:
                return call()
            except ServerRestartedError:
                _log.warning("worker %d: the server has restarted; trying again", self.worker_id)
                self._check(self.client._settings)
        return call()

    def close(self, dropped: bool = False) -> None:
        """With `dropped`, the server takes this node for dead unless it comes back."""
        if self._owned:
            self.client._close(dropped)

    def _pull(self, out: ModelLike | None) -> dict[str, Array]:
        pulled = self.client.pull_parameters(out=out)
        self._buffers = [spec.name for spec in self.client._model_layout().specs if spec.buffer]
        return pulled


def _check_ready(
    client: ParameterServerClient,
    worker_id: int,
    compression: Compression,
    pull_compression: PullCompression,
) -> None:
    options = client._options
    if options.node != worker_id:
        raise ValueError(
            f"the client has worker_id {options.node}, but this worker is {worker_id}; "
            "give both the same id, or pass the server's address"
        )
    for name, given, wanted, actual in (
        ("compression", compression, push_encoding, options.push_encoding),
        ("pull_compression", pull_compression, pull_encoding, options.pull_encoding),
    ):
        if given is not None and wanted(given) != actual:
            raise ValueError(
                f"{name}={given!r} contradicts the ready client, whose own setting holds; "
                f"give {name}= to the client"
            )
