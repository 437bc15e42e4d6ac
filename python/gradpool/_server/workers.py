"""What each node has done, and the totals over all of them."""

import collections
import dataclasses
import math
from collections.abc import Callable

from .._protocol.messages import PushId, SyncNote, Weights
from .contribution import Contribution

# Jobs whose workers take a new id each time would otherwise grow the table for ever. It keeps this
# many of the nodes that have gone, by whether they ever contributed.
_KEPT = {False: 1024, True: 65536}
_EXACT_STALENESS = 64


def staleness_bin(staleness: int) -> int:
    """The histogram's key: a small staleness itself, and otherwise the next power of two."""
    return staleness if staleness <= _EXACT_STALENESS else 1 << (staleness - 1).bit_length()


@dataclasses.dataclass(slots=True)
class Worker:
    """One node id."""

    weight: float = 1.0
    updates: int = 0  # its accepted contributions
    refused: int = 0
    last_refusal: str | None = None  # why its latest contribution was refused, if it was
    target_version: int = 0  # the version that holds or will hold its last contribution
    last_push: PushId | None = None
    last_weights: Weights | None = None  # of that push, if it was compressed, once it has closed
    compressed_pushes: int = 0  # in a row, from the client that made that push
    last_update: float | None = None
    interval: float = 0.0  # the seconds that it took over that contribution
    last_staleness: int | None = None
    last_seen: float = 0.0
    connected: bool = False  # or was when the server went down, and is expected back
    left: bool = False
    dropped_at: float | None = None  # when its connection broke, unless it has returned
    last_sync: SyncNote | None = None  # what came with its last push, if that was DiLoCo's

    def is_expected_back(self, now: float) -> bool:
        """Whether an outage of the server has cut it off, and it may not have noticed yet."""
        return self.connected and self.dropped_at is not None and now < self.dropped_at


class WorkerTable:
    """Not thread-safe, but for looking a node up. Counting may be repeated without effect."""

    def __init__(self) -> None:
        self.by_id: dict[int, Worker] = {}
        self.accepted = 0
        self.rejected = 0
        self.staleness: dict[int, int] = collections.defaultdict(int)  # by `staleness_bin`
        self.staleness_sum = 0.0
        self.any_compressed = False  # until then, no client needs `last_weights`
        self.any_synced = False  # whether this server has seen a DiLoCo job
        self.crowded_at = 2 * _KEPT[False]  # the size at which to look for nodes to forget

    def entry(self, node: int) -> Worker:
        """A node's entry, created if need be."""
        return self.by_id.get(node) or self.by_id.setdefault(node, Worker())

    def count(self, new: Contribution, number: int, target_version: int, now: float) -> None:
        """Counts a node's `number`th accepted contribution."""
        worker = self.by_id.get(new.node) or self.entry(new.node)
        late = new.staleness and staleness_bin(new.staleness)
        if worker.updates < number:  # no calls below, so no signal handler can run among them
            if new.compressed:
                last, push = worker.last_push, new.push_id
                earlier = worker.compressed_pushes if last and push and last[0] == push[0] else 0
                worker.compressed_pushes, self.any_compressed = earlier + 1, True
            else:
                worker.compressed_pushes = 0
            worker.last_weights, worker.last_sync = None, new.sync
            if new.sync is not None:
                self.any_synced = True
            worker.updates, worker.target_version = number, target_version
            worker.last_push, worker.last_staleness = new.push_id, new.staleness
            since = worker.last_update or worker.last_seen or now
            worker.interval = now - since if now > since else 0.0
            worker.last_update = worker.last_seen = now
            worker.left, worker.dropped_at, worker.last_refusal = False, None, None
            self.accepted += 1
            self.staleness[late] += 1
            self.staleness_sum += new.staleness

    def restore_staleness(self, histogram: dict[int, int], total: float | None) -> None:
        """Old files have no total, and a key for each staleness."""
        self.staleness.clear()
        for staleness, count in histogram.items():
            self.staleness[staleness_bin(staleness)] += count
        self.staleness_sum = total or float(sum(map(math.prod, histogram.items())))

    def note_weights(self, closed: list[Contribution]) -> None:
        """Remembers how much each compressed contribution to a round counted."""
        total = sum(each.weight or 0.0 for each in closed)
        for each in closed:
            if each.compressed:
                self.entry(each.node).last_weights = each.weight or 0.0, total

    def count_refusal(self, node: int | None, total: int, reason: str, now: float) -> None:
        """Counts the server's `total`th refusal."""
        worker = Worker() if node is None else self.entry(node)
        if self.rejected < total:
            self.rejected = total
            worker.refused += 1
            worker.last_refusal, worker.last_seen = reason, now

    def last_pushes(self) -> dict[int, PushId]:
        return {node: each.last_push for node, each in self.by_id.items() if each.last_push}

    def long_gone(self, is_present: Callable[[int], bool]) -> list[int]:
        """The nodes to forget: the absent ones seen longest ago, except those given a weight."""
        absent: dict[bool, list[int]] = {False: [], True: []}
        for node, worker in sorted(self.by_id.items(), key=lambda item: item[1].last_seen):
            if worker.weight == 1 and not is_present(node):
                absent[worker.updates > 0].append(node)
        return [node for kind, nodes in absent.items() for node in nodes[: -_KEPT[kind]]]

    def forget(self, nodes: list[int]) -> None:
        for node in nodes:
            self.by_id.pop(node, None)
        self.crowded_at = len(self.by_id) + max(len(self.by_id) // 4, _KEPT[False])
