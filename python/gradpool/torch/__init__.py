"""gradpool for PyTorch: an optimizer wrapper, DiLoCo, remote embeddings, and a hook for DDP."""

from .._base.extras import needs as _needs

with _needs("torch", "gradpool.torch"):
    from . import _backend, _mkl
    from ._diloco import DiLoCo
    from ._hook import all_reduce_hook
    from ._module import load_parameters
    from ._optimizer import DistributedOptimizer
    from ._remote_embedding import RemoteEmbedding, RemoteEmbeddingBag, RemoteEmbeddings
    from ._remote_optimizer import RemoteOptimizer

_backend.register()
_mkl.choose_kernels()

__all__ = [
    "DiLoCo",
    "DistributedOptimizer",
    "RemoteEmbedding",
    "RemoteEmbeddingBag",
    "RemoteEmbeddings",
    "RemoteOptimizer",
    "all_reduce_hook",
    "load_parameters",
]
