"""What a synchronisation strategy is given, and what it must do.

To add one, subclass `Strategy` (or `AllReduce` or `ServerStrategy`) and list it in choice.py.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterable
from typing import ClassVar, Protocol

import msgspec

from ..._base import checks
from ..._collective import Communicator
from ..._native import Tensors
from ..._protocol.settings import Staleness
from ..._tensors.compression import Compression
from ..._tensors.layout import Layout, Output
from ..._update.optimizers import OptimizerMap
from ..._update.state import State
from ...errors import NonFiniteError
from ..server_access import ServerOrClient


class Replica(Protocol):
    """A rank's copy of the model."""

    layout: Layout

    def agree(self, communicator: Communicator) -> None:
        """Settles on the same `layout` as the other ranks, or raises on all."""

    def bind(self) -> Output:
        """Every tensor as it is now, for reading and then writing in place."""


@dataclasses.dataclass(frozen=True)
class StrategyOptions:
    server: ServerOrClient | None
    clip_grad_norm: float | None
    staleness: Staleness | None
    compression: Compression


@dataclasses.dataclass(slots=True)
class RankGradients:
    """One rank's part in a step."""

    tensors: Tensors
    weight: float
    groups: OptimizerMap | None
    chosen: bool = False  # whether `groups` was given for this step, and so outranks a default

    def proposal(self) -> bytes:
        """A note for `deciding`."""
        encoded = b"" if self.groups is None else self.groups.encoded
        return msgspec.msgpack.encode((not self.chosen, encoded))

    def deciding(self, proposals: Iterable[bytes]) -> OptimizerMap | None:
        """The groups of the lowest rank that chose some for this step, else that has any."""
        offers = [msgspec.msgpack.decode(each, type=tuple[bool, bytes]) for each in proposals]
        best = min((offer for offer in offers if offer[1]), key=lambda o: o[0], default=None)
        if best is None or (self.groups is not None and best[1] == self.groups.encoded):
            return self.groups
        return OptimizerMap.decode(best[1])


def checked_weight(weight: object) -> float:
    return 1.0 if weight is None else checks.number("weight", weight)


class Strategy(abc.ABC):
    """Keeps the ranks' replicas together. Construction does no I/O.

    Methods take functions where users' input is involved. A strategy calls them inside a roll call,
    so that one rank's bad input cannot leave the others waiting.
    """

    uses_server: ClassVar[bool]

    def __init__(
        self, communicator: Communicator, replica: Replica, options: StrategyOptions
    ) -> None:
        self.communicator = communicator
        self.replica = replica
        self.layout = replica.layout
        self.options = options
        self.dropped_steps = 0
        self._steps = 0  # since the last join
        self._wording = f"gradient {{}} from rank {communicator.rank}"

    def read(self, gradients: object) -> Tensors:
        return self.layout.read(gradients, self._wording, partial=True)

    def non_finite(self, rank: int, index: int) -> NonFiniteError:
        kind = "buffer" if self.layout.specs[index].buffer else "gradient"
        return self.layout.non_finite(index, f"{kind} {{}} from rank {rank}")

    @abc.abstractmethod
    def start(self) -> None:
        """Gives every replica the same values."""

    @abc.abstractmethod
    def step(self, contribute: Callable[[], RankGradients]) -> None:
        """Updates the replica."""

    @abc.abstractmethod
    def join(self) -> int | None:
        """Waits for every rank, and leaves all with the same parameters and state.

        Returns the rank that has taken the most steps since the last join, or None if all tie.
        """

    @abc.abstractmethod
    def state(self) -> State:
        """A copy of the optimizer state. Needs no other rank."""

    @abc.abstractmethod
    def load(self, read_state: Callable[[], State]) -> None:
        """Takes up rank 0's state and parameters."""

    def finish(self) -> None:  # noqa: B027 (optional)
        """Follows the last join, while every rank is still there."""

    def release(self, failed: bool) -> None:  # noqa: B027 (optional)
        """Frees what it holds, without waiting. `start` may have failed, or never run."""
