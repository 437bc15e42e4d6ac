"""A few values of a few parameters, enough to see how a module has changed between steps."""

from typing import NamedTuple

import torch

_TENSORS, _VALUES = 16, 64
_GENTLE = 0.1  # the most by which weight decay or a renormalisation scales at one step


class Change(NamedTuple):
    """The difference between two samples. Its sizes are Euclidean norms, over what has changed.

    Attributes:
        rewritten: The share of the parameters in which most values are new. Pruning makes none.
        size, before: Of the difference, and of the earlier values.
        beyond_scaling: Of the difference that no gentle scaling or rounding explains.
    """

    rewritten: float = 0.0
    size: float = 0.0
    before: float = 0.0
    beyond_scaling: float = 0.0


class Sample(NamedTuple):
    """Taking one does not wait for a GPU. Comparing two does."""

    parameters: list[torch.Tensor]
    values: list[torch.Tensor]

    @staticmethod
    def of(parameters: list[torch.Tensor]) -> "Sample":
        return Sample(parameters, list(map(_some_values, parameters)))

    def again(self) -> "Sample":
        return Sample.of(self.parameters)

    def change_to(self, later: "Sample") -> Change:
        changed = [pair for pair in zip(self.values, later.values, strict=True) if differ(*pair)]
        if not changed:
            return Change()
        pairs = [(_on_host(old), _on_host(new)) for old, new in changed]
        rewritten = sum(_is_rewritten(*pair) for pair in pairs) / len(self.values)
        old, new = map(torch.cat, zip(*pairs, strict=True))
        size, before = float((new - old).norm()), float(old.norm())
        if len(old) < 4 or not before:  # any change of so few values would pass for a scaling
            return Change(rewritten, size, before, size)
        scale = (old.dot(new) / before**2).clamp(1 - _GENTLE, 1 + _GENTLE)
        rounding = before * max(torch.finfo(each.dtype).eps for each, _ in changed)
        return Change(rewritten, size, before, max(float((new - scale * old).norm()) - rounding, 0))


def picks(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """The parameters to sample, spread evenly."""
    parameters = [p for p in parameters if p.numel()]
    return parameters[:: -(-len(parameters) // _TENSORS) or 1]


def differ(one: torch.Tensor, other: torch.Tensor) -> bool:
    """A NaN that stays one is no difference."""
    return not (torch.equal(one, other) or torch.allclose(one, other, 0, 0, equal_nan=True))


def _some_values(parameter: torch.Tensor) -> torch.Tensor:
    """Spread evenly over its memory, at an odd stride so that they lie in many columns."""
    count = parameter.numel()
    stride = -(-count // _VALUES) | 1
    return parameter.detach().as_strided((-(-count // stride),), (stride,)).clone()


def _on_host(values: torch.Tensor) -> torch.Tensor:
    real = torch.view_as_real(values.resolve_conj()).flatten() if values.is_complex() else values
    return real.cpu().float().nan_to_num().double()


def _is_rewritten(old: torch.Tensor, new: torch.Tensor) -> bool:
    moved = old != new
    return bool(moved.all() or 2 * (moved & (new != 0)).sum() > len(old))
