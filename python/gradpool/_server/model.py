"""The served model: its versions, its optimizer state, and the arithmetic of closing a round."""

import math
from collections.abc import Iterable, Mapping
from itertools import chain

from .. import _native
from .._native import Tensors
from .._protocol.messages import Shard
from .._protocol.settings import Settings
from .._tensors.layout import Layout
from .._update.optimizers import OptimizerMap
from .._update.stepper import Stepper
from .contribution import KINDS, Contribution


class ServedModel:
    """Any thread may pin `store` and read `layout`. The rest needs the coordinator's lock."""

    def __init__(
        self,
        layout: Layout,
        values: Tensors,
        settings: Settings,
        *,
        version: int = 0,
        shard: Shard | None = None,
        shared: bool = False,
    ) -> None:
        self.layout = layout
        self.shard = shard
        self.first_version = version
        self.gradient_norm: float | None = None
        optimizer = settings.optimizer
        if shard is not None and isinstance(optimizer, Mapping):
            optimizer = {name: each for name, each in optimizer.items() if name in layout.index}
        self._for_gradients = None if optimizer is None else OptimizerMap.of(optimizer, layout)
        shorthand = settings.strategy._optimizer
        self._for_parameters = (
            OptimizerMap.of(shorthand, layout) if shorthand else self._for_gradients
        )
        self.stepper = Stepper(layout, settings.clip_grad_norm)
        self._sum = None if settings.deterministic else _native.Accumulator(layout.native)
        self.store = _native.Store(values, version, shared)

    @property
    def nbytes(self) -> int:
        summed = 0 if self._sum is None else self._sum.resident_bytes
        return self.store.resident_bytes + self.stepper.nbytes + summed

    def check(self, new: Contribution, pending: Mapping[int, Contribution]) -> None:
        """Raises unless the round could close with `new` in it."""
        for first in pending.values():
            if first.parameters != new.parameters:
                raise ValueError(
                    f"worker {new.node} sent {KINDS[new.parameters]}s to a round that holds "
                    f"{KINDS[first.parameters]}s"
                )
            break
        # No list of them: each connection's thread would come to cache freed lists of every size.
        groups = self._groups(new.parameters, chain(pending.values(), [new]))
        if new.groups is not None and new.groups is not groups:
            self.stepper.check(new.groups, new.indices)
        if groups is None:
            if not new.parameters:
                raise ValueError(
                    f"worker {new.node} sent gradients, but there is no optimizer; give optimizer= "
                    "to the server or to the push"
                )
            return
        # One worker's optimizer also steps the tensors that only the others hold.
        for each in chain(pending.values() if groups is new.groups else (), [new]):
            self.stepper.check(groups, each.indices)

    def check_own_optimizer(self) -> None:
        """Raises if the settings' optimizer is of another class than the state is for."""
        if self._for_parameters is not None:
            self.stepper.check(self._for_parameters, None)

    def add_to_sum(self, contribution: Contribution) -> None:
        assert self._sum is not None and contribution.tensors is not None
        self._sum.add(contribution.tensors, contribution.share, contribution.damping)

    @property
    def summed(self) -> int:
        """How many contributions the running sum holds."""
        return 0 if self._sum is None else self._sum.count

    def commit(self, contributions: list[Contribution]) -> None:
        """Publishes the next version, or raises with nothing changed. Then call `end_round`."""
        if len(contributions) > 1:
            contributions.sort(key=lambda each: each.node)
        terms = tuple(
            [(c.tensors, c.share, c.damping) for c in contributions if c.tensors is not None]
        )
        parameters = contributions[0].parameters
        groups = self._groups(parameters, contributions)
        norm = self.stepper.commit(self.store, terms, self._sum, groups, parameters)
        if groups is not None:
            self.gradient_norm = norm if math.isfinite(norm) else None

    def end_round(self) -> None:
        if self._sum is not None:
            self._sum.clear()

    def _groups(
        self, parameters: bool, contributions: Iterable[Contribution]
    ) -> OptimizerMap | None:
        if parameters:
            return self._for_parameters
        deciding = None
        for each in contributions:
            if each.groups is not None and (deciding is None or each.node < deciding.node):
                deciding = each
        return self._for_gradients if deciding is None else deciding.groups
