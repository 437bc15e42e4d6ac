"""A rank's part in a training job from start to close, for the NumPy and PyTorch wrappers alike."""

import dataclasses
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from .._base import checks
from .._base.forks import ProcessBound
from .._base.wording import quoted
from .._client.user_warnings import warn
from .._collective import Group, communicator_of
from .._protocol.settings import check_clip, check_staleness
from .._tensors.compression import push_encoding
from .default_group import default_group
from .options import StrategyOptions, check_buffer_sync
from .replica import Replica
from .strategies.choice import SERVER_STRATEGIES, GradientSyncStrategy, choose
from .team import RollCall, Team


class Lifecycle(Protocol):
    """What a job needs of whatever takes its steps. Constructing that does no I/O."""

    def start(self) -> None:
        """Gives every replica the same values."""

    def finish(self) -> None:
        """Follows the last join, while every rank is still there."""

    def release(self, failed: bool) -> None:
        """Frees what it holds, without waiting. `start` may have failed, or never run."""


_Replica = TypeVar("_Replica", bound=Replica)
_Strategy = TypeVar("_Strategy", bound=Lifecycle)


class Job(ProcessBound, Generic[_Replica, _Strategy]):
    """Checks that the ranks agree, starts the strategy, and closes both it and a group of its own.

    Args:
        strategy, group, options: The wrapper's arguments, not yet checked.
        describe: Returns the rank's replica. It is told whether the strategy uses a server.
        build: Returns the strategy, given this job with its `kind`, `team`, `replica`, `options`.
    """

    _remedy = "train in the process that created the optimizer"

    def __init__(
        self,
        strategy: object,
        group: Group | None,
        options: StrategyOptions,
        describe: Callable[[bool], _Replica],
        build: Callable[["Job[_Replica, _Strategy]"], _Strategy],
    ) -> None:
        super().__init__()
        if not isinstance(group, Group | None):
            raise TypeError(f"group must be a gp.Group, not {type(group).__name__}")
        self._closed = False
        self._owns_group = group is None
        communicator = default_group() if group is None else communicator_of(group)
        self.team = team = Team(communicator, elastic=options.elastic)
        self._strategy: _Strategy | None = None
        try:
            with RollCall(team, "DistributedOptimizer()", everyone=True) as roll:
                self.kind = choose(strategy, team.communicator.hosts, options.server is not None)
                self.options = _checked(options, self.kind)
                self.replica = describe(self.kind in SERVER_STRATEGIES)
                roll.note = _summary(self.kind, self.options).encode()
            roll.check_unanimous()
            team.enrol()
            self.replica.agree(team)
            self._strategy = build(self)
            self._strategy.start()
        except BaseException:
            self._release(failed=False)  # every rank has raised, so none needs telling
            raise

    @property
    def strategy(self) -> _Strategy:
        """The strategy, for calls that still work after the close."""
        self._check_process()
        assert self._strategy is not None
        return self._strategy

    @property
    def running(self) -> _Strategy:
        """The strategy, for calls that need the job open."""
        self._check_process()
        if self._closed:
            raise checks.ClosedError("this optimizer is closed")
        assert self._strategy is not None
        return self._strategy

    def close(self, error: BaseException | None, join: Callable[[], object]) -> bool:
        """Ends with `join`, unless there is an `error` or the group has already reported one.

        Returns whether it joined.
        """
        if self._closed or self._inherited:
            return False
        communicator = self.team.communicator
        joins = error is None and communicator.usable
        try:
            if joins:
                join()
                self.strategy.finish()
        except BaseException as raised:
            error = raised
            raise
        finally:
            if error is not None and communicator.world_size > 1:
                communicator.abort(error)
            self._release(failed=error is not None)
        return joins

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, which must not be used."""
        return self._inherited

    def discard(self) -> None:
        """Closes without a word to the other ranks. `strategy` still gives the state."""
        if not self._closed:
            self._release(failed=True)

    def _release(self, failed: bool) -> None:
        self._closed = True
        self.team.disband()
        try:
            if self._strategy is not None:
                self._strategy.release(failed)
        finally:
            if self._owns_group:
                self.team.communicator.close()


def _checked(options: StrategyOptions, kind: GradientSyncStrategy) -> StrategyOptions:
    if options.staleness is not None:
        check_staleness(options.staleness)
    push_encoding(options.compression)
    check_buffer_sync(options.buffer_sync)
    if not isinstance(options.average, str) or options.average not in ("backward", "step"):
        raise ValueError(f"average must be 'backward' or 'step', not {quoted(options.average)}")
    if kind not in SERVER_STRATEGIES:
        for name in ("server", "staleness", "compression"):
            if getattr(options, name) is not None:
                raise ValueError(
                    f"{name}= does not apply to the {kind.value} strategy, only to "
                    "parameter_server and asynchronous"
                )
    if kind is GradientSyncStrategy.PARAMETER_SERVER and options.staleness is not None:
        warn(
            "staleness= has no effect under the parameter_server strategy, where no gradient is "
            "ever late; leave it out, or use the asynchronous strategy"
        )
    return dataclasses.replace(
        options,
        clip_grad_norm=check_clip(options.clip_grad_norm),
        hierarchical=kind is GradientSyncStrategy.HIERARCHICAL,
    )


def _summary(kind: GradientSyncStrategy, options: StrategyOptions) -> str:
    """What the ranks must have in common."""
    server = "no server" if options.server is None else "a server"
    return (
        f"strategy {kind.value}, buffer_sync={options.buffer_sync!r}, "
        f"average={options.average!r}, clip_grad_norm={options.clip_grad_norm} and {server}"
    )
