"""Groups of ranks, and the collectives among them."""

from .collective_thread import CollectiveThread
from .communicator import Communicator
from .gathering import gather_arrays
from .group import Group, GroupStats, communicator_of, keyed_group
from .layouts import LayoutCache
from .messenger import Messenger
from .tracks import Background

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
]
