"""What the DiLoCo wrappers of one worker, such as a GAN's two, must know of each other."""

import threading
import time
import weakref
from collections.abc import Iterable

import torch

from ..._client.user_warnings import warn
from ..._training.server_access import ServerAccess
from ..._transport import Deadline
from ...errors import GradpoolError

_open: "weakref.WeakSet[Sibling]" = weakref.WeakSet()
_lock = threading.Lock()


class Sibling:
    """One open DiLoCo wrapper. Its siblings are the others that were created on its thread."""

    def __init__(self, access: ServerAccess, parameters: Iterable[torch.Tensor]) -> None:
        self.access = access
        self._trained = {id(p) for p in parameters if p.requires_grad}
        self.thread = threading.current_thread()
        with _lock:
            others = list(_open)
        if any(other._trained & self._trained for other in others):
            warn(
                "another open DiLoCo has some of these parameters, and each will take the other's "
                "outer steps for drift; give each wrapper only the submodule that it trains"
            )
        with _lock:
            _open.add(self)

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
                and other.access.core.run != self.access.core.run
            ]

    def await_round(self, version: int, others: list["Sibling"], scope: Deadline) -> None:
        """Waits for the round of this wrapper's last sync, while it could end in a deadlock.

        A worker with more data may be waiting for this one on a sibling's server, and so never come
        to this round. The sibling then leaves its job, until its own next sync.
        """
        core = self.access.core
        with core.call(scope) as call:  # for the client's timeout
            while others:
                # In this order, so that a worker that has passed this round is not taken for stuck.
                awaited = [other for other in others if other._is_awaited()]
                stats = core.stats()
                lost = {worker.worker_id for worker in stats.workers if worker.state == "lost"}
                if stats.current_version >= version or lost.intersection(stats.waiting_for):
                    return
                for other in awaited:
                    other.access.core.set_member(False)
                    others.remove(other)
                time.sleep(call.slice())

    def _is_awaited(self) -> bool:
        try:
            stats = self.access.core.stats()
        except GradpoolError:  # which is for that wrapper's own next sync to meet
            return False
        return stats.pending_updates > 0 and self.access.worker_id in stats.waiting_for
