"""A torch module and its optimizer, as a `Replica`."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec
import torch

from ..._base import checks
from ..._tensors.arrays import Array
from ..._training.batches import RankWeight
from ..._training.elastic.carry import Stateful
from ..._training.gradients import RankGradients, Subset, gradient_label
from ..._training.options import Options
from ..._training.replica import Replica, agreed_layout, broadcast_tree
from ..._training.roll_call import Team
from ..._update.state import State
from .._model.arrays import Order, memory_order, to_sparse_gradient
from .._model.module import ModuleTensors
from .._wrapping.wrapper import Closure, check_optimizer, parameters_of
from . import hyperparameters as _hyperparameters
from .co_optimizers import CoOptimizers
from .gradients import Passes
from .implicit_carry import uncarried
from .scaling import Scaling

if TYPE_CHECKING:
    from .averaging import ModuleAverager


class TorchStep(msgspec.Struct):
    """The arguments of a `step()`, and what it has found so far."""

    closure: Closure | None
    scaling: Scaling
    loss: Any = None  # the closure's
    error: Exception | None = None  # to be raised in the next roll call


class TorchReplica(ModuleTensors, Replica):
    """Under a collective strategy. `ServedReplica` adds what a server needs.

    Attributes:
        optimized: The optimizer's parameters.
        averageable: The module's parameters that have any elements, by index.
        tables: Those whose gradients have been, or will be, sparse. None refuses sparse gradients.
        collective: Whether all the module's gradients are averaged, and not only the optimizer's.
        in_backward: Whether that is done when `backward()` ends.
        averager: What does it, a weak proxy, since the strategy owns it.
    """

    averager: "ModuleAverager"

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        share_frozen: bool,
        passes: Passes,
        options: Options,
    ) -> None:
        check_optimizer(optimizer)
        if options.elastic and isinstance(optimizer, torch.optim.LBFGS):
            raise ValueError(
                "elastic= cannot take LBFGS: it changes the model several times within one step, "
                "so a step that loses a rank could not be undone"
            )
        self.collective = not options.uses_server
        overlaps = options.overlap is not None and checks.flag("overlap", options.overlap)
        if overlaps and not (self.collective and options.average == "backward"):
            raise ValueError(
                "overlap=True applies only to the all_reduce and hierarchical strategies, "
                "with average='backward'"
            )
        Replica.__init__(self)
        ModuleTensors.__init__(
            self, model, share_frozen=share_frozen, buffer_sync=options.buffer_sync
        )
        self.optimizer, self.passes, self.options = optimizer, passes, options
        self.optimized = self.inventory_of(optimizer)  # raises before anything is overwritten
        self.co_optimizers = CoOptimizers()
        self._model = model
        self._nan_buffers: list[int] = []  # see note_non_finite

    def agree(self, team: Team) -> None:
        """Takes rank 0's order of tensors, and each tensor's memory order if all ranks share it.

        That saves copying a channels_last tensor. But others may pull from a given server by shape.
        """
        names = self.layout.names if self.options.server is None else ()
        own = {name: order for name in names if (order := memory_order(self._named(name)))}
        layout, notes = agreed_layout(team, self.layout, msgspec.msgpack.encode(own))
        everyone = [msgspec.msgpack.decode(note, type=dict[str, Order]) for note in notes]
        shared = {n: order for n, order in own.items() if all(e.get(n) == order for e in everyone)}
        self.rearrange(layout.names, list(map(shared.get, layout.names)))

        self.team, self._label = team, gradient_label(team.rank)
        self.live_buffers = self.buffers
        self.optimized = self.inventory_of(self.optimizer)
        self.index_of = {id(parameter): index for index, parameter in self.parameters.items()}
        self.averageable = {index: p for index, p in self.parameters.items() if p.numel()}
        sparse = {self.layout.index[name] for name in self.inventory.sparse_tables()}
        self.tables = sparse if self.collective else None
        alone = team.size == 1 and not team.elastic  # and will stay so
        self.in_backward = self.collective and self.options.average == "backward" and not alone
        self.passes.averaged.keeps = team.size > 1
        self.co_optimizers = CoOptimizers.of(team, self.options)
        self.co_optimizers.add(self)

    def release(self) -> None:
        self.co_optimizers.remove(self)
        ModuleTensors.release(self)

    def check_parameters(self) -> None:
        """Raises if the model or the optimizer has gained a parameter that cannot be shared."""
        self.inventory.check_unchanged()
        self.optimized.refresh()

    # Backward passes

    def before_accumulate(self, parameter: torch.Tensor) -> None:
        weight = self.pass_weight()
        if weight.per_pass and not weight.value():
            self.passes.averaged.keep_mean(parameter)
        self.passes.averaged.reopen(parameter, fold=weight.per_pass)
        if id(parameter) not in self.passes.accumulated:  # a reentrant pass may have come first
            self.passes.local.before_pass(parameter, weight.of_pass)

    def after_accumulate(self, parameter: torch.Tensor) -> None:
        self.passes.accumulated[id(parameter)] = parameter
        if self.in_backward and self.averager.overlaps and self.averages_now(parameter):
            self.averager.gradient_ready(self.index_of[id(parameter)], self.pass_weight().value())

    def end_pass(self) -> bool:
        """Returns whether the pass that has just ended calls for a mean."""
        accumulated, self.passes.accumulated = self.passes.accumulated.values(), {}
        if (scope := self.co_optimizers.scope(self)) is not self.averageable:
            accumulated = {id(p): p for p in accumulated if self.index_of[id(p)] in scope}.values()
        if any(map(self.averages_now, accumulated)):
            return True
        self.passes.local.after_pass(accumulated, self.pass_weight().of_pass)
        return False

    def averages_now(self, parameter: torch.Tensor) -> bool:
        """Whether to average its gradient now, which any of its wrappers' `no_sync()` stops."""
        if not self.in_backward or self.passes.no_sync or self.passes.weight.lost:
            return False
        others = self.co_optimizers.others(self)
        return not any(each.passes.no_sync and id(parameter) in each.index_of for each in others)

    def pass_weight(self) -> RankWeight:
        """This wrapper's, or if it was given none, another's, since one batch serves them all."""
        if (own := self.passes.weight).value() is not None:
            return own
        weights = (each.passes.weight for each in self.co_optimizers.others(self))
        return next((each for each in weights if each.value() is not None), own)

    def synchronize(self, weight: float | None) -> None:
        """Averages the `.grad`s ahead of the step."""
        self.co_optimizers.wait(self, "synchronize", weight)
        self.averager.wait("synchronize", self.step_scope(), weight)

    def step_scope(self) -> dict[int, torch.Tensor]:
        """What a step averages. That includes a parameter which a newer wrapper trains too."""
        scope = self.co_optimizers.scope(self)
        if scope is self.averageable or self.optimized.parameters.keys() <= scope.keys():
            return scope
        averaged, trained = self.passes.averaged, self.optimized.parameters
        unaveraged = {
            i: p
            for i, p in trained.items()
            if p.numel() and (averaged.used is None or averaged.shows(p))
        }
        return dict(sorted((scope | unaveraged).items()))

    # A step

    def read_gradients(
        self, parameters: Mapping[int, torch.Tensor], buffers: list[int], weight: float
    ) -> RankGradients:
        """Reads gradients and buffers. A frozen parameter without a `.grad` is not synced.

        A rank with no weight gives no values. Its loss may be a mean of nothing, and so a NaN.
        """
        tables = self.tables
        arrays: list[Array | None] = [None] * len(self.layout.specs)
        synced, sparse = bytearray(len(arrays)), {}
        if buffers and self._nan_buffers:
            self._nan_buffers = [i for i in self._nan_buffers if self.tensor(i).isnan().any()]
        given = [i for i in buffers if i not in self._nan_buffers] if buffers and weight else []
        values = dict(zip(given, map(self.tensor, given), strict=True))
        mirrored, targets = {}, {}
        if self.mirror is not None and weight:
            mirrored = self.mirror.download({i: p.grad for i, p in parameters.items()} | values)
            # A slot's mean can be written over it, and uploaded from there.
            targets = {index: slot for index, slot in mirrored.items() if index in parameters}
        for index, parameter in parameters.items():
            if not weight or (gradient := parameter.grad) is None:
                synced[index] = parameter.requires_grad and not (tables and index in tables)
                continue
            if gradient.dtype is not parameter.dtype:
                gradient = gradient.to(parameter.dtype)
            if tables is not None and gradient.is_sparse and gradient.sparse_dim():
                tables.add(index)
                sparse[index] = to_sparse_gradient(gradient)
                continue
            synced[index] = True
            if (array := mirrored.get(index)) is None:
                array, _ = self.array(index, gradient, "gradient")
            arrays[index] = array
        for index in buffers:
            synced[index] = True
            if (array := mirrored.get(index)) is None and index in values:
                array, _ = self.array(index, values[index], "buffer")
            arrays[index] = array
        return RankGradients(
            self.layout.read(arrays, self._label, partial=True),
            weight,
            Subset.flagged(bytes(synced)),
            targets=targets,
            has_buffers=len(values) == len(buffers),
            sparse=sparse,
        )

    def note_non_finite(self) -> None:
        """Follows a step that was refused as not finite.

        Its forward pass may have left NaNs in this rank's running statistics. They would have every
        later step refused too, so such buffers are withheld until a step replaces them.
        """
        self._nan_buffers = self.buffers

    def end_step(self) -> None:
        self.passes.end_step()

    # The optimizer

    def state_dict(self, served: State | None = None) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, saved: Any) -> None:
        self.optimizer.load_state_dict(saved)

    def snapshot_state(self) -> Callable[[], None]:
        optimizer = self.optimizer
        kept = dict(optimizer.state)  # enough, since entries are replaced whole

        def put_back() -> None:
            optimizer.state.clear()
            optimizer.state.update(kept)

        return put_back

    def share_state(self, team: Team, root: int) -> None:
        with contextlib.suppress(ValueError):  # no step has taken a parameter that is refused
            self.optimized.refresh()
        parameters, state = list(self.optimized.parameters.values()), self.optimizer.state
        entries = broadcast_tree(
            team,
            root,
            lambda: [state.get(parameter, {}) for parameter in parameters],
            devices=[parameter.device for parameter in parameters],
            subclasses=True,
            having=f"an optimizer of {len(parameters)} parameters",
        )
        if team.rank != root and not team.keeps_own_state:
            for parameter, entry in zip(parameters, entries, strict=True):
                state.pop(parameter, None)
                if entry:
                    state[parameter] = entry

    def share_hyperparameters(self, team: Team, root: int) -> None:
        _hyperparameters.share(team, self.optimizer, root)

    def hyperparameters(self) -> bytes:
        return _hyperparameters.encode(self.optimizer)

    def take_hyperparameters(self, encoded: bytes) -> None:
        _hyperparameters.take(self.optimizer, encoded)

    def construction(self) -> tuple[str, str]:
        return _hyperparameters.construction(self.optimizer)

    def implicit_carry(self, listed: Sequence[Stateful]) -> list[Stateful]:
        for each in listed:
            # Its step() fails until it has scaled something, and a first share may be empty.
            if isinstance(each, torch.amp.GradScaler):
                each.scale(torch.ones((), device=parameters_of(self.optimizer)[0].device))
        return uncarried(self._model, self.optimizer, listed)
