"""What a checkpoint says about its server, in structs that no message shares.

Files outlive releases, so these structs are a frozen format, and a reader refuses a key that it
does not know. Whatever is added here must be left out while unused, and named by
`Manifest.requires` once used.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import msgspec
import numpy as np

from ..._base import checks
from ..._protocol.messages import MOST_FRAGMENTS, Shard
from ..._protocol.settings import Settings, Staleness
from ..._protocol.strategy import AveragingStrategy
from ..._tensors.arrays import FLOATS, Array, dtype_name
from ..._tensors.layout import Layout, Spec
from ..._update.optimizers import Optimizer, PlainOptimizer
from ..._update.state import StateRecord, join_state, state_layout
from ..image import Counters, ServerImage, WorkerImage
from ..progress import JobProgress

Count = Annotated[int, msgspec.Meta(ge=0, le=checks.LARGEST_ID)]

# Any other strategy or optimizer is a required feature of that name.
_FORMAT_1_STRATEGIES = {"weighted", "arithmetic", "momentum", "ema"}
_FORMAT_1_OPTIMIZERS = {"SGD", "Adam", "AdamW", "Adagrad", "RMSprop"}
_RESERVED_NAME = "__metadata__"  # safetensors cannot store a tensor under it
_SCAN_ELEMENTS = 1 << 18  # at a time, so that the scan for NaNs needs little memory


class Saved(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The base of the structs that are stored."""


class SavedOptimizer(Saved, array_like=True):
    name: str
    arguments: dict[str, bool | float | tuple[float, float]]

    @classmethod
    def of(cls, optimizer: Optimizer) -> Self:
        plain = PlainOptimizer.of(optimizer)
        return cls(plain.name, plain.arguments)

    def build(self) -> Optimizer:
        return PlainOptimizer(self.name, self.arguments).build()


class SavedSettings(Saved):
    strategy: tuple[str, float]  # its kind, and its beta, decay or fraction
    num_nodes: int | None
    expected_updates_per_round: int | Literal["all"] | None
    optimizer: SavedOptimizer | dict[str, SavedOptimizer] | None
    clip_grad_norm: float | None
    staleness: tuple[int | None, float]  # the limit and the factor
    min_updates_per_round: int | None
    round_timeout: float | None
    lost_after: float | None  # None is never
    deterministic: bool
    check_finite: bool
    staleness_exponent: float | None = None
    repeats: bool = False

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """A setting that this struct lacks is a TypeError, so none can be left out unnoticed."""
        values = dict(vars(settings))
        values["strategy"] = settings.averaging.kind, settings.averaging.rate
        limit, factor, exponent = dataclasses.astuple(settings.staleness)
        values["staleness"], values["staleness_exponent"] = (limit, factor), exponent or None
        values["lost_after"] = None if settings.lost_after == math.inf else settings.lost_after
        if isinstance(settings.optimizer, Mapping):
            values["optimizer"] = {k: SavedOptimizer.of(v) for k, v in settings.optimizer.items()}
        elif settings.optimizer is not None:
            values["optimizer"] = SavedOptimizer.of(settings.optimizer)
        return cls(**values)

    def build(self) -> Settings:
        """The settings. A custom strategy comes back without its rule."""
        values: dict[str, Any] = msgspec.structs.asdict(self)
        values["strategy"] = AveragingStrategy(*self.strategy)
        exponent = values.pop("staleness_exponent") or 0.0
        values["staleness"] = Staleness(*self.staleness, exponent=exponent)
        if isinstance(self.optimizer, dict):
            values["optimizer"] = {name: each.build() for name, each in self.optimizer.items()}
        elif self.optimizer is not None:
            values["optimizer"] = self.optimizer.build()
        return Settings(**values)

    def requires(self) -> set[str]:
        features = {self.strategy[0]} - _FORMAT_1_STRATEGIES
        given = self.optimizer.values() if isinstance(self.optimizer, dict) else [self.optimizer]
        features |= {each.name for each in given if each} - _FORMAT_1_OPTIMIZERS
        optional = self.__struct_fields__[-len(self.__struct_defaults__) :]
        return features | {name for name in optional if getattr(self, name)}


class SavedTensor(Saved, array_like=True):
    name: str
    dtype: str
    shape: tuple[int, ...]
    buffer: bool

    @classmethod
    def of(cls, spec: Spec) -> Self:
        return cls(spec.name, spec.dtype, spec.shape, spec.buffer)

    def build(self) -> Spec:
        return Spec(self.name, self.dtype, self.shape, self.buffer)


class SavedTensorState(Saved, array_like=True):
    """What the optimizer remembers of one tensor. `arrays` names the arrays that it keeps."""

    tensor: str
    optimizer: str | None
    steps: Count
    arrays: list[str]

    def build(self) -> StateRecord:
        return StateRecord(self.tensor, self.optimizer, self.steps, self.arrays)


class SavedShard(Saved):
    index: Count
    count: Count
    model: str  # a random name that all the shards of one model share
    specs: list[SavedTensor]  # of the whole model

    @classmethod
    def of(cls, shard: Shard) -> Self:
        return cls(shard.index, shard.count, shard.model, list(map(SavedTensor.of, shard.specs)))

    def build(self) -> Shard:
        return Shard(self.index, self.count, self.model, [each.build() for each in self.specs])


class SavedNode(Saved, array_like=True):
    id: Count
    weight: float
    updates: Count


class SavedCounters(msgspec.Struct):
    """Statistics. No result depends on them, so here alone a reader skips what it does not know."""

    accepted: Count
    rejected: Count = 0
    pulls: Count = 0
    bytes_received: Count = 0
    bytes_sent: Count = 0
    staleness: dict[Count, Count] = {}
    gradient_norm: float | None = None
    staleness_sum: Annotated[float, msgspec.Meta(ge=0)] | None = None
    refused_by_node: dict[Count, Count] = {}


class SavedProgress(Saved):
    """A `JobProgress`."""

    steps: Count
    plan: Count = 0
    due: Annotated[int, msgspec.Meta(ge=0, lt=MOST_FRAGMENTS)] = 0
    name: str = ""
    began: dict[str, Count] = {}
    replaced_at: Count = 0
    publisher: Count | None = None
    lineages: list[Count] = []

    @classmethod
    def of(cls, progress: JobProgress) -> Self:
        return cls(**msgspec.structs.asdict(progress))

    def build(self) -> JobProgress:
        return JobProgress(**msgspec.structs.asdict(self))

    def requires(self) -> set[str]:
        of_job = self.name or self.began or self.replaced_at or self.publisher is not None
        uses = {"fragments": self.plan, "job": of_job, "origin": self.lineages}
        return {feature for feature, used in uses.items() if used}


class JournalLink(Saved):
    """Names the segment of the journal that begins where this checkpoint ends."""

    segment: Count
    token: str
    # False after a clean stop between rounds, when the journal holds only who the clients were.
    required: bool


class Manifest(Saved):
    version: Count
    settings: SavedSettings
    tensors: list[SavedTensor]  # none if a journal began before the server had a model
    state: list[SavedTensorState]
    prefix: str  # of the arrays that are not parameters; no parameter's name starts with it
    nodes: list[SavedNode]
    shard: SavedShard | None
    counters: SavedCounters | None = None  # None in files of the first release
    journal: JournalLink | None = None
    progress: SavedProgress | None = None
    origin: Count | None = None  # see `ServerState.origin`

    @classmethod
    def of(cls, image: ServerImage, journal: JournalLink | None) -> Self:
        prefix = "__gradpool__/"
        while any(name.startswith(prefix) for name in image.layout.names):
            prefix = "_" + prefix
        refused = {worker.id: worker.refused for worker in image.workers if worker.refused}
        return cls(
            image.version,
            SavedSettings.of(image.settings),
            list(map(SavedTensor.of, image.layout.specs)),
            [
                SavedTensorState(name, state.optimizer, state.steps, list(state.arrays))
                for name, state in image.state.items()
            ],
            prefix,
            [SavedNode(worker.id, worker.weight, worker.updates) for worker in image.workers],
            None if image.shard is None else SavedShard.of(image.shard),
            SavedCounters(**vars(image.counters), refused_by_node=refused),
            journal,
            None if image.progress == JobProgress() else SavedProgress.of(image.progress),
            image.origin,
        )

    def requires(self) -> set[str]:
        """The features without which a reader would get this file wrong."""
        stepped_by = {state.optimizer for state in self.state if state.optimizer is not None}
        features = self.settings.requires() | (stepped_by - _FORMAT_1_OPTIMIZERS)
        if self.progress is not None:
            features |= self.progress.requires()
        if self.origin is not None:
            features.add("origin")
        return features | {"journal"} if self.journal and self.journal.required else features

    def array_names(self) -> list[str]:
        """The names in the file of the parameters, then of the optimizer state's arrays."""
        names = [self.prefix + t.name if t.name == _RESERVED_NAME else t.name for t in self.tensors]
        return names + [f"{self.prefix}{key}/{s.tensor}" for s in self.state for key in s.arrays]

    def non_finite(self, arrays: Mapping[str, Array]) -> set[str]:
        """The names of the arrays that hold a NaN, or an infinity unless they are buffers."""
        names = self.array_names()
        buffers = {name for name, each in zip(names, self.tensors, strict=False) if each.buffer}
        return {name for name, array in arrays.items() if _has_overflowed(array, name in buffers)}

    def build(self, stored: Mapping[str, Array]) -> ServerImage:
        """The image of this manifest and its file's arrays. Raises if they do not fit together."""
        if self.version and not self.tensors:
            raise ValueError("it has no model")
        names = self.array_names()
        if len(names) != len(stored) or stored.keys() != set(names):
            raise ValueError("it does not list the file's arrays")
        layout = Layout(tensor.build() for tensor in self.tensors)
        records = [state.build() for state in self.state]
        everything = state_layout(layout, records, after_model=True)
        arrays = everything.read([stored[name] for name in names], "array {}").arrays()
        return ServerImage(
            self.settings.build(),
            layout,
            None if self.shard is None else self.shard.build(),
            self.version,
            arrays[: len(layout)],
            join_state(records, arrays[len(layout) :]),
            self.build_workers(),
            self.build_counters(),
            JobProgress() if self.progress is None else self.progress.build(),
            self.origin,
        )

    def build_workers(self) -> list[WorkerImage]:
        refused = {} if self.counters is None else self.counters.refused_by_node
        return [
            WorkerImage(
                node.id,
                checks.number("a node's weight", node.weight),
                node.updates,
                refused.get(node.id, 0),
            )
            for node in self.nodes
        ]

    def build_counters(self) -> Counters:
        saved = self.counters or SavedCounters(sum(node.updates for node in self.nodes))
        counters = msgspec.structs.asdict(saved)
        del counters["refused_by_node"]
        return Counters(**counters)


def _has_overflowed(array: Array, is_buffer: bool) -> bool:
    if dtype_name(array) not in FLOATS:
        return False
    flat = array.reshape(-1)
    chunks = (flat[start : start + _SCAN_ELEMENTS] for start in range(0, flat.size, _SCAN_ELEMENTS))
    return any(
        np.isnan(each).any() if is_buffer else not np.isfinite(each).all() for each in chunks
    )
