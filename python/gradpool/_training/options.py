"""The arguments of a `DistributedOptimizer` that its job needs, and their checks."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, TypeAlias

from .._base.wording import quoted
from .._client.remote_model import ServerOrClient
from .._client.user_warnings import warn
from .._protocol.pulse import Meter
from .._protocol.settings import Staleness, check_clip, check_staleness
from .._tensors.compression import Compression, push_encoding
from .reducers.compressed import KINDS
from .reducers.residuals import Residuals
from .strategies.choice import SERVER_STRATEGIES, GradientSyncStrategy, choose

BufferSync: TypeAlias = Literal["auto", "mean", "first", "local"]
Average: TypeAlias = Literal["backward", "step"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The wrappers' arguments of the same names. `elastic` is whether that one was given.

    The `meter`, and the `residuals` of compression under a collective strategy, are the wrapper's
    for life, through every generation of an elastic job.
    """

    strategy: GradientSyncStrategy | str
    server: ServerOrClient | None
    clip_grad_norm: float | None
    staleness: Staleness | None
    compression: Compression
    elastic: bool
    buffer_sync: BufferSync = "auto"
    average: Average = "step"
    overlap: bool | None = None
    meter: Meter = dataclasses.field(default_factory=Meter)
    residuals: Residuals = dataclasses.field(default_factory=Residuals)

    @property
    def uses_server(self) -> bool:
        return self.strategy in SERVER_STRATEGIES

    @property
    def hierarchical(self) -> bool:
        return self.strategy is GradientSyncStrategy.HIERARCHICAL

    def checked(self, hosts: Sequence[str]) -> "Options":
        """These options, with the strategy that they mean for ranks on `hosts`."""
        strategy = choose(self.strategy, hosts, self.server is not None)
        if self.staleness is not None:
            check_staleness(self.staleness)
        push_encoding(self.compression)
        check_buffer_sync(self.buffer_sync)
        if not isinstance(self.average, str) or self.average not in ("backward", "step"):
            raise ValueError(f"average must be 'backward' or 'step', not {quoted(self.average)}")
        if strategy not in SERVER_STRATEGIES:
            for name in ("server", "staleness"):
                if getattr(self, name) is not None:
                    raise ValueError(
                        f"{name}= does not apply to the {strategy.value} strategy, only to "
                        "parameter_server and asynchronous"
                    )
            if self.compression is not None and self.compression not in KINDS:
                raise ValueError(
                    f"compression= does not apply to the {strategy.value} strategy if it is "
                    f"{quoted(self.compression)}; use 'bf16', 'int8', 'int4' or a server strategy"
                )
        if strategy is GradientSyncStrategy.PARAMETER_SERVER and self.staleness is not None:
            warn(
                "staleness= has no effect under the parameter_server strategy, where no gradient "
                "is ever late; leave it out, or use the asynchronous strategy"
            )
        clip = check_clip(self.clip_grad_norm)
        return dataclasses.replace(self, strategy=strategy, clip_grad_norm=clip)

    def summary(self) -> str:
        """What the ranks must have in common."""
        server = "no server" if self.server is None else "a server"
        overlap = None if self.overlap is None else bool(self.overlap)
        collective = f"overlap={overlap}, compression={self.compression!r}, "
        return (
            f"{'' if self.uses_server else collective}"
            f"strategy {GradientSyncStrategy(self.strategy).value}, "
            f"buffer_sync={self.buffer_sync!r}, average={self.average!r}, "
            f"clip_grad_norm={self.clip_grad_norm} and {server}"
        )


def check_buffer_sync(rule: object) -> None:
    if not isinstance(rule, str) or rule not in ("auto", "mean", "first", "local"):
        raise ValueError(
            f"buffer_sync must be 'auto', 'mean', 'first' or 'local', not {quoted(rule)}"
        )
