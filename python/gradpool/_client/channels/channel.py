"""The `Channel` interface, and the channel to a server in this process."""

from collections.abc import Callable
from typing import Protocol

from ..._native import Tensors
from ..._protocol import messages as protocol
from ..._protocol.messages import Reply, Request
from ..._server.net.session import Session
from ..._server.parameter_server import ParameterServer, coordinator_of
from ..._tensors.layout import Indices, Layout
from ..._transport import Broken, Deadline
from ..._transport.deadline import SLICE

_REPLACED = "a signal handler has replaced the session"


class Channel(Protocol):
    """Carries one request at a time to a server, and brings back its reply.

    It is opened again after each break. After any exception from it, `drop` it.
    """

    on_acknowledged: Callable[[int], None] | None  # given an `Acknowledged` that precedes a reply

    @property
    def transport(self) -> str: ...

    @property
    def name(self) -> str:
        """The server, for messages."""

    @property
    def resumed_bytes(self) -> int:
        """A count that grows whenever a transfer has come further between two cuts."""

    def open(self, hello: protocol.Hello, deadline: Deadline) -> Reply:
        """Begins a session. An idle connection that has not been dropped is used again."""

    def hung_up(self) -> bool:
        """Whether an open, idle channel is known to be broken."""

    def call(self, request: Request, payload: Tensors | None, deadline: Deadline) -> Reply: ...

    def receive(self, layout: Layout, target: Tensors, deadline: Deadline) -> None:
        """Copies the last reply's tensors into `target`."""

    def borrow(self, layout: Layout, indices: Indices, deadline: Deadline) -> Tensors:
        """The last reply's tensors, read-only, and not copied if the transport allows."""

    def share(self, layout: Layout | None, check_finite: bool) -> None:
        """Gives the layout of the shared memory for pushes, or with None frees that memory."""

    def shared_gradients(self) -> Tensors | None:
        """Memory that can be pushed from without a copy, where there is such a thing."""

    def release_dropped(self, deadline: Deadline) -> bool:
        """Gives back borrowed tensors that were dropped. Returns whether others are still held."""

    def drop(self) -> None:
        """Ends the connection without a goodbye. Harmless when there is none."""


class LocalChannel:
    """The `Channel` to a server in this process: it hands each request straight to a session."""

    transport = "local"
    name = "the server"
    resumed_bytes = 0
    on_acknowledged: Callable[[int], None] | None = None

    def __init__(self, server: ParameterServer) -> None:
        self._session: Session | None = None
        self._server = server
        self._watch = _Watch()
        self._tensors: Tensors | None = None

    def open(self, hello: protocol.Hello, deadline: Deadline) -> Reply:
        if self._session is not None:
            self._session.close(dropped=False)
        self._watch = _Watch()
        self._session = Session(
            coordinator_of(self._server), hello, self._watch.check, self._watch.tell
        )
        return self._session.welcome

    def hung_up(self) -> bool:
        return False

    def call(self, request: Request, payload: Tensors | None, deadline: Deadline) -> Reply:
        if (session := self._session) is None:
            raise Broken("not connected")
        self._watch.deadline, self._watch.on_acknowledged = deadline, self.on_acknowledged
        reply, self._tensors = session.handle(request, payload)
        return reply

    def receive(self, layout: Layout, target: Tensors, deadline: Deadline) -> None:
        session, tensors, self._tensors = self._session, self._tensors, None
        if session is None or tensors is None:
            raise Broken(_REPLACED)
        tensors.copy_to(target, False)
        session.finish()

    def borrow(self, layout: Layout, indices: Indices, deadline: Deadline) -> Tensors:
        tensors, self._tensors = self._tensors, None
        if tensors is None:
            raise Broken(_REPLACED)
        return tensors

    def share(self, layout: Layout | None, check_finite: bool) -> None:
        pass

    def shared_gradients(self) -> Tensors | None:
        return None

    def release_dropped(self, deadline: Deadline) -> bool:
        return False

    def drop(self) -> None:
        session, self._session, self._tensors = self._session, None, None
        if session is not None:
            session.close(dropped=True)

    def __del__(self) -> None:
        if self._session is not None:  # as a socket would close
            self._session.abandon()


class _Watch:
    """Tells a waiting session whether the current call was cancelled, and hears its news.

    It is apart from the channel so that the session does not keep a forgotten client alive.
    """

    deadline = Deadline()
    on_acknowledged: Callable[[int], None] | None = None

    def tell(self, news: Reply) -> None:
        if type(news) is protocol.Acknowledged and self.on_acknowledged is not None:
            tell, self.on_acknowledged = self.on_acknowledged, None
            tell(news.holding)

    def check(self) -> float:
        self.deadline.check_cancelled()
        return SLICE
