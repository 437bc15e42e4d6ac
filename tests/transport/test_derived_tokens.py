"""Derived tokens: what they say, and who can prove them to whom."""

import contextlib
import hmac
import queue
import select
import time
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradpool import AuthenticationError, derive_token
from gradpool._transport import Address, Claims, Credentials, Deadline, Listener, dial
from gradpool._transport.tokens import claims_of

ROOT = "the root"
WORKER = derive_token(ROOT, worker_id=3, max_weight=500)


def shake_hands(listeners, clients, *, tls=None, transport="tcp", check_claims=lambda claims: None):
    """The claims that the listener has admitted."""
    admitted = queue.SimpleQueue()

    def handler(connection):
        admitted.put((connection.is_local, connection.principal))
        with contextlib.closing(connection):
            connection.wait(select.POLLIN, Deadline(30))  # until the client hangs up

    here, credentials = Address("127.0.0.1", 0), Credentials.of(listeners, tls)
    listener = Listener(here, "server", credentials, handler, check_claims=check_claims)
    listener.start()
    with contextlib.closing(listener):
        credentials = Credentials.of(clients, tls)
        connection = dial(listener.address, "server", credentials, transport, Deadline(30))
        connection.close()
        found = dict(admitted.get(timeout=30) for _ in range(1 + connection.is_local))
    claims = found[connection.is_local].claims
    assert connection.is_local == (transport == "shm" and claims is None)
    return claims


def test_a_token_is_its_claims_and_their_hmac():
    claims = "gp1:worker=3:max-weight=500.0"
    assert f"{claims}:{hmac.digest(b'the root', claims.encode(), 'sha256').hex()}" == WORKER
    before = time.time()
    observer = claims_of(derive_token(ROOT, expires=timedelta(days=30)).encode())
    assert observer.worker_id is None
    assert before - 0.001 <= observer.expires / 1000 - 30 * 86400 <= time.time() + 0.001


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.integers(0, 2**63 - 1),
    st.none() | st.floats(0, exclude_min=True, allow_infinity=False),
    st.none() | st.timedeltas(),
)
def test_claims_come_back_exactly(worker_id, max_weight, expires):
    token = derive_token(ROOT, worker_id=worker_id, max_weight=max_weight, expires=expires)
    claims = claims_of(token.encode())
    assert claims[:2] == (worker_id, max_weight)
    assert claims.token(ROOT.encode()).decode() == token


@pytest.mark.parametrize(
    ("root", "options", "error", "words"),
    [
        ("", {}, ValueError, "empty"),
        (None, {}, TypeError, "string"),
        (WORKER, {"worker_id": 4}, ValueError, "itself derived"),
        (ROOT, {"worker_id": -1}, ValueError, "worker_id"),
        (ROOT, {"max_weight": 1}, ValueError, "needs worker_id"),
        (ROOT, {"worker_id": 0, "max_weight": float("nan")}, ValueError, "max_weight"),
        (ROOT, {"expires": 30}, TypeError, "timedelta"),
    ],
)
def test_bad_arguments_are_named(root, options, error, words):
    with pytest.raises(error, match=words):
        derive_token(root, **options)


@pytest.mark.parametrize("transport", ["tcp", "shm"])
@pytest.mark.parametrize("tls", [None, False])
def test_the_listener_learns_the_claims(tls, transport):
    assert shake_hands(ROOT, WORKER, tls=tls, transport=transport) == Claims(3, 500.0)
    assert shake_hands(ROOT, derive_token(ROOT), tls=tls, transport=transport) == Claims()
    assert shake_hands(ROOT, ROOT, tls=tls, transport=transport) is None


@pytest.mark.parametrize("tls", [None, False])
def test_an_altered_token_is_refused(tls):
    for token in (
        WORKER.replace("worker=3", "worker=4"),
        WORKER.replace("worker=3", "worker=03"),
        WORKER.replace("500.0", "5000.0"),
        WORKER.replace(":max-weight=500.0", ""),
        WORKER[:-1],
        WORKER[-64:],
        derive_token("another root", worker_id=3, max_weight=500),
        Claims(4).token(WORKER.encode()).decode(),
    ):
        with pytest.raises(AuthenticationError) as caught:
            shake_hands(ROOT, token, tls=tls)
        assert token[-32:] not in str(caught.value)


def test_a_worker_can_listen_only_for_its_own_ranks():
    assert shake_hands(WORKER, WORKER) is None
    for other in (ROOT, derive_token(ROOT, worker_id=4), Claims(4).token(WORKER.encode())):
        with pytest.raises(AuthenticationError, match="start it with the root token"):
            shake_hands(WORKER, other)


def test_a_listener_that_knows_no_roles_admits_only_the_root():
    with pytest.raises(AuthenticationError, match="does not admit worker 3's token"):
        shake_hands(ROOT, WORKER, check_claims=None)
