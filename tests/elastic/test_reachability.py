"""Elastic ranks that others cannot dial, on hosts that are network namespaces."""

import contextlib
import subprocess

import numpy as np
import pytest

import gradpool as gp
from support import namespaces
from support.elastic_jobs import arbiter
from support.ranks import CONTEXT, PATIENCE, Ranks


@pytest.fixture
def site():
    """Three hosts, and the server on the first."""
    with namespaces.cluster(3) as hosts, contextlib.ExitStack() as stack:
        served = arbiter(f"{hosts[0].ip}:5000", token="secret")
        yield hosts, *hosts[0].call(stack.enter_context, served)


def firewall(host):
    """Of the ports that the system chooses, none answers. Those from 5000 to 5009 do."""
    for rule in ("dport 5000-5009 lookup main", "sport 32768-60999 blackhole")[::-1]:
        subprocess.run(host.command("ip", "rule", "add", *rule.split()), check=True)


def trainer(address, sizes, **options):
    """Steps until `done`, or until the job has had `sizes` ranks. Returns the sizes that it saw."""

    def work(_, started, done):
        elastic, seen = gp.Elastic(address, token="secret", timeout=60, **options), set()
        with gp.DistributedOptimizer([np.zeros(1)], gp.optim.SGD(1), elastic=elastic) as opt:
            started.set()
            while sizes not in seen and not done.wait(0.01):
                opt.step([np.ones(1)])
                seen.add(opt.world_size)
        return seen

    return work


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hidden", "words"), [(2, "cannot reach this one at"), (1, "that rank needs Elastic")]
)
def test_a_newcomer_out_of_reach_is_told_and_the_job_never_regroups(site, hidden, words):
    (hosts, server, address), started, done = site, CONTEXT.Event(), CONTEXT.Event()
    firewall(hosts[hidden])
    open_port = {n: None if n == hidden else "0.0.0.0:5001" for n in (1, 2)}
    member, newcomer = (trainer(address, 2, advertise=open_port[n]) for n in (1, 2))
    with Ranks(1, member, started, done, hosts=hosts[1:]) as first:
        assert started.wait(PATIENCE)
        with Ranks(1, newcomer, started, done, hosts=hosts[2:]) as second:
            refusal = second.outcome(0)
        assert isinstance(refusal, ValueError) and words in str(refusal), refusal
        assert hosts[hidden].ip in str(refusal) and server.stats().elastic.generation == 1
        done.set()
        assert first.outcome(0) == {1}


def test_ranks_behind_firewalls_link_up_at_the_addresses_and_ports_that_they_name(site):
    hosts, _, address = site
    for host in hosts[1:]:
        firewall(host)
    hosts[2].add_address("10.77.0.99")
    named = "0.0.0.0:5001", "0.0.0.0:5002", "10.77.0.99:5003"
    started, never = CONTEXT.Event(), CONTEXT.Event()
    with contextlib.ExitStack() as stack:
        jobs = []
        for host, own in zip(hosts[::-1], named[::-1], strict=True):
            work = trainer(address, 3, advertise=own)
            jobs.append(stack.enter_context(Ranks(1, work, started, never, hosts=[host])))
            assert started.wait(PATIENCE)
            started.clear()
        assert [max(job.outcome(0)) for job in jobs] == [3] * 3
