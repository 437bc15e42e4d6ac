"""What a formed group adds to its mesh: tracks for the background, and a listener for messages."""

import logging
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Self, TypeVar

import msgspec

from .. import errors
from .._base.wording import printable
from .._transport import Connection, Deadline, Expired
from .collective_thread import CollectiveThread
from .communicator import Communicator
from .forming.mesh import MeshTrack

_log = logging.getLogger("gradpool.training")

_T = TypeVar("_T")
_decode_outcome = msgspec.msgpack.Decoder(int | str).decode


class LinkError(errors.GradpoolError):
    """Some rank could not listen or dial. Every rank raises it, and the group can go on."""


class Background:
    """A communicator on a track of its own, and the thread that uses it.

    On the group's own track, a collective in the background would reach different ranks in a
    different order with those that the program makes meanwhile. This one has no timeout, since a
    rank may start long before the others; `result` applies the group's. It ends with the group.
    """

    def __init__(self, parent: Communicator, communicator: Communicator) -> None:
        self.communicator = communicator
        self._parent = weakref.proxy(parent)
        self._thread = CollectiveThread()
        self.close = weakref.finalize(self, _close, communicator, self._thread)
        parent.call_on_close(self.close)

    @classmethod
    def open(cls, parent: Communicator, *, required: bool = False) -> Self | None:
        """A collective. If the links cannot be made, every rank logs why and returns None.

        If they are `required`, every rank raises instead.
        """
        try:
            return cls(parent, parent.take_spare() or parent.adopt(_open_track(parent)))
        except LinkError as error:
            if required:
                raise LinkError(f"overlap needs a second set of links, but: {error}") from None
            _log.warning("gradients will not travel during backward(): %s", error)
            return None

    def submit(self, function: Callable[[], _T]) -> Future[_T]:
        """Queues a function that uses `communicator`. Every rank must queue the same ones."""
        return self._thread.submit(function)

    def result(self, future: Future[_T]) -> _T:
        """Waits for a function that every rank has queued by now.

        As after any collective, an error other than a mismatch takes this rank out of the group.
        """
        seconds = self._parent.settings.timeout
        try:
            if not wait([future], min(seconds, 1e9)).done:
                raise errors.TimeoutError(
                    f"the averaging of gradients timed out after {seconds:g} s, waiting for "
                    "another rank"
                )
            return future.result()
        except errors.TensorMismatchError:
            raise
        except BaseException as error:
            self._parent.abort(error)
            raise


def listen_again(
    communicator: Communicator, call: str, handler: Callable[[Connection], None] | None = None
) -> None:
    """A collective, after which the ranks can dial each other until the mesh's `stop_listening`.

    A rank whose port was named listens there again, so a firewall needs no other opened.
    """
    mesh = communicator.mesh
    try:
        mesh.note_ports(_on_every_rank(communicator, call, lambda: mesh.listen_again(handler)))
    except BaseException:
        mesh.stop_listening()
        raise


def _open_track(parent: Communicator) -> MeshTrack:
    call, mesh, tracks = "the start of overlap", parent.mesh, list[MeshTrack]()

    def check_ranks(_: object) -> None:
        if error := parent.lost():
            raise error

    def link() -> int:
        deadline = Deadline(parent.settings.connect_timeout, parent.settings.scope)
        try:
            tracks.extend(mesh.link(1, deadline, check_ranks))
        finally:
            mesh.stop_listening()
        return 0

    listen_again(parent, call)
    try:
        _on_every_rank(parent, call, link)
    except BaseException:
        for track in tracks:
            track.close()
        raise
    return tracks[0]


def _on_every_rank(communicator: Communicator, call: str, attempt: Callable[[], int]) -> list[int]:
    """Each rank's result of `attempt`. If any failed, all raise LinkError."""
    outcome: int | str
    try:
        outcome = attempt()
    except (errors.GradpoolError, OSError, ValueError, Expired) as error:
        outcome = str(error) or "the links were not made in time"
    gathered = communicator.all_gather(msgspec.msgpack.encode(outcome), call=call)
    outcomes = list(map(_decode_outcome, gathered))
    for rank, each in enumerate(outcomes):
        if isinstance(each, str):
            raise LinkError(f"on rank {rank}: {printable(each)}")
    return list(map(int, outcomes))


def _close(communicator: Communicator, thread: CollectiveThread) -> None:
    communicator.close()  # which ends the collective that the thread may be waiting in
    thread.stop()
