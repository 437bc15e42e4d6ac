"""The server's model as a training wrapper sees it, across restarts of that server."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeAlias, TypeVar

from .._base import checks
from .._native import Tensors
from .._protocol.messages import Accepted, JobPosition, Request, SyncNote
from .._protocol.pulse import Meter
from .._protocol.settings import Settings, Staleness
from .._tensors.compression import Compression, PullCompression, pull_encoding, push_encoding
from .._tensors.layout import Indices, Layout, Output
from .._transport import Deadline
from .._update.optimizers import OptimizerMap, Optimizers
from .._update.state import State
from ..errors import ServerRestartedError
from .backend import Answer, Push
from .base_versions import VersionVector, WholeVersions
from .call_lock import Call
from .client import ParameterServerClient, core_of
from .core import ClientCore, Server
from .layout_match import LayoutMatch, respelt
from .replaced_settings import warn_if_optimizer_replaced, warn_if_staleness_replaced

_log = logging.getLogger("gradpool.training")

_Result = TypeVar("_Result")

ServerOrClient: TypeAlias = Server | ParameterServerClient
PositionAt: TypeAlias = Callable[[int], JobPosition]  # of a wrapper's model, given its version

_MOST_RESTARTS = 8  # during one call; past that the server is in a crash loop


class RemoteModel:
    """Pushes and pulls tensors that a wrapper has bound to its own `layout`, all of them or some.

    It keeps a base version of its own, that of its last pull, so nothing else that the client is
    used for, such as a snapshot for evaluation, makes the wrapper's gradients look fresh.

    Once it has pulled, a restart of the server fails all its pushes and pulls with
    `ServerRestartedError`, whichever call of the client met that restart, until `recover`. So no
    pull can give the wrapper an older model than it has.

    Each method ends early if its `scope` passes or is cancelled.

    Attributes:
        check_settings: Raises if the server's settings contradict the wrapper.
        enrol: Makes a restarted server know the job. Only DiLoCo sets it.
    """

    layout: Layout

    def __init__(self, core: ClientCore, layout: Layout | None = None) -> None:
        """Borrows a core that is connected. Without a `layout`, `attach` comes next."""
        self.core = core
        if layout is not None:
            self.layout = layout
        self.check_settings: Callable[[Settings], None] = lambda settings: None
        self.enrol: Callable[[], None] = lambda: None
        self._owns_core = False
        self._base = WholeVersions()
        self._restarts = core.backend.restarts  # those that have been dealt with
        self._match: LayoutMatch | None = None  # with the server's layout as it was last seen
        self._lineages: list[int] = []  # of the model that the wrapper has pulled

    @classmethod
    def connect(
        cls,
        server: ServerOrClient,
        worker_id: int,
        *,
        check: Callable[[Settings], None] = lambda settings: None,
        compression: Compression = None,
        pull_compression: PullCompression = None,
        scope: Deadline | None = None,
        connect_with: Callable[[ClientCore, Deadline | None], None] = ClientCore.connect,
        **options: Any,
    ) -> Self:
        """Makes a connection, or borrows a ready client's and so never closes it.

        Args:
            check: Becomes `check_settings`. It is called now, and whenever they may have changed.
            compression, pull_compression: None leaves a ready client's as they are.
            connect_with: Connects a new client.
            options: The client's other arguments, which a ready client has no use for.
        """
        worker_id = checks.integer("worker_id", worker_id)
        if isinstance(server, ParameterServerClient):
            remote = cls(core_of(server))
            _check_ready(remote.core, worker_id, compression, pull_compression)
        else:
            options |= {"compression": compression, "pull_compression": pull_compression}
            remote = cls(ClientCore(server, worker_id, **options))
            remote._owns_core = True
        try:
            if remote._owns_core:
                connect_with(remote.core, scope)
            check(remote.core.settings)
        except BaseException:
            remote.close()
            raise
        remote.check_settings = check
        remote.core.wrappers.add(remote)  # a journalled restart raises nothing, but may change them
        return remote

    @property
    def worker_id(self) -> int:
        assert self.core.options.node is not None
        return self.core.options.node

    @property
    def versions(self) -> VersionVector:
        """Those of the last pull."""
        return self._base.vector()

    @property
    def outlived_server(self) -> bool:
        """Whether the client has met a restart since the last pull."""
        return self.core.backend.restarts != self._restarts and self._base.version is not None

    def check_own(
        self, optimizer: Optimizers | None, staleness: Staleness | None, source: str
    ) -> None:
        """Warns if what the wrapper will push with, which comes from `source`, hides a setting."""
        if staleness is not None and staleness.limit is not None and self.core.sharded:
            raise ValueError(
                "shards cannot apply a staleness limit, since each would decide on its own; "
                "use Staleness(limit=None), or AsyncSGDConfig(max_staleness=None)"
            )
        warn_if_optimizer_replaced(self.core.settings, optimizer, source)
        warn_if_staleness_replaced(self.core.settings, staleness, source)

    def attach(
        self, layout: Layout, initial: Tensors | None = None, scope: Deadline | None = None
    ) -> bool:
        """Raises unless the server's model has the wrapper's `layout`.

        An empty server is first given the `initial` values, if there are any. Returns if it was.
        """
        self.layout = layout
        return self.retrying(lambda: self._initialize(initial, scope))

    def close(self, dropped: bool = False) -> None:
        """With `dropped`, the server takes this node for dead unless it comes back."""
        self.core.wrappers.discard(self)
        if self._owns_core:
            self.core.close(dropped)
        else:  # in place of any that the wrapper has put in
            self.core.meters.calls = self.core.meters.told = Meter()

    # Steps

    def push(
        self,
        tensors: Tensors,
        scope: Deadline | None = None,
        *,
        weight: float | None = None,
        groups: OptimizerMap | None = None,
        staleness: Staleness | None = None,
        checked: bool = False,
        sync: SyncNote | None = None,
        then_pull: bool = True,
    ) -> Accepted:
        """Contributes gradients, ahead of a `pull`. Those `checked` as finite are not scanned."""
        push = Push(
            tensors, "gradient", weight, self._base, groups, staleness, checked, then_pull, sync
        )
        with Call(self.core.lock, scope) as call:
            if not (match := self._matched(call)).same_order:
                match.reorder_push(push)
            return self.core.contribute(push, call)

    def pull(self, out: Output, scope: Deadline | None = None) -> None:
        """Fills and finishes `out`, once the round with this node's last push has closed."""
        with Call(self.core.lock, scope) as call:
            if not (match := self._matched(call)).same_order:
                out = match.reordered_output(out)
            self.core.pull(out, None, self._base, call)

    def push_pull(
        self,
        tensors: Tensors,
        out: Output,
        scope: Deadline | None = None,
        *,
        weight: float | None = None,
        groups: OptimizerMap | None = None,
        staleness: Staleness | None = None,
        checked: bool = False,
        **sync: Any,
    ) -> None:
        """`push`, then `pull`, in one round trip. DiLoCo's `sync` sets further fields of `Push`."""
        push = Push(tensors, "gradient", weight, self._base, groups, staleness, checked, **sync)
        with Call(self.core.lock, scope) as call:
            if not (match := self._matched(call)).same_order:
                match.reorder_push(push)
                out = match.reordered_output(out)
            self.core.push_pull(push, out, self._base, call)

    def peek(self, out: Output, scope: Deadline | None = None) -> None:
        """A pull that is no base for a push, and so is allowed after a restart too."""
        self._pull_as(WholeVersions(), out, scope)

    def rewind(self, versions: VersionVector) -> None:
        """Makes an earlier pull the base of the next push, whose tensors came with that one."""
        self._base.rewind(versions)

    def changed_since(
        self, versions: VersionVector | None, scope: Deadline | None = None, synced: bool = False
    ) -> Indices:
        """The tensors that rounds may have written after these versions, or the last pull."""
        with self.core.call(scope) as call:
            match, since = self._matched(call), self.versions if versions is None else versions
            return match.our_indices(self.core.backend.changed_since(since, call, synced))

    def gradient_tensors(self) -> Tensors:
        """Writable tensors, the same memory at each call, that are the cheapest to push from."""
        with self.core.call() as call:
            match = self._matched(call)
            arrays = match.theirs.by_name(self.core.gradient_arrays(call))
        return self.layout.write([arrays[name] for name in match.ours.names], "gradient {}").tensors

    # The optimizer's state

    def get_state(self, scope: Deadline | None = None) -> State:
        """A copy of the server's optimizer state, under the wrapper's names."""
        with self.core.call(scope) as call:
            match = self._matched(call, any_run=True)
            state = self.core.backend.get_state(call)
        own = dict(zip(match.ours.names, self.layout.names, strict=True))
        return {own[name]: saved for name, saved in state.items() if name in own}

    def set_state(self, values: Tensors, state: State, scope: Deadline | None = None) -> bool:
        """Replaces the server's parameters and state. Returns False if it has begun to step."""

        def attempt() -> bool:
            with self.core.call(scope) as call:
                match = self._matched(call, any_run=True)
                theirs = dict(zip(self.layout.names, match.ours.names, strict=True))
                renamed = {theirs[name]: saved for name, saved in state.items()}
                return self.core.set_state(self._whole(match, values, call), renamed, call)

        return self.retrying(attempt)

    # Restarts

    def ask(
        self, request: Request, expected: type[Answer], scope: Deadline | None = None
    ) -> Answer:
        """`core.ask`, for a request that is as good on a new run of the server."""
        return self.retrying(lambda: self.core.ask(request, expected, scope))

    def retrying(self, call: Callable[[], _Result]) -> _Result:
        """Makes a call that is as good on a new run of the server, again after each restart."""
        for _ in range(_MOST_RESTARTS):
            try:
                return call()
            except ServerRestartedError:
                node = self.core.options.node
                _log.warning("worker %s: the server has restarted; trying again", node)
                self.check_settings(self.core.settings)
        return call()

    def recover(
        self,
        latest: Tensors,
        out: Output,
        scope: Deadline | None = None,
        position: PositionAt = JobPosition,
    ) -> None:
        """What follows a `ServerRestartedError`: hands back, and pulls the model into `out`."""

        def attempt() -> None:
            restarts, base = self.core.backend.restarts, WholeVersions()
            taken = self.hand_back(latest, position, scope)
            self._pull_as(base, out, scope)
            # Only now, so that after a failure the next call comes here again.
            self._lineages = self._lineages * taken + self.core.lineages()
            self._base, self._restarts = base, restarts

        self.retrying(attempt)

    def hand_back(
        self, latest: Tensors, position: PositionAt, scope: Deadline | None = None
    ) -> bool:
        """Gives a restarted server the wrapper's `latest` values, unless its own are as new.

        Returns whether it took them.
        """
        _log.warning("worker %d: the server has restarted", self.worker_id)
        self.check_settings(self.core.settings)
        self.enrol()
        if self._match is not None and not self._match.spare:
            with self.core.call(scope) as call:
                self.core.refill(self._match.reordered(latest), call)
        taken = self._initialize(latest, scope)
        if (version := self._base.version) is not None:
            taken |= self.offer(latest, position(version), scope)
        if taken:
            _log.warning(
                "worker %d: the server came back empty or with an older model, so it now has this "
                "worker's",
                self.worker_id,
            )
        return taken

    def offer(self, values: Tensors, position: JobPosition, scope: Deadline | None = None) -> bool:
        """Replaces the server's model unless that has come as far. Returns whether it did."""
        with self.core.call(scope) as call:
            whole = self._whole(self._matched(call, any_run=True), values, call)
            return self.core.hand_back(whole, position, self._lineages, call)

    def _initialize(self, values: Tensors | None, scope: Deadline | None) -> bool:
        """Gives an empty server these values, if any, and returns whether it did."""
        core, created = self.core, False
        with core.call(scope) as call:
            if values is not None:
                if core.backend.describe(call) is None:
                    optimizer = core.settings.optimizer  # which may spell the names already
                    names = optimizer if isinstance(optimizer, Mapping) else ()
                    created = core.initialize(respelt(self.layout, names), values, self._base, call)
                elif not (match := self._matched(call, any_run=True)).spare:
                    # It may have lost the model since it last described it.
                    created = core.initialize(match.ours, values, self._base, call)
            self._matched(call, any_run=True)
        return created

    def _pull_as(self, base: WholeVersions, out: Output, scope: Deadline | None) -> None:
        with self.core.call(scope) as call:
            out = self._matched(call, any_run=True).reordered_output(out)
            self.core.pull(out, None, base, call)

    def _whole(self, match: LayoutMatch, values: Tensors, call: Call) -> Tensors:
        """The wrapper's model as the server's, in which the spare tensors keep their values."""
        if match.same_order:
            return values
        arrays, theirs = match.ours.by_name(values.arrays()), match.theirs
        if match.spare:
            kept = theirs.native.empty(theirs.select(match.spare)[1])
            self.core.pull(Output(kept), None, WholeVersions(), call)
            arrays |= theirs.by_name(kept.arrays(), kept.indices)
        return theirs.read(arrays, "tensor {}")

    def _matched(self, call: Call, *, any_run: bool = False) -> LayoutMatch:
        """The match with the server's layout. Raises after a restart, unless `any_run` will do."""
        backend, match = self.core.backend, self._match
        if backend.restarts != self._restarts and not any_run:
            if self.outlived_server:
                raise ServerRestartedError("the server has restarted since this worker's last pull")
            self._restarts, match = backend.restarts, None
        if match is None or backend.describe(call) is not match.theirs:
            match = self._match = LayoutMatch(self.layout, self.core.describe(call))
            if self._base.version is None:
                self._lineages = self.core.lineages()
        return match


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
