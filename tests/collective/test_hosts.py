"""Finding rank 0 across hosts, which are network namespaces with an /etc/hosts each."""

import os

import numpy as np
import psutil
import pytest

import gradpool as gp
from support import namespaces
from support.ranks import Ranks, run_ranks
from support.servers import eventually

TOKEN = {"GRADPOOL_TOKEN": "secret"}
TORCHRUN = {"MASTER_ADDR": "n0", "MASTER_PORT": "29500"}
ALLOCATION = {"SLURM_JOB_ID": "812", "SLURM_JOB_NODELIST": "n[0-2]", "SLURM_JOB_NUM_NODES": "3"}


@pytest.fixture(scope="module")
def hosts():
    with namespaces.cluster(3) as hosts:
        yield hosts


@pytest.fixture
def as_debian(tmp_path):
    """A function by which a process becomes host n0, n1 or n2, and calls itself 127.0.1.1."""

    def become(node):
        lines = [f"{'127.0.1.1' if n == node else f'10.77.0.{n + 1}'} n{n}" for n in range(3)]
        path = tmp_path / f"hosts-{os.getpid()}"
        path.write_text("\n".join(["127.0.0.1 localhost", *lines, ""]))
        namespaces.use_hosts_file(path)
        del os.environ["GRADPOOL_ADDRESS"]

    return become


def trained(**options):
    """One step, in which the gradient is the rank. Rank 0 hosts the server."""
    weights = [np.zeros(3)]
    with (
        gp.Group(connect_timeout=30, **options) as group,
        gp.DistributedOptimizer(
            weights, gp.optim.SGD(1.0), "parameter_server", group=group
        ) as optimizer,
    ):
        optimizer.step([np.full(3, float(group.rank))])
    return weights[0].tolist()


@pytest.mark.parametrize(
    ("variables", "options"),
    [(TOKEN, {}), ({}, {"insecure": True}), (TOKEN, {"address": "n0:5000"})],
)
def test_rank_zero_and_its_server_are_reached_though_its_name_is_loopback_to_it(
    hosts, as_debian, variables, options
):
    nodes = [0, 1, 0, 2]

    def work(rank):
        as_debian(nodes[rank])
        return trained(**options)

    results = run_ranks(4, work, env=TORCHRUN | variables, hosts=[hosts[n] for n in nodes])
    assert results == [[-1.5] * 3] * 4


def test_without_a_token_it_stays_on_loopback_and_says_so(hosts, as_debian):
    def work(rank):
        as_debian(rank)
        gp.Group(connect_timeout=1)

    with Ranks(2, work, env=TORCHRUN, hosts=hosts) as ranks:
        first, second = ranks.outcomes()
    assert isinstance(first, gp.TimeoutError) and "n0 is loopback" in str(first)
    assert "set a token" in str(first)
    assert isinstance(second, gp.TimeoutError) and "refused" in str(second)


@pytest.mark.parametrize(
    ("host", "options", "bound"),
    [
        ("n0", {"token": "secret"}, "0.0.0.0"),
        ("n0", {"insecure": True}, "0.0.0.0"),
        ("n0", {}, "127.0.1.1"),
        ("localhost", {"token": "secret"}, "127.0.0.1"),
        ("127.0.1.1", {"insecure": True}, "127.0.1.1"),
        ("10.77.0.1", {"token": "secret"}, "10.77.0.1"),
    ],
)
def test_only_a_machines_name_is_widened_and_only_with_leave(
    hosts, as_debian, host, options, bound
):
    def work(rank):
        as_debian(0)
        with gp.serve(gp.ParameterServer(), f"{host}:0", **options) as endpoint:
            assert endpoint.address.startswith(f"{host}:")
            sockets = psutil.Process().net_connections()
            return [each.laddr.ip for each in sockets if each.status == "LISTEN"]

    assert run_ranks(1, work, hosts=hosts) == [[bound]]


@pytest.mark.parametrize("nodes", [[0, 1, 2], [2, 0, 1], [1, 1, 0]], ids=str)
@pytest.mark.parametrize("launcher", ["srun", "srun with MASTER_ADDR", "mpirun"])
def test_rank_zero_may_be_on_any_node_of_a_slurm_allocation(hosts, as_debian, launcher, nodes):
    def work(rank):
        as_debian(nodes[rank])
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        if launcher == "mpirun":
            os.environ.update(
                OMPI_COMM_WORLD_RANK=str(rank), OMPI_COMM_WORLD_SIZE="3", PMIX_NAMESPACE="77"
            )
            if nodes[rank]:  # under a daemon that mpirun, on n0, started with srun
                os.environ.update(SLURM_STEP_NODELIST="n[1-2]", SLURM_PROCID=str(nodes[rank] - 1))
        else:
            os.environ.update(
                SLURM_PROCID=str(rank), SLURM_NTASKS="3", SLURM_STEP_NODELIST="n[0-2]"
            )
            os.environ.update(TORCHRUN if "MASTER_ADDR" in launcher else {})
        return trained()

    results = run_ranks(3, work, env=ALLOCATION | TOKEN, hosts=[hosts[n] for n in nodes])
    assert results == [[-1.0] * 3] * 3


def test_a_silent_node_does_not_use_up_the_search_for_rank_zero(hosts):
    def work(rank):
        del os.environ["GRADPOOL_ADDRESS"], os.environ["RANK"], os.environ["WORLD_SIZE"]
        os.environ["SLURM_PROCID"] = str(rank)
        with gp.Group(connect_timeout=9) as group:  # less than one attempt at a lone address
            return group.rank

    variables = {
        "SLURM_NTASKS": "2",
        "SLURM_JOB_ID": "9",
        "SLURM_STEP_NODELIST": "10.77.0.[77,2-3]",
    }
    hosts[2].send_into_the_void("10.77.0.77")
    assert run_ranks(2, work, env=variables | TOKEN, hosts=hosts[1:]) == [0, 1]


def test_rank_zero_is_reached_at_an_address_that_is_not_on_its_interfaces(hosts):
    """As behind NAT. Here the address is given to its host only once it is listening."""

    def work(rank):
        del os.environ["GRADPOOL_ADDRESS"]
        return trained()

    variables = TOKEN | TORCHRUN | {"MASTER_ADDR": "10.77.0.99"}
    with Ranks(2, work, env=variables, hosts=hosts) as ranks:
        eventually(hosts[0].is_listening)
        hosts[0].add_address("10.77.0.99")
        assert ranks.outcomes() == [[-0.5] * 3] * 2
