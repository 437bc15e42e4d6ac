"""A rank's part in a training job from start to close, for the NumPy and PyTorch wrappers alike."""

import dataclasses
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec

from .._base import checks
from .._base.forks import ProcessBound
from .._collective import Communicator, Group
from .._protocol.settings import check_clip, check_staleness
from .._tensors.compression import push_encoding
from .._tensors.layout import Layout, Spec
from .roll_call import RollCall
from .strategies.choice import IMPLEMENTATIONS, GradientSyncStrategy, choose
from .strategies.strategy import Replica, Strategy, StrategyOptions

_Replica = TypeVar("_Replica", bound=Replica)


class Job(ProcessBound, Generic[_Replica]):
    """Owns the strategy, and the group unless it was given one.

    `describe` is told whether the strategy uses a server, and returns the rank's replica.
    """

    _remedy = "train in the process that created the optimizer"

    def __init__(
        self,
        strategy: object,
        group: Group | None,
        options: StrategyOptions,
        describe: Callable[[bool], _Replica],
    ) -> None:
        super().__init__()
        if not isinstance(group, Group | None):
            raise TypeError(f"group must be a gp.Group, not {type(group).__name__}")
        self._closed = False
        self._owns_group = group is None
        self._communicator = communicator = (group or Group())._communicator
        self._strategy: Strategy | None = None
        try:
            with RollCall(communicator, "DistributedOptimizer()", everyone=True) as roll:
                self.kind = choose(strategy, communicator.hosts, options.server is not None)
                implementation = IMPLEMENTATIONS[self.kind]
                options = _checked(options, self.kind)
                self.replica = describe(implementation.uses_server)
                roll.note = _summary(self.kind, options).encode()
            roll.check_unanimous()
            self.replica.agree(communicator)
            self._strategy = implementation(communicator, self.replica, options)
            self._strategy.start()
        except BaseException:
            self.release(failed=False)
            raise

    @property
    def strategy(self) -> Strategy:
        """For what still works after the close."""
        self._check_process()
        assert self._strategy is not None
        return self._strategy

    @property
    def running(self) -> Strategy:
        self.check_open()
        return self.strategy

    def check_open(self) -> None:
        self._check_process()
        if self._closed:
            raise checks.ClosedError("this optimizer is closed")

    def close(self, error: BaseException | None, join: Callable[[], object]) -> bool:
        """Ends with `join`, unless there is an `error` or the group has already reported one.

        Returns whether it did.
        """
        if self._closed or self._inherited:
            return False
        joins = error is None and self._communicator.usable
        try:
            if joins:
                join()
                self.strategy.finish()
        except BaseException as raised:
            error = raised
            raise
        finally:
            if error is not None and self._communicator.world_size > 1:
                self._communicator.abort(error)
            self.release(failed=error is not None)
        return joins

    def release(self, failed: bool) -> None:
        """Closes without a word to the others, for an error that they have all raised too."""
        self._closed = True
        try:
            if self._strategy is not None:
                self._strategy.release(failed)
        finally:
            if self._owns_group:
                self._communicator.close()


def agreed_layout(communicator: Communicator, own: Layout) -> Layout:
    """The ranks' common layout, in rank 0's order. Raises on all if any differs in more."""
    with RollCall(communicator, "the description of the model", everyone=True) as roll:
        roll.note = msgspec.msgpack.encode(own.specs) if communicator.rank == 0 else b""
    specs = msgspec.msgpack.decode(roll.notes[0], type=tuple[Spec, ...])
    with RollCall(communicator, "the comparison of models", everyone=True):
        layout = own if specs == own.specs else Layout(specs)
        layout.check_same(own, f"rank {communicator.rank}'s model", "rank 0's", buffers=True)
    return layout


def _checked(options: StrategyOptions, kind: GradientSyncStrategy) -> StrategyOptions:
    if options.staleness is not None:
        check_staleness(options.staleness)
    push_encoding(options.compression)
    if not IMPLEMENTATIONS[kind].uses_server:
        for name in ("server", "staleness", "compression"):
            if getattr(options, name) is not None:
                raise ValueError(
                    f"{name}= does not apply to the {kind.value} strategy, only to "
                    "parameter_server and asynchronous"
                )
    return dataclasses.replace(options, clip_grad_norm=check_clip(options.clip_grad_norm))


def _summary(kind: GradientSyncStrategy, options: StrategyOptions) -> str:
    """What the ranks must have in common."""
    server = "no server" if options.server is None else "a server"
    return f"strategy {kind.value}, clip_grad_norm={options.clip_grad_norm} and {server}"
