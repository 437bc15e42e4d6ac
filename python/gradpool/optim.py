"""Optimizers. All but `Yogi` have the argument names, defaults and arithmetic of `torch.optim`.

They hold hyperparameters only. Whoever takes the steps keeps the state, for each tensor.
"""

import dataclasses as _dataclasses

from ._base import checks as _checks
from ._base.wording import quoted as _quoted

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "RMSprop", "SparseAdam", "Yogi"]


@_dataclasses.dataclass(frozen=True)
class _Optimizer:
    """Checks a subclass's hyperparameters."""

    def __post_init__(self) -> None:
        # Store plain floats and bools: a scheduler may give NumPy or torch scalars.
        for name, value in vars(self).items():
            label = f"{type(self).__name__}'s {name}"
            checked: object
            if name in ("nesterov", "centered"):
                checked = _checks.flag(label, value)
            elif name == "betas":
                checked = _betas(label, value)
            else:
                checked = _checks.number(label, value)
            object.__setattr__(self, name, checked)


def _betas(label: str, value: object) -> tuple[float, ...]:
    if hasattr(value, "tolist"):  # an array or a tensor
        value = value.tolist()
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{label} must be two numbers, not {_quoted(value)}")
    betas = tuple(_checks.number(label, beta) for beta in value)
    if max(betas) >= 1:
        raise ValueError(f"{label} must each be below 1, not {betas}")
    return betas


@_dataclasses.dataclass(frozen=True)
class SGD(_Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    lr: float = 1e-3
    _: _dataclasses.KW_ONLY
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and (self.momentum == 0 or self.dampening != 0):
            raise ValueError("SGD's nesterov needs a momentum above 0 and no dampening")


@_dataclasses.dataclass(frozen=True)
class Adam(_Optimizer):
    """Adam (Kingma and Ba, 2015). Weight decay is added to the gradient."""

    lr: float = 1e-3
    _: _dataclasses.KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0


@_dataclasses.dataclass(frozen=True)
class AdamW(_Optimizer):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019)."""

    lr: float = 1e-3
    _: _dataclasses.KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2


@_dataclasses.dataclass(frozen=True)
class SparseAdam(_Optimizer):
    """Adam for `Rows`: it leaves the other rows, and their moments, alone.

    One step count serves a whole tensor, and a dense gradient counts as all of its rows.
    """

    lr: float = 1e-3
    _: _dataclasses.KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8


@_dataclasses.dataclass(frozen=True)
class Adagrad(_Optimizer):
    """Adagrad (Duchi, Hazan and Singer, 2011)."""

    lr: float = 1e-2
    _: _dataclasses.KW_ONLY
    weight_decay: float = 0.0
    eps: float = 1e-10


@_dataclasses.dataclass(frozen=True)
class RMSprop(_Optimizer):
    """RMSprop, with optional momentum and centring."""

    lr: float = 1e-2
    _: _dataclasses.KW_ONLY
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _checks.number("RMSprop's alpha", self.alpha, at_most=1)  # or the variance turns negative


@_dataclasses.dataclass(frozen=True)
class Yogi(_Optimizer):
    """Yogi (Zaheer et al., 2018) as Flower's FedYogi computes it, with no bias correction.

    From m = v = 0, a step on the gradient g is:

        m = beta1 * m + (1 - beta1) * g
        v = v - (1 - beta2) * g**2 * sign(v - g**2)
        x = x - lr * m / (sqrt(v) + eps)
    """

    lr: float = 1e-2
    _: _dataclasses.KW_ONLY
    betas: tuple[float, float] = (0.9, 0.99)
    eps: float = 1e-3
