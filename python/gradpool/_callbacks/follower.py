"""DiLoCo beside a framework that steps its own optimizers, as Trainer and Lightning do."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._training.server_access import ServerOrClient
from ..torch import DiLoCo, DistributedOptimizer

_KEY = "gradpool_callback"
_STEPS_KEY = "framework_steps"


class Follower:
    """Makes a framework's job one DiLoCo worker, which is told of each step after it is taken.

    The framework keeps its own optimizers, so its clipping, loss scaling and accumulation stay as
    they are. The worker's position is saved in the first optimizer's first parameter group: that is
    the one place for an extra entry which `load_state_dict` keeps, and the frameworks call that
    before they call their callbacks.

    Attributes:
        diloco: The wrapper of the latest `join`.
        active: Whether that is open.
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
        self._saving: torch.utils.hooks.RemovableHandle | None = None
        self._steps = 0  # the framework's count, which stays ahead of a job that has fallen back
        self.diloco: DiLoCo | None = None
        self.active = False

    def join(
        self,
        model: torch.nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        steps: int,
        ranks: int,
    ) -> int:
        """Joins the job, and returns its position.

        Args:
            steps: The framework's count. Above 0, it has loaded a checkpoint into the model.
            ranks: How many processes the framework's job has.
        """
        if any(isinstance(optimizer, DiLoCo | DistributedOptimizer) for optimizer in optimizers):
            raise ValueError(
                "DiLoCoCallback does the syncing itself; give the trainer a plain optimizer, not "
                "one of gradpool's wrappers"
            )
        if not optimizers:
            raise ValueError("DiLoCoCallback needs a trainer with an optimizer")
        self.abandon(RuntimeError("training has begun again"))
        if self._saving is not None:
            self._saving.remove()
        saved = optimizers[0].param_groups[0].pop(_KEY, None)

        # Construction overwrites the model, and resuming wants the checkpoint's.
        loaded = self._copy_shared(model) if steps else []
        self.diloco = diloco = DiLoCo(
            model,
            _AlreadyStepped(optimizers),
            self._server,
            self._worker_id,
            process_group=dist.group.WORLD if ranks > 1 else None,
            **self._options,
        )
        self.active = True
        if steps:
            with self._abandoning_on_error():
                for tensor, values in loaded:
                    tensor.copy_(values)
                [name] = diloco.state_dict()  # of the entry for its position
                if saved is None or saved.get(_STEPS_KEY) != steps:
                    saved = {name: {"steps": steps}}  # saved without the callback or the optimizer
                diloco.load_state_dict(saved)

        def save_position(_: torch.optim.Optimizer, state: dict[str, Any]) -> None:
            state["param_groups"][0][_KEY] = {**diloco.state_dict(), _STEPS_KEY: self._steps}

        self._saving = optimizers[0].register_state_dict_post_hook(save_position)
        self._steps = max(steps, diloco.steps)
        return diloco.steps

    def count_step(self, loss: torch.Tensor | None) -> int:
        """Does what is due after a step. Returns the job's position, which a sync may move on."""
        assert self.diloco is not None
        report = None if loss is None else {"loss": loss}
        with self._abandoning_on_error():
            self.diloco.step(report=report)
        self._steps = max(self._steps + 1, self.diloco.steps)
        return self.diloco.steps

    def close(self) -> None:
        """Syncs the trailing steps, and leaves the job."""
        if self.active and self.diloco is not None:
            self.active = False
            self.diloco.close()

    def abandon(self, error: BaseException) -> None:
        """Leaves the job as `with` does after an error, without the unsent steps."""
        if self.active and self.diloco is not None:
            self.active = False
            self.diloco.__exit__(type(error), error, None)

    @contextlib.contextmanager
    def _abandoning_on_error(self) -> Iterator[None]:
        """An error ends the framework's loop, so other workers must not wait for this one."""
        try:
            yield
        except BaseException as error:
            self.abandon(error)
            raise

    def _copy_shared(self, model: torch.nn.Module) -> list[tuple[torch.Tensor, torch.Tensor]]:
        share_frozen = self._options.get("share_frozen", True)
        shared = [p for p in model.parameters() if share_frozen or p.requires_grad]
        stored = set(map(id, model.state_dict(keep_vars=True).values()))
        buffers = [buffer for buffer in model.buffers() if id(buffer) in stored]
        tensors = [tensor.detach() for tensor in (*shared, *buffers)]
        return [(tensor, tensor.to("cpu", copy=True)) for tensor in tensors]


@contextlib.contextmanager
def skipping_ahead() -> Iterator[None]:
    """Silences torch's warning about a scheduler that is stepped before its optimizer."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step|Seems like `optim")
        yield


class _AlreadyStepped(torch.optim.Optimizer):
    """Shows DiLoCo the groups of optimizers that someone else steps, saves and loads."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._optimizers = list(optimizers)
        torch.optim.Optimizer.__setstate__(self, {"defaults": {}, "state": {}})

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for each in self._optimizers for group in each.param_groups]

    def step(self, closure: Any = None) -> Any:
        return None

    step.hooked = True  # type: ignore[attr-defined]  # the global hooks ran with the real step

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
