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

from ..._training.options import Options
from ..._training.reducers.remaking import Call
from ..._training.roll_call import POLL, RollCall, Team
from ..._training.strategies.choice import GradientSyncStrategy

if TYPE_CHECKING:
    from .replica import TorchReplica

_open: "weakref.WeakValueDictionary[Hashable, CoOptimizers]" = weakref.WeakValueDictionary()


class CoOptimizers:
    """Those wrappers' replicas, in the order of their construction."""

    def __init__(self) -> None:
        self._replicas: list[weakref.ref[TorchReplica]] = []

    @staticmethod
    def of(team: Team, options: Options) -> "CoOptimizers":
        """Those of the calling thread, unless this one's ranks change or do not step together."""
        if team.elastic or team.size == 1 or options.strategy is GradientSyncStrategy.ASYNCHRONOUS:
            return CoOptimizers()
        return _open.setdefault((team.jobs.members, threading.get_ident()), CoOptimizers())

    def add(self, replica: "TorchReplica") -> None:
        self._replicas = [*map(weakref.ref, self.replicas()), weakref.ref(replica)]

    def remove(self, replica: "TorchReplica") -> None:
        self._replicas = [each for each in self._replicas if each() is not replica]

    def replicas(self) -> "list[TorchReplica]":
        alive = (each() for each in self._replicas)
        return [each for each in alive if each is not None and each.team.communicator.usable]

    def others(self, replica: "TorchReplica") -> "list[TorchReplica]":
        return [] if len(self._replicas) < 2 else [r for r in self.replicas() if r is not replica]

    def scope(self, replica: "TorchReplica") -> dict[int, torch.Tensor]:
        """The parameters whose gradients a replica averages, by index.

        Each belongs to the newest wrapper that trains it, or else to the newest that has it.
        """
        if not self.others(replica):
            return replica.averageable
        replicas = self.replicas()
        owners = {id(p): r for r in replicas if r.collective for p in r.parameters.values()}
        owners |= {id(p): r for r in replicas for p in r.optimized.parameters.values()}
        parameters = replica.averageable
        return {i: p for i, p in parameters.items() if owners.get(id(p), replica) is replica}

    def end_pass(self, replica: "TorchReplica") -> list[int]:
        """Ends a backward pass for them all. Returns the numbers of those that are to average."""
        replicas = self.replicas() if self.others(replica) else [replica]
        return [number for number, each in enumerate(replicas) if each.end_pass()]

    def average(self, replica: "TorchReplica", reached: list[int]) -> None:
        """Makes the means that this rank's pass calls for, and those that other ranks' do."""
        if self.others(replica):
            self._poll("backward", None, msgspec.msgpack.encode(reached))
        else:
            replica.averager.take_part("backward", None)

    def wait(self, replica: "TorchReplica", call: Call, weight: float | None) -> bool:
        """Takes part in means until no rank is in `backward()`, if there are several wrappers.

        Returns whether there are. `weight` is that of the `call`.
        """
        if len(self._replicas) < 2 or not self.others(replica):
            return False
        if not any(each.in_backward for each in self.replicas()):
            return False
        while self._poll(call, weight, b""):
            pass
        return True

    def _poll(self, call: Call, weight: float | None, reached: bytes) -> bool:
        replicas = self.replicas()
        with RollCall(replicas[0].team, POLL) as roll:
            roll.note = reached
        passing = [msgspec.msgpack.decode(note) for note in roll.notes.values() if note]
        for number in sorted(set().union(*passing)):
            replicas[number].averager.take_part(call, weight)
        return bool(passing)
