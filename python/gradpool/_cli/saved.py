"""A checkpoint, opened only for the model in it."""

from .._server.parameter_server import ParameterServer, coordinator_of, load_to_read


def saved_server(path: str) -> ParameterServer:
    """The server that a checkpoint and its journal hold. Raises if it has no model."""
    server = load_to_read(path)
    if coordinator_of(server).state.model is None:
        raise ValueError(f"the server that saved {path!r} had no model yet")
    return server
