"""A row for each node that the server has seen: whether rounds wait for it, and what it did."""

import math
from collections.abc import Iterable
from typing import Literal, TypeAlias

from ..._protocol.messages import Count, Identity, PushId, SyncNote
from ..._protocol.settings import Settings
from .records import Amount, Owner, Stored

# Whether rounds wait for a node. Connecting or contributing makes any node a member again.
#   member   they do. With `num_nodes` every id begins as one; under "all", none does
#   left     it has said that they need not
#   lost     its connection dropped, and it did not come back within `lost_after`
#   guest    rounds wait for nobody by name, or have gone on without this lost node
Standing: TypeAlias = Literal["member", "left", "lost", "guest"]
# "expected" is a node that an outage of the server has cut off, and that may not have noticed yet.
Link: TypeAlias = Literal["connected", "expected", "disconnected"]

# Jobs whose workers take a new id each time would otherwise grow the table for ever. It keeps this
# many of the nodes that have gone, by whether they ever contributed.
KEPT = {False: 1024, True: 65536}


class Worker(Stored):
    """One node id. Its `standing` and `dropped_at` are set through `Members.place`."""

    standing: Standing = "guest"
    link: Link = "disconnected"
    dropped_at: Amount | None = None  # when its `lost_after` begins, unless it has returned
    owner: Owner | None = None
    reserved: tuple[Identity, Amount] | None = None  # for which client, and since when
    last_seen: Amount = 0.0

    weight: Amount = 1.0
    updates: Count = 0  # its accepted contributions
    refused: Count = 0
    last_refusal: str | None = None  # why its latest contribution was refused, if it was

    # Of its last accepted contribution
    last_push: PushId | None = None
    last_update: Amount | None = None
    interval: Amount = 0.0  # the seconds that it took over it
    target_version: Count = 0  # the version that holds or will hold it
    last_staleness: Count | None = None
    last_sync: SyncNote | None = None
    # Error feedback needs these two: a compressed push's weight and its round's, once that has
    # closed, and how many compressed pushes in a row its client has made.
    last_weights: tuple[Amount, Amount] | None = None
    compressed_pushes: Count = 0

    def is_expected_back(self, now: float) -> bool:
        return self.link == "expected" and self.dropped_at is not None and now < self.dropped_at


class Members:
    """The rows, indexed so that no question of a round's needs to visit them all.

    Every method that changes it may be repeated without further effect.

    Attributes:
        joined: The standing of a node that has just connected or contributed.
        deadlines: By member whose connection has dropped, when it will count as lost.
        crowded_at: The number of rows at which to look for some to forget.
    """

    def __init__(self, settings: Settings, rows: dict[int, Worker]) -> None:
        """The rows may come from a server with other settings, and so with other members."""
        self.by_id = rows
        self.num_nodes = count = settings.num_nodes
        self.elastic = count is None and settings.quorum is None
        self.joined: Standing = "member" if count or self.elastic else "guest"
        self.deadlines: dict[int, float] = {}
        self.crowded_at = math.inf if count else 2 * KEPT[False]
        self._lost_after = settings.lost_after
        self._by_standing: dict[Standing, set[int]] = {
            "member": set(),
            "left": set(),
            "lost": set(),
        }
        self.lost = self._by_standing["lost"]
        for node, worker in rows.items():
            standing = worker.standing
            if (count and node >= count) or (self.joined == "guest" and standing != "left"):
                standing = "guest"
            elif standing == "guest" and (count or worker.link != "disconnected"):
                standing = "member"
            self.place(node, standing, worker.dropped_at)

    def row(self, node: int) -> Worker:
        """A node's row, created if need be."""
        return self.by_id.get(node) or self.by_id.setdefault(
            node, Worker("member" if self.num_nodes else "guest")
        )

    def place(self, node: int, standing: Standing, dropped_at: float | None = None) -> None:
        worker = self.row(node)
        for name, nodes in self._by_standing.items():
            (nodes.add if name == standing else nodes.discard)(node)
        if standing == "member" and dropped_at is not None:
            self.deadlines[node] = dropped_at + self._lost_after
        else:
            self.deadlines.pop(node, None)
        worker.standing, worker.dropped_at = standing, dropped_at

    def forget(self, nodes: list[int]) -> None:
        for node in nodes:
            self.place(node, "guest")
            del self.by_id[node]
        if not self.num_nodes:
            self.crowded_at = len(self.by_id) + max(len(self.by_id) // 4, KEPT[False])

    def standing(self, node: int) -> Standing:
        if (worker := self.by_id.get(node)) is not None:
            return worker.standing
        return "member" if self.num_nodes else "guest"

    def count(self) -> int:
        if self.num_nodes is None:
            return len(self._by_standing["member"])
        return self.num_nodes - len(self._by_standing["left"]) - len(self.lost)

    def ids(self) -> Iterable[int]:
        if self.num_nodes is None:
            return self._by_standing["member"]
        left = self._by_standing["left"]
        return (n for n in range(self.num_nodes) if n not in left and n not in self.lost)

    def connected(self) -> int:
        return sum(worker.link == "connected" for worker in self.by_id.values())

    def last_pushes(self) -> dict[int, PushId]:
        return {node: each.last_push for node, each in self.by_id.items() if each.last_push}

    def owned_by(self, node: int | None, client: bytes) -> Owner | None:
        """A node's owner, if that is this client: no newer one has taken the id over."""
        worker = None if node is None else self.by_id.get(node)
        return worker.owner if worker and worker.owner and worker.owner[0] == client else None
