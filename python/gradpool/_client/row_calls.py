"""The public clients' work on rows: `pull_rows`, and binding a push that holds `Rows`."""

from collections.abc import Mapping
from typing import Any

from .. import optim
from .._base import checks
from .._base.wording import quoted
from .._protocol.messages import tensor_label
from .._tensors.arrays import Array
from .._tensors.layout import Layout, Spec
from .._tensors.row_payload import non_finite, pack
from .._tensors.rows import TableRows, row_ids, row_width
from .._transport import Deadline
from .._update.row_rules import check_optimizer
from .backend import Push
from .base_versions import BaseVersions
from .core import ClientCore
from .user_warnings import warn


def pull_rows(
    core: ClientCore,
    base: BaseVersions,
    scope: Deadline | None,
    name: str,
    indices: Any,
    out: Any,
    min_version: int | None,
) -> Array:
    with core.call(scope) as call:
        if min_version is not None:
            min_version = checks.integer("min_version", min_version)
        if not isinstance(name, str):
            raise TypeError(f"name must be a tensor's name, not {quoted(name)}")
        layout = core.describe(call, wait=min_version is not None)
        layout.select([name])
        tensor = layout.index[name]
        spec, label = layout.specs[tensor], f"the pull of {quoted(name)}"
        width = row_width(spec, label)
        ids = row_ids(indices, spec.shape[0], label)
        result = Layout([Spec(name, spec.dtype, ids.shape + spec.shape[1:], buffer=True)])
        output = result.write(
            result.native.empty(None).arrays() if out is None else [out], "output {}"
        )
        values = output.tensors.arrays()[0].reshape(ids.size, width)
        if core.options.pull_encoding is not None:
            warn("pull_compression has no effect on pull_rows(), whose rows are exact")
        try:
            pulled = core.pull_rows(
                TableRows(tensor, 0, ids.reshape(-1), values), min_version, call
            )
        except BaseException:
            output.abandon()
            raise
        output.finish()
        base.record(pulled)
        return output.arrays()[0]


def add_rows(
    core: ClientCore, layout: Layout, push: Push, tables: list[TableRows], filled: list[int]
) -> None:
    """Puts rows into a push. It makes the checks that would let one shard refuse and another step.

    `filled` is as `read_with_rows` returns it.
    """
    settings, label = core.settings, tensor_label("gradient", core.options.node)
    for rows in tables:
        name = layout.names[rows.tensor]
        optimizer = settings.optimizer if push.groups is None else push.groups[rows.tensor]
        if (own := optimizer.get(name) if isinstance(optimizer, Mapping) else optimizer) is None:
            continue
        check_optimizer(own, name)
        if rows.tensor in filled and isinstance(own, optim.SparseAdam):
            raise ValueError(
                f"{label.format(quoted(name))} holds parts of rows, but SparseAdam steps whole "
                "rows; convert it with .to_dense().to_sparse(1)"
            )
    if core.sharded and settings.check_finite:
        payload = pack(layout, layout.native.empty([]), tables)
        if (index := non_finite(payload, tables)) is not None:
            raise layout.non_finite(index, label)
    if core.options.push_encoding is not None and not len(push.tensors):
        warn("compression has no effect on a push of rows alone, since rows are sent exactly")
    push.rows = tables
