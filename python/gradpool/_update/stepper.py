"""Combines contributions and applies an optimizer, in one pass of the kernels."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from .. import _native
from .._base import checks
from .._base.wording import quoted
from .._native import Tensors
from .._tensors.arrays import Array, numpy_dtype
from .._tensors.layout import Indices, Layout, Output, Spec
from .._tensors.rows import TableRows
from ..errors import TensorMismatchError
from .optimizers import OptimizerMap, class_name
from .state import SLOTS, State, TensorState, checked_spec

Term: TypeAlias = tuple[Tensors, float, float]  # a contribution, its weight and its damping

_CLASS_NAMES = {0: None} | {code: name for name, code in _native.OPTIMIZERS.items()}


class Stepper:
    """One model's optimizer state and the steps that advance it. Not thread-safe."""

    def __init__(self, layout: Layout, clip_grad_norm: float | None = None) -> None:
        self.layout = layout
        self._clip = clip_grad_norm
        self._state = _native.OptimizerState(layout.native)

    @property
    def nbytes(self) -> int:
        return self._state.resident_bytes

    def check(self, optimizers: OptimizerMap, indices: Indices) -> None:
        """Raises if stepping these tensors would change an optimizer's class."""
        index = self._state.conflict(optimizers.native, indices)
        if index is not None:
            raise ValueError(
                f"tensor {quoted(self.layout.names[index])} took its first step with "
                f"{_CLASS_NAMES[self._state.record(index)[0]]}, "
                f"so it cannot take one with {class_name(optimizers[index])}"
            )

    def step(
        self,
        terms: Sequence[Term],
        optimizers: OptimizerMap,
        outputs: Sequence[Output],
        *,
        mean: bool = True,
    ) -> float:
        """Combines gradients, steps from `outputs[0]`, and writes every output, in one pass.

        Bind `outputs[0]` with `read_first`, and the others too unless the terms hold every tensor.
        Returns the gradient's norm before clipping.
        """
        targets = tuple(output.tensors for output in outputs)
        norm = _native.apply(
            self.layout.native,
            tuple(terms),
            mean,
            targets,
            optimizers.native,
            self._state,
            self._clip,
        )
        for output in outputs:
            output.finish()
        return norm

    def commit(
        self,
        store: _native.Store,
        terms: tuple[Term, ...],
        accumulator: _native.Accumulator | None,
        optimizers: OptimizerMap | None,
        parameters: bool,
        *,
        clip: bool = True,
        trim: float | None = None,
    ) -> float:
        """Closes a round: combines, steps, and publishes the store's next version, in one pass.

        The terms, and the accumulator's running sum if there is one, are gradients or else
        `parameters`. For parameters, the optimizers' gradient is the current model less the
        combined one, and without optimizers the combined one is published as it is.

        `clip` says whether `clip_grad_norm` applies. `trim` replaces the weighted mean with a
        trimmed mean, which ignores weights and takes no accumulator: of an element's n values, the
        int(trim * n) lowest and as many highest are dropped, and 0.5 gives the median.

        Returns the gradient's norm before clipping. Changes nothing if it raises.
        """
        rules = None if optimizers is None else optimizers.native
        limit = self._clip if clip else None
        return _native.commit(
            store, terms, accumulator, rules, self._state, parameters, limit, trim
        )

    def commit_rows(
        self,
        store: _native.Store,
        terms: tuple[tuple[Tensors | None, float, float, tuple[TableRows, ...]], ...],
        accumulator: _native.Accumulator | None,
        optimizers: OptimizerMap,
        trim: float | None,
    ) -> float:
        """`commit` for gradients that each end with their rows.

        Tensors that are None are in the accumulator, and so is their weight.
        """
        return _native.commit_rows(
            store, terms, accumulator, optimizers.native, self._state, self._clip, trim
        )

    def export(self, *, copy: bool = True) -> State:
        """The optimizer state. Without `copy`, the next step overwrites its arrays."""
        state = {}
        for index, spec in enumerate(self.layout.specs):
            code, steps, slots = self._state.record(index)
            name = _CLASS_NAMES[code]
            if code or slots:
                arrays = {
                    key: np.array(_shaped(self._state.array(index, slot), spec), copy=copy)
                    for key, slot in SLOTS[name].items()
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
            spec = checked_spec(self.layout, name, saved.optimizer, saved.arrays)
            index, slots = self.layout.index[name], SLOTS[saved.optimizer]
            steps = checks.integer(f"the step count of {quoted(name)}", saved.steps)
            mask = sum(1 << slots[key] for key in saved.arrays)
            fresh.set_record(index, _native.OPTIMIZERS.get(saved.optimizer or "", 0), steps, mask)
            for key, array in saved.arrays.items():
                if array.shape != spec.shape:
                    raise TensorMismatchError(
                        f"{key} of {quoted(name)} has shape {array.shape}; "
                        f"the parameter has shape {spec.shape}"
                    )
                np.copyto(_shaped(fresh.array(index, slots[key]), spec), array, casting="unsafe")
        self._state = fresh


def _shaped(raw: Array, spec: Spec) -> Array:
    return raw.view(numpy_dtype(spec.wide_dtype)).reshape(spec.shape)
