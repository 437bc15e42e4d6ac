"""The strategies by name, and what "auto" makes of a job."""

import enum
import logging
import re
from collections.abc import Sequence

from ..._base.wording import quoted

_log = logging.getLogger("gradpool.training")


class GradientSyncStrategy(enum.Enum):
    """How the ranks of a `DistributedOptimizer` exchange gradients.

    The first three are synchronous: they give the result of one process on the joined batch, up to
    rounding, and the same bits on every rank.

    A wrapper also takes a member's name, ignoring case, "-" and "_", or "auto". That is
    `PARAMETER_SERVER` if a server is given, `HIERARCHICAL` if there are several hosts and one has
    several ranks, and otherwise `ALL_REDUCE`. The reason is logged to "gradpool.training" at INFO.

    Attributes:
        ALL_REDUCE: The ranks average their gradients, and each takes the same step.
        PARAMETER_SERVER: Every rank pushes, a server steps once, and every rank pulls.
        HIERARCHICAL: All-reduce inside each host first, so one copy a host crosses the network.
        ASYNCHRONOUS: The server steps on each push as it comes, and no rank waits for another.
    """

    ALL_REDUCE = "all_reduce"
    PARAMETER_SERVER = "parameter_server"
    HIERARCHICAL = "hierarchical"
    ASYNCHRONOUS = "asynchronous"


# The others are the collective strategies, which average over the group.
SERVER_STRATEGIES = (GradientSyncStrategy.PARAMETER_SERVER, GradientSyncStrategy.ASYNCHRONOUS)


def choose(strategy: object, hosts: Sequence[str], has_server: bool) -> GradientSyncStrategy:
    """What a `strategy` argument means. `hosts` has each rank's host."""
    if isinstance(strategy, GradientSyncStrategy):
        return strategy
    if isinstance(strategy, str):
        for member in GradientSyncStrategy:
            if _bare(strategy) == _bare(member.value):
                return member
        if _bare(strategy) == "auto":
            member, reason = _automatic(hosts, has_server)
            _log.info("strategy 'auto' chose %s, since %s", member.value, reason)
            return member
    names = ", ".join(repr(member.value) for member in GradientSyncStrategy)
    kind = ValueError if isinstance(strategy, str) else TypeError
    raise kind(f"strategy must be {names} or 'auto', not {quoted(strategy)}")


def _bare(name: str) -> str:
    """A name without its case and separators."""
    return re.sub("[-_]", "", name).lower()


def _automatic(hosts: Sequence[str], has_server: bool) -> tuple[GradientSyncStrategy, str]:
    """The strategy that "auto" stands for, and why."""
    count = len(set(hosts))
    if has_server:
        return GradientSyncStrategy.PARAMETER_SERVER, "a server was given"
    if count == 1:
        return GradientSyncStrategy.ALL_REDUCE, "every rank is on one host"
    if count == len(hosts):
        return GradientSyncStrategy.ALL_REDUCE, f"each of the {count} hosts has one rank"
    return GradientSyncStrategy.HIERARCHICAL, f"{len(hosts)} ranks share {count} hosts"
