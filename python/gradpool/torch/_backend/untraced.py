"""Hides the backend from `torch.compile`, which cannot see inside Gloo's C++ either."""

import inspect
from typing import TypeVar

from torch._C._dynamo import eval_frame

_Class = TypeVar("_Class", bound=type)


# mypy: disable-error-code="attr-defined"
def untraced(cls: _Class) -> _Class:
    """Keeps Dynamo out of a class's methods, and out of all that they call.

    `torch.compiler.disable` would slow each call, and import Dynamo, which takes seconds.
    """
    skip = eval_frame._FrameAction.SKIP
    for method in filter(inspect.isfunction, vars(cls).values()):
        eval_frame.set_code_exec_strategy(
            method.__code__, eval_frame._FrameExecStrategy(skip, skip)
        )
        method._torchdynamo_disable = True  # nor is it inlined into a caller that is traced
    return cls
