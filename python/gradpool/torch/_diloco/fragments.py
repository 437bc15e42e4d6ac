"""Cuts a model into the fragments that take turns to sync."""

import hashlib
import heapq
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import msgspec
import torch

from ..._base import checks
from ..._base.wording import listed, quoted
from ..._protocol.messages import MOST_FRAGMENTS
from .._model.module import ModuleTensors

FragmentsArgument: TypeAlias = int | Sequence[torch.nn.Module] | torch.nn.ModuleList


class Fragments:
    """A partition of a model's tensors.

    Attributes:
        members: Each fragment's tensors, as increasing indices.
        plan: Stands for the partition, so that workers can compare theirs. 0 is a single fragment.
    """

    def __init__(self, replica: ModuleTensors, given: FragmentsArgument) -> None:
        trained = [i for i, parameter in replica.parameters.items() if parameter.requires_grad]
        others = sorted({*replica.parameters, *replica.buffers}.difference(trained))
        count = count_fragments(given)
        if isinstance(given, Iterable):
            place = _by_module(replica, list(given), trained, others)
        else:  # apart, since frozen tensors cost no traffic
            place = _by_bytes(replica, count, trained) | _by_bytes(replica, count, others)
        self.members: list[list[int]] = [[] for _ in range(count)]
        for index in sorted(place):
            self.members[place[index]].append(index)
        self.plan = 0
        if count > 1:
            names = [sorted(replica.layout.names[i] for i in each) for each in self.members]
            self.plan = int.from_bytes(hashlib.sha256(msgspec.msgpack.encode(names)).digest()[:7])


def count_fragments(given: object) -> int:
    """Checks a `fragments` argument."""
    if isinstance(given, list | tuple | torch.nn.ModuleList):
        if not all(isinstance(each, torch.nn.Module) for each in given):
            raise TypeError("fragments must be a count, or a list of torch.nn.Module")
        given = len(given)
    return checks.integer("the number of fragments", given, at_least=1, at_most=MOST_FRAGMENTS)


def _by_bytes(replica: ModuleTensors, count: int, indices: list[int]) -> dict[int, int]:
    """Gives each tensor, the largest first, to the fragment that is smallest so far.

    Names break ties, so the order in which a worker's module lists its tensors does not matter.
    """
    layout, place = replica.layout, {}
    sizes = {index: layout.native.packed_bytes([index]) for index in indices}
    loads = [(0, fragment) for fragment in range(count)]
    for index in sorted(indices, key=lambda i: (-sizes[i], layout.names[i])):
        load, place[index] = loads[0]
        heapq.heapreplace(loads, (load + sizes[index], place[index]))
    return place


def _by_module(
    replica: ModuleTensors, modules: list[torch.nn.Module], trained: list[int], others: list[int]
) -> dict[int, int]:
    """A buffer or a frozen parameter goes with the first module that holds it, if any does."""
    holders: dict[int, list[int]] = {}
    for fragment, module in enumerate(modules):
        for tensor in (*module.parameters(), *module.buffers()):
            holders.setdefault(id(tensor), []).append(fragment)
    found = {index: holders.pop(id(replica.tensor(index)), []) for index in trained + others}
    names = replica.layout.names
    if missing := [names[index] for index in trained if not found[index]]:
        raise ValueError(f"no module in fragments holds {listed(missing)}, which the model trains")
    for index in trained:
        if len(found[index]) > 1:
            raise ValueError(
                f"parameter {quoted(names[index])} is in fragments {listed(found[index])}; put the "
                "modules that share it in one torch.nn.ModuleList"
            )
    for fragment, module in enumerate(modules):
        if any(p.requires_grad and id(p) in holders for p in module.parameters()):
            raise ValueError(f"fragment {fragment} has a parameter that the model lacks")
    return {index: fragments[0] if fragments else 0 for index, fragments in found.items()}
