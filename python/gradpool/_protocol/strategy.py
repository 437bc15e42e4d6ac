"""`AveragingStrategy`: how a round's contributions are combined into one."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Self, TypeAlias

from .. import optim
from .._base import checks
from .._base.wording import quoted
from .._tensors.arrays import Array, ModelLike

_PLAIN = ("weighted", "arithmetic", "median", "custom")
# The strategies that take a number: what errors call it, and the value that it must stay below.
_RATES = {
    "momentum": ("momentum's beta", 1.0),
    "ema": ("ema's decay", None),
    "trimmed_mean": ("trimmed_mean's fraction", 0.5),
}


@dataclasses.dataclass(frozen=True)
class RuleInput:
    """One contribution, as a custom rule sees it."""

    node_id: int
    weight: float
    staleness: int
    damping: float
    """What the server's `Staleness` gives for it. Applying it is left to the rule."""
    tensors: Mapping[str, Array]
    """Read-only views, valid until the rule returns. Gradients that were not sent are missing."""


Rule: TypeAlias = Callable[[list[RuleInput]], ModelLike]


@dataclasses.dataclass(frozen=True, repr=False)
class AveragingStrategy:
    """How a round's contributions are combined. Use a class method.

    Below, G is the model and m the weighted mean of a round of parameters. `median`,
    `trimmed_mean` and `custom` replace the weighted mean in rounds of gradients too.
    """

    _kind: str
    _rate: float = 0.0
    _rule: Rule | None = None  # of "custom", but only in the server's own process

    def __post_init__(self) -> None:
        if self._kind not in (*_PLAIN, *_RATES):
            raise ValueError(f"unknown averaging strategy {quoted(self._kind)}")
        name, bound = _RATES.get(self._kind, ("the rate", None))
        object.__setattr__(self, "_rate", checks.number(name, self._rate, at_most=bound or 1))
        if self._rate == bound:
            raise ValueError(f"{name} must be below {bound:g}")

    @classmethod
    def weighted(cls) -> Self:
        """G = m. FedAvg, when the weights are sample counts."""
        return cls("weighted")

    @classmethod
    def arithmetic(cls) -> Self:
        """G = m, with every weight taken as 1."""
        return cls("arithmetic")

    @classmethod
    def momentum(cls, beta: float) -> Self:
        """v = beta * v + (G - m), then G = G - v. FedAvgM (Hsu, Qi and Brown, 2019)."""
        return cls("momentum", beta)

    @classmethod
    def ema(cls, decay: float) -> Self:
        """G = decay * G + (1 - decay) * m."""
        return cls("ema", decay)

    @classmethod
    def median(cls) -> Self:
        """Each element's median, or the mean of the middle two. Weights are ignored."""
        return cls("median")

    @classmethod
    def trimmed_mean(cls, fraction: float) -> Self:
        """Each element's mean, less its int(fraction * n) lowest values and as many highest.

        Weights are ignored (Yin and others, 2018).
        """
        return cls("trimmed_mean", fraction)

    @classmethod
    def custom(cls, rule: Rule) -> Self:
        """`rule(contributions)` returns the combined model.

        The contributions come in node order. Each has `node_id`, `weight`, `staleness`, `damping`
        and `tensors`, which are read-only views: copy those that must outlive the call.
        """
        if not callable(rule):
            raise TypeError(f"a custom rule must be a function, not {quoted(rule)}")
        return cls("custom", 0.0, rule)

    def __repr__(self) -> str:
        argument = self._rate if self._kind in _RATES else "rule" if self._kind == "custom" else ""
        return f"AveragingStrategy.{self._kind}({argument})"


class Averaging:
    """What a strategy means, for the code that carries it out."""

    def __init__(self, strategy: AveragingStrategy) -> None:
        self.kind = kind = strategy._kind
        self.rate = rate = strategy._rate
        self.rule = strategy._rule
        # The fraction of each element's values that is dropped at either end, for those that sort.
        self.trim = {"median": 0.5, "trimmed_mean": rate}.get(kind)
        self.sorts = self.trim is not None
        self.replaces_mean = self.sorts or kind == "custom"
        self.optimizer: optim.SGD | None = None  # the one that this strategy is shorthand for
        if kind == "momentum":
            self.optimizer = optim.SGD(1, momentum=rate)
        elif kind == "ema":
            self.optimizer = optim.SGD(1 - rate)

    def __str__(self) -> str:
        """As `gradpool serve --strategy` spells it."""
        return self.kind.replace("_", "-") + (f":{self.rate:g}" if self.kind in _RATES else "")
