"""Who belongs, who has contributed and when a round closes: a state machine without I/O."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Generic, TypeVar

from .._base.wording import listed
from .._protocol.settings import Settings
from ..errors import GradpoolError, TimeoutError, WorkerLostError

_Contribution = TypeVar("_Contribution")
_MOST_NAMED = 65536


class Rounds(Generic[_Contribution]):
    """The open round and its members. Its owner calls `close` whenever `complete` says so.

    Not thread-safe. Every method that changes it may be repeated without further effect.
    """

    def __init__(self, settings: Settings, version: int = 0) -> None:
        self.version = version
        # The open round's contributions, by node and then by that node's count of contributions.
        self.pending: dict[tuple[int, int], _Contribution] = {}
        self.contributors: set[int] = set()
        self.excused: set[int] = set()  # members that the open round does not wait for
        self._expires = math.inf
        # With num_nodes, the members are the ids that have neither left nor been lost. In elastic
        # training they are listed. Otherwise there are none.
        self._listed: set[int] = set()
        self.left: set[int] = set()
        self.lost: set[int] = set()
        self._doomed: dict[int, float] = {}  # dropped members, and when each will count as lost
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        """Sets the rule on which rounds close. Not for use while one is open."""
        self._num_nodes = settings.num_nodes
        self._quorum = settings.quorum
        self._elastic = self._num_nodes is None and self._quorum is None
        self._minimum = settings.min_updates_per_round
        # The fewest contributions that may close a round after a loss or the timeout.
        self._floor = self._minimum or self._quorum or 1
        self.timeout = settings.round_timeout or math.inf
        self._lost_after = settings.lost_after
        self._repeats = settings.repeats

    def is_member(self, node: int) -> bool:
        if self._num_nodes is None:
            return node in self._listed
        return node not in self.left and node not in self.lost

    def join(self, node: int) -> None:
        """The node connected or contributed."""
        if self._elastic:
            self._listed.add(node)
        self.left.discard(node)
        self.lost.discard(node)
        self._doomed.pop(node, None)

    def leave(self, node: int) -> None:
        self._remove(node)
        self.lost.discard(node)
        if self._num_nodes is not None:
            self.left.add(node)

    def drop(self, node: int, now: float, *, again: bool = False) -> None:
        """The node's last connection was found dropped. `again` replaces an earlier time."""
        if self.is_member(node) and (again or node not in self._doomed):
            self._doomed[node] = now + self._lost_after

    def restart_timeout(self, now: float) -> None:
        """Gives the open round its `round_timeout` anew."""
        if self.pending:
            self._expires = now + self.timeout

    def overdue(self, now: float) -> list[int]:
        """The dropped members that have not come back in time."""
        return [node for node, deadline in self._doomed.items() if deadline <= now]

    def lose(self, node: int) -> None:
        self.lost.add(node)
        self._remove(node)

    def next_deadline(self, now: float) -> float:
        """When the passing of time alone may next change something."""
        expiry = self._expires if self._expires > now else math.inf
        return min(expiry, *self._doomed.values()) if self._doomed else expiry

    def add(self, node: int, contribution: _Contribution, now: float, number: int = 0) -> None:
        """`number` tells apart, and orders, one node's several contributions to a round."""
        if not self.pending:
            self._expires = now + self.timeout
        self.join(node)
        self.excused.discard(node)
        self.contributors.add(node)
        self.pending[node, number] = contribution

    def complete(self, now: float, newcomer: int | None = None) -> bool:
        """Whether the round should close, or would once `newcomer` contributed."""
        count = len(self.pending) + (newcomer is not None)
        if self.excused:
            count += len(self.excused - {newcomer})
        if self._quorum and count >= self._quorum:
            return True
        if count < (self._minimum or 1):
            return False
        if count >= self._floor and now >= self._expires:
            return True
        if not self._everyone_in(count, newcomer):
            return False
        return count >= self._floor or all(node == newcomer for node in self._missed())

    def close(self, version: int) -> None:
        """The open round has become `version`."""
        self.version = version
        self.pending, self.contributors, self.excused = {}, set(), set()
        self._expires = math.inf
        if self._elastic:
            self.lost.clear()  # the round went on without them

    def waiting_for(self) -> list[int]:
        """The members that have not contributed, and the lost nodes that block the round."""
        blocking = self._missed() if self._blocked_by_loss() else []
        return sorted([*islice(self._outstanding(), _MOST_NAMED), *blocking])

    def obstacle(self, now: float, waiting_since: float) -> GradpoolError | None:
        """The error for a caller who waits on a round that a loss or the timeout blocks."""
        if self._blocked_by_loss():
            missed = self._missed()
            return WorkerLostError(
                f"round {self.version + 1} needs {self._floor} contributions and cannot get them: "
                f"lost {_nodes(missed)}; it stays open for their return",
                missed,
            )
        # One who begins waiting on an expired round gives it the same time again.
        if now >= self._expires and (
            waiting_since < self._expires or now >= waiting_since + self.timeout
        ):
            return TimeoutError(f"round_timeout of {self.timeout:g} s passed: {self.describe()}")
        return None

    def describe(self) -> str:
        text = f"round {self.version + 1} has {len(self.pending)} contributions"
        missing = self.waiting_for()
        return f"{text} and waits for {_nodes(missing) if missing else 'more'}"

    def _remove(self, node: int) -> None:
        self._listed.discard(node)
        self._doomed.pop(node, None)

    def _outstanding(self) -> Iterator[int]:
        ids = self._listed if self._num_nodes is None else range(self._num_nodes)
        done = self.contributors | self.excused if self.excused else self.contributors
        return (node for node in ids if node not in done and self.is_member(node))

    def _members(self) -> int:
        if self._num_nodes is None:
            return len(self._listed)
        return self._num_nodes - len(self.left) - len(self.lost)

    def _everyone_in(self, count: int, newcomer: int | None) -> bool:
        if self._num_nodes is None and not self._elastic:
            return False
        if self._repeats and self._quorum:  # any member can fill the round alone
            return newcomer is None and not self._members()
        return count >= self._members() and all(node == newcomer for node in self._outstanding())

    def _missed(self) -> list[int]:
        return sorted(self.lost - self.contributors)

    def _blocked_by_loss(self) -> bool:
        if not self.lost or (self._elastic and self._minimum is None) or not self._missed():
            return False
        if self._repeats and self._members():
            return False
        departed = sum(not self.is_member(node) for node, _ in self.pending)
        return self._members() + departed < self._floor


def _nodes(ids: list[int]) -> str:
    return f"worker{'s' if len(ids) > 1 else ''} {listed(ids)}"
