"""Follows the backward passes that add to a module's gradients."""

import functools
import itertools
import operator
import threading
import weakref
from collections.abc import Iterable
from typing import Protocol

import torch
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from ..._base.forks import ProcessBound
from .._untraced import untraced


class PassListener(Protocol):
    def before_accumulate(self, parameter: torch.Tensor) -> None: ...
    def after_accumulate(self, parameter: torch.Tensor) -> None: ...
    def after_pass(self) -> None: ...


class BackwardHooks(ProcessBound):
    """Hooks on the autograd node that adds to each parameter's `.grad`.

    Unlike a tensor's hooks, those do not run for `torch.autograd.grad`, and the later one runs
    after the program's own. Frozen parameters have them too, in case they are unfrozen.
    """

    def __init__(self, parameters: Iterable[torch.Tensor], listener: PassListener) -> None:
        super().__init__()
        # The parameters must not keep a dropped optimizer alive, nor its hooks outlast it.
        self._listener = weakref.ref(listener)
        self._hooked: dict[int, tuple[Node, RemovableHandle, RemovableHandle]] = {}
        self.remove = weakref.finalize(self, _remove, self._hooked)
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._awaited: set[int] = set()  # the passes whose end will be reported
        self._parameters = list(parameters)
        self._addresses = [0] * len(self._parameters)
        self.refresh()

    def refresh(self) -> list[torch.Tensor]:
        """Hooks and returns the parameters with a new node, as after `swap_tensors` or `.to()`."""
        every, renewed, hooks = self._parameters, [], weakref.ref(self)
        before, self._addresses = self._addresses, list(map(torch.Tensor.data_ptr, every))
        moved = list(itertools.compress(every, map(operator.ne, before, self._addresses)))
        # A model that is converted and converted back may find its old memory again.
        first = self._hooked.get(id(every[0])) if every else None
        for parameter in every if first and first[0] is not _accumulator(every[0]) else moved:
            node, known = _accumulator(parameter), self._hooked.get(id(parameter))
            if node is not None and (known is None or known[0] is not node):
                self._hooked[id(parameter)] = (
                    node,
                    node.register_prehook(functools.partial(_before, hooks, parameter)),
                    node.register_hook(functools.partial(_after, hooks, parameter)),
                )
                for handle in known[1:] if known else ():
                    handle.remove()
                renewed.append(parameter)
        return renewed

    def listener(self) -> PassListener | None:
        return None if self._inherited else self._listener()

    def await_end(self) -> None:
        """Has the end of the running pass reported, once."""
        with self._lock:
            if (task := torch._C._current_graph_task_id()) not in self._awaited:
                self._awaited.add(task)
                torch.autograd.Variable._execution_engine.queue_callback(self._ended)

    @untraced
    def _ended(self) -> None:
        if (outer := torch._C._current_autograd_node()) is not None:
            # Reentrant checkpointing runs a pass of its own inside a node of the program's.
            def after_outer(*_: object) -> None:
                handle.remove()
                self.await_end()

            handle = outer.register_hook(after_outer)
            return
        self._awaited.clear()
        if (listener := self.listener()) is not None:
            listener.after_pass()


def _accumulator(parameter: torch.Tensor) -> Node | None:
    """A parameter keeps its node for as long as something else does. Integers have none."""
    if parameter.is_inference() or not (parameter.is_floating_point() or parameter.is_complex()):
        return None
    trained = parameter.requires_grad
    plain = type(parameter) is torch.nn.Parameter and parameter.layout is torch.strided
    # A shortcut to the same node, which does not work under no_grad().
    if trained and plain and (view := parameter.view_as(parameter).grad_fn) is not None:
        return view.next_functions[0][0]
    with torch.inference_mode(False):
        try:
            return get_gradient_edge(parameter.requires_grad_()).node
        finally:
            parameter.requires_grad_(trained)


@untraced
def _before(hooks: "weakref.ref[BackwardHooks]", parameter: torch.Tensor, *_: object) -> None:
    if (alive := hooks()) is not None and (listener := alive.listener()) is not None:
        listener.before_accumulate(parameter)


@untraced
def _after(hooks: "weakref.ref[BackwardHooks]", parameter: torch.Tensor, *_: object) -> None:
    if (alive := hooks()) is not None and (listener := alive.listener()) is not None:
        alive.await_end()
        listener.after_accumulate(parameter)


def _remove(hooked: dict[int, tuple[Node, RemovableHandle, RemovableHandle]]) -> None:
    while hooked:
        for handle in hooked.popitem()[1][1:]:
            handle.remove()
