"""Groups of ranks, and the collectives among them."""

from .communicator import Communicator
from .group import Group, GroupStats, communicator_of

__all__ = ["Communicator", "Group", "GroupStats", "communicator_of"]
