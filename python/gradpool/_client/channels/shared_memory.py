"""The client's side of shared memory.

Pushes go through *arenas*: regions that the client allocates, and the server maps to read. Pulls
come from *planes*: the regions in which the server keeps its versions, and which the client maps.
The server *leases* a version to the client, and leaves it unchanged until the client releases it.
"""

import os

from ... import _native
from ..._base import forks
from ..._base.drop_watch import DropWatch, Token
from ..._native import Region, Tensors
from ..._protocol import messages as protocol
from ..._tensors.layout import Indices, Layout
from ..._transport import Connection
from ...errors import ProtocolError

_STAGING, _GRADIENTS = 0, 1


class Arenas:
    """A client's two arenas: one that pushes are copied into, and that of `gradient_arrays`."""

    def __init__(self, layout: Layout, check_finite: bool) -> None:
        self.layout = layout
        self.check_finite = check_finite
        self._arenas: dict[int, tuple[Region, Tensors]] = {}
        self._attached: set[int] = set()  # on the current connection
        self._lent: int | None = None  # the arena that the request in flight points at

    def gradients(self) -> Tensors | None:
        return self._arena(_GRADIENTS)

    def lend(self, request: protocol.Contribute, tensors: Tensors) -> list[int] | None:
        """Points a request at shared memory that holds `tensors`, copying them there if need be.

        Returns the descriptors to send with it, or None if there is no shared memory to be had.
        """
        if _GRADIENTS in self._arenas and tensors.lies_in(self._arenas[_GRADIENTS][1]):
            arena = _GRADIENTS
        else:
            arena, staging = _STAGING, self._arena(_STAGING)
            if staging is None:
                return None
            # A refusal is left to the server, which words and counts it for every transport.
            scans = self.check_finite and not request.checked
            if tensors.copy_to(staging, scans) is None and scans:
                request.checked = True
        request.arena = self._lent = arena
        request.attach = arena not in self._attached
        if not request.attach:
            return []
        region = self._arenas[arena][0]
        if tensors.indices is None:  # or it would take memory for tensors that are never pushed
            region.use_huge_pages()
        return [region.fd]

    def returned(self, accepted: bool) -> None:
        """The server has replied, so it is done with what was lent."""
        if accepted and self._lent is not None:
            self._attached.add(self._lent)
        self._lent = None

    def disconnected(self) -> None:
        """Stops sharing a lent arena, since the server may go on reading it after the break."""
        lent, self._lent = self._lent, None
        self._attached.clear()
        if lent == _STAGING:
            del self._arenas[lent]
        elif lent == _GRADIENTS:
            self._arenas[lent][0].divorce()

    def _arena(self, arena: int) -> Tensors | None:
        if arena not in self._arenas:
            try:
                region = Region.allocate_shared(self.layout.nbytes)
            except OSError:
                return None
            self._arenas[arena] = region, self.layout.native.packed(region, None)
        return self._arenas[arena][1]


class Planes:
    """The server's planes as mapped through one connection, and the leases on them."""

    def __init__(self) -> None:
        self._mapped: dict[int, Region] = {}
        self._loans = DropWatch[tuple[int, int]]()  # each lease, and the count of forks before it
        self.held = 0  # leases that the server has not been given back

    @property
    def leased(self) -> bool:
        """Whether any lease has yet to be released."""
        return self.held > 0

    def attach(self, lease: protocol.Lease, connection: Connection) -> bool:
        """Maps a lease's new planes. Without a free descriptor, ends it and returns False."""
        if lease.forget:
            self._mapped.clear()
        if not lease.attached:
            return True
        try:
            fds = connection.take_fds(len(lease.attached))
        except OSError:
            self._mapped.clear()
            self._lend(lease)
            return False
        try:
            for plane, fd in zip(lease.attached, fds, strict=True):
                self._mapped[plane] = Region.attach(fd, False)
        except ValueError as error:
            raise _unusable(error) from None
        finally:
            for fd in fds:
                os.close(fd)
        return True

    def tensors(self, lease: protocol.Lease, layout: Layout, indices: Indices) -> Tensors:
        """A leased version's tensors. The lease ends when the result and its arrays are dropped."""
        try:
            planes = tuple([self._mapped[plane] for plane in lease.planes])
            token = self._lend(lease)
            return _native.in_planes(layout.native, planes, lease.table, indices, token)
        except (KeyError, ValueError) as error:
            raise _unusable(error) from None

    def release(self) -> protocol.Release | None:
        """The message for the leases that have ended since the last one."""
        if not (ended := self._loans.collect()):
            return None
        self.held -= len(ended)
        message = protocol.Release([], [])
        for lease, children in ended:
            (message.leases if children == forks.children else message.retired).append(lease)
        return message

    def _lend(self, lease: protocol.Lease) -> Token:
        """The lease ends when the result is dropped."""
        self.held += 1
        return self._loans.lend((lease.id, forks.children))


def _unusable(error: Exception) -> ProtocolError:
    return ProtocolError(f"the server leased memory that cannot be used: {error}")
