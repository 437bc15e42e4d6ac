"""Runs the user's function under `AveragingStrategy.custom`, and checks what it returns."""

import threading
from collections.abc import Callable
from types import MappingProxyType
from typing import Any, Self

from .._base.wording import printable
from .._native import Tensors
from .._protocol.settings import Settings
from .._protocol.strategy import Rule, RuleInput
from .._tensors.layout import Layout
from .machine.payloads import Push
from .machine.records import RoundClosed, RoundCombined
from .machine.state import ServerState

_RESULT = "the custom rule's tensor {}"

_Released = Callable[[Callable[[], Any]], Any]  # makes a call without the server's lock


class CustomRule:
    """A rule may be slow, so it runs without the server's lock, and pulls and `status` go on.

    The open round must not change meanwhile, so whoever would change it first calls `wait`. Both
    methods are for use inside `Runner.change`.
    """

    def __init__(self, rule: Rule, check_finite: bool, released: _Released) -> None:
        self._rule = rule
        self._check_finite = check_finite
        self._released = released
        self._thread: int | None = None  # that is in the rule
        self._idle = threading.Event()

    @classmethod
    def of(cls, settings: Settings, released: _Released) -> Self | None:
        rule = settings.averaging.rule
        return None if rule is None else cls(rule, settings.check_finite, released)

    @property
    def is_running(self) -> bool:
        return self._thread is not None

    def wait(self) -> None:
        """Returns once no rule is running."""
        while self._thread is not None:
            if self._thread == threading.get_ident():
                raise RuntimeError("a custom rule cannot change the round that it is combining")
            self._released(lambda: self._idle.wait(0.1))

    def combine(
        self, state: ServerState, closing: RoundClosed, last: Push | None
    ) -> tuple[RoundCombined, Tensors]:
        """The same closing, with the rule's result. Raises ValueError if there is no usable one."""
        layout, pushes = state.initialized().layout, state.rounds.in_order(last)
        self._idle.clear()
        try:
            self._thread = threading.get_ident()
            result: Tensors = self._released(lambda: self._call(layout, pushes))
        finally:
            self._thread = None
            self._idle.set()
        fields = closing.version, closing.last, closing.sample, closing.at, closing.receipt
        return RoundCombined(*fields, result.indices), result

    def _call(self, layout: Layout, pushes: list[Push]) -> Tensors:
        inputs = [_input(layout, each) for each in pushes]
        try:
            result = self._rule(inputs)
        except (Exception, SystemExit) as error:  # which would silently end a connection's thread
            message = f"the custom rule raised {type(error).__name__}: {printable(str(error))}"
            raise ValueError(message) from error
        partial = pushes[0][0].kind == "gradient"
        try:
            combined = layout.read(layout.match_list(result), _RESULT, partial=partial)
        except TypeError as error:
            raise ValueError(f"the custom rule must return a model: {error}") from None
        if self._check_finite and (index := combined.first_refused()) is not None:
            raise layout.non_finite(index, _RESULT)
        return combined


def _input(layout: Layout, push: Push) -> RuleInput:
    each, pushed = push
    assert pushed.tensors is not None and each.weight is not None
    views = [array.view() for array in pushed.tensors.arrays()]
    for view in views:
        view.flags.writeable = False
    tensors = MappingProxyType(layout.by_name(views, each.indices))
    return RuleInput(each.node, each.weight, each.staleness, each.damping, tensors)
