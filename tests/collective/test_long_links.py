"""Groups whose ranks are far apart: several streams, large rounds, and a track made in advance."""

import numpy as np
import pytest

import gradpool as gp
from gradpool._collective import Background, communicator_of
from gradpool._collective.forming import rendezvous
from gradpool._collective.forming.distance import plan_links
from gradpool._collective.network import Network
from support import namespaces
from support.ranks import run_ranks, run_threads


@pytest.fixture
def far(monkeypatch):
    monkeypatch.setattr(rendezvous, "measure_round_trip", lambda *_: 0.1)


@pytest.fixture
def hops(monkeypatch):
    """Counts rank 0's rounds over the network."""
    carry, counted = Network.carry, []

    def counting(network, transfers):
        counted.extend([None] * (network._rank == 0))
        carry(network, transfers)

    monkeypatch.setattr(Network, "carry", counting)
    return counted


def stream_counts(group):
    return [len(peer.streams) for peer in communicator_of(group)._network._peers.values()]


@pytest.mark.parametrize(
    ("hosts", "options"), [("ab", {}), ("abc", {"token": "t", "tls": True}), ("abab", {})]
)
def test_striped_collectives_are_right_at_every_size(far, hosts, options):
    def values(rank, length):
        return np.random.default_rng([rank, length]).integers(-99, 99, length).astype(np.float32)

    def work(group):
        ranks = range(group.world_size)
        for length in 0, 1, 4086, 4096, 100_003, 2_500_001:
            for hierarchical in False, True:
                own = values(group.rank, length)
                group.all_reduce(own, "sum", hierarchical=hierarchical)
                assert (own == sum(values(rank, length) for rank in ranks)).all()
            group.broadcast(own := values(group.rank, length), root=1)
            assert (own == values(1, length)).all()
            for rank, gathered in enumerate(group.all_gather(values(group.rank, length))):
                assert (gathered == values(rank, length)).all()
        return max(stream_counts(group))

    assert min(run_threads(len(hosts), work, hosts=hosts, **options)) > 1


@pytest.mark.parametrize(
    ("hosts", "megabytes", "expected"), [("ab", 32, 2), ("ab", 8, 1), ("abc", 0.25, 1)]
)
def test_an_all_reduce_takes_a_hop_or_two(far, hops, hosts, megabytes, expected):
    def work(group):
        array = np.full(int(megabytes * 2**18), group.rank, np.float32)
        group.all_reduce(array, "max")
        assert (array == len(hosts) - 1).all()

    run_threads(len(hosts), work, hosts=hosts)
    assert len(hops) == expected


def test_the_first_background_track_costs_no_hop_and_later_ones_are_made_on_demand(far, hops):
    def work(group):
        parent = communicator_of(group)
        first = Background.open(parent)
        spent = len(hops)
        second = Background.open(parent)
        first.close()
        return spent, second.communicator.all_gather(bytes([group.rank]))

    results = run_threads(3, work, hosts="abc")
    assert results[0][0] == 0
    assert [gathered for _, gathered in results] == [[b"\0", b"\1", b"\2"]] * 3


def test_a_rank_that_leaves_is_named_over_several_streams(far):
    def work(group):
        if group.rank == 0:
            with pytest.raises(gp.WorkerLostError, match="rank 1 has closed"):
                group.all_reduce(np.ones(3_000_000))

    run_threads(2, work, hosts="ab")


@pytest.mark.slow
def test_a_rank_that_closes_at_once_has_still_done_its_part_on_a_lossy_link():
    def work(rank):
        with gp.Group(token="secret") as group:
            group.broadcast(array := np.full(300_000, rank + 1.0))
        return set(array)

    with namespaces.cluster(2, rtt_ms=[0, 20], loss=[0, 0.01]) as hosts:
        assert run_ranks(2, work, hosts=hosts) == [{1}] * 2


def test_a_lan_gets_nothing_and_a_large_group_few_streams_and_bounded_rounds():
    assert plan_links(8, 0.001)[1:] == (1, 0, 0)
    plan = plan_links(64, 0.3)
    assert plan.streams == 1 and 64 * plan.part_bytes <= 32 << 20


def test_a_real_delay_is_measured():
    def work(rank):
        with gp.Group(token="secret") as group:
            group.all_reduce(array := np.full(100_000, float(rank)))
            return set(array), stream_counts(group)[0] >= 5

    with namespaces.cluster(2, rtt_ms=[0, 20]) as hosts:
        assert run_ranks(2, work, hosts=hosts) == [({0.5}, True)] * 2
