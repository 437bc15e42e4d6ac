"""What makes a list of servers one model's shards."""

import logging
from collections.abc import Sequence

from ..._protocol.messages import Shard
from ..._protocol.settings import Settings
from ..._tensors.layout import Layout
from ..server_proxy import ServerProxy
from .partition import Part, partition

_log = logging.getLogger("gradpool.client")


def check_settings(proxies: Sequence[ServerProxy]) -> None:
    first, settings = proxies[0], proxies[0].settings
    for position, proxy in enumerate(proxies):
        if twin := next((other for other in proxies[:position] if other.run == proxy.run), None):
            raise ValueError(f"{twin.channel.name} and {proxy.channel.name} are the same server")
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
    if settings.clip_grad_norm is not None:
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


def check_places(proxies: Sequence[ServerProxy]) -> Shard | None:
    """Checks the initialised servers against their places in the list, and returns one's record."""
    found: tuple[ServerProxy, Shard] | None = None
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
        found = found or (proxy, shard)
        if shard.model != found[1].model:
            raise ValueError(
                f"{found[0].channel.name} and {proxy.channel.name} hold shards of different models"
            )
    return found[1] if found else None


def check_parts(proxies: Sequence[ServerProxy], whole: Layout) -> list[Part]:
    """Each initialised server's part of the model."""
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
