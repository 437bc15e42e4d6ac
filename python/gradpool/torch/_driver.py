"""The part of a torch step that depends on who takes it: the wrapped optimizer, or a server."""

import abc
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch

from .._tensors.arrays import Array
from .._training.strategies.strategy import Strategy
from ..errors import NonFiniteError
from ._module import ModuleReplica

Closure: TypeAlias = Callable[[], Any]


class Driver(abc.ABC):
    def __init__(
        self, strategy: Strategy, replica: ModuleReplica, optimizer: torch.optim.Optimizer
    ) -> None:
        self._communicator = strategy.communicator
        self._replica = replica
        self._optimizer = optimizer
        self._spoiled: list[int] = []

    @abc.abstractmethod
    def start(self) -> None:
        """Takes up the state that rank 0's optimizer already has."""

    @abc.abstractmethod
    def step(self, closure: Closure | None, weight: float | None, overflowed: bool | None) -> Any:
        """Returns the closure's loss.

        `overflowed` is None without a GradScaler, and if true on any rank is a NonFiniteError.
        """

    @abc.abstractmethod
    def synchronize(self, weight: float | None) -> None: ...

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def load_state_dict(self, saved: dict[str, Any]) -> None: ...

    def forget_gradients(self) -> None:  # noqa: B027 (optional)
        """The gradients are no longer those that `synchronize` averaged."""

    def follow(self, ahead: int) -> None:  # noqa: B027 (optional)
        """After a join, copies what the strategy does not know of from the rank that is ahead."""

    def mirror_state(self) -> None:  # noqa: B027 (optional)
        """Brings the wrapped optimizer's `state` up to date."""

    def note_refusal(self) -> None:
        """A forward pass that overflowed may have left NaNs in this rank's running statistics.

        They would have every later step refused, so they are withheld until a step replaces them.
        """
        self._spoiled = self._replica.buffers

    def _entries(self, parameters: Iterable[int]) -> tuple[list[Array | None], set[int]]:
        """Those parameters' gradients and the buffers, and which gradients are read in place."""
        replica = self._replica
        arrays: list[Array | None] = [None] * len(replica.layout)
        in_place = set()
        for index in parameters:
            parameter = replica.parameters[index]
            if (gradient := parameter.grad) is not None:
                same = gradient.dtype is parameter.dtype
                converted = gradient if same else gradient.to(parameter.dtype)
                arrays[index], direct = replica.array(index, converted, "gradient")
                if direct and same:
                    in_place.add(index)
        self._spoiled = [index for index in self._spoiled if replica.tensor(index).isnan().any()]
        for index in replica.buffers:
            if index not in self._spoiled:
                arrays[index], _ = replica.array(index, replica.tensor(index), "buffer")
        return arrays, in_place


def overflow() -> NonFiniteError:
    return NonFiniteError("GradScaler found a NaN or an infinity in the gradients")
