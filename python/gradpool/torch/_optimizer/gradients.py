"""What is known of each `.grad` between a backward pass and the step.

Parameters are known by their ids, since this outlasts the layouts of an elastic job's generations.
"""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from ..._base.wording import listed
from ..._training.batches import RankWeight
from ...errors import NonFiniteError
from .._model.fingerprint import (
    Fingerprint,
    checksum,
    fingerprint,
    gradient_fingerprint,
    is_cleared,
)


@dataclasses.dataclass(slots=True)
class _Shown:
    """A parameter whose `.grad` has been given the ranks' mean."""

    own: torch.Tensor | None  # what it had before
    mean: Fingerprint | None
    mixed: bool  # whether `own` includes an earlier mean
    reusable: bool  # whether nothing else knows the memory of `own`


class Findings(NamedTuple):
    """The fields of these names in a `GradientNote`."""

    new: bool
    changed: bool
    edited: bool
    mixed: bool
    digest: bytes


class AveragedGradients:
    """Keeps this rank's own gradients while `.grad` shows the mean, so that it can be made again.

    A mean is written to spare memory, which then changes places with the gradient's. So nothing is
    copied, and `.grad` stays the same tensor. With `keeps` false, as in a group of one, the
    gradient is its own spare.

    Attributes:
        used: This rank's weight in the last mean, or None if there has been none since the step.
        weights: Every rank's weight in it.
        non_finite: The error that it calls for, if some rank's gradients were not finite.
        kept: See `keep_mean`.
        late: See `GradientNote`.
        maker: Stands for the ranks that made it.
    """

    def __init__(self) -> None:
        self.keeps = True
        self.kept: dict[int, torch.Tensor] = {}
        self._spares: dict[int, torch.Tensor] = {}
        self._shown: dict[int, _Shown] = {}
        # The own gradients that include a mean, each with whether the program had edited that.
        self._folded: dict[int, bool] = {}
        self._others: list[tuple[torch.Tensor, Fingerprint]] = []  # see `seal`
        self.release()

    def survey(self, parameters: Iterable[torch.Tensor]) -> Findings:
        new, changed, digest = False, self._forgot, hashlib.sha256()
        edited, mixed = any(self._folded.values()), bool(self._folded)
        edited = edited or any(fingerprint(p) != before for p, before in self._others)
        for parameter in parameters:
            gradient = parameter.grad
            if (shown := self._shown.get(id(parameter))) is None:
                new |= gradient is not None
                continue
            now = gradient_fingerprint(parameter)
            if now == shown.mean:
                mixed |= shown.mixed
                digest.update(b"=")
                continue
            changed, edited = True, edited or not is_cleared(gradient)
            if now is not None and gradient is not None:
                digest.update(now.values + repr(now.whole or checksum(gradient)).encode())
        return Findings(new, changed, edited, mixed, digest.digest()[:16])

    def reopen(self, parameter: torch.Tensor, *, fold: bool, discard: bool = False) -> None:
        """Makes `.grad` what this rank is to add to, or to contribute.

        That is its own gradient again. But a mean stays if the program has edited it, unless told
        to `discard` the edits, and with `fold` it stays anyway. All ranks have the same, so it then
        passes through the next mean unchanged.
        """
        key, gradient = id(parameter), parameter.grad
        if (shown := self._shown.pop(key, None)) is None:
            if gradient is None:
                self._folded.pop(key, None)
            return
        edited = not discard and gradient_fingerprint(parameter) != shown.mean
        if edited or (fold and not discard):
            self._recycle(key, shown)
            if not is_cleared(gradient):
                self._folded[key] = edited
            return
        if shown.mixed:
            self._folded[key] = False
        if (own := shown.own) is None or gradient is None or own.is_sparse or gradient.is_sparse:
            parameter.grad = own
        elif shown.reusable and _is_alone(gradient):
            self._spares[key], gradient.data = gradient.data, own
        elif own is not gradient:
            gradient.detach().copy_(own)

    def spare_for(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """Where the mean of a dense gradient is to go. The answer holds until `show`."""
        key, gradient = id(parameter), parameter.grad
        if gradient is None or gradient.layout is not torch.strided:
            return None
        if not self.keeps:
            return gradient.data
        if (spare := self._spares.get(key)) is None or _form(spare) != _form(gradient):
            with torch.inference_mode(gradient.is_inference()):
                spare = self._spares[key] = torch.empty_like(gradient)
        return spare

    def show(self, parameter: torch.Tensor, *, in_spare: bool) -> torch.Tensor:
        """Sets a gradient aside, and returns the dense `.grad`, which has the mean if `in_spare`.

        No array of the gradient may be left, or it has to be copied.
        """
        key, gradient = id(parameter), parameter.grad
        if gradient is None or gradient.is_sparse:
            dense = torch.empty_like(parameter, dtype=getattr(parameter, "grad_dtype", None))
            self.replace(parameter, dense)
            return dense
        if not self.keeps:
            own, reusable = gradient, False
        elif reusable := key in self._spares and _is_alone(gradient):
            own, gradient.data = gradient.data, self._spares.pop(key)
        else:
            own = gradient.detach().clone()
            if in_spare:
                gradient.detach().copy_(self._spares[key])
        self._shown[key] = _Shown(own, None, key in self._folded, reusable)
        return gradient

    def replace(self, parameter: torch.Tensor, mean: torch.Tensor | None) -> None:
        """`show` for a mean that is a tensor of its own, or for the lack of one."""
        key = id(parameter)
        self._shown[key] = _Shown(parameter.grad, None, key in self._folded, False)
        parameter.grad = mean

    def seal(self, parameters: Iterable[torch.Tensor], others: Iterable[torch.Tensor]) -> None:
        """Follows the writing of the means. Any change from now on is the program's.

        `others` are the parameters that a second optimizer may step on them, before the first does.
        """
        self._folded, self.kept, self._forgot = {}, {}, False
        self._others = [(p, fingerprint(p)) for p in others if p.grad is not None]
        for parameter in parameters:
            if (shown := self._shown.get(id(parameter))) is not None:
                shown.mean = gradient_fingerprint(parameter)

    def keep_mean(self, parameter: torch.Tensor) -> None:
        """Precedes a pass of no weight, which loses the mean if no other rank's has any."""
        if id(parameter) in self._shown and parameter.grad is not None:
            self.kept[id(parameter)] = parameter.grad.detach().clone()

    def shows(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._shown

    def includes_mean(self, parameter: torch.Tensor) -> bool:
        """Whether a reopened gradient has an earlier mean in it."""
        return id(parameter) in self._folded

    def holds_any(self, parameters: Iterable[torch.Tensor]) -> bool:
        return any(id(p) in self._shown and not is_cleared(p.grad) for p in parameters)

    def forget(self, parameters: Iterable[torch.Tensor]) -> None:
        """For gradients that have been cleared."""
        if self._shown or self._folded:
            for key in map(id, parameters):
                self._folded.pop(key, None)
                if (shown := self._shown.pop(key, None)) is not None:
                    self._recycle(key, shown)
                    self._forgot = True
        if not (self._shown or self._folded):
            self.release()

    def release(self) -> None:
        """Ends a step. Whatever `.grad` now holds is this rank's own."""
        for key, shown in self._shown.items():
            self._recycle(key, shown)
        self._shown, self._folded, self._others = {}, {}, []
        self._forgot = False  # whether some of the mean has been cleared, and then forgotten
        self.kept = {}
        self.used: float | None = None
        self.weights: list[float] = []
        self.non_finite: NonFiniteError | None = None
        self.late = False
        self.maker: object = None

    def close(self) -> None:
        self.release()
        self._spares.clear()

    def _recycle(self, key: int, shown: _Shown) -> None:
        if shown.reusable and shown.own is not None:
            self._spares[key] = shown.own


class LocalGradients:
    """Gradients that backward passes have left unaveraged, to be averaged just as they are.

    Attributes:
        thorough: Whether to read them whole, in looking for edits.
    """

    def __init__(self) -> None:
        self.thorough = False
        self._left: dict[int, tuple[Fingerprint | None, float | None]] = {}  # and with what weight
        self._edited: set[int] = set()  # between two passes
        self._reweighed: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._left)

    def before_pass(self, parameter: torch.Tensor, weight: float | None) -> None:
        """Precedes an addition to a gradient. `weight` is the one from `weighted()`, if any."""
        if (left := self._left.get(key := id(parameter))) is None:
            return
        if gradient_fingerprint(parameter, whole=self.thorough) != left[0]:
            if is_cleared(parameter.grad):
                return self.forget([parameter])
            self._edited.add(key)
        if left[1] not in (None, weight):
            self._reweighed.add(key)

    def after_pass(self, parameters: Iterable[torch.Tensor], weight: float | None) -> None:
        for parameter in parameters:
            self._left[id(parameter)] = gradient_fingerprint(parameter, whole=self.thorough), weight

    def check_one_weight(self) -> None:
        if self._reweighed:
            raise ValueError(
                "gradients with different weights have been added up on this rank before any mean "
                "was made; give all of a step's backward passes one weight, such as their rows in "
                "all, and scale each loss by its part of that"
            )

    def check_unedited(
        self,
        parameters: Mapping[int, torch.Tensor],
        names: list[str],
        unscaled: float | None = None,
    ) -> None:
        """Raises if the program has edited one, other than by dividing it by `unscaled`."""
        edited = []
        for index, parameter in parameters.items():
            if (left := self._left.get(id(parameter))) is None or parameter.grad is None:
                continue
            now, gradient = gradient_fingerprint(parameter, whole=self.thorough), parameter.grad
            same = now == left[0] or (unscaled and _divided(left[0], now, unscaled, gradient.dtype))
            if (not same or id(parameter) in self._edited) and not is_cleared(gradient):
                edited.append(names[index])
        if edited:
            raise ValueError(
                f"the .grad of {listed(edited)} was edited after backward(), while it was still "
                "this rank's own, as it is under a server strategy or no_sync(); to clip the mean, "
                "pass clip_grad_norm=, or if each rank is meant to edit its own, average='step'"
            )

    def holds_any(self, parameters: Iterable[torch.Tensor]) -> bool:
        return any(id(p) in self._left and not is_cleared(p.grad) for p in parameters)

    def has(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._left

    def refresh(self, parameters: Iterable[torch.Tensor]) -> None:
        """Accepts an edit that gradpool has made."""
        for parameter in parameters:
            if (left := self._left.get(id(parameter))) is not None:
                self.after_pass([parameter], left[1])

    def forget(self, parameters: Iterable[torch.Tensor]) -> None:
        for key in map(id, parameters) if self._left else ():
            self._left.pop(key, None)
            self._edited.discard(key)
            self._reweighed.discard(key)

    def clear(self) -> None:
        self._left, self._edited, self._reweighed = {}, set(), set()


def _is_alone(gradient: torch.Tensor) -> bool:
    """Whether a gradient is dense, and no view, array or second parameter shares its memory."""
    if gradient.layout is not torch.strided or gradient.is_conj() or gradient.is_neg():
        return False
    storage = gradient.untyped_storage()
    # Two owners each: of the tensor, its parameter and Python; of the storage, it and `storage`.
    owners = gradient._use_count(), torch._C._storage_Use_Count(storage._cdata)  # type: ignore[attr-defined]
    return bool(max(owners) <= 2) and storage.resizable() and storage.nbytes() == gradient.nbytes


def _form(tensor: torch.Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_inference()


def _divided(
    before: Fingerprint | None, now: Fingerprint | None, scale: float, dtype: torch.dtype
) -> bool:
    """Whether `GradScaler.unscale_`, which autograd takes for no edit, explains a change."""
    if before is None or now is None or before.version != now.version:
        return False
    old, new = (torch.frombuffer(bytearray(v), dtype=dtype) for v in (before.values, now.values))
    limits = torch.finfo(dtype)
    return old.shape == new.shape and old.div(scale).allclose(
        new, 4 * limits.eps, limits.tiny, equal_nan=True
    )


@dataclasses.dataclass
class Passes:
    """What a wrapper knows of the backward passes since its last step.

    It outlasts the replicas, of which an elastic job has one for each generation.

    Attributes:
        no_sync: Whether the program is inside `no_sync()`.
        accumulated: By id, the parameters whose gradients the running pass has added to.
        missed: The parameters whose gradients came while they had no hooks.
    """

    weight: RankWeight = dataclasses.field(default_factory=RankWeight)
    averaged: AveragedGradients = dataclasses.field(default_factory=AveragedGradients)
    local: LocalGradients = dataclasses.field(default_factory=LocalGradients)
    no_sync: bool = False
    accumulated: dict[int, torch.Tensor] = dataclasses.field(default_factory=dict)
    missed: list[torch.Tensor] = dataclasses.field(default_factory=list)

    def forget(self, cleared: list[torch.Tensor]) -> None:
        self.averaged.forget(cleared)
        self.local.forget(cleared)

    def end_step(self) -> None:
        self.averaged.release()
        self.local.clear()
        self.accumulated.clear()
