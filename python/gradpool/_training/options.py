"""The settings of a `DistributedOptimizer` that its strategy needs."""

import dataclasses
from typing import Literal, TypeAlias

from .._base.wording import quoted
from .._protocol.settings import Staleness
from .._tensors.compression import Compression
from .server_access import ServerOrClient

BufferSync: TypeAlias = Literal["auto", "mean", "first", "local"]
Average: TypeAlias = Literal["backward", "step"]


@dataclasses.dataclass(frozen=True)
class StrategyOptions:
    """The wrappers' arguments of the same names, and whether the strategy is the hierarchical."""

    server: ServerOrClient | None
    clip_grad_norm: float | None
    staleness: Staleness | None
    compression: Compression
    buffer_sync: BufferSync = "auto"
    average: Average = "step"
    elastic: bool = False
    hierarchical: bool = False


def check_buffer_sync(rule: object) -> None:
    if not isinstance(rule, str) or rule not in ("auto", "mean", "first", "local"):
        raise ValueError(
            f"buffer_sync must be 'auto', 'mean', 'first' or 'local', not {quoted(rule)}"
        )
