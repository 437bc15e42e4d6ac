"""Where a client keeps its worker's timings and report."""

import dataclasses

from .._protocol.pulse import Meter


@dataclasses.dataclass(slots=True)
class Meters:
    """Shared by a client's parts, so that a wrapper can put in its own.

    Attributes:
        calls: Counts each call as transfer, less what the servers say was a wait.
        told: The one that the servers hear of. It is another if the calls run beside the training.
        servers: How many shards wait side by side.
        waited: How long they have held the call in progress, added up.
    """

    calls: Meter = dataclasses.field(default_factory=Meter)
    told: Meter = dataclasses.field(init=False)
    servers: int = 1
    waited: float = 0.0

    def __post_init__(self) -> None:
        self.told = self.calls
