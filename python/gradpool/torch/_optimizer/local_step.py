"""The collective strategies: average the `.grad`s, then let each rank's optimizer step."""

import contextlib
import functools
import hashlib
import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
import torch

from ..._base.wording import listed
from ..._training.options import StrategyOptions
from ..._training.reducers.remaking import Call, proportional
from ..._training.replica import copy_from, make_equal
from ..._training.team import RollCall, Team
from .._model import sparse as _sparse
from .._model.module import ModuleReplica
from .._wrapping import sharing as _sharing
from .._wrapping.scaling import Scaling
from .._wrapping.wrapper import Closure, parameters_of, unscale
from .averaging import MeanMaker, Settled, was_raised_on_all
from .comparison import OptimizerComparison, Probe
from .driver import Driver, overflow
from .passes import Passes
from .peers import Peers


class _StepNote(msgspec.Struct, array_like=True):
    """What a rank tells the others just before its optimizer steps."""

    hyperparameters: bytes  # only a digest, since they seldom differ
    suspects: list[int] | None  # see OptimizerComparison
    probe: Probe | None  # likewise
    scaling: Scaling


_decoder = msgspec.msgpack.Decoder(_StepNote)


class LocalStep(Driver):
    collective = True

    def __init__(
        self,
        team: Team,
        replica: ModuleReplica,
        options: StrategyOptions,
        optimizer: torch.optim.Optimizer,
        passes: Passes,
        overlap: bool | None,
    ) -> None:
        super().__init__(team, replica, optimizer, passes, Peers.of(team))
        alone = team.size == 1 and not team.elastic  # so its own gradients are the mean
        self.in_backward = options.average == "backward" and not alone
        passes.held.keeps = not alone
        self._tables = {replica.layout.index[name] for name in replica.inventory.sparse_tables()}
        self.contributions.tables = self._tables
        self._averaging = MeanMaker(
            team, replica, self.trained, options, self.contributions, passes, self.in_backward
        )
        self._comparison = OptimizerComparison(team, replica, self.trained)
        self._overlap = overlap
        self._clip = options.clip_grad_norm
        self._steps = 0  # since the last join

    def start(self) -> None:
        copy_from(self.team, self.replica, None, 0)
        with RollCall(self.team, "the comparison of optimizers", everyone=True) as roll:
            sizes = [len(group["params"]) for group in self._optimizer.param_groups]
            roll.note = f"{type(self._optimizer).__name__} with groups of sizes {sizes}".encode()
        roll.check_unanimous()
        self._comparison.compare(everyone=True)
        self._share_state(0)
        if self.in_backward:
            trained = {index for index, p in self.replica.parameters.items() if p.requires_grad}
            self._averaging.start_overlap(sorted(trained - self._tables), self._overlap)
        self.peers.add(self)

    def after_growth(self, parameter: torch.Tensor) -> None:
        super().after_growth(parameter)
        if self._averaging.overlaps and self.averages_now(parameter):
            self._averaging.gradient_grew(self.index_of[id(parameter)], self.pass_weight().value())

    def take_part(self, call: Call, weight: float | None) -> None:
        own = self.pass_weight()
        self._averaging.take_part(call, self.peers.scope(self), own.value(weight), own.per_pass)

    def synchronize(self, weight: float | None) -> None:
        self.peers.wait(self, "synchronize", weight)
        self._averaging.wait("synchronize", self._scope(), weight)

    def step(self, closure: Closure | None, weight: float | None, scaling: Scaling) -> Any:
        def own_note() -> bytes:
            self._check_parameters()
            digest = hashlib.sha256(_sharing.hyperparameters(self._optimizer)).digest()[:16]
            if (missed := self.passes.missed) and self.in_backward:
                raise ValueError(
                    f"backward() did not average {listed(missed)}, since the model has been moved "
                    "or converted; call optimizer.zero_grad() between doing so and the next pass"
                )
            suspects, probe = self._comparison.suspects(), self._comparison.probe(self._steps)
            return msgspec.msgpack.encode(_StepNote(digest, suspects, probe, scaling))

        if closure is not None:
            with RollCall(self.team, "a step with a closure") as roll:
                roll.note = own_note()
            notes = list(map(_decoder.decode, roll.notes.values()))
            with self._agree(notes, ()):
                return self._step_with(closure, weight)

        settled = self._settle(weight, functools.cache(own_note))
        heard = {rank: _decoder.decode(note.step) for rank, note in settled.notes.items()}
        scalings = {rank: note.scaling for rank, note in heard.items()}
        _check_scales(scalings.values())
        overflowed = any(s.overflowed and settled.notes[r].weight for r, s in scalings.items())
        if self.in_backward and self.passes.held.refusal is None:
            # What a scaler found was then in a mean that has been made again, unless in an edit.
            overflowed &= any(note.changed for note in settled.notes.values())
        self._check_shared_weights()
        if not overflowed:
            self._averaging.share_edits(self._scope(), settled)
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
        return None

    def join(self) -> None:
        passes, parameters = self.passes, self.peers.scope(self)
        # Gradients of a step that this rank will not take still count in the others'.
        if passes.held.holds_any(parameters.values()) or passes.local.holds_any(
            parameters.values()
        ):
            weight = passes.weight.value()
            if not self.peers.wait(self, "join", weight):
                self._averaging.wait("join", parameters, weight)
        passes.end_step()
        ahead, self._steps = self.team.wait_for_all(self._steps), 0
        # Copying at the end, unlike stepping along, also brings the edits made between steps.
        make_equal(self.team, self.replica, self.replica.shared, ahead or 0)
        if ahead is not None:
            _sharing.share_hyperparameters(self.team, self._optimizer, ahead)
            self._share_state(ahead)

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        with RollCall(self.team, "load_state_dict()", everyone=True):
            self._optimizer.load_state_dict(saved)
        make_equal(self.team, self.replica, self.replica.shared, 0)
        self._share_state(0)

    def release(self, failed: bool) -> None:
        self._averaging.release()
        super().release(failed)

    def _scope(self) -> dict[int, torch.Tensor]:
        """What a step averages. That includes a parameter which a newer wrapper trains too."""
        scope = self.peers.scope(self)
        if scope is self.averageable or self.trained.parameters.keys() <= scope.keys():
            return scope
        held, trained = self.passes.held, self.trained.parameters
        unaveraged = {
            i: p for i, p in trained.items() if p.numel() and (held.used is None or held.shows(p))
        }
        return dict(sorted((scope | unaveraged).items()))

    def _check_shared_weights(self) -> None:
        """Raises if a late weight cannot reach gradients that another wrapper has averaged."""
        for other in self.peers.others(self):
            held = other.passes.held
            shared = any(map(held.shows, self.trained.parameters.values()))
            if shared and not proportional(self.passes.held.weights, held.weights):
                raise ValueError(
                    "a weight was given after another wrapper had averaged gradients that this one "
                    "steps on too; give it earlier, with `with optimizer.weighted(n):`"
                )

    def _others_stepped(self) -> list[int]:
        """The parameters that an optimizer without a wrapper may have stepped."""
        others = self.peers.scope(self).items()
        return [i for i, p in others if p.grad is not None and i not in self.trained.parameters]

    def _settle(self, weight: float | None, own_note: Callable[[], bytes]) -> Settled:
        self.peers.wait(self, "step", weight)
        with contextlib.suppress(ValueError):  # which `own_note` raises on every rank
            self.trained.refresh()
        return self._averaging.settle(self._scope(), weight, own_note)

    def _agree(
        self, notes: list[_StepNote], doubtful: Iterable[int]
    ) -> contextlib.AbstractContextManager[None]:
        """Compares the ranks' parameters. Returns the `with` block in which all step alike."""
        suspects = [note.suspects for note in notes if note.suspects is not None]
        doubtful = [*doubtful, *self._comparison.unlike([note.probe for note in notes])]
        if suspects or doubtful:
            self._comparison.compare(set(doubtful).union(*suspects))
        self.team.regrouped = False
        decided = None
        if len({note.hyperparameters for note in notes}) > 1:
            decided = _sharing.decided_hyperparameters(self.team, self._optimizer)

        @contextlib.contextmanager
        def stepping() -> Any:
            self._steps += 1
            try:
                with _sharing.lending(decided or []):
                    yield
            finally:
                self._comparison.remember()
                self.passes.end_step()

        return stepping()

    def _share_state(self, root: int) -> None:
        with contextlib.suppress(ValueError):  # no step has taken a parameter that is refused
            self.trained.refresh()
        parameters = list(self.trained.parameters.values())
        _sharing.share_state(self.team, self._optimizer, parameters, root)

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
            self._averaging.share_edits(self._scope(), settled)
            if not self._finish_gradients(settled):
                raise _NoWeight
            self.passes.end_step()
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
        held, parameters = self.passes.held, list(self.trained.parameters.values())
        if not any(held.weights):
            for parameter in self.replica.parameters.values():
                held.reopen(parameter, fold=False)
            return False
        gradients = [p.grad for p in parameters if p.grad is not None]
        # The program may have mended the mean since, or the fault may be another optimizer's.
        if held.refusal and not all(_sparse.elements(g).isfinite().all() for g in gradients):
            raise held.refusal
        if settled.spoilt is not None:
            raise settled.spoilt
        self.replica.store_all(
            {i: self.replica.tensor(i) for i in settled.buffers}, settled.buffers
        )
        if self._clip is None:
            return True
        # torch's norm would overflow in float16, and takes no sparse tensor.
        if all(each.dtype is not torch.float16 and not each.is_sparse for each in gradients):
            torch.nn.utils.clip_grad_norm_(parameters, self._clip)
        elif (factor := self._clip / (_norm(gradients) + 1e-6)) < 1:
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
            for g in map(_sparse.elements, gradients)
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
