"""Asks one server for rows."""

import math
from collections.abc import Sequence

import numpy as np

from .._base import limits
from .._protocol import messages as protocol
from .._tensors.row_payload import RowSet, values_layout
from .._tensors.rows import TableRows
from .._transport import Deadline
from .requester import Requester

_MOST_IDS = limits.MESSAGE_BYTES // 8 - 1024  # which leaves room for the rest of the message
_IDS_PER_TABLE = 8  # as many as would fill the room that describing a table takes


def fetch(
    server: Requester, pull: protocol.Pull, tables: Sequence[TableRows], deadline: Deadline
) -> protocol.Parameters:
    """Sends `pull` as one for these rows, and fills in their values."""
    layout, asked, repeated = server.layout, [], []
    most = _MOST_IDS - _IDS_PER_TABLE * len(tables)
    too_many = sum(len(rows.ids) for rows in tables) > most
    for rows in tables:
        # A server refuses to send more rows than its table has, so many repeats are undone here.
        if too_many or rows.values.size > math.prod(layout.specs[rows.tensor].shape):
            ids, positions = np.unique(rows.ids, return_inverse=True)
            values = np.empty((len(ids), rows.values.shape[1]), rows.values.dtype)
            repeated.append((rows.values, values, positions))
            asked.append(rows._replace(ids=ids, values=values))
        else:
            asked.append(rows)
    if too_many and (count := sum(len(rows.ids) for rows in asked)) > most:
        raise ValueError(f"a pull of {count} rows is past the limit of {most} at once")
    pull.rows = [(RowSet.of(rows), rows.ids.tobytes()) for rows in asked]
    result = values_layout(layout, [wanted for wanted, _ in pull.rows])
    target = result.write([rows.values for rows in asked], "rows").tensors
    reply = server.exchange(
        pull,
        protocol.Parameters,
        deadline,
        take=lambda _: server.channel.receive(result, target, deadline),
    )
    for whole, distinct, positions in repeated:
        whole[...] = distinct[positions]
    return reply
