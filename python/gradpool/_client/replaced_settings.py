"""Warnings about a server's settings that a wrapper's own replace."""

from .._protocol.settings import Settings, Staleness
from .._update.optimizers import Optimizers
from .user_warnings import warn


def warn_if_optimizer_replaced(settings: Settings, own: Optimizers | None, source: str) -> None:
    """Warns if a worker will push with an optimizer other than the one its server was given."""
    if own is not None and settings.optimizer is not None and own != settings.optimizer:
        warn(
            f"the server's optimizer has no effect, since {source} replaces it at every step; "
            "start the server without an optimizer, or give both the same"
        )


def warn_if_staleness_replaced(settings: Settings, own: Staleness | None, source: str) -> None:
    """Warns if a worker's staleness rule overrides its server's.

    A push is damped by the worker's factor, and by its exponent unless that is 0. It is refused at
    the lower of the two limits.
    """
    if own is None:
        return
    servers = settings.staleness
    replaced = []
    if servers.factor not in (1, own.factor):
        replaced.append("factor")
    if own.exponent and servers.exponent not in (0, own.exponent):
        replaced.append("exponent")
    if servers.limit is not None and own.limit is not None and own.limit < servers.limit:
        replaced.append("limit")
    if replaced:
        warn(
            f"the server's staleness {' and '.join(replaced)} will have no effect, since {source}, "
            f"{own}, replaces the server's {servers}; set it in one place, or the same in both"
        )
