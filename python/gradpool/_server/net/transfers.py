"""The large payloads that are on their way to or from a server, or were cut and may resume."""

import dataclasses
import logging
import threading
from time import monotonic
from typing import Literal

from ..._native import Pinned, Tensors
from ..._protocol.messages import Parameters
from ..._protocol.stats import TransferStats
from ..._transport import Connection
from ..machine.payloads import Push, Staged
from . import uploads

_log = logging.getLogger("gradpool.server")

_KEPT_SECONDS = 60.0  # how long a cut transfer waits for its client
_HANDOVER_SECONDS = 2.0  # for the old connection's thread to let go of it
_LONG_SECONDS = 10.0  # a transfer is logged at this age, and again each time its age has doubled
_REPORTED = 256


@dataclasses.dataclass(eq=False)
class Transfer:
    """One large payload. Only the thread of its `connection` changes it."""

    direction: Literal["upload", "download"]
    instance: bytes  # the client's
    node: int | None
    size: int
    connection: Connection | None = None  # None while it is cut
    done: int = 0  # bytes received, or handed to the kernel
    began: float = dataclasses.field(default_factory=monotonic)
    cut_at: float = 0.0
    cuts: int = 0
    queued: bool = False  # for room in the budget
    superseded: bool = False  # its client has made a newer connection
    logged_at: float = 0.0  # its age then

    # Of an upload
    sequence: int = 0
    staged: Staged | None = None
    held_anyway: bool = False  # by the open round, so it is outside the budget
    draft: Push | None = None  # what it will be, if it holds plain gradients

    # Of a download
    reply: Parameters | None = None
    tensors: Tensors | None = None

    def __str__(self) -> str:
        way = "upload from" if self.direction == "upload" else "download to"
        who = "a client" if self.node is None else f"worker {self.node}"
        return f"the {way} {who}, at {self.done / 1e6:.1f} of {self.size / 1e6:.1f} MB,"


class Transfers:
    """At most one for each client. Thread-safe."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._by_client: dict[bytes, Transfer] = {}

    def current(self) -> list[Transfer]:
        return list(self._by_client.copy().values())

    def begin(self, transfer: Transfer, connection: Connection) -> None:
        """Starts a transfer, or resumes one."""
        with self._changed:
            transfer.connection, transfer.superseded = connection, False
            self._by_client[transfer.instance] = transfer

    def end(self, transfer: Transfer) -> None:
        """Forgets a transfer that is complete, or that nobody will resume."""
        with self._changed:
            if self._by_client.get(transfer.instance) is transfer:
                del self._by_client[transfer.instance]
            self._changed.notify_all()

    def cut(self, transfer: Transfer) -> None:
        """Keeps a transfer whose connection broke, at the expense of older ones if need be."""
        _log.info("%s was cut", transfer)
        with self._changed:
            transfer.connection, transfer.cut_at, transfer.queued = None, monotonic(), False
            transfer.cuts += 1
            kept = [t for t in self.current() if t.connection is None and not t.held_anyway]
            kept.sort(key=lambda each: each.cut_at)
            while not uploads.within_budget(_memory_of(kept)):
                self.end(kept.pop(0))
            self._changed.notify_all()

    def take_over(self, instance: bytes, node: int | None) -> Transfer | None:
        """The cut transfer of a client that has just connected, if it has one.

        The server may not have noticed yet that the old connection is dead, so this ends it.
        """
        with self._changed:
            for other in self.current():  # a worker's earlier process will not be back
                earlier = node is not None and other.node == node and other.instance != instance
                if earlier and other.connection is None:
                    self.end(other)
            if (transfer := self._by_client.get(instance)) is None:
                return None
            if transfer.connection is not None:
                transfer.superseded = True
                transfer.connection.interrupt()
            self._changed.wait_for(
                lambda: transfer.connection is None or instance not in self._by_client,
                _HANDOVER_SECONDS,
            )
            return self.kept(instance)

    def kept(self, instance: bytes) -> Transfer | None:
        transfer = self._by_client.get(instance)
        return transfer if transfer is not None and transfer.connection is None else None

    def claim(self, instance: bytes) -> Transfer | None:
        """Takes a client's cut transfer out of the table, to resume it or to drop it."""
        with self._changed:
            if (transfer := self.kept(instance)) is not None:
                self.end(transfer)
            return transfer

    def sweep(self, everything: bool = False) -> None:
        """Logs the long transfers, and forgets those that were cut long ago."""
        now = monotonic()
        with self._changed:
            for transfer in self.current():
                age = now - transfer.began
                if transfer.connection is None:
                    if everything or now > transfer.cut_at + _KEPT_SECONDS:
                        self.end(transfer)
                elif age >= max(2 * transfer.logged_at, _LONG_SECONDS):
                    transfer.logged_at = age
                    doing = "waited for memory" if transfer.queued else "taken"
                    _log.info("%s has %s %.0f s so far", transfer, doing, age)

    def report(self) -> list[TransferStats]:
        """The oldest ones."""
        now = monotonic()
        return [
            TransferStats(
                worker_id=each.node,
                direction=each.direction,
                state="cut" if each.connection is None else "queued" if each.queued else "moving",
                bytes_done=each.done,
                bytes_total=each.size,
                seconds=now - each.began,
                cuts=each.cuts,
            )
            for each in sorted(self.current(), key=lambda each: each.began)[:_REPORTED]
        ]


def _memory_of(transfers: list[Transfer]) -> list[int]:
    """The sizes of what these keep alive. Downloads of one version share it."""
    sizes: dict[object, int] = {}
    for each in transfers:
        key = each.tensors.version if isinstance(each.tensors, Pinned) else each
        sizes[key] = each.size
    return list(sizes.values())
