"""Every setting of `Group` in every mode: it has its effect, or it says that it has none.

A new constructor argument fails here until it has a row in `EFFECTS`.
"""

import inspect
import ssl
import threading
import warnings

import numpy as np
import pytest
import trustme

import gradpool as gp
from gradpool._collective import communicator_of
from support import namespaces
from support.ranks import PATIENCE, reserved_address, run_ranks, thread_outcomes
from support.tls import contexts
from support.warned import warns

SETTINGS = list(inspect.signature(gp.Group).parameters)
# The settings of two ranks that make each mode.
MODES = {
    "shared memory": [{}, {}],
    "tcp on one host": [{"transport": "tcp"}] * 2,
    "two hosts": [{"host": "a"}, {"host": "b"}],
}
EFFECTS = {}


def effect_of(*settings):
    return lambda check: EFFECTS.update(dict.fromkeys(settings, check))


def pair(mode, work=lambda group: group.barrier(), first=None, second=None):
    """What each of two ranks returns or raises. `first` and `second` are their further settings."""

    def main(rank, address):
        settings = {"address": address} | MODES[mode][rank] | ((first, second)[rank] or {})
        with gp.Group(rank, 2, **settings) as group:
            return work(group)

    return thread_outcomes(2, main)


def kinds(outcomes):
    return [type(outcome) for outcome in outcomes]


@effect_of("rank", "world_size")
def _(mode, monkeypatch):
    monkeypatch.setenv("RANK", "5")
    monkeypatch.setenv("WORLD_SIZE", "9")
    assert pair(mode, lambda group: (group.rank, group.world_size)) == [(0, 2), (1, 2)]


@effect_of("address")
def _(mode, monkeypatch):
    with reserved_address() as unused:
        monkeypatch.setenv("GRADPOOL_ADDRESS", unused)
        reached = pair(mode, lambda group: str(communicator_of(group).address))
    assert reached[0] == reached[1] != unused


@effect_of("advertise")
def _(mode, monkeypatch):
    def main(rank, address):
        settings = MODES[mode][rank % 2] | {"advertise": advertised if rank == 1 else None}
        with gp.Group(rank, 3, address, **settings) as group:
            peers = communicator_of(group)._network._peers
            return rank == 2 and peers[1].control.peer

    def work(_):
        return thread_outcomes(3, main)

    advertised = "127.0.0.9:5001"
    with namespaces.loopback_only() as name:  # since it listens on every interface
        assert run_ranks(1, work, hosts=[namespaces.Host(name, "")]) == [[False, False, advertised]]


@effect_of("host")
def _(mode, monkeypatch):
    def far_bytes(group):
        group.all_reduce(np.ones(100))
        return group.stats().bytes_sent_between_hosts

    assert pair(mode, far_bytes, {"host": "x"}, {"host": "x"}) == [0, 0]
    assert min(pair(mode, far_bytes, {"host": "x"}, {"host": "y"})) >= 400


@effect_of("transport")
def _(mode, monkeypatch):
    def shares_memory(group):
        return communicator_of(group)._network._peers[1 - group.rank].mailbox is not None

    assert pair(mode, shares_memory) == [mode == "shared memory"] * 2
    assert pair(mode, shares_memory, {"transport": "tcp"}) == [False] * 2
    insisted = pair(mode, shares_memory, {"transport": "shm"})
    assert (
        insisted == [True] * 2 if mode == "shared memory" else kinds(insisted) == [ValueError] * 2
    )


@effect_of("token")
def _(mode, monkeypatch):
    def main(rank, address):
        if rank == 1:
            with pytest.raises(gp.AuthenticationError):
                gp.Group(rank, 2, address, **MODES[mode][rank])
        gp.Group(rank, 2, address, token="given", **MODES[mode][rank]).close()

    monkeypatch.setenv("GRADPOOL_TOKEN", "overridden")
    assert thread_outcomes(2, main) == [None, None]


@effect_of("tls")
def _(mode, monkeypatch):
    server, client = contexts(trustme.CA())

    def main(rank, address):
        if rank == 1:
            with pytest.raises(gp.AuthenticationError, match="TLS is required"):
                gp.Group(rank, 2, address, **MODES[mode][rank])
        gp.Group(rank, 2, address, tls=(server, client)[rank], **MODES[mode][rank]).close()

    assert thread_outcomes(2, main) == [None, None]


@effect_of("insecure")
def _(mode, monkeypatch):
    def work(_):
        with pytest.raises(ValueError, match="beyond loopback"):
            gp.Group(0, 2, "0.0.0.0:5000", **MODES[mode][0])
        first, second = {"address": "0.0.0.0:5000", "insecure": True}, {"address": "127.0.0.1:5000"}
        return pair(mode, first=first, second=second)

    with namespaces.loopback_only() as name:
        assert run_ranks(1, work, hosts=[namespaces.Host(name, "127.0.0.1")]) == [[None, None]]


@effect_of("timeout")
def _(mode, monkeypatch):
    gave_up = threading.Event()

    def work(group):
        if group.rank == 1:
            return gave_up.wait(PATIENCE)
        try:
            group.barrier()
        finally:
            gave_up.set()

    error, _ = pair(mode, work, {"timeout": 0.1})
    assert isinstance(error, gp.TimeoutError) and "after 0.1 s" in str(error)


@effect_of("connect_timeout")
def _(mode, monkeypatch):
    for rank, settings in enumerate(MODES[mode]):
        with reserved_address() as address, pytest.raises(gp.TimeoutError, match=r"within 0\.1 s"):
            gp.Group(rank, 2, address, connect_timeout=0.1, **settings)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("setting", SETTINGS)
def test_each_setting_has_its_effect_in_each_mode(setting, mode, monkeypatch):
    EFFECTS[setting](mode, monkeypatch)


def test_a_group_of_one_takes_a_larger_jobs_settings_without_a_word():
    """So that one script serves every size."""
    settings = {"host": "a", "token": "t", "insecure": True, "transport": "shm", "timeout": 1}
    with warnings.catch_warnings(action="error"):
        gp.Group(**settings, tls=contexts(trustme.CA())[0], connect_timeout=1).close()
        gp.Group(0, 1, "127.0.0.1:5000").close()


def test_an_address_without_any_rank_warns_of_the_group_of_one():
    with warns("address= has no effect.*pass rank=") as caught:
        assert gp.Group(address="127.0.0.1:5000").world_size == 1
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("ignore:ssl.PROTOCOL_TLS is deprecated")
@pytest.mark.parametrize("mode", MODES)
def test_a_context_that_verifies_nobody_warns(mode):
    server, _ = contexts(trustme.CA())
    with warns("tls= context verifies nobody") as caught:
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS)
        assert pair(mode, first={"tls": server}, second={"tls": trusting}) == [None, None]
    assert [each.filename for each in caught if each.category is UserWarning] == [__file__]


@pytest.mark.parametrize("setting", SETTINGS)
def test_assigning_to_a_setting_says_that_it_does_nothing(setting):
    with gp.Group() as group:
        if setting in ("rank", "world_size"):
            with pytest.raises(AttributeError):
                setattr(group, setting, 3)
        else:
            with pytest.warns(UserWarning, match=f"Group.{setting} has no effect"):
                setattr(group, setting, 3)
