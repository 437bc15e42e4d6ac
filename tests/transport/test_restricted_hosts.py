"""Hosts that forbid something: Unix sockets, shared memory, or hashes outside FIPS."""

import errno
import hashlib
import hmac
import os

import numpy as np
import pytest

import gradpool as gp
from support import sandboxes
from support.ranks import CONTEXT, PATIENCE, Ranks, run_ranks

DENIALS = {
    "no such family": sandboxes.deny_unix_sockets,
    "not permitted": lambda: sandboxes.deny_unix_sockets(errno.EPERM),
    "no shared memory": sandboxes.deny_shared_memory,
}
LENGTH = 50_000  # too long to travel inside a frame on a Unix socket


def summed(group):
    array = np.full(LENGTH, group.rank + 1.0)
    group.all_reduce(array, "sum")
    return set(array)


@pytest.mark.parametrize("denial", DENIALS)
@pytest.mark.parametrize("denied", ["server", "client"])
def test_a_client_trains_whatever_either_side_is_denied(denial, denied):
    def work(rank, listening, done):
        if ("server", "client")[rank] == denied:
            DENIALS[denial]()
        address = os.environ["GRADPOOL_ADDRESS"]
        if rank == 0:
            with gp.serve(gp.ParameterServer(optimizer=gp.optim.SGD(0.5)), address):
                listening.set()
                return done.wait(PATIENCE)
        try:
            assert listening.wait(PATIENCE)
            with gp.ParameterServerClient(address, 0, connect_timeout=20) as client:
                client.initialize_parameters([np.ones(LENGTH)])
                assert set(client.push_pull([np.ones(LENGTH)])["0"]) == {0.5}
                assert set(client.snapshot()["0"]) == {0.5}
            if denial != "no shared memory":
                assert client.transport == "tcp"
                with pytest.raises(ValueError, match="Unix sockets allowed on both sides"):
                    gp.ParameterServerClient(address, transport="shm")
        finally:
            done.set()

    run_ranks(2, work, CONTEXT.Event(), CONTEXT.Event())


@pytest.mark.parametrize("denial", DENIALS)
@pytest.mark.parametrize("denied", [[0], [1], [2], [0, 1, 2]], ids=str)
def test_a_group_forms_whatever_some_ranks_are_denied(denial, denied):
    def work(rank):
        if rank in denied:
            DENIALS[denial]()
        with gp.Group(connect_timeout=20) as group:
            with gp.DistributedOptimizer(
                weights := [np.ones(LENGTH)], gp.optim.SGD(0.5), "parameter_server", group=group
            ) as optimizer:
                optimizer.step([np.full(LENGTH, float(rank))])
            return summed(group), set(weights[0])

    assert run_ranks(3, work) == [({6}, {0.5})] * 3


def test_a_group_that_insists_on_shared_memory_says_why_it_cannot():
    def work(rank):
        if rank == 1:
            sandboxes.deny_unix_sockets()
        gp.Group(transport="shm")

    with Ranks(2, work) as ranks:
        for error in ranks.outcomes():
            assert isinstance(error, ValueError) and "Unix sockets allowed" in str(error)


@pytest.mark.parametrize("token", ["", "short"])
def test_only_what_fips_approves_is_hashed_with(token, tmp_path):
    """The rules of a FIPS build are put on hashlib and hmac, since this Python is not one."""

    def work(rank):
        def unapproved(*args, **options):
            raise ValueError("unsupported in FIPS mode")

        def checked_digest(key, message, digest, real=hmac.digest):
            return (real if len(key) >= 14 else unapproved)(key, message, digest)

        hashlib.md5 = hashlib.sha1 = hashlib.blake2b = hashlib.blake2s = unapproved
        hmac.digest = checked_digest
        server = gp.ParameterServer()
        with (
            gp.serve(server, token=token) as endpoint,
            gp.ParameterServerClient(endpoint.address, token=token) as client,
        ):
            client.initialize_parameters([np.ones(2)])
        server.save(path := tmp_path / f"{rank}.safetensors")
        assert set(gp.ParameterServer.load(path).snapshot()["0"]) == {1}
        with gp.Group(token=token) as group:
            return summed(group)

    assert run_ranks(2, work) == [{3}] * 2
