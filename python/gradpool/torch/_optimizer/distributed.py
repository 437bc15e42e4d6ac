"""`DistributedOptimizer` for a PyTorch module."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch._compile import _disable_dynamo

from ..._base import checks
from ..._base.fixed_settings import fixed_settings
from ..._client.remote_model import ServerOrClient
from ..._collective import Group
from ..._protocol.pulse import Report
from ..._protocol.settings import Staleness
from ..._tensors.compression import Compression
from ..._training.base_optimizer import BaseOptimizer, start_loop
from ..._training.batches import TrainingLoop
from ..._training.collectives import Evaluation
from ..._training.elastic.carry import Stateful
from ..._training.elastic.loop import ElasticLoop
from ..._training.elastic.settings import Elastic
from ..._training.options import Average, BufferSync, Options
from ..._training.plan import BatchPlan
from ..._training.strategies.choice import GradientSyncStrategy
from ...errors import NonFiniteError
from .._data.evaluation import evaluating, on_host
from .._data.loading import data_loader, length_of
from .._data.share_loader import ShareLoader
from .._wrapping.wrapper import Closure, OptimizerWrapper, parameters_of, wrapper_step
from .all_reduce import TorchAllReduce
from .backward_hooks import BackwardHooks
from .gradients import Passes
from .implicit_carry import uncarried
from .replica import TorchReplica, TorchStep
from .scaling import NO_SCALING, CallingScaler
from .served_replica import ServedReplica


@fixed_settings(but=["model"])
class DistributedOptimizer(BaseOptimizer[TorchReplica], OptimizerWrapper):
    """Wraps a torch optimizer, so that an unedited model and loop train on every rank of a group.

    Construction gives every rank the model and optimizer state of rank 0, or of a server that is
    already initialised. A step writes only the optimizer's own parameters and the buffers, and does
    not send frozen parameters. It reads the hyperparameters afresh, and the lowest stepping rank's
    decide. The wrapper shares the wrapped optimizer's `param_groups` and `defaults`. Its own step
    hooks run around the whole step; global ones and the wrapped optimizer's around the update.

    Under the collective strategies, which take any optimizer, `.grad` is the ranks' mean when
    `backward()` returns, so clipping, GradScaler and a second optimizer work as in one process.
    Each rank keeps its own gradients too, which takes memory for a second copy.

    The server strategies take exactly SGD, Adam, AdamW, Adagrad and RMSprop, without `amsgrad`,
    `maximize`, `differentiable`, `lr_decay` or `initial_accumulator_value`, and no sparse
    gradients. Half types are stepped in float32. `.grad` stays this rank's own, a second optimizer
    must be wrapped too, and `state` is current only after `join()` and `close()`. An edit of a
    trained parameter is kept before the server's first step and at `close()`, and else refused.

    Args:
        model: Its deduplicated parameters and persistent buffers are shared, under their names
            without `torch.compile`'s prefix. A buffer must keep its shape. Move it to its GPU
            first; its tensors then travel through one block of pinned memory, until `close()`.
        torch_optimizer: Parameters may be unfrozen or added to it later, but not added to the
            module or replaced there.
        strategy, group, server, clip_grad_norm, staleness, compression, elastic, carry: As for
            `gp.DistributedOptimizer`. The module's other optimizers, all their schedulers and its
            `AveragedModel` are carried without being listed, and must be created first. A
            GradScaler must be listed. An elastic job refuses LBFGS.
        average: "step" leaves each rank's `.grad` its own until `step()`, for a program that edits
            it on purpose. The server strategies always do, but without this they refuse any edit
            other than `GradScaler.unscale_`.
        share_frozen: False leaves out the parameters that are frozen now, as for LoRA. They are
            never sent, copied, stored or compared, so each rank loads its own.
        buffer_sync: What a step gives the buffers: the ranks' "mean", the "first" stepping rank's
            values, or nothing if they are "local". "auto" is the mean for normalisation layers'
            statistics, and otherwise the first rank's values.
        overlap: Whether gradients travel while `backward()` runs, which never changes the result.
            None means where the ranks are on several hosts, and are far apart or train at least
            512 KiB. True needs a collective strategy and `average="backward"`. It takes a thread
            and a second set of links; without those, None logs a warning and True raises.
    """

    # Or GradScaler would skip step() on a rank that overflowed, and leave the others waiting.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        model: torch.nn.Module,
        torch_optimizer: torch.optim.Optimizer,
        strategy: GradientSyncStrategy | str = "all_reduce",
        *,
        group: Group | None = None,
        server: ServerOrClient | None = None,
        clip_grad_norm: float | None = None,
        staleness: Staleness | None = None,
        compression: Compression = None,
        average: Average = "backward",
        share_frozen: bool = True,
        buffer_sync: BufferSync = "auto",
        overlap: bool | None = None,
        elastic: Elastic | None = None,
        carry: Iterable[Stateful] = (),
    ) -> None:
        def make_replica(options: Options) -> TorchReplica:
            kind = ServedReplica if options.uses_server else TorchReplica
            return kind(model, torch_optimizer, share_frozen, passes, options)

        options = Options(
            strategy=strategy,
            server=server,
            clip_grad_norm=clip_grad_norm,
            staleness=staleness,
            compression=compression,
            elastic=elastic is not None,
            buffer_sync=buffer_sync,
            average=average,
            overlap=overlap,
        )
        self._passes = passes = Passes()
        self._loop = start_loop(
            options,
            make_replica,
            TorchAllReduce,
            passes.weight,
            group=group,
            elastic=elastic,
            carry=carry,
        )
        super().__init__(torch_optimizer)
        self._model, self._carry_checked = model, False
        self._loaders: weakref.WeakSet[ShareLoader] = weakref.WeakSet()
        self._listener = _ReplicaListener(self._loop, passes)
        self._hooks = BackwardHooks(self._loop.job.replica.averageable.values(), self._listener)

    @wrapper_step
    def step(
        self,
        closure: Closure | None = None,
        *,
        weight: float | None = None,
        report: Report | None = None,
    ) -> Any:
        """Averages the buffers and any gradients that are still local, and takes one step.

        Args:
            closure: The optimizer sees the ranks' mean loss, so LBFGS searches alike on all. An
                elastic job calls it once, before the step.
            weight: This rank's share of the mean. It makes the ranks average again, so prefer
                `weighted()`.
            report: Up to 16 named numbers, such as a loss, for `gradpool watch` and `status`. They
                go to the job's server, if it has one.

        Raises:
            NonFiniteError: A NaN or an infinity in any rank's gradients, and nothing has changed.
                Under `GradScaler.step` the step is skipped instead, and every rank lowers its
                scale. Running statistics that were left with NaNs are replaced at the next step.
            ValueError: On every rank, if the loop has edited a mean that must be made again; edited
                a `.grad` while it was local; edited a `.grad` or a trained parameter differently on
                the ranks; added up local passes of different weights; or uses GradScalers whose
                scales differ, or one on float16 parameters. In a tensor of over 2,048 elements, a
                small edit through `.data` may be missed.
        """
        loop, passes = self._loop, self._passes
        loop.job.check_open()
        if report is not None:
            loop.job.options.meter.note(report)
        self.optimizer._opt_called = True  # type: ignore[attr-defined]  # its scheduler looks
        renewed = self._hooks.refresh()
        passes.missed = [p for p in renewed if p.grad is not None] if renewed else []
        caller = CallingScaler(self) if "found_inf" in vars(self) else None
        call = TorchStep(closure, NO_SCALING if caller is None else caller.scaling)
        chosen = passes.weight.chosen
        try:
            if closure is not None and weight is not None:
                passes.weight.chosen = weight  # for the closure's backward pass
            if isinstance(loop, ElasticLoop):
                self._check_carry(loop.carried, caller)
                if closure is not None:  # once, since the step may be tried again
                    with torch.enable_grad():
                        call.loss, call.closure = closure(), None
            loop.step(call, weight)
        except NonFiniteError:
            loop.job.replica.note_non_finite()
            if caller is None:
                raise
            caller.conclude(overflowed=True)
            return call.loss
        except Exception:
            passes.weight.chosen = chosen
            if caller is not None:
                caller.abandon()
            raise
        if caller is not None:
            caller.conclude(overflowed=False)
        return call.loss

    @_disable_dynamo
    def synchronize(self, *, weight: float | None = None) -> None:
        """Averages the `.grad`s now, once every rank has made its last backward pass.

        For the collective strategies, in a loop that sets gradients by hand and then clips them,
        gives its `weight` late, or makes more passes on some ranks than on others.
        """
        own = self._passes.weight
        self._loop.average(lambda replica: replica.synchronize(own.value(weight)))
        if weight is not None:
            own.chosen = weight

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """A `with` block whose backward passes only add to this rank's own gradients."""
        before, self._passes.no_sync = self._passes.no_sync, True
        try:
            yield
        finally:
            self._passes.no_sync = before

    @_disable_dynamo
    def zero_grad(self, set_to_none: bool = True) -> None:
        """For an empty share of `batches()` it leaves one gradient, which a GradScaler needs.

        So call this one, and not the model's, after the share has been yielded.
        """
        super().zero_grad(set_to_none)
        self._hooks.refresh()
        self._passes.weight.clear_with_gradients()
        self._passes.forget(parameters_of(self.optimizer))
        if self._passes.weight.rows == 0:  # GradScaler.update() fails unless it has seen a gradient
            trained = (p for p in parameters_of(self.optimizer) if p.requires_grad)
            smallest = min(trained, key=torch.Tensor.numel, default=None)
            if smallest is not None and smallest.grad is None:
                dtype = getattr(smallest, "grad_dtype", None)
                smallest.grad = torch.zeros_like(smallest, dtype=dtype)  # which has no weight

    def loader(
        self,
        dataset: Any,
        batch_size: int,
        *,
        epochs: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        **options: Any,
    ) -> ShareLoader:
        """`batches()` through a `DataLoader`. Iterating yields the rest of the job's present epoch.

        So write `for epoch in range(loader.epoch, epochs)` around it, and a rank that joins or
        resumes begins where the job is. Call `step()` once for each share. A share is never empty,
        nor of one row if its batch has more: a rank that is left over gets another's rows, with no
        weight. Neither time nor memory grows with the data set.

        Args:
            dataset: One with a length and rows by number, the same on every rank.
            batch_size: The rows in a step, over all ranks.
            options: The DataLoader's other arguments, such as `num_workers` and `collate_fn`. Its
                workers prefetch, and begin again when the ranks change.
        """
        size = checks.integer("batch_size", batch_size, at_least=1)
        plan = BatchPlan(length_of(dataset), size, epochs, seed, shuffle, drop_last, pads=True)
        self._loaders.add(loader := ShareLoader(self._loop, plan, dataset, options))
        return loader

    @_disable_dynamo
    def evaluate(
        self, dataset: Any, batch_size: int, function: Callable[[Any], Any], **options: Any
    ) -> Any:
        """Gives every rank the sums of what `function` returns, over each row exactly once.

        Whole batches are dealt out to the ranks, and those of one that dies are dealt out again.
        Meanwhile the model is in `eval()` mode, and gradients are off. Every rank calls this
        between the same two steps. A newcomer never has to: until its first batch, it is alone.

        Args:
            function: Is given a batch. It returns sums over its rows: numbers or tensors, or a dict
                or tuple of them. They come back as Python numbers and NumPy arrays.
            options: The DataLoader's other arguments.
        """

        def results(batches: list[range]) -> Iterator[Any]:
            return map(function, data_loader(dataset, map(list, batches), options))

        evaluation = Evaluation(length_of(dataset), batch_size, results)
        with evaluating(self._model):
            return self._loop.collective(evaluation)

    @_disable_dynamo
    def all_reduce(self, tensors: Any, op: str = "mean") -> None:
        """Replaces a tensor, or each of a list or dict, with its "mean", "sum", "max" or "min".

        It is over the ranks that survive it, and all get the same bits. Every rank calls it between
        the same two steps. A newcomer never has to: before its first step, it is alone.
        """
        with on_host(tensors) as staged:
            super().all_reduce(staged, op)

    def state_dict(self) -> dict[str, Any]:
        """In the wrapped optimizer's format under every strategy. It needs no other rank.

        It moves freely among strategies, world sizes and plain optimizers. For half types the
        server strategies add "master_weights", which a plain optimizer ignores and
        torch.distributed.checkpoint drops. That package's `get_state_dict` works on any one rank,
        and its `set_state_dict` on all.
        """
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes up rank 0's model as it is now. Every rank must call it.

        In an elastic job any rank may call it alone, but the job then regroups, so prefer to load
        the optimizer before wrapping it.

        Raises:
            ValueError: A given `server` has already stepped.
        """
        self._blank = None
        self._loop.load_state_dict(state_dict)

    def _state_dict(self) -> dict[str, Any]:
        return self._loop.job.state_dict()

    def _check_carry(self, carried: list[Stateful], caller: CallingScaler | None) -> None:
        """Raises if a newcomer would start without something that the steps depend on."""
        missing = []
        if not self._carry_checked:  # for what was made after the wrapper
            missing = uncarried(self._model, self.optimizer, carried)
        if caller is not None and caller.scaler is not None and caller.scaler not in carried:
            missing.append(caller.scaler)
        if missing:
            raise ValueError(
                f"a newcomer to this elastic job would begin its {type(missing[0]).__name__} "
                "anew; create that before the DistributedOptimizer, and list it in carry="
            )
        self._carry_checked = True

    def _close(self, error: BaseException | None) -> None:
        self._blank = None
        if not self._inherited:
            self._hooks.remove()
            for loader in self._loaders:
                loader.close()
        try:
            self._loop.close(error)
        finally:
            self._passes.averaged.close()


class _ReplicaListener:
    """A `PassListener` that hands each event to the replica that the loop has at the time."""

    def __init__(self, loop: TrainingLoop[TorchReplica], passes: Passes) -> None:
        self._loop = loop
        self._passes = passes

    def before_accumulate(self, parameter: torch.Tensor) -> None:
        if self._passes.averaged.used is not None or self._passes.local:  # not in a first pass
            self._loop.job.replica.before_accumulate(parameter)

    def after_accumulate(self, parameter: torch.Tensor) -> None:
        self._loop.job.replica.after_accumulate(parameter)

    def after_pass(self) -> None:
        team, replica = self._loop.job.team, self._loop.job.replica
        reached = replica.co_optimizers.end_pass(replica)
        # Once its group is gone, a model is the program's own again. A step would still raise.
        if reached and (team.elastic or team.communicator.usable):
            self._loop.average(lambda current: current.co_optimizers.average(current, reached))
