"""The rules on forks: a child closes the connections it inherits, and may not use their owners.

A forked data loader would otherwise keep a dead worker's socket open, and hide the death.
"""

import contextlib
import os
import socket
import weakref
from typing import NoReturn, TypeVar

_Socket = TypeVar("_Socket", bound=socket.socket)
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()

depth = 0  # how many forks lie between this process and the one that imported gradpool
children = 0  # how many times this process has forked


def close_in_children(sock: _Socket) -> _Socket:
    _sockets.add(sock)
    return sock


class ProcessBound:
    """A base for objects that hold locks, threads or connections, and so cannot be copied."""

    _remedy = "create it in the process that uses it"

    def __init__(self) -> None:
        self._depth = depth

    @property
    def _inherited(self) -> bool:
        return self._depth != depth

    def _check_process(self) -> None:
        if self._depth != depth:
            raise RuntimeError(
                f"this {type(self).__name__} was inherited through a fork; {self._remedy}"
            )

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} cannot be pickled or copied; {self._remedy}")


def _before_fork() -> None:
    global children
    children += 1


def _in_child() -> None:
    global depth
    depth += 1
    for sock in list(_sockets):
        # No shutdown and no goodbye: the parent's connection goes on.
        with contextlib.suppress(OSError):
            os.close(sock.detach())
    _sockets.clear()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
