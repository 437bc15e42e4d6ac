"""The errors gradpool raises. Each arrives as the same class on every transport."""

import builtins
from collections.abc import Iterable


class GradpoolError(Exception):
    """The base of every error but the plain `ValueError` and `TypeError` of a bad argument."""


class TensorMismatchError(GradpoolError, ValueError):
    """An unknown or missing name, a wrong shape or dtype, or ranks that disagree."""


class NonFiniteError(GradpoolError, ValueError):
    """A NaN or an infinity in a contribution."""


class NotInitializedError(GradpoolError):
    """The server has no model yet."""


class AlreadyInitializedError(GradpoolError):
    """The server already has a model."""


class DuplicateUpdateError(GradpoolError):
    """A node's second contribution to one round."""


class StaleUpdateError(GradpoolError):
    """A contribution computed on too old a version. Pull, then go on."""


class WorkerLostError(GradpoolError, ConnectionError):
    """A needed peer is gone. `worker_ids` lists the node ids or ranks."""

    def __init__(self, message: str = "", worker_ids: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.worker_ids = sorted(worker_ids)


class ServerUnavailableError(GradpoolError, ConnectionError):
    """No server answered within `connect_timeout`."""


class ServerRestartedError(GradpoolError, ConnectionError):
    """The server is a new run. The call was not applied; the client works on."""


class TimeoutError(GradpoolError, builtins.TimeoutError):
    """A deadline passed. A push that was accepted stays, so resume with a pull."""


class AuthenticationError(GradpoolError):
    """The two sides do not share a token, or TLS refused one of them."""


class ProtocolError(GradpoolError):
    """The peer sent something that is not this protocol, or is past its limits."""


class CheckpointError(GradpoolError):
    """A checkpoint is damaged, of a newer format, in the way, or cannot be written."""
