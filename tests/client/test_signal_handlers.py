"""A signal handler uses the client at every moment of another call on it."""

import itertools
import sys

import numpy as np
import pytest

import gradpool as gp

SIZE = 20_000  # large enough for shared memory
ONES, ZEROS = [np.ones(SIZE, "f")], [np.zeros(SIZE, "f")]


def with_handler(point, handler, call):
    """Runs `handler` at the nth place in `call` where Python could. Returns whether it came."""
    points = itertools.count()

    def profile(frame, event, _):
        ours = frame.f_globals["__name__"].startswith("gradpool._")
        if ours and event in ("call", "c_return") and next(points) == point:
            handler()

    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    return next(points) > point


def look(client):
    assert len(set(client.pull_parameters(min_version=0)["0"][:100])) == 1
    client.get_server_stats()


def leave_and_force(client):
    client.leave()
    client.force_aggregation()


@pytest.mark.parametrize(("shards", "compression"), [(1, None), (1, "fp16"), (2, None)])
@pytest.mark.parametrize("handler", [look, leave_and_force, "push"])
def test_both_calls_take_effect_once(rig, handler, shards, compression):
    servers = [gp.ParameterServer(optimizer=gp.optim.SGD(1)) for _ in range(shards)]
    client = rig.client(0, shards=servers, compression=compression)
    client.initialize_parameters(ZEROS)
    pushes, out = 0, [np.zeros(SIZE, "f")]

    def push():
        nonlocal pushes
        try:
            client.push_gradients(ONES)
            pushes += 1
        except RuntimeError as error:
            assert "signal handler" in str(error)

    for point in itertools.count(step=shards * 2 - 1):
        before = pushes
        came = with_handler(
            point,
            push if handler == "push" else lambda: handler(client),
            lambda: client.push_pull(ONES, out=out),
        )
        pushes += 1
        assert out[0].min() == out[0].max() and -pushes <= out[0][0] < -before, point
        assert [server.current_round() for server in servers] == [pushes] * shards, point
        if not came:
            break
    assert point > 30
    assert (client.pull_parameters()["0"] == -pushes).all()


@pytest.mark.parametrize("shards", [1, 2])
def test_a_handler_that_closes_ends_the_call_and_leaves_no_connection(rig, shards):
    servers = [gp.ParameterServer(optimizer=gp.optim.SGD(1)) for _ in range(shards)]
    rig.client(shards=servers).initialize_parameters(ZEROS)
    for point in itertools.count(step=shards * 4 - 1):
        client, before = rig.client(0, shards=servers), servers[0].current_round()
        client.pull_parameters()
        try:
            if not with_handler(point, client.close, lambda client=client: client.push_pull(ONES)):
                break
        except gp.GradpoolError as error:
            assert "closed" in str(error), point
        stats = servers[0].stats()
        assert stats.active_workers == 0 and stats.current_version - before in (0, 1), point
    assert point > 30
