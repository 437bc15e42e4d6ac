"""What each token may ask of a server, and what it can make the server hold or wait for."""

import asyncio
import contextlib
import logging
import typing
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner

import gradpool as gp
from gradpool._base import limits
from gradpool._cli import main
from gradpool._client.client import core_of
from gradpool._protocol import elastic
from gradpool._protocol import messages as protocol
from gradpool._server.net.roles import MOST_CONNECTIONS
from gradpool._server.net.session import HANDLERS
from gradpool._tensors.changes import CatchUp, HeldMoves
from gradpool._tensors.layout import Layout
from gradpool._tensors.row_payload import RowSet
from gradpool._transport import Address, Broken, Credentials, Deadline, dial, frames, tokens
from support.processes import ServerProcess
from support.servers import assert_same_bits, eventually, f32

ROOT = "a secret for the tests"
MODEL = {"w": np.zeros(16, np.float32)}
ONES = {"w": np.ones(16, np.float32)}
SGD = gp.optim.SGD(1.0)


def worker(worker_id, **claims):
    return gp.derive_token(ROOT, worker_id=worker_id, **claims)


OBSERVER = gp.derive_token(ROOT)


class Site(contextlib.ExitStack):
    """A served server, and its clients."""

    def start(self, model=MODEL, serving=None, **settings):
        self.server = gp.ParameterServer(**settings)
        if model is not None:
            self.server.initialize(model)
        endpoint = gp.serve(self.server, token=ROOT, **serving or {})
        self.address = self.enter_context(endpoint).address
        return self.server

    def client(self, token, worker_id=None, address=None, **options):
        options = {"token": token, "timeout": 60} | options
        client = gp.ParameterServerClient(address or self.address, worker_id, **options)
        return self.enter_context(client)

    def raw(self, token, opening=None, *, transport="tcp", tls=None):
        """A function that makes any request, as a client other than gradpool's could."""
        address, credentials = Address.parse(self.address), Credentials.of(token, tls)
        connection = dial(address, protocol.SERVICE, credentials, transport, Deadline(30))
        self.callback(connection.close)

        def ask(request, size=0):
            payload = [memoryview(np.ones(size // 4, "f")).cast("B")] if size else []
            connection.send(protocol.encode(request), Deadline(30), payload)
            reply = protocol.decode_reply(connection.receive(Deadline(30)))
            connection.skip_payload(Deadline(30))
            if isinstance(reply, protocol.Failure):
                raise reply.error()
            return reply

        if opening is not None:
            ask(opening)
        ask.connection = connection
        return ask


@pytest.fixture
def site():
    with Site() as site:
        yield site


def refused(words):
    return pytest.raises(gp.AuthenticationError, match=words)


# Each request at its boldest, with the size of its payload, under the least role that may make it.
SPECS = list(Layout.of(MODEL)[0].specs)
REQUESTS = {
    "observer": [
        (protocol.Describe(), 0),
        (protocol.GetStats(), 0),
        (protocol.GetHistory(60.0), 0),
        (protocol.GetJobStatus(), 0),
        (protocol.Goodbye(), 0),
    ],
    "worker": [
        (protocol.Pull(None, 0, 0.0), 0),
        (protocol.Contribute(1, False, None), 64),
        (protocol.CheckPush(False, None, None), 0),
        (protocol.NoteRefusal(), 0),
        (protocol.GetWeights(), 0),
        (protocol.GetChanges(0), 0),
        (protocol.GetLastPushes(), 0),
        (protocol.Membership(False), 0),
        (protocol.SkipRound(), 0),
        (protocol.ClaimId(), 0),
        (protocol.TakeRows(8, 0), 0),
        (protocol.Enrol("job", {}), 0),
    ],
    "root": [
        (protocol.Initialize(1, SPECS), 64),
        (protocol.CompleteSetup(), 0),
        (protocol.GetState(), 0),
        (protocol.SetState(1, []), 64),
        (protocol.HandBack(1, protocol.JobPosition(7)), 64),
        (protocol.Force(1), 0),
        (protocol.Realign({}), 0),
        (protocol.ExpectRanks(2, True), 0),
    ],
}


def test_every_request_has_a_role_and_is_tried_here():
    # The first opens a connection, and the second ends leases, which only the root gets.
    requests = set(typing.get_args(protocol.Request)) - {protocol.Hello, protocol.Release}
    tried = {type(request) for each in REQUESTS.values() for request, _ in each}
    assert requests == HANDLERS.keys() == tried


@pytest.mark.parametrize(
    ("transport", "tls"),
    [("shm", None), ("tcp", True), ("tcp", False)],
    ids=["shm", "tls", "plain"],
)
@pytest.mark.parametrize("role", REQUESTS)
def test_every_request_under_every_role(role, transport, tls):
    token = {"observer": OBSERVER, "worker": worker(0), "root": ROOT}[role]
    hello = protocol.Hello(b"client", None if role == "observer" else 0)
    for needed, requests in REQUESTS.items():
        for request, size in requests:
            with Site() as site:
                server = site.start(serving={"tls": tls}, num_nodes=3, optimizer=SGD)
                ask = site.raw(token, hello, transport=transport, tls=tls)
                assert ask.connection.is_local == (role == "root" and transport == "shm")
                if list(REQUESTS).index(role) >= list(REQUESTS).index(needed):
                    ask(request, size)
                    continue
                server.submit_update(1, ONES)
                with refused("token cannot"):
                    ask(request, size)
                stats = ask(protocol.GetStats()).stats  # so the connection is still in step
                assert (stats.current_version, stats.pending_updates) == (0, 1), request
                assert stats.rejected_updates == 1
                assert_same_bits(server.snapshot(), MODEL)


@pytest.mark.parametrize("token", [worker(0), OBSERVER], ids=["worker", "observer"])
def test_no_derived_token_joins_an_elastic_job(site, token):
    site.start()
    with refused("elastic job"):
        site.raw(token, elastic.RankReport("rank", "host", 1, 1, 3.0, False, "new", 0))
    with refused("elastic job"):
        job = gp.Elastic(site.address, token=token)
        gp.DistributedOptimizer({"w": f32(0)}, SGD, elastic=job)


def test_a_worker_has_its_own_id_by_default_and_no_other(site):
    server = site.start(num_nodes=3)
    victim = site.client(worker(1))
    for token in worker(0), OBSERVER:
        with refused("act as worker 1"):
            site.client(token, 1)
    victim.submit_update(ONES)

    async def contribute():
        async with gp.AsyncParameterServerClient(site.address, token=worker(2)) as client:
            await client.submit_update(ONES)

    asyncio.run(contribute())
    assert list(map(server.get_update_count, range(3))) == [0, 1, 1]


def test_the_commands_leave_a_running_worker_its_id(site, tmp_path):
    site.start(optimizer=SGD)
    client, env = site.client(worker(0)), {"GRADPOOL_TOKEN": worker(0)}
    for command in ["status", site.address], ["export", site.address, str(tmp_path / "m.npz")]:
        assert CliRunner().invoke(main, command, env=env).exit_code == 0
        client.push_gradients(ONES)


def test_a_worker_cannot_take_the_name_of_anothers_client(site):
    server = site.start(optimizer=SGD)
    victims = site.client(worker(1)), site.client(ROOT, 2)
    for victim in victims:
        victim.push_gradients(ONES)
    seen = site.raw(worker(0), protocol.Hello(b"spy", None))(protocol.GetLastPushes()).pushes
    for name in core_of(victims[0]).options.instance, seen[1][0], seen[2][0]:
        ask = site.raw(worker(0), protocol.Hello(name, 0, attempt=2**40))
        ask(protocol.Contribute(2**40, False, None), 64)
    for victim in victims:
        victim.push_gradients(ONES)
    assert server.get_update_count(1) == server.get_update_count(2) == 2


def test_an_observer_sees_the_status_and_no_tensor(site):
    site.start()
    client = site.client(OBSERVER)
    assert client.get_server_stats().num_parameters == 1
    for call in client.pull_parameters, client.snapshot, lambda: client.pull_rows("w", [0]):
        with refused("an observer's token cannot"):
            call()


def test_a_worker_only_checks_its_model_against_the_servers(site):
    server = site.start(None)
    client = site.client(worker(0))
    with refused("cannot initialise"):
        client.initialize_parameters(ONES)
    server.initialize(MODEL)
    assert not client.initialize_parameters(ONES)
    with pytest.raises(gp.TensorMismatchError):
        client.initialize_parameters({"w": f32(1)})
    assert_same_bits(client.pull_parameters(), MODEL)


def test_a_weight_is_at_most_the_tokens_or_else_the_servers(site):
    server = site.start(num_nodes=3)
    capped, free, small = (
        site.client(worker(i, max_weight=most)) for i, most in enumerate([5, None, 0.5])
    )
    with refused("weight of 5.5, which is above its 5"):
        capped.submit_update(ONES, weight=5.5)
    note = protocol.SyncNote(1, 1e9, True, None, "", {})
    with refused("weight of 1e\\+09"):  # as a DiLoCo push's share, which multiplies the weight
        ask = site.raw(worker(2, max_weight=0.5), protocol.Hello(b"raw", None))
        ask(protocol.Contribute(1, True, None, 1.0, sync=note), 64)
    capped.submit_update(ONES, weight=5)
    free.submit_update(MODEL, weight=14.5)
    small.submit_update(MODEL)
    assert server.snapshot()["w"][0] == 5 / (5 + 14.5 + 0.5)
    server.set_node_weight(0, 2)
    with refused("above its 1"):
        free.submit_update(ONES, weight=1e9)


def test_a_worker_has_only_the_servers_optimizer_and_versions(site):
    site.start()
    with refused("optimizer other than"):
        site.client(worker(0)).push_gradients(ONES, optimizer=SGD)
    site.start(optimizer=SGD)
    client = site.client(worker(0))
    with refused("optimizer other than"):
        client.push_gradients(ONES, optimizer=gp.optim.SGD(2.0))
    with refused("base version 1"):
        client.push_gradients(ONES, base_version=1)
    assert client.push_pull(ONES, optimizer={"w": SGD})["w"][0] == -1


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_worker_shares_no_memory_and_is_not_taken_at_its_word(site, transport):
    model = {"w": np.zeros(1 << 16, np.float32)}
    site.start(model, optimizer=SGD)
    client = site.client(worker(0), transport=transport)
    assert client.push_pull({"w": model["w"] + 1})["w"][-1] == -1 and client.transport == "tcp"
    ask = site.raw(worker(1), protocol.Hello(b"raw", 1), transport=transport)
    request = protocol.Contribute(1, False, None, checked=True)
    ask.connection.send(protocol.encode(request), None, [(model["w"] + np.nan).data.cast("B")])
    assert protocol.decode_reply(ask.connection.receive(Deadline(30))).kind == "NonFiniteError"
    with pytest.raises(gp.ProtocolError):
        ask(protocol.Contribute(2, False, None, arena=0, attach=True))


def test_a_worker_cannot_block_a_round_with_another_kind_of_push(site):
    server = site.start(num_nodes=2, optimizer=SGD)
    bad, good = site.client(worker(0)), site.client(worker(1))
    for client in bad, good:
        client.submit_update(ONES)
    with refused("send gradients"):
        bad.push_gradients(ONES)
    good.submit_update(ONES)
    with refused("send gradients"):  # before its payload, which it could hold for the next round
        bad.push_gradients(ONES)
    assert server.pending_updates_count() == 1


@pytest.mark.parametrize("journal", [False, True])
def test_what_rounds_have_settled_holds_after_a_restart(site, tmp_path, journal):
    path, serving = tmp_path / "job", {"checkpoint": tmp_path / "job", "journal": journal}
    with Site() as before:
        server = before.start({"w": np.zeros((8, 2), "f")}, serving, num_nodes=2, optimizer=SGD)
        for node in range(2):
            before.client(worker(node)).push_gradients({"w": gp.Rows([node], np.ones((1, 2), "f"))})
        assert server.current_round() == 1
    site.address = site.enter_context(gp.serve(gp.ParameterServer.load(path), token=ROOT)).address
    ask = site.raw(worker(0), protocol.Hello(b"raw", 0))
    with refused("send parameters"):
        ask(protocol.Contribute(1, True, None), 64)
    with refused("cut a table's rows"):
        ask(protocol.Contribute(1, False, [], rows=[RowSet(0, 1, 2, 1)]), 128)


def test_a_worker_cannot_change_how_a_job_syncs_while_the_others_are_away(site):
    def sync(node, sequence, weighted=False, plan=7, count=2):
        version = server.current_round()
        turn = protocol.Turn(plan, count, version if plan == 7 else 0, version)
        note = protocol.SyncNote(1, 1.0, weighted, turn, "", {})
        asks[node](protocol.Contribute(sequence, False, None, sync=note), 64)

    server = site.start(num_nodes=2, optimizer=SGD)
    asks = [site.raw(worker(i), protocol.Hello(b"raw", i)) for i in range(2)]
    sync(0, 1), sync(1, 1)
    asks[1](protocol.Goodbye())
    for change in {"weighted": True}, {"plan": 8}, {"count": 3}:
        with refused("change the job's fragments"):
            sync(0, 2, **change)
    sync(0, 2)
    assert server.pending_updates_count() == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"strategy": gp.AveragingStrategy.median(), "expected_updates_per_round": 3},
        {"expected_updates_per_round": "all"},
    ],
)
def test_a_worker_cannot_stuff_a_round_with_repeats(site, settings):
    server = site.start(repeats=True, **settings)
    client, _ = site.client(worker(0)), site.client(worker(1))
    client.submit_update(ONES)
    for each in client, site.client(worker(0)):
        with pytest.raises(gp.DuplicateUpdateError):
            each.submit_update(ONES)
    assert server.pending_updates_count() == 1


def test_a_worker_that_stalls_holds_a_round_only_for_its_timeout(site):
    model = {"w": np.zeros(1 << 20, np.float32)}
    site.start(model, num_nodes=3, min_updates_per_round=2, round_timeout=0.2)
    for number in range(MOST_CONNECTIONS):
        sock = site.raw(worker(0), protocol.Hello(b"%d" % number, 0)).connection.socket
        message = protocol.encode(protocol.Contribute(1, True, None))
        sock.sendall(frames.encode(message, model["w"].nbytes) + bytes(100))
    honest = [site.client(worker(1)), site.client(worker(2))]
    for client in honest:
        client.submit_update({"w": model["w"] + 1})
    assert (honest[0].pull_parameters()["w"] == 1).all()


@pytest.mark.parametrize("says_hello", [True, False])
def test_a_worker_has_few_connections_whichever_of_its_tokens_it_uses(site, says_hello):
    def connect(number):
        hello = protocol.Hello(b"%d" % number, None) if says_hello else None
        return site.raw(worker(0, max_weight=1 + number), hello)

    def can_connect():
        with contextlib.suppress(gp.AuthenticationError, Broken):
            return connect(1000)

    site.start()
    held = list(map(connect, range(MOST_CONNECTIONS)))
    if not says_hello:  # so nothing shows when the server has counted the last
        eventually(lambda: not can_connect())
    with refused(f"more than {MOST_CONNECTIONS} connections"):
        connect(99)
    assert_same_bits(site.client(worker(1)).pull_parameters(), MODEL)
    for ask in held:
        ask.connection.close()
    eventually(can_connect)


def test_a_worker_cannot_add_to_a_job_that_has_begun(site):
    server = site.start(num_nodes=1)
    ask = site.raw(worker(0), protocol.Hello(b"raw", 0))
    with refused("base model in over"):
        ask(protocol.Enrol("", {"x" * (16 << 20): 1}))
    assert ask(protocol.Enrol("", {"base": 1, "w": 5})).began == {"base": 1}
    assert ask(protocol.Enrol("", {"base": 1, "more": 2})).began == {"base": 1}
    with pytest.raises(ValueError, match="base model differs"):
        ask(protocol.Enrol("", {"base": 2}))
    with refused("began with"):
        ask(protocol.Enrol("", {}, began={"w": 3}))
    server.submit_update(0, ONES)
    ask(protocol.Enrol("a name that would shut the others out", {}))
    ask(protocol.Enrol("another", {}))


def test_a_token_expires_on_a_connection_that_is_open_too(site):
    site.start()
    token = worker(0, expires=timedelta(hours=1))
    client = site.client(token)
    client.pull_parameters()
    with mock.patch.object(tokens, "time", time=lambda: 1e12):
        for call in client.pull_parameters, lambda: site.client(token):
            with refused("has expired"):
                call()


def test_no_wait_for_a_later_version_outlasts_the_token(site):
    site.start()
    token = worker(0, expires=timedelta(hours=1))
    ask, end = site.raw(token, protocol.Hello(b"raw", 0)), tokens.claims_of(token.encode()).expires
    with mock.patch.object(tokens, "time", time=lambda: end / 1000 - 0.01):
        assert isinstance(ask(protocol.Pull(None, 1, 1e6)), protocol.NotYet)


def test_a_push_is_refused_if_its_token_expires_during_the_upload(site):
    model = {"w": np.zeros(1 << 20, np.float32)}
    server, size = site.start(model, optimizer=SGD), model["w"].nbytes
    token = worker(0, expires=timedelta(hours=1))
    connection = site.raw(token, protocol.Hello(b"raw", 0)).connection
    head = frames.encode(protocol.encode(protocol.Contribute(1, False, None)), size)
    connection.socket.sendall(head + bytes(100))
    eventually(lambda: server.stats().transfers)
    with mock.patch.object(tokens, "time", time=lambda: 1e12):
        connection.socket.settimeout(30)
        connection.socket.sendall(bytes(size - 100))
        connection.socket.setblocking(False)
        assert "has expired" in protocol.decode_reply(connection.receive(Deadline(30))).message
    assert server.current_round() == 0


def test_no_request_that_can_wait_holds_a_list_longer_than_any_model():
    many = [0] * (limits.TENSORS + 1)
    for request in (
        protocol.Pull(many, 1, 1e6),
        protocol.Pull(None, 1, 1e6, held=HeldMoves(0, many)),
        protocol.Contribute(1, True, None, changes=CatchUp(HeldMoves(0, []), b"", many)),
    ):
        with pytest.raises(gp.ProtocolError, match="length"):
            protocol.decode_request(protocol.encode(request))


def test_a_long_request_is_refused_undecoded_unless_it_grows_with_the_model(site):
    site.start(optimizer=SGD)
    many = SPECS * 100_000
    for request, size in [
        (protocol.Initialize(1, many), 1 << 22),
        (protocol.SetState(1, many), 0),  # which would be malformed, were it decoded
        (protocol.Realign(dict.fromkeys(range(20_000), (bytes(64), 1))), 0),
    ]:
        for opening in None, protocol.Hello(b"raw", None):
            with refused("in over 1 MiB"):
                site.raw(worker(0), opening)(request, size)
    push = protocol.Contribute(1, False, None, padding=bytes(2 << 20))
    with refused("in over 1 MiB"):
        site.raw(OBSERVER, protocol.Hello(b"raw", None))(push, 64)
    assert site.raw(worker(1), protocol.Hello(b"raw", 1))(push, 64).closed


def test_a_token_expires_on_a_standby(site, tmp_path):
    serving = {"checkpoint": (tmp_path / "job").as_uri(), "standby": True}
    site.start(serving=serving)
    site.start(None, serving)
    client = site.client(gp.derive_token(ROOT, expires=timedelta(hours=1)))
    client.get_server_stats()
    with mock.patch.object(tokens, "time", time=lambda: 1e12), refused("has expired"):
        client.get_server_stats()


def test_a_denied_worker_is_shut_out_and_no_round_waits_for_it(site):
    server = site.start(num_nodes=2, serving={"deny_workers": [0]})
    with refused("deny worker 0"):
        site.client(worker(0))
    site.client(worker(1)).submit_update(ONES)
    assert server.current_round() == 1
    with pytest.raises(ValueError, match="needs a token"):
        gp.serve(server, deny_workers=[0])
    with pytest.raises(ValueError, match="from 0 to 1"):
        gp.serve(server, token=ROOT, deny_workers=[2])


def test_a_restart_can_deny_a_worker_that_the_open_round_awaits_and_admit_it_again(site, tmp_path):
    path, env = tmp_path / "job", {"GRADPOOL_TOKEN": ROOT}
    with Site() as before:
        before.start(serving={"checkpoint": path}, num_nodes=2)
        before.client(worker(0))
        before.client(worker(1)).submit_update(ONES)
    with ServerProcess("--checkpoint", path, "--deny-worker", 0, env=env) as process:
        with refused("deny worker 0"):
            site.client(worker(0), address=process.address)
        with gp.ParameterServerClient(process.address, token=worker(1), timeout=60) as client:
            assert_same_bits(client.pull_parameters(min_version=1), ONES)
    server = gp.ParameterServer.load(path)
    with Site() as after:
        after.address = after.enter_context(gp.serve(server, token=ROOT, checkpoint=path)).address
        returned = after.client(worker(0))
        after.client(worker(1)).submit_update(MODEL)
        assert server.current_round() == 1
        returned.submit_update(MODEL)
        assert server.current_round() == 2


@pytest.mark.parametrize("early", [[], [1], [1, 2]])
def test_a_denied_workers_pending_push_is_withdrawn_for_good(tmp_path, early):
    path = tmp_path / "job"

    def restart(site, **serving):
        site.server = gp.ParameterServer.load(path)
        endpoint = gp.serve(site.server, token=ROOT, checkpoint=path, **serving)
        site.address = site.enter_context(endpoint).address

    with Site() as site:
        site.start(serving={"checkpoint": path}, num_nodes=4)
        site.client(worker(0)).submit_update({"w": ONES["w"] * 1000})
        for node in early:
            site.client(worker(node)).submit_update(ONES)
    with Site() as site:
        restart(site, deny_workers=[0])
        assert site.server.pending_updates_count() == len(early)
    with Site() as site:
        restart(site)
        for node in {1, 2, 3}.difference(early):
            site.client(worker(node)).submit_update(ONES)
        assert_same_bits(site.server.snapshot(), ONES)


def test_refusals_show_in_the_status_and_the_log_and_no_token_does(site, caplog):
    caplog.set_level(logging.DEBUG, "gradpool")
    site.start(num_nodes=2)
    client = site.client(worker(0))
    for _ in range(3):
        with refused("force a round"):
            client.force_aggregation()
    with refused("token is wrong"):
        site.client(worker(0).replace("worker=0", "worker=1"))
    env = {"GRADPOOL_TOKEN": OBSERVER, "COLUMNS": "200"}
    shown = CliRunner().invoke(main, ["status", site.address], env=env).output
    assert "cannot force a round" in shown
    assert client.get_server_stats().workers[0].refused == 3
    warnings = [r.message for r in caplog.records if r.levelno == logging.WARNING]
    assert sum("cannot force a round" in each for each in warnings) == 3
    for secret in ROOT, worker(0)[-64:], OBSERVER[-64:]:
        assert secret not in shown + caplog.text + repr(client)


def test_a_worker_never_replaces_the_model_of_a_server_that_came_back_older(site):
    server = site.start(optimizer=SGD)
    ask = site.raw(worker(0), protocol.Hello(b"raw", 0))
    assert not ask(protocol.HandBack(1, protocol.JobPosition(0)), 64).effective
    with refused("resume the server from its newest checkpoint"):
        ask(protocol.HandBack(2, protocol.JobPosition(0, steps=1)), 64)
    assert_same_bits(server.snapshot(), MODEL)


@pytest.mark.parametrize("robust", [False, True])
def test_a_worker_realigns_a_shard_only_where_that_is_harmless(site, robust):
    rule, addresses = (
        gp.AveragingStrategy.median() if robust else gp.AveragingStrategy.weighted(),
        [],
    )
    for _ in range(2):
        shard = site.start(None, strategy=rule, num_nodes=4)
        addresses.append(site.address)
    site.client(ROOT, address=addresses).initialize_parameters({"w": np.zeros(32, np.float32)})
    asks = [site.raw(worker(i), protocol.Hello(b"raw", i)) for i in range(4)]

    def push_and_realign(sequence, *nodes):
        for node in nodes:
            asks[node](protocol.Contribute(sequence, True, None), 64)
        asks[0](protocol.Realign(asks[0](protocol.GetLastPushes()).pushes))
        return shard.current_round()

    assert push_and_realign(1, 0, 1, 2, 3) == 1
    assert push_and_realign(2, 0) == 1
    assert push_and_realign(2, 1) == (1 if robust else 2)
    if not robust:
        assert push_and_realign(3, 0, 1) == 2
