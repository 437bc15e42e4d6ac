"""The collective strategies: average the `.grad`s in place, then let each rank's optimizer step."""

import contextlib
import hashlib
import math
import statistics
from collections.abc import Iterable
from typing import Any

import msgspec
import torch
from torch.utils.hooks import RemovableHandle

from .. import _native
from .._tensors.arrays import mark_written
from .._training.averager import GradientAverager, Mean
from .._training.gradients import RankGradients, checked_weight
from .._training.options import StrategyOptions
from .._training.overlap import overlapping_averager
from .._training.replica import copy_from, make_equal
from .._training.team import RollCall, Team
from . import _sharing, _sparse
from ._backward_hooks import BackwardHooks
from ._comparison import OptimizerComparison
from ._driver import Driver, overflow
from ._mixed_scales import REMEDY, LateUnscaleWatch
from ._module import ModuleReplica
from ._wrapper import Closure


class _StepNote(msgspec.Struct, array_like=True):
    """What a rank tells the others just before its optimizer steps."""

    hyperparameters: bytes  # only a digest, since they seldom differ
    norm: float | None  # of its gradients, where a GradScaler may have made them differ
    prior_norm: float | None  # likewise, of those that another wrapper had already averaged
    suspects: list[int] | None  # see OptimizerComparison


_decoder = msgspec.msgpack.Decoder(_StepNote)


class LocalStep(Driver):
    def __init__(
        self,
        team: Team,
        replica: ModuleReplica,
        options: StrategyOptions,
        optimizer: torch.optim.Optimizer,
        overlap: bool | None,
    ) -> None:
        super().__init__(team, replica, optimizer)
        self._averager = GradientAverager(team, replica.layout, options)
        self._comparison = OptimizerComparison(team, replica, self._own)
        self._options = options
        self._overlap = overlap
        self._hooks: BackwardHooks | None = None  # if gradients travel during backward()
        self._clip = options.clip_grad_norm
        self._early: Mean | None = None  # of a `synchronize` that no backward pass has followed
        self._watchers: list[RemovableHandle] = []
        self._prior_norm: float | None = None  # see _StepNote
        self._others: list[torch.Tensor] = []  # averaged, though outside the optimizer
        self._late_unscale_watch = LateUnscaleWatch()
        self._uncleared: set[int] = set()  # see note_refusal
        self._tables = {replica.layout.index[name] for name in replica.inventory.sparse_tables()}

    def start(self) -> None:
        copy_from(self._team, self._replica, None, 0)
        with RollCall(self._team, "the comparison of optimizers", everyone=True) as roll:
            sizes = [len(group["params"]) for group in self._optimizer.param_groups]
            roll.note = f"{type(self._optimizer).__name__} with groups of sizes {sizes}".encode()
        roll.check_unanimous()
        self._comparison.compare(everyone=True)
        self._share_state(0)
        self._start_overlap()

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return super().no_sync() if self._hooks is None else self._hooks.muted()

    def synchronize(self, weight: float | None) -> None:
        self.forget_gradients()
        # A refusal is left for the step, which alone knows whether a GradScaler expects it.
        self._early = self._average_maybe_scaled(weight)
        self._watchers = [
            parameter.register_post_accumulate_grad_hook(self._on_backward)  # type: ignore[no-untyped-call]
            for parameter in self._replica.parameters.values()
            if parameter.requires_grad
        ]

    def forget_gradients(self) -> None:
        self._early = None
        while self._watchers:
            self._watchers.pop().remove()

    def note_refusal(self) -> None:
        """Also withholds an overflow in a `.grad` outside the optimizer, which nothing clears."""
        super().note_refusal()
        self._uncleared = self._replica.parameters.keys() - self._own.parameters.keys()

    def step(self, closure: Closure | None, weight: float | None, overflowed: bool | None) -> Any:
        mean = self._early
        may_differ = mean is not None and overflowed is not None
        self.forget_gradients()
        scaled = overflowed is not None
        if closure is None and mean is None:
            mean = self._average_maybe_scaled(weight) if scaled else self._average(weight)
        with RollCall(self._team, "step()") as roll:
            if overflowed:
                raise overflow()
            if mean is not None and weight is not None:
                _check_weight(weight, mean.weights[self._team.rank])
            self._check_parameters()
            norm = _norm(_gradients(self._own.parameters.values())) if may_differ else None
            digest = hashlib.sha256(_sharing.hyperparameters(self._optimizer)).digest()[:16]
            prior_norm = self._prior_norm if scaled else None
            own = _StepNote(digest, norm, prior_norm, self._comparison.suspects())
            roll.note = msgspec.msgpack.encode(own)
        notes = list(map(_decoder.decode, roll.notes.values()))
        _check_unscaled_alike(notes)
        if suspects := [note.suspects for note in notes if note.suspects is not None]:
            self._comparison.compare(set().union(*suspects))

        loss = None
        alike = all(note.hyperparameters == digest for note in notes)
        with contextlib.nullcontext() if alike else _sharing.deciding(self._team, self._optimizer):
            if closure is not None:
                loss = self._step_with(closure, weight)
            else:
                assert mean is not None
                self._check_and_clip(mean)
                if any(mean.weights):
                    self._optimizer.step()
        self._comparison.remember()  # some optimizers give their parameters new memory
        if scaled and self._team.size > 1:
            self._late_unscale_watch.after_step(self._others)
        return loss

    def join(self) -> None:
        self.forget_gradients()
        ahead = self._averager.join()
        # Copying at the end, unlike stepping along, also brings the edits made between steps.
        make_equal(self._team, self._replica, self._replica.shared, ahead or 0)
        if ahead is not None:
            _sharing.share_hyperparameters(self._team, self._optimizer, ahead)
            self._share_state(ahead)

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        with RollCall(self._team, "load_state_dict()", everyone=True):
            self._optimizer.load_state_dict(saved)
        make_equal(self._team, self._replica, self._replica.shared, 0)
        self._share_state(0)

    def release(self, failed: bool) -> None:
        self.forget_gradients()
        if self._hooks is not None:
            self._hooks.remove()
        self._averager.release()
        self._replica.release()

    def _start_overlap(self) -> None:
        """Replaces the averager with one that overlaps, if that is wanted. It is a collective."""
        if self._hooks is not None:
            self._hooks.remove()
            self._hooks = None
        replica = self._replica
        trained = [index for index, p in replica.parameters.items() if p.requires_grad]
        trained = [index for index in trained if index not in (self._tables or ())]
        averager = overlapping_averager(
            self._team, replica.layout, self._options, trained, self._overlap
        )
        if averager is not None:
            self._averager, self._hooks = averager, BackwardHooks(replica, averager)

    def _share_state(self, root: int) -> None:
        with contextlib.suppress(ValueError):  # no step has taken a parameter that is refused
            self._own.refresh()
        _sharing.share_state(self._team, self._optimizer, list(self._own.parameters.values()), root)

    def _on_backward(self, parameter: torch.Tensor) -> None:
        self._early = None

    def _step_with(self, closure: Closure, weight: float | None) -> Any:
        """Steps with a closure that returns the ranks' mean loss, so that all search alike."""
        losses = []

        def evaluate() -> Any:
            with RollCall(self._team, "the closure") as roll:
                losses.append(loss := closure())
                value = loss.item() if torch.is_tensor(loss) else float(loss or 0)
                roll.note = msgspec.msgpack.encode(value)
            mean = self._average(weight)
            self._check_and_clip(mean)
            if not any(mean.weights):
                raise _NoWeight
            mean_loss = statistics.fmean(
                map(msgspec.msgpack.decode, roll.notes.values()),
                [mean.weights[rank] for rank in roll.notes],
            )
            return torch.full_like(loss, mean_loss) if torch.is_tensor(loss) else mean_loss

        with contextlib.suppress(_NoWeight):
            self._optimizer.step(evaluate)
        return losses[0] if losses else None

    def _average_maybe_scaled(self, weight: float | None) -> Mean:
        """`_average`, with what it takes to catch a mean of differently scaled gradients."""
        watch, parameters = self.averaging_watch, self._replica.parameters
        prior = watch.gradients()
        self._prior_norm = _norm(prior) if prior else None
        watch.forget()
        mean = self._average(weight)
        self._others = []
        if others := parameters.keys() - self._own.parameters.keys():
            averaged = others.intersection([*mean.indices, *mean.sparse])
            self._others = [parameters[index] for index in averaged]
            watch.announce(self._others)
        return mean

    def _average(self, weight: float | None) -> Mean:
        """Replaces every `.grad` of the module, and every buffer, with the ranks' mean."""
        parameters = self._replica.parameters

        def contribute() -> RankGradients:
            self._uncleared = {i for i in self._uncleared if _overflowed(parameters[i])}
            given = parameters
            if self._uncleared:
                given = {i: p for i, p in parameters.items() if i not in self._uncleared}
            own = self._gradients_of(given, weight)
            if _native.overlapping(own.tensors):  # one would be read after its twin was averaged
                own.in_place = ()
            return own

        mean = self._averager.average(contribute)
        if self._hooks is not None:
            self._hooks.refresh()
        self._take(mean)
        return mean

    def _take(self, mean: Mean) -> None:
        """Writes a mean to the `.grad`s and the buffers."""
        replica, parameters = self._replica, self._replica.parameters
        mark_written([parameters[index].grad for index in mean.in_place])
        if replica.mirror is not None:
            averaged = (index for index in mean.indices if index in mean.in_place)
            replica.mirror.upload({index: parameters[index].grad for index in averaged}, {})
        targets, arrays = {}, {}
        for index in mean.indices:
            if index in mean.in_place:
                continue
            tensor, arrays[index] = replica.tensor(index), self._averager.mean_arrays[index]
            if index in parameters:
                if tensor.grad is None or tensor.grad.is_sparse:
                    tensor.grad = torch.empty_like(
                        tensor, dtype=getattr(tensor, "grad_dtype", None)
                    )
                targets[index] = tensor.grad
            elif mean.refusal is None:
                targets[index] = tensor
        replica.store_all(targets, arrays)
        for index, rows in mean.sparse.items():
            parameters[index].grad = _sparse.to_torch(rows, parameters[index])

    def _check_and_clip(self, mean: Mean) -> None:
        if mean.refusal is not None:
            raise mean.refusal
        if self._clip is None:
            return
        parameters = list(self._own.parameters.values())
        gradients = _gradients(parameters)
        # torch's norm would overflow in float16, and takes no sparse tensor.
        if all(each.dtype is not torch.float16 and not each.is_sparse for each in gradients):
            torch.nn.utils.clip_grad_norm_(parameters, self._clip)
        elif (factor := self._clip / (_norm(gradients) + 1e-6)) < 1:
            with torch.no_grad():  # not detach(), whose result a sparse tensor would not follow
                for gradient in gradients:
                    gradient.mul_(factor)


def _gradients(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [p.grad for p in parameters if p.grad is not None]


@torch.no_grad()
def _norm(gradients: list[torch.Tensor]) -> float:
    """The global norm, taken in at least float32."""
    return math.hypot(
        *(
            float(torch.linalg.vector_norm(g, dtype=torch.promote_types(g.dtype, torch.float32)))
            for g in map(_sparse.elements, gradients)
        )
    )


def _check_unscaled_alike(notes: list[_StepNote]) -> None:
    """Raises if the ranks have divided one mean by different scales, and so would drift apart."""
    norms = [note.prior_norm for note in notes if note.prior_norm is not None]
    if norms and max(norms) > 1.01 * min(norms):
        raise ValueError(
            "the ranks' gradients differ after another wrapper averaged them, as they do when "
            f"their GradScalers' scales differ; {REMEDY}"
        )
    norms = [note.norm for note in notes if note.norm is not None]
    if norms and max(norms) > 1.01 * min(norms):
        raise ValueError(
            "the ranks' gradients differ after synchronize(), as they do when their GradScalers' "
            "scales differ; call scaler.unscale_(optimizer) before synchronize()"
        )


def _check_weight(given: float, used: float) -> None:
    if checked_weight(given) != used:
        raise ValueError(
            f"step() has weight {given}, but the gradients were already averaged with weight "
            f"{used:g}; give it earlier, as synchronize(weight=...)"
        )


def _overflowed(parameter: torch.Tensor) -> bool:
    return parameter.grad is not None and not _sparse.elements(parameter.grad).isfinite().all()


class _NoWeight(Exception):
    """The ranks' weights sum to 0, so there is no step to take."""
