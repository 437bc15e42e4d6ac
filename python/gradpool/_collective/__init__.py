"""Groups of ranks, and the collectives among them."""

from typing import Any

from .background import Background
from .collective_thread import CollectiveThread
from .communicator import Communicator
from .gathering import gather_arrays
from .group import Group, GroupStats, communicator_of, keyed_group
from .layouts import LayoutCache
from .messenger import Messenger


def meet(store: Any, rank: int, size: int, timeout: float, host: object = None) -> Communicator:
    return Communicator.from_store(store, rank, size, timeout)


__all__ = [
    "Background",
    "CollectiveThread",
    "Communicator",
    "Group",
    "GroupStats",
    "LayoutCache",
    "Messenger",
    "communicator_of",
    "gather_arrays",
    "keyed_group",
    "meet",
]
