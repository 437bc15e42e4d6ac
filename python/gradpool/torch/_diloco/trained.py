"""Tells the values that an optimizer left in a module from ones that were put there since."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .._model.inventory import OptimizerInventory
from .._model.module import ModuleTensors
from .samples import Change, Sample, differ, picks

_SMALL_BYTES = 8 << 20  # a model that is cheap to copy at every step


class Trained:
    """Watches a module between steps, for a moving average or a checkpoint that is swapped in.

    Autograd's version counters miss writes through `.data`, so this compares samples of values. It
    can bring the trained values back if it has a copy, which it takes of a small model at each
    step and of any other as `load_state_dict` begins, or if the optimizer is a schedule-free one.

    Attributes:
        loaded: Whether `load_state_dict` has reached the module since `note`.
    """

    def __init__(
        self, replica: ModuleTensors, own: OptimizerInventory, optimizers: list[Any]
    ) -> None:
        self._replica, self._own, self._optimizers = replica, own, optimizers
        self.loaded = self._stepping = False
        self._versions: list[int] = []  # autograd's, of the sampled parameters
        self._was_written = True  # whether they moved before the last step, as far as is known
        self._indices: list[int] | None = None  # the parameters that need gradients
        self._group_of = own.group_of
        self._picks: list[torch.Tensor] = []
        self._small = False
        self._sample = Sample.of([])
        self._last_gap = self._sample, self._sample  # at the ends of the last pause between steps
        self._copy: list[torch.Tensor] | None = None
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []

    def watch(self, model: torch.nn.Module) -> None:
        """Any module may be loaded on its own, so each that has parameters gets the hook."""
        hook = _LoadHook(self)  # the public way to register one cannot be pickled as simply
        owners: list[Any] = [module for module in model.modules() if module._parameters]
        self._hooks = [module._register_load_state_dict_pre_hook(hook) for module in owners]

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin_step(self) -> None:
        self._stepping = True
        self._last_gap = self._sample, self._sample.again()

    def defer_note(self) -> None:
        """For a step, whose values need no note if a sync then replaces them."""
        self._stepping = True

    def note_if_deferred(self) -> None:
        if self._stepping:
            self.note()

    def note(self) -> None:
        """Takes the module's values for the trained ones."""
        self._stepping = True  # so that a signal handler uses nothing that is half written
        indices = [i for i, p in self._replica.parameters.items() if p.requires_grad]
        if indices != self._indices or self._own.group_of is not self._group_of:
            self._indices, self._group_of, self._copy = indices, self._own.group_of, None
            self._picks = picks([p for p in self._own.parameters.values() if p.requires_grad])
            self._small = sum(tensor.nbytes for tensor in self._tensors()) <= _SMALL_BYTES
        self._sample, self._versions = Sample.of(self._picks), self._versions_now()
        if not self._small:
            self._copy = None
        elif self._copy is None:
            self._copy = self._cloned()
        else:
            try:
                _copy_all(self._copy, self._tensors())
            except RuntimeError:  # a tensor has changed its shape, which the next sync will report
                self._copy = None
        self.loaded = self._stepping = False

    def before_load(self) -> None:
        if not (self.loaded or self._stepping):
            if self._copy is None and not self.is_swapped():
                self._copy = self._cloned()
            self.loaded = True

    def notice_load(self) -> bool:
        """Returns `loaded`, which a rare write of quite other values sets too. For each step."""
        usual, self._was_written = self._was_written, self._versions != self._versions_now()
        if self._was_written and not usual:
            change = self._change()
            self.loaded |= change.rewritten > 3 / 4 and change.beyond_scaling > change.before / 2
        return self.loaded

    def is_replaced(self) -> bool:
        """Whether many parameters have new values, and not by a weight decay."""
        change = self._change()
        return change.rewritten > 1 / 4 and change.beyond_scaling > 0

    def is_swapped(self) -> bool:
        """Whether the values are not the trained ones.

        A loop that clamps or decays them after every step changes them about as much each time.
        That is part of its training.
        """
        if self._stepping:
            return False
        if self._evaluating():
            return True
        if self.loaded and self._copy is not None:
            pairs = zip(self._copy[: len(self._indices or ())], self._tensors(), strict=False)
            return any(differ(kept, now) for kept, now in pairs)
        now, usual = self._change(), self._last_gap[0].change_to(self._last_gap[1])
        unusual = not usual.size or now.beyond_scaling > 4 * usual.beyond_scaling
        return now.rewritten > 1 / 4 and unusual

    @contextlib.contextmanager
    def restored(self) -> Iterator[bool]:
        """Gives the module its trained values for a while. Yields False if they are lost.

        Values that were swapped in are there again afterwards, whatever was written meanwhile.
        """
        if not self.is_swapped():
            yield True
            return
        swapped, evaluating = self._cloned(), self._evaluating()
        try:
            for optimizer in evaluating:
                optimizer.train()
            if self._copy is not None:
                _copy_all(self._tensors(), self._copy)
            yield bool(evaluating) or self._copy is not None
        finally:
            for optimizer in evaluating:
                optimizer.eval()
            _copy_all(self._tensors(), swapped)

    def _change(self) -> Change:
        return self._sample.change_to(self._sample.again())

    def _versions_now(self) -> list[int]:
        return [parameter._version for parameter in self._picks]

    def _evaluating(self) -> list[Any]:
        """The schedule-free optimizers whose `eval()` has put their average into the module."""
        return [
            optimizer
            for optimizer in self._optimizers
            if optimizer.state
            and hasattr(optimizer, "train")
            and any(group.get("train_mode") is False for group in optimizer.param_groups)
        ]

    def _tensors(self) -> list[torch.Tensor]:
        replica = self._replica
        parameters: list[torch.Tensor] = [replica.parameters[i] for i in self._indices or ()]
        return parameters + [replica.tensor(index) for index in replica.buffers]

    def _cloned(self) -> list[torch.Tensor]:
        return [tensor.detach().clone() for tensor in self._tensors()]


class _LoadHook:
    def __init__(self, trained: Trained) -> None:
        self._trained = trained

    def __call__(self, *arguments: object) -> None:
        self._trained.before_load()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the module gets a built-in that ignores its arguments."""
        return getattr, ("", "format")


def _copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)
