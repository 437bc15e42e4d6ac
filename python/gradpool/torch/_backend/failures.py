"""gradpool's errors as the backend raises them.

Programs written for Gloo catch RuntimeError, so each is a RuntimeError as well.
"""

from ... import errors


class RankLostError(errors.WorkerLostError, RuntimeError):
    """A rank died or left. `worker_ids` lists the ranks, as the process group numbers them."""


class RankMismatchError(errors.TensorMismatchError, RuntimeError):
    """Ranks made different calls, or passed tensors that differ."""


class RankTimeoutError(errors.TimeoutError, RuntimeError):
    """A rank was too slow."""


class RankRefusedError(errors.AuthenticationError, RuntimeError):
    """Ranks differ in $GRADPOOL_TOKEN or $GRADPOOL_TLS."""


class UnusableArgumentError(ValueError, RuntimeError):
    """A call's arguments cannot be right, whatever the other ranks passed."""


def for_torch(error: BaseException, note: str = "") -> BaseException:
    """The error to raise in place of `error`. `note` is added to gradpool's own messages."""
    match error:
        case RuntimeError():
            return error
        case errors.WorkerLostError():
            return RankLostError(f"{error}{note}", error.worker_ids)
        case errors.TensorMismatchError():
            return RankMismatchError(f"{error}{note}")
        case errors.AuthenticationError():
            return RankRefusedError(f"{error}{note}")
        case errors.TimeoutError():
            return RankTimeoutError(f"{error}{note}; a longer timeout allows for slow ranks")
    return error
