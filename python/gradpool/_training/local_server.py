"""One optimizer over replicas of a model that share a process."""

import threading
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal

from .._base import checks
from .._base.closing import Closing
from .._base.fixed_settings import fixed_settings
from .._base.forks import ProcessBound
from .._base.wording import listed, quoted
from .._native import Tensors
from .._tensors.layout import Layout, Output
from .._update import optimizers
from .._update.optimizers import OptimizerMap, Optimizers
from .._update.stepper import Stepper
from ..errors import AlreadyInitializedError, TensorMismatchError


@fixed_settings()
class LocalParameterServer(ProcessBound, Closing):
    """Reduces replicas' gradients, steps once and writes every replica, in one pass over memory.

    It takes NumPy arrays and CPU torch tensors, and contiguous ones need no temporary. Different
    ids may be updated from different threads at once. NaNs are not looked for.

    Args:
        optimizer: A `gp.optim` optimizer, or one for each parameter id.
        reduction: "sum" or "mean" of the gradients.
    """

    def __init__(self, optimizer: Optimizers, *, reduction: Literal["sum", "mean"] = "sum") -> None:
        super().__init__()
        if not isinstance(reduction, str) or reduction not in ("sum", "mean"):
            raise ValueError(f"reduction must be 'sum' or 'mean', not {quoted(reduction)}")
        self._optimizer = optimizers.checked(optimizer)
        self._mean = reduction == "mean"
        self._parameters: dict[Hashable, _Parameter] | None = {}  # None once closed

    def init(self, parameter_id: Hashable, values: Sequence[Any]) -> None:
        """Registers the shape and dtype that the replicas' arrays share. It writes nothing."""
        parameters = self._open()
        new = _Parameter(parameter_id, _as_list("values", values), self._optimizer)
        if parameters.setdefault(parameter_id, new) is not new:
            raise AlreadyInitializedError(f"parameter {quoted(parameter_id)} has had its init()")

    def update(
        self,
        parameter_id: Hashable,
        grads: Sequence[Any] | None,
        params: Sequence[Any],
        *,
        optimizer: Optimizers | None = None,
    ) -> None:
        """Takes one step from `params[0]` on the reduced `grads`, into every array of `params`.

        `grads=None` reads each param's `.grad`. A gradient of None counts as zero, and if all are
        None nothing changes. `optimizer` holds for this step alone. An error writes nothing.
        """
        parameters = self._open()
        parameter = parameters.get(parameter_id)
        if parameter is None:
            raise TensorMismatchError(
                f"parameter {quoted(parameter_id)} is unknown; init() was called for "
                f"{listed(list(parameters)) or 'none'}"
            )
        params = _as_list("params", params)
        grads = [_grad_of(p) for p in params] if grads is None else _as_list("grads", grads)
        parameter.update(grads, params, optimizer, self._mean)

    def close(self) -> None:
        """Frees the optimizer state."""
        self._parameters = None

    def _open(self) -> "dict[Hashable, _Parameter]":
        self._check_process()
        parameters = self._parameters
        if parameters is None:
            raise checks.ClosedError("this LocalParameterServer is closed")
        return parameters


class _Parameter:
    """One id, as a model of a single tensor with its own state and lock."""

    def __init__(self, key: Hashable, values: Sequence[Any], optimizer: Optimizers) -> None:
        self._key, self._name = key, str(key)
        self._layout, first = Layout.of({self._name: values[0]})
        self._nbytes = first.arrays()[0].nbytes
        for k, value in enumerate(values[1:], start=1):
            self._layout.check_same(Layout.of({self._name: value})[0], f"replica {k}", "replica 0")
        self._optimizers = self._optimizers_of(optimizer)
        self._stepper = Stepper(self._layout)
        self._lock = threading.Lock()

    def update(
        self, grads: Sequence[Any], params: Sequence[Any], optimizer: Optimizers | None, mean: bool
    ) -> None:
        layout = self._layout
        chosen = self._optimizers if optimizer is None else self._optimizers_of(optimizer)
        with self._lock:  # binding reads a strided params[0], so it is part of the step
            outputs = [
                layout.write([param], f"replica {k} of {{}}", read_first=k == 0)
                for k, param in enumerate(params)
            ]
            gradients = [
                layout.read([grad], f"gradient {k} of {{}}", partial=True)
                for k, grad in enumerate(grads)
            ]
            if any(gradients):
                self._stepper.check(chosen, None)
                terms = [
                    (gradient, 1.0, 1.0) for gradient in self._without_overlap(gradients, outputs)
                ]
                self._stepper.step(terms, chosen, outputs, mean=mean)

    def _without_overlap(self, gradients: list[Tensors], outputs: list[Output]) -> list[Tensors]:
        """The gradients, with a copy for any that the pass would overwrite before reading it.

        The pass goes element by element, so arrays may coincide, but not overlap at an offset.
        """
        starts = sorted(_address(output.tensors) for output in outputs)
        if any(0 < later - start < self._nbytes for start, later in pairwise(starts)):
            raise ValueError(f"two replicas of {quoted(self._key)} overlap in memory")

        def safe(gradient: Tensors) -> Tensors:
            if gradient:
                address = _address(gradient)
                if any(0 < abs(address - start) < self._nbytes for start in starts):
                    return self._layout.read([gradient.arrays()[0].copy()], "gradient {}")
            return gradient

        return [safe(gradient) for gradient in gradients]

    def _optimizers_of(self, optimizer: Any) -> OptimizerMap:
        """What an `optimizer` argument, which may map ids to optimizers, means for this id."""
        if isinstance(optimizer, Mapping):
            own = optimizer.get(self._key, optimizer.get(self._name))
            optimizer = {} if own is None else {self._name: own}
        return OptimizerMap.of(optimizer, self._layout)


def _as_list(argument: str, arrays: object) -> Sequence[Any]:
    if not isinstance(arrays, list | tuple):
        raise TypeError(
            f"{argument} must be a list of arrays, not {type(arrays).__name__}; "
            "put a single array in a list"
        )
    if not arrays:
        raise ValueError(f"{argument} is empty; it needs at least one array")
    return arrays


def _grad_of(param: Any) -> Any:
    try:
        return param.grad
    except AttributeError:
        raise TypeError(
            f"grads=None reads each param's .grad, which a {type(param).__name__} lacks; "
            "pass the gradients"
        ) from None


def _address(tensors: Tensors) -> int:
    return tensors.arrays()[0].ctypes.data
