"""A worker's count of its steps."""

from collections.abc import Mapping
from typing import Any


class Position:
    """Where a worker is in the job, and what it has not sent.

    Attributes:
        turn: The fragment whose turn it is.
        into_turn: The steps since that turn began.
        covered, weights: By fragment, the steps since its last push, and the sum of their weights.
        weighted: Whether steps are given weights; None before the first.
    """

    def __init__(self, fragments: int) -> None:
        self.steps = self.turn = self.into_turn = 0
        self.covered, self.weights = [0] * fragments, [0.0] * fragments
        self.weighted: bool | None = None
        self.report: Mapping[str, Any] = {}

    def count_step(self, weight: float | None, report: Mapping[str, Any] | None) -> None:
        self.report = self.report if report is None else report
        self.weighted = weight is not None
        self.steps, self.into_turn = self.steps + 1, self.into_turn + 1
        self.covered = [steps + 1 for steps in self.covered]
        if weight:
            self.weights = [total + weight for total in self.weights]

    def begin_cycle(self, turn: int) -> None:
        self.turn, self.into_turn = turn, 0
        self.covered, self.weights = [0] * len(self.covered), [0.0] * len(self.covered)
