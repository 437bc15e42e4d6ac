"""Groups of ranks, and the collectives among them."""

from .background import Background
from .communicator import Communicator
from .group import Group, GroupStats, communicator_of

__all__ = ["Background", "Communicator", "Group", "GroupStats", "communicator_of"]
