"""What the tests of both DistributedOptimizers share."""

SYNCHRONOUS = ["all_reduce", "hierarchical", "parameter_server"]
SERVED = ["parameter_server", "asynchronous"]
STRATEGIES = [*SYNCHRONOUS, "asynchronous"]


def two_hosts(size):
    """Labels for hosts that are unequal and interleaved."""
    return ["a", "b", "a", "a"][:size]
