"""What an optimizer remembers between steps, as plain arrays that can be sent and saved."""

import dataclasses
from collections.abc import Iterable
from typing import Annotated, TypeAlias

import msgspec

from .. import _native
from .._base import checks
from .._base.wording import listed, quoted
from .._tensors.arrays import Array
from .._tensors.layout import Layout, Spec
from ..errors import TensorMismatchError

MASTER = "master"  # the float32 copy that is kept of a float16 or bfloat16 parameter
# Each class's state arrays under torch.optim's names, in the order of Pass::state.
_ARRAYS: dict[str | None, tuple[str, ...]] = {
    None: (),
    "SGD": ("momentum_buffer",),
    "Adam": ("exp_avg", "exp_avg_sq"),
    "AdamW": ("exp_avg", "exp_avg_sq"),
    "Adagrad": ("sum",),
    "RMSprop": ("square_avg", "momentum_buffer", "grad_avg"),
    "SparseAdam": ("exp_avg", "exp_avg_sq"),
    "Yogi": ("exp_avg", "exp_avg_sq"),
}
# For each class, the number by which the C++ core knows each array.
SLOTS = {
    name: {key: i for i, key in enumerate(keys)} | {MASTER: _native.MASTER_SLOT}
    for name, keys in _ARRAYS.items()
}


@dataclasses.dataclass
class TensorState:
    """What an optimizer remembers of one tensor.

    The arrays have the tensor's shape and dtype, or float32 if that is float16 or bfloat16.
    """

    optimizer: str | None  # None for a half tensor that has been averaged but never stepped
    steps: int
    arrays: dict[str, Array]


State: TypeAlias = dict[str, TensorState]  # by tensor name; tensors without state are left out


class StateRecord(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """A `TensorState` without its arrays' contents, which travel and are stored apart."""

    tensor: str
    optimizer: str | None
    steps: Annotated[int, msgspec.Meta(ge=0, le=checks.LARGEST_ID)]
    arrays: list[str]


def split_state(state: State) -> tuple[list[StateRecord], list[Array]]:
    """A state as plain records and, in their order, its arrays."""
    records = [StateRecord(name, s.optimizer, s.steps, list(s.arrays)) for name, s in state.items()]
    return records, [array for saved in state.values() for array in saved.arrays.values()]


def join_state(records: Iterable[StateRecord], arrays: Iterable[Array]) -> State:
    """The inverse of `split_state`."""
    remaining = iter(arrays)
    return {
        r.tensor: TensorState(r.optimizer, r.steps, {key: next(remaining) for key in r.arrays})
        for r in records
    }


def state_layout(
    layout: Layout, records: Iterable[StateRecord], *, after_model: bool = False
) -> Layout:
    """The layout of the records' arrays, each named by its position.

    With `after_model`, the model's own tensors come first.
    """
    arrays = [(spec.dtype, spec.shape) for spec in layout.specs if after_model]
    for record in records:
        spec = checked_spec(layout, record.tensor, record.optimizer, record.arrays)
        arrays += [(spec.wide_dtype, spec.shape)] * len(record.arrays)
    specs = (Spec(str(i), dtype, shape, buffer=True) for i, (dtype, shape) in enumerate(arrays))
    return Layout(specs, room=max(map(len, SLOTS.values())) + 1)


def checked_spec(layout: Layout, name: str, optimizer: str | None, keys: Iterable[str]) -> Spec:
    """The spec of the parameter `name`. Raises unless `optimizer` keeps arrays named `keys`."""
    if name not in layout.index or layout.specs[layout.index[name]].buffer:
        raise TensorMismatchError(f"optimizer state for {quoted(name)}, which is not a parameter")
    if optimizer not in SLOTS or not SLOTS[optimizer].keys() >= set(keys):
        raise ValueError(
            f"the state of {quoted(name)} holds {listed(keys)}, "
            f"which is not what {quoted(optimizer)} keeps"
        )
    return layout.specs[layout.index[name]]
