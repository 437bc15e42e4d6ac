"""A server between two rounds, as plain data: what a checkpoint saves and a resume starts from."""

import dataclasses

from .._protocol.messages import Shard
from .._protocol.settings import Settings
from .._tensors.arrays import Array
from .._tensors.layout import Layout
from .._update.state import State
from .progress import JobProgress


@dataclasses.dataclass(frozen=True)
class WorkerImage:
    """One node that has contributed, been refused or been given a weight."""

    id: int
    weight: float
    updates: int
    refused: int = 0


@dataclasses.dataclass(frozen=True)
class Counters:
    """The totals of `ParameterServerStats`. They leave out the open round's contributions."""

    accepted: int
    rejected: int = 0
    pulls: int = 0
    bytes_received: int = 0
    bytes_sent: int = 0
    staleness: dict[int, int] = dataclasses.field(default_factory=dict)
    gradient_norm: float | None = None
    staleness_sum: float | None = None


@dataclasses.dataclass(frozen=True)
class ServerImage:
    """The closed rounds' result. Pending contributions and membership are not part of it."""

    settings: Settings
    layout: Layout  # empty if the server has no model yet
    shard: Shard | None
    version: int
    parameters: list[Array]
    state: State
    workers: list[WorkerImage]
    counters: Counters
    progress: JobProgress = dataclasses.field(default_factory=JobProgress)
    origin: int | None = None
