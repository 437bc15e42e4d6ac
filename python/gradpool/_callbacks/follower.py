"""DiLoCo beside a framework that steps its own optimizers, as Trainer and Lightning do."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._client.remote_model import ServerOrClient
from ..torch import DiLoCo, DistributedOptimizer
from .following_diloco import FollowingDiLoCo
from .order import DataOrder

_KEY = "gradpool_callback"
_STEPS_KEY = "framework_steps"
_WORKER_KEY = "worker_id"


class Follower:
    """Makes a framework's job one DiLoCo worker, which is told of each step after it is taken.

    The framework keeps its own optimizers, so its clipping, loss scaling and accumulation stay as
    they are. The worker's position is saved in the first optimizer's first parameter group: that is
    the one place for an extra entry which `load_state_dict` keeps, and the frameworks call that
    before they call their callbacks.

    Attributes:
        diloco: The wrapper of the latest `join`.
        order: Its order of data.
    """

    def __init__(
        self, server: ServerOrClient, worker_id: int | None, options: dict[str, Any]
    ) -> None:
        if "process_group" in options:
            raise ValueError(
                "the callback makes all the job's ranks one worker; leave process_group= out"
            )
        try:
            inspect.signature(DiLoCo).bind(None, None, server, worker_id, **options)
        except TypeError as error:
            raise TypeError(f"DiLoCoCallback takes DiLoCo's options: {error}") from None
        self._server, self._worker_id, self._options = server, worker_id, options
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._steps = 0  # the framework's count, which stays ahead of a job that has fallen back
        self._preempted: Callable[[], bool] = lambda: False
        self._model: torch.nn.Module | None = None
        self.diloco: FollowingDiLoCo | None = None
        self.order = DataOrder(0)

    @property
    def active(self) -> bool:
        """Whether the wrapper is open."""
        return self.diloco is not None and not self.diloco.ended

    def join(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        steps: int,
        ranks: int,
        preempted: Callable[[], bool],
    ) -> int:
        """Joins the job, and returns its position.

        Args:
            steps: The framework's count. Above 0, it has loaded a checkpoint into the model.
            ranks: How many processes the framework's job has.
            preempted: Whether the framework is about to stop, so that no peer may be waited for.
        """
        if any(isinstance(optimizer, DiLoCo | DistributedOptimizer) for optimizer in optimizers):
            raise ValueError(
                "DiLoCoCallback does the syncing itself; give the trainer a plain optimizer, not "
                "one of gradpool's wrappers"
            )
        if not optimizers:
            raise ValueError("DiLoCoCallback needs a trainer with an optimizer")
        self.abandon(RuntimeError("training has begun again"))
        for hook in self._hooks:
            hook.remove()
        saved = optimizers[0].param_groups[0].pop(_KEY, None)

        earlier_id = saved.get(_WORKER_KEY) if steps and saved else None  # which orders its data

        # Construction overwrites the model, and resuming wants the checkpoint's.
        self._model, self._preempted = model, preempted
        with self.keeping_model() if steps else contextlib.nullcontext():
            self.diloco = diloco = FollowingDiLoCo(
                model,
                optimizers,
                self._server,
                self._worker_id,
                earlier_id,
                preempted,
                process_group=dist.group.WORLD if ranks > 1 else None,
                **self._options,
            )
        if steps:
            with self.abandoning_on_error():
                [name] = diloco.state_dict()  # of the entry for its position
                if saved is None or saved.get(_STEPS_KEY) != steps:
                    saved = {name: {"steps": steps}}  # saved without the callback or the optimizer
                diloco.load_state_dict(saved)
        first_id = diloco.worker_id  # which a replaced server may change, but not the order
        self.order = DataOrder(first_id)
        if first_id != earlier_id:  # or the generators may be in the checkpoint's state
            self.order.seed_globals()

        def save_position(_: torch.optim.Optimizer, state: dict[str, Any]) -> None:
            own = {_STEPS_KEY: self._steps, _WORKER_KEY: first_id}
            state["param_groups"][0][_KEY] = diloco.state_dict() | own

        def before_step(*_: object) -> None:
            with self.abandoning_on_error():
                diloco.before_step()

        self._hooks = [optimizer.register_step_pre_hook(before_step) for optimizer in optimizers]
        self._hooks.append(optimizers[0].register_state_dict_post_hook(save_position))
        self._steps = max(steps, diloco.steps)
        return diloco.steps

    def count_step(self, loss: torch.Tensor | None) -> int:
        """Does what is due after a step. Returns the job's position, which a sync may move on."""
        assert self.diloco is not None
        report = None if loss is None else {"loss": loss}
        if self.active:
            with self.abandoning_on_error():
                self.diloco.step(report=report)
        self._steps = max(self._steps + 1, self.diloco.steps)
        return self.diloco.steps

    def close(self) -> None:
        """Syncs the trailing steps, and leaves the job."""
        if self._preempted():
            self.leave()
        elif self.diloco is not None:
            self.diloco.close()

    def leave(self) -> None:
        """Pushes the trailing steps, and waits for no other worker."""
        if self.diloco is not None and self.active:
            self.diloco.leave()

    def abandon(self, error: BaseException) -> None:
        """Leaves the job as `with` does after an error, without the unsent steps."""
        if self.diloco is not None:
            self.diloco.__exit__(type(error), error, None)

    @contextlib.contextmanager
    def abandoning_on_error(self) -> Iterator[None]:
        """An error ends the framework's loop, so other workers must not wait for this one."""
        try:
            yield
        except BaseException as error:
            self.abandon(error)
            raise

    @contextlib.contextmanager
    def keeping_model(self) -> Iterator[None]:
        """Undoes what the block writes into the shared tensors."""
        model, share_frozen = self._model, self._options.get("share_frozen", True)
        assert model is not None
        shared = [p for p in model.parameters() if share_frozen or p.requires_grad]
        stored = set(map(id, model.state_dict(keep_vars=True).values()))
        buffers = [buffer for buffer in model.buffers() if id(buffer) in stored]
        kept = [(each, each.detach().to("cpu", copy=True)) for each in (*shared, *buffers)]
        with self.abandoning_on_error():
            yield
        for tensor, values in kept:
            tensor.detach().copy_(values)
