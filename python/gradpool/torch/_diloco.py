"""DiLoCo (Douillard and others, 2023): many local steps, then one outer step on their mean."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from .. import optim
from .._base import checks
from .._base.fixed_settings import fixed_settings
from .._native import Tensors
from .._protocol.settings import Settings
from .._tensors.arrays import Array
from .._tensors.compression import Compression, PullCompression
from .._tensors.layout import Output
from .._training.cautions import warn_if_optimizer_replaced
from .._training.names import plain_name
from .._training.options import BufferSync
from .._training.server_access import ServerAccess, ServerOrClient
from .._training.subset import Subset
from .._update.optimizers import OptimizerMap, Optimizers
from ..errors import NonFiniteError, ServerRestartedError, StaleUpdateError
from ._arrays import as_tensor
from ._module import ModuleReplica
from ._siblings import Sibling
from ._wrapper import Closure, OptimizerWrapper, check_optimizer, wrapper_step

_log = logging.getLogger("gradpool.training")

_DEFAULT_OUTER = OptimizerMap([optim.SGD(0.7, momentum=0.9, nesterov=True)])


@fixed_settings(but=["model"])
class DiLoCo(OptimizerWrapper):
    """Steps locally, and every `sync_every` steps pushes its drift as a gradient to a server.

    The drift is the model at the last sync, called the anchor, minus the model now.

    Construction initialises the server if needed, then overwrites the model with the server's.
    Workers may join, die and return in mid-run; one that dies loses its steps since the last sync.
    A clean close syncs the trailing steps and leaves.

    Args:
        model: The module that `inner_optimizer` trains.
        inner_optimizer: Any torch optimizer. Its state stays on this worker.
        server: Anything that the client takes, or a ready client.
        worker_id: The node id.
        sync_every: The local steps between syncs.
        outer_optimizer: By default the server's, else `SGD(0.7, momentum=0.9, nesterov=True)`.
        compression, pull_compression: As for the client.
        share_frozen: False leaves out the parameters that are frozen now. They are never sent or
            stored, so each worker loads its own. With True, they travel only when they change.
        buffer_sync: What a sync gives the buffers: the workers' "mean", the values of the "first"
            worker by id, or nothing if they are "local".

    Attributes:
        dropped_syncs: The syncs whose local steps were discarded, as stale or after a restart.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        inner_optimizer: torch.optim.Optimizer,
        server: ServerOrClient,
        worker_id: int,
        *,
        sync_every: int,
        outer_optimizer: Optimizers | None = None,
        compression: Compression = None,
        pull_compression: PullCompression = None,
        share_frozen: bool = True,
        buffer_sync: BufferSync = "mean",
    ) -> None:
        check_optimizer(inner_optimizer)
        super().__init__(inner_optimizer)
        self._sync_every = checks.integer("sync_every", sync_every, at_least=1)
        self._buffer_sync = buffer_sync
        self._replica = ModuleReplica(model, share_frozen=share_frozen, buffer_sync=buffer_sync)
        self._own = self._replica.inventory_of(inner_optimizer)
        layout = self._replica.layout
        self._outer = None
        if isinstance(given := outer_optimizer, Mapping):
            given = {plain_name(name): each for name, each in given.items()}
        if given is not None:
            self._outer = OptimizerMap.of(given, layout)
        self.dropped_syncs = 0
        self._local_steps = 0
        self._interrupted = False  # from the start of a sync until it has succeeded
        self._closed = False
        self._anchor = layout.native.empty(None)
        self._access = access = ServerAccess(
            server,
            worker_id,
            check=_check_settings,
            compression=compression,
            pull_compression=pull_compression,
        )
        try:
            warn_if_optimizer_replaced(access.core.settings, outer_optimizer, "outer_optimizer=")
            everything = self._replica.bind()
            access.attach(layout, everything.tensors)
            access.repeat(lambda: access.model.pull(everything))
            self._settle(everything)
            self._sibling = Sibling(access, self._replica.parameters.values())
        except BaseException:
            access.close(dropped=True)
            raise

    @wrapper_step
    def step(self, closure: Closure | None = None) -> Any:
        """One inner step, and a sync if it is due.

        After a sync that raised, the next step begins by pulling, so that nothing counts twice.
        """
        self._check_process()
        if self._closed:
            raise checks.ClosedError("this optimizer is closed")
        self._replica.inventory.check_unchanged()
        self._own.refresh()
        if self._interrupted:
            self._exchange(push=False)
        loss = self.optimizer.step() if closure is None else self.optimizer.step(closure)
        self._local_steps += 1
        if self._local_steps >= self._sync_every:
            self._sync()
        return loss

    def _sync(self) -> None:
        try:
            self._exchange(push=True)
        except StaleUpdateError as error:
            _log.warning("dropping %d local steps: %s", self._local_steps, error)
            self.dropped_syncs += 1
            self._exchange(push=False)
        except NonFiniteError:
            self._exchange(push=False)  # or every later drift would hold the NaN too
            raise

    def _exchange(self, push: bool) -> None:
        """Pushes the drift if asked to, and takes the server's model as the new anchor."""
        replica, model = self._replica, self._access.model
        self._interrupted = True
        travelling = self._travelling()
        out = replica.bind(travelling.indices)
        try:
            self._sibling.check_restart()
            if push:
                self._push_pull(self._drift(travelling, out.tensors), out)
            else:
                model.pull(out)
            self._follow_frozen(travelling)
        except ServerRestartedError:
            self.dropped_syncs += push
            out = replica.bind(replica.shared)
            self._access.recover(self._anchor, out)
        self._settle(out)

    def _push_pull(self, drift: Tensors, out: Output) -> None:
        model, outer = self._access.model, self._outer_optimizer()
        if self._closed and (others := self._sibling.others()):  # the last sync may be early
            self._sibling.await_round(model.push(drift, groups=outer).holding, others)
            model.pull(out)
        else:
            model.push_pull(drift, out, groups=outer)

    def _travelling(self) -> Subset:
        """The buffers, and every parameter that is not both frozen and as it was at the last sync.

        The rest is not pushed, so it is spared the outer weight decay too.
        """
        replica, anchors = self._replica, self._anchor.arrays()
        moving = [
            index
            for index, parameter in replica.parameters.items()
            if parameter.requires_grad
            or not _equal(replica.array(index, parameter, "tensor")[0], anchors[index])
        ]
        return Subset.of(len(anchors), moving + replica.buffers)

    def _follow_frozen(self, pulled: Subset) -> None:
        """Pulls the parameters that are frozen here, but that another worker has changed."""
        frozen = self._replica.parameters.keys() - pulled.members
        if frozen:
            changed = self._access.model.changed_since(self._anchor_version)
            if indices := sorted(frozen if changed is None else frozen.intersection(changed)):
                out = self._replica.bind(indices)
                self._access.peek(out)
                out.tensors.copy_to(self._anchor, False)

    def _outer_optimizer(self) -> OptimizerMap | None:
        """What to push with. None leaves it to the server."""
        if self._outer is None and self._access.core.settings.optimizer is None:
            return _DEFAULT_OUTER
        return self._outer

    def _drift(self, travelling: Subset, current: Tensors) -> Tensors:
        """The buffers' values, and how far each parameter has come since the last sync."""
        replica, layout = self._replica, self._replica.layout
        anchors, scratch = self._anchor.arrays(), self._access.model.gradient_tensors().arrays()
        withheld = set() if self._sends_buffers() else set(replica.buffers)
        drift: list[Array | None] = [None] * len(layout)
        for index, now in zip(sorted(travelling.members), current.arrays(), strict=True):
            if index in withheld:
                continue
            drift[index], out = scratch[index], as_tensor(scratch[index])
            if layout.specs[index].buffer:
                out.copy_(as_tensor(now))
            else:
                torch.sub(as_tensor(anchors[index]), as_tensor(now), out=out)
        return layout.read(drift, "gradient {}", partial=True)

    def _sends_buffers(self) -> bool:
        """Under "first", whether no worker with a lower id is still part of the job."""
        if self._buffer_sync != "first" or not self._replica.buffers:
            return True
        stats = self._access.core.stats()
        gone = {worker.worker_id for worker in stats.workers if worker.state in ("left", "lost")}
        known = {worker.worker_id for worker in stats.workers}.union(stats.waiting_for)
        return all(other >= self._access.worker_id for other in known - gone)

    def _settle(self, pulled: Output) -> None:
        """Ends a sync, with the tensors that it pulled as their own anchors."""
        pulled.tensors.copy_to(self._anchor, False)
        self._anchor_version = self._access.model.mark()
        self._local_steps, self._interrupted = 0, False

    def _close(self, error: BaseException | None) -> None:
        if self._closed or self._inherited:
            return
        self._closed, clean = True, False
        self._sibling.close()
        try:
            if error is None:
                if self._local_steps and not self._interrupted:
                    self._sync()
                self._access.repeat(lambda: self._access.core.set_member(False))
                clean = True
        finally:
            self._access.close(dropped=not clean)


def _check_settings(settings: Settings) -> None:
    if settings.repeats:
        raise ValueError(
            "DiLoCo cannot use a server with repeats=True, where a sync would return a model that "
            "lacks this worker's steps; start the server without it"
        )


def _equal(first: Array, second: Array) -> bool:
    return torch.equal(as_tensor(first), as_tensor(second))
