"""A `DataLoader` whose rows gradpool chooses."""

import functools
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

_CHOOSE_ROWS = ("sampler", "batch_sampler", "shuffle", "drop_last")


def length_of(dataset: object) -> int:
    """Raises unless the data set's rows can be shared out by number."""
    if isinstance(dataset, IterableDataset):
        raise ValueError(
            "an IterableDataset cannot be shared out, since a rank could not read the rows of one "
            "that died, nor begin where the job is; use a Dataset with __len__ and __getitem__"
        )
    if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
        raise TypeError(
            f"the data set must have __len__ and __getitem__, unlike a {type(dataset).__name__}"
        )
    return len(dataset)


def data_loader(
    dataset: Any, batches: Iterable[list[int]], options: Mapping[str, Any]
) -> DataLoader[Any]:
    """`options` are the user's."""
    for name in _CHOOSE_ROWS:
        if name in options:
            raise ValueError(f"{name}= cannot be given, since gradpool chooses each batch's rows")
    if not options.get("in_order", True):
        raise ValueError("in_order=False cannot be given, since each batch has its own turn")
    start = functools.partial(_start_worker, options.get("worker_init_fn"))
    return DataLoader(dataset, batch_sampler=batches, **{**options, "worker_init_fn": start})


def _start_worker(users_own: Callable[[int], None] | None, number: int) -> None:
    """Makes a worker end with its rank.

    By itself, a killed rank's worker waits for ever to write a batch that is too long for its pipe.
    """

    def end_with_rank() -> None:
        rank = multiprocessing.parent_process()
        assert rank is not None
        rank.join()
        os._exit(1)

    threading.Thread(target=end_with_rank, name="gradpool-loader", daemon=True).start()
    if users_own is not None:
        users_own(number)
