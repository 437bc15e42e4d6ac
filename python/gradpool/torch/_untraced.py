"""Hides code from `torch.compile` at no cost to its calls."""

import inspect
from collections.abc import Callable
from typing import TypeVar

from torch._C._dynamo import eval_frame

_Code = TypeVar("_Code", bound=Callable[..., object])


# mypy: disable-error-code="attr-defined"
def untraced(code: _Code) -> _Code:
    """Keeps Dynamo out of a function or of a class's methods, and out of all that they call.

    `torch.compiler.disable` would slow each call, and import Dynamo, which takes seconds.
    """
    skip = eval_frame._FrameAction.SKIP
    for each in filter(inspect.isfunction, [code, *vars(code).values()]):
        eval_frame.set_code_exec_strategy(each.__code__, eval_frame._FrameExecStrategy(skip, skip))
        each._torchdynamo_disable = True  # nor is it inlined into a caller that is traced
    return code
