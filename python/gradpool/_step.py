"""The only combine-and-step: every server, strategy and average reaches the kernels here."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, TypeAlias

import msgspec
import numpy as np

from . import _checks, _native
from ._arrays import Array, Model, numpy_dtype
from ._checks import quoted
from ._groups import CLASSES, CODES, Groups, class_name
from ._layout import Indices, Layout, Output, Spec
from ._native import Tensors
from .errors import TensorMismatchError

Term: TypeAlias = tuple[Tensors, float, float]  # a contribution, its weight and its damping

MASTER = "master"  # a half type's float32 copy
# Each class's state arrays under torch.optim's names, in the order of Pass::state.
_ARRAYS: dict[str | None, tuple[str, ...]] = {
    None: (),
    "SGD": ("momentum_buffer",),
    "Adam": ("exp_avg", "exp_avg_sq"),
    "AdamW": ("exp_avg", "exp_avg_sq"),
    "Adagrad": ("sum",),
    "RMSprop": ("square_avg", "momentum_buffer", "grad_avg"),
}
_SLOTS = {
    name: {key: i for i, key in enumerate(keys)} | {MASTER: 3} for name, keys in _ARRAYS.items()
}
_CLASS_NAMES = [None, *CLASSES]


@dataclasses.dataclass
class TensorState:
    """What an optimizer remembers of one tensor. The arrays have its shape and its wide dtype."""

    optimizer: str | None  # None for a half tensor that has been averaged but never stepped
    steps: int
    arrays: dict[str, Array]


State: TypeAlias = dict[str, TensorState]  # by tensor name; tensors without state are left out


class StateRecord(msgspec.Struct, array_like=True):
    """A `TensorState` without its arrays' contents, which travel and are stored apart."""

    tensor: str
    optimizer: str | None
    steps: Annotated[int, msgspec.Meta(ge=0, le=_checks.LARGEST_ID)]
    arrays: list[str]


class Stepper:
    """One model's optimizer state and the steps that advance it. Not thread-safe."""

    def __init__(self, layout: Layout, clip_grad_norm: float | None = None) -> None:
        self.layout = layout
        self._clip = clip_grad_norm
        self._state = _native.OptimizerState(layout.native)

    @property
    def nbytes(self) -> int:
        return self._state.resident_bytes

    def check(self, groups: Groups, indices: Indices) -> None:
        """Raises if stepping these tensors would change an optimizer's class."""
        index = self._state.conflict(groups.native, indices)
        if index is not None:
            raise ValueError(
                f"tensor {quoted(self.layout.names[index])} took its first step with "
                f"{_CLASS_NAMES[self._state.record(index)[0]]}, "
                f"so it cannot take one with {class_name(groups[index])}"
            )

    def step(
        self, terms: Sequence[Term], groups: Groups, outputs: Sequence[Output], *, mean: bool = True
    ) -> float:
        """Combines gradients, steps from `outputs[0]`, and writes every output, in one pass.

        Bind `outputs[0]` with `read_first`, and the others too unless the terms hold every tensor.
        Returns the gradient's norm before clipping.
        """
        targets = tuple(output.tensors for output in outputs)
        norm = _native.apply(
            self.layout.native, tuple(terms), mean, targets, groups.native, self._state, self._clip
        )
        for output in outputs:
            output.finish()
        return norm

    def commit(
        self,
        store: _native.Store,
        terms: tuple[Term, ...],
        accumulator: _native.Accumulator | None,
        groups: Groups | None,
        parameters: bool,
    ) -> float:
        """The same into a store's next version, for gradients or for `parameters`."""
        rules = None if groups is None else groups.native
        return _native.commit(store, terms, accumulator, rules, self._state, parameters, self._clip)

    def export(self) -> State:
        """A copy of the state."""
        state = {}
        for index, spec in enumerate(self.layout.specs):
            code, steps, slots = self._state.record(index)
            name = _CLASS_NAMES[code]
            if code or slots:
                arrays = {
                    key: _shaped(self._state.array(index, slot), spec).copy()
                    for key, slot in _SLOTS[name].items()
                    if slots >> slot & 1
                }
                state[spec.name] = TensorState(name, steps, arrays)
        return state

    def restored(self, state: State) -> "Stepper":
        """A stepper like this one, with another state."""
        stepper = Stepper(self.layout, self._clip)
        stepper.restore(state)
        return stepper

    def restore(self, state: State) -> None:
        """Replaces the state. Changes nothing if it raises."""
        fresh = _native.OptimizerState(self.layout.native)
        for name, saved in state.items():
            spec = _checked_spec(self.layout, name, saved.optimizer, saved.arrays)
            index, slots = self.layout.index[name], _SLOTS[saved.optimizer]
            steps = _checks.integer(f"the step count of {quoted(name)}", saved.steps)
            mask = sum(1 << slots[key] for key in saved.arrays)
            fresh.set_record(index, CODES.get(saved.optimizer or "", 0), steps, mask)
            for key, array in saved.arrays.items():
                if array.shape != spec.shape:
                    raise TensorMismatchError(
                        f"{key} of {quoted(name)} has shape {array.shape}; "
                        f"the parameter has shape {spec.shape}"
                    )
                np.copyto(_shaped(fresh.array(index, slots[key]), spec), array, casting="unsafe")
        self._state = fresh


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
    """The arrays that go with some records, after the model's own if wanted, named by position."""
    arrays = [(spec.dtype, spec.shape) for spec in layout.specs if after_model]
    for record in records:
        spec = _checked_spec(layout, record.tensor, record.optimizer, record.arrays)
        arrays += [(spec.wide_dtype, spec.shape)] * len(record.arrays)
    specs = (Spec(str(i), dtype, shape, buffer=True) for i, (dtype, shape) in enumerate(arrays))
    return Layout(specs, room=len(_SLOTS["RMSprop"]) + 1)


def _checked_spec(layout: Layout, name: str, optimizer: str | None, keys: Iterable[str]) -> Spec:
    if name not in layout.index or layout.specs[layout.index[name]].buffer:
        raise TensorMismatchError(f"optimizer state for {quoted(name)}, which is not a parameter")
    if optimizer not in _SLOTS or not _SLOTS[optimizer].keys() >= set(keys):
        raise ValueError(
            f"the state of {quoted(name)} holds {_checks.listed(keys)}, "
            f"which is not what {quoted(optimizer)} keeps"
        )
    return layout.specs[layout.index[name]]


def _shaped(raw: Array, spec: Spec) -> Array:
    return raw.view(numpy_dtype(spec.wide_dtype)).reshape(spec.shape)


def average(
    models: Iterable[Model], weights: Iterable[float] | None = None, *, out: Model | None = None
) -> Any:
    """The weighted mean of models, in one pass and without a finite check.

    Returns a dict for mappings and a list for lists, with the first model's order and dtypes.
    Integer and boolean tensors take the maximum. `out` may be one of the models.
    """
    if isinstance(models, Mapping | np.ndarray) or not isinstance(models, Iterable):
        raise TypeError(f"models must be a list of models, not {type(models).__name__}")
    models = list(models)
    if not models:
        raise ValueError("there are no models to average")
    if isinstance(weights, Mapping) or not isinstance(weights, Iterable | None):
        raise TypeError(f"weights must be a list of numbers, not {type(weights).__name__}")
    shares = [1.0] * len(models) if weights is None else list(weights)
    if len(shares) != len(models):
        raise ValueError(f"there are {len(shares)} weights for {len(models)} models")
    shares = [_checks.number(f"the weight of model {k}", w) for k, w in enumerate(shares)]
    if not any(shares):
        raise ValueError("the weights sum to 0")

    layout, first = Layout.of(models[0])
    rest = [layout.read(m, f"tensor {{}} of model {k}") for k, m in enumerate(models) if k]
    output = Output(layout.native.empty(None)) if out is None else layout.write(out, "output {}")
    terms = tuple((tensors, w, 1.0) for tensors, w in zip([first, *rest], shares, strict=True))
    # Tied tensors, averaged in place one after the other, would read each other's results.
    tied = out is not None and any(output.tensors.crosses(tensors) for tensors, _, _ in terms)
    result = layout.native.empty(None) if tied else output.tensors
    _native.apply(layout.native, terms, True, (result,), None, None, None)
    if tied:
        result.copy_to(output.tensors, False)
    output.finish()
    return layout.by_name(output.arrays()) if isinstance(models[0], Mapping) else output.arrays()
