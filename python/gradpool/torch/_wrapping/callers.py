"""Who has called a wrapper's `step`, for the callers in torch that do not say."""

import sys
from types import FrameType

_DEPTH = 14  # frames, which leaves room for schedulers and other wrappers in between


def callers() -> list[FrameType]:
    frames = [sys._getframe(1)]
    while len(frames) < _DEPTH and (caller := frames[-1].f_back) is not None:
        frames.append(caller)
    return frames[1:]  # without the one that holds this list, which would make a cycle
