"""Cuts rows of a table among shards. A row that straddles a cut goes whole to both sides."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._tensors.arrays import Array
from ..._tensors.rows import TableRows
from .partition import Part


class RowShare(NamedTuple):
    """The rows of a pull or a push that one shard has some of."""

    whole: Array  # the values of all the rows
    rows: TableRows  # by the shard's own numbers
    chosen: Array  # their positions in `whole`
    stop: int  # the element at which the shard's piece ends, counted from the start of its row 0

    def merge(self) -> None:
        """Copies what the shard has of these rows to their places in `whole`."""
        values, (_, skip, ids, own) = self.whole, self.rows
        last, tail = divmod(self.stop, own.shape[1])
        cut = (ids == last) | ((ids == 0) if skip else False)
        uncut = np.flatnonzero(~cut) if cut.any() else slice(None)
        values[self.chosen[uncut]] = own[uncut]
        for row in {0, last}:
            positions = np.flatnonzero(cut & (ids == row))
            columns = slice(skip if row == 0 else 0, tail if row == last else None)
            values[self.chosen[positions], columns] = own[positions, columns]


def shares_of(part: Part, tables: Sequence[TableRows], *, fill: bool) -> list[RowShare]:
    """A shard's share of each table that it has a piece of. Without `fill`, values are left unset.

    A share with no rows is kept, so that a table's step count advances alike on every shard.
    """
    return [_share(part, rows, fill) for rows in tables if rows.tensor in part.positions]


def _share(part: Part, rows: TableRows, fill: bool) -> RowShare:
    position, width = part.positions[rows.tensor], rows.values.shape[1]
    elements = part.pieces[position].elements or slice(
        0, part.layout.specs[position].shape[0] * width
    )
    first, skip = divmod(elements.start, width)
    chosen = np.flatnonzero((rows.ids >= first) & (rows.ids * width < elements.stop))
    values = rows.values[chosen] if fill else np.empty((len(chosen), width), rows.values.dtype)
    own = TableRows(position, skip, rows.ids[chosen] - first, values)
    return RowShare(rows.values, own, chosen, elements.stop - first * width)
