"""What makes a list of servers one model's shards."""

import logging
from collections.abc import Sequence

from ..._protocol.settings import Settings
from ..._tensors.layout import Layout
from ..server_proxy import ServerProxy
from .partition import Part, partition

_log = logging.getLogger("gradpool.client")


def check_distinct(proxies: Sequence[ServerProxy]) -> None:
    for position, proxy in enumerate(proxies):
        if twin := next((other for other in proxies[:position] if other.run == proxy.run), None):
            raise ValueError(
                f"{twin.channel.name} and {proxy.channel.name} are the same server, or one is the "
                "other's standby; a list is for shards, and a standby is joined by |, as in 'a|b'"
            )


def check_settings(proxies: Sequence[ServerProxy]) -> None:
    """Raises unless the servers are distinct, and have equal settings that suit shards."""
    check_distinct(proxies)
    first, settings = proxies[0], proxies[0].settings
    for proxy in proxies:
        for name, value in vars(proxy.settings).items():
            if name == "expected_updates_per_round" and proxy.settings.quorum == settings.quorum:
                continue
            if value != getattr(settings, name):
                raise ValueError(
                    f"shards need equal settings, but {name} is {getattr(settings, name)!r} on "
                    f"{first.channel.name} and {value!r} on {proxy.channel.name}"
                )
    check_shardable(settings)


def check_shardable(settings: Settings) -> None:
    """Raises for a setting that needs one decision for the whole model."""
    if rule := settings.unshardable():
        problem = rule
    elif settings.clip_grad_norm is not None:
        problem = "clip_grad_norm, which needs the norm of the whole model"
    elif settings.staleness.limit is not None:
        problem = "a staleness limit, which one shard could apply and another not"
    elif settings.quorum is None or settings.quorum not in (1, settings.num_nodes):
        problem = "an expected_updates_per_round other than 1 or num_nodes"
    elif (settings.min_updates_per_round or settings.quorum) < settings.quorum:
        problem = "min_updates_per_round, with which each would close short on its own"
    else:
        return
    raise ValueError(f"shards cannot have {problem}")


def check_places(proxies: Sequence[ServerProxy]) -> None:
    """Raises unless each server that has a model holds the shard for its place in the list."""
    for index, proxy in enumerate(proxies):
        if proxy.description is None:
            continue
        shard = proxy.description.shard
        if shard is None:
            raise ValueError(f"{proxy.channel.name} holds a whole model, not a shard of one")
        if (shard.index, shard.count) != (index, len(proxies)):
            raise ValueError(
                f"{proxy.channel.name} is shard {shard.index} of {shard.count}, but was given as "
                f"shard {index} of {len(proxies)}; give every shard's address, in the original "
                "order"
            )


def incomplete(proxies: Sequence[ServerProxy]) -> ValueError:
    """The error for servers that do not all hold the same model, and never will."""
    models: dict[str, ServerProxy] = {}
    for index, proxy in enumerate(proxies):
        if proxy.description is None or proxy.description.shard is None:
            return ValueError(
                f"{proxy.channel.name}, given as shard {index}, is empty while others hold the "
                "model: it is the wrong server, or restarted without its checkpoint"
            )
        models.setdefault(proxy.description.shard.model, proxy)
    names = " and ".join(proxy.channel.name for proxy in list(models.values())[:2])
    return ValueError(f"{names} hold shards of different models")


def check_parts(proxies: Sequence[ServerProxy], whole: Layout) -> list[Part]:
    """Each server's part of the model. Raises if it holds something else."""
    parts = partition(whole, len(proxies))
    for proxy, part in zip(proxies, parts, strict=True):
        if proxy.layout.specs != part.layout.specs:
            raise ValueError(
                f"{proxy.channel.name} does not hold the tensors that its place calls for"
            )
    known = [(proxy.channel.name, proxy.description) for proxy in proxies if proxy.description]
    if len({d.first_version for _, d in known}) > 1 and len({d.version for _, d in known}) > 1:
        _log.warning(
            "the shards resumed at different versions, so parts of the model have missed steps: %s",
            "; ".join(
                f"{name} began at version {d.first_version} and is at {d.version}"
                for name, d in known
            ),
        )
    return parts
