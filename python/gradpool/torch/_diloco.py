"""DiLoCo (Douillard and others, 2023): many local steps, then one outer step on their mean."""

import logging
from typing import Any

import torch

from .. import optim
from .._base import checks
from .._tensors.arrays import Array
from .._tensors.compression import Compression, PullCompression
from .._tensors.layout import Output
from .._training.server_access import ServerAccess, ServerOrClient
from .._update.optimizers import OptimizerMap, Optimizers
from ..errors import NonFiniteError, ServerRestartedError, StaleUpdateError
from ._driver import Closure
from ._module import ModuleReplica, as_tensor
from ._wrapper import OptimizerWrapper, check_optimizer, parameters_of

_log = logging.getLogger("gradpool.training")

_DEFAULT_OUTER = optim.SGD(0.7, momentum=0.9, nesterov=True)


class DiLoCo(OptimizerWrapper):
    """Steps locally, and every `sync_every` steps pushes its drift as a gradient to a server.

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
    ) -> None:
        check_optimizer(inner_optimizer)
        super().__init__(inner_optimizer)
        self._sync_every = checks.integer("sync_every", sync_every, at_least=1)
        self._replica = replica = ModuleReplica(model)
        for parameter in parameters_of(inner_optimizer):
            replica.index(parameter)
        self._outer = None
        if outer_optimizer is not None:
            self._outer = OptimizerMap.of(outer_optimizer, replica.layout).argument(replica.layout)
        self.dropped_syncs = 0
        self._local_steps = 0
        self._interrupted = False
        self._closed = False
        self._anchor = replica.layout.native.empty(None)  # the model at the last sync
        self._access = ServerAccess(
            server, worker_id, compression=compression, pull_compression=pull_compression
        )
        try:
            parameters = replica.bind()
            self._access.offer(replica.layout, parameters)
            self._access.adopt(replica.layout, parameters)
            self._settle(parameters)
        except BaseException:
            self._access.close(dropped=True)
            raise

    def step(self, closure: Closure | None = None) -> Any:
        """One inner step, and a sync if it is due.

        After a sync that raised, the next step begins by pulling, so that nothing counts twice.
        """
        self._check_process()
        if self._closed:
            raise checks.ClosedError("this optimizer is closed")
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
            self._exchange(push=False)  # or every later gradient would be as bad
            raise

    def _exchange(self, push: bool) -> None:
        client, parameters = self._access.client, self._replica.bind()
        out = self._replica.layout.by_name(parameters.tensors.arrays())
        self._interrupted = True
        try:
            if push:
                client.push_pull(self._drift(out), out=out, optimizer=self._outer_optimizer())
            else:
                client.pull_parameters(out=out)
        except ServerRestartedError:
            self.dropped_syncs += push
            self._access.recover(self._replica.layout.by_name(self._anchor.arrays()), out=out)
        self._settle(parameters)

    def _outer_optimizer(self) -> Optimizers | None:
        if self._outer is None and self._access.client._settings.optimizer is None:
            return _DEFAULT_OUTER
        return self._outer

    def _drift(self, current: dict[str, Array]) -> dict[str, Array]:
        """The buffers' values, and how far each parameter has come since the last sync."""
        drift = dict(self._access.client.gradient_arrays())
        for index, anchor in enumerate(self._anchor.arrays()):
            spec = self._replica.layout.specs[index]
            now, out = as_tensor(current[spec.name]), as_tensor(drift[spec.name])
            if spec.buffer:
                out.copy_(now)
                continue
            torch.sub(as_tensor(anchor), now, out=out)
            if not self._replica.tensor(index).requires_grad and not out.any():
                del drift[spec.name]  # frozen, so spared the outer weight decay too
        return drift

    def _settle(self, pulled: Output) -> None:
        pulled.finish()
        pulled.tensors.copy_to(self._anchor, False)
        self._local_steps, self._interrupted = 0, False

    def _close(self, error: BaseException | None) -> None:
        if self._closed or self._inherited:
            return
        self._closed, clean = True, False
        try:
            if error is None:
                if self._local_steps and not self._interrupted:
                    self._sync()
                self._access.repeat(self._access.client.leave)
                clean = True
        finally:
            self._access.close(dropped=not clean)
