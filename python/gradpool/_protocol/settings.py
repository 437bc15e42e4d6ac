"""A server's settings: checked once, and available as plain data for clients."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import msgspec

from .._base import checks
from .._base.wording import listed, quoted
from .._update import optimizers
from .._update.optimizers import Optimizers, PlainOptimizer
from .strategy import Averaging, AveragingStrategy


@dataclasses.dataclass(frozen=True)
class Staleness:
    """What to do with a contribution computed `s` versions ago.

    It is damped by `factor ** s / (1 + s) ** exponent`, and refused if `s` is above `limit`.
    FedBuff's exponent is 0.5. Adam and its kin largely normalise damping away.
    """

    limit: int | None = None
    factor: float = 1.0
    exponent: float = dataclasses.field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        if self.limit is not None:
            object.__setattr__(self, "limit", checks.integer("the staleness limit", self.limit))
        factor = checks.number("the staleness factor", self.factor, at_most=1)
        object.__setattr__(self, "factor", factor)
        object.__setattr__(self, "exponent", checks.number("the staleness exponent", self.exponent))


def damps(policy: Staleness) -> bool:
    return policy.factor < 1 or policy.exponent > 0


@functools.lru_cache
def default_damping(servers: Staleness, limit: int | None = None) -> Staleness:
    """For an asynchronous worker that has chosen none: its server's, or else 1 / (1 + s).

    Undamped, momentum diverges. Among n equal workers that default is 1 / n, so their n steps add
    up to one synchronous step.
    """
    return Staleness(limit, servers.factor, exponent=servers.exponent if damps(servers) else 1)


class PlainSettings(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """`Settings` in a message or a file."""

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
    staleness_exponent: float = 0.0
    repeats: bool = False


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
    repeats: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, _checked(name, value))
        if self.optimizer is not None and self.averaging.optimizer is not None:
            raise ValueError(
                f"{self.strategy} is itself an optimizer; give optimizer= with weighted() or "
                "arithmetic()"
            )
        if self.averaging.replaces_mean and not self.deterministic:
            raise ValueError(
                f"{self.strategy} needs deterministic=True, since it must see all of a round's "
                "contributions at once"
            )
        one_by_one = self.quorum == 1 and self.num_nodes != 1  # a trial run may have one worker
        if self.averaging.sorts and one_by_one:
            raise ValueError(
                f"{self.strategy} has no effect on rounds of one contribution; set num_nodes or "
                "expected_updates_per_round"
            )
        if self.repeats and one_by_one:
            raise ValueError(
                "repeats has no effect on rounds of one contribution; set "
                "expected_updates_per_round to the size of the buffer"
            )
        if self.num_nodes and self.quorum and self.quorum > self.num_nodes and not self.repeats:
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
    def averaging(self) -> Averaging:
        return Averaging(self.strategy)

    @property
    def quorum(self) -> int | None:
        """How many contributions close a round; None when it takes all the members."""
        if self.expected_updates_per_round == "all":
            return None
        return self.expected_updates_per_round or self.num_nodes or 1

    @property
    def has_no_quorum(self) -> bool:
        """Whether the quorum is 1 only because none was given."""
        return self.expected_updates_per_round is None and self.num_nodes is None

    @property
    def takes_lone_steps(self) -> bool:
        """Whether a push is answered without waiting for other workers."""
        return self.quorum == 1 or self.repeats

    def check_node(self, node: object, name: str = "node_id") -> int:
        last = checks.LARGEST_ID if self.num_nodes is None else self.num_nodes - 1
        return checks.integer(name, node, at_most=last)

    def unused(self) -> str | None:
        """A warning about a setting that has no effect beside the others, if there is one."""
        if self.quorum == 1:
            for name in ("round_timeout", "min_updates_per_round"):
                if getattr(self, name) is not None:
                    return (
                        f"{name} has no effect, since every contribution closes a round of its "
                        "own; set num_nodes or expected_updates_per_round"
                    )
        short = self.quorum and (self.min_updates_per_round or self.quorum) < self.quorum
        if short and not self.num_nodes and self.round_timeout is None:
            return (
                "min_updates_per_round has no effect, since nothing closes a round short; set "
                "round_timeout or num_nodes"
            )
        return None

    def unused_by(self, kind: str) -> str | None:
        """A warning about a setting that rounds of this `Kind` ignore, if there is one."""
        if kind == "gradient" and self.averaging.kind in ("arithmetic", "momentum", "ema"):
            return (
                f"the server's strategy, {self.strategy}, has no effect on rounds of gradients; "
                "use submit_update(), or leave the strategy out and give an optimizer"
            )
        if kind == "parameter" and self.clip_grad_norm is not None and self.optimizer is None:
            return (
                "the server's clip_grad_norm has no effect on rounds of parameters without an "
                "optimizer; give it optimizer=gp.optim.SGD(1.0) to clip the model's change"
            )
        return None

    def unshardable(self) -> str | None:
        """The server rule, if any, that cannot be applied to a part of a model."""
        if self.averaging.kind == "custom":
            return "a custom rule, which would see only a part of the model"
        return (
            "repeats, with which each would fill its rounds differently" if self.repeats else None
        )

    def summary(self) -> dict[str, Any]:
        """The settings as JSON values of bounded size, for people to read."""
        values = msgspec.structs.asdict(self.plain())
        del values["staleness_exponent"]
        optimizers = self.optimizer.values() if isinstance(self.optimizer, Mapping) else None
        if optimizers is not None:
            values["optimizer"] = f"by tensor: {listed(dict.fromkeys(optimizers))}"
        elif self.optimizer is not None:
            values["optimizer"] = repr(self.optimizer)
        values["strategy"] = str(self.averaging)
        values["staleness"] = dataclasses.asdict(self.staleness)
        values["expected_updates_per_round"] = self.quorum or "all"
        return values

    def plain(self) -> PlainSettings:
        values = dict(vars(self))
        values["strategy"] = self.averaging.kind, self.averaging.rate
        values["staleness"] = self.staleness.limit, self.staleness.factor
        values["staleness_exponent"] = self.staleness.exponent
        values["lost_after"] = None if self.lost_after == math.inf else self.lost_after
        values["optimizer"] = _each_optimizer(self.optimizer, PlainOptimizer.of)
        return PlainSettings(**values)

    @classmethod
    def from_plain(cls, plain: PlainSettings) -> Self:
        values = msgspec.structs.asdict(plain)
        values["strategy"] = AveragingStrategy(*plain.strategy)
        values["staleness"] = Staleness(*plain.staleness, exponent=values.pop("staleness_exponent"))
        values["optimizer"] = _each_optimizer(plain.optimizer, PlainOptimizer.build)
        return cls(**values)


def _each_optimizer(optimizer: Any, convert: Callable[[Any], Any]) -> Any:
    """Converts an `optimizer` setting: None, one optimizer, or one for each tensor."""
    if isinstance(optimizer, Mapping):
        return {name: convert(each) for name, each in optimizer.items()}
    return None if optimizer is None else convert(optimizer)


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
        case "deterministic" | "check_finite" | "repeats":
            return checks.flag(name, value)
    return value
