"""Tells an `OverlappingAverager` of each gradient that `backward()` computes."""

import contextlib
import functools
import weakref
from collections.abc import Iterator

import torch
from torch.utils.hooks import RemovableHandle

from .._base.forks import ProcessBound
from .._tensors.arrays import Array
from .._training.overlap import OverlappingAverager
from ._module import ModuleReplica


class BackwardHooks(ProcessBound):
    """A hook on each parameter that the averager has in a bucket."""

    def __init__(self, replica: ModuleReplica, averager: OverlappingAverager) -> None:
        super().__init__()
        self._replica = replica
        self._averager = averager
        self._handles: dict[int, RemovableHandle] = {}
        self._muted = False
        # The parameters must not keep a dropped optimizer alive, nor its hooks outlast it.
        self.remove = weakref.finalize(self, _remove, self._handles)
        self.refresh()

    def refresh(self) -> None:
        """Adds hooks to the parameters that have been unfrozen."""
        for index in self._averager.planned - self._handles.keys():
            if (parameter := self._replica.parameters[index]).requires_grad:
                hook = functools.partial(_on_gradient, weakref.ref(self), index)
                self._handles[index] = parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """Ignores the backward passes in a `with` block."""
        before, self._muted = self._muted, True
        try:
            yield
        finally:
            self._muted = before

    def gradient_grew(self, index: int) -> None:
        if not self._muted and not self._inherited:
            self._averager.gradient_grew(index, self._read)

    def _read(self, index: int) -> Array | None:
        """A parameter's gradient as the step will read it. What it will refuse is left out."""
        parameter = self._replica.parameters[index]
        if (gradient := parameter.grad) is None:
            return None
        mirror = self._replica.mirror
        try:
            if mirror is not None and (mirrored := mirror.download({index: gradient})):
                return mirrored[index]
            array, _ = self._replica.array(index, gradient.detach().to(parameter.dtype), "gradient")
        except (TypeError, RuntimeError):
            return None
        expected = self._averager.mean_arrays[index]
        return array if (array.shape, array.dtype) == (expected.shape, expected.dtype) else None


def _on_gradient(hooks: "weakref.ref[BackwardHooks]", index: int, parameter: torch.Tensor) -> None:
    if (alive := hooks()) is not None:
        alive.gradient_grew(index)


def _remove(handles: dict[int, RemovableHandle]) -> None:
    while handles:
        handles.popitem()[1].remove()
