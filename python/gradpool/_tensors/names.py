"""The several names of one tensor: under `torch.compile`, when tied, and in a model's files."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .layout import Layout, Spec

_COMPILED = "_orig_mod"  # the attribute in which a compiled module keeps the original


def plain_name(name: str) -> str:
    """The name that a tensor has in the module that was compiled."""
    if not isinstance(name, str) or _COMPILED not in name:
        return name
    *modules, last = name.split(".")
    return ".".join([*(module for module in modules if module != _COMPILED), last])


class AliasedLayout(Layout):
    """A module's layout, which also knows how a model file may differ from it.

    Attributes:
        aliases: For a tensor's name, others that a file may have in its place, the best first.
        obsolete: Patterns for tensors that a file may hold, though the module no longer has them.
    """

    def __init__(
        self, specs: Iterable[Spec], aliases: Mapping[str, list[str]], obsolete: Iterable[str]
    ) -> None:
        super().__init__(specs)
        self.aliases, self.obsolete = aliases, list(obsolete)


class Spelling(NamedTuple):
    """How a server's names fit a wrapper's."""

    theirs: dict[str, str]  # for the wrapper's names that the server spells otherwise
    spare: frozenset[str]  # the server's obsolete tensors, which the wrapper leaves alone
    doubles: dict[str, str]  # a second name for a tensor that the server has already, and its first


def spelling_of(layout: Layout, names: Iterable[str]) -> Spelling:
    """Matches the `names` that `layout` lacks with its tensors, where they are just other names."""
    names = set(names)
    others = {plain_name(name): name for name in names if name not in layout.index}
    aliases: Mapping[str, list[str]] = {}
    obsolete: list[str] = []
    if isinstance(layout, AliasedLayout):
        aliases, obsolete = layout.aliases, layout.obsolete
    theirs: dict[str, str] = {}
    doubles: dict[str, str] = {}
    for name in layout.names if others else ():
        found = [name] if name in names else []
        found += [others.pop(each) for each in (name, *aliases.get(name, ())) if each in others]
        if not found:
            continue
        if found[0] != name:
            theirs[name] = found[0]
        doubles |= dict.fromkeys(found[1:], found[0])
    spare = (name for name in others.values() if any(re.search(each, name) for each in obsolete))
    return Spelling(theirs, frozenset(spare), doubles)
