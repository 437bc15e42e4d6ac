"""Which optimizer steps each tensor, in the forms that the kernels and the wire need."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from .. import _native, optim
from .._base.wording import listed, quoted
from .._tensors.layout import Layout
from ..errors import TensorMismatchError

Optimizer: TypeAlias = (
    optim.SGD
    | optim.Adam
    | optim.AdamW
    | optim.Adagrad
    | optim.RMSprop
    | optim.SparseAdam
    | optim.Yogi
)
Optimizers: TypeAlias = Optimizer | Mapping[str, Optimizer]  # one for all, or one by tensor name

CLASSES: dict[str, type[Optimizer]] = {name: getattr(optim, name) for name in _native.OPTIMIZERS}


class PlainOptimizer(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """An optimizer as plain data, for a message or a checkpoint."""

    name: str
    arguments: dict[str, bool | float | tuple[float, float]]

    @classmethod
    def of(cls, optimizer: Optimizer) -> "PlainOptimizer":
        return cls(class_name(optimizer), dict(vars(optimizer)))

    def build(self) -> Optimizer:
        if self.name not in CLASSES:
            raise ValueError(f"unknown optimizer {quoted(self.name)}")
        arguments: dict[str, Any] = self.arguments
        return CLASSES[self.name](**arguments)


class OptimizerMap:
    """An optimizer for each tensor of one layout. Immutable."""

    def __init__(self, optimizers: Sequence[Optimizer], assignment: Sequence[int] = ()) -> None:
        """`assignment` indexes `optimizers` by tensor; left empty, all take the first."""
        self._optimizers = optimizers
        self._assignment = assignment
        rules = [
            _native.Rule(_native.OPTIMIZERS[class_name(each)], **vars(each)) for each in optimizers
        ]
        self.native = _native.Rules(rules, assignment)

    @staticmethod
    def of(optimizer: Any, layout: Layout) -> "OptimizerMap":
        """The map that a user's `optimizer` argument means for a layout."""
        if isinstance(optimizer, Optimizer):
            return _single(optimizer)
        optimizer = checked(optimizer)
        if unknown := [name for name in optimizer if name not in layout.index]:
            raise TensorMismatchError(f"optimizer names {listed(unknown)}, which the model lacks")
        if missing := [s.name for s in layout.specs if not s.buffer and s.name not in optimizer]:
            raise TensorMismatchError(f"optimizer has no entry for {listed(missing)}")
        distinct: dict[Optimizer, int] = {}
        assignment = [
            0 if spec.buffer else distinct.setdefault(optimizer[spec.name], len(distinct))
            for spec in layout.specs
        ]
        return OptimizerMap(
            list(distinct) or [optim.SGD()], assignment if len(distinct) > 1 else ()
        )

    @staticmethod
    def decode(encoded: bytes) -> "OptimizerMap":
        """The inverse of `encoded`. Raises ValueError or TypeError for anything else."""
        return _decode_cached(encoded) if len(encoded) < 4096 else _decode(encoded)

    @functools.cached_property
    def encoded(self) -> bytes:
        plain = [PlainOptimizer.of(optimizer) for optimizer in self._optimizers]
        return msgspec.msgpack.encode((plain, self._assignment))

    @property
    def classes(self) -> tuple[list[str], Sequence[int]]:
        """Each tensor's optimizer class. A schedule changes a map, but not this."""
        names = [class_name(optimizer) for optimizer in self._optimizers]
        return (names, self._assignment) if len(set(names)) > 1 else (names[:1], ())

    def argument(self, layout: Layout) -> Optimizers:
        """The `optimizer` argument that means this map: the inverse of `of`."""
        if not self._assignment:
            return self._optimizers[0]
        return {name: self[index] for index, name in enumerate(layout.names)}

    def steps_like(self, other: "OptimizerMap", layout: Layout) -> bool:
        """Whether another map, perhaps a malformed one, gives each tensor the same optimizer."""
        if len(other._assignment) not in (0, len(layout)):
            return False
        if not (self._assignment or other._assignment):
            return self[0] == other[0]
        return all(self[i] == other[i] for i in range(len(layout)) if i not in layout.buffers)

    def select(self, indices: Sequence[int]) -> "OptimizerMap":
        """The map for a layout made of just these tensors, such as a shard's."""
        if not self._assignment:
            return self
        return OptimizerMap(self._optimizers, [self._assignment[index] for index in indices])

    def __getitem__(self, index: int) -> Optimizer:
        return self._optimizers[self._assignment[index] if self._assignment else 0]


def checked(optimizer: Any) -> Optimizers:
    """Checks the type of a user's `optimizer` argument, and returns it with a mapping copied."""
    if isinstance(optimizer, Optimizer):
        return optimizer
    for each in optimizer.values() if isinstance(optimizer, Mapping) else [optimizer]:
        if not isinstance(each, Optimizer):
            raise TypeError(
                "optimizer must be a gradpool.optim optimizer, such as gp.optim.SGD(0.1), or a "
                f"mapping of tensor names to them, not {type(each).__module__}."
                f"{type(each).__qualname__}"
            )
    return dict(optimizer)


def class_name(optimizer: Optimizer) -> str:
    return next(name for name, cls in CLASSES.items() if isinstance(optimizer, cls))


@functools.lru_cache(maxsize=64)
def _single(optimizer: Optimizer) -> OptimizerMap:
    return OptimizerMap([optimizer])


def _decode(encoded: bytes) -> OptimizerMap:
    try:
        plain, assignment = msgspec.msgpack.decode(
            encoded, type=tuple[list[PlainOptimizer], list[int]]
        )
    except msgspec.DecodeError as error:
        raise ValueError(f"malformed optimizer: {error}") from None
    return OptimizerMap([each.build() for each in plain], assignment)


_decode_cached = functools.lru_cache(maxsize=64)(_decode)
