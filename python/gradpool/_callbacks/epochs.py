"""What both trainers need in order to pass through the epochs that a worker has missed."""

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator
from typing import Any

_log = logging.getLogger("gradpool.training")


def is_users(hook: Callable[..., Any]) -> bool:
    """Whether a hook is the program's own. Most of a trainer's only show or save its progress."""
    package = (getattr(hook, "__module__", None) or "").partition(".")[0]
    return package not in ("gradpool", "lightning", "transformers")


@contextlib.contextmanager
def ending_missed_epoch(hook: Callable[..., Any], epoch: int) -> Iterator[None]:
    """Many hooks sum up an epoch's batches, and fail where there were none."""
    try:
        yield
    except Exception as error:
        name = getattr(hook, "__qualname__", hook)
        _log.warning("%s raised for epoch %d, which this worker missed: %r", name, epoch, error)


def say_job_has_ended(steps: int) -> None:
    _log.warning(
        "the server's job has already ended, at step %d, so this worker trains nothing and takes "
        "that job's model; start a new server to train again",
        steps,
    )


def check_plateau(scheduler: Any, missed: int) -> None:
    """Raises if a scheduler that follows a metric may have acted in the missed updates."""
    if missed > getattr(scheduler, "patience", 0):
        raise cannot_follow(f"its {type(scheduler).__name__} has not seen the job's metrics")


def cannot_follow(reason: str) -> ValueError:
    return ValueError(
        f"this worker cannot skip to the job's position, since {reason}; resume it from a recent "
        "checkpoint of another worker, or compute such settings from the trainer's global_step"
    )


@contextlib.contextmanager
def skipping_ahead() -> Iterator[None]:
    """Silences torch's warning about a scheduler that is stepped before its optimizer."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step|Seems like `optim")
        yield
