"""The public clients' calls that take or return tensors: users' arguments, bound for the core.

Each is one whole call. `base` holds the versions that the caller has been handed, and the call ends
early if `scope` passes or is cancelled.
"""

import functools
from collections.abc import Iterable

from .._base import checks
from .._base.wording import listed
from .._protocol.messages import Accepted, Kind, tensor_label
from .._protocol.settings import Staleness, check_staleness
from .._tensors.arrays import Array, ModelLike
from .._tensors.layout import Layout, Output
from .._tensors.rows import holds_rows, read_with_rows
from .._tensors.snapshot import Snapshot
from .._transport import Deadline
from .._update.optimizers import OptimizerMap, Optimizers
from .backend import Push
from .base_versions import BaseVersions
from .call_lock import Call
from .core import ClientCore
from .row_calls import add_rows
from .user_warnings import warn

_OUTPUT = "output {}"  # how errors name an entry of `out`
_label = functools.lru_cache(maxsize=1024)(tensor_label)


def initialize(
    core: ClientCore,
    base: BaseVersions,
    scope: Deadline | None,
    parameters: ModelLike,
    buffers: Iterable[str] | None,
) -> bool:
    with core.call(scope) as call:
        layout, values = Layout.of(parameters, buffers)
        created = core.initialize(layout, values, base, call)
        theirs = core.describe(call)
    names = [layout.names[index] for index in sorted(layout.buffers)]
    if ignored := [name for name in names if theirs.index[name] not in theirs.buffers]:
        warn(
            f"buffers has no effect, since the server already holds {listed(ignored)} as trained "
            "parameters; name the buffers where the server is first initialised"
        )
    return created


def contribute(
    core: ClientCore,
    base: BaseVersions,
    scope: Deadline | None,
    kind: Kind,
    model: ModelLike,
    weight: float | None,
    base_version: int | None,
    optimizer: Optimizers | None = None,
    staleness: Staleness | None = None,
) -> Accepted:
    with core.call(scope) as call:
        _, push = _push(core, base, call, kind, model, weight, base_version, optimizer, staleness)
        return core.contribute(push, call)


def push_pull(
    core: ClientCore,
    base: BaseVersions,
    scope: Deadline | None,
    gradients: ModelLike,
    out: ModelLike | None,
    weight: float | None,
    base_version: int | None,
    optimizer: Optimizers | None,
    staleness: Staleness | None,
) -> dict[str, Array]:
    with Call(core.lock, scope) as call:
        layout, push = _push(
            core, base, call, "gradient", gradients, weight, base_version, optimizer, staleness
        )
        if out is None:
            output = Output(layout.native.empty(None))
        else:
            output = layout.write(layout.match_list(out) if layout.renumbered else out, _OUTPUT)
        core.push_pull(push, output, base, call)
        return layout.by_name(output.arrays())


def pull(
    core: ClientCore,
    base: BaseVersions,
    scope: Deadline | None,
    names: Iterable[str] | None,
    out: ModelLike | None,
    min_version: int | None,
) -> dict[str, Array]:
    with core.call(scope) as call:
        if min_version is not None:
            min_version = checks.integer("min_version", min_version)
        layout, indices = core.describe(call, wait=min_version is not None), None
        if names is not None:
            chosen, indices = layout.select(names)
            # A list with an entry for each name is in the order of the names.
            if isinstance(out, list | tuple) and len(out) == len(chosen):
                out = dict(zip(chosen, out, strict=True))
        if out is None:
            output = Output(layout.native.empty(indices))
        else:
            output = layout.write(layout.match_list(out), _OUTPUT, indices)
        core.pull(output, min_version, base, call)
        return layout.by_name(output.arrays(), indices)


def snapshot(
    core: ClientCore, base: BaseVersions, scope: Deadline | None, min_version: int | None
) -> Snapshot:
    with core.call(scope) as call:
        if min_version is not None:
            min_version = checks.integer("min_version", min_version)
        return core.snapshot(min_version, base, call)


def gradient_arrays(core: ClientCore, scope: Deadline | None) -> dict[str, Array]:
    with core.call(scope) as call:
        return core.describe(call).by_name(core.gradient_arrays(call))


def _push(
    core: ClientCore,
    base: BaseVersions,
    call: Call,
    kind: Kind,
    model: ModelLike,
    weight: float | None,
    base_version: int | None,
    optimizer: Optimizers | None,
    staleness: Staleness | None,
) -> tuple[Layout, Push]:
    """The server's layout, and a contribution bound to it."""
    if core.options.node is None:
        raise ValueError("a client without a worker_id cannot contribute; give it one")
    layout, label = core.describe(call), _label(kind, core.options.node)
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
            base if base_version is None else checks.integer("base_version", base_version),
            None if optimizer is None else OptimizerMap.of(optimizer, layout),
            None if staleness is None else check_staleness(staleness),
        )
        if sparse is not None:
            add_rows(core, layout, push, *sparse)
        return layout, push
    except (ValueError, TypeError):
        core.note_refusal(call)
        raise
