"""Runs the user's function under `AveragingStrategy.custom`, and checks what it returns."""

import threading
from types import MappingProxyType

from .._base.wording import printable
from .._native import Tensors
from .._protocol.strategy import Rule, RuleInput
from .._tensors.layout import Layout
from .contribution import Contribution
from .state_lock import StateLock

_RESULT = "the custom rule's tensor {}"


class CustomRule:
    """A rule may be slow, so it runs without the server's lock, and pulls and `status` go on.

    The open round must not change meanwhile, so whoever would change it first calls `wait`. Both
    methods are for use inside `StateLock.change`.
    """

    def __init__(self, rule: Rule, lock: StateLock, check_finite: bool) -> None:
        self._rule = rule
        self._lock = lock
        self._check_finite = check_finite
        self.runner: int | None = None  # the thread that is in the rule
        self._idle = threading.Event()

    def wait(self) -> None:
        """Returns once no rule is running."""
        while self.runner is not None:
            if self.runner == threading.get_ident():
                raise RuntimeError("a custom rule cannot change the round that it is combining")
            self._lock.released(lambda: self._idle.wait(0.1))

    def combine(self, layout: Layout, contributions: list[Contribution]) -> Tensors:
        """The rule's result. Raises ValueError if it raised or returned something unusable."""
        self._idle.clear()
        try:
            self.runner = threading.get_ident()
            return self._lock.released(lambda: self._call(layout, contributions))
        finally:
            self.runner = None
            self._idle.set()

    def _call(self, layout: Layout, contributions: list[Contribution]) -> Tensors:
        inputs = [_input(layout, each) for each in contributions]
        try:
            result = self._rule(inputs)
        except (Exception, SystemExit) as error:  # which would silently end a connection's thread
            message = f"the custom rule raised {type(error).__name__}: {printable(str(error))}"
            raise ValueError(message) from error
        partial = contributions[0].kind == "gradient"
        try:
            combined = layout.read(layout.match_list(result), _RESULT, partial=partial)
        except TypeError as error:
            raise ValueError(f"the custom rule must return a model: {error}") from None
        if self._check_finite and (index := combined.first_refused()) is not None:
            raise layout.non_finite(index, _RESULT)
        return combined


def _input(layout: Layout, contribution: Contribution) -> RuleInput:
    assert contribution.tensors is not None and contribution.weight is not None
    views = [array.view() for array in contribution.tensors.arrays()]
    for view in views:
        view.flags.writeable = False
    return RuleInput(
        contribution.node,
        contribution.weight,
        contribution.staleness,
        contribution.damping,
        MappingProxyType(layout.by_name(views, contribution.indices)),
    )
