"""The server that rank 0 runs for a job that was given none, and how the other ranks reach it."""

from typing import Any

from ..._collective import Communicator
from ..._server.net.endpoint import Endpoint
from ..._server.parameter_server import ParameterServer
from ..._transport import Address


def listen(server: ParameterServer, communicator: Communicator) -> Endpoint | None:
    """Serves on a free port, with the group's interface and credentials, if there are others."""
    if communicator.address is None or communicator.world_size == 1:
        return None
    address, settings = Address(communicator.address.host, 0), communicator.settings
    return Endpoint(server, address, settings.credentials, settings.insecure, None)


def address_of(announced: str, communicator: Communicator) -> str:
    """Rank 0's announced port, at the name by which this rank knows it, which TLS will verify."""
    assert communicator.address is not None
    return str(Address(communicator.address.host, Address.parse(announced).port))


def client_options(communicator: Communicator) -> dict[str, Any]:
    """The credentials and the transport with which another rank connects."""
    settings = communicator.settings
    near = communicator.hosts[communicator.rank] == communicator.hosts[0]
    return {
        "token": settings.credentials.token,
        "tls": settings.credentials.tls,
        "insecure": settings.insecure,
        "transport": settings.transport if near else "tcp",
    }
