"""The wrappers that one program has open on the same ranks, such as a GAN's two.

One backward pass may reach the parameters of several, and a rank that has no pass to make may be
waiting in any one's `step()`. So with several, the ranks first agree on which of them have a mean
to make. Each gradient is averaged by one wrapper alone.
"""

import threading
import weakref
from collections.abc import Hashable
from typing import TYPE_CHECKING

import msgspec
import torch

from ..._training.reducers.remaking import Call
from ..._training.team import POLL, RollCall, Team

if TYPE_CHECKING:
    from .driver import Driver

_open: "weakref.WeakValueDictionary[Hashable, Peers]" = weakref.WeakValueDictionary()


class Peers:
    """Those wrappers' drivers, in the order of their construction."""

    def __init__(self) -> None:
        self._drivers: list[weakref.ref[Driver]] = []

    @staticmethod
    def of(team: Team) -> "Peers":
        """Those of the calling thread. An elastic job has no others on its ranks."""
        if team.elastic or team.size == 1:
            return Peers()
        return _open.setdefault((team.jobs.members, threading.get_ident()), Peers())

    def add(self, driver: "Driver") -> None:
        self._drivers = [*map(weakref.ref, self.drivers()), weakref.ref(driver)]

    def remove(self, driver: "Driver") -> None:
        self._drivers = [each for each in self._drivers if each() is not driver]

    def drivers(self) -> "list[Driver]":
        alive = (each() for each in self._drivers)
        return [each for each in alive if each is not None and each.team.communicator.usable]

    def others(self, driver: "Driver") -> "list[Driver]":
        return [] if len(self._drivers) < 2 else [d for d in self.drivers() if d is not driver]

    def scope(self, driver: "Driver") -> dict[int, torch.Tensor]:
        """The parameters whose gradients a driver averages, by index.

        Each belongs to the newest wrapper that trains it, or else to the newest that has it.
        """
        if not self.others(driver):
            return driver.averageable
        drivers = self.drivers()
        owners = {id(p): d for d in drivers if d.collective for p in d.replica.parameters.values()}
        owners |= {id(p): d for d in drivers for p in d.trained.parameters.values()}
        parameters = driver.averageable
        return {i: p for i, p in parameters.items() if owners.get(id(p), driver) is driver}

    def end_pass(self, driver: "Driver") -> list[int]:
        """Ends a backward pass for them all. Returns the numbers of those that are to average."""
        drivers = self.drivers() if self.others(driver) else [driver]
        return [number for number, each in enumerate(drivers) if each.end_pass()]

    def average(self, driver: "Driver", reached: list[int]) -> None:
        """Makes the means that this rank's pass calls for, and those that other ranks' do."""
        if self.others(driver):
            self._poll("backward", None, msgspec.msgpack.encode(reached))
        else:
            driver.take_part("backward", None)

    def wait(self, driver: "Driver", call: Call, weight: float | None) -> bool:
        """Takes part in means until no rank is in `backward()`, if there are several wrappers.

        Returns whether there are. `weight` is that of the `call`.
        """
        if not (self.others(driver) and any(each.in_backward for each in self.drivers())):
            return False
        while self._poll(call, weight, b""):
            pass
        return True

    def _poll(self, call: Call, weight: float | None, reached: bytes) -> bool:
        drivers = self.drivers()
        with RollCall(drivers[0].team, POLL) as roll:
            roll.note = reached
        passing = [msgspec.msgpack.decode(note) for note in roll.notes.values() if note]
        for number in sorted(set().union(*passing)):
            drivers[number].take_part(call, weight)
        return bool(passing)
