"""The public clients' work on rows: binding a pull of them, and a push that holds `Rows`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import optim
from .._base.wording import quoted
from .._protocol.messages import tensor_label
from .._tensors.arrays import Array, numpy_dtype
from .._tensors.layout import Layout, Spec
from .._tensors.row_payload import non_finite, pack
from .._tensors.rows import TableRows, row_ids, row_width
from .._update.row_rules import check_optimizer
from .backend import Push
from .base_versions import BaseVersions
from .call_lock import Call
from .core import ClientCore
from .user_warnings import warn


def pull(
    core: ClientCore,
    layout: Layout,
    wanted: Mapping[str, Any],
    out: Mapping[str, Any] | None,
    min_version: int | None,
    base: BaseVersions,
    call: Call,
) -> dict[str, Array]:
    """Each named table's rows at its indices, in one request to each server."""
    layout.select(wanted)
    specs, lookups = [], []
    for name, indices in wanted.items():
        spec, label = layout.specs[layout.index[name]], f"the pull of {quoted(name)}"
        width = row_width(spec, label)
        ids = row_ids(indices, spec.shape[0], label)
        specs.append(Spec(name, spec.dtype, ids.shape + spec.shape[1:], buffer=True))
        lookups.append((layout.index[name], ids.reshape(-1), width))
    if out is None:
        output, arrays = None, [np.empty(s.shape, numpy_dtype(s.dtype)) for s in specs]
    else:
        output = Layout(specs).write(out, "output {}")
        arrays = output.tensors.arrays()
    tables = sorted(
        TableRows(tensor, 0, ids, array.reshape(len(ids), width))
        for (tensor, ids, width), array in zip(lookups, arrays, strict=True)
    )
    if core.options.pull_encoding is not None:
        warn("pull_compression has no effect on pull_rows(), whose rows are exact")
    try:
        pulled = core.backend.pull_rows(tables, min_version, call)
    except BaseException:
        if output is not None:
            output.abandon()
        raise
    if output is not None:
        output.finish()
        arrays = output.arrays()
    base.record(pulled)
    return dict(zip(wanted, arrays, strict=True))


def add_to_push(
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
