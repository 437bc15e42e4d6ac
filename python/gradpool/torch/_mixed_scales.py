"""Notices gradients that a wrapper has averaged before a GradScaler unscaled them.

A collective step averages every `.grad` of its module, also those that another optimizer will step
on. Each rank has its own scale, so if they are still scaled, no division gives their true mean.
"""

import math
import threading
import weakref
from collections.abc import Collection, Sequence

import torch
from torch.utils.hooks import RemovableHandle

from .._client.user_warnings import warn
from ._sparse import elements
from ._wrapper import parameters_of

REMEDY = "call scaler.unscale_() on every wrapper of the module before any steps or synchronizes"

_watches: "weakref.WeakSet[AveragingWatch]" = weakref.WeakSet()
_lock = threading.Lock()


class AveragingWatch:
    """Knows which gradients of one wrapper's optimizer hold a mean that another wrapper took."""

    def __init__(self, optimizer: torch.optim.Optimizer, ranks: int) -> None:
        self.optimizer = optimizer
        self.ranks = ranks
        self._averaged: list[tuple[torch.Tensor, weakref.ref[torch.Tensor]]] = []  # and its .grad
        self._hooks: list[RemovableHandle] = []
        self.warned = False
        if ranks > 1:
            with _lock:
                _watches.add(self)

    def announce(self, parameters: Collection[torch.Tensor]) -> None:
        """Tells the wrappers that train these parameters that this one has averaged them."""
        with _lock:
            others = [each for each in _watches if each is not self and each.ranks == self.ranks]
        if others and (averaged := {id(p) for p in parameters if p.requires_grad}):
            for other in others:
                if theirs := [p for p in parameters_of(other.optimizer) if id(p) in averaged]:
                    other.watch(theirs)

    def gradients(self) -> list[torch.Tensor]:
        """Those gradients, which should be equal on all ranks. There are none once any is new."""
        held = [p.grad for p, mean in self._averaged if p.grad is not None and p.grad is mean()]
        return held if len(held) == len(self._averaged) else []

    def warn_if_averaged(self) -> None:
        """Call before unscaling. It warns at once, as the scales may first differ hours later."""
        if not self.warned and any(elements(each).any() for each in self.gradients()):
            self.warned = True
            warn(
                "another wrapper has averaged this optimizer's gradients while they were still "
                f"scaled, which is wrong once the ranks' GradScalers differ; {REMEDY}"
            )

    def forget(self) -> None:
        self._averaged = []
        while self._hooks:
            self._hooks.pop().remove()

    def close(self) -> None:
        self.forget()
        with _lock:
            _watches.discard(self)

    def watch(self, parameters: list[torch.Tensor]) -> None:
        self.forget()
        self._averaged = [(p, weakref.ref(p.grad)) for p in parameters if p.grad is not None]
        self._hooks = [
            p.register_post_accumulate_grad_hook(self._on_backward)  # type: ignore[no-untyped-call]
            for p in parameters
        ]

    def _on_backward(self, parameter: torch.Tensor) -> None:
        self._averaged = []


class LateUnscaleWatch:
    """Warns if gradients that a wrapper averaged for other optimizers are unscaled after its step.

    A plain optimizer tells nobody of its step. So this keeps one such gradient from each step to
    the next, each in its turn, and sees whether a power of two, as a scale is, has divided it.
    """

    def __init__(self) -> None:
        self._sample: tuple[torch.Tensor, torch.Tensor, float] | None = None
        self._turn = 0
        self._warned = False

    def after_step(self, others: Sequence[torch.Tensor]) -> None:
        """`others` are the parameters outside the wrapper's optimizer that it has averaged."""
        sample, self._sample = self._sample, None
        if sample is not None and _was_unscaled(*sample):
            self._warned = True
            if not _has_warned_wrapper(sample[0]):
                warn(
                    "a step averaged another optimizer's gradients before they were unscaled, "
                    "which is wrong once the ranks' GradScalers differ; call scaler.unscale_() on "
                    "every optimizer of the module before any steps or synchronizes"
                )
        if others and not self._warned:
            self._turn += 1
            parameter = others[self._turn % len(others)]
            if parameter.grad is not None:
                self._sample = parameter, parameter.grad, _largest(parameter.grad)


def _was_unscaled(parameter: torch.Tensor, gradient: torch.Tensor, largest: float) -> bool:
    if parameter.grad is gradient:  # a later backward pass has written to it
        return False
    now = _largest(gradient)
    return 0 < now < largest and math.frexp(largest / now)[0] == 0.5


def _has_warned_wrapper(parameter: torch.Tensor) -> bool:
    with _lock:
        warned = [watch for watch in _watches if watch.warned]
    return any(each is parameter for watch in warned for each in parameters_of(watch.optimizer))


@torch.no_grad()
def _largest(gradient: torch.Tensor) -> float:
    values = elements(gradient)
    return float(torch.linalg.vector_norm(values, math.inf)) if values.numel() else 0.0
