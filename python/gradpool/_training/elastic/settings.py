"""`Elastic`, the public description of an elastic job."""

import dataclasses
import os

from ..._base import checks, limits
from ..._base.wording import quoted
from ..._client.channels.failover import ServerAddresses
from ..._server.storage.bucket.store import checked_url, is_url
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
    wait. Once every rank has died or closed, the next to come begins a job from its `checkpoint`,
    or from its own `steps`.

    The optimizer's `rank` is not the launcher's $RANK: the job numbers its ranks anew each time
    that they change. A thread may have one elastic optimizer for each server.

    Args:
        server: The address of a `gradpool serve`, by default $GRADPOOL_SERVER. It only decides
            which ranks belong, holds one job at a time, and saves nothing of it.
        min_size: The constructor returns once there are this many ranks, and steps wait while there
            are fewer. A newcomer's does not halt a running job.
        checkpoint: A safetensors file, or a URL in a bucket, for all that a newcomer would take.
            Rank 0 saves it, or its successor. A job with no live rank resumes from it, with its
            hyperparameters. Ranks that share no disk resume from the newest of their files. A save
            that fails is logged and the job goes on, but the last one raises CheckpointError.
        checkpoint_every: The steps between saves, by default 100. The job also saves at its end.
        steps: How far this rank has come, if it has loaded a checkpoint of the program's own. Every
            rank may load one at every start, since a job that has come further wins.
        job: The job's name, by default $GRADPOOL_JOB. A server refuses any but the first.
        token, tls, insecure: As for a client of that server. The links between ranks are encrypted
            as that connection is.
        advertise: The "host:port" at which the other ranks reach this one, as behind NAT or a
            firewall. It listens on that port of every interface. The host "0.0.0.0" or the port 0
            keeps the default, which is the IP address by which it reaches the server, and any port.
            A newcomer and a rank on another machine first probe each other. If either fails, the
            newcomer raises ValueError within a few seconds, and the job is never held up.
        transport: Between the ranks, as for a `Group`.
        lost_after: The seconds of silence after which a rank or a link counts as lost.
        timeout: The seconds that a call may wait for slow ranks, for more ranks or for the server.
    """

    server: str | None = None
    _: dataclasses.KW_ONLY
    min_size: int = 1
    checkpoint: str | os.PathLike[str] | None = None
    checkpoint_every: int | None = None
    steps: int = 0
    job: str | None = None
    token: str | bytes | None = dataclasses.field(default=None, repr=False)
    tls: Tls = None
    insecure: bool = False
    advertise: str | None = None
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
        ServerAddresses.parse(server)
        if self.advertise is not None:
            Address.parse(self.advertise)
        Credentials.of(self.token, self.tls, self.insecure).warn_if_unverified(stacklevel=3)
        checkpoint, every = self.checkpoint, self.checkpoint_every
        if checkpoint is None and every is not None:
            raise ValueError("checkpoint_every= has no effect without checkpoint=")
        if checkpoint is not None:
            checkpoint = _checked_place(checkpoint)
            every = 100 if every is None else checks.integer("checkpoint_every", every, at_least=1)
        checked = {
            "server": server,
            "checkpoint": checkpoint,
            "checkpoint_every": every,
            "min_size": checks.integer("min_size", self.min_size, at_least=1, at_most=limits.RANKS),
            "steps": checks.integer("steps", self.steps),
            "job": checks.job_name(self.job) or None,
            "transport": check_transport(self.transport),
            "lost_after": checks.number("lost_after", self.lost_after, above=0, at_most=86400),
            "timeout": checks.seconds("timeout", self.timeout),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def _checked_place(checkpoint: object) -> str:
    """A URL, or a path that stays the same if the program changes its folder."""
    if not isinstance(checkpoint, str | os.PathLike) or not os.fspath(checkpoint):
        raise TypeError(f"checkpoint must be a path or a URL, not {quoted(checkpoint)}")
    if is_url(checkpoint):
        return checked_url(str(checkpoint))
    return os.path.realpath(os.path.expanduser(checkpoint))
