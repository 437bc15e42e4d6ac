"""How far apart a group's ranks are, and what its links do about that.

On a long link, one TCP connection carries at most 4 MiB a round trip, and far less if packets are
lost. So a pair's tensors take several, as lanes. Each round of a collective also waits for a hop,
so rounds are made larger and fewer. Ranks that are near each other get none of this.
"""

import math
import sys
from time import monotonic
from typing import NamedTuple

from ..._transport import Connection, Deadline
from ..._transport.tcp_state import least_round_trip
from .. import messages

_LONG_SECONDS = 0.005  # the least round trip of a long link
_SURELY_LONG_SECONDS = 0.02  # for one that was timed here, and so includes a busy peer's delays

_SECONDS_A_STREAM = 0.004
_MOST_STREAMS = 16  # from one rank, to all the others together
_FAST_BYTES_A_SECOND = 1.25e9  # a round is large enough to fill a link of this rate
_MOST_ROUND_BYTES = 32 << 20  # to all ranks together. A rank's buffers take up to four times that.
_SLOW_BYTES_A_SECOND = 12.5e6  # at which extra bytes must still cost less than the hop they save
_PAGE = 4096


class LinkPlan(NamedTuple):
    """What all ranks make of the longest round trip. The defaults are for short links."""

    round_trip: float = 0.0  # in seconds
    streams: int = 1  # between each two ranks on different hosts
    part_bytes: int = 0  # these two are `LongLinks` in cpp/collective/exchange.h
    one_hop_bytes: int = 0

    @property
    def long(self) -> bool:
        return self.round_trip >= _LONG_SECONDS


def plan_links(ranks: int, round_trip: float) -> LinkPlan:
    if round_trip < _LONG_SECONDS:
        return LinkPlan(round_trip)
    most = _MOST_STREAMS if sys.platform == "linux" else 1  # lanes go by what Linux tells of TCP
    streams = min(round_trip / _SECONDS_A_STREAM, most) / (ranks - 1)
    part = int(min(round_trip * _FAST_BYTES_A_SECOND, _MOST_ROUND_BYTES) / ranks)
    # In one hop a rank sends its tensors to each other rank. For two ranks that is no more bytes.
    one_hop = part if ranks == 2 else int(round_trip / 2 * _SLOW_BYTES_A_SECOND / (ranks - 2))
    return LinkPlan(round_trip, math.ceil(streams), part - part % _PAGE, min(one_hop, part))


def measure_round_trip(connection: Connection, deadline: Deadline) -> float:
    """The seconds to rank 0 and back, over a TCP connection that has just shaken hands.

    The kernel's figure is free, and no load on either machine affects it. But it reaches only as
    far as the near end of a tunnel or a proxy, so a short one is checked with a ping or two.
    """
    if (known := least_round_trip(connection.socket)) >= _LONG_SECONDS:
        return known
    timed = math.inf
    for _ in range(2):
        began = monotonic()
        messages.send(connection, messages.Ping(), deadline)
        messages.receive(connection, deadline)
        if (timed := min(timed, monotonic() - began)) < _SURELY_LONG_SECONDS:
            return known
    return timed
