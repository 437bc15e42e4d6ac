"""The collective strategies: average the `.grad`s in place, then let each rank's optimizer step."""

import contextlib
import math
import statistics
from typing import Any

import msgspec
import torch
from torch.utils.hooks import RemovableHandle

from .. import _native
from .._base.wording import quoted
from .._native import Reduced
from .._training.roll_call import RollCall
from .._training.strategies.all_reduce import AllReduce
from .._training.strategies.strategy import checked_weight
from .._update.state import State
from ..errors import TensorMismatchError
from . import _sharing
from ._driver import Closure, Driver, overflow
from ._module import ModuleReplica
from ._wrapper import parameters_of


class LocalStep(Driver):
    def __init__(
        self, strategy: AllReduce, replica: ModuleReplica, optimizer: torch.optim.Optimizer
    ) -> None:
        super().__init__(strategy, replica, optimizer)
        self._strategy = strategy
        self._early: Reduced | None = None  # of a `synchronize` that no backward pass has followed
        self._watchers: list[RemovableHandle] = []
        self._uncleared: set[int] = set()  # see note_refusal

    def start(self) -> None:
        with RollCall(self._communicator, "the comparison of optimizers", everyone=True) as roll:
            sizes = [len(group["params"]) for group in self._optimizer.param_groups]
            roll.note = f"{type(self._optimizer).__name__} with groups of sizes {sizes}".encode()
        roll.check_unanimous()
        self._compare_groups()
        self.follow(0)

    def synchronize(self, weight: float | None) -> None:
        self.forget_gradients()
        # A refusal is left for the step, which alone knows whether a GradScaler expects it.
        self._early = self._average(weight)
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
        """Nor does anything clear an overflow from a parameter that the optimizer lacks."""
        super().note_refusal()
        stepped = set(map(id, parameters_of(self._optimizer)))
        self._uncleared = {i for i, p in self._replica.parameters.items() if id(p) not in stepped}

    def step(self, closure: Closure | None, weight: float | None, overflowed: bool | None) -> Any:
        reduced = self._early
        compares = reduced is not None and overflowed is not None
        self.forget_gradients()
        if closure is None and reduced is None:
            reduced = self._average(weight)
        with RollCall(self._communicator, "step()") as roll:
            if overflowed:
                raise overflow()
            if reduced is not None and weight is not None:
                _check_weight(weight, reduced.weights[self._communicator.rank])
            for parameter in parameters_of(self._optimizer):
                self._replica.index(parameter)  # one added since would go unaveraged
            norm = _norm(_gradients(self._stepped())) if compares else None
            roll.note = msgspec.msgpack.encode((norm, _sharing.hyperparameters(self._optimizer)))
        notes = {rank: msgspec.msgpack.decode(note) for rank, note in roll.notes.items()}
        _check_unscaled_alike([norm for norm, _ in notes.values() if norm is not None])
        with _sharing.deciding(self._optimizer, {rank: note[1] for rank, note in notes.items()}):
            if closure is not None:
                return self._step_with(closure, weight)
            assert reduced is not None
            self._check_and_clip(reduced)
            if any(reduced.weights):
                self._optimizer.step()
        return None

    def follow(self, ahead: int) -> None:
        _sharing.share_state(self._communicator, self._optimizer, self._stepped(), ahead)

    def state_dict(self) -> dict[str, Any]:
        return self._optimizer.state_dict()

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        def load() -> State:
            self._optimizer.load_state_dict(saved)
            return {}

        self._strategy.load(load)
        self.follow(0)

    def _compare_groups(self) -> None:
        """Replicas whose optimizers hold different parameters would drift apart unnoticed."""
        with RollCall(self._communicator, "the comparison of groups", everyone=True) as roll:
            own = ["no group"] * len(self._replica.layout)
            for position, group in enumerate(self._optimizer.param_groups):
                for parameter in group["params"]:
                    own[self._replica.index(parameter)] = f"group {position}"
            roll.note = msgspec.msgpack.encode(own)
        first = msgspec.msgpack.decode(roll.notes[0])
        for rank, note in roll.notes.items():
            places = zip(
                self._replica.layout.names, first, msgspec.msgpack.decode(note), strict=True
            )
            for name, ours, theirs in places:
                if ours != theirs:
                    raise TensorMismatchError(
                        f"parameter {quoted(name)} is in {theirs} of rank {rank}'s optimizer, "
                        f"but in {ours} of rank 0's"
                    )

    def _stepped(self) -> list[torch.Tensor]:
        """The optimizer's parameters in an order that all ranks share, which its own may not be."""
        return sorted(parameters_of(self._optimizer), key=self._replica.index)

    def _on_backward(self, parameter: torch.Tensor) -> None:
        self._early = None

    def _step_with(self, closure: Closure, weight: float | None) -> Any:
        """An optimizer such as LBFGS sees the ranks' mean loss, so that all search alike."""
        losses = []

        def evaluate() -> Any:
            with RollCall(self._communicator, "the closure") as roll:
                losses.append(loss := closure())
                value = loss.item() if torch.is_tensor(loss) else float(loss or 0)
                roll.note = msgspec.msgpack.encode(value)
            reduced = self._average(weight)
            self._check_and_clip(reduced)
            if not any(reduced.weights):
                raise _NoWeight
            mean = statistics.fmean(
                map(msgspec.msgpack.decode, roll.notes.values()),
                [reduced.weights[rank] for rank in roll.notes],
            )
            return torch.full_like(loss, mean) if torch.is_tensor(loss) else mean

        with contextlib.suppress(_NoWeight):
            self._optimizer.step(evaluate)
        return losses[0] if losses else None

    def _average(self, weight: float | None) -> Reduced:
        strategy, replica = self._strategy, self._replica
        with strategy.before_averaging():
            share = checked_weight(weight)
            self._uncleared = {i for i in self._uncleared if _overflowed(replica.parameters[i])}
            arrays, in_place = self._entries(replica.parameters.keys() - self._uncleared)
            source = strategy.read(arrays)
            if _native.overlapping(source):  # one would be read after its twin had been averaged
                in_place.clear()
            means = [
                arrays[i] if i in in_place else spare for i, spare in enumerate(strategy.spare)
            ]
            target = replica.layout.write(means, "gradient {}").tensors
        reduced = strategy.average(source, target, share)

        for index in reduced.indices:
            if index in in_place:
                continue
            tensor = replica.tensor(index)
            if index in replica.parameters:
                if tensor.grad is None:
                    tensor.grad = torch.empty_like(
                        tensor, dtype=getattr(tensor, "grad_dtype", None)
                    )
                replica.store(index, tensor.grad, strategy.spare[index])
            elif reduced.refused is None:
                replica.store(index, tensor, strategy.spare[index])
        return reduced

    def _check_and_clip(self, reduced: Reduced) -> None:
        if reduced.refused is not None:
            raise self._strategy.non_finite(*reduced.refused)
        if (limit := self._strategy.options.clip_grad_norm) is None:
            return
        parameters = self._stepped()
        gradients = _gradients(parameters)
        if all(gradient.dtype is not torch.float16 for gradient in gradients):
            torch.nn.utils.clip_grad_norm_(parameters, limit)
        elif (factor := limit / (_norm(gradients) + 1e-6)) < 1:  # torch's norm would overflow
            for gradient in gradients:
                gradient.detach().mul_(factor)


def _gradients(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    return [p.grad for p in parameters if p.grad is not None]


@torch.no_grad()
def _norm(gradients: list[torch.Tensor]) -> float:
    return math.hypot(
        *(
            float(torch.linalg.vector_norm(g, dtype=torch.promote_types(g.dtype, torch.float32)))
            for g in gradients
        )
    )


def _check_unscaled_alike(norms: list[float]) -> None:
    """Ranks that divide one mean by different scales would drift apart for good."""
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
    return parameter.grad is not None and not parameter.grad.isfinite().all()


class _NoWeight(Exception):
    """The ranks' weights sum to 0, so there is no step to take."""
