"""`Elastic`, the public description of an elastic job."""

import dataclasses
import os

from ..._base import checks, limits
from ..._transport import Address, Credentials, Tls, check_transport


@dataclasses.dataclass(frozen=True)
class Elastic:
    """Makes a `DistributedOptimizer` elastic: any rank may die or leave, and others may join.

    With `batches()`, every batch counts exactly once. Without it, the survivors step on the
    gradients that they have. A newcomer is admitted between two steps, and takes the parameters,
    buffers, optimizer state, hyperparameters, `steps` and `carry` of the rank with the most steps.
    If its model, optimizer or `batches()` differ from the job's, it alone raises
    TensorMismatchError. A rank that was cut off comes back as a newcomer, or raises WorkerLostError
    if the job has finished. While the server is down, training goes on and changes of membership
    wait. Once every rank has died or closed, the next to come begins a job from its own `steps`.

    The optimizer's `rank` is not the launcher's $RANK: the job numbers its ranks anew each time
    that they change. A thread may have one elastic optimizer for each server.

    Args:
        server: The address of a `gradpool serve`, by default $GRADPOOL_SERVER. It only decides
            which ranks belong, holds one job at a time, and saves nothing of it.
        min_size: The constructor returns once there are this many ranks, and steps wait while there
            are fewer. A newcomer's does not halt a running job.
        steps: How far this rank has come, if it has loaded a checkpoint. Every rank may load one at
            every start, since a job that has come further wins.
        job: The job's name, by default $GRADPOOL_JOB. A server refuses any but the first.
        token, tls, insecure: As for a client of that server. The links between ranks are encrypted
            as that connection is.
        transport: Between the ranks, as for a `Group`. They connect at the IP address by which each
            reaches the server, on ports that the system chooses.
        lost_after: The seconds of silence after which a rank or a link counts as lost.
        timeout: The seconds that a call may wait for slow ranks, for more ranks or for the server.
    """

    server: str | None = None
    _: dataclasses.KW_ONLY
    min_size: int = 1
    steps: int = 0
    job: str | None = None
    token: str | bytes | None = dataclasses.field(default=None, repr=False)
    tls: Tls = None
    insecure: bool = False
    transport: str = "auto"
    lost_after: float = 10.0
    timeout: float = 1800.0

    def __post_init__(self) -> None:
        server = os.environ.get("GRADPOOL_SERVER") or None if self.server is None else self.server
        if server is None:
            raise ValueError(
                "an elastic job needs a server: pass the address of a `gradpool serve`, set "
                "$GRADPOOL_SERVER, or start the script with `gradpool run --elastic`"
            )
        Address.parse(server)
        Credentials.of(self.token, self.tls, self.insecure).warn_if_unverified(stacklevel=3)
        checked = {
            "server": server,
            "min_size": checks.integer("min_size", self.min_size, at_least=1, at_most=limits.RANKS),
            "steps": checks.integer("steps", self.steps),
            "job": checks.job_name(self.job) or None,
            "transport": check_transport(self.transport),
            "lost_after": checks.number("lost_after", self.lost_after, above=0, at_most=86400),
            "timeout": checks.seconds("timeout", self.timeout),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
