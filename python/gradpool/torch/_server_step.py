"""The server strategies: the server takes the wrapped optimizer's steps, and keeps its state."""

from collections import defaultdict
from typing import Any

import torch

from .._training.gradients import RankGradients
from .._training.strategies.server_strategy import ServerStrategy
from .._training.subset import Subset
from .._training.team import RollCall
from .._update.state import MASTER, State
from ._driver import Driver, overflow
from ._module import ModuleReplica
from ._sharing import share_hyperparameters
from ._translation import TorchState, Translator, from_server, to_server
from ._wrapper import Closure, parameters_of

# Half types' float32 copies go beside torch's two keys, where a plain optimizer ignores them.
_MASTERS = "master_weights"


class ServerStep(Driver):
    def __init__(
        self, strategy: ServerStrategy, replica: ModuleReplica, optimizer: torch.optim.Optimizer
    ) -> None:
        super().__init__(strategy.team, replica, optimizer)
        self._strategy = strategy
        self._translator = Translator(optimizer, self._own, len(replica.layout))
        self._others: frozenset[int] = frozenset()  # what only other ranks' optimizers train

    @property
    def dropped_steps(self) -> int:
        return self._strategy.dropped_steps

    def start(self) -> None:
        strategy, replica = self._strategy, self._replica
        strategy.usual_optimizer = self._translator.current().argument(replica.layout)
        strategy.live_buffers = replica.buffers
        strategy.start()
        trained = [index for index, p in self._own.parameters.items() if p.requires_grad]
        own = Subset.of(len(replica.layout), trained + replica.buffers)
        self._others = strategy.narrow(own).members - own.members
        with RollCall(self._team, "the reading of the state", everyone=True) as roll:
            state = self._for_server(self._optimizer.state)
            roll.note = b"has state" if state else b""
        if roll.notes[0]:
            strategy.load(lambda: state)

    def synchronize(self, weight: float | None) -> None:
        raise ValueError(
            "synchronize() does not apply to the server strategies, whose ranks never see the "
            "averaged gradients; to clip them, pass clip_grad_norm="
        )

    def step(self, closure: Closure | None, weight: float | None, overflowed: bool | None) -> Any:
        def step(optimizer: torch.optim.Optimizer, closure: Closure | None = None) -> Any:
            losses = []

            def contribute() -> RankGradients:
                if closure is not None:
                    with torch.enable_grad():
                        losses.append(closure())
                if overflowed:
                    raise overflow()
                return self._contribution(weight)

            self._strategy.step(contribute)
            return losses[0] if losses else None

        # This stands in for the wrapped optimizer's step(), so it runs that one's hooks.
        hooked = torch.optim.Optimizer.profile_hook_step(step)
        return hooked(self._optimizer) if closure is None else hooked(self._optimizer, closure)

    def join(self) -> None:
        if (ahead := self._strategy.join()) is not None:
            share_hyperparameters(self._team, self._optimizer, ahead)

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
        self._replica.release()

    def _contribution(self, weight: float | None) -> RankGradients:
        self._check_parameters()
        own = self._gradients_of(self._own.parameters, weight)
        own.optimizers = self._translator.current()
        if self._others:
            count = len(self._replica.layout)
            own.travelling = Subset.of(count, own.travelling.members | self._others)
        return own

    def _load(self, saved: dict[str, Any]) -> State:
        """Loads the wrapped optimizer, through its hooks, and returns its state for the server."""
        optimizer, hooked = self._optimizer, {}
        with optimizer.register_load_state_dict_pre_hook(lambda _, final: hooked.update(final)):
            optimizer.load_state_dict(saved)
        self._own.refresh()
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
        return to_server(state, self._own, self._translator.current(), self._replica)

    def _fetch(self) -> tuple[TorchState, dict[torch.Tensor, torch.Tensor]]:
        """The server's state of the optimizer's parameters, and apart from it their masters."""
        everything = from_server(self._strategy.state(), self._replica)
        state = {p: everything[p] for p in parameters_of(self._optimizer) if p in everything}
        masters = {p: entry.pop(MASTER) for p, entry in state.items() if MASTER in entry}
        return {p: entry for p, entry in state.items() if entry}, masters

    def _numbered(self, saved: dict[str, Any]) -> list[tuple[int, torch.Tensor]]:
        """The optimizer's parameters, each with the key that it has in a state dict."""
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        return list(zip(numbers, parameters_of(self._optimizer), strict=True))
