"""Gives a module's `.grad`s the ranks' mean. _training/reducers/remaking.py says when."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Mapping

import msgspec
import torch

from ..._base.wording import listed
from ..._tensors.arrays import Array
from ..._training.gradients import RankGradients, checked_weight
from ..._training.options import Options
from ..._training.reducers.averager import Averager, Mean
from ..._training.reducers.overlap import OverlappingAverager, overlapping_averager
from ..._training.reducers.remaking import (
    Call,
    GradientNote,
    adds_to_mean,
    discards_edits,
    needs_mean,
)
from ..._training.roll_call import Notes, RollCall, Team
from .._model import cuda as _cuda
from .._model.arrays import to_sparse_tensor
from .._model.fingerprint import Moments, alike, moments
from .replica import TorchReplica

_TOPIC = "a backward pass or a step"
_ON_ALL = "raised_on_every_rank"  # an attribute of such errors

_Parameters = Mapping[int, torch.Tensor]  # by index
_decoder = msgspec.msgpack.Decoder(GradientNote)


@dataclasses.dataclass
class Settled:
    """What the ranks have once all are in `step()`, and show the same gradients.

    Attributes:
        notes: Theirs, by rank.
        buffers: The buffers' new values, which have yet to be written.
        non_finite: The error to raise if those are not finite.
    """

    notes: dict[int, GradientNote]
    buffers: dict[int, Array]
    non_finite: Exception | None

    @property
    def editor(self) -> int:
        """The lowest rank that had the mean in time to edit it."""
        return min(self.notes, key=lambda rank: self.notes[rank].late)


class ModuleAverager:
    """One rank's part. A rank that waits in `join()` takes part with nothing."""

    def __init__(self, team: Team, replica: TorchReplica, options: Options) -> None:
        self._team = team
        self._replica = replica
        self._options = options
        self._passes, self._averaged = replica.passes, replica.passes.averaged
        exact = dataclasses.replace(options, compression=None)
        self._plain = Averager(team, replica, exact, "the copying of gradients")
        self._averager = Averager(team, replica, options)
        self._early: dict[int, tuple[torch.Tensor, int]] = {}  # each gradient sent, and its version
        self._token = object()
        self._buffers: RankGradients | None = None  # as last offered
        self.overlaps = False
        team.shadow = weakref.WeakMethod(self._shadow)

    def start_overlap(self, trained: list[int]) -> None:
        """Lets gradients travel during `backward()`, if that is wanted. It is a collective."""
        averager = overlapping_averager(self._team, self._replica, self._options, trained)
        self._averager, self.overlaps = averager or self._averager, averager is not None

    def gradient_ready(self, index: int, weight: float | None) -> None:
        if isinstance(averager := self._averager, OverlappingAverager):
            self._count_folded_mean(index)
            with contextlib.suppress(TypeError, ValueError):  # which the roll call will raise
                averager.gradient_ready(index, self._read_early, checked_weight(weight))

    def take_part(self, call: Call, weight: float | None) -> None:
        """Takes part in the one mean that some rank's pass calls for. `weight` is the `call`'s."""
        replica = self._replica
        own, parameters = replica.pass_weight(), replica.co_optimizers.scope(replica)
        self._round(
            call, parameters, own.value(weight), per_pass=own.per_pass and call == "backward"
        )

    def wait(self, call: Call, parameters: _Parameters, weight: float | None) -> None:
        """Takes part in means until no rank is in `backward()`, and no gradient is left out."""
        while True:
            notes, averaged = self._round(call, parameters, weight)
            calls = {note.call for note in notes.values()}
            if call == "synchronize" and "backward" not in calls:
                return
            if not averaged and "synchronize" not in calls:
                return self._shadow_buffers(notes)

    def settle(
        self, parameters: _Parameters, weight: float | None, step_note: Callable[[], bytes]
    ) -> Settled:
        """`wait` for a step. If `step_note` raises on any rank, this does on all."""
        while True:
            notes, averaged = self._round("step", parameters, weight, step_note)
            if not averaged and all(note.call != "synchronize" for note in notes.values()):
                break
        notes = {rank: note for rank, note in notes.items() if note.call == "step"}
        if not (offers := _buffer_offers(notes)):
            return Settled(notes, {}, None)
        mean, self._buffers = self._plain.exchange(self._buffers, offers), None
        arrays = self._plain.mean_arrays
        return Settled(notes, {index: arrays[index] for index in mean.indices}, mean.non_finite)

    def share_edits(self, parameters: _Parameters, settled: Settled) -> None:
        """Makes sure that all ranks are to step on the same gradients, though edited."""
        notes = settled.notes
        punctual = [rank for rank, note in notes.items() if not note.late]
        changed = any(note.changed for note in notes.values())
        if differ := changed and len({notes[rank].digest for rank in punctual}) > 1:
            self._check_alike(parameters, punctual)
        # For a late rank even if no edit shows, since one through `.data` may not.
        if differ or len(punctual) < len(notes):
            weight = float(self._team.rank == settled.editor)
            mean = self._plain.average(lambda: self._replica.read_gradients(parameters, [], weight))
            if not weight:
                self._show(parameters, mean, self._plain, {})

    def release(self) -> None:
        self._averager.release()
        self._plain.release()

    def _round(
        self,
        call: Call,
        parameters: _Parameters,
        weight: float | None,
        step_note: Callable[[], bytes] = bytes,
        *,
        per_pass: bool = False,
    ) -> tuple[dict[int, GradientNote], bool]:
        """One roll call, and the mean that it calls for. Returns whether there was one."""
        grads, team, own = self._averaged, self._team, None
        try:
            with RollCall(team, _TOPIC) as roll:
                note = self._note(call, parameters, weight, per_pass)
                note.step = step_note()
                if call == "backward" or (grads.used is None and call != "join"):
                    own = self._offer(parameters, note, fold=note.per_pass)
                    note.gradients = self._averager.offer(own)
                if call == "step" and self._replica.buffers:
                    self._buffers = self._replica.read_gradients(
                        {}, self._replica.buffers, note.weight
                    )
                    note.buffers = self._plain.offer(self._buffers)
                roll.note = msgspec.msgpack.encode(note)
            notes = {rank: _decoder.decode(each) for rank, each in roll.notes.items()}
            if not needs_mean(everyones := notes.values()):
                return notes, False
        except Exception as error:
            vars(error)[_ON_ALL] = True
            raise

        if offers := _gradient_offers(notes):
            mean = self._averager.exchange(own, offers)
        else:
            fold, discard = adds_to_mean(everyones), discards_edits(note, everyones)
            mean = self._averager.average(
                lambda: own or self._offer(parameters, note, fold=fold, discard=discard)
            )
        self._early, own = {}, None  # whose arrays would look like other users of the gradients
        self._show(parameters, mean, self._averager, mean.targets)
        self._passes.local.forget(parameters.values())
        if any(mean.weights) or grads.used is None or not adds_to_mean(everyones):
            grads.weights, grads.non_finite = mean.weights, mean.non_finite
        grads.used, grads.maker = note.weight, self._token
        grads.late = call == "step" and any(
            n.call in ("backward", "synchronize") for n in everyones
        )
        return notes, True

    def _note(
        self, call: Call, parameters: _Parameters, weight: float | None, per_pass: bool
    ) -> GradientNote:
        grads = self._averaged
        return GradientNote(
            call,
            checked_weight(grads.used if weight is None else weight),
            per_pass,
            grads.used,
            late=grads.late,
            regrouped=grads.maker not in (None, self._token),
            **grads.survey(parameters.values())._asdict(),
        )

    def _offer(
        self, parameters: _Parameters, note: GradientNote, *, fold: bool, discard: bool = False
    ) -> RankGradients:
        """This rank's own gradients, each with the place for its mean."""
        grads, local, names = self._averaged, self._passes.local, self._replica.layout.names
        local.check_one_weight()
        if note.call in ("synchronize", "step") and note.weight and self._replica.in_backward:
            # The program takes `.grad` for the mean, so must not have edited one that is not.
            local.check_unedited(parameters, names)
        targets = {}
        for index, parameter in parameters.items():
            if fold and not note.weight:
                grads.keep_mean(parameter)
            grads.reopen(parameter, fold=fold, discard=discard)
            self._count_folded_mean(index)
            if (target := self._target(index, parameter)) is not None:
                targets[index] = target
        own = self._replica.read_gradients(parameters, [], note.weight)
        if isinstance(self._averager, OverlappingAverager):
            own.targets = targets  # not the mirror's slots, which buckets in flight are reading
            self._averager.outdate(
                index
                for index, (gradient, version) in self._early.items()
                if self._replica.parameters[index].grad is not gradient
                or gradient._version != version
            )
        else:
            own.targets.update(targets)
        return own

    def _count_folded_mean(self, index: int) -> None:
        """A mean that has become part of the next has repaid its residual, as a step's would."""
        residuals, replica = self._options.residuals, self._replica
        if residuals.pending and self._averaged.includes_mean(replica.parameters[index]):
            residuals.commit([replica.layout.names[index]])

    def _target(self, index: int, parameter: torch.Tensor) -> Array | None:
        """The gradient's spare, if a reduction can write straight to it."""
        spare = self._averaged.spare_for(parameter)
        if spare is None or spare.dtype is not parameter.dtype or _cuda.holds(spare):
            return None
        return self._replica.view(index, spare)

    def _read_early(self, index: int) -> tuple[Array, Array | None] | None:
        """A gradient and the place for its mean. One that the roll call will refuse is left out."""
        parameter, mirror = self._replica.parameters[index], self._replica.mirror
        if (gradient := parameter.grad) is None:
            return None
        self._early[index] = gradient, gradient._version
        try:
            target = self._target(index, parameter)
            if mirror is not None and (mirrored := mirror.download({index: gradient})):
                return mirrored[index], None
            array, _ = self._replica.array(index, gradient.detach().to(parameter.dtype), "gradient")
        except (TypeError, RuntimeError):
            return None
        expected = self._averager.mean_arrays[index]
        return (array, target) if array.shape == expected.shape else None

    def _show(
        self,
        parameters: _Parameters,
        mean: Mean,
        averager: Averager,
        targets: Mapping[int, Array],
    ) -> None:
        """Puts a mean in the `.grad`s. A gradient with no weight behind it on any rank is None."""
        grads, dense = self._averaged, set(mean.indices)
        tensors, arrays = {}, {}
        for index, parameter in parameters.items():
            if index in dense:
                in_spare = index in targets and not _cuda.holds(parameter)
                gradient = grads.show(parameter, in_spare=in_spare)
                if not in_spare:
                    tensors[index] = gradient
                    arrays[index] = targets.get(index, averager.mean_arrays[index])
            elif index in mean.sparse:
                grads.replace(parameter, to_sparse_tensor(mean.sparse[index], parameter))
            elif parameter.grad is not None:
                grads.replace(
                    parameter, None if any(mean.weights) else grads.kept.get(id(parameter))
                )
        self._replica.store_all(tensors, arrays)
        trained = self._replica.optimized.parameters
        grads.seal(parameters.values(), (p for i, p in parameters.items() if i not in trained))

    def _check_alike(self, parameters: _Parameters, ranks: list[int]) -> None:
        """Raises unless these ranks' gradients differ by no more than rounding might make them."""
        with RollCall(self._team, "the comparison of gradients") as roll:
            roll.note = msgspec.msgpack.encode([moments(p.grad) for p in parameters.values()])
        first, *others = (
            msgspec.msgpack.decode(roll.notes[rank], type=list[Moments]) for rank in ranks
        )
        unlike = [
            self._replica.layout.names[index]
            for position, (index, parameter) in enumerate(parameters.items())
            if not all(alike(first[position], each[position], parameter.dtype) for each in others)
        ]
        if unlike:
            raise ValueError(
                f"the .grad of {listed(unlike)} was the ranks' mean when backward() returned, but "
                "has been edited differently on each rank since; make the same edits on all, or "
                "if each rank is meant to edit its own gradient, pass average='step'"
            )

    def _shadow(self, topic: str, heard: Notes) -> None:
        if topic != _TOPIC:
            self._averager.shadow(topic, heard)
            self._plain.shadow(topic, heard)
            return
        notes = {rank: _decoder.decode(each) for rank, each in heard.items()}
        try:
            averages = needs_mean(notes.values())
        except ValueError:  # which the stepping ranks raise
            return
        if not averages:
            self._shadow_buffers(notes)
        elif offers := _gradient_offers(notes):
            self._averager.exchange(None, offers)

    def _shadow_buffers(self, notes: Mapping[int, GradientNote]) -> None:
        settled = all(note.call != "synchronize" for note in notes.values())
        if settled and (offers := _buffer_offers(notes)):
            self._plain.exchange(None, offers)


def was_raised_on_all(error: Exception) -> bool:
    """Whether an error from `backward()` is one that the other ranks have raised too."""
    return _ON_ALL in vars(error)


def _gradient_offers(notes: Mapping[int, GradientNote]) -> Notes:
    """The ranks' offers, if all have made one. Otherwise a second roll call must ask for them."""
    offers = {rank: n.gradients for rank, n in notes.items() if n.gradients is not None}
    return offers if len(offers) == len(notes) else {}


def _buffer_offers(notes: Mapping[int, GradientNote]) -> Notes:
    return {rank: note.buffers for rank, note in notes.items() if note.buffers is not None}
