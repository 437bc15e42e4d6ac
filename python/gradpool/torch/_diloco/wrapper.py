"""The optimizer that users see."""

import contextlib
import datetime
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._compile import _disable_dynamo

from ..._base import checks
from ..._base.fixed_settings import fixed_settings
from ..._base.stopwatch import STOPPED, WAIT, by_kind
from ..._client.client import ParameterServerClient
from ..._client.remote_model import ServerOrClient
from ..._client.replaced_settings import warn_if_optimizer_replaced
from ..._protocol.messages import Failure
from ..._protocol.pulse import Meter, Report, checked_report
from ..._tensors.compression import Compression, PullCompression, SparseLoCo
from ..._tensors.names import plain_name
from ..._training.options import BufferSync
from ..._transport import Tls
from ..._update.optimizers import OptimizerMap, Optimizers
from .._data.loading import data_loader, length_of
from .._model.module import ModuleTensors
from .._wrapping.combined import as_one_optimizer
from .._wrapping.wrapper import Closure, OptimizerWrapper, parameters_of, unscale, wrapper_step
from . import resuming
from .enrolment import Enrolment
from .farewell import is_success
from .fragments import Fragments, FragmentsArgument, count_fragments
from .joining import connect
from .ranks import HostRanks, Outcome, wider_ddp_group, without_ddp
from .rows import EndlessLoader, RowCounter, endless_batches
from .saved import KEY, SavedPosition
from .schedule import SyncSchedule
from .siblings import check_no_clash
from .syncer import Syncer
from .trained import Trained


@fixed_settings(but=["model"])
class DiLoCo(OptimizerWrapper):
    """Steps locally, and now and then pushes its drift as a gradient to a server.

    The drift is the server's model at the last sync, called the anchor, minus the model now.

    Construction initialises the server if needed, then overwrites the model with the server's.
    Workers may join, die and return in mid-run; one that dies loses its steps since the last sync.
    A clean close syncs the trailing steps and leaves. A program that ends well without one calls
    `leave()`. Weights that are swapped into the module, such as a moving average, are not pushed.

    A worker whose push is too stale, or whose fragment has missed a round, drops its unsynced steps
    and takes the job's model. So does one whose drift is not finite, which then raises
    `NonFiniteError`; its inner optimizer's state may need replacing too. A server that comes back
    empty or older is given the anchors. A parameter that is added or replaced is refused.

    Give each of several wrappers in a program, such as a GAN's, its own submodule and server. A
    server with `repeats` is refused, as is one on which other clients take steps one by one.

    Args:
        model: The module that `inner_optimizer` trains.
        inner_optimizer: Any torch optimizer, or a list of them. The state stays on this worker.
        server: Anything that the client takes, or a ready client.
        worker_id: The node id. Without one, the server gives a free one.
        sync_every: The local steps between syncs of a tensor. With a timedelta, no step waits:
            a fragment becomes the server's values plus what it has moved since its push.
        fragments: How many parts of the model take turns to sync, or those parts as modules that
            hold each trained parameter once. All workers must cut the model alike, and with a
            count that means the same frozen parameters. It needs a quorum of every member.
        delay: The steps that a fragment's sync may take before the worker waits for it. Choose the
            least that covers a fragment's trip both ways.
        mix: How much of its own values a fragment keeps when the server's arrive. With 0 it loses
            the steps of the delay. Buffers always take the server's values.
        process_group: A torch.distributed group whose ranks are one worker. By default that of
            the DistributedDataParallel around the model, if there is one. All ranks make the same
            calls, but `state_dict()` and `leave()` are no collectives: save the first rank's state,
            and either leave at the same step on all ranks or exit afterwards. NCCL is untested.
        outer_optimizer: By default the server's, else `SGD(0.7, momentum=0.9, nesterov=True)`, or
            `SGD(2)` under `SparseLoCo`.
        share_frozen: False leaves out the parameters that are frozen now. They are never sent or
            stored, so each worker loads its own, and unfreezing one is refused. With True, they
            travel only when they change.
        buffer_sync: What a sync gives the buffers: the workers' "mean", the values of the "first"
            worker by id, or nothing if they are "local". "auto" is the mean for normalisation
            layers' statistics, and the first worker's values for the rest.
        job: The job's name, by default $GRADPOOL_JOB. A server refuses any but the first.
        compression, pull_compression, token, tls, insecure, transport, timeout, connect_timeout:
            As for the client. None is its default, but under `SparseLoCo` pulls are "lossless".

    Attributes:
        worker_id: As given, or the server's choice, which a replaced server may make again.
        dropped_syncs: The syncs whose local steps were discarded, since the job had gone on.
    """

    # Or GradScaler would skip step() on the worker that overflowed, and put it out of phase.
    _step_supports_amp_scaling = True
    _preferred_id: int | None = None  # asked for if no id is given, as by a callback that resumes

    def __init__(
        self,
        model: torch.nn.Module,
        inner_optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer],
        server: ServerOrClient,
        worker_id: int | None = None,
        *,
        sync_every: int | datetime.timedelta,
        fragments: FragmentsArgument = 1,
        delay: int = 0,
        mix: float = 0.0,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        outer_optimizer: Optimizers | None = None,
        compression: Compression = None,
        pull_compression: PullCompression = None,
        share_frozen: bool = True,
        buffer_sync: BufferSync = "auto",
        job: str | None = None,
        token: str | None = None,
        tls: Tls = None,
        insecure: bool = False,
        transport: str | None = None,
        timeout: float | None = None,
        connect_timeout: float | None = None,
    ) -> None:
        super().__init__(as_one_optimizer(inner_optimizer))
        schedule = SyncSchedule.of(sync_every, count_fragments(fragments), delay, mix)
        model = without_ddp(model)
        replica = ModuleTensors(model, share_frozen=share_frozen, buffer_sync=buffer_sync)
        self._replica, self._own = replica, replica.inventory_of(self.optimizer)
        parts = Fragments(replica, fragments)
        if isinstance(given := outer_optimizer, Mapping):
            given = {plain_name(name): each for name, each in given.items()}
        outer = None if given is None else OptimizerMap.of(given, replica.layout)
        sparse = isinstance(compression, SparseLoCo)
        if sparse and pull_compression is None and not isinstance(server, ParameterServerClient):
            pull_compression = "lossless"
        options = {
            "compression": compression,
            "pull_compression": pull_compression,
            "token": token,
            "tls": tls,
            "insecure": insecure or None,
            "transport": transport,
            "timeout": timeout,
            "connect_timeout": connect_timeout,
        }
        options = {name: value for name, value in options.items() if value is not None}
        self.dropped_syncs, self._meter = 0, Meter()
        if process_group is None:
            process_group = wider_ddp_group(replica, 1)
        self._ranks = None if process_group is None else HostRanks(process_group, replica)
        self._syncer: Syncer | None = None  # on the first rank
        self._now = Outcome()
        self._stepping = self._stepped = self._resumed = False
        self._refusal: ValueError | None = None  # that the other ranks have yet to hear of
        trained = Trained(replica, self._own, getattr(self.optimizer, "parts", [self.optimizer]))

        self._rows = RowCounter(server, options)
        self._loaders: weakref.WeakSet[EndlessLoader] = weakref.WeakSet()

        def join() -> None:
            check_no_clash(replica, server)
            enrolment = Enrolment(replica, job)
            remote = connect(
                server, worker_id, self._preferred_id, enrolment, schedule.fragments, options
            )
            try:
                warn_if_optimizer_replaced(
                    remote.core.settings, outer_optimizer, "outer_optimizer="
                )
                syncer = Syncer(
                    replica, trained, remote, enrolment, parts, schedule, outer, self._meter
                )
            except BaseException:
                remote.close(dropped=True)
                raise
            syncer.join(owns_client=not isinstance(server, ParameterServerClient))
            trained.watch(model)
            syncer.leave_after(self)
            self._syncer = syncer

        self._on_first_rank(join)

    worker_id: int

    @property
    def steps(self) -> int:
        """The job's position. It counts steps, and begins where the job was when this joined."""
        return self._now.steps

    @property
    def timings(self) -> dict[str, float]:
        """The seconds so far spent in "compute", in "transfer", and in a "wait" for other workers.

        A sync counts only while it holds up the steps. Under a `process_group` the first rank makes
        it, and the others wait.
        """
        return by_kind(self._meter.read())

    @wrapper_step
    def step(
        self,
        closure: Closure | None = None,
        *,
        weight: float | None = None,
        report: Report | None = None,
    ) -> Any:
        """One inner step, and what is due of the syncs. One that GradScaler skips counts too.

        After a sync that raised, the next step begins by pulling, so that nothing counts twice.

        Args:
            weight: This step's share of the next push, such as its tokens. Give it at every step on
                every worker, or at none. The ranks of a `process_group` each give their own.
                Without it, a push of fewer steps than `sync_every` has that fraction of a share.
            report: Up to 16 named numbers for `gradpool watch` and `status`. The last travel with
                each push.
        """
        try:
            return self._step(closure, weight, report)
        except BaseException:
            for name in ("found_inf", "grad_scale"):  # GradScaler removes them only on success
                vars(self).pop(name, None)
            raise

    @_disable_dynamo
    def sync(self) -> None:
        """Sends the unsent steps, if any, waits for their rounds, and takes the server's model."""
        self._check_open()

        def sync(syncer: Syncer) -> None:
            self._take_loaded(syncer)
            if not syncer.behind and syncer.trained.is_swapped():
                raise ValueError(
                    "the module does not hold the weights that the optimizer trained; call sync() "
                    "before swapping in others, as a moving average or an optimizer's eval() does, "
                    "or after swapping back"
                )
            syncer.sync()

        self._drive(sync)

    def leave(self) -> None:
        """For a preemption notice: gives the server one more push, and closes.

        It waits for no other worker, nor for the other ranks of a `process_group`. A signal handler
        or another thread may call it. A call that it interrupts returns, and the next step raises.
        """
        self._check_process()
        self._now.ended = True
        if (syncer := self._syncer) is not None:
            try:
                syncer.leave()
            finally:
                self.dropped_syncs, syncer.dropped = self.dropped_syncs + syncer.dropped, 0
        self._meter.switch(STOPPED)

    def loader(
        self, dataset: Any, batch_size: int, *, seed: int = 0, shuffle: bool = True, **options: Any
    ) -> Iterator[Any]:
        """Yields this worker's batches without end, through a `DataLoader`.

        No two workers get the same row in one pass over the data, so a faster one reads more. The
        server keeps the count with its model, so neither a joiner nor a resumed job reads again
        what has been handed out. Rows that a worker was handed and never read wait for the next
        pass. If the server has lost its count, the workers skip ahead by an estimate.

        Args:
            dataset, seed: The same on every worker. The data set has a length and rows by number.
            batch_size: For each rank of a `process_group`, whose ranks all make this call.
            options: The DataLoader's other arguments, such as `num_workers` and `collate_fn`.
        """
        size = checks.integer("batch_size", batch_size, at_least=1)
        if not (count := length_of(dataset)):
            raise ValueError("the data set is empty")
        order = checks.integer("seed", seed) if checks.flag("shuffle", shuffle) else None
        batches = endless_batches(lambda number: self._take_rows(number * size), count, size, order)
        self._loaders.add(loader := EndlessLoader(data_loader(dataset, batches, options)))
        return loader

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with one more entry that plain optimizers ignore."""
        syncer = None if self._inherited else self._syncer
        saved = SavedPosition(self.steps) if syncer is None else resuming.save(syncer)
        saved.rows = self._rows.upper_bound
        return {**super().state_dict(), KEY: saved.entry()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """With that entry, takes the model as it is for the checkpoint's, so load the model first.

        If the server still holds the checkpoint's anchors, the resume is exact. A server that has
        not come as far takes the model. Otherwise the model gives way to the server's. Under
        "int8" or "int4" pulls the anchors are a quantised copy, which only a journal keeps.
        """
        if KEY not in state_dict:
            return super().load_state_dict(state_dict)
        saved = SavedPosition.of(state_dict[KEY])
        self._check_process()
        super().load_state_dict({key: each for key, each in state_dict.items() if key != KEY})
        self._rows.floor = max(self._rows.floor, saved.rows)
        if not self._now.ended:
            self._drive(lambda syncer: resuming.resume(syncer, saved))
            self._resumed = True

    def _step(self, closure: Closure | None, weight: float | None, report: object) -> Any:
        self._check_open()
        self._replica.inventory.check_unchanged()
        self._own.refresh()
        reported = None if report is None else checked_report(report)
        if weight is not None:
            weight = checks.number("weight", weight)
        self._check_weighting(weight is not None)
        self._begin_step()
        if self._now.behind:
            self._drive(Syncer.catch_up)

        loss, syncer = None, self._syncer
        try:
            if syncer is not None:
                syncer.trained.defer_note()
            if (scale := getattr(self, "grad_scale", None)) is not None:  # GradScaler sets both
                unscale(parameters_of(self.optimizer), float(scale))
            if not getattr(self, "found_inf", False):
                loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
            if not self._now.ended:
                self._count_step(weight, reported)
        finally:
            self._stepping = False
            if syncer is not None:
                syncer.trained.note_if_deferred()
        return loss

    def _count_step(self, weight: float | None, report: Mapping[str, Any] | None) -> None:
        if weight is not None and self._ranks is not None:
            weight = self._ranks.total(weight)
        self._now.steps, self._now.weighted = self._now.steps + 1, weight is not None
        if self._syncer is not None:
            self._syncer.position.count_step(weight, report)
        if self._now.quiet_steps:
            self._now.quiet_steps -= 1
        else:
            self._drive(Syncer.advance)

    def _begin_step(self) -> None:
        """Looks at what has happened to the module since the last step."""
        if self._stepping:
            return
        ranks, syncer = self._ranks, self._syncer
        if not self._stepped:
            if wider := wider_ddp_group(self._replica, 1 if ranks is None else ranks.size):
                raise ValueError(
                    f"DistributedDataParallel averages this model over {wider.size()} ranks, which "
                    "must then be one worker; construct DiLoCo after it, or give its group as "
                    "process_group="
                )
            self._drive(self._take_loaded)
        elif syncer is not None and syncer.trained.notice_load():
            if ranks is None:
                self._drive(self._take_loaded)
            else:  # with no collective, since the other ranks may have loaded nothing
                try:
                    self._take_loaded(syncer)
                except ValueError as error:
                    self._refusal, syncer.behind = error, True
        if syncer is not None:
            syncer.trained.begin_step()
        self._stepping = self._stepped = True

    def _take_rows(self, count: int) -> int:
        """Where this rank's next rows begin."""
        self._check_open()
        if (ranks := self._ranks) is None:
            return self._rows.take(count)
        starts = []
        self._on_first_rank(lambda: starts.append(self._rows.take(count * ranks.size)))
        return int(ranks.total(sum(starts))) + count * ranks.rank

    def _take_loaded(self, syncer: Syncer) -> None:
        resuming.take_loaded(syncer, untouched=not (self._stepped or self._resumed))

    def _check_open(self) -> None:
        self._check_process()
        if self._now.ended:
            raise checks.ClosedError("this optimizer is closed")

    def _check_weighting(self, weighted: bool) -> None:
        if self._now.weighted not in (None, weighted):
            raise ValueError(
                f"this step has {'a' if weighted else 'no'} weight=, unlike the earlier ones; give "
                "it at every step or at none"
            )

    def _drive(self, action: Callable[[Syncer], None]) -> None:
        def on_syncer() -> None:
            assert self._syncer is not None
            refusal, self._refusal = self._refusal, None
            if refusal is not None:
                raise refusal
            action(self._syncer)

        self._on_first_rank(on_syncer)

    def _on_first_rank(self, action: Callable[[], None]) -> None:
        """Calls `action` there. Every rank then has its results, or raises its error."""
        error: BaseException | None = None
        outcome = Outcome()
        if self._ranks is None or self._ranks.is_first:
            try:
                with contextlib.nullcontext() if self._ranks is None else self._ranks.heartbeats():
                    try:
                        action()
                    except Exception as raised:
                        # Only a `leave()` can have ended it, and then no error is news.
                        error = None if self._now.ended else raised
            except BaseException as raised:
                error = raised
            if self._syncer is not None:
                outcome = self._syncer.outcome()
        if self._ranks is not None:
            if error is not None and not isinstance(error, Exception):
                self._now = outcome
                raise error
            outcome.failure = None if error is None else Failure.of(error)
            with self._meter.held_up(WAIT):
                outcome = self._ranks.hand_on(outcome)
        previous, self._now = self._now, outcome
        outcome.ended |= previous.ended
        vars(self)["worker_id"] = outcome.worker_id
        self.dropped_syncs += outcome.dropped
        if error is None and outcome.failure is not None:
            error = outcome.failure.error()
        if error is not None:
            try:
                raise error
            finally:
                del error  # or its traceback would keep this frame, and so itself

    def _close(self, error: BaseException | None) -> None:
        if self._inherited:
            return
        for loader in self._loaders:
            loader.close()
        self._rows.close()
        if self._now.ended:
            return
        try:
            if error is None:
                self._drive(self._close_syncer)
            elif is_success(error):
                self.leave()
        finally:
            self._now.ended = True
            if self._syncer is not None:
                self._syncer.end(clean=False)
            self._meter.switch(STOPPED)

    def _close_syncer(self, syncer: Syncer) -> None:
        if not self._stepped:  # after a step, they are a result, such as the best of the epochs
            self._take_loaded(syncer)
        syncer.close()
