"""Every setting of the clients, in every mode: it has its effect, or a warning says it has none."""

import asyncio
import contextlib
import inspect
import warnings
from unittest import mock

import numpy as np
import pytest
import trustme

import gradpool as gp
from gradpool._transport.peer_socket import PeerSocket
from support import tls
from support.ranks import reserved_address
from support.servers import f32
from support.warned import warns

THIRD = np.full(4, 1 / 3, "f")
ROUNDED = THIRD.astype("f2").astype("f")


class Blocking:
    """An asyncio client behind the blocking one's interface."""

    def __init__(self, *arguments, **options):
        self.client = gp.AsyncParameterServerClient(*arguments, **options)
        try:
            asyncio.run(self.client.__aenter__())
        except BaseException:
            self.close()
            raise

    def __getattr__(self, name):
        member = getattr(self.client, name)
        if inspect.iscoroutinefunction(member):
            return lambda *arguments, **options: asyncio.run(member(*arguments, **options))
        return member


class Mode(contextlib.ExitStack):
    def __init__(self, name):
        super().__init__()
        self.local = "local" in name
        self.count = 2 if "shards" in name else 1
        self.make = Blocking if "asyncio" in name else gp.ParameterServerClient
        self.transport = "tcp" if "tcp" in name else "auto"

    def start(self, serve=None, **settings):
        servers = [
            gp.ParameterServer(**{"optimizer": gp.optim.SGD(1)} | settings)
            for _ in range(self.count)
        ]
        with gp.ParameterServerClient(servers) as client:
            client.initialize_parameters([np.zeros(4, "f")])
        self.targets = [
            each if self.local else self.enter_context(gp.serve(each, **serve or {})).address
            for each in servers
        ]

    def client(self, worker_id=0, **options):
        client = self.make(self.targets, worker_id, **{"transport": self.transport} | options)
        self.callback(client.close)
        return client


def no_effect(setting):
    return warns(f"{setting}.* has (no|little) effect")


def worker_id(mode):
    mode.start()
    client = mode.client(7)
    client.push_gradients([THIRD])
    assert [(w.worker_id, w.updates) for w in client.get_server_stats().workers] == [(7, 1)]


def token(mode):
    mode.start({"token": "right"})
    with no_effect("token") if mode.local else pytest.raises(gp.AuthenticationError):
        mode.client(token="wrong")


def tls_context(mode):
    served, _ = tls.contexts(trustme.CA())
    _, stranger = tls.contexts(trustme.CA())
    mode.start({"tls": served})
    with no_effect("tls") if mode.local else pytest.raises(gp.AuthenticationError):
        mode.client(tls=stranger)


def insecure(mode):
    mode.start({"insecure": True})
    with mock.patch("gradpool._transport.peer_socket.tcp_peer", return_value=PeerSocket(4321, 1)):
        with no_effect("insecure") if mode.local else contextlib.nullcontext():
            mode.client(insecure=True)
        if not mode.local:
            with pytest.raises(gp.AuthenticationError, match="another user"):
                mode.client()


def transport(mode):
    mode.start()
    for wanted in "shm", "tcp":
        with no_effect("transport") if mode.local else contextlib.nullcontext():
            assert mode.client(transport=wanted).transport == ("local" if mode.local else wanted)


def timeout(mode):
    mode.start()
    with pytest.raises(gp.TimeoutError, match=r"timeout of 0\.05 s"):
        mode.client(timeout=0.05).pull_parameters(min_version=1)


def connect_timeout(mode):
    mode.start()
    with reserved_address() as nobody, pytest.raises(gp.ServerUnavailableError):
        mode.targets[-1] = nobody
        mode.client(connect_timeout=0.05)


def compression(mode):
    mode.start()
    client = mode.client(compression="fp16")
    assert (client.push_pull([THIRD])["0"] == -ROUNDED).all()
    with no_effect("compression"):
        mode.client(compression="fp16").push_gradients([THIRD])  # a client for each push
    with no_effect("compression"):
        mode.client(1, compression="fp16").submit_update([THIRD])
    with no_effect("compression"):
        mode.client(None, compression="fp16")


def pull_compression(mode):
    mode.start()
    client = mode.client(pull_compression="fp16")
    for pulled in client.push_pull([-THIRD]), client.pull_parameters(["0"]), client.snapshot():
        assert (pulled["0"] == ROUNDED).all()


def buffers(mode):
    mode.start()
    with no_effect("buffers"):
        mode.client().initialize_parameters([THIRD], buffers=["0"])


def weight(mode):
    mode.start(num_nodes=2)
    first, second = mode.client(0), mode.client(1)
    first.push_gradients([f32(4, 4, 4, 4)], weight=3)
    assert set(second.push_pull({})["0"]) == {-3}
    first.submit_update([f32(1, 1, 1, 1)], weight=0)
    second.submit_update([f32(2, 2, 2, 2)])
    assert set(first.pull_parameters()["0"]) == {2}


def optimizer_staleness_and_base_version(mode):
    mode.start()
    client, eights = mode.client(), [f32(8, 8, 8, 8)]
    assert set(client.push_pull(eights, optimizer=gp.optim.SGD(0.5))["0"]) == {-4}
    late = {"staleness": gp.Staleness(factor=0.25), "base_version": 0}
    assert set(client.push_pull(eights, **late)["0"]) == {-6}
    assert set(
        client.push_pull(eights, staleness=gp.Staleness(exponent=1), base_version=1)["0"]
    ) == {-10}


def the_servers_strategy(mode):
    mode.start(strategy=gp.AveragingStrategy.arithmetic())
    with no_effect("strategy"):
        mode.client().push_gradients([THIRD])


OF_THE_CONSTRUCTOR = {
    "worker_id": worker_id,
    "token": token,
    "tls": tls_context,
    "insecure": insecure,
    "transport": transport,
    "timeout": timeout,
    "connect_timeout": connect_timeout,
    "compression": compression,
    "pull_compression": pull_compression,
}
OF_CALLS = [buffers, weight, optimizer_staleness_and_base_version, the_servers_strategy]
MODES = ["local", "shm", "tcp", "local shards", "tcp shards", "local asyncio", "tcp asyncio"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("check", [*OF_THE_CONSTRUCTOR.values(), *OF_CALLS])
def test_a_setting_has_its_effect_or_warns(check, mode):
    with warnings.catch_warnings(), Mode(mode) as started:
        warnings.simplefilter("error", UserWarning)
        check(started)


def test_the_table_has_every_setting():
    assert ["server", *OF_THE_CONSTRUCTOR] == [
        *inspect.signature(gp.ParameterServerClient).parameters
    ]


@pytest.mark.parametrize("make", [gp.ParameterServerClient, gp.AsyncParameterServerClient])
@pytest.mark.parametrize("setting", OF_THE_CONSTRUCTOR)
def test_assigning_to_a_setting_is_not_silent(make, setting):
    client = make(gp.ParameterServer())
    with pytest.raises(AttributeError) if setting == "transport" else no_effect(setting):
        setattr(client, setting, 5)


def test_a_warning_points_at_the_users_line():
    with no_effect("token") as caught:
        gp.ParameterServerClient(gp.ParameterServer(), token="secret").close()
    assert [each.filename for each in caught] == [__file__]
