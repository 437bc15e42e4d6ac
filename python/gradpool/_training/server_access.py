"""How a wrapper reaches its server, and goes on after the server restarts."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import msgspec

from .._base import checks
from .._base.wording import quoted
from .._client.client import ParameterServerClient, core_of
from .._client.core import ClientCore, Server
from .._client.remote_model import RemoteModel
from .._native import Tensors
from .._protocol.messages import JobPosition
from .._protocol.settings import Settings, Staleness
from .._tensors.compression import Compression, PullCompression, pull_encoding, push_encoding
from .._tensors.layout import Layout, Output
from .._transport import Deadline
from .._update.state import State
from ..errors import NotInitializedError, ServerRestartedError, TensorMismatchError
from .names import spelling_of

_log = logging.getLogger("gradpool.training")

_Result = TypeVar("_Result")

ServerOrClient: TypeAlias = Server | ParameterServerClient
Position: TypeAlias = Callable[[int], JobPosition]  # of a wrapper's model, given its version

_MOST_RESTARTS = 8  # during one call; past that the server is in a crash loop


class ServerAccess:
    """A wrapper's connection: its own, or a ready client's, which it borrows and so never closes.

    Args:
        server: Anything that the client takes, or a ready client.
        worker_id: The wrapper's node id.
        check: Raises if the server's settings contradict the wrapper. It is called now, and again
            after each restart.
        staleness: What the wrapper will push with, so that it is refused now and not at a step.
        compression, pull_compression: None leaves a ready client's as they are.
        scope: Cancels the wait for the connection. The methods' `scope` cancels theirs.
        options: The client's other arguments, which a ready client has no use for.

    Attributes:
        model: What to push to and pull from, once `attach` has been called.
        enrol: Makes a restarted server know the job. Only DiLoCo sets it.
    """

    model: RemoteModel

    def __init__(
        self,
        server: ServerOrClient,
        worker_id: int,
        *,
        check: Callable[[Settings], None] = lambda settings: None,
        staleness: Staleness | None = None,
        compression: Compression = None,
        pull_compression: PullCompression = None,
        scope: Deadline | None = None,
        **options: Any,
    ) -> None:
        worker_id = checks.integer("worker_id", worker_id)
        self.enrol: Callable[[], None] = lambda: None
        self._check = check
        self._owned = not isinstance(server, ParameterServerClient)
        if isinstance(server, ParameterServerClient):
            self.core = core_of(server)
            _check_ready(self.core, worker_id, compression, pull_compression)
        else:
            self.core = ClientCore(
                server,
                worker_id,
                compression=compression,
                pull_compression=pull_compression,
                **options,
            )
        try:
            if self._owned:
                self.core.connect(scope)
            check(self.core.settings)
            if staleness is not None and staleness.limit is not None and self.core.sharded:
                raise ValueError(
                    "shards cannot apply a staleness limit, since each would decide on its own; "
                    "use Staleness(limit=None), or AsyncSGDConfig(max_staleness=None)"
                )
        except BaseException:
            self.close()
            raise
        self.core.wrappers.add(self)  # a journalled restart raises nothing, but may change them

    @property
    def worker_id(self) -> int:
        assert self.core.options.node is not None
        return self.core.options.node

    def check_settings(self, settings: Settings) -> None:
        self._check(settings)

    def attach(
        self, layout: Layout, initial: Tensors | None = None, scope: Deadline | None = None
    ) -> bool:
        """Sets `model`, and raises unless the server's model has the wrapper's `layout`.

        An empty server is first given the `initial` values, if there are any. Returns if it was.
        """
        self._layout = layout
        self.model, created = self.repeat(lambda: reach_model(self.core, layout, initial, scope))
        return created

    def recover(
        self,
        latest: Tensors,
        out: Output,
        scope: Deadline | None = None,
        position: Position = JobPosition,
    ) -> None:
        """What follows a `ServerRestartedError`: hands back, and pulls the model into `out`."""

        def attempt() -> None:
            model = self.hand_back(latest, position, scope)
            model.pull(out, scope)
            self.model = model  # only now, so that after a failure the next call comes here again

        self.repeat(attempt)

    def hand_back(
        self, latest: Tensors, position: Position, scope: Deadline | None = None
    ) -> RemoteModel:
        """Gives a restarted server the wrapper's `latest` values, unless its own are as new.

        Returns the new run's model.
        """
        _log.warning("worker %d: the server has restarted", self.worker_id)
        self._check(self.core.settings)
        self.enrol()
        self.model.refill(latest, scope)
        model, taken = reach_model(self.core, self._layout, latest, scope)
        if (version := self.model.version) is not None:
            taken |= model.hand_back(latest, position(version), scope, pulled_through=self.model)
        if taken:
            _log.warning(
                "worker %d: the server came back empty or with an older model, so it now has this "
                "worker's",
                self.worker_id,
            )
        return model

    def peek(self, out: Output, scope: Deadline | None = None) -> None:
        """A pull that does not count when the next push's staleness is judged."""
        self._aside().pull(out, scope)

    def get_state(self, scope: Deadline | None = None) -> State:
        """The server's optimizer state, under the wrapper's names."""
        own = dict(zip(self.model.layout.names, self._layout.names, strict=True))
        state = self.core.get_state(scope)
        return {own[name]: saved for name, saved in state.items() if name in own}

    def set_state(self, values: Tensors, state: State, scope: Deadline | None = None) -> bool:
        """Replaces the server's parameters and state. Returns False if it has begun to step."""
        theirs = dict(zip(self._layout.names, self.model.layout.names, strict=True))
        renamed = {theirs[name]: saved for name, saved in state.items()}
        return self.repeat(lambda: self._aside().set_state(values, renamed, scope))

    def repeat(self, call: Callable[[], _Result]) -> _Result:
        """Makes a call that is as good on a new run of the server, again after each restart."""
        for _ in range(_MOST_RESTARTS):
            try:
                return call()
            except ServerRestartedError:
                _log.warning("worker %d: the server has restarted; trying again", self.worker_id)
                self._check(self.core.settings)
        return call()

    def close(self, dropped: bool = False) -> None:
        """With `dropped`, the server takes this node for dead unless it comes back."""
        self.core.wrappers.discard(self)
        if self._owned:
            self.core.close(dropped)

    def _aside(self) -> RemoteModel:
        """The same model, for a call that has nothing to do with the wrapper's last pull."""
        return RemoteModel(self.core, self.model.layout, self.model.spare)


def reach_model(
    core: ClientCore, layout: Layout, initial: Tensors | None, scope: Deadline | None = None
) -> tuple[RemoteModel, bool]:
    """The server's model, which must have this `layout`, and whether `initial` has just set it."""
    try:
        theirs, spare, doubles = spelling_of(layout, core.layout(scope).names)
    except NotInitializedError:
        optimizer = core.settings.optimizer
        names = optimizer if isinstance(optimizer, Mapping) else ()
        theirs, spare, doubles = spelling_of(layout, names).theirs, frozenset(), {}
    for second, first in doubles.items():  # of which one would go stale, and then be exported
        raise TensorMismatchError(
            f"the given model lacks {quoted(second)} as a tensor apart from {quoted(first)}, "
            "but the server's has both; leave it out there, as with `gradpool serve --skip`"
        )
    model = RemoteModel(core, _renamed(layout, theirs), spare)
    if initial is not None and not spare:
        return model, model.initialize(initial, scope)
    model.check(scope)
    return model, False


def _renamed(layout: Layout, names: Mapping[str, str]) -> Layout:
    if not names:
        return layout
    return Layout(msgspec.structs.replace(s, name=names.get(s.name, s.name)) for s in layout.specs)


def _check_ready(
    core: ClientCore, worker_id: int, compression: Compression, pull_compression: PullCompression
) -> None:
    """Raises if a ready client contradicts the wrapper's arguments."""
    options = core.options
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
