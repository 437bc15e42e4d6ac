"""What the DiLoCo wrappers of one worker, such as a GAN's two, must know of each other."""

import gc
import os
import threading
import time
import weakref
from collections.abc import Callable

from ..._base.wording import quoted
from ..._client.client import ParameterServerClient, core_of
from ..._client.remote_model import RemoteModel
from ..._transport import Deadline
from ...errors import GradpoolError
from .._model.module import ModuleTensors
from .enrolment import job_status

_open: "weakref.WeakSet[Sibling]" = weakref.WeakSet()
_lock = threading.Lock()


def check_no_clash(replica: ModuleTensors, server: object) -> None:
    """Raises if a new wrapper would spoil one that is open. One that nobody holds leaves first."""
    if _clash(replica, server):
        gc.collect()
        with _lock:
            others = list(_open)
        for other in others:
            if other.clash(replica, server):
                other.await_farewell()
        if problem := _clash(replica, server):
            raise ValueError(f"another open DiLoCo {problem}; or close that one first")


def _clash(replica: ModuleTensors, server: object) -> str | None:
    with _lock:
        others = list(_open)
    return next(filter(None, (other.clash(replica, server) for other in others)), None)


class Sibling:
    """One open DiLoCo wrapper. Its siblings are the others that were created on its thread."""

    def __init__(self, remote: RemoteModel, replica: ModuleTensors) -> None:
        self.remote, self.thread = remote, threading.current_thread()
        self.ending = False
        self.await_farewell: Callable[[], None] = lambda: None
        self._parameters, self._pid = set(map(id, replica.parameters.values())), os.getpid()
        with _lock:
            _open.add(self)

    def clash(self, replica: ModuleTensors, server: object) -> str | None:
        """What is wrong with a new wrapper beside this one. Both may hold a frozen parameter."""
        if self._pid != os.getpid():
            return None
        if isinstance(server, ParameterServerClient) and core_of(server) is self.remote.core:
            return "uses this client, and so this worker's id; give each wrapper its own server"
        for name, parameter in replica.inventory.parameters.items():
            if id(parameter) in self._parameters and parameter.requires_grad:
                return (
                    f"has parameter {quoted(name)}, and each would take the other's outer steps "
                    "for drift; give one wrapper a list of optimizers, or each its own submodule"
                )
        return None

    def close(self) -> None:
        with _lock:
            _open.discard(self)

    def others(self) -> list["Sibling"]:
        """The siblings that cannot sync while this thread is busy, and that use another server."""
        with _lock:
            return [
                other
                for other in _open
                if other.thread is threading.current_thread()
                and not other.ending
                and other.remote.core.run != self.remote.core.run
            ]

    def await_round(self, version: int, others: list["Sibling"], scope: Deadline) -> None:
        """Waits for the round of this wrapper's last sync, while it could end in a deadlock.

        A worker with more data may be waiting for this one on a sibling's server, and so never come
        to this round. The sibling then leaves its job, until its own next sync.
        """
        core = self.remote.core

        def has_ended() -> bool:
            status = job_status(core)
            return status.version >= version or status.awaits_lost

        with core.call(scope) as call:  # for the client's timeout
            while others and not has_ended():  # first, since a sibling's server may be gone
                # In this order, so that a worker that has passed this round is not taken for stuck.
                awaited = [other for other in others if other._is_awaited()]
                if awaited and has_ended():
                    return
                for other in awaited:
                    other.remote.core.set_member(False)
                    others.remove(other)
                time.sleep(call.slice())

    def _is_awaited(self) -> bool:
        try:
            return job_status(self.remote.core).awaited
        except GradpoolError:  # which is for that wrapper's own next sync to meet
            return False
