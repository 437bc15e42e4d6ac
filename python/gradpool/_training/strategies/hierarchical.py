"""Hierarchical: all-reduce inside each host first, so one copy per host crosses the network."""

from .all_reduce import AllReduce


class Hierarchical(AllReduce):
    hierarchical = True
