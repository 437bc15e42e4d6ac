"""A parameter server and gradient synchronisation library with a native core."""

import typing as _typing

from . import optim
from ._base import runtime as _runtime
from ._base.runtime import set_num_threads, simd_level
from ._client.aio import AsyncParameterServerClient
from ._client.client import ParameterServerClient
from ._collective import Group, GroupStats
from ._protocol.settings import Staleness
from ._protocol.stats import ParameterServerStats
from ._protocol.strategy import AveragingStrategy
from ._server.net.endpoint import serve
from ._server.parameter_server import ParameterServer
from ._tensors.compression import SparseLoCo, TopK
from ._tensors.rows import Rows
from ._tensors.snapshot import Snapshot
from ._training.async_sgd import AsyncSGD, AsyncSGDConfig
from ._training.distributed import DistributedOptimizer
from ._training.elastic.settings import Elastic
from ._training.local_server import LocalParameterServer
from ._training.strategies.choice import GradientSyncStrategy
from ._transport.tokens import derive_token
from ._update.average import average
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
    "AsyncParameterServerClient",
    "AsyncSGD",
    "AsyncSGDConfig",
    "AuthenticationError",
    "AveragingStrategy",
    "CheckpointError",
    "DistributedOptimizer",
    "DuplicateUpdateError",
    "Elastic",
    "GradientSyncStrategy",
    "GradpoolError",
    "Group",
    "GroupStats",
    "LocalParameterServer",
    "NonFiniteError",
    "NotInitializedError",
    "ParameterServer",
    "ParameterServerClient",
    "ParameterServerStats",
    "ProtocolError",
    "Rows",
    "ServerRestartedError",
    "ServerUnavailableError",
    "Snapshot",
    "SparseLoCo",
    "StaleUpdateError",
    "Staleness",
    "TensorMismatchError",
    "TimeoutError",
    "TopK",
    "WorkerLostError",
    "average",
    "derive_token",
    "optim",
    "serve",
    "set_num_threads",
    "simd_level",
]

if not _typing.TYPE_CHECKING:  # where it would make every misspelt name pass

    def __getattr__(name: str) -> _typing.NoReturn:
        extras = ("flower", "huggingface", "lightning", "ray", "torch")
        hint = f"; add `import gradpool.{name}`" if name in extras else ""
        raise AttributeError(f"module 'gradpool' has no attribute {name!r}{hint}")


_runtime.read_environment()
