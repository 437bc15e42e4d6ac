"""Hugging Face's Trainer as a rank of an elastic job.

To Trainer and accelerate this is a run of one process. The loop over steps is replaced, since
theirs fixes each rank's batches in advance. Losses, logs, callbacks and checkpoints stay Trainer's.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from transformers.optimization import GreedyLR
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, EvalLoopOutput, seed_worker

from .._training.elastic.settings import Elastic
from ..errors import NonFiniteError, TensorMismatchError
from ..torch import DistributedOptimizer
from .lone_accelerate import choose_gpu
from .trainer_progress import TrainerProgress

_log = logging.getLogger("gradpool.elastic")

_Pass = tuple[int, Any]  # how many rows it has, and the model's inputs
_BY_METRIC = torch.optim.lr_scheduler.ReduceLROnPlateau, GreedyLR  # stepped by evaluations
_WISHES = ("should_log", "should_evaluate", "should_save", "should_training_stop")


class ElasticTrainer(transformers.Trainer):
    """A `Trainer` whose ranks may die and join. Start each by hand, or by `gradpool run --elastic`.

    A step's batch is `per_device_train_batch_size` times `gradient_accumulation_steps`, however
    many ranks there are. They share it, in passes of at most the former. Rank 0 logs and saves, and
    another takes over if it dies. A newcomer takes the model, the optimizer, the schedule, the
    history and the state of callbacks that export one. `train()` returns on all at the same step.

    During training the ranks share an evaluation, unless there is a `compute_metrics`; then each
    makes all of it. `load_best_model_at_end` needs an `output_dir` that all ranks can read. A step
    with a NaN is skipped. Of `get_train_dataloader()`, only the data set and the collator are used.

    Args:
        elastic: By default `gp.Elastic()`. With its `checkpoint=`, the same command resumes.
        share_frozen: False neither sends nor saves frozen parameters, such as the base model under
            LoRA. Every rank must then load the same ones.
        arguments, options: Trainer's own.
    """

    # Trainer declares these as optional, but has set them by the time that it trains.
    model: Any
    optimizer: Any
    lr_scheduler: Any
    current_flos: Any

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *arguments: Any,
        elastic: Elastic | None = None,
        share_frozen: bool = True,
        **options: Any,
    ) -> None:
        if not isinstance(elastic := Elastic() if elastic is None else elastic, Elastic):
            raise TypeError(f"elastic must be a gp.Elastic, not {type(elastic).__name__}")
        args = transformers.TrainingArguments("tmp_trainer") if args is None else args
        _check_arguments(args)
        choose_gpu(args)
        args.accelerator_config.dispatch_batches = False  # or only rank 0 could read a stream
        super().__init__(model, args, *arguments, **options)
        self._elastic, self._share_frozen = elastic, share_frozen
        self._wrapper: Any = None  # while it trains

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        dataset = dataloader.dataset
        unshared = isinstance(dataset, torch.utils.data.IterableDataset) or not prediction_loss_only
        if self._wrapper is None or unshared:
            return super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )

        def sums(batch: list[_Pass]) -> tuple[float, int]:
            ((rows, inputs),) = batch
            loss, _, _ = self.prediction_step(self.model, inputs, True, ignore_keys)
            self._call("on_prediction_step")
            return (0.0, 0) if loss is None or not loss.isfinite() else (loss.item() * rows, rows)

        size, self.callback_handler.eval_dataloader = self.args.eval_batch_size, dataloader
        loss, rows = self._wrapper.evaluate(dataset, size, sums, **self._loading(dataloader, size))
        self._follow_rank()
        metrics = {f"{metric_key_prefix}_loss": loss / rows if rows else math.nan}
        return EvalLoopOutput(np.empty(0), None, metrics, len(dataset))

    def _inner_training_loop(
        self,
        batch_size: int | None = None,
        args: Any = None,
        resume_from_checkpoint: str | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        args = self.args
        source: Any = self.get_train_dataloader()
        if isinstance(source.dataset, torch.utils.data.IterableDataset):
            raise ValueError(
                "an IterableDataset cannot be shared out, since a rank could not read the rows of "
                "one that died; give ElasticTrainer a Dataset with __len__ and __getitem__"
            )
        size = args.per_device_train_batch_size * args.gradient_accumulation_steps
        whole, rest = divmod(len(source.dataset), size)
        per_epoch = max(whole + (rest > 0 and not args.dataloader_drop_last), 1)
        steps = (
            args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
        )
        epochs = -(-steps // per_epoch)

        self.accelerator.free_memory()
        self._init_training_state(steps, per_epoch, epochs, resume_from_checkpoint, trial)
        model, _ = self._prepare_for_training(steps, source, resume_from_checkpoint)  # type: ignore[no-untyped-call]
        self._last_step: tuple[Any, float | None] = None, None  # its norm and its rate
        began = time.time()

        def log_evaluate_and_save() -> None:
            norm, rate = self._last_step
            epoch = self.state.global_step // per_epoch
            # Only an evaluation's verdict is for good, and not a callback's limit on the time.
            at_limit = self.control.should_training_stop
            self._maybe_log_save_evaluate(
                self._tr_loss, norm, model, trial, epoch, ignore_keys_for_eval, began, rate
            )
            if self.control.should_training_stop and self.state.global_step < steps:
                self._wrapper.stop(final=not at_limit)

        with self._in_job():
            loader = self._wrapper.loader(
                source.dataset,
                size,
                epochs=epochs,
                shuffle=args.train_sampling_strategy == "random",
                seed=args.seed if args.data_seed is None else args.data_seed,
                drop_last=args.dataloader_drop_last,
                persistent_workers=args.dataloader_persistent_workers,
                **self._loading(source, args.per_device_train_batch_size),
            )
            self._call("on_train_begin")
            if args.eval_on_start and not self.state.log_history:
                self._evaluate(trial, ignore_keys_for_eval, skip_scheduler=True)
            while self.state.global_step < steps and loader.epoch < epochs:
                begun = False
                for passes in loader:
                    if not begun:
                        begun = True
                        self._call("on_epoch_begin")
                    if self._take_step(model, passes, loader):
                        log_evaluate_and_save()
                        if self.state.global_step >= steps:
                            break
                if self._wrapper.catching_up:  # with a job that has gone on to a later epoch
                    continue
                if not begun:  # the job has stopped
                    break
                self._call("on_epoch_end")
                log_evaluate_and_save()
        samples = min(steps * size, epochs * len(source.dataset))
        return self._finalize_training(trial, samples, began)  # type: ignore[no-untyped-call]

    @contextlib.contextmanager
    def _in_job(self) -> Iterator[None]:
        """A `with` block that begins once this rank has the job's state."""
        optimizer, progress = self.optimizer, TrainerProgress(self)
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        self._wrapper = DistributedOptimizer(
            self.model,
            optimizer,
            "auto",
            share_frozen=self._share_frozen,
            elastic=dataclasses.replace(self._elastic, steps=self.state.global_step),
            carry=[progress, self.lr_scheduler, *filter(None, [self.accelerator.scaler])],
        )
        try:
            with self._wrapper:
                if self._wrapper.catching_up and progress.jobs_max_steps != self.state.max_steps:
                    raise TensorMismatchError(
                        f"this rank would train for {self.state.max_steps} steps, but the elastic "
                        f"job's ranks train for {progress.jobs_max_steps}"
                    )
                self._follow_rank(begun=False)
                yield
            self._follow_rank()
        finally:
            self._wrapper = None

    def _take_step(self, model: Any, passes: list[_Pass], loader: Any) -> bool:
        """Returns whether the job has advanced, as it has not if it lost the batch."""
        wrapper, state = self._wrapper, self.state
        self._follow_rank()
        self.control.should_training_stop = False  # which stop() has passed on, if it was set
        self._call("on_step_begin")
        wrapper.zero_grad()
        own = self._backward(model, passes)
        if not loader.weight:  # they are another rank's rows
            own = 0.0, 0.0, 0.0, 0.0
        self._step_optimizer(model, {"loss": own[0] / own[1]} if own[1] else None)
        model.zero_grad()
        if wrapper.steps != state.global_step + 1:
            return False
        if wrapper.stepped and not isinstance(self.lr_scheduler, _BY_METRIC):
            self.lr_scheduler.step()
        state.global_step, state.epoch = wrapper.steps, wrapper.steps / len(loader)
        self._follow_rank()
        self._call("on_step_end")
        if self.control.should_epoch_stop and not self.control.should_training_stop:
            raise ValueError(
                "a callback set should_epoch_stop, but an elastic job's position is its steps, so "
                "it cannot skip the rest of an epoch"
            )
        # A callback may look at its own clock or rank, so what any wishes, all do.
        sums = np.array([*own, *(getattr(self.control, w) for w in _WISHES)], float)
        wrapper.all_reduce(sums, "sum")
        self._follow_rank()
        if self._wrapper.catching_up:
            return False
        loss, weight, flos, tokens, *wishes = sums.tolist()
        vars(self.control).update(zip(_WISHES, map(bool, wishes), strict=True))
        if not weight or (self.args.logging_nan_inf_filter and not math.isfinite(loss)):
            unlogged = state.global_step - self._globalstep_last_logged
            loss, weight = self._tr_loss.item(), max(unlogged - 1, 1)  # the mean so far stands in
        self._tr_loss.add_(loss / weight)
        self.current_flos += flos
        state.num_input_tokens_seen += int(tokens)
        return True

    def _backward(self, model: Any, passes: list[_Pass]) -> tuple[float, float, float, float]:
        """Averages the gradients. Returns this rank's weighted loss, weight, FLOs and tokens."""
        wrapper, rows = self._wrapper, sum(count for count, _ in passes)
        batches = [inputs for _, inputs in passes]
        items: Any = self._get_num_items_in_batch(batches, self.args.device)
        by_items = items is not None and self.loss_is_scaled_for_ga is not False
        seen, flos, loss = self.state.num_input_tokens_seen, 0.0, 0.0
        with wrapper.weighted(weight := float(items if by_items else rows)):
            for number, (count, inputs) in enumerate(passes, 1):
                flos += float(self.floating_point_ops(inputs))
                self._track_num_input_tokens(inputs)  # type: ignore[no-untyped-call]
                # Trainer divides a pass's mean loss by this.
                self.current_gradient_accumulation_steps = rows / count  # type: ignore[assignment]
                self.accelerator.gradient_state._set_sync_gradients(last := number == len(passes))
                with contextlib.nullcontext() if last else wrapper.no_sync():
                    loss += self.training_step(model, inputs, items).item()
                if not last:
                    self._call("on_substep_end")
        tokens, self.state.num_input_tokens_seen = self.state.num_input_tokens_seen - seen, seen
        return weight and loss * weight, weight, flos, tokens

    def _step_optimizer(self, model: Any, report: dict[str, float] | None) -> None:
        wrapper, scaler = self._wrapper, self.accelerator.scaler
        if scaler is not None:
            scaler.unscale_(wrapper)
        limit = self.args.max_grad_norm if self.args.max_grad_norm > 0 else math.inf
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
        self._call("on_pre_optimizer_step")
        self.optimizer._opt_called = True  # which its scheduler looks for
        try:
            wrapper.step(report=report) if scaler is None else scaler.step(wrapper, report=report)
        except NonFiniteError as error:
            _log.warning("step %d is skipped: %s", wrapper.steps, error)
        if scaler is not None:
            scaler.update()
        self._call("on_optimizer_step")
        self._last_step = norm, self._get_learning_rate()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Rank 0 saves. If it dies meanwhile, its successor begins again."""
        if self._wrapper is None:
            return super()._save_checkpoint(model, trial)
        saved, state = np.zeros(1), self.state
        while not (saved or self._wrapper.catching_up):
            if self._wrapper.rank == 0:
                super()._save_checkpoint(model, trial)
                saved += 1
            self._wrapper.all_reduce(saved, "max")
            self._follow_rank()
        self.store_flos()
        if state.best_global_step == state.global_step:
            folder = f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"
            state.best_model_checkpoint = os.path.join(self._get_output_dir(trial), folder)

    def _follow_rank(self, *, begun: bool = True) -> None:
        """Trainer logs and saves where it takes itself for process 0, which may change."""
        rank, state = self._wrapper.rank, self.state
        process, promoted = self.args.distributed_state, not (rank or state.is_world_process_zero)
        process.process_index = process.local_process_index = rank
        state.is_world_process_zero = state.is_local_process_zero = rank == 0
        handler = self.callback_handler
        for callback in filter(_reports, handler.callbacks if promoted and begun else ()):
            callback._initialized = False  # they set themselves up on process 0 alone
            callback.on_train_begin(
                self.args,
                state,
                self.control,
                model=self.model,
                processing_class=self.processing_class,
            )

    def _call(self, event: str) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control)

    def _loading(self, source: Any, most_rows: int) -> dict[str, Any]:
        """The arguments of a DataLoader that yields a list of passes."""
        args = self.args
        return {
            "collate_fn": functools.partial(_passes, source.collate_fn, most_rows),
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory and args.device.type != "cpu",
            "multiprocessing_context": args.dataloader_multiprocessing_context,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "worker_init_fn": functools.partial(
                seed_worker, num_workers=args.dataloader_num_workers, rank=self._wrapper.rank
            ),
        }


def _passes(collate: Callable[[list[Any]], Any], most_rows: int, rows: list[Any]) -> list[_Pass]:
    """Cuts a share into as few passes as fit, of about equal lengths."""
    count = -(-len(rows) // most_rows)
    edges = itertools.pairwise(len(rows) * number // count for number in range(count + 1))
    return [(end - begin, collate(rows[begin:end])) for begin, end in edges]


def _reports(callback: object) -> bool:
    """Whether it is Trainer's progress bar, or its link to a tracker such as TensorBoard."""
    integration = type(callback).__module__.startswith("transformers.integrations")
    return integration or isinstance(callback, transformers.ProgressCallback)


def _check_arguments(args: Any) -> None:
    if args.world_size > 1:
        raise ValueError(
            "torch.distributed has formed a fixed group, which one death would end; start each "
            "rank by itself or with `gradpool run --elastic`, and import gradpool.huggingface "
            "before making the TrainingArguments"
        )
    for name in ("deepspeed", "fsdp", "auto_find_batch_size", "enable_jit_checkpoint"):
        if getattr(args, name):
            raise ValueError(
                f"ElasticTrainer cannot be used with {name}, since every rank needs the whole "
                "model and the same batches, and saves only together with the others"
            )
    if args.train_sampling_strategy not in ("random", "sequential"):
        raise ValueError("ElasticTrainer's train_sampling_strategy is 'random' or 'sequential'")
