"""How groups form, and whom they let in."""

import os
import signal
import ssl
import threading
import time

import numpy as np
import psutil
import pytest
import trustme

import gradpool as gp
from support import namespaces
from support.ranks import Ranks, reserved_address, run_ranks, thread_outcomes
from support.tls import contexts


def total(group, length=300_000):
    array = np.full(length, group.rank + 1.0)
    group.all_reduce(array, "sum")
    [value] = set(array)
    return value


def join(options_by_rank, **common):
    """What each would-be rank makes of a sum, or the error that it raised."""

    def work(index, address):
        options = {"rank": index, "world_size": len(options_by_rank)} | common
        with gp.Group(address=address, **options | options_by_rank[index]) as group:
            return total(group)

    return thread_outcomes(len(options_by_rank), work)


def assert_all(outcomes, kind, text):
    assert all(isinstance(each, kind) and text in str(each) for each in outcomes), outcomes


def test_groups_work_one_after_another_and_side_by_side():
    def work(rank):
        with gp.Group() as first, gp.Group(transport="tcp") as second:
            for _ in range(3):
                with gp.Group() as third:
                    assert total(second) == total(first) == total(third) == 6

    run_ranks(3, work)


def test_twelve_ranks_form_a_group():
    assert join([{"host": str(rank % 3)} for rank in range(12)]) == [78] * 12


def test_ranks_that_disagree_on_the_world_size_all_say_so():
    outcomes = join([{}, {"world_size": 2}, {}])
    assert_all(outcomes, gp.TensorMismatchError, "rank 1 has world_size 2, but rank 0 has")


@pytest.mark.parametrize("ranks", [[0, 0], [0, 1, 1]])
def test_a_duplicate_rank_is_named_by_all(ranks):
    outcomes = join([{"rank": rank} for rank in ranks], world_size=len(ranks))
    assert_all(outcomes, gp.TensorMismatchError, f"two processes joined as rank {ranks[-1]}")


@pytest.mark.parametrize("impatient", [0, 1])
def test_a_rank_that_never_arrives_is_named_by_all_at_the_first_timeout(impatient):
    options = [{"connect_timeout": 1.5 if rank == impatient else 60} for rank in range(2)]
    assert_all(join(options, world_size=3), gp.TimeoutError, "rank 2 did not join")


def test_an_absent_rank_zero_is_named():
    with reserved_address() as address, pytest.raises(gp.TimeoutError, match="rank 0 did not join"):
        gp.Group(1, 2, address, connect_timeout=0.2)


def test_a_rank_that_dies_while_the_group_forms_is_named():
    def work(rank):
        if rank == 1:  # it dies on hearing that it has joined
            gp._collective.forming.rendezvous._Joiner.heard = lambda *_: os._exit(1)
        gp.Group(world_size=3)

    with Ranks(2, work) as ranks:
        lost = ranks.outcome(0)
    assert isinstance(lost, gp.WorkerLostError) and lost.worker_ids == [1]


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_interrupts_the_wait_for_other_ranks(rank):
    def work(_):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        began = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            gp.Group(rank, 2)
        assert time.monotonic() - began < 1.2

    run_ranks(1, work)


def test_insisting_on_shared_memory_across_hosts_is_an_error_everywhere():
    outcomes = join([{"host": "a"}, {"host": "b", "transport": "shm"}])
    assert_all(outcomes, ValueError, "rank 1 has transport='shm', but cannot share memory")


def test_ranks_may_choose_different_transports():
    assert join([{}, {"transport": "tcp"}, {}]) == [6] * 3


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"rank": 2, "world_size": 2}, ValueError, "from 0 to 1, not 2"),
        ({"rank": 0, "world_size": 0}, ValueError, "world_size must be from 1"),
        ({"rank": "0", "world_size": 2}, TypeError, "must be an integer"),
        ({"rank": 0, "world_size": 2, "address": "127.0.0.1:0"}, ValueError, "needs a port"),
        ({"rank": 0, "world_size": 2, "address": "0.0.0.0:5000"}, ValueError, "beyond loopback"),
        ({"address": "nonsense"}, ValueError, "malformed address"),
        ({"transport": "udp"}, ValueError, "transport must be"),
        ({"timeout": -1}, ValueError, "timeout must be"),
        ({"host": 3}, TypeError, "host must be a string"),
    ],
)
def test_bad_arguments_are_refused(arguments, kind, message, monkeypatch):
    monkeypatch.delenv("GRADPOOL_TOKEN", raising=False)
    with pytest.raises(kind, match=message):
        gp.Group(**arguments)


def test_a_wrong_token_is_refused_and_does_not_spoil_the_group():
    refused = threading.Event()

    def work(rank, address):
        if rank == 2:
            for token in ("wrong", ""):
                with pytest.raises(gp.AuthenticationError):
                    gp.Group(2, 3, address, token=token)
            refused.set()
        with gp.Group(rank, 3, address, token="secret", host="aab"[rank]) as group:
            return total(group), refused.is_set()

    assert thread_outcomes(3, work) == [(6, True)] * 3


@pytest.mark.parametrize("hosts", ["aa", "ab", "abcb"])
@pytest.mark.parametrize("mutual", [False, True])
def test_tls_with_a_server_context_on_rank_zero_encrypts_every_tcp_link(hosts, mutual):
    server, client = contexts(trustme.CA(), mutual=mutual)

    def work(rank, address):
        tls = client if rank else server
        with gp.Group(rank, len(hosts), address, host=hosts[rank], tls=tls) as group:
            for peer, links in group._communicator._network._peers.items():
                if hosts[peer] != hosts[rank]:
                    assert links.streams[0].socket.version() == "TLSv1.3"
            return total(group)

    assert thread_outcomes(len(hosts), work) == [sum(range(len(hosts) + 1))] * len(hosts)


@pytest.mark.filterwarnings("ignore:ssl.PROTOCOL_TLS is deprecated")
def test_one_two_way_context_serves_every_rank():
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    assert join([{}] * 3, tls=context, transport="tcp") == [6] * 3


def test_an_untrusted_rank_zero_is_refused():
    (server, _), (_, client) = contexts(trustme.CA()), contexts(trustme.CA())
    waited, refused = join([{"tls": server, "connect_timeout": 1.5}, {"tls": client}])
    assert isinstance(refused, gp.AuthenticationError) and isinstance(waited, gp.TimeoutError)


def test_a_context_for_the_wrong_side_says_which_is_needed():
    server, client = contexts(trustme.CA())
    first, second = join([{"tls": client}, {"tls": server}])
    assert_all([first], ValueError, "tls is a client's context")
    assert_all([second], ValueError, "tls is a server's context")


def test_on_real_hosts_hierarchy_halves_what_the_interfaces_count():
    size = 8 << 20

    def work(rank, hierarchical):
        # Rank 2 reaches rank 0 by loopback, where the other host could not reach it.
        address = {0: "0.0.0.0:5000", 2: "127.0.0.1:5000"}.get(rank)
        with gp.Group(address=address, token="secret") as group:
            array = np.full(size // 4, rank, np.float32)
            group.all_reduce(array, hierarchical=hierarchical)
            assert (array == 1.5).all()
            return group.stats().bytes_sent_between_hosts

    with namespaces.cluster(2) as (a, b):
        for hierarchical, copies in ((False, 2), (True, 1)):
            before = a.bytes_sent()
            reported = run_ranks(4, work, hierarchical, hosts=[a, b, a, b])
            assert a.bytes_sent() - before == pytest.approx(copies * size, rel=0.15)
            assert reported[0] + reported[2] == pytest.approx(copies * size, rel=0.01)


def test_a_rank_has_no_listening_socket_once_the_group_has_formed():
    def work(rank):
        with gp.Group(transport="tcp"):
            return [c for c in psutil.Process().net_connections() if c.status == "LISTEN"]

    assert run_ranks(3, work) == [[]] * 3
