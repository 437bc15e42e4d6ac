"""What a checkpoint says about its server: a capture of the closed rounds, and where things lie.

Files outlive releases, so a reader refuses a key that it does not know. Whatever is added to a
capture must be left out while unused, and named by `Manifest.requires` once used.
"""

from collections.abc import Mapping
from typing import Self

import numpy as np
from msgspec.structs import asdict, replace

from ..._protocol.messages import Count
from ..._tensors.arrays import FLOATS, Array, dtype_name
from ..machine.capture import Capture
from ..machine.members import Worker
from ..machine.records import Amount, Stored

# Any other strategy or optimizer is a required feature of that name.
_FORMAT_1_STRATEGIES = {"weighted", "arithmetic", "momentum", "ema"}
_FORMAT_1_OPTIMIZERS = {"SGD", "Adam", "AdamW", "Adagrad", "RMSprop"}
_RESERVED_NAME = "__metadata__"  # safetensors cannot store a tensor under it
_SCAN_ELEMENTS = 1 << 18  # at a time, so that the scan for NaNs needs little memory


class SavedNode(Stored, array_like=True):
    id: Count
    weight: Amount
    updates: Count


class JournalLink(Stored):
    """Names the segment of the journal that begins where this checkpoint ends."""

    segment: Count
    token: str
    # False after a clean stop between rounds, when the journal holds only who the clients were.
    required: bool


class Manifest(Capture, kw_only=True):
    prefix: str  # of the arrays that are not parameters; no parameter's name starts with it
    nodes: list[SavedNode]  # in place of `workers`
    journal: JournalLink | None = None

    @classmethod
    def of(cls, saved: Capture, journal: JournalLink | None) -> Self:
        prefix, rows = "__gradpool__/", saved.workers.items()
        while any(spec.name.startswith(prefix) for spec in saved.tensors):
            prefix = "_" + prefix
        refused = {node: worker.refused for node, worker in rows if worker.refused}
        saved = replace(
            saved, workers={}, counters=replace(saved.counters, refused_by_node=refused)
        )
        nodes = [SavedNode(node, worker.weight, worker.updates) for node, worker in rows]
        return cls(**asdict(saved), prefix=prefix, nodes=nodes, journal=journal)

    def capture(self) -> Capture:
        """The inverse of `of`."""
        refused, counters = self.counters.refused_by_node, self.counters
        saved = Capture(**{name: getattr(self, name) for name in Capture.__struct_fields__})
        saved.workers = {
            each.id: Worker(
                weight=each.weight, updates=each.updates, refused=refused.get(each.id, 0)
            )
            for each in self.nodes
        }
        # Files of the first release have no counters.
        accepted = counters.accepted or sum(each.updates for each in self.nodes)
        saved.counters = replace(counters, accepted=accepted)
        return saved

    def requires(self) -> set[str]:
        """The features without which a reader would get this file wrong."""
        settings, job = self.settings, self.job
        own = settings.optimizer
        optimizers = {
            each.name for each in (own.values() if isinstance(own, dict) else [own]) if each
        }
        optimizers |= {each.optimizer for each in self.state if each.optimizer is not None}
        uses = {
            "staleness_exponent": settings.staleness_exponent,
            "repeats": settings.repeats,
            "fragments": job.plan,
            "job": job.name
            or job.began
            or job.replaced_at
            or job.rows
            or job.publisher is not None,
            "origin": job.lineages or self.origin is not None or job.kind,
            "journal": self.journal and self.journal.required,
        }
        features = {feature for feature, used in uses.items() if used}
        features |= {settings.strategy[0]} - _FORMAT_1_STRATEGIES
        return features | (optimizers - _FORMAT_1_OPTIMIZERS)

    def array_names(self) -> list[str]:
        """The names in the file of the parameters, then of the optimizer state's arrays."""
        names = [self.prefix + t.name if t.name == _RESERVED_NAME else t.name for t in self.tensors]
        return names + [f"{self.prefix}{key}/{s.tensor}" for s in self.state for key in s.arrays]

    def in_order(self, stored: Mapping[str, Array]) -> list[Array]:
        """A file's arrays, as a capture has them."""
        names = self.array_names()
        if len(names) != len(stored) or stored.keys() != set(names):
            raise ValueError("it does not list the file's arrays")
        return [stored[name] for name in names]

    def non_finite(self, arrays: Mapping[str, Array]) -> set[str]:
        """The names of the arrays that hold a NaN, or an infinity unless they are buffers."""
        names = self.array_names()
        buffers = {name for name, each in zip(names, self.tensors, strict=False) if each.buffer}
        return {name for name, array in arrays.items() if _has_overflowed(array, name in buffers)}


def _has_overflowed(array: Array, is_buffer: bool) -> bool:
    if dtype_name(array) not in FLOATS:
        return False
    flat = array.reshape(-1)
    chunks = (flat[start : start + _SCAN_ELEMENTS] for start in range(0, flat.size, _SCAN_ELEMENTS))
    return any(
        np.isnan(each).any() if is_buffer else not np.isfinite(each).all() for each in chunks
    )
