"""A parameter server and gradient synchronisation library with a native core."""

from . import _runtime, optim
from ._collective import Group, GroupStats
from ._runtime import set_num_threads, simd_level
from ._step import average
from .errors import (
    AlreadyInitializedError,
    AuthenticationError,
    CheckpointError,
    DuplicateUpdateError,
    GradpoolError,
    NonFiniteError,
    NotInitializedError,
    ProtocolError,
    ServerRestartedError,
    ServerUnavailableError,
    StaleUpdateError,
    TensorMismatchError,
    TimeoutError,
    WorkerLostError,
)

__all__ = [
    "AlreadyInitializedError",
    "AuthenticationError",
    "CheckpointError",
    "DuplicateUpdateError",
    "GradpoolError",
    "Group",
    "GroupStats",
    "NonFiniteError",
    "NotInitializedError",
    "ProtocolError",
    "ServerRestartedError",
    "ServerUnavailableError",
    "StaleUpdateError",
    "TensorMismatchError",
    "TimeoutError",
    "WorkerLostError",
    "average",
    "optim",
    "set_num_threads",
    "simd_level",
]

_runtime.read_environment()
