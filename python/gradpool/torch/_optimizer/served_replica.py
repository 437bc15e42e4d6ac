"""A torch optimizer that only holds settings: a server takes its steps and keeps its state."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from ..._base.wording import listed
from ..._training.edits import changed
from ..._training.gradients import RankGradients, Subset, checked_weight
from ..._training.options import Options
from ..._training.roll_call import Team
from ..._training.strategies.choice import GradientSyncStrategy
from ..._update.optimizers import Optimizers
from ..._update.state import MASTER, State
from ...errors import NonFiniteError
from .._wrapping.wrapper import Closure, parameters_of, unscale
from .gradients import Passes
from .replica import TorchReplica, TorchStep
from .scaling import Scaling, overflow
from .translation import TorchState, Translator, from_server, to_server

# Half types' float32 copies go beside torch's two keys, where a plain optimizer ignores them.
_MASTERS = "master_weights"


class ServedReplica(TorchReplica):
    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        share_frozen: bool,
        passes: Passes,
        options: Options,
    ) -> None:
        super().__init__(model, optimizer, share_frozen, passes, options)
        Translator(optimizer, self.optimized, len(self.layout)).current()  # raises if it cannot
        self._refuses_edits = passes.local.thorough = options.average == "backward"
        self._unshared: dict[int, object] = {}  # see _check_other_optimizers

    def agree(self, team: Team) -> None:
        super().agree(team)
        self._translator = Translator(self.optimizer, self.optimized, len(self.layout))
        synchronous = self.options.strategy is GradientSyncStrategy.PARAMETER_SERVER
        self._steps_with_others = synchronous and team.size > 1

    def synchronize(self, weight: float | None) -> None:
        raise ValueError(
            "synchronize() does not apply to the server strategies, whose ranks never see the "
            "averaged gradients; to clip them, pass clip_grad_norm="
        )

    # A step

    def delegate_step(
        self, step: Callable[[Any, float | None], None], call: TorchStep, weight: float | None
    ) -> None:
        """This stands in for the wrapped optimizer's step(), so it runs that one's hooks."""

        def stand_in(optimizer: torch.optim.Optimizer, closure: Closure | None = None) -> Any:
            call.closure = closure  # which a hook may have replaced
            if self._steps_with_others:
                self.co_optimizers.wait(self, "step", weight)
            try:
                step(call, weight)
            except NonFiniteError:
                self.passes.end_step()
                raise
            self.passes.end_step()
            return call.loss

        try:  # ahead of the hooks, which expect true gradients
            if call.scaling.scale is not None and weight != 0:
                self._unscale(call.scaling)
        except ValueError as error:
            call.error = error  # for `contribute`, whose errors reach every rank
        optimizer = self.optimizer
        if (
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch._C._autograd._profiler_enabled()
        ):  # otherwise torch's decorator would only cost time
            stand_in = torch.optim.Optimizer.profile_hook_step(stand_in)
        call.loss = (
            stand_in(optimizer) if call.closure is None else stand_in(optimizer, call.closure)
        )

    def contribute(self, call: TorchStep, weight: float | None) -> RankGradients:
        if call.closure is not None:
            with torch.enable_grad():
                call.loss = call.closure()
        if call.scaling.overflowed and weight != 0:
            raise overflow()
        if call.error is not None:
            raise call.error
        weight = checked_weight(weight)
        self.check_parameters()
        if self._steps_with_others:
            self._check_other_optimizers()
        if weight and self.passes.local:
            self._check_gradients()
        own = self.read_gradients(self.optimized.parameters, self.buffers, weight)
        own.optimizers = self._translator.current()
        return own

    def end_step(self) -> None:
        super().end_step()
        self._unshared = {}

    def _unscale(self, scaling: Scaling) -> None:
        self._check_gradients(scaling.scale if scaling.divisor is None else None)
        if scaling.divisor is not None:
            unscale(parameters_of(self.optimizer), scaling.divisor)
        self.passes.local.refresh(self.optimized.parameters.values())

    def _check_gradients(self, unscaled: float | None = None) -> None:
        self.passes.local.check_one_weight()
        if self._refuses_edits:
            self.passes.local.check_unedited(self.optimized.parameters, self.layout.names, unscaled)

    def _check_other_optimizers(self) -> None:
        """Raises if a parameter that nothing averages had a gradient, and has changed since."""
        before, trained = self._unshared, self.optimized.parameters
        outside = [
            i
            for i, p in self.co_optimizers.scope(self).items()
            if p.requires_grad and i not in trained
        ]
        now = self.fingerprints(outside)
        if stepped := [index for index in changed(before, now) if index in before]:
            raise ValueError(
                f"{listed([self.layout.names[i] for i in stepped])} has a gradient and has "
                "changed, as under a second optimizer, but a server strategy averages only its own "
                "optimizer's gradients; wrap that optimizer too, or use the all_reduce strategy"
            )
        parameters = self.parameters
        self._unshared = {
            i: each for i, each in now.items() if self.passes.local.has(parameters[i])
        }

    # The optimizer's state

    def server_optimizer(self) -> Optimizers | None:
        return self._translator.current().argument(self.layout)

    def trained(self) -> Subset:
        trained = [index for index, p in self.optimized.parameters.items() if p.requires_grad]
        return Subset.of(len(self.layout), trained + self.buffers)

    def initial_server_state(self) -> State:
        return self._for_server(self.optimizer.state)

    def state_dict(self, served: State | None = None) -> dict[str, Any]:
        optimizer = self.optimizer
        state, masters = self._from_server(served or {})
        own, optimizer.state = optimizer.state, defaultdict(dict, optimizer.state | state)
        try:
            saved = optimizer.state_dict()
        finally:
            optimizer.state = own
        if masters:
            saved[_MASTERS] = {n: masters[p] for n, p in self._numbered(saved) if p in masters}
        return saved

    def mirror_server_state(self, fetch: Callable[[], State]) -> None:
        for parameter, entry in self._from_server(fetch())[0].items():
            self.optimizer.state[parameter] = {
                key: tensor if key == "step" else tensor.to(parameter)
                for key, tensor in entry.items()
            }

    def load_server_state(self, saved: Any) -> State:
        """Loads the wrapped optimizer, through its hooks, and returns its state for the server."""
        optimizer, hooked = self.optimizer, {}
        with optimizer.register_load_state_dict_pre_hook(lambda _, final: hooked.update(final)):
            optimizer.load_state_dict(saved)
        self.optimized.refresh()
        state: TorchState = {}
        for number, parameter in self._numbered(hooked):
            entry = state[parameter] = dict(optimizer.state.get(parameter, ()))
            if parameter.element_size() != 2:
                continue
            # torch has rounded its copy to the half type, so take the original, unless a hook
            # has edited the copy.
            for key, original in hooked["state"].get(number, {}).items():
                loaded = entry.get(key)
                if torch.is_tensor(original) and torch.is_tensor(loaded):
                    entry[key] = original if torch.equal(original.to(loaded), loaded) else loaded
            if number in hooked.get(_MASTERS, ()):
                entry[MASTER] = hooked[_MASTERS][number]
        return self._for_server(state)

    def _for_server(self, state: TorchState) -> State:
        return to_server(state, self.optimized, self._translator.current(), self)

    def _from_server(self, served: State) -> tuple[TorchState, dict[torch.Tensor, torch.Tensor]]:
        """The server's state of the optimizer's parameters, and apart from it their masters."""
        everything = from_server(served, self)
        state = {p: everything[p] for p in parameters_of(self.optimizer) if p in everything}
        masters = {p: entry.pop(MASTER) for p, entry in state.items() if MASTER in entry}
        return {p: entry for p, entry in state.items() if entry}, masters

    def _numbered(self, saved: dict[str, Any]) -> list[tuple[int, torch.Tensor]]:
        """The optimizer's parameters, each with the key that it has in a state dict."""
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        return list(zip(numbers, parameters_of(self.optimizer), strict=True))
