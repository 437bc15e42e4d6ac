"""The server strategies: the server takes the wrapped optimizer's steps, and keeps its state."""

from collections import defaultdict
from typing import Any

import torch

from ..._base.wording import listed
from ..._training.edits import changed
from ..._training.gradients import RankGradients, checked_weight
from ..._training.strategies.server_strategy import ServerStrategy
from ..._training.subset import Subset
from ..._training.team import RollCall
from ..._update.state import MASTER, State
from ...errors import NonFiniteError
from .._model.module import ModuleReplica
from .._wrapping.scaling import Scaling
from .._wrapping.sharing import share_hyperparameters
from .._wrapping.translation import TorchState, Translator, from_server, to_server
from .._wrapping.wrapper import Closure, parameters_of, unscale
from .driver import Driver, overflow
from .passes import Passes
from .peers import Peers

# Half types' float32 copies go beside torch's two keys, where a plain optimizer ignores them.
_MASTERS = "master_weights"


class ServerStep(Driver):
    def __init__(
        self,
        strategy: ServerStrategy,
        replica: ModuleReplica,
        optimizer: torch.optim.Optimizer,
        passes: Passes,
    ) -> None:
        self._synchronous = strategy.quorum() == strategy.team.size
        peers = Peers.of(strategy.team) if self._synchronous else Peers()
        super().__init__(strategy.team, replica, optimizer, passes, peers)
        self._refuses_edits = strategy.options.average == "backward"
        passes.local.thorough = self._refuses_edits
        self._unshared: dict[int, object] = {}  # see _check_other_optimizers
        self._strategy = strategy
        self._translator = Translator(optimizer, self.trained, len(replica.layout))
        self._others: frozenset[int] = frozenset()  # what only other ranks' optimizers train

    @property
    def dropped_steps(self) -> int:
        return self._strategy.dropped_steps

    def start(self) -> None:
        strategy, replica = self._strategy, self.replica
        strategy.usual_optimizer = self._translator.current().argument(replica.layout)
        strategy.live_buffers = replica.buffers
        strategy.start()
        trained = [index for index, p in self.trained.parameters.items() if p.requires_grad]
        own = Subset.of(len(replica.layout), trained + replica.buffers)
        self._others = strategy.narrow(own).members - own.members
        with RollCall(self.team, "the reading of the state", everyone=True) as roll:
            state = self._for_server(self._optimizer.state)
            roll.note = b"has state" if state else b""
        if roll.notes[0]:
            strategy.offer_state(lambda: state)  # a server that has stepped is further on
        self.peers.add(self)

    def synchronize(self, weight: float | None) -> None:
        raise ValueError(
            "synchronize() does not apply to the server strategies, whose ranks never see the "
            "averaged gradients; to clip them, pass clip_grad_norm="
        )

    def step(self, closure: Closure | None, weight: float | None, scaling: Scaling) -> Any:
        def step(optimizer: torch.optim.Optimizer, closure: Closure | None = None) -> Any:
            losses = []

            def contribute() -> RankGradients:
                if closure is not None:
                    with torch.enable_grad():
                        losses.append(closure())
                if scaling.overflowed and weight != 0:
                    raise overflow()
                if failure is not None:
                    raise failure
                return self._contribution(checked_weight(weight))

            self.peers.wait(self, "step", weight)
            try:
                self._strategy.step(contribute)
            except NonFiniteError:
                self.passes.end_step()
                raise
            self.passes.end_step()
            return losses[0] if losses else None

        failure = None
        try:  # ahead of the hooks, which expect true gradients, but raised on every rank
            if scaling.scale is not None and weight != 0:
                self._unscale(scaling)
        except ValueError as error:
            failure = error
        # This stands in for the wrapped optimizer's step(), so it runs that one's hooks.
        hooked = torch.optim.Optimizer.profile_hook_step(step)
        return hooked(self._optimizer) if closure is None else hooked(self._optimizer, closure)

    def join(self) -> None:
        self.passes.end_step()
        self._unshared = {}
        if (ahead := self._strategy.join()) is not None:
            share_hyperparameters(self.team, self._optimizer, ahead)

    def state_dict(self) -> dict[str, Any]:
        optimizer = self._optimizer
        state, masters = self._fetch()
        own, optimizer.state = optimizer.state, defaultdict(dict, optimizer.state | state)
        try:
            saved = optimizer.state_dict()
        finally:
            optimizer.state = own
        if masters:
            saved[_MASTERS] = {n: masters[p] for n, p in self._numbered(saved) if p in masters}
        return saved

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._strategy.begin_load()
        self._strategy.load(lambda: self._load(saved))

    def mirror_state(self) -> None:
        for parameter, entry in self._fetch()[0].items():
            self._optimizer.state[parameter] = {
                key: tensor if key == "step" else tensor.to(parameter)
                for key, tensor in entry.items()
            }

    def finish(self) -> None:
        self._strategy.finish()

    def release(self, failed: bool) -> None:
        self._strategy.release(failed)
        super().release(failed)

    def _unscale(self, scaling: Scaling) -> None:
        self._check_gradients(scaling.scale if scaling.divisor is None else None)
        if scaling.divisor is not None:
            unscale(parameters_of(self._optimizer), scaling.divisor)
        self.passes.local.refresh(self.trained.parameters.values())

    def _check_gradients(self, unscaled: float | None = None) -> None:
        self.passes.local.check_one_weight()
        if self._refuses_edits:
            names, trained = self.replica.layout.names, self.trained.parameters
            self.passes.local.check_unedited({names[i]: p for i, p in trained.items()}, unscaled)

    def _check_other_optimizers(self) -> None:
        """Raises if a parameter that nothing averages had a gradient, and has changed since."""
        if not self._synchronous or self.team.size == 1:
            return
        before, trained = self._unshared, self.trained.parameters
        outside = [
            i for i, p in self.peers.scope(self).items() if p.requires_grad and i not in trained
        ]
        now = self.replica.fingerprints(outside)
        if stepped := [index for index in changed(before, now) if index in before]:
            raise ValueError(
                f"{listed([self.replica.layout.names[i] for i in stepped])} has a gradient and has "
                "changed, as under a second optimizer, but a server strategy averages only its own "
                "optimizer's gradients; wrap that optimizer too, or use the all_reduce strategy"
            )
        parameters = self.replica.parameters
        self._unshared = {
            i: each for i, each in now.items() if self.passes.local.has(parameters[i])
        }

    def _contribution(self, weight: float) -> RankGradients:
        self._check_parameters()
        self._check_other_optimizers()
        if weight:
            self._check_gradients()
        own = self.contributions.both(self.trained.parameters, weight)
        own.optimizers = self._translator.current()
        if self._others:
            count = len(self.replica.layout)
            own.travelling = Subset.of(count, own.travelling.members | self._others)
        return own

    def _load(self, saved: dict[str, Any]) -> State:
        """Loads the wrapped optimizer, through its hooks, and returns its state for the server."""
        optimizer, hooked = self._optimizer, {}
        with optimizer.register_load_state_dict_pre_hook(lambda _, final: hooked.update(final)):
            optimizer.load_state_dict(saved)
        self.trained.refresh()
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
        return to_server(state, self.trained, self._translator.current(), self.replica)

    def _fetch(self) -> tuple[TorchState, dict[torch.Tensor, torch.Tensor]]:
        """The server's state of the optimizer's parameters, and apart from it their masters."""
        everything = from_server(self._strategy.state(), self.replica)
        state = {p: everything[p] for p in parameters_of(self._optimizer) if p in everything}
        masters = {p: entry.pop(MASTER) for p, entry in state.items() if MASTER in entry}
        return {p: entry for p, entry in state.items() if entry}, masters

    def _numbered(self, saved: dict[str, Any]) -> list[tuple[int, torch.Tensor]]:
        """The optimizer's parameters, each with the key that it has in a state dict."""
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        return list(zip(numbers, parameters_of(self._optimizer), strict=True))
