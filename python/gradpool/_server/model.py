"""The served model: its versions, its optimizer state, and the arithmetic of closing a round."""

import contextlib
import math
from collections.abc import Iterable, Mapping

from .. import _native
from .._native import Tensors
from .._protocol.messages import Kind, Shard
from .._protocol.settings import Settings
from .._tensors.layout import Layout
from .._tensors.rounded_pulls import RoundedCopies
from .._update.optimizers import OptimizerMap
from .._update.row_rules import check_optimizers
from .._update.stepper import Stepper, Term
from .contribution import Contribution
from .pending import HeldTensors, SummedTensors
from .round_summary import Pending, RoundSummary
from .tables import Tables
from .write_history import WriteHistory


class ServedModel:
    """Any thread may use `layout`, `rounded` and `store.pin`. The rest needs the state's lock."""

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
        if shard is not None and (problem := settings.unshardable()):
            raise ValueError(f"shards cannot have {problem}")
        self.layout = layout
        self.shard = shard
        self.first_version = version
        self.gradient_norm: float | None = None
        self._staleness = settings.staleness
        self._averaging = averaging = settings.averaging
        optimizer = settings.optimizer
        if shard is not None and isinstance(optimizer, Mapping):
            optimizer = {name: each for name, each in optimizer.items() if name in layout.index}
        self._for_gradients = None if optimizer is None else OptimizerMap.of(optimizer, layout)
        self._for_parameters = self._for_gradients
        if averaging.optimizer is not None:
            self._for_parameters = OptimizerMap.of(averaging.optimizer, layout)
        # By kind of round, whether the contributions' weights count.
        self._weighs: dict[Kind, bool] = {
            "gradient": not averaging.sorts,
            "parameter": not averaging.sorts and averaging.kind != "arithmetic",
        }
        self.stepper = Stepper(layout, settings.clip_grad_norm)
        self.pending = HeldTensors(layout) if settings.deterministic else SummedTensors(layout)
        self._round = RoundSummary(version)
        self._pushes_bring_optimizers = False
        self._fitting: Stepper | None = None  # whose state is known to fit the server's optimizer
        self.rounded = RoundedCopies(layout)
        self.tables = Tables(layout, shard)
        self._has_had_rows = False
        self.store = _native.Store(values, version, shared)
        self.writes = WriteHistory(layout, self.store)

    @property
    def nbytes(self) -> int:
        held = self.stepper.nbytes + self.pending.nbytes + self.rounded.nbytes
        return self.store.resident_bytes + held

    def judge_staleness(self, new: Contribution) -> None:
        """Sets a contribution's staleness and damping, or raises if it is too stale."""
        new.judge_staleness(self._staleness, self.writes, self.store.version)

    def check(self, new: Contribution, pending: Pending) -> None:
        """Raises unless the round could close with `new` in it."""
        for first in pending:
            if first.kind != new.kind:
                raise ValueError(
                    f"worker {new.node} sent {new.kind}s to a round that holds {first.kind}s"
                )
            break
        if new.rows or self._has_had_rows:
            self._check_rows(new, pending)
        if new.optimizers is not None:
            self._pushes_bring_optimizers = True
        optimizers = self._for_parameters if new.kind == "parameter" else self._for_gradients
        # While only the server's own optimizer steps, a state that once fitted it goes on fitting.
        if optimizers is not None and not self._pushes_bring_optimizers:
            if self._fitting is not self.stepper:
                with contextlib.suppress(ValueError):
                    self.stepper.check(optimizers, None)
                    self._fitting = self.stepper
            if self._fitting is self.stepper:
                return
        optimizers, others = self._deciding(new, pending)
        if new.optimizers is not None and new.optimizers is not optimizers:
            self.stepper.check(new.optimizers, new.indices)
        if optimizers is None:
            if new.kind == "gradient":
                raise ValueError(
                    f"worker {new.node} sent gradients, but there is no optimizer; give optimizer= "
                    "to the server or to the push"
                )
            return
        # One worker's optimizer also steps the tensors that only the others hold.
        if others is not None:
            self.stepper.check(optimizers, others.indices)
        self.stepper.check(optimizers, new.indices)

    def _check_rows(self, new: Contribution, pending: Pending) -> None:
        """Raises unless the round's optimizers, which `new` may decide, can step all its rows."""
        self._has_had_rows = True
        optimizers, others = self._deciding(new, pending)
        if new.rows:
            if self._averaging.rule is not None:
                raise ValueError(
                    "a custom rule takes whole tensors, not Rows; push dense gradients"
                )
            self.tables.check_cuts(new.rows, self._round.skips)
            new.indices = new.held()
        if optimizers is not None:
            if others is not None:
                check_optimizers(optimizers, self.layout, others.skips)
            check_optimizers(optimizers, self.layout, (rows.tensor for rows in new.rows))

    def _deciding(
        self, new: Contribution, pending: Pending
    ) -> tuple[OptimizerMap | None, RoundSummary | None]:
        """The round's optimizers with `new` in it, and the rest of it if `new` decides them."""
        if self._round.version != self.store.version:
            self._round = RoundSummary(self.store.version)
        others = self._round
        others.catch_up(pending)
        if new.kind == "parameter":
            return self._for_parameters, None
        if others.yields_to(new):
            return new.optimizers, others if pending else None
        return others.optimizers or self._for_gradients, None

    def check_own_optimizer(self) -> None:
        """Raises if the settings' optimizer is of another class than the state is for."""
        if self._for_parameters is not None:
            self.stepper.check(self._for_parameters, None)

    def add(self, new: Contribution) -> None:
        """Takes in a contribution to a round that stays open."""
        assert new.weight is not None
        self._pushes_bring_optimizers |= new.optimizers is not None  # a replay skips `check`
        self.pending.add(new, new.weight if self._weighs[new.kind] else 1.0)

    def advance_to(self, version: int, values: Tensors, keeps_state: bool) -> None:
        """Publishes other values as a later version, as if a round had written every tensor."""
        self.writes.expect(version, [None])
        stepper = self.stepper if keeps_state else self.stepper.restored({})
        self.overwrite(values, stepper, version - self.store.version)

    def overwrite(self, values: Tensors, stepper: Stepper, advance: int = 0) -> None:
        """Replaces the current version and the optimizer state, or raises with neither changed."""
        rounded = RoundedCopies(self.layout)
        previous, self.stepper = self.stepper, stepper  # first, in case of a Ctrl-C just after
        try:
            self.store.overwrite(values, advance)
        except (MemoryError, OSError, ValueError):
            self.stepper = previous
            raise
        finally:
            self.rounded = rounded  # only now, or a pull could fill it with the old values

    def commit(
        self, contributions: list[Contribution], combined: Tensors | None, version: int
    ) -> None:
        """Publishes `version`, the next one, or raises with nothing changed.

        The contributions are in node order. `combined`, if given, stands for all their tensors.
        """
        kind = contributions[0].kind
        optimizers = self._for_parameters if kind == "parameter" else self._for_gradients
        weighs = self._weighs[kind]
        terms: list[Term] = []
        for each in reversed(contributions):  # so that the lowest node's optimizer is the last seen
            if each.optimizers is not None and kind == "gradient":
                optimizers, self._pushes_bring_optimizers = each.optimizers, True
        if self._averaging.sorts:  # where one with neither tensors nor weight would vote for zeros
            contributions = [
                c for c in contributions if c.weight or c.indices != []
            ] or contributions
        for each in contributions:
            if each.tensors is not None:
                assert each.weight is not None
                terms.append((each.tensors, each.weight if weighs else 1.0, each.damping))
        written = self.writes.expect(
            version, [c.indices for c in contributions] if combined is None else [combined.indices]
        )
        if self._has_had_rows and any(each.rows for each in contributions):
            assert optimizers is not None
            norm = self.stepper.commit_rows(
                self.store,
                tuple(
                    (c.tensors, (c.weight or 0.0) if weighs else 1.0, c.damping, tuple(c.rows))
                    for c in contributions
                ),
                self.pending.accumulator,
                optimizers,
                self._averaging.trim,
            )
            self.rounded.pause(rows.tensor for each in contributions for rows in each.rows)
        else:
            norm = self.stepper.commit(
                self.store,
                tuple(terms) if combined is None else ((combined, 1.0, 1.0),),
                self.pending.accumulator,
                optimizers,
                kind == "parameter",
                clip=kind == "gradient" or self._averaging.optimizer is None,
                trim=self._averaging.trim,
            )
        if optimizers is not None:
            self.gradient_norm = norm if math.isfinite(norm) else None
        if written is not None:
            self.rounded.note_round(version, written)

    def optimizers_for(
        self, kind: Kind, contributions: Iterable[Contribution]
    ) -> OptimizerMap | None:
        """Those that step a round: of the lowest node that brought any, or else the server's."""
        if kind == "parameter":
            return self._for_parameters
        deciding = None
        for each in contributions:
            if each.optimizers is not None and (deciding is None or each.node < deciding.node):
                deciding = each
        return self._for_gradients if deciding is None else deciding.optimizers
