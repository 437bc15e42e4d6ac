"""The open round: who has contributed, whom it waits for, and when it closes."""

import math
from collections.abc import Iterator
from itertools import islice

from ..._base.wording import listed
from ..._protocol.settings import Settings
from ...errors import GradpoolError, TimeoutError, WorkerLostError
from .members import Members
from .payloads import Push

_MOST_NAMED = 65536


class Rounds:
    """A round closes when it has its quorum, or every member's contribution.

    With `min_updates_per_round` it also closes short, after a loss or the timeout. Every method
    that changes it may be repeated without further effect.
    """

    def __init__(self, settings: Settings, members: Members, version: int) -> None:
        self.version = version  # that the open round steps from
        # By node and then by `Contribution.number`, in the order in which they came.
        self.pending: dict[tuple[int, int], Push] = {}
        self.contributors: set[int] = set()
        self.excused: set[int] = set()
        self._expires = math.inf
        self.configure(settings, members)

    def configure(self, settings: Settings, members: Members) -> None:
        """Sets the rule on which rounds close. Not for use while one is open."""
        self._members = members
        self.quorum = settings.quorum
        self.timeout = settings.round_timeout or math.inf
        self._minimum = settings.min_updates_per_round
        # The fewest contributions that may close a round after a loss or the timeout.
        self._floor = self._minimum or self.quorum or 1
        self._repeats = settings.repeats

    def add(self, push: Push, now: float) -> None:
        new = push[0]
        if not self.pending:
            self._expires = now + self.timeout
        self.excused.discard(new.node)
        self.contributors.add(new.node)
        self.pending[new.node, new.number] = push

    def withdraw(self, node: int) -> None:
        """Takes out a node's contributions. If that leaves none, the round has not begun."""
        self.pending = {key: push for key, push in self.pending.items() if key[0] != node}
        self.contributors.discard(node)
        if not self.pending:
            self.excused, self._expires = set(), math.inf

    def close(self, version: int) -> None:
        """The open round has become `version`."""
        self.version = version
        self.pending, self.contributors, self.excused = {}, set(), set()
        self._expires = math.inf
        members = self._members
        if members.lost and members.elastic:  # the round went on without them
            for node in list(members.lost):
                members.place(node, "guest", members.by_id[node].dropped_at)

    def restart_timeout(self, now: float) -> None:
        """Gives the open round its `round_timeout` anew."""
        if self.pending:
            self._expires = now + self.timeout

    def in_order(self, last: Push | None) -> list[Push]:
        """The open round's pushes and one more, by node, so that arrival order changes no bit."""
        pushes = self.pending
        if last is not None:
            if not pushes:
                return [last]
            pushes = pushes | {(last[0].node, last[0].number): last}
        return list(map(pushes.__getitem__, sorted(pushes)))

    def complete(self, now: float, newcomer: int | None = None) -> bool:
        """Whether the round should close, or would once `newcomer` contributed."""
        count = len(self.pending) + (newcomer is not None)
        if self.excused:
            count += len(self.excused - {newcomer})
        if self.quorum and count >= self.quorum:
            return True
        if count < (self._minimum or 1):
            return False
        if count >= self._floor and now >= self._expires:
            return True
        if not self._everyone_in(count, newcomer):
            return False
        return count >= self._floor or all(node == newcomer for node in self._missed())

    def next_deadline(self, now: float) -> float:
        """When the passing of time alone may next change something."""
        expiry = self._expires if self._expires > now else math.inf
        return min([expiry, *self._members.deadlines.values()])

    def waiting_for(self) -> list[int]:
        """The members that have not contributed, and the lost nodes that block the round."""
        blocking = self._missed() if self._blocked_by_loss() else []
        return sorted([*islice(self._outstanding(), _MOST_NAMED), *blocking])

    def can_spare(self, node: int | None) -> bool:
        """Whether rounds that would wait for a node, were it to connect, may go on without it."""
        if self._members.num_nodes is None:
            return self.quorum is None
        standing = None if node is None else self._members.standing(node)
        return standing == "left" or (standing == "lost" and self._minimum is not None)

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

    def _outstanding(self) -> Iterator[int]:
        done = self.contributors | self.excused if self.excused else self.contributors
        return (node for node in self._members.ids() if node not in done)

    def _everyone_in(self, count: int, newcomer: int | None) -> bool:
        members = self._members
        if members.joined != "member":
            return False
        if self._repeats and self.quorum:  # any member can fill the round alone
            return newcomer is None and not members.count()
        return count >= members.count() and all(node == newcomer for node in self._outstanding())

    def _missed(self) -> list[int]:
        return sorted(self._members.lost - self.contributors)

    def _blocked_by_loss(self) -> bool:
        members = self._members
        if not members.lost or (members.elastic and self._minimum is None) or not self._missed():
            return False
        if self._repeats and members.count():
            return False
        departed = sum(members.standing(node) != "member" for node, _ in self.pending)
        return members.count() + departed < self._floor


def _nodes(ids: list[int]) -> str:
    return f"worker{'s' if len(ids) > 1 else ''} {listed(ids)}"
