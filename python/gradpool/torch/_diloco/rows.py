"""Hands out the rows of a data set among DiLoCo's workers.

The passes over the data, each shuffled, form one endless sequence. The server counts how much of it
has been handed out, and a worker takes a stretch at a time.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..._base.checks import ClosedError
from ..._client.client import ParameterServerClient, core_of
from ..._client.core import ClientCore
from ..._client.remote_model import RemoteModel, ServerOrClient
from ..._protocol.messages import RowsTaken, TakeRows
from ..._training.plan import shuffled

# A stretch saves a round trip for each batch, but what a worker leaves unread waits for the next
# pass. So stretches begin at one batch, and stay a small part of the data.
_MOST_BATCHES, _FEWEST_STRETCHES = 64, 64


class RowCounter:
    """A worker's view of the server's count.

    It has a connection of its own, so that it waits for no sync, unless `server` is a ready client.

    Attributes:
        floor: A count that the server should have, but may have lost.
    """

    def __init__(self, server: ServerOrClient, options: Mapping[str, Any]) -> None:
        self.floor = 0
        self._server = server
        self._options = {name: options[name] for name in options if "compression" not in name}
        self._core: ClientCore | None = None
        self._end = 0  # of this worker's last stretch
        self._restarts = 0  # those of the server that `floor` allows for
        self._widest_gap = 0  # the most that others have taken between two of its stretches

    @property
    def upper_bound(self) -> int:
        """On the count now, if the other workers read as fast as they have so far."""
        return max(self.floor, self._end + 2 * self._widest_gap)

    def take(self, count: int) -> int:
        """Returns where a stretch of that length begins."""
        core = self._connected()

        def ask() -> int:
            if core.backend.restarts != self._restarts:  # without a journal
                self.floor, self._restarts = self.upper_bound, core.backend.restarts
            return core.ask(TakeRows(count, self.floor), RowsTaken).start

        start = RemoteModel(core).retrying(ask)
        if self._end > self.floor:
            self._widest_gap = max(self._widest_gap, start - self._end)
        self._end = start + count
        return start

    def close(self) -> None:
        core, self._core = self._core, None
        if core is not None:
            core.close()

    def _connected(self) -> ClientCore:
        if isinstance(self._server, ParameterServerClient):
            return core_of(self._server)
        if self._core is None:
            core = ClientCore(self._server, None, **self._options)
            core.connect()
            self._core = core
        return self._core


class EndlessLoader(Iterator[Any]):
    """Takes no row before the first is wanted, and so not before a resume."""

    def __init__(self, data_loader: Iterable[Any]) -> None:
        self._batches: Iterator[Any] | None = itertools.chain.from_iterable([data_loader])

    def __next__(self) -> Any:
        if self._batches is None:
            raise ClosedError("this optimizer is closed")
        for batch in self._batches:
            return batch
        raise RuntimeError("an earlier error has ended this loader; call loader() again")

    def close(self) -> None:
        """A DataLoader's workers end with the last reference to it and its iterator."""
        self._batches = None


def endless_batches(
    take: Callable[[int], int], count: int, size: int, seed: int | None
) -> Iterator[list[int]]:
    """`take` is given a number of batches, and returns where they begin. No `seed`, no shuffle."""
    batches, most = 1, max(min(_MOST_BATCHES, count // size // _FEWEST_STRETCHES), 1)
    while True:
        position = take(batches)
        for _ in range(batches):
            rows: list[int] = []
            while len(rows) < size:  # a batch may reach into the next pass
                number, first = divmod(position, count)
                part = range(first, min(first + size - len(rows), count))
                rows += part if seed is None else shuffled(part, count, seed, number).tolist()
                position += len(part)
            yield rows
        batches = min(2 * batches, most)
