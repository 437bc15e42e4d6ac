"""The server strategies: the server takes the wrapped optimizer's steps, and keeps its state."""

from collections import defaultdict
from typing import Any

import torch

from .._training.roll_call import RollCall
from .._training.strategies.strategy import RankGradients, Strategy, checked_weight
from .._update.state import MASTER, State
from ._driver import Closure, Driver, overflow
from ._module import ModuleReplica
from ._translation import TorchState, from_server, groups_of, to_server
from ._wrapper import parameters_of

# Half types' float32 copies go beside torch's two keys, where a plain optimizer ignores them.
_MASTERS = "master_weights"


class ServerStep(Driver):
    def __init__(
        self, strategy: Strategy, replica: ModuleReplica, optimizer: torch.optim.Optimizer
    ) -> None:
        super().__init__(strategy, replica, optimizer)
        self._strategy = strategy

    def start(self) -> None:
        with RollCall(self._communicator, "the reading of the state", everyone=True) as roll:
            state = self._for_server(self._optimizer.state)
            roll.note = b"has state" if state else b""
        if roll.notes[0]:
            self._strategy.load(lambda: state)

    def synchronize(self, weight: float | None) -> None:
        raise ValueError(
            "synchronize() does not apply to the server strategies, whose ranks never see the "
            "averaged gradients; to clip them, pass clip_grad_norm="
        )

    def step(self, closure: Closure | None, weight: float | None, overflowed: bool | None) -> Any:
        loss = None

        def contribute() -> RankGradients:
            nonlocal loss
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            if overflowed:
                raise overflow()
            arrays, _ = self._entries(map(self._replica.index, parameters_of(self._optimizer)))
            groups = groups_of(self._optimizer, self._replica)
            return RankGradients(self._strategy.read(arrays), checked_weight(weight), groups)

        self._strategy.step(contribute)
        return loss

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
        def read() -> State:
            self._optimizer.load_state_dict(saved)
            # From the originals, since torch has rounded its own copy to the parameters' dtype.
            state = {p: dict(saved["state"].get(n, {})) for n, p in self._numbered(saved)}
            for number, parameter in self._numbered(saved):
                if number in saved.get(_MASTERS, ()) and parameter.element_size() == 2:
                    state[parameter][MASTER] = saved[_MASTERS][number]
            return self._for_server(state)

        self._strategy.load(read)

    def mirror_state(self) -> None:
        for parameter, entry in self._fetch()[0].items():
            self._optimizer.state[parameter] = {
                key: tensor if key == "step" else tensor.to(parameter)
                for key, tensor in entry.items()
            }

    def _for_server(self, state: TorchState) -> State:
        return to_server(state, groups_of(self._optimizer, self._replica), self._replica)

    def _fetch(self) -> tuple[TorchState, dict[torch.Tensor, torch.Tensor]]:
        """The server's state of the optimizer's parameters, and apart from it their masters."""
        everything = from_server(self._strategy.state(), self._replica)
        state = {p: everything[p] for p in parameters_of(self._optimizer) if p in everything}
        masters = {p: entry.pop(MASTER) for p, entry in state.items() if MASTER in entry}
        return {p: entry for p, entry in state.items() if entry}, masters

    def _numbered(self, saved: dict[str, Any]) -> list[tuple[int, torch.Tensor]]:
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        return list(zip(numbers, parameters_of(self._optimizer), strict=True))
