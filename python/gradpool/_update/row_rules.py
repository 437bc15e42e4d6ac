"""Which optimizers can step rows: those that leave a row alone when it has no gradient."""

from collections.abc import Iterable

from .. import optim
from .._base.wording import quoted
from .._tensors.layout import Layout
from .optimizers import Optimizer, OptimizerMap


def check_optimizer(optimizer: Optimizer, name: str) -> None:
    """Raises unless it can take rows of the tensor so named."""
    match optimizer:
        case optim.SGD(momentum=0, weight_decay=0) | optim.Adagrad(weight_decay=0):
            return
        case optim.SparseAdam():
            return
    raise ValueError(
        f"tensor {quoted(name)} has a sparse gradient, which {optimizer} cannot step; rows need "
        "SGD without momentum, Adagrad or SparseAdam, all without weight decay"
    )


def check_optimizers(optimizers: OptimizerMap, layout: Layout, tables: Iterable[int]) -> None:
    for index in tables:
        check_optimizer(optimizers[index], layout.names[index])
