"""A server's settings: checked once, and available as plain data for clients and checkpoints."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal, Self

import msgspec

from .. import optim
from .._base import checks
from .._base.wording import quoted
from .._update import optimizers
from .._update.optimizers import Optimizers, PlainOptimizer


@dataclasses.dataclass(frozen=True)
class Staleness:
    """What to do with a contribution computed `s` versions ago.

    It is damped by `factor ** s`, and refused if `s` is above `limit`. Adam and its kin largely
    normalise damping away.
    """

    limit: int | None = None
    factor: float = 1.0

    def __post_init__(self) -> None:
        if self.limit is not None:
            object.__setattr__(self, "limit", checks.integer("the staleness limit", self.limit))
        factor = checks.number("the staleness factor", self.factor, at_most=1)
        object.__setattr__(self, "factor", factor)


@dataclasses.dataclass(frozen=True, repr=False)
class AveragingStrategy:
    """How a round of parameters, with weighted mean m, moves the model G. Use a class method."""

    _kind: str
    _rate: float = 0.0

    def __post_init__(self) -> None:
        if self._kind not in ("weighted", "arithmetic", "momentum", "ema"):
            raise ValueError(f"unknown averaging strategy {quoted(self._kind)}")
        name = "momentum's beta" if self._kind == "momentum" else "ema's decay"
        object.__setattr__(self, "_rate", checks.number(name, self._rate, at_most=1))
        if self._kind == "momentum" and self._rate == 1:
            raise ValueError(f"{name} must be below 1")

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

    @property
    def _optimizer(self) -> optim.SGD | None:
        """The optimizer that this strategy is shorthand for."""
        if self._kind == "momentum":
            return optim.SGD(1, momentum=self._rate)
        return optim.SGD(1 - self._rate) if self._kind == "ema" else None

    def __repr__(self) -> str:
        return f"AveragingStrategy.{self._kind}({self._rate if self._optimizer else ''})"


class PlainSettings(msgspec.Struct):
    """`Settings` in a message or a checkpoint."""

    strategy: tuple[str, float]
    num_nodes: int | None
    expected_updates_per_round: int | Literal["all"] | None
    optimizer: PlainOptimizer | dict[str, PlainOptimizer] | None
    clip_grad_norm: float | None
    staleness: tuple[int | None, float]
    min_updates_per_round: int | None
    round_timeout: float | None
    lost_after: float | None
    deterministic: bool
    check_finite: bool


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of `ParameterServer`."""

    strategy: AveragingStrategy
    num_nodes: int | None
    expected_updates_per_round: int | Literal["all"] | None
    optimizer: Optimizers | None
    clip_grad_norm: float | None
    staleness: Staleness
    min_updates_per_round: int | None
    round_timeout: float | None
    lost_after: float
    deterministic: bool
    check_finite: bool

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, _checked(name, value))
        if self.optimizer is not None and self.strategy._optimizer is not None:
            raise ValueError(
                f"{self.strategy} is itself an optimizer; give optimizer= with weighted() or "
                "arithmetic()"
            )
        if self.num_nodes and self.quorum and self.quorum > self.num_nodes:
            raise ValueError(
                f"expected_updates_per_round is {self.quorum}, more than num_nodes "
                f"({self.num_nodes}), so no round could close"
            )
        largest = self.quorum or self.num_nodes
        if largest and self.min_updates_per_round and self.min_updates_per_round > largest:
            raise ValueError(
                f"min_updates_per_round is {self.min_updates_per_round}, more than the {largest} "
                "contributions of a full round"
            )

    @property
    def quorum(self) -> int | None:
        """How many contributions close a round; None when it takes all the members."""
        if self.expected_updates_per_round == "all":
            return None
        return self.expected_updates_per_round or self.num_nodes or 1

    def check_node(self, node: object, name: str = "node_id") -> int:
        last = checks.LARGEST_ID if self.num_nodes is None else self.num_nodes - 1
        return checks.integer(name, node, at_most=last)

    def plain(self) -> PlainSettings:
        values = dict(vars(self))
        values["strategy"] = dataclasses.astuple(self.strategy)
        values["staleness"] = dataclasses.astuple(self.staleness)
        values["lost_after"] = None if self.lost_after == math.inf else self.lost_after
        if isinstance(self.optimizer, Mapping):
            values["optimizer"] = {k: PlainOptimizer.of(v) for k, v in self.optimizer.items()}
        elif self.optimizer is not None:
            values["optimizer"] = PlainOptimizer.of(self.optimizer)
        return PlainSettings(**values)

    @classmethod
    def from_plain(cls, plain: PlainSettings) -> Self:
        values = msgspec.structs.asdict(plain)
        values["strategy"] = AveragingStrategy(*plain.strategy)
        values["staleness"] = Staleness(*plain.staleness)
        if isinstance(plain.optimizer, dict):
            values["optimizer"] = {name: each.build() for name, each in plain.optimizer.items()}
        elif plain.optimizer is not None:
            values["optimizer"] = plain.optimizer.build()
        return cls(**values)


def check_staleness(staleness: object) -> Staleness:
    if not isinstance(staleness, Staleness):
        raise TypeError(f"staleness must be a gp.Staleness(limit, factor), not {quoted(staleness)}")
    return staleness


def check_clip(norm: object) -> float | None:
    """A `clip_grad_norm` argument."""
    return None if norm in (None, math.inf) else checks.number("clip_grad_norm", norm, above=0)


def _checked(name: str, value: object) -> object:
    match name:
        case "strategy" if not isinstance(value, AveragingStrategy):
            raise TypeError(
                "strategy must be an AveragingStrategy, such as gp.AveragingStrategy.weighted(), "
                f"not {quoted(value)}"
            )
        case "expected_updates_per_round" if isinstance(value, str):
            if value != "all":
                raise ValueError(f"{name} must be a number or 'all', not {quoted(value)}")
        case "num_nodes" | "expected_updates_per_round" | "min_updates_per_round":
            return None if value is None else checks.integer(name, value, at_least=1)
        case "optimizer":
            return None if value is None else optimizers.checked(value)
        case "clip_grad_norm":
            return check_clip(value)
        case "staleness":
            return Staleness() if value is None else check_staleness(value)
        case "round_timeout":
            return None if value in (None, math.inf) else checks.number(name, value, above=0)
        case "lost_after":
            return math.inf if value in (None, math.inf) else checks.number(name, value)
        case "deterministic" | "check_finite":
            return checks.flag(name, value)
    return value
