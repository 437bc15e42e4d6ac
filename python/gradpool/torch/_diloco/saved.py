"""The entry that DiLoCo adds to its optimizer's `state_dict()`.

It holds only tensors and plain values, so `torch.load(weights_only=True)` reads it.
"""

from typing import Annotated, Any, Self

import msgspec
import numpy as np
import torch

from ..._protocol.messages import Count
from ..._tensors.arrays import Array
from .._model.arrays import as_tensor, to_array

KEY = "gradpool_diloco"

_Weight = Annotated[float, msgspec.Meta(ge=0, le=np.finfo(float).max.item())]


class SavedFlight(msgspec.Struct):
    """A push whose answer the worker had not taken in."""

    version: Count | None  # that holds it, if it was accepted
    steps: Count
    covered: Count
    weight: _Weight
    pushed: dict[str, Array]  # by the clock, the parameters' values at the push


class SavedResiduals(msgspec.Struct):
    """Error feedback's state for one server, as `Compressor.export` gives it."""

    numbers: dict[str, list[float]]
    arrays: dict[str, Array]


class SavedPosition(msgspec.Struct):
    """Where a worker is in the job and in its turn. Ranks but the first save only `steps`."""

    steps: Count
    anchors: list[str] = []  # each fragment's digest
    turn: Count = 0
    into_turn: Count = 0
    covered: list[Count] = []  # by fragment, the steps that it has not sent
    weights: list[_Weight] = []  # and the sum of their weights
    weighted: bool | None = None
    flight: SavedFlight | None = None
    residuals: list[SavedResiduals] = []
    synced_steps: Count | None = None  # the job's at the worker's last round, or fewer
    rows: Count = 0  # that the job's loaders had been handed, or more

    def __post_init__(self) -> None:
        if not len(self.anchors) == len(self.covered) == len(self.weights):
            raise ValueError("its lists differ in length")

    def entry(self) -> dict[str, Any]:
        return {name: _plain(value) for name, value in msgspec.structs.asdict(self).items()}

    @classmethod
    def of(cls, entry: object) -> Self:
        try:
            return msgspec.convert(entry, cls, dec_hook=_array)
        except msgspec.ValidationError as error:
            raise ValueError(f"the state's entry {KEY!r} is malformed: {error}") from None


def _plain(value: Any) -> Any:
    """A copy, with dicts for structs and tensors for arrays."""
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return as_tensor(value.copy()) if isinstance(value, np.ndarray) else value


def _array(kind: type, value: object) -> Array:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"expected a tensor, not {type(value).__name__}")
    return to_array(value.detach().clone(), None, "a saved tensor")[0]
