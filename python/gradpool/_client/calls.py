"""The methods of both public clients: users' arguments, checked and bound for the core."""

from collections.abc import Iterable, Mapping
from typing import Any, overload

from .._base import checks
from .._base.forks import ProcessBound
from .._base.wording import listed, quoted
from .._protocol.messages import Done, Kind, NoteRefusal, tensor_label
from .._protocol.pulse import Report
from .._protocol.settings import Staleness, check_staleness
from .._protocol.stats import ParameterServerStats
from .._tensors.arrays import Array, ModelLike
from .._tensors.layout import Layout, Output
from .._tensors.rows import holds_rows, read_with_rows
from .._tensors.snapshot import Snapshot
from .._transport import Deadline
from .._update.optimizers import OptimizerMap, Optimizers
from . import rows
from .backend import Push
from .base_versions import BaseVersions
from .call_lock import Call
from .core import ClientCore
from .user_warnings import warn

_OUTPUT = "output {}"  # how errors name an entry of `out`


class ClientCalls(ProcessBound):
    """One caller's use of a core. `ParameterServerClient` is one; others are made for one call.

    Args:
        base: The versions that this caller has been handed.
        scope: Ends its calls early, when it passes or is cancelled.
    """

    _remedy = "pass the server's address, and create a new client in each process"

    def __init__(self, core: ClientCore, base: BaseVersions, scope: Deadline | None = None) -> None:
        super().__init__()
        self._core, self._base, self._scope = core, base, scope

    def initialize_parameters(
        self, parameters: ModelLike, *, buffers: Iterable[str] | None = None
    ) -> bool:
        """Sets the model unless the server has one, and returns whether it did.

        Every worker may call it. On shards it is all or nothing: other clients wait while the first
        is connected, and replace what it left if it dies halfway.

        Args:
            parameters: The model. Results keep its order and dtypes. Half types have float32 master
                weights, sums and optimizer state.
            buffers: The float tensors that no optimizer, damping, clipping or compression touches,
                and that may hold infinities. By default those whose names end in `running_mean` or
                `running_var`. Integer and boolean tensors always are buffers. A contribution holds
                a buffer's values, of which a round takes the weighted mean, or for non-floats the
                maximum.

        Raises:
            TensorMismatchError: The server's model has other names, shapes or dtypes.
        """
        with self._call() as call:
            layout, values = Layout.of(parameters, buffers)
            created = self._core.initialize(layout, values, self._base, call)
            theirs = self._core.describe(call)
        names = [layout.names[index] for index in sorted(layout.buffers)]
        if ignored := [name for name in names if theirs.index[name] not in theirs.buffers]:
            warn(
                f"buffers has no effect, since the server already holds {listed(ignored)} as "
                "trained parameters; name the buffers where the server is first initialised"
            )
        return created

    def push_gradients(
        self,
        gradients: ModelLike,
        *,
        weight: float | None = None,
        optimizer: Optimizers | None = None,
        staleness: Staleness | None = None,
        base_version: int | None = None,
        report: Report | None = None,
    ) -> int:
        """Contributes gradients, and returns the version that holds or will hold them.

        It returns once they are accepted. A refused push changes nothing, and an accepted one is
        never withdrawn.

        Args:
            gradients: A missing or None entry counts as zero. One that is `Rows` or a sparse torch
                tensor costs only its rows. Another float dtype is converted; no shape broadcasts.
            weight: Its share of the round's mean, finite and at least 0. By default the node's.
            optimizer: One, or one for each name, for this round's step alone, which is how
                schedules work. Of the nodes that give one, the lowest decides.
            staleness: Sets this push's damping, and can only tighten the server's limit.
            base_version: The version that they were computed on. By default the oldest at which
                this client last handed out these tensors, buffers aside, or 0 for those that it
                has only initialised. A pull that fails does not count, nor does a wrapper's.
            report: Up to 16 named numbers, such as a loss, for `gradpool watch` and `status`.

        Raises:
            TensorMismatchError, NonFiniteError: A bad name, shape or dtype; a NaN or an infinity.
            DuplicateUpdateError: This node has already contributed to the open round.
            StaleUpdateError: The base is too old. Pull, then go on.
        """
        with self._call() as call:
            _, push = self._bind_push(
                call, "gradient", gradients, weight, base_version, report, optimizer, staleness
            )
            return self._core.contribute(push, call).holding

    def push_pull(
        self,
        gradients: ModelLike,
        *,
        out: ModelLike | None = None,
        weight: float | None = None,
        optimizer: Optimizers | None = None,
        staleness: Staleness | None = None,
        base_version: int | None = None,
        report: Report | None = None,
    ) -> dict[str, Array]:
        """`push_gradients`, then `pull_parameters` of every tensor, in one round trip.

        If the wait fails after the push was accepted, the error says so. Resume with a pull.
        """
        with self._call() as call:
            layout, push = self._bind_push(
                call, "gradient", gradients, weight, base_version, report, optimizer, staleness
            )
            if out is None:
                output = Output(layout.native.empty(None))
            else:
                output = layout.write(layout.match_list(out) if layout.renumbered else out, _OUTPUT)
            self._core.push_pull(push, output, self._base, call)
            return layout.by_name(output.arrays())

    def submit_update(
        self,
        parameters: ModelLike,
        *,
        weight: float | None = None,
        base_version: int | None = None,
        report: Report | None = None,
    ) -> bool:
        """Contributes a whole model's parameters. Returns whether that closed the round.

        The other arguments and the errors are those of `push_gradients`. Nothing is compressed.
        """
        with self._call() as call:
            _, push = self._bind_push(call, "parameter", parameters, weight, base_version, report)
            return self._core.contribute(push, call).closed

    def pull_parameters(
        self,
        names: Iterable[str] | None = None,
        *,
        out: ModelLike | None = None,
        min_version: int | None = None,
    ) -> dict[str, Array]:
        """Writable copies of some or all tensors, from a single version.

        Args:
            names: The tensors; by default all.
            out: Writable NumPy arrays or torch tensors of the tensors' own dtypes, which the result
                then shares. A list is in the order of `names`. A call that fails may leave them
                partly written. Autograd is told of the write.
            min_version: The version to wait for. By default the one that holds this node's last
                contribution; 0 waits only for initialisation. After 30 s, and at each doubling,
                both sides log whom the round is waiting for.

        Raises:
            NotInitializedError: The server has no model, and no `min_version` was given.
            WorkerLostError, TimeoutError: The round needs a worker that is gone, or took too long.
        """
        with self._call() as call:
            layout, min_version = self._layout_for_pull(min_version, call)
            indices = None
            if names is not None:
                chosen, indices = layout.select(names)
                if isinstance(out, list | tuple) and len(out) == len(chosen):
                    out = dict(zip(chosen, out, strict=True))
            if out is None:
                output = Output(layout.native.empty(indices))
            else:
                output = layout.write(layout.match_list(out), _OUTPUT, indices)
            self._core.pull(output, min_version, self._base, call)
            return layout.by_name(output.arrays(), indices)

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

        The result has shape `indices.shape + tensor.shape[1:]`, and is never compressed. Given a
        mapping of names to indices, it returns a dict of such arrays in one round trip, all of one
        version; `out` is then a mapping too. It waits as `pull_parameters` does.
        """
        if not isinstance(name, Mapping):
            if not isinstance(name, str):
                raise TypeError(
                    "name must be a tensor's name or a mapping of names to indices, not "
                    f"{quoted(name)}"
                )
            if indices is None:
                raise TypeError(f"the pull of {quoted(name)} needs the indices of its rows")
            outs = None if out is None else {name: out}
            return self.pull_rows({name: indices}, out=outs, min_version=min_version)[name]
        if indices is not None:
            raise TypeError("a mapping holds each table's indices, so indices= must be left out")
        if out is not None and not isinstance(out, Mapping):
            raise TypeError(f"out must map the same names to arrays, not be a {type(out).__name__}")
        with self._call() as call:
            layout, min_version = self._layout_for_pull(min_version, call)
            return rows.pull(self._core, layout, name, out, min_version, self._base, call)

    def snapshot(self, *, min_version: int | None = None) -> Snapshot:
        """A pull of read-only arrays, which copies nothing locally or over shared memory.

        From shards it does copy. It waits as `pull_parameters` does.
        """
        with self._call() as call:
            if min_version is not None:
                min_version = checks.integer("min_version", min_version)
            return self._core.snapshot(min_version, self._base, call)

    def gradient_arrays(self) -> dict[str, Array]:
        """Writable arrays, the same at each call, that shared memory can push without a copy.

        They are copied after all for shards, and when `push_gradients` leaves them pending.
        """
        with self._call() as call:
            return self._core.describe(call).by_name(self._core.gradient_arrays(call))

    def force_aggregation(self) -> None:
        """Closes the round with what it has. With nothing pending, nothing happens."""
        core_of(self).force(self._scope)

    def get_server_stats(self) -> ParameterServerStats:
        """The server's counters. Those of shards are combined."""
        return core_of(self).stats(self._scope)

    def get_local_version(self) -> int:
        """The server's version in the last reply to an initialise, a contribution or a pull."""
        return core_of(self).version

    def leave(self) -> None:
        """Ends this node's membership, so that rounds stop waiting for it until it contributes."""
        core_of(self).set_member(False, self._scope)

    def _call(self) -> Call:
        self._check_process()
        return Call(self._core.lock, self._scope)

    def _layout_for_pull(self, min_version: int | None, call: Call) -> tuple[Layout, int | None]:
        """A pull that names its version also waits for the model."""
        if min_version is not None:
            min_version = checks.integer("min_version", min_version)
        return self._core.describe(call, wait=min_version is not None), min_version

    def _bind_push(
        self,
        call: Call,
        kind: Kind,
        model: ModelLike,
        weight: float | None,
        base_version: int | None,
        report: Report | None,
        optimizer: Optimizers | None = None,
        staleness: Staleness | None = None,
    ) -> tuple[Layout, Push]:
        """The server's layout, and a contribution bound to it."""
        core = self._core
        if core.options.node is None:
            raise ValueError("a client without a worker_id cannot contribute; give it one")
        layout, label = core.describe(call), tensor_label(kind, core.options.node)
        if layout.renumbered:
            model = layout.match_list(model)
        try:
            sparse = None
            try:
                tensors = layout.read(model, label, partial=kind == "gradient")
            except TypeError:  # rows are looked for only now, which spares a dense push the search
                if kind != "gradient" or not holds_rows(model):
                    raise
                tensors = None
            if tensors is None:
                tensors, sparse = read_with_rows(layout, model, label)
            push = Push(
                tensors,
                kind,
                None if weight is None else checks.number("weight", weight),
                self._base
                if base_version is None
                else checks.integer("base_version", base_version),
                None if optimizer is None else OptimizerMap.of(optimizer, layout),
                None if staleness is None else check_staleness(staleness),
            )
            if sparse is not None:
                rows.add_to_push(core, layout, push, *sparse)
            if report is not None:
                core.meters.told.note(report)
            return layout, push
        except (ValueError, TypeError):
            core.backend.ask(NoteRefusal(), Done, call)
            raise


def core_of(client: ClientCalls) -> ClientCore:
    """A client's inner interface. Raises if the client was inherited through a fork."""
    client._check_process()
    return client._core
