"""Notices when something lent is no longer referenced.

A `__del__` would do, but Python discards whatever one raises, and a Ctrl-C that came during a long
copy is raised in the first Python code to run after it. Ending a loan runs none.
"""

import collections
import weakref
from typing import Generic, TypeVar

_Item = TypeVar("_Item")


class Token:
    """Keeps a loan open while it is referenced."""

    __slots__ = ("__weakref__",)


class DropWatch(Generic[_Item]):
    """Tokens may be dropped on any thread. One thread at a time calls `collect`."""

    def __init__(self) -> None:
        self._open: dict[weakref.ref[Token], _Item] = {}
        self._ended: collections.deque[weakref.ref[Token]] = collections.deque()

    def lend(self, item: _Item) -> Token:
        token = Token()
        self._open[weakref.ref(token, self._ended.append)] = item
        return token

    def collect(self) -> list[_Item]:
        """The items whose loans have ended since the last call."""
        items = []
        while self._ended:
            items.append(self._open.pop(self._ended.popleft()))
        return items
