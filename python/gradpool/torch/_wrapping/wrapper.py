"""What makes a wrapper pass for the optimizer that it wraps."""

import abc
import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch._compile import _disable_dynamo

from ..._base.closing import Closing
from ..._base.forks import ProcessBound

Closure: TypeAlias = Callable[[], Any]

_Step = TypeVar("_Step", bound=Callable[..., Any])

_CHECKPOINTING = "torch.distributed.checkpoint"
_CALLERS = 14  # frames, which leaves room for schedulers and other wrappers in between


class OptimizerWrapper(ProcessBound, Closing, torch.optim.Optimizer, abc.ABC):
    """A torch optimizer that shares the groups, state and state-dict hooks of the one it wraps.

    Attributes:
        optimizer: The wrapped one. Its `load_state_dict` replaces its groups and its state, so they
            are looked up each time.
    """

    _remedy = "save its state_dict() instead"

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        ProcessBound.__init__(self)
        self.optimizer = optimizer
        # Shown in place of an empty state, from a checkpoint's probe until the next step or load.
        self._blank: defaultdict[torch.Tensor, Any] | None = None
        # This sets up the hooks, without the new groups that the constructor would make.
        torch.optim.Optimizer.__setstate__(self, {})
        for name, hooks in vars(optimizer).items():
            if name.endswith(("state_dict_pre_hooks", "state_dict_post_hooks")):
                setattr(self, name, hooks)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    @property
    def defaults(self) -> dict[str, Any]:  # type: ignore[override]
        return self.optimizer.defaults

    @property
    def state(self) -> defaultdict[torch.Tensor, Any]:
        return self.optimizer.state or self._blank or self.optimizer.state

    @state.setter
    def state(self, state: defaultdict[torch.Tensor, Any]) -> None:
        self.optimizer.state, self._blank = state, None

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's, in its own format, even where a server keeps the state."""
        saved = self._state_dict()
        if self._blank and not saved.get("state"):
            own, self.optimizer.state = self.optimizer.state, self._blank
            try:
                return self.optimizer.state_dict()
            finally:
                self.optimizer.state = own
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._blank = None
        self.optimizer.load_state_dict(state_dict)

    def close(self) -> None:
        self._close(None)

    def _state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def _close_after(self, error: BaseException) -> None:
        self._close(error)

    @abc.abstractmethod
    def _close(self, error: BaseException | None) -> None: ...


def wrapper_step(step: _Step) -> _Step:
    """Decorates a wrapper's `step`, in place of the decorator that torch would add.

    It runs only the hooks that were registered on the wrapper. The global ones run with the wrapped
    optimizer's, so once for each step. And it answers a checkpoint's probe without stepping.
    """

    @functools.wraps(step)
    @_disable_dynamo  # or torch.compile would trace gradpool's own NumPy code
    def hooked(*args: Any, **kwargs: Any) -> Any:
        self: OptimizerWrapper = args[0]
        self._blank = None
        may_be_probe = not (self.optimizer.state or self.optimizer.param_groups[0].get("lr"))
        if may_be_probe and _is_probe():
            self._blank = _blank_state(self.optimizer)
            return None
        if type(self).step is not hooked:  # a subclass's step, around which torch runs the hooks
            return step(*args, **kwargs)
        for before in self._optimizer_step_pre_hooks.values():
            args, kwargs = before(self, args, kwargs) or (args, kwargs)
        result = step(*args, **kwargs)
        for after in self._optimizer_step_post_hooks.values():
            after(self, args, kwargs)
        return result

    hooked.hooked = True  # type: ignore[attr-defined]  # which keeps torch from decorating it
    return cast(_Step, hooked)


def check_optimizer(optimizer: object) -> None:
    if isinstance(optimizer, torch.nn.Module):
        raise TypeError("got a module as the optimizer; pass the model first, then its optimizer")
    if not isinstance(optimizer, torch.optim.Optimizer):
        kind = type(optimizer)
        raise TypeError(f"expected a torch.optim.Optimizer, not {kind.__module__}.{kind.__name__}")


def unscale(parameters: list[torch.Tensor], scale: float) -> None:
    """Divides the gradients by a GradScaler's scale."""
    if any(p.dtype is torch.float16 and p.requires_grad for p in parameters):
        raise ValueError(
            "GradScaler cannot unscale float16 gradients, since the small ones would become 0; "
            "keep the trained parameters in float32, and use torch.autocast"
        )
    with torch.no_grad():  # not detach(), whose edits do not reach a sparse gradient
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.mul_(1 / scale)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def callers() -> list[FrameType]:
    """Who has called a wrapper's `step`, for the callers in torch that do not say."""
    frames = [sys._getframe(1)]
    while len(frames) < _CALLERS and (caller := frames[-1].f_back) is not None:
        frames.append(caller)
    return frames[1:]  # without the one that holds this list, which would make a cycle


def _is_probe() -> bool:
    """Whether torch.distributed.checkpoint is the caller. Nothing else tells its step apart.

    To save or load an optimizer whose `state` is empty, that package first steps it with gradients
    and a rate of zero, only to learn which tensors the state will have. A wrapper must not take
    that for a step: it may come on one rank alone, and the state looks empty if a server keeps it.
    """
    return any(f.f_globals.get("__name__", "").startswith(_CHECKPOINTING) for f in callers())


def _blank_state(optimizer: torch.optim.Optimizer) -> defaultdict[torch.Tensor, Any]:
    """The state of an optimizer that has its tensors but has taken no step.

    It comes from a step on copies of the parameters, which leaves the optimizer as it was.
    """
    if parts := getattr(optimizer, "parts", None):  # a `CombinedOptimizer`
        return defaultdict(dict, (item for part in parts for item in _blank_state(part).items()))
    groups, state = optimizer.param_groups, optimizer.state
    originals: dict[torch.Tensor, torch.Tensor] = {}

    def stand_in(parameter: torch.Tensor) -> torch.Tensor:
        copy = parameter.detach().clone().requires_grad_()
        copy.grad, originals[copy] = parameter.grad, parameter
        return copy

    step = type(optimizer).step
    try:
        optimizer.state, optimizer.param_groups = defaultdict(dict), []
        for group in groups:
            copied = group | {
                "params": [stand_in(p) for p in group["params"] if p.grad is not None]
            }
            if "weight_decay" in copied:  # which would reach the moments
                copied["weight_decay"] = 0.0
            optimizer.param_groups.append(copied)
        getattr(step, "__wrapped__", step)(optimizer)  # without the user's hooks
        blank = {originals.get(key, key): entry for key, entry in optimizer.state.items()}
    finally:
        optimizer.param_groups, optimizer.state = groups, state
    for entry in blank.values():
        if isinstance(entry, dict) and "step" in entry:
            entry["step"] = entry["step"] * 0
    return defaultdict(dict, blank)
