"""gradpool for PyTorch: an optimizer wrapper, DiLoCo, remote embeddings, and a hook for DDP."""

from .._base.extras import needs as _needs

with _needs("torch", "gradpool.torch"):
    from . import _backend
    from ._diloco import DiLoCo
    from ._hook import all_reduce_hook
    from ._model.module import load_parameters
    from ._optimizer.distributed import DistributedOptimizer
    from ._tables.embedding import RemoteEmbedding, RemoteEmbeddingBag, RemoteEmbeddings
    from ._tables.optimizer import RemoteOptimizer
    from ._wrapping import mkl as _mkl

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
