"""What a step knows of the GradScaler that called it."""

from typing import NamedTuple

import torch

from ...errors import NonFiniteError
from .._wrapping.wrapper import callers


class Scaling(NamedTuple):
    scale: float | None = None  # by which the loss was multiplied
    divisor: float | None = None  # of the gradients, unless `unscale_` has already divided them
    overflowed: bool = False  # whether this rank's scaler found a NaN or an infinity


NO_SCALING = Scaling()


class CallingScaler:
    """The scaler whose `step` is running, which leaves its findings on the optimizer meanwhile."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self.scaler = calling_scaler()
        found = vars(optimizer)
        divisor = None if found.get("grad_scale") is None else float(found["grad_scale"])
        scale = divisor if self.scaler is None else self.scaler.get_scale()
        self.scaling = Scaling(scale, divisor, bool(found["found_inf"]))

    def conclude(self, *, overflowed: bool) -> None:
        """Gives it all the ranks' verdict, so that their scales stay equal."""
        if self.scaler is not None:
            for found in self.scaler._found_inf_per_device(self._optimizer).values():
                found.fill_(overflowed)

    def abandon(self) -> None:
        """GradScaler removes its findings only after a step that did not raise."""
        for name in ("found_inf", "grad_scale"):
            vars(self._optimizer).pop(name, None)


def calling_scaler() -> torch.amp.GradScaler | None:
    owners = (each.f_locals.get("self") for each in callers() if each.f_code.co_name == "step")
    return next((each for each in owners if isinstance(each, torch.amp.GradScaler)), None)


def overflow() -> NonFiniteError:
    return NonFiniteError("GradScaler found a NaN or an infinity in the gradients")
