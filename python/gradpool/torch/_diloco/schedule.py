"""When a worker pushes a fragment, and how it takes in the answer."""

import dataclasses
import datetime
from typing import Self

from ..._base import checks


@dataclasses.dataclass(frozen=True)
class SyncSchedule:
    """The checked arguments that say when to sync. Fragments take turns of equal length.

    Attributes:
        turn_steps: The steps of a turn, or 0 by the clock.
        turn_seconds: By the clock, the least time between two pushes.
    """

    fragments: int
    turn_steps: int = 0
    turn_seconds: float = 0.0
    delay: int = 0
    mix: float = 0.0

    @classmethod
    def of(cls, sync_every: object, fragments: int, delay: object, mix: object) -> Self:
        delay, mix = checks.integer("delay", delay), checks.number("mix", mix, at_most=1)
        if isinstance(sync_every, datetime.timedelta):
            seconds = checks.number("sync_every", sync_every.total_seconds(), above=0)
            if delay or mix:
                raise ValueError(
                    "delay and mix do not apply when sync_every is a timedelta, since a worker "
                    "then never waits and keeps all its progress; leave them out"
                )
            return cls(fragments, turn_seconds=seconds / fragments)
        steps = checks.integer("sync_every", sync_every, at_least=1)
        if steps % fragments:
            raise ValueError(
                f"sync_every ({steps}) must be a multiple of the number of fragments ({fragments})"
            )
        if delay >= steps // fragments:
            raise ValueError(
                f"delay ({delay}) must be less than sync_every / fragments ({steps // fragments})"
            )
        return cls(fragments, steps // fragments, delay=delay, mix=mix)

    @property
    def by_clock(self) -> bool:
        return not self.turn_steps

    def share(self, steps: int) -> float:
        """The part of its node's weight that a push of so many steps has."""
        if self.by_clock:
            return min(1.0, float(steps))
        return min(1.0, steps / (self.turn_steps * self.fragments))
