"""What a server reports about itself."""

import dataclasses
from typing import Any, Literal

MOST_WORKERS = 4096  # that are listed


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerStats:
    """One node, as the server has seen it."""

    worker_id: int
    state: Literal["connected", "disconnected", "left", "lost"]
    updates: int
    seconds_since_update: float | None
    last_staleness: int | None
    refused: int = 0
    """Its contributions that were refused, and its requests that its token did not allow."""
    last_refusal: str | None = None
    """Why it was last refused; None if a contribution has been accepted since."""
    steps: int | None = None
    """A DiLoCo worker's position in the job at its last push."""
    host: str | None = None
    """The name of its machine."""
    report: dict[str, float | None] = dataclasses.field(default_factory=dict)
    """What it last reported, with None for a number that is not finite."""
    timings: dict[str, float] = dataclasses.field(default_factory=dict)
    """Its seconds of "compute", "transfer" and "wait", as far as it has told this server."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransferStats:
    """A payload of 1 MiB or more that is on its way through a socket."""

    worker_id: int | None
    direction: Literal["upload", "download"]
    state: Literal["moving", "queued", "cut"]
    """A queued upload waits for memory, and a cut transfer for its client to resume it."""
    bytes_done: int
    bytes_total: int
    seconds: float
    cuts: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class ElasticMember:
    """One rank of an elastic job."""

    rank: int
    host: str
    pid: int
    steps: int
    state: Literal["connected", "lost"]
    report: dict[str, float | None] = dataclasses.field(default_factory=dict)
    timings: dict[str, float] = dataclasses.field(default_factory=dict)
    """As in `WorkerStats`."""
    bytes_sent: int = 0
    """To the other ranks."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ElasticEvent:
    """A rank's coming or going, at the job's `steps`."""

    what: Literal["joined", "left", "lost"]
    host: str
    pid: int
    steps: int
    seconds_ago: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class ElasticStats:
    """The elastic job that a server holds, or last held."""

    generation: int
    steps: int
    finished: bool
    members: list[ElasticMember]
    waiting: int
    """Newcomers that have yet to be admitted."""
    events: list[ElasticEvent]
    """The last hundred, oldest first."""
    lost_rank_zero: bool = False
    """Whether rank 0 was lost, and no step has been taken since."""
    saved_steps: int | None = None
    """Of the last checkpoint that a rank has written."""
    seconds_since_save: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class StorageStats:
    """How a server's work is kept."""

    journal: bool
    saved_version: int | None
    """Of the last checkpoint that this server has written, if any."""
    seconds_since_save: float | None
    standby: str | None = None
    """The address of a server that would take over."""
    standing_by: bool = False
    """Whether this server is itself a standby. The stats are then of what it has followed."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParameterServerStats:
    """A server's counters at one moment."""

    num_parameters: int
    """Tensors in the model; 0 before initialisation."""
    total_pushes: int
    """Accepted contributions."""
    total_pulls: int
    """Pulls and snapshots served to clients."""
    current_version: int
    active_workers: int
    """Node ids connected now."""
    memory_usage_mb: float
    """MiB in versions, optimizer state, running sums and staged contributions."""
    pending_updates: int
    waiting_for: list[int]
    """The nodes that the open round still lacks."""
    rejected_updates: int
    bytes_received: int
    """Messages and tensors, whether they came by socket, by shared memory or from this process."""
    bytes_sent: int
    staleness_histogram: dict[int, int] = dataclasses.field(default_factory=dict)
    """Accepted contributions by their staleness, which above 64 is rounded up to a power of two."""
    staleness_sum: float = 0.0
    """Over those contributions, unrounded."""
    rounds_per_second: float = 0.0
    """Over the last ten seconds at most."""
    last_gradient_norm: float | None = None
    """Of the last optimizer step's combined gradient, before clipping; None unless finite."""
    workers: list[WorkerStats] = dataclasses.field(default_factory=list)
    """By id. With very many nodes, those seen last."""
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The arguments of `ParameterServer` that are in effect, as JSON values."""
    transfers: list[TransferStats] = dataclasses.field(default_factory=list)
    """The large payloads in transit, oldest first, and 256 at most."""
    elastic: ElasticStats | None = None
    """None unless the server has been asked to hold an elastic job."""
    storage: StorageStats | None = None
    """None unless it is served with a checkpoint."""
