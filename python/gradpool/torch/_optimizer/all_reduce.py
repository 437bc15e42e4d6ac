"""The collective strategies: average the `.grad`s, then let each rank's optimizer step."""

import contextlib
import functools
import hashlib
import math
import statistics
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import torch

from ..._base.wording import listed
from ..._tensors.arrays import Array
from ..._training.options import Options
from ..._training.reducers.remaking import proportional
from ..._training.replica import copy_from
from ..._training.roll_call import RollCall, Team
from ..._training.strategies.all_reduce import AllReduce
from .._model.arrays import stored_elements
from .._wrapping.wrapper import Closure, parameters_of, unscale
from . import hyperparameters
from .averaging import ModuleAverager, Settled, was_raised_on_all
from .drift import DriftCheck, Probe
from .replica import TorchReplica, TorchStep
from .scaling import Scaling, calling_scaler, overflow


class _StepNote(msgspec.Struct, array_like=True):
    """What a rank tells the others just before its optimizer steps."""

    hyperparameters: bytes  # only a digest, since they seldom differ
    suspects: list[int] | None  # see DriftCheck
    probe: Probe | None  # likewise
    scaling: Scaling


_decoder = msgspec.msgpack.Decoder(_StepNote)


class TorchAllReduce(AllReduce[TorchReplica]):
    def __init__(self, team: Team, replica: TorchReplica, options: Options) -> None:
        super().__init__(team, replica, options)
        self._optimizer, self._passes = replica.optimizer, replica.passes
        self._averager = ModuleAverager(team, replica, options)
        replica.averager = weakref.proxy(self._averager)
        self._drift = DriftCheck(team, replica)

    def start(self) -> None:
        replica = self.replica
        copy_from(self.team, replica, None, 0)
        with RollCall(self.team, "the comparison of optimizers", everyone=True) as roll:
            sizes = [len(group["params"]) for group in self._optimizer.param_groups]
            roll.note = f"{type(self._optimizer).__name__} with groups of sizes {sizes}".encode()
            roll.note += b"\n" + self._drift.groups()
        roll.check_unanimous()
        if len(set(roll.notes.values())) > 1:
            self._drift.compare(everyone=True)
        self._drift.remember()
        self._share_state(0)
        if replica.in_backward:
            trained = {index for index, p in replica.parameters.items() if p.requires_grad}
            self._averager.start_overlap(sorted(trained.difference(replica.tables or ())))

    def step(self, call: TorchStep, weight: float | None) -> None:
        """Any rank's overflow is a NonFiniteError."""
        closure, scaling = call.closure, call.scaling
        if self.options.compression and scaling.scale is not None and (scaler := calling_scaler()):
            self.options.residuals.note_scale(scaler.get_scale)

        def own_note() -> bytes:
            self.replica.check_parameters()
            digest = hashlib.sha256(hyperparameters.encode(self._optimizer)).digest()[:16]
            if (missed := self._passes.missed) and self.replica.in_backward:
                names = [self.replica.layout.names[self.replica.index_of[id(p)]] for p in missed]
                raise ValueError(
                    f"backward() did not average {listed(names)}, since the model has been moved "
                    "or converted; call optimizer.zero_grad() between doing so and the next pass"
                )
            suspects, probe = self._drift.suspects(), self._drift.probe(self._steps)
            return msgspec.msgpack.encode(_StepNote(digest, suspects, probe, scaling))

        if closure is not None:
            with RollCall(self.team, "a step with a closure") as roll:
                roll.note = own_note()
            notes = list(map(_decoder.decode, roll.notes.values()))
            with self._agree(notes, ()):
                call.loss = self._step_with(closure, weight)
            return

        settled = self._settle(weight, functools.cache(own_note))
        heard = {rank: _decoder.decode(note.step) for rank, note in settled.notes.items()}
        scalings = {rank: note.scaling for rank, note in heard.items()}
        _check_scales(scalings.values())
        overflowed = any(s.overflowed and settled.notes[r].weight for r, s in scalings.items())
        if self.replica.in_backward and self._passes.averaged.non_finite is None:
            # What a scaler found was then in a mean that has been made again, unless in an edit.
            overflowed &= any(note.changed for note in settled.notes.values())
        self._check_shared_weights()
        if not overflowed:
            self._averager.share_edits(self.replica.step_scope(), settled)
        # A rank that had no mean before its step() cannot have given one to a second optimizer.
        late = any(note.late for note in settled.notes.values())
        agreed = self._agree(list(heard.values()), self._others_stepped() if late else ())

        def apply() -> None:
            with agreed:
                if overflowed:
                    raise overflow()
                if (divisor := scalings[settled.editor].divisor) is not None:
                    unscale(parameters_of(self._optimizer), divisor)
                if self._finish_gradients(settled):
                    self._optimizer.step()

        self.team.commit(apply)

    def join(self, *, closing: bool = False) -> None:
        replica, passes = self.replica, self._passes
        parameters = replica.co_optimizers.scope(replica)
        # Gradients of a step that this rank will not take still count in the others'.
        if any(each.holds_any(parameters.values()) for each in (passes.averaged, passes.local)):
            weight = passes.weight.value()
            if not replica.co_optimizers.wait(replica, "join", weight):
                self._averager.wait("join", parameters, weight)
        passes.end_step()
        super().join(closing=closing)

    def release(self, failed: bool) -> None:
        self._averager.release()

    def _stored(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array)

    def _check_shared_weights(self) -> None:
        """Raises if a late weight cannot reach gradients that another wrapper has averaged."""
        for other in self.replica.co_optimizers.others(self.replica):
            averaged = other.passes.averaged
            shared = any(map(averaged.shows, self.replica.optimized.parameters.values()))
            if shared and not proportional(self._passes.averaged.weights, averaged.weights):
                raise ValueError(
                    "a weight was given after another wrapper had averaged gradients that this one "
                    "steps on too; give it earlier, with `with optimizer.weighted(n):`"
                )

    def _others_stepped(self) -> list[int]:
        """The parameters that an optimizer without a wrapper may have stepped."""
        others = self.replica.co_optimizers.scope(self.replica).items()
        return [
            i
            for i, p in others
            if p.grad is not None and i not in self.replica.optimized.parameters
        ]

    def _settle(self, weight: float | None, own_note: Callable[[], bytes]) -> Settled:
        self.replica.co_optimizers.wait(self.replica, "step", weight)
        with contextlib.suppress(ValueError):  # which `own_note` raises on every rank
            self.replica.optimized.refresh()
        return self._averager.settle(self.replica.step_scope(), weight, own_note)

    def _agree(
        self, notes: list[_StepNote], doubtful: Iterable[int]
    ) -> contextlib.AbstractContextManager[None]:
        """Compares the ranks' parameters. Returns the `with` block in which all step alike."""
        suspects = [note.suspects for note in notes if note.suspects is not None]
        doubtful = [*doubtful, *self._drift.unlike([note.probe for note in notes])]
        if suspects or doubtful:
            self._drift.compare(set(doubtful).union(*suspects))
        self.team.has_newcomer = False
        decided = None
        if len({note.hyperparameters for note in notes}) > 1:
            decided = hyperparameters.lowest_ranks(self.team, self._optimizer)

        @contextlib.contextmanager
        def stepping() -> Any:
            self._steps += 1
            try:
                with hyperparameters.overridden(decided or []):
                    yield
            finally:
                self._drift.remember()
                self._passes.end_step()

        return stepping()

    def _step_with(self, closure: Closure, weight: float | None) -> Any:
        """Steps with a closure that returns the ranks' mean loss, so that all search alike."""
        losses = []

        def evaluate() -> Any:
            failure, value = None, 0.0
            try:
                losses.append(loss := closure())
                value = loss.item() if torch.is_tensor(loss) else float(loss or 0)
            except Exception as error:
                if was_raised_on_all(error):
                    raise
                failure = error

            def own_note() -> bytes:
                if failure is not None:
                    raise failure
                return msgspec.msgpack.encode(value)

            settled = self._settle(weight, own_note)
            self._averager.share_edits(self.replica.step_scope(), settled)
            if not self._finish_gradients(settled):
                raise _NoWeight
            self._passes.end_step()
            notes = settled.notes.values()
            mean_loss = statistics.fmean(
                [msgspec.msgpack.decode(note.step) if note.weight else 0 for note in notes],
                [note.weight or math.ulp(0) for note in notes],
            )
            return torch.full_like(loss, mean_loss) if torch.is_tensor(loss) else mean_loss

        with contextlib.suppress(_NoWeight):
            self._optimizer.step(evaluate)
        return losses[0] if losses else None

    def _finish_gradients(self, settled: Settled) -> bool:
        """Checks and clips the mean, and writes the buffers. Returns whether it has any weight."""
        averaged = self._passes.averaged
        parameters = list(self.replica.optimized.parameters.values())
        if not any(averaged.weights):
            for parameter in self.replica.parameters.values():
                averaged.reopen(parameter, fold=False)
            return False
        gradients = [p.grad for p in parameters if p.grad is not None]
        # The program may have mended the mean since, or the fault may be another optimizer's.
        if averaged.non_finite and not all(stored_elements(g).isfinite().all() for g in gradients):
            raise averaged.non_finite
        if settled.non_finite is not None:
            raise settled.non_finite
        self.replica.store_all(
            {i: self.replica.tensor(i) for i in settled.buffers}, settled.buffers
        )
        clip = self.options.clip_grad_norm
        if self.options.compression is not None:
            edited = any(note.changed for note in settled.notes.values())
            self.options.residuals.clipped = edited or clip is not None
            self.options.residuals.commit()
        if clip is None:
            return True
        # torch's norm would overflow in float16, and takes no sparse tensor.
        if all(each.dtype is not torch.float16 and not each.is_sparse for each in gradients):
            torch.nn.utils.clip_grad_norm_(parameters, clip)
        elif (factor := clip / (_norm(gradients) + 1e-6)) < 1:
            with torch.no_grad():  # not detach(), whose result a sparse tensor would not follow
                for gradient in gradients:
                    gradient.mul_(factor)
        return True


@torch.no_grad()
def _norm(gradients: list[torch.Tensor]) -> float:
    """The global norm, taken in at least float32."""
    return math.hypot(
        *(
            float(torch.linalg.vector_norm(g, dtype=torch.promote_types(g.dtype, torch.float32)))
            for g in map(stored_elements, gradients)
        )
    )


def _check_scales(scalings: Iterable[Scaling]) -> None:
    if len(scales := sorted({each.scale for each in scalings if each.scale is not None})) > 1:
        raise ValueError(
            f"the ranks' GradScalers have the scales {', '.join(f'{s:g}' for s in scales)}, so the "
            "mean of their gradients cannot be unscaled; create them alike, and resume all from "
            "the same state_dict()"
        )


class _NoWeight(Exception):
    """The ranks' weights sum to 0, so there is no step to take."""
