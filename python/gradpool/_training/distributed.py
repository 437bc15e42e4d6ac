"""`DistributedOptimizer` for NumPy arrays."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from .._base.closing import Closing
from .._base.fixed_settings import fixed_settings
from .._client.remote_model import ServerOrClient
from .._collective import Group
from .._protocol.pulse import Report
from .._protocol.settings import Staleness
from .._tensors.arrays import ModelLike
from .._tensors.compression import Compression
from .._update.optimizers import Optimizers
from .array_replica import ArrayReplica, ArrayStep
from .base_optimizer import BaseOptimizer, start_loop
from .batches import RankWeight
from .collectives import Evaluation
from .elastic.carry import Stateful
from .elastic.settings import Elastic
from .options import Options
from .strategies.all_reduce import ArrayAllReduce
from .strategies.choice import GradientSyncStrategy


@fixed_settings()
class DistributedOptimizer(BaseOptimizer[ArrayReplica], Closing):
    """Trains one model on every rank of a group. The same loop runs under any strategy.

    Construction overwrites `parameters` with rank 0's, or with those of a server that is already
    initialised. Settings are fixed from then on. Use it from one thread at a time.

    If a rank dies, or leaves `with` by an exception, the others raise WorkerLostError: within five
    seconds if they are waiting, and otherwise at their next call. If the server restarts, the ranks
    log a warning and go on without the gradients that met the restart, and give it their model if
    it has lost its own.

    Args:
        parameters: The model, which each step updates in place: writable arrays, as a mapping or a
            list. No two may share memory.
        optimizer: A `gp.optim` optimizer, or one for each tensor by name. It replaces the server's,
            with a warning if they differ. None leaves it to each step, or to the server.
        strategy: A `GradientSyncStrategy`, its name, or "auto".
        group: By default the ranks of torch.distributed's default group, or else `Group()`. Such a
            group is closed with this optimizer. Its timeouts also bound the calls to a server.
        server: For the server strategies: anything that the client takes, which is reached with
            $GRADPOOL_TOKEN, or a ready client whose id is the rank. Without one, rank 0 hosts it
            on a free port, with the group's interface and credentials. "parameter_server" needs
            rounds of all the ranks and no `repeats`; "asynchronous" a quorum of 1 or `repeats`,
            and room for them all. A round that an earlier job left open is closed as it is.
        buffers: The float tensors that take the ranks' mean instead of a step, by default those
            named like BatchNorm's statistics. Integer tensors take the maximum.
        clip_grad_norm: The most that the combined gradient's global norm may be. A given server
            must have the same; without it, that server's own applies.
        staleness: For "asynchronous": how late gradients are damped and dropped. It replaces the
            server's, with a warning if they differ. Where neither damps, a gradient that is s steps
            late is divided by 1 + s; `Staleness()` turns that off.
        compression: For the server strategies, as for the client. The collective ones take "bf16",
            "int8" or "int4", in which dense gradients then cross between hosts, with error
            feedback. Each host first averages its own ranks' exactly. Under clipping, what is left
            of a gradient that was far larger than the next is dropped.
        elastic: In place of `group`, for the collective strategies: lets ranks die, leave and join.
        carry: With `elastic`, whatever else changes as you train and has `state_dict()` and
            `load_state_dict()`, for a newcomer to take. Nothing is pickled, so states may hold
            numbers, strings, arrays, tensors, lists, tuples, sets and dicts.

    Raises:
        ValueError, TypeError: A bad argument on any rank, or a server that does not fit. Every
            rank raises, and a given group stays usable.
        TensorMismatchError: The ranks' models or settings differ.
    """

    def __init__(
        self,
        parameters: ModelLike,
        optimizer: Optimizers | None,
        strategy: GradientSyncStrategy | str = GradientSyncStrategy.ALL_REDUCE,
        *,
        group: Group | None = None,
        server: ServerOrClient | None = None,
        buffers: Iterable[str] | None = None,
        clip_grad_norm: float | None = None,
        staleness: Staleness | None = None,
        compression: Compression = None,
        elastic: Elastic | None = None,
        carry: Iterable[Stateful] = (),
    ) -> None:
        options = Options(
            strategy=strategy,
            server=server,
            clip_grad_norm=clip_grad_norm,
            staleness=staleness,
            compression=compression,
            elastic=elastic is not None,
        )
        if elastic is not None and not isinstance(buffers, str | None):
            buffers = list(buffers)  # which each generation reads again
        make_replica = functools.partial(ArrayReplica, parameters, buffers, optimizer)
        self._loop = start_loop(
            options,
            make_replica,
            ArrayAllReduce,
            RankWeight(),
            group=group,
            elastic=elastic,
            carry=carry,
        )

    def step(
        self,
        gradients: ModelLike,
        *,
        weight: float | None = None,
        optimizer: Optimizers | None = None,
        report: Report | None = None,
    ) -> None:
        """Contributes gradients, and updates the parameters in place.

        If a synchronous step raises for one rank's input, it does on every stepping rank. Nothing
        has changed, and all may go on. An asynchronous step raises on its own rank alone.

        Args:
            gradients: A missing or None entry counts as zero, and a tensor that no rank has one
                for is left alone. A buffer's entry is its value, by default the model's.
            weight: This rank's share of the mean, such as its batch size. With 0 it casts no vote,
                and if all have 0, nothing changes. Under "asynchronous" each gradient is a step of
                its own, so any other weight has no effect, and warns.
            optimizer: Holds for this step alone, which is how schedules work. The lowest rank that
                gives one decides.
            report: Up to 16 named numbers, such as a loss, for `gradpool watch` and `status`. They
                go to the job's server, if it has one.

        Raises:
            NonFiniteError: A NaN or an infinity. `steps` advances all the same.
            TensorMismatchError: A wrong name or shape; or under a collective strategy, parameters
                that were edited differently on the ranks. Of a large array a sample is compared.
            ValueError: A parameter was edited after a server had stepped it.
        """
        self._loop.job.check_open()
        if report is not None:
            self._loop.job.options.meter.note(report)
        if self._loop.weight.rows == 0:
            gradients = {}
        self._loop.step(ArrayStep(gradients, optimizer), weight)

    def evaluate(self, dataset: Any, batch_size: int, function: Callable[[Any], Any]) -> Any:
        """Gives every rank the sums of what `function` returns for the slices of a `dataset`.

        Each row is in exactly one slice, whoever dies. `function` returns numbers or arrays, or a
        dict or tuple of them. Every rank calls this between the same two steps. A newcomer never
        has to: before its first step, it evaluates alone.
        """

        def results(batches: list[range]) -> Iterator[Any]:
            return (function(dataset[rows.start : rows.stop]) for rows in batches)

        return self._loop.collective(Evaluation(len(dataset), batch_size, results))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the optimizer state, as dicts of strings, integers and arrays.

        It needs no other rank, works after a clean close, and loads under any strategy and world
        size. It does not have the parameters. It has compression's residuals only under a
        collective strategy, and only the rank that saved them takes them up. After a
        WorkerLostError, call it inside the `with`, and on rank 0 if that hosts the server.
        """
        return self._loop.job.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes up rank 0's `state` and its current parameters. Every rank must call it.

        In an elastic job any rank may call it alone, and the job then regroups.

        Raises:
            ValueError: A given `server` has already stepped.
        """
        self._loop.load_state_dict(state)

    def close(self) -> None:
        """Joins, then releases the server and the group if they are its own.

        A rank of an elastic job leaves it, once the others have reached their next call.
        """
        self._loop.close(None)

    def _close_after(self, error: BaseException) -> None:
        self._loop.close(error)
