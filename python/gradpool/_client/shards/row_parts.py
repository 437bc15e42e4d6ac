"""Cuts rows of a table among shards. A row that straddles a cut goes whole to both sides."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._tensors.arrays import Array
from ..._tensors.rows import TableRows
from .partition import Part


class RowShare(NamedTuple):
    """The rows of a pull or a push that one shard has some of."""

    rows: TableRows  # by the shard's own numbers
    chosen: Array  # their positions among all the rows
    stop: int  # the element at which the shard's piece ends, counted from the start of its row 0

    def merge_into(self, values: Array) -> None:
        """Copies what the shard has of these rows to their places in `values`."""
        _, skip, ids, own = self.rows
        last, tail = divmod(self.stop, own.shape[1])
        cut = (ids == last) | ((ids == 0) if skip else False)
        whole = np.flatnonzero(~cut) if cut.any() else slice(None)
        values[self.chosen[whole]] = own[whole]
        for row in {0, last}:
            positions = np.flatnonzero(cut & (ids == row))
            columns = slice(skip if row == 0 else 0, tail if row == last else None)
            values[self.chosen[positions], columns] = own[positions, columns]


def share_of(part: Part, rows: TableRows, *, fill: bool) -> RowShare | None:
    """None if the shard has nothing of the table. Without `fill`, its values are left unset."""
    if rows.tensor not in part.tensors:
        return None
    position, width = part.tensors.index(rows.tensor), rows.values.shape[1]
    elements = part.pieces[position].elements or slice(
        0, part.layout.specs[position].shape[0] * width
    )
    first, skip = divmod(elements.start, width)
    chosen = np.flatnonzero((rows.ids >= first) & (rows.ids * width < elements.stop))
    values = rows.values[chosen] if fill else np.empty((len(chosen), width), rows.values.dtype)
    own = TableRows(position, skip, rows.ids[chosen] - first, values)
    return RowShare(own, chosen, elements.stop - first * width)


def pushed_to(part: Part, tables: Sequence[TableRows]) -> list[TableRows]:
    """A shard's rows. A table with none there is kept, so that its step count advances alike."""
    shares = (share_of(part, rows, fill=True) for rows in tables)
    return [share.rows for share in shares if share is not None]
