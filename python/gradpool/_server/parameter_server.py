"""The server as users hold it."""

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, Literal, NoReturn, Self, TypeVar

from .._base import checks
from .._base.fixed_settings import fixed_settings
from .._base.forks import ProcessBound
from .._base.wording import listed
from .._protocol.messages import tensor_label
from .._protocol.settings import Settings, Staleness, damps
from .._protocol.stats import ParameterServerStats
from .._protocol.strategy import AveragingStrategy
from .._tensors.arrays import Array, ModelLike
from .._tensors.layout import Layout
from .._tensors.snapshot import Snapshot
from .._update.optimizers import Optimizers
from ..errors import AlreadyInitializedError
from .coordinator import Coordinator
from .machine.payloads import PushedTensors
from .machine.records import Contribution
from .machine.state import ServerState
from .report import report
from .round_watch import RoundRecord, RoundWatch
from .storage import anywhere, checkpoint
from .storage.bucket import keeper as bucket
from .storage.bucket.store import is_url

_WEIGHTED = AveragingStrategy.weighted()
_ANY_STALENESS = Staleness()

_Result = TypeVar("_Result")
_Server = TypeVar("_Server", bound="ParameterServer")


@fixed_settings("quorum")
class ParameterServer(ProcessBound):
    """Collects contributions in rounds, and turns each round into the model's next version.

    It is thread-safe and lives in the caller's process; `gp.serve` puts it on the network.

    Args:
        strategy: How a round's contributions are combined.
        num_nodes: Node ids are 0 to `num_nodes - 1`, or anything up to 2**63 - 1 if None.
        expected_updates_per_round: The quorum: the contributions that close a round, by default
            `num_nodes`. "all" is every current member. With neither, each gradient is a step, the
            first DiLoCo worker makes it "all", and parameters from a second node are refused if
            they would simply replace the first's; an explicit 1 allows that.
        optimizer: A `gp.optim` optimizer, or one for each tensor by name. Pushes may bring their
            own, and the lowest node's then steps the round. A tensor that has stepped keeps its
            optimizer's class, since it has that one's state.
        clip_grad_norm: The most that the combined gradient's global norm may be.
        staleness: How late contributions are damped and refused. Only the rounds that wrote a
            contribution's tensors count.
        min_updates_per_round: The fewest contributions with which a round may close short, after a
            loss or the timeout. Without it, those who wait get `WorkerLostError` or
            `TimeoutError`, and the round stays open.
        round_timeout: Seconds from a round's first contribution until it closes short.
        lost_after: Seconds from a dropped connection until its node counts as lost. Rounds go on
            waiting for a client that has closed; `leave()` releases them.
        deterministic: Sum in node-id order, so that arrival order changes no bit. That holds each
            contribution until its round closes. False keeps one running sum, in memory that does
            not grow with the nodes.
        check_finite: Refuse contributions that hold NaNs or infinities. Compressed ones are always
            checked, since such a value would stay in their residual for good.
        repeats: A node may contribute several times to a round, and its pulls do not wait for
            that round, as in FedBuff.
    """

    _remedy = "put it on the network with gp.serve() and pass its address instead"

    def __init__(
        self,
        strategy: AveragingStrategy = _WEIGHTED,
        num_nodes: int | None = None,
        expected_updates_per_round: int | Literal["all"] | None = None,
        *,
        optimizer: Optimizers | None = None,
        clip_grad_norm: float | None = None,
        staleness: Staleness = _ANY_STALENESS,
        min_updates_per_round: int | None = None,
        round_timeout: float | None = None,
        lost_after: float = 3.0,
        deterministic: bool = True,
        check_finite: bool = True,
        repeats: bool = False,
    ) -> None:
        super().__init__()
        settings = Settings(
            strategy=strategy,
            num_nodes=num_nodes,
            expected_updates_per_round=expected_updates_per_round,
            optimizer=optimizer,
            clip_grad_norm=clip_grad_norm,
            staleness=staleness,
            min_updates_per_round=min_updates_per_round,
            round_timeout=round_timeout,
            lost_after=lost_after,
            deterministic=deterministic,
            check_finite=check_finite,
            repeats=repeats,
        )
        if unused := settings.unused():
            warnings.warn(unused, stacklevel=2)
        self._core = Coordinator(ServerState(settings))
        self._checkpointer = checkpoint.Checkpointer()

    @property
    def _coordinator(self) -> Coordinator:
        """The server's state, brought up to the present."""
        self._check_process()
        self._core.runner.tick()
        return self._core

    def _durable(self, result: _Result) -> _Result:
        """Hands a result back once no power cut could undo what it shows."""
        if (log := self._core.runner.log) is not None:
            log.sync()
        return result

    def initialize(self, parameters: ModelLike, *, buffers: Iterable[str] | None = None) -> None:
        """Sets the model. `buffers` names the float tensors that no optimizer touches.

        By default, they are those whose names end in `running_mean` or `running_var`.
        """
        coordinator = self._coordinator
        if coordinator.state.model is not None or not coordinator.initialize(
            *Layout.of(parameters, buffers)
        ):
            raise AlreadyInitializedError("the server already has a model")
        coordinator.runner.sync()

    def submit_update(
        self,
        node_id: int,
        parameters: ModelLike,
        *,
        weight: float | None = None,
        base_version: int | None = None,
    ) -> bool:
        """Contributes a node's parameters. Returns whether that closed the round."""
        coordinator, node, share, base = self._coordinator, None, None, None
        if unused := _unused_by_update(coordinator.settings, base_version):
            warnings.warn(unused, stacklevel=2)
        try:
            node = coordinator.settings.check_node(node_id)
            share = None if weight is None else checks.number("weight", weight)
            base = None if base_version is None else checks.integer("base_version", base_version)
            layout = coordinator.initialized().layout
            tensors = layout.read(layout.match_list(parameters), tensor_label("parameter", node))
            new = Contribution(node, kind="parameter", weight=share, base=base)
            closed = coordinator.contribute(new, PushedTensors(tensors, borrowed=True)).closed
        except Exception as error:
            coordinator.count_refusal(node, error, share, base)
            raise
        return self._durable(closed)

    def force_aggregation(self) -> None:
        """Closes the round with what it has. With nothing pending, nothing happens."""
        self._coordinator.force()
        self._core.runner.sync()

    def snapshot(self) -> Snapshot:
        """The current version, without copying it or waiting for a commit."""
        model = self._coordinator.initialized()
        pinned = self._durable(model.store.pin(None))
        return Snapshot(model.layout.by_name(pinned.arrays()), pinned.version)

    def get_global_parameters(self) -> list[Array]:
        """A snapshot's read-only arrays."""
        return list(self.snapshot().values())

    def get_global_parameters_cloned(self) -> list[Array]:
        """Writable copies of the current version's arrays."""
        model = self._coordinator.initialized()
        copies = model.layout.native.empty(None)
        self._durable(model.store.pin(None)).copy_to(copies, False)
        return copies.arrays()

    def current_round(self) -> int:
        """How many rounds have closed, which is the model's version."""
        model = self._coordinator.state.model
        return self._durable(0 if model is None else model.store.version)

    def get_update_count(self, node_id: int) -> int:
        """A node's accepted contributions."""
        coordinator, node = self._coordinator, checks.integer("node_id", node_id)
        worker = coordinator.read(coordinator.state.members.by_id.get, node)
        return self._durable(0 if worker is None else worker.updates)

    def pending_updates_count(self) -> int:
        """The contributions in the open round."""
        coordinator = self._coordinator
        return self._durable(coordinator.read(lambda: len(coordinator.state.rounds.pending)))

    def set_node_weight(self, node_id: int, weight: float) -> None:
        """Sets the weight of a node's later contributions, unless they give their own."""
        coordinator = self._coordinator
        node = coordinator.settings.check_node(node_id)
        coordinator.set_weight(node, checks.number("weight", weight))
        coordinator.runner.sync()

    def stats(self) -> ParameterServerStats:
        """The counters, the workers and the settings, as they are now.

        The server forgets ids that have gone, beyond the latest 65,536 that contributed and 1,024
        that never did, unless they were given a weight. The totals keep what they did.
        """
        stats = report(coordinator := self._coordinator)
        return stats if coordinator.following else self._durable(stats)

    def watch_rounds(self, callback: Callable[[RoundRecord], object]) -> RoundWatch:
        """Calls `callback(record)` for each round from now on, until the result is closed.

        A record has `time`, `version` and `contributions`, each with `node_id`, `weight`,
        `staleness` and, if it was refused, the reason in `refused`. The callback runs on a thread
        of its own, so a slow one delays no round; `missed` counts the contributions that were
        left out because it fell behind. A journal's replay calls no callback.
        """
        if not callable(callback):
            raise TypeError(f"callback must be a function, not {type(callback).__name__}")
        return RoundWatch(
            lambda record: callback(self._durable(record)), self._coordinator.runner.set_feed
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint of the closed rounds, atomically, to a file or a URL's prefix.

        Pushes pause while the optimizer state is copied, and pulls never. The copy goes to memory
        if there is room for it and two models, and otherwise straight to the file.

        Raises `CheckpointError`, and keeps the file, if another server is using it, or if the save
        would replace finite values with NaNs or infinities. Buffers may hold infinities. A prefix
        is also kept if another server has written it since this one used it.
        """
        if self._coordinator.following is not None:
            self._core.runner.sync()  # which a standby refuses, since its model is not the job's
        self._core.initialized()
        if is_url(path):
            return bucket.save(self._core, self._checkpointer, str(path))
        self._checkpointer.save(self._core, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, journal: bool = True, **settings: Any) -> Self:
        """A server that resumes from a file or a URL. The given settings override saved ones.

        A journal is replayed under the settings that it was written with, and the given ones apply
        from the open round on. A custom rule is not saved, so give it again as `strategy=`. On
        another processor or C library a replay's last bit may differ, which is logged.

        `load(path, journal=False).save(path)` gives up a journal for good, and goes back to its
        checkpoint, as after an overflow.
        """
        known = [field.name for field in dataclasses.fields(Settings)]
        if unknown := [name for name in settings if name not in known]:
            raise TypeError(f"unknown setting {listed(unknown)}; there are {', '.join(known)}")
        adjust = functools.partial(dataclasses.replace, **settings)
        return resume(cls(), path, adjust, checks.flag("journal", journal))


def _unused_by_update(settings: Settings, base_version: object) -> str | None:
    """A warning about a setting that a `submit_update` leaves without effect, if there is one."""
    policy = settings.staleness
    if base_version is None and policy.limit is None and damps(policy):
        return (
            "the server's staleness has no effect on an update that does not say which version it "
            "was computed on; pass base_version="
        )
    return settings.unused_by("parameter")


def coordinator_of(server: ParameterServer) -> Coordinator:
    """A server's coordinator, for the rest of gradpool."""
    server._check_process()
    return server._core


def checkpointer_of(server: ParameterServer) -> checkpoint.Checkpointer:
    return server._checkpointer


def load_to_read(path: str) -> ParameterServer:
    """The server that a checkpoint and its journal hold, to look at. It needs no custom rule."""

    def absent_rule(contributions: object) -> NoReturn:
        raise ValueError("a custom rule is not saved")

    def adjust(saved: Settings) -> Settings:
        if saved.averaging.kind != "custom":
            return saved
        return dataclasses.replace(saved, strategy=AveragingStrategy.custom(absent_rule))

    with warnings.catch_warnings(action="ignore"):  # about settings, none of which will be used
        server = resume(ParameterServer(), path, adjust)
    if (runner := coordinator_of(server).runner).rule is not None:
        runner.next_deadline = math.inf  # so a round that is due stays open
    return server


def resume(
    server: _Server,
    path: str | os.PathLike[str],
    adjust: Callable[[Settings], Settings],
    use_journal: bool = True,
) -> _Server:
    """Loads a checkpoint into a new server. `adjust` turns the saved settings into its own."""
    with anywhere.reading_if_file(str(path)) if is_url(path) else nullcontext(path) as file:
        if file is None:
            server._core = bucket.load(server._checkpointer, str(path), adjust, use_journal)
        else:
            server._core = server._checkpointer.load(file, adjust, use_journal)
    if unused := server._core.settings.unused():
        warnings.warn(unused, stacklevel=3)
    return server
