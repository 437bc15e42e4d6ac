"""How a worker comes to its server, and what it needs of the server's settings."""

from typing import Any

from ..._client.client import ParameterServerClient, core_of, id_in_token
from ..._client.core import ClientCore
from ..._client.remote_model import RemoteModel, ServerOrClient
from ..._client.user_warnings import warn
from ..._protocol.messages import Claimed, ClaimId
from ..._protocol.settings import Settings
from ..._tensors.compression import SparseLoCo
from ..._transport import Deadline
from ...errors import AuthenticationError
from .enrolment import Enrolment

_NETWORK = ("token", "tls", "insecure", "transport")
_CONNECTION = (*_NETWORK, "timeout", "connect_timeout")


def connect(
    server: ServerOrClient,
    worker_id: int | None,
    preferred_id: int | None,
    enrolment: Enrolment,
    fragments: int,
    options: dict[str, Any],
) -> RemoteModel:
    """Connects, under a free id if none is given. `options` are the client's that the user gave."""
    servers = server if isinstance(server, list | tuple) else [server]
    by_address = any(isinstance(each, str) for each in servers)
    connection = {name: options[name] for name in _CONNECTION if name in options}
    sharded = len(servers) > 1
    claimed = worker_id is None and not isinstance(server, ParameterServerClient)
    if fragments > 1 and sharded:
        raise ValueError(
            "fragments cannot be used with shards, which might differ on whose turn it is"
        )

    def check(settings: Settings) -> None:
        _check(settings, fragments, sharded)

    def visit_then_arrive(core: ClientCore, scope: Deadline | None) -> None:
        # Without an id, so that a worker that is refused takes nobody's, and holds up no round.
        core.connect(scope, visiting=True)
        check(core.settings)
        assert not isinstance(server, ParameterServerClient)
        is_restricted = id_in_token(server, options.get("token")) is not None
        if is_restricted and core.settings.optimizer is None:  # now, not at the first sync
            sparse = isinstance(options.get("compression"), SparseLoCo)
            flags = "--lr 2" if sparse else "--lr 0.7 --momentum 0.9 --nesterov"
            raise AuthenticationError(
                "a worker's token cannot bring an outer optimizer; start the server with one, "
                f"such as --optimizer sgd {flags}"
            )
        enrolment.apply(core)
        node = core.ask(ClaimId(preferred_id), Claimed).node if worker_id is None else worker_id
        enrolment.arrival = core.arrive(int(node))

    if isinstance(server, ParameterServerClient):
        sharded = core_of(server).sharded
        if connection:
            raise ValueError(
                f"{next(iter(connection))}= has no effect beside a ready client; give it to the "
                "client"
            )
        if worker_id is None and (worker_id := core_of(server).options.node) is None:
            raise ValueError("the client has no worker_id; give it one, or pass the address")
    elif not by_address and (unused := [name for name in _NETWORK if name in options]):
        raise ValueError(f"{unused[0]}= has no effect on a server in this process; leave it out")
    if by_address and fragments > 1:  # shared memory would hold a whole model, for no gain in speed
        options = {"transport": "tcp"} | options
    node = 0 if worker_id is None else worker_id  # which `arrive` replaces
    remote = RemoteModel.connect(
        server, node, check=check, connect_with=visit_then_arrive, **options
    )
    core = remote.core
    if isinstance(server, ParameterServerClient):
        remote.retrying(lambda: enrolment.apply(core))
    remote.enrol = lambda: enrolment.renew(core, claimed)
    return remote


def _check(settings: Settings, fragments: int, sharded: bool) -> None:
    if sharded and settings.has_no_quorum:
        raise ValueError(
            "DiLoCo averages its workers, which shards can do only if they know how many there "
            "are; start each with --workers N (num_nodes=N)"
        )
    if settings.repeats:
        raise ValueError(
            "DiLoCo cannot use a server with repeats=True, where a sync would return a model that "
            "lacks this worker's steps; start the server without it"
        )
    everyone = settings.has_no_quorum or settings.quorum in (None, settings.num_nodes)
    if fragments > 1 and not everyone:
        raise ValueError(
            "fragments need a quorum of every member, since all must take the same turns; start "
            "the server without --quorum (expected_updates_per_round)"
        )


def warn_of_no_averaging(workers: int) -> None:
    warn(
        f"this server averages nothing: its quorum is 1, so each push of its {workers} workers is "
        "an outer step of its own; start it without --quorum (expected_updates_per_round)"
    )
