"""A model's shards as Ray actors. Ray places and restarts them; tensors never pass through it."""

import contextlib
import dataclasses
import errno
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Collection, Sequence
from typing import Any

from . import errors
from ._base import checks, runtime
from ._base.closing import Closing
from ._base.extras import needs
from ._base.wording import listed
from ._client.shards.shard_checks import check_shardable
from ._server import keeping
from ._server.net.endpoint import Endpoint
from ._server.parameter_server import ParameterServer, coordinator_of
from ._server.storage import checkpoint
from ._server.storage.bucket.store import checked_url, is_url
from ._server.storage.claim import InUseError
from ._transport import Address, Credentials

with needs("ray", "gradpool.ray"):
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

__all__ = ["Deployment", "serve"]

_log = logging.getLogger("gradpool.ray")

_CHECKPOINT_EVERY = 100  # without a journal
_ANSWER_SECONDS = 600.0  # for a shard to be scheduled and load its checkpoint, or to save it
# How long a shard waits for a dying process to let go of its port and its checkpoint. After a
# restart, that is long enough for an NFS server to give up on the locks of a host that has died.
_FIRST_START_SECONDS = 5.0
_RESTART_SECONDS = 300.0
# Above the ports of Ray's workers and below those that the kernel hands out, so that nothing
# takes a shard's port by chance while it restarts.
_PORTS = range(20_000, 30_000)
# A shard reserves no CPU, or the workers of a small cluster could never all run at once. But Ray
# places an actor that asks for nothing at random, whatever its affinity.
_RESOURCES: dict[str, Any] = {"num_cpus": 0, "memory": 1 << 20}

# Ray ends an actor when its last handle is collected, but shards should serve until closed.
_open: set["Deployment"] = set()


class Deployment(Closing):
    """What `serve` returns. Give a client its `addresses` and its `token`."""

    def __init__(self, actors: Sequence[Any], token: str | None) -> None:
        self._actors = list(actors)
        self.token = token
        self.addresses: list[str] = []
        try:
            self.locate()
        except BaseException:
            self._end()
            raise
        _open.add(self)

    def locate(self) -> list[str]:
        """Waits until every shard serves, then updates and returns `addresses`.

        An address changes only when a shard's node dies, and Ray moves it to another.
        """
        if not self._actors:
            raise checks.ClosedError("the shards are closed")
        self.addresses = _answers([actor.address.remote() for actor in self._actors])
        return self.addresses

    def close(self) -> None:
        """Stops serving, saves the checkpoints if there are any, and ends the actors."""
        try:
            if ray.is_initialized():
                _answers([actor.close.remote() for actor in self._actors])
        finally:
            self._end()

    def _end(self) -> None:
        actors, self._actors = self._actors, []
        _open.discard(self)
        if ray.is_initialized():
            for actor in actors:
                ray.kill(actor)

    def __repr__(self) -> str:
        return f"<Deployment at {', '.join(self.addresses)}{'' if self._actors else ', closed'}>"


def serve(
    shards: int = 1,
    *,
    token: str | None = None,
    tls: bool | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    journal: bool | None = None,
    deny_workers: Collection[int] = (),
    **settings: Any,
) -> Deployment:
    """Starts shards over the cluster's nodes, and returns once all of them listen.

    Ray restarts a shard that dies, from its checkpoint, and at the same address if its node lives.

    Args:
        shards: How many servers the model is spread over.
        token: $GRADPOOL_TOKEN by default. Without one, a cluster of one node needs none, since
            the shards bind loopback, and for a larger cluster one is generated.
        tls: False keeps the token, and drops the encryption that it brings. The default follows
            this process's $GRADPOOL_TLS. Clients must say the same.
        checkpoint_dir: Where the shards keep their work, and resume from if they have before.
            Every node should see it, as they do an s3://, gs:// or az:// URL if they have the
            credentials. A shard that was killed then takes 10 s to be sure of that. Without it, a
            shard that dies comes back empty.
        checkpoint_every: Also save at each multiple of this many versions; 100 without a journal.
        journal: With `checkpoint_dir` each shard keeps a journal, so that one that dies loses
            nothing, and its clients notice only a pause. False leaves only the periodic saves.
        deny_workers: Ids whose tokens from `derive_token` are refused. No round waits for them.
        settings: The arguments of `gp.ParameterServer`. They override the saved ones.
    """
    shards = checks.integer("shards", shards, at_least=1, at_most=len(_PORTS))
    checked = coordinator_of(ParameterServer(**settings)).settings
    if shards > 1:
        check_shardable(checked)
    denied = [checked.check_node(each, "a denied worker") for each in deny_workers]
    if checkpoint_every is not None and checkpoint_dir is None:
        raise ValueError("checkpoint_every needs checkpoint_dir=, where to save")
    if journal is not None and checks.flag("journal", journal) and checkpoint_dir is None:
        raise ValueError("journal=True needs checkpoint_dir=, where to keep it")
    every = _CHECKPOINT_EVERY if journal is False else None
    if checkpoint_every is not None:
        every = checks.integer("checkpoint_every", checkpoint_every, at_least=1)
    keeping.check_options(checkpoint_dir, journal)
    directory = None if checkpoint_dir is None else checkpoint.resolve(checkpoint_dir)
    if is_url(checkpoint_dir):
        directory = checked_url(str(checkpoint_dir))
    credentials = Credentials.of(token, None if tls is None else checks.flag("tls", tls))
    token = os.fsdecode(credentials.token) or None

    if not ray.is_initialized():
        ray.init()  # as Ray's own calls do
    alive = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    public = len(alive) > 1
    if public and token is None:
        token = secrets.token_urlsafe(32)
    # Decided here, whatever the variables of the shards' own nodes say.
    credentials = dataclasses.replace(credentials, token=os.fsencode(token or ""))

    places = _places(alive, shards)
    free_port = ray.remote(**_RESOURCES)(_free_port)
    ports = _answers(
        [
            free_port.options(scheduling_strategy=place).remote(_PORTS[index::shards])
            for index, place in enumerate(places)
        ]
    )
    shard = ray.remote(**_RESOURCES, max_restarts=-1, max_task_retries=-1)(_ShardActor)
    actors = [
        shard.options(scheduling_strategy=place).remote(
            _Plan(
                index,
                shards,
                public,
                port,
                credentials,
                denied,
                directory,
                every,
                journal,
                settings,
            )
        )
        for index, (place, port) in enumerate(zip(places, ports, strict=True))
    ]
    return Deployment(actors, token)


def _places(nodes: list[dict[str, Any]], shards: int) -> list[NodeAffinitySchedulingStrategy]:
    """The nodes in turn, in an order that a later run repeats. A node without CPUs is spared."""
    nodes = [node for node in nodes if node["Resources"].get("CPU")] or nodes
    ids = [node["NodeID"] for node in sorted(nodes, key=lambda node: node["NodeManagerAddress"])]
    return [NodeAffinitySchedulingStrategy(ids[i % len(ids)], soft=True) for i in range(shards)]


def _answers(calls: list[Any]) -> list[Any]:
    """Each shard's result. A failure is raised as its own class, once all have answered."""
    _, late = ray.wait(calls, num_returns=len(calls), timeout=_ANSWER_SECONDS)
    if late:
        silent = listed(map(calls.index, late))
        raise errors.TimeoutError(f"no answer from shard {silent} within {_ANSWER_SECONDS:g} s")
    try:
        return ray.get(calls)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None


def _free_port(candidates: range) -> int:
    for port in secrets.SystemRandom().sample(candidates, len(candidates)):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))  # never listens
            return port
    raise OSError(errno.EADDRINUSE, f"no free port from {_PORTS.start} to {_PORTS[-1]}")


@dataclasses.dataclass(frozen=True)
class _Plan:
    """All that a shard needs to start. Ray gives it the same again at each restart."""

    index: int
    count: int
    public: bool
    port: int
    credentials: Credentials
    denied: list[int]
    directory: str | None
    every: int | None
    journal: bool | None
    settings: dict[str, Any]


class _ShardActor:
    """The actor. It serves from its constructor, the only call that Ray repeats on a restart."""

    def __init__(self, plan: _Plan) -> None:
        self._endpoint: Endpoint | Exception
        try:
            if os.environ.get("OMP_NUM_THREADS") == "1":  # Ray's, for an actor that reserves no CPU
                runtime.lift_openmp_limit()
            self._endpoint = _start(plan)
        except Exception as error:  # kept for the caller, whom Ray would only tell that it died
            _log.error("shard %d cannot start: %s", plan.index, error)
            self._endpoint = error
        else:
            self._closing = False
            threading.Thread(target=self._die_with_the_journal, daemon=True).start()

    def _die_with_the_journal(self) -> None:
        """An endpoint stops by itself if its journal cannot be synced. Ray then restarts us."""
        if self._started().wait() and not self._closing:
            os._exit(1)

    def address(self) -> str:
        return self._started().address

    def close(self) -> None:
        self._closing = True
        self._started().close()

    def _started(self) -> Endpoint:
        if isinstance(self._endpoint, Exception):
            raise self._endpoint
        return self._endpoint


def _load(plan: _Plan) -> tuple[ParameterServer, keeping.Keeper | None]:
    """The shard's server, resumed if it has saved before, and the schedule of its saves."""
    if plan.directory is None:
        return ParameterServer(**plan.settings), None
    if is_url(plan.directory):
        path = f"{plan.directory}/shard-{plan.index}"
    else:
        os.makedirs(plan.directory, exist_ok=True)
        path = checkpoint.resolve(os.path.join(plan.directory, f"shard-{plan.index}.safetensors"))
    if keeping.is_saved(path):
        server = ParameterServer.load(path, **plan.settings)
        model = coordinator_of(server).state.model
        shard = None if model is None else model.shard
        index, count = (0, 1) if shard is None else (shard.index, shard.count)
        if model is not None and (index, count) != (plan.index, plan.count):
            raise ValueError(
                f"checkpoint {path!r} is shard {index} of {count}, not {plan.index} of "
                f"{plan.count}; resume with the same number of shards"
            )
    else:
        server = ParameterServer(**plan.settings)
    return server, keeping.keeper_for(server, path, plan.every, plan.journal, first=0)


def _start(plan: _Plan) -> Endpoint:
    node_ip = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    address = Address(node_ip if plan.public else "127.0.0.1", plan.port)
    restarted = ray.get_runtime_context().was_current_actor_reconstructed
    end = time.monotonic() + (_RESTART_SECONDS if restarted else _FIRST_START_SECONDS)
    while True:
        server, schedule = _load(plan)  # each time, since the dying process may yet have saved
        try:
            return Endpoint(server, address, plan.credentials, False, schedule, plan.denied)
        except (OSError, InUseError) as error:
            busy = not isinstance(error, OSError) or error.errno == errno.EADDRINUSE
            if not busy or time.monotonic() > end:
                raise
        time.sleep(0.5)
