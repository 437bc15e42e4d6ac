"""Groups of ranks, and the collectives among them."""

from .communicator import Communicator
from .group import Group, GroupStats

__all__ = ["Communicator", "Group", "GroupStats"]
