"""The served model: its versions, its optimizer state, and the arithmetic of closing a round."""

import contextlib
import math
from collections.abc import Iterable, Mapping

from ... import _native
from ..._base.wording import quoted
from ..._native import Tensors
from ..._protocol.messages import Kind, Shard
from ..._protocol.settings import Settings
from ..._tensors.layout import Indices, Layout
from ..._tensors.rounded_pulls import RoundedCopies
from ..._update.optimizers import OptimizerMap
from ..._update.row_rules import check_optimizers
from ..._update.stepper import Stepper, Term
from ...errors import TensorMismatchError
from .payloads import Push
from .records import Contribution
from .write_history import WriteHistory


class ServedModel:
    """Its `layout`, `store.pin` and `rounded.pull` are safe to use even while it changes.

    Attributes:
        store: The versions, each immutable.
        stepper: The optimizer state.
        running_sum: Under `deterministic=False`, of the open round's tensors, so that memory does
            not grow with the nodes. Otherwise the round holds each contribution whole.
        rounded: The quantised copies, for int8 and int4 pulls.
    """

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
        self._averaging = averaging = settings.averaging
        optimizer = settings.optimizer
        if shard is not None and isinstance(optimizer, Mapping):
            optimizer = {name: each for name, each in optimizer.items() if name in layout.index}
        own = None if optimizer is None else OptimizerMap.of(optimizer, layout)
        # By kind of round: the server's own optimizers, and whether the weights count.
        self._own: dict[Kind, OptimizerMap | None] = {"gradient": own, "parameter": own}
        if averaging.optimizer is not None:
            self._own["parameter"] = OptimizerMap.of(averaging.optimizer, layout)
        self._weighs: dict[Kind, bool] = {
            "gradient": not averaging.sorts,
            "parameter": not averaging.sorts and averaging.kind != "arithmetic",
        }
        self.stepper = Stepper(layout, settings.clip_grad_norm)
        self.running_sum = None if settings.deterministic else _native.Accumulator(layout.native)
        self.rounded = RoundedCopies(layout)
        self.store = _native.Store(values, version, shared)
        self.writes = WriteHistory(layout, self.store)
        self._round: _RoundSummary | None = None
        self._own_fit = False  # a cache: the state is known to suit the server's own optimizers

    @property
    def nbytes(self) -> int:
        summed = 0 if self.running_sum is None else self.running_sum.resident_bytes
        return self.store.resident_bytes + self.stepper.nbytes + self.rounded.nbytes + summed

    def check(self, new: Contribution) -> None:
        """Raises unless the round could close with `new` in it."""
        others, own = self._round, self._own[new.kind]
        if others is not None and others.kind != new.kind:
            raise ValueError(
                f"worker {new.node} sent {new.kind}s to a round that holds {others.kind}s"
            )
        brought = new.optimizers if new.kind == "gradient" else None
        if others is not None and (brought is None or others.decided_by <= new.node):
            brought, others = others.optimizers, None  # a lower node's optimizers step the round
        optimizers, held = brought or own, new.indices
        if new.rows:
            self._check_rows(new)
            held = new.held()
        if optimizers is None:
            if new.kind == "gradient":
                raise ValueError(
                    f"worker {new.node} sent gradients, but there is no optimizer; give optimizer= "
                    "to the server or to the push"
                )
            return
        if others is not None:  # its optimizers will also step what only the others hold
            check_optimizers(optimizers, self.layout, others.skips)
            self.stepper.check(optimizers, others.indices())
        if new.rows:
            check_optimizers(optimizers, self.layout, (each.tensor for each in new.rows))
        if new.optimizers is not None and new.optimizers is not optimizers:
            self.stepper.check(new.optimizers, held)
        if optimizers is own and not self._own_fit:
            with contextlib.suppress(ValueError):
                self.stepper.check(optimizers, None)
                self._own_fit = True
        if optimizers is not own or not self._own_fit:
            self.stepper.check(optimizers, held)

    def _check_rows(self, new: Contribution) -> None:
        if self._averaging.kind == "custom":
            raise ValueError("a custom rule takes whole tensors, not Rows; push dense gradients")
        skips = {} if self._round is None else self._round.skips
        for rows in new.rows or ():
            if skips.get(rows.tensor, rows.skip) != rows.skip:
                raise TensorMismatchError(
                    f"a request for rows of {quoted(self.layout.names[rows.tensor])} cuts the rows "
                    "otherwise than the rest of its round"
                )

    def check_own_optimizer(self) -> None:
        """Raises if the settings' optimizer is of another class than the state is for."""
        if (own := self._own["parameter"]) is not None:
            self.stepper.check(own, None)

    def optimizers_for(self, contributions: Iterable[Contribution]) -> OptimizerMap | None:
        """For gradients in node order: the first optimizers that any brought, or the server's."""
        return next((c.optimizers for c in contributions if c.optimizers), self._own["gradient"])

    def add_to_sum(self, new: Contribution, tensors: Tensors | None) -> None:
        assert self.running_sum is not None and tensors is not None and new.weight is not None
        self.running_sum.add(tensors, new.weight if self._weighs[new.kind] else 1.0, new.damping)

    def note_pending(self, new: Contribution) -> None:
        """Takes note of a contribution to a round that stays open. May be repeated."""
        self._round = self._round or _RoundSummary(new.kind)
        self._round.add(new)

    def end_round(self) -> None:
        self._round = None
        if self.running_sum is not None:
            self.running_sum.clear()

    def commit(self, pushes: list[Push], combined: Tensors | None, version: int) -> None:
        """Publishes `version`, the next one, in one pass, or raises with nothing changed.

        The pushes are in node order. `combined`, if given, stands for all their tensors.
        """
        kind, averaging = pushes[0][0].kind, self._averaging
        weighs, brought, has_rows = self._weighs[kind], None, False
        terms: list[Term] = []
        held: list[Indices] = []
        for each, pushed in pushes:
            assert each.weight is not None
            if kind == "gradient" or each.push is None:  # no client chooses a step of parameters
                brought = brought or each.optimizers
            has_rows = has_rows or bool(each.rows)
            held.append(each.held() if each.rows else each.indices)
            if pushed.tensors is not None:
                terms.append((pushed.tensors, each.weight if weighs else 1.0, each.damping))
        if averaging.sorts:  # where one with neither tensors nor weight would vote for zeros
            votes = [i for i, (each, _) in enumerate(pushes) if each.weight or held[i] != []]
            if votes:
                pushes, terms = [pushes[i] for i in votes], [terms[i] for i in votes]
        if combined is not None:
            terms, held = [(combined, 1.0, 1.0)], [combined.indices]
        optimizers = self._own[kind]
        if brought is not None:
            optimizers, self._own_fit = brought, False

        written = self.writes.expect(version, held)
        if has_rows:
            assert optimizers is not None
            with_rows = tuple(
                (p.tensors, (c.weight or 0.0) if weighs else 1.0, c.damping, tuple(p.rows))
                for c, p in pushes
            )
            norm = self.stepper.commit_rows(
                self.store, with_rows, self.running_sum, optimizers, averaging.trim
            )
            self.rounded.pause({rows.tensor for _, pushed in pushes for rows in pushed.rows})
        else:
            norm = self.stepper.commit(
                self.store,
                tuple(terms),
                self.running_sum,
                optimizers,
                kind == "parameter",
                clip=kind == "gradient" or averaging.optimizer is None,
                trim=averaging.trim,
            )
        if optimizers is not None:
            self.gradient_norm = norm if math.isfinite(norm) else None
        if written is not None:
            self.rounded.note_round(version, written)
        if self.rounded.followed:
            self.rounded.advance(self.store)

    def advance_to(self, version: int, values: Tensors, keeps_state: bool) -> None:
        """Publishes other values as a later version, as if a round had written every tensor."""
        self.writes.expect(version, [None])
        stepper = self.stepper if keeps_state else self.stepper.restored({})
        self.overwrite(values, stepper, version - self.store.version)

    def overwrite(self, values: Tensors, stepper: Stepper, advance: int = 0) -> None:
        """Replaces the current version and the optimizer state, or raises with neither changed."""
        rounded, self._own_fit = RoundedCopies(self.layout), False
        previous, self.stepper = self.stepper, stepper  # first, in case of a Ctrl-C just after
        try:
            self.store.overwrite(values, advance)
        except (MemoryError, OSError, ValueError):
            self.stepper = previous
            raise
        finally:
            self.rounded = rounded  # only now, or a pull could fill it with the old values


class _RoundSummary:
    """The pending contributions taken together, so that checking one more costs the same in any.

    Attributes:
        optimizers: The first that came from the lowest node that brought any, `decided_by`.
        skips: By table that has rows, their `RowSet.skip`.
    """

    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self.optimizers: OptimizerMap | None = None
        self.decided_by = math.inf
        self.skips: dict[int, int] = {}
        self._held: set[int] | None = set()

    def add(self, new: Contribution) -> None:
        if new.optimizers is not None and new.kind == "gradient" and new.node < self.decided_by:
            self.optimizers, self.decided_by = new.optimizers, new.node
        for rows in new.rows or ():
            self.skips[rows.tensor] = rows.skip
        if new.indices is None:
            self._held = None
        elif self._held is not None:
            self._held.update(new.indices, self.skips)

    def indices(self) -> Indices:
        """The tensors that any of them holds, whole or in rows."""
        return None if self._held is None else sorted(self._held)
