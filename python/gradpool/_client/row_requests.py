"""Asks one server for rows."""

import math

import numpy as np

from .._base import limits
from .._protocol import messages as protocol
from .._tensors.row_payload import RowSet
from .._tensors.rows import TableRows
from .._transport import Deadline
from .requester import Requester

_MOST_IDS = limits.MESSAGE_BYTES // 8 - 1024  # which leaves room for the rest of the message


def fetch(
    server: Requester, pull: protocol.Pull, rows: TableRows, deadline: Deadline
) -> protocol.Parameters:
    """Sends `pull` as one for these rows, and fills in their values."""
    layout, asked, positions = server.layout, rows, None
    # A server refuses to send more rows than its table has, so many repeats are undone here.
    elements = math.prod(layout.specs[rows.tensor].shape)
    if rows.values.size > elements or len(rows.ids) > _MOST_IDS:
        ids, positions = np.unique(rows.ids, return_inverse=True)
        if len(ids) > _MOST_IDS:
            raise ValueError(f"a pull of {len(ids)} rows is past the limit of {_MOST_IDS} at once")
        values = np.empty((len(ids), rows.values.shape[1]), rows.values.dtype)
        asked = rows._replace(ids=ids, values=values)
    wanted = RowSet.of(asked)
    pull.rows = wanted, asked.ids.tobytes()
    result = wanted.values_layout(layout)
    target = result.write([asked.values], "rows").tensors
    reply = server.exchange(
        pull,
        protocol.Parameters,
        deadline,
        take=lambda _: server.channel.receive(result, target, deadline),
    )
    if positions is not None:
        rows.values[...] = asked.values[positions]
    return reply
