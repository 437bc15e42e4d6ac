"""The part of a torch step that depends on who takes it: the wrapped optimizer, or a server."""

import abc
import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from .._tensors.arrays import Array
from .._training.gradients import RankGradients, checked_weight, gradient_label
from .._training.subset import Subset
from .._training.team import Team
from ..errors import NonFiniteError
from . import _sparse
from ._mixed_scales import AveragingWatch
from ._module import ModuleReplica
from ._wrapper import Closure


class Driver(abc.ABC):
    """Takes the steps of a `DistributedOptimizer`. It is the `Lifecycle` of the wrapper's job."""

    def __init__(
        self, team: Team, replica: ModuleReplica, optimizer: torch.optim.Optimizer
    ) -> None:
        self._team = team
        self._replica = replica
        self._optimizer = optimizer
        self._own = replica.inventory_of(optimizer)
        self._label = gradient_label(team.rank)
        self._spoiled: list[int] = []  # see note_refusal
        # The parameters whose gradients have been, or will be, sparse. None if those are refused.
        self._tables: set[int] | None = None
        self.averaging_watch = AveragingWatch(optimizer, team.size)

    @property
    def dropped_steps(self) -> int:
        return 0

    @abc.abstractmethod
    def start(self) -> None:
        """Gives every rank the same model, and the state that rank 0's optimizer already has."""

    @abc.abstractmethod
    def step(self, closure: Closure | None, weight: float | None, overflowed: bool | None) -> Any:
        """Takes a step, and returns the closure's loss.

        `overflowed` is None without a GradScaler, and if true on any rank is a NonFiniteError.
        """

    @abc.abstractmethod
    def synchronize(self, weight: float | None) -> None:
        """Averages the `.grad`s ahead of the step."""

    @abc.abstractmethod
    def join(self) -> None:
        """Waits for every rank, and leaves all with the same model and optimizer."""

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def load_state_dict(self, saved: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def release(self, failed: bool) -> None: ...

    def finish(self) -> None:  # noqa: B027 (optional)
        pass

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Keeps the backward passes in a `with` block from sending gradients early."""
        return contextlib.nullcontext()

    def forget_gradients(self) -> None:  # noqa: B027 (optional)
        """Notes that the gradients are no longer those that `synchronize` averaged."""

    def mirror_state(self) -> None:  # noqa: B027 (optional)
        """Brings the wrapped optimizer's `state` up to date."""

    def note_refusal(self) -> None:
        """Follows a step that was refused as not finite.

        Its forward pass may have left NaNs in this rank's running statistics. They would have every
        later step refused too, so such buffers are withheld until a step replaces them.
        """
        self._spoiled = self._replica.buffers

    def _check_parameters(self) -> None:
        """Raises if the model or the optimizer has gained a parameter that cannot be shared."""
        self._replica.inventory.check_unchanged()
        self._own.refresh()

    def _gradients_of(
        self, parameters: Mapping[int, torch.Tensor], weight: float | None
    ) -> RankGradients:
        """Those parameters' gradients and the buffers. Frozen ones without a `.grad` stay home."""
        replica = self._replica
        arrays: list[Array | None] = [None] * len(replica.layout.specs)
        travelling, in_place = bytearray(len(arrays)), set()
        tables, sparse = self._tables, {}
        mirrored: dict[int, Array] = {}
        if replica.mirror is not None:
            gradients = {index: parameter.grad for index, parameter in parameters.items()}
            buffers = {index: replica.tensor(index) for index in replica.buffers}
            mirrored = replica.mirror.download(gradients | buffers)
        for index, parameter in parameters.items():
            if (gradient := parameter.grad) is None:
                travelling[index] = parameter.requires_grad and not (tables and index in tables)
                continue
            same = gradient.dtype is parameter.dtype
            converted = gradient if same else gradient.to(parameter.dtype)
            if tables is not None and gradient.is_sparse and gradient.sparse_dim():
                tables.add(index)
                sparse[index] = _sparse.from_torch(converted)
                continue
            travelling[index] = True
            if index in mirrored:  # its mean can then be written over it, and uploaded from there
                arrays[index], direct = mirrored[index], True
            else:
                arrays[index], direct = replica.array(index, converted, "gradient")
            if direct and same:
                in_place.add(index)
        if self._spoiled:
            self._spoiled = [i for i in self._spoiled if replica.tensor(i).isnan().any()]
        for index in replica.buffers:
            travelling[index] = True
            if index in self._spoiled:
                continue
            if index in mirrored:
                arrays[index] = mirrored[index]
            else:
                arrays[index], _ = replica.array(index, replica.tensor(index), "buffer")
        return RankGradients(
            replica.layout.read(arrays, self._label, partial=True),
            checked_weight(weight),
            Subset.flagged(bytes(travelling)),
            in_place=in_place,
            has_buffers=not self._spoiled,
            sparse=sparse,
        )


def overflow() -> NonFiniteError:
    return NonFiniteError("GradScaler found a NaN or an infinity in the gradients")
