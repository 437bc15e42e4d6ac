"""A checkpoint, opened only for the model in it."""

import dataclasses
import warnings

from .._protocol.settings import Settings
from .._protocol.strategy import AveragingStrategy
from .._server.parameter_server import ParameterServer, coordinator_of, resume


def saved_server(path: str) -> ParameterServer:
    """The server that a checkpoint and its journal hold. Raises if it has no model."""
    with warnings.catch_warnings(action="ignore"):  # about settings, none of which will be used
        server = resume(ParameterServer(), path, _without_custom_rule)
    if coordinator_of(server).state.model is None:
        raise ValueError(f"the server that saved {path!r} had no model yet")
    return server


def _without_custom_rule(saved: Settings) -> Settings:
    """A custom rule is not saved, and reading the model needs none."""
    if saved.averaging.kind != "custom":
        return saved
    return dataclasses.replace(saved, strategy=AveragingStrategy.weighted())
