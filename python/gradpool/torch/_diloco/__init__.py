"""DiLoCo (Douillard and others, 2023 and 2025): many local steps, then an outer step on their mean.

`DiLoCo` is the optimizer that users see. On a worker's first rank it drives a `Syncer`, which keeps
the `Anchors` and decides by a `SyncSchedule` when one of the `Fragments` is due. That fragment's
push and pull are a `Flight`, on another thread. `HostRanks` hands the results to the other ranks.
`Trained` keeps out of the drift whatever was swapped into the module, and a `ServerView` knows
which of the server's versions the anchors are.
"""

from .wrapper import DiLoCo

__all__ = ["DiLoCo"]
