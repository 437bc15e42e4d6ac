"""The server's model as a wrapper sees it."""

from .._native import Tensors
from .._protocol.messages import Accepted, JobPosition, SyncNote
from .._protocol.settings import Staleness
from .._tensors.layout import Indices, Layout, Output
from .._transport import Deadline
from .._update.optimizers import OptimizerMap
from .._update.state import State
from ..errors import ServerRestartedError
from .backend import Push
from .base_versions import Mark, WholeVersions
from .call_lock import Call
from .core import ClientCore


class RemoteModel:
    """Pushes and pulls tensors that a wrapper has bound to its own `layout`, all of them or some.

    It keeps a base version of its own, that of its last pull, so nothing else that the client is
    used for, such as a snapshot for evaluation, makes the wrapper's gradients look fresh. A server
    that somebody else initialised may hold the tensors in another order; only then are they bound
    again. It may also hold the tensors named in `spare`, which the wrapper lacks and leaves alone.

    Each method is one call, which ends early if `scope` passes or is cancelled.

    Once it has pulled, a restart of the server fails all its pushes and pulls, whichever call of
    the client met that restart. So no pull can give the wrapper an older model than it has. The
    wrapper goes on with a new `RemoteModel`, through which it first hands its model back.
    """

    def __init__(
        self, core: ClientCore, layout: Layout, spare: frozenset[str] = frozenset()
    ) -> None:
        self.core = core
        self.layout = layout
        self.spare = spare
        self._base = WholeVersions()
        self._restarts = core.restarts  # those that have been dealt with
        self._compared: Layout | None = None  # the server's layout, once it is known to match
        self._same_order = False
        self._lineages: list[int] = []  # of the server's model, when that was compared

    @property
    def version(self) -> int | None:
        """That of the last pull, or None before the first."""
        return self._base.version

    @property
    def outlived_server(self) -> bool:
        """Whether the client has met a restart since the last pull."""
        return self.core.restarts != self._restarts and self.version is not None

    def initialize(self, values: Tensors, scope: Deadline | None = None) -> bool:
        """Sets the model unless the server has one, and returns whether it did."""
        with self.core.call(scope) as call:
            created = self.core.initialize(self.layout, values, self._base, call)
            self._other_order(call)
            return created

    def check(self, scope: Deadline | None = None) -> None:
        """Raises unless the server has these names, shapes, dtypes and buffers."""
        with self.core.call(scope) as call:
            self._other_order(call)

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
        push = Push(tensors, "gradient", weight, self._base, groups, staleness, checked)
        push.then_pull, push.sync = then_pull, sync
        with self.core.call(scope) as call:
            if (theirs := self._other_order(call)) is not None:
                self._reorder(push, theirs)
            return self.core.contribute(push, call)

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
    ) -> None:
        """`push`, then `pull`, in one round trip."""
        push = Push(tensors, "gradient", weight, self._base, groups, staleness, checked)
        with self.core.call(scope) as call:
            if (theirs := self._other_order(call)) is not None:
                self._reorder(push, theirs)
                out = _ReorderedOutput(theirs.adopt(out.tensors, self.layout), out)
            self.core.push_pull(push, out, self._base, call)

    def pull(self, out: Output, scope: Deadline | None = None) -> None:
        """Fills and finishes `out`, once the round with this node's last push has closed."""
        with self.core.call(scope) as call:
            if (theirs := self._other_order(call)) is not None:
                out = _ReorderedOutput(theirs.adopt(out.tensors, self.layout), out)
            self.core.pull(out, None, self._base, call)

    def mark(self) -> Mark:
        """The moment of the last pull, for `changed_since`."""
        return self._base.mark()

    def rewind(self, mark: Mark) -> None:
        """Makes an earlier pull the base of the next push, whose tensors came with that one."""
        self._base.rewind(mark)

    def changed_since(self, mark: Mark, scope: Deadline | None = None) -> Indices:
        """The tensors that rounds may have written after `mark`. None is all of them."""
        with self.core.call(scope) as call:
            theirs = self._other_order(call)
            indices = self.core.changed_since(mark, call)
            if theirs is None or indices is None:
                return indices
            names = {theirs.names[index] for index in indices} - self.spare
            return sorted(self.layout.index[name] for name in names)

    def gradient_tensors(self, scope: Deadline | None = None) -> Tensors:
        """Writable tensors, the same memory at each call, that are the cheapest to push from."""
        with self.core.call(scope) as call:
            theirs = self._other_order(call) or self.layout
            arrays = theirs.by_name(self.core.gradient_arrays(call))
            return self.layout.write(
                [arrays[name] for name in self.layout.names], "gradient {}"
            ).tensors

    def set_state(self, values: Tensors, state: State, scope: Deadline | None = None) -> bool:
        """Replaces the server's parameters and state. Returns False if it has begun to step."""
        with self.core.call(scope) as call:
            return self.core.set_state(self._whole(values, call), state, call)

    def hand_back(
        self,
        values: Tensors,
        position: JobPosition,
        scope: Deadline | None = None,
        *,
        pulled_through: "RemoteModel | None" = None,
    ) -> bool:
        """Replaces the server's model unless that has come as far. Returns whether it did."""
        with self.core.call(scope) as call:
            whole, origin = self._whole(values, call), pulled_through or self
            return self.core.hand_back(whole, (position, origin._lineages), call)

    def refill(self, values: Tensors, scope: Deadline | None = None) -> None:
        """After a restart, gives their parts to those of the shards that have come back empty."""
        if self._compared is not None and not self.spare:
            with self.core.call(scope) as call:
                self.core.refill(self._compared.adopt(values, self.layout), call)

    def _whole(self, values: Tensors, call: Call) -> Tensors:
        """The wrapper's model as the server's, in which the spare tensors keep their values."""
        if (theirs := self._other_order(call)) is None:
            return values
        arrays = self.layout.by_name(values.arrays())
        if self.spare:
            kept = theirs.native.empty(theirs.select(self.spare)[1])
            self.core.pull(Output(kept), None, WholeVersions(), call)
            arrays |= theirs.by_name(kept.arrays(), kept.indices)
        return theirs.read(arrays, "tensor {}")

    def _other_order(self, call: Call) -> Layout | None:
        """The server's layout if its order is not the wrapper's, and None if it is."""
        if self.core.restarts != self._restarts:
            if self.outlived_server:
                raise ServerRestartedError("the server has restarted since this worker's last pull")
            self._restarts = self.core.restarts
        theirs = self.core.describe(call)
        if theirs is not self._compared:
            used = theirs
            if self.spare:
                used = Layout(spec for spec in theirs.specs if spec.name not in self.spare)
            used.check_same(self.layout, "the given model", "the server's", buffers=True)
            self._same_order, self._compared = theirs.names == self.layout.names, theirs
            self._lineages = self.core.lineages()
        return None if self._same_order else theirs

    def _reorder(self, push: Push, theirs: Layout) -> None:
        push.tensors = theirs.adopt(push.tensors, self.layout)
        if push.groups is not None:
            # A spare tensor is never pushed, so any group will do for it.
            push.groups = push.groups.select([self.layout.index.get(n, 0) for n in theirs.names])


class _ReorderedOutput(Output):
    """Another output's memory, in the server's order."""

    __slots__ = ("_original",)

    def __init__(self, tensors: Tensors, original: Output) -> None:
        super().__init__(tensors)
        self._original = original

    def finish(self) -> None:
        self._original.finish()

    def abandon(self) -> None:
        self._original.abandon()
