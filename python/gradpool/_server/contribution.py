"""What one node gives to a round."""

import dataclasses

from .._native import Tensors
from .._protocol.messages import PushId
from .._protocol.settings import Settings, Staleness
from .._update.optimizers import OptimizerMap
from ..errors import StaleUpdateError
from .staging import Staged

KINDS = {False: "gradient", True: "parameter"}


@dataclasses.dataclass(slots=True, eq=False)
class Contribution:
    node: int
    parameters: bool  # or else gradients
    tensors: Tensors | None  # None once they are part of the running sum
    weight: float | None = None  # None is the node's own
    base: int | None = None
    groups: OptimizerMap | None = None
    staleness: Staleness | None = None
    mark: PushId | None = None

    # Tensors that are `borrowed` are their sender's again once its call returns, so a contribution
    # still pending then moves into `staged`.
    borrowed: bool = True
    staged: Staged | None = None

    # Filled in on acceptance.
    share: float = 1.0
    damping: float = 1.0
    indices: list[int] | None = None

    def weigh(self, settings: Settings, version: int, node_weight: float) -> int:
        """Sets the share and the damping, and returns the staleness at `version`."""
        limit, factor = settings.staleness.limit, settings.staleness.factor
        if self.base is None and limit is not None:
            raise StaleUpdateError(
                f"worker {self.node} gave no base version, which a server with a staleness limit "
                "needs; pull first, or pass base_version="
            )
        if self.staleness is not None:
            factor = self.staleness.factor
            if self.staleness.limit is not None and (limit is None or self.staleness.limit < limit):
                limit = self.staleness.limit
        staleness = 0 if self.base is None else version - self.base
        if staleness < 0 or (limit is not None and staleness > limit):
            fault = (
                "is in the future" if staleness < 0 else f"is past the staleness limit of {limit}"
            )
            raise StaleUpdateError(
                f"worker {self.node} computed on version {self.base}, which {fault}: the server is "
                f"at version {version}; pull, then go on"
            )
        self.damping = factor**staleness
        if self.parameters and settings.strategy._kind == "arithmetic":
            self.share = 1.0
        else:
            self.share = node_weight if self.weight is None else self.weight
        return staleness

    def keep(self, check: bool = False) -> int | None:
        """Copies borrowed tensors into `staged`. With `check`, returns the first non-finite."""
        assert self.tensors is not None and self.staged is not None
        refused = self.tensors.copy_to(self.staged.tensors, check)
        self.tensors, self.borrowed = self.staged.tensors, False
        return refused

    def let_go(self) -> None:
        """Frees summed tensors now, though their sender may wait long for the round."""
        self.tensors, self.borrowed = None, False
        if self.staged is not None:
            self.staged.release()


def wording(parameters: bool, node: int | None) -> str:
    """How errors name a tensor of a contribution."""
    return f"{KINDS[parameters]} {{}} from worker {node}"
