"""What the workers have said about themselves. It is no part of the state, and is not saved."""

import collections

from .._protocol.pulse import Pulse, updated
from .._protocol.stats import MOST_WORKERS


class Pulses:
    """By node. Each call is a few atomic operations, so it takes no lock.

    Attributes:
        latest: From each node's present client, whose counts began with it. Sessions write it.
    """

    def __init__(self) -> None:
        self.latest: collections.OrderedDict[int, Pulse] = collections.OrderedDict()
        self._earlier: collections.OrderedDict[int, Pulse] = collections.OrderedDict()

    def begin_client(self, node: int) -> None:
        """Keeps what the node's earlier clients said, as a silo has one for each round."""
        if (total := self.of(node)) is not None:
            self._earlier.pop(node, None)
            self._earlier[node] = total
            self.latest.pop(node, None)
        for table in self.latest, self._earlier:
            if len(table) > 2 * MOST_WORKERS:
                table.popitem(last=False)

    def of(self, node: int) -> Pulse | None:
        """Over all its clients."""
        earlier, latest = self._earlier.get(node), self.latest.get(node)
        if earlier is None or latest is None:
            return earlier or latest
        (a, b, c), (x, y, z) = earlier.spent, latest.spent
        return Pulse((a + x, b + y, c + z), latest.host, updated(earlier.report, latest.report))
