"""What a connection gets from a server that may not be the one that serves."""

import math

from ..._protocol import messages as protocol
from ..._transport import Broken, Connection, Deadline
from ..coordinator import Coordinator
from ..report import report
from . import roles

_LOOK_SECONDS = 0.25
_NEWS = protocol.StillWaiting(
    "nothing is served yet: it is a standby. To reach the server that it follows, give both "
    "addresses, joined by |"
)


def announce(connection: Connection, coordinator: Coordinator) -> None:
    """Answers `AwaitServing`, once this server serves, and has confirmed that with its store."""

    def tell(news: protocol.Reply) -> None:
        connection.send(protocol.encode(news), None)

    while (following := coordinator.following) is not None:
        tell(protocol.AwaitingStore() if following.awaits_store() else protocol.Serving(None))
        _await_takeover(connection, coordinator, protocol.STANDBY_TICK_SECONDS)
    coordinator.runner.sync(lambda: tell(protocol.AwaitingStore()))
    tell(protocol.Serving(coordinator.term, coordinator.run))


def hold(connection: Connection, coordinator: Coordinator, opening: object) -> None:
    """Keeps a connection waiting until the takeover. A new observer can have `stats` meanwhile."""
    following = coordinator.following
    if not isinstance(opening, protocol.Hello):
        return _await_takeover(connection, coordinator)
    visits = opening.node is None and opening.run is None
    if visits and following is not None:
        run = following.followed()[0]
        reply: protocol.Reply = protocol.Welcome(run, coordinator.settings.plain(), 0, 0)
        while True:
            connection.send(protocol.encode(reply), None)
            request = protocol.decode_request(connection.receive(None))
            connection.skip_payload(None)
            if isinstance(request, protocol.Goodbye):
                reply = protocol.Done()
            elif isinstance(request, protocol.GetStats) and not coordinator.serving.is_set():
                if (claims := connection.principal.claims) is not None:
                    roles.check_role(claims, request, roles.Role.OBSERVER)
                reply = protocol.Stats(report(coordinator))
            else:
                break
    if not coordinator.serving.is_set():
        connection.send(protocol.encode(_NEWS), None)
    _await_takeover(connection, coordinator)
    if visits:
        raise Broken("the standby has taken over")  # so the client asks again, in a real session


def _await_takeover(
    connection: Connection, coordinator: Coordinator, seconds: float = math.inf
) -> None:
    limit = Deadline(seconds)
    while limit.remaining() and not coordinator.serving.wait(_LOOK_SECONDS):
        if connection.readable():
            raise Broken("the client hung up while it waited")
