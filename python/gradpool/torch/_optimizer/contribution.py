"""A module's gradients and buffers as one rank's part in a step."""

from collections.abc import Mapping

import torch

from ..._tensors.arrays import Array
from ..._training.gradients import RankGradients, gradient_label
from ..._training.subset import Subset
from .._model import sparse as _sparse
from .._model.module import ModuleReplica


class Contributions:
    """Reads them from a replica.

    Attributes:
        tables: The parameters whose gradients have been, or will be, sparse. None refuses those.
    """

    def __init__(self, replica: ModuleReplica, rank: int, tables: set[int] | None) -> None:
        self.tables = tables
        self._replica = replica
        self._label = gradient_label(rank)
        self._spoiled: list[int] = []  # see note_refusal

    def note_refusal(self) -> None:
        """Follows a step that was refused as not finite.

        Its forward pass may have left NaNs in this rank's running statistics. They would have every
        later step refused too, so such buffers are withheld until a step replaces them.
        """
        self._spoiled = self._replica.buffers

    def gradients(self, parameters: Mapping[int, torch.Tensor], weight: float) -> RankGradients:
        return self._read(parameters, [], weight)

    def buffers(self, weight: float) -> RankGradients:
        return self._read({}, self._replica.buffers, weight)

    def both(self, parameters: Mapping[int, torch.Tensor], weight: float) -> RankGradients:
        return self._read(parameters, self._replica.buffers, weight)

    def _read(
        self, parameters: Mapping[int, torch.Tensor], buffers: list[int], weight: float
    ) -> RankGradients:
        """Frozen parameters without a `.grad` stay home.

        A rank with no weight gives no values. Its loss may be a mean of nothing, and so a NaN.
        """
        replica, tables = self._replica, self.tables
        arrays: list[Array | None] = [None] * len(replica.layout.specs)
        travelling, sparse = bytearray(len(arrays)), {}
        gradients = {index: p.grad if weight else None for index, p in parameters.items()}
        if buffers and self._spoiled:
            self._spoiled = [i for i in self._spoiled if replica.tensor(i).isnan().any()]
        values = {i: replica.tensor(i) for i in buffers if weight and i not in self._spoiled}
        mirrored = {} if replica.mirror is None else replica.mirror.download(gradients | values)
        for index, parameter in parameters.items():
            if (gradient := gradients[index]) is None:
                travelling[index] = parameter.requires_grad and not (tables and index in tables)
                continue
            if gradient.dtype is not parameter.dtype:
                gradient = gradient.to(parameter.dtype)
            if tables is not None and gradient.is_sparse and gradient.sparse_dim():
                tables.add(index)
                sparse[index] = _sparse.from_torch(gradient)
                continue
            travelling[index] = True
            if (array := mirrored.get(index)) is None:
                array, _ = replica.array(index, gradient, "gradient")
            arrays[index] = array
        for index in buffers:
            travelling[index] = True
            if (array := mirrored.get(index)) is None and index in values:
                array, _ = replica.array(index, values[index], "buffer")
            arrays[index] = array
        return RankGradients(
            replica.layout.read(arrays, self._label, partial=True),
            weight,
            Subset.flagged(bytes(travelling)),
            # A slot's mean can be written over it, and uploaded from there.
            targets={index: slot for index, slot in mirrored.items() if index in parameters},
            has_buffers=len(values) == len(buffers),
            sparse=sparse,
        )
