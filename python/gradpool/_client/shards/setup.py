"""Finds the model on a set of shards, and gives it to them the first time.

No request reaches all shards at once, so an initialiser can be slow or die halfway. Each *attempt*
at initialising marks its shards with an id, and the model exists once all of them have the same
one. A client waits for an attempt whose initialiser is connected, and replaces one that was
abandoned. Two rules keep the values of two attempts from ever being used together:

- An attempt overwrites only those that rank below it, by compare-and-swap.
- It begins at a shard that the attempt which it replaces has not reached. If it wins there, that
  attempt can never be whole, so nobody has trained on it. If it loses, it has changed nothing.
"""

import contextlib
import secrets
import time
from typing import NamedTuple

from ..._native import Tensors
from ..._protocol import messages as protocol
from ..._protocol.messages import Shard
from ..._tensors.layout import Layout
from ..._transport import Deadline
from ..._transport.deadline import SLICE
from ..backend import GRACE_SECONDS, WaitExpired
from ..server_proxy import ServerProxy
from . import shard_checks
from .fan_out import FanOut
from .partition import partition

_LONGEST_PAUSE_SECONDS = 1.0  # between two looks at shards that are not ready


class Survey(NamedTuple):
    """What the shards held at one look."""

    models: list[str | None]  # each one's `Shard.model`
    newest: Shard | None  # a shard of the highest-ranking attempt
    underway: bool  # whether that attempt's initialiser is still connected

    @property
    def whole(self) -> bool:
        return self.newest is not None and len(set(self.models)) == 1


def survey(shards: FanOut, deadline: Deadline) -> Survey:
    """Asks every shard what it holds. Raises unless they can be parts of one model."""

    def look(_: int, proxy: ServerProxy) -> None:
        proxy.description = None
        proxy.describe(deadline)

    shards.each(look, deadline)
    shard_checks.check_settings(shards.proxies)
    shard_checks.check_places(shards.proxies)
    described = [proxy.description for proxy in shards.proxies]
    held = [None if each is None else each.shard for each in described]
    newest = max(filter(None, held), key=lambda shard: _rank(shard.model), default=None)
    underway = newest is not None and any(
        each and each.shard and each.shard.model == newest.model and each.setup == "underway"
        for each in described
    )
    return Survey([shard.model if shard else None for shard in held], newest, underway)


def check_list(shards: FanOut, deadline: Deadline) -> None:
    """Raises if the servers hold parts of different models, or the parts of one out of order."""
    found = survey(shards, deadline)
    if None not in found.models and not found.whole and _is_wrong_list(shards, found):
        find_model(shards, deadline, wait=False)


def find_model(shards: FanOut, deadline: Deadline, *, wait: bool) -> Survey:
    """Looks until no initialisation is underway, or with `wait` until the model is whole."""
    pause, doubted = SLICE / 16, False
    while not (found := survey(shards, deadline)).whole:
        if _is_wrong_list(shards, found):
            # The shards were not looked at in the same instant, so one look may mislead.
            if doubted:
                raise shard_checks.incomplete(shards.proxies)
            doubted = True
        elif not found.underway and not wait:
            break
        elif deadline.remaining() <= GRACE_SECONDS:
            raise WaitExpired(
                "another client is still initialising the shards"
                if found.underway
                else "the shards have no model"
            )
        else:
            _sleep(min(pause, deadline.remaining() - GRACE_SECONDS), deadline)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    return found


def initialize(shards: FanOut, layout: Layout, values: Tensors, deadline: Deadline) -> bool:
    """Returns once the shards have a model, and says whether it is this one."""
    while not (found := find_model(shards, deadline, wait=False)).whole:
        if found.newest is not None and tuple(found.newest.specs) != layout.specs:
            # A shard keeps the layout that it was first given.
            theirs = Layout(found.newest.specs)
            theirs.check_same(layout, "the given model", "the server's")
            layout, values = theirs, theirs.adopt(values, layout)
        try:
            if _attempt(shards, found, layout, values, deadline):
                return True
        except BaseException:
            # Other clients wait for as long as the connections that began the attempt are open.
            with contextlib.suppress(Exception):
                shards.each(lambda _, proxy: proxy.abandon(), Deadline())
            raise
    return False


def refill(shards: FanOut, model: str, layout: Layout, values: Tensors, deadline: Deadline) -> None:
    """Gives their parts to the shards that are empty, if all the others still hold this `model`."""
    held = survey(shards, deadline).models
    if set(held) != {None, model}:
        return
    count, arrays = len(held), values.arrays()
    parts = partition(layout, count)

    def offer(index: int, proxy: ServerProxy) -> None:
        shard, part = Shard(index, count, model, list(layout.specs)), parts[index]
        proxy.offer(part.layout, part.select(None, arrays, False), deadline, shard)
        proxy.ask(protocol.CompleteSetup(), protocol.Done, deadline)

    shards.each(offer, deadline, [index for index, each in enumerate(held) if each is None])


def _attempt(
    shards: FanOut, found: Survey, layout: Layout, values: Tensors, deadline: Deadline
) -> bool:
    """Tries to give every shard its part. Returns False if another attempt got in first."""
    count, arrays, model = len(shards.proxies), values.arrays(), secrets.token_hex(16)
    parts, first = partition(layout, count), 0
    if found.newest is not None:
        model += f".{_rank(found.newest.model)[0] + 1}"
        first = next(i for i, each in enumerate(found.models) if each != found.newest.model)

    def offer(index: int, proxy: ServerProxy, replaces: str | None) -> bool:
        shard, part = Shard(index, count, model, list(layout.specs)), parts[index]
        return proxy.offer(part.layout, part.select(None, arrays, False), deadline, shard, replaces)

    def overwrite(index: int, proxy: ServerProxy) -> bool:
        held = found.models[index]
        while (held is None or _rank(held) < _rank(model)) and not offer(index, proxy, held):
            now = proxy.description and proxy.description.shard
            if not now or now.model == held:
                return False
            held = now.model
        return held is None or _rank(held) < _rank(model)

    if not offer(first, shards.proxies[first], found.models[first]):
        if survey(shards, deadline).models == found.models:  # so trying again would not help
            raise shard_checks.incomplete(shards.proxies)
        return False
    if not all(shards.each(overwrite, deadline, set(range(count)) - {first})):
        shards.each(lambda _, proxy: proxy.abandon(), deadline)  # or it would await itself
        return False
    complete = protocol.CompleteSetup()
    shards.each(lambda _, proxy: proxy.ask(complete, protocol.Done, deadline), deadline)
    return True


def _is_wrong_list(shards: FanOut, found: Survey) -> bool:
    """Whether shards that disagree cannot be the remains of unfinished attempts."""
    described = [proxy.description for proxy in shards.proxies if proxy.description]
    if any(each.setup == "complete" for each in described):
        return True
    models = [model for model in found.models if model is not None]
    return len({model for model in models if _rank(model)[0] == 0}) > 1


def _rank(model: str) -> tuple[int, str]:
    """Orders attempts. The first one's id is random, and a later one's ends in ".1", ".2"..."""
    _, _, number = model.partition(".")
    return int(number) if number.isdecimal() and len(number) < 20 else 0, model


def _sleep(seconds: float, deadline: Deadline) -> None:
    pause = deadline.within(seconds)
    while left := pause.remaining():
        pause.check_cancelled()
        time.sleep(min(left, SLICE))
