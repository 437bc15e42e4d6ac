"""What every transport promises of pushing, pulling and statistics."""

import socket
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
import torch

import gradpool as gp
from gradpool._client.base_versions import BaseVersions
from gradpool._client.calls import ClientCalls, core_of
from gradpool._transport import Deadline
from support.servers import assert_same_bits, eventually, f32

SGD = gp.optim.SGD
MODEL = {"w": f32(1, 2), "b": f32(3)}


def values(pulled):
    return {name: array.tolist() for name, array in pulled.items()}


def test_the_transport_is_the_one_asked_for(rig):
    rig.start()
    assert rig.client().transport == rig.transport
    assert rig.client(transport="auto").transport == rig.transport.replace("tcp", "shm")


def test_every_dtype_and_shape_makes_the_round_trip(rig):
    rng = np.random.default_rng(0)
    dtypes = [
        "f4",
        "f8",
        "f2",
        ml_dtypes.bfloat16,
        "?",
        "i1",
        "u1",
        "i2",
        "u2",
        "i4",
        "u4",
        "i8",
        "u8",
    ]
    shapes = [(), (0,), (3, 0, 2), (1,), (7, 3), (20_001,)]

    def model():
        return {
            f"{np.dtype(dtype)} {shape} \u00e9\n": np.array(rng.uniform(0, 100, shape)).astype(
                dtype
            )
            for shape in shapes
            for dtype in dtypes
        }

    rig.start()
    client, first, second = rig.client(0), model(), model()
    assert client.initialize_parameters(first) is True
    assert_same_bits(client.pull_parameters(), first)
    assert client.submit_update(second) is True
    assert_same_bits(client.pull_parameters(), second)
    assert_same_bits(client.snapshot(), second)


def test_thousands_of_tensors_of_odd_sizes_make_the_round_trip(rig):
    for size in (3, 2101):  # packed, and gathered past the limit of one system call
        model = [np.full(size, index, "f") for index in range(1300)]
        rig.start(model, optimizer=SGD(1))
        client = rig.client(0)
        client.push_gradients({"7": model[7]})
        pulled = list(client.push_pull([-array for array in model]).values())
        assert [set(array) for array in pulled] == [{i if i == 7 else 2 * i} for i in range(1300)]


def test_a_later_initialisation_changes_nothing_but_must_match(rig):
    rig.start()
    first, second = rig.client(0), rig.client(1)
    assert first.initialize_parameters(MODEL) is True
    assert second.initialize_parameters({"b": f32(9), "w": f32(9, 9)}) is False
    for other in (
        {"w": f32(1, 2)},
        MODEL | {"x": f32(1)},
        MODEL | {"b": f32(1, 2)},
        MODEL | {"b": np.zeros(1)},
    ):
        with pytest.raises(gp.TensorMismatchError, match=r"'b'|'x'"):
            second.initialize_parameters(other)
    assert_same_bits(second.pull_parameters(), MODEL)


def test_one_of_many_racing_initialisations_wins(rig):
    rig.start()
    clients = [rig.client(node) for node in range(8)]
    calls = [
        rig.background(client.initialize_parameters, [np.full(100_000, node, "f"), f32(node)])
        for node, client in enumerate(clients)
    ]
    (winner,) = [node for node, call in enumerate(calls) if call.result()]
    assert [set(array) for array in clients[0].pull_parameters().values()] == [{winner}] * 2


def test_before_initialisation_calls_raise_unless_they_name_a_version(rig):
    server = rig.start(optimizer=SGD(1))
    client = rig.client(0)
    assert client.get_server_stats().num_parameters == 0
    for call in (
        client.pull_parameters,
        client.snapshot,
        client.gradient_arrays,
        lambda: client.push_gradients(MODEL),
    ):
        with pytest.raises(gp.NotInitializedError):
            call()
    waiting = rig.background(client.pull_parameters, min_version=0)
    server.initialize(MODEL)
    assert_same_bits(waiting.result(), MODEL)


@pytest.mark.parametrize("deterministic", [True, False])
def test_synchronous_rounds_follow_torch_with_weights_clipping_and_a_schedule(rig, deterministic):
    rng = np.random.default_rng(1)
    reference = [torch.tensor(rng.normal(size=s), requires_grad=True) for s in [(70, 130), (5,)]]
    optimizer = torch.optim.AdamW(reference)
    rig.start(reference, num_nodes=3, clip_grad_norm=40, deterministic=deterministic)
    clients = [rig.client(node) for node in range(3)]
    for step in range(8):
        lr, weights = 0.1 / (step + 1), rng.uniform(1, 9, 3)
        gradients = [[rng.normal(size=p.shape) * (step % 3) for p in reference] for _ in clients]
        calls = [
            rig.background(client.push_pull, own, weight=weight, optimizer=gp.optim.AdamW(lr))
            for client, own, weight in zip(clients, gradients, weights, strict=True)
        ]
        for index, parameter in enumerate(reference):
            mean = np.average([own[index] for own in gradients], 0, weights)
            parameter.grad = torch.tensor(mean)
        norm = torch.nn.utils.clip_grad_norm_(reference, 40)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        for call in calls:
            for actual, expected in zip(call.result().values(), reference, strict=True):
                np.testing.assert_allclose(actual, expected.detach(), rtol=1e-9, atol=1e-12)
        assert clients[0].get_server_stats().last_gradient_norm == pytest.approx(norm.item())


def test_a_push_returns_at_once_and_a_pull_waits_for_its_round(rig):
    rig.start(MODEL, num_nodes=2, optimizer=SGD(1))
    first, second = rig.client(0), rig.client(1)
    gradient = f32(2, 2)
    assert first.push_gradients({"w": gradient}) == 1
    gradient[:] = 100  # the server must have its own copy by now
    assert first.get_local_version() == 0
    assert values(first.pull_parameters(min_version=0)) == values(MODEL)
    waiting = rig.background(first.pull_parameters)
    assert second.push_gradients({"w": f32(4, 6), "b": None}) == 1
    assert values(waiting.result()) == {"w": [-2, -2], "b": [3]}
    assert first.get_local_version() == second.get_local_version() == 1


@pytest.mark.parametrize("deterministic", [True, False])
def test_missing_gradients_count_as_zero_and_unheld_tensors_rest(rig, deterministic):
    model = {"a": f32(0), "b": f32(0), "rest": f32(1), "mean": f32(0), "count": np.int32(0)}
    settings = {"optimizer": SGD(1, momentum=0.5, weight_decay=1), "deterministic": deterministic}
    rig.start(model, ["mean"], num_nodes=2, **settings)
    first, second = rig.client(0), rig.client(1)
    first.push_gradients({"a": f32(4), "b": f32(4), "mean": f32(7), "count": np.int32(5)})
    pulled = second.push_pull({"a": f32(8)}, weight=3)
    assert values(pulled) == {"a": [-7], "b": [-1], "rest": [1], "mean": [7], "count": 5}


def test_the_lowest_node_that_gives_an_optimizer_decides_for_that_step(rig):
    rig.start([f32(0)], num_nodes=3, optimizer=SGD(1))
    clients = [rig.client(node) for node in range(3)]
    for optimizers, expected in [([None, SGD(10), SGD(100)], -10), ([None] * 3, -11)]:
        for node in (2, 1, 0):
            clients[node].push_gradients([f32(1)], optimizer=optimizers[node])
        assert values(clients[0].pull_parameters()) == {"0": [expected]}


def test_parameter_groups_step_each_tensor_with_its_own_optimizer(rig):
    rig.start(MODEL | {"count": np.int64(0)})
    client, groups = rig.client(0), {"w": SGD(1), "b": gp.optim.Adagrad(0.5)}
    pulled = client.push_pull({"w": f32(1, 1), "b": f32(4)}, optimizer=groups)
    assert values(pulled) == {"w": [0, 1], "b": [2.5], "count": 0}
    with pytest.raises(gp.TensorMismatchError, match="no entry for 'b'"):
        client.push_gradients(MODEL, optimizer={"w": SGD(1)})
    with pytest.raises(ValueError, match=r"'b' took its first step with Adagrad.*SGD"):
        client.push_gradients(MODEL, optimizer=SGD(1))


def test_an_optimizer_is_refused_if_it_would_change_the_class_of_anothers_tensor(rig):
    rig.start(MODEL, num_nodes=2, optimizer=SGD(1))
    first, second = rig.client(0), rig.client(1)
    first.push_gradients({"w": f32(1, 1)})
    first.force_aggregation()
    first.push_gradients({"w": f32(2, 2)})
    with pytest.raises(ValueError, match="'w' took its first step with SGD"):
        second.push_gradients({"b": f32(2)}, optimizer=gp.optim.Adam())
    assert values(second.push_pull({"b": f32(2)})) == {"w": [-1, 0], "b": [2]}


@pytest.mark.parametrize(
    ("gradients", "options", "error", "message"),
    [
        ({"x": f32(1)}, {}, gp.TensorMismatchError, "gradient 'x' from worker 1"),
        ({"b": f32(1, 1)}, {}, gp.TensorMismatchError, r"'b' from worker 1 has shape \(2,\)"),
        ({"b": np.array([1])}, {}, gp.TensorMismatchError, "dtype int64"),
        ({"w": f32(1, 1), "b": f32(np.nan)}, {}, gp.NonFiniteError, "gradient 'b' from worker 1"),
        ({"b": {"nested": f32(1)}}, {}, TypeError, "flat"),
        (MODEL, {"weight": float("inf")}, ValueError, "weight"),
        (MODEL, {"optimizer": torch.optim.SGD}, TypeError, "gradpool.optim"),
        (MODEL, {"staleness": 2}, TypeError, "Staleness"),
        (MODEL, {"base_version": 7}, gp.StaleUpdateError, "version 7"),
    ],
)
def test_a_refused_push_leaves_the_round_as_it_was(rig, gradients, options, error, message):
    rig.start(MODEL, num_nodes=2, optimizer=SGD(1))
    first, second = rig.client(0), rig.client(1)
    first.push_gradients({"b": f32(2)})
    for push in (second.push_gradients, second.push_pull):
        with pytest.raises(error, match=message) as caught:
            push(gradients, **options)
        assert type(caught.value) is error
    stats = second.get_server_stats()
    assert (stats.total_pushes, stats.rejected_updates, stats.waiting_for) == (1, 2, [1])
    assert values(second.push_pull({"b": f32(4)})) == {"w": [1, 2], "b": [0]}


def test_contributions_that_do_not_fit_the_round_are_refused(rig):
    rig.start(MODEL, num_nodes=2)
    first, second = rig.client(0), rig.client(1)
    with pytest.raises(ValueError, match="no optimizer"):
        first.push_gradients(MODEL)
    with pytest.raises(ValueError, match="worker_id"):
        rig.client().submit_update(MODEL)
    with pytest.raises(ValueError, match="from 0 to 1"):
        rig.client(2)
    assert first.submit_update(MODEL) is False
    with pytest.raises(gp.DuplicateUpdateError):
        first.submit_update(MODEL)
    with pytest.raises(ValueError, match="gradients to a round that holds parameters"):
        second.push_gradients(MODEL, optimizer=SGD(1))
    assert second.submit_update(MODEL) is True


def test_the_base_is_the_last_pull_and_a_push_can_only_tighten_the_limit(rig):
    rig.start(optimizer=SGD(1), staleness=gp.Staleness(2, 0.5))
    client, one = rig.client(0), {"b": f32(8)}
    client.initialize_parameters(MODEL)
    client.push_gradients(one)
    client.push_gradients(one)
    assert values(client.pull_parameters(["w"])) == {"w": [1, 2]}
    with pytest.raises(gp.StaleUpdateError, match="limit of 1"):
        client.push_gradients(one, staleness=gp.Staleness(1))
    client.push_gradients(one, staleness=gp.Staleness(factor=0.25))
    with pytest.raises(gp.StaleUpdateError, match="limit of 2"):
        client.push_gradients(one, staleness=gp.Staleness(99))
    assert values(client.snapshot())["b"] == [-9.5]
    assert values(client.push_pull(one))["b"] == [-17.5]
    assert client.get_server_stats().staleness_histogram == {0: 2, 1: 1, 2: 1}


def test_pulls_write_into_arrays_and_tensors_of_any_strides(rig):
    model = {"w": np.arange(6, dtype="f").reshape(2, 3), "h": np.ones(4, ml_dtypes.bfloat16)}
    rig.start(model, optimizer=SGD(1))
    client = rig.client(0)
    out = {
        "w": np.zeros((3, 2), ">f4").T,
        "h": torch.zeros(4, dtype=torch.bfloat16, requires_grad=True),
    }
    pulled = client.push_pull({"w": torch.ones(3, 2, dtype=torch.float64).T}, out=out)
    assert pulled["w"] is out["w"]
    assert values(out) == {"w": [[-1, 0, 1], [2, 3, 4]], "h": [1] * 4}
    only = np.zeros(4, ml_dtypes.bfloat16)
    assert client.pull_parameters(["h"], out=[only])["h"] is only
    assert only.tolist() == [1] * 4


def test_a_bad_out_is_refused_before_the_push(rig):
    server = rig.start(MODEL, optimizer=SGD(1))
    client = rig.client(0)
    for out in ({"w": f32(0, 0)}, {"w": f32(0), "b": f32(0)}, {"w": np.zeros(2), "b": f32(0)}):
        with pytest.raises(gp.TensorMismatchError, match="output"):
            client.push_pull(MODEL, out=out)
    with pytest.raises(ValueError, match="read-only"):
        client.push_pull(MODEL, out=server.snapshot())
    with pytest.raises(gp.TensorMismatchError, match="'x'"):
        client.pull_parameters(["x"])
    with pytest.raises(TypeError, match="list of tensor names"):
        client.pull_parameters("w")
    assert server.current_round() == 0


@pytest.mark.parametrize("size", [4, 100_000])
def test_out_may_be_the_gradients_and_pulled_arrays_are_the_callers(rig, size):
    rig.start([np.zeros(size, "f")], optimizer=SGD(1))
    client, both = rig.client(0), [np.ones(size, "f")]
    client.push_pull(both, out=both)
    client.pull_parameters()["0"][:] = 9
    assert set(both[0]) == set(client.pull_parameters()["0"]) == {-1}


def test_gradient_arrays_can_be_reused_as_soon_as_a_push_returns(rig):
    rig.start({"w": np.zeros(50_000, "f"), "b": f32(0)}, num_nodes=2, optimizer=SGD(1))
    first, second = rig.client(0), rig.client(1)
    arrays = first.gradient_arrays()
    assert not arrays["w"].any() and first.gradient_arrays()["w"] is arrays["w"]
    arrays["w"][:] = 2
    first.push_gradients(arrays)
    arrays["w"][:], arrays["b"][:] = 100, 4
    assert set(second.push_pull({})["w"]) == {-1}
    second.push_gradients({})
    pulled = first.push_pull({"b": arrays["b"]})
    assert (set(pulled["w"]), set(pulled["b"])) == ({-1}, {-2})
    arrays["w"][-1] = np.inf
    with pytest.raises(gp.NonFiniteError, match="'w'"):
        first.push_gradients(arrays)


@pytest.mark.parametrize("own_arrays", [False, True])
def test_a_push_outlives_its_timeout_and_a_pull_resumes(rig, own_arrays):
    rig.start([np.zeros(50_000, "f")], num_nodes=2, optimizer=SGD(1))
    first, second = rig.client(0, timeout=1), rig.client(1)
    gradients = first.gradient_arrays() if own_arrays else {"0": np.zeros(50_000, "f")}
    gradients["0"][:] = 2
    with pytest.raises(gp.TimeoutError, match="timeout of 1 s") as caught:
        first.push_pull(gradients)
    assert isinstance(caught.value, TimeoutError)
    gradients["0"][:] = 100
    second.push_gradients({})
    assert set(first.pull_parameters()["0"]) == {-1}


def test_snapshots_stay_as_they_were_through_commits_and_a_close(rig):
    rig.start({"w": np.zeros(20_000, "f"), "frozen": f32(5)}, optimizer=SGD(1))
    reader, writer = rig.client(), rig.client(0)
    held = []
    for _ in range(80):  # more than there are shared planes
        held.append(reader.snapshot())
        writer.push_gradients({"w": np.full(20_000, -1, "f")})
    if rig.transport != "tcp":
        assert np.shares_memory(held[0]["frozen"], held[1]["frozen"])
    reader.close()
    eventually(lambda: writer.push_gradients({"w": np.ones(20_000, "f"), "frozen": f32(1)}) > 170)
    for version, snapshot in enumerate(held):
        assert (snapshot.version, set(snapshot["w"]), set(snapshot["frozen"])) == (
            version,
            {version},
            {5},
        )
        assert not snapshot["w"].flags.writeable


def test_spare_memory_goes_back_after_a_burst_of_readers(rig):
    model = [np.zeros(2**18, "f")]
    server = rig.start(model, optimizer=SGD(1))
    client, held = rig.client(0), []
    for _ in range(10):
        held.append(server.snapshot())
        client.push_pull(model)
    assert client.get_server_stats().memory_usage_mb >= 11
    held.clear()
    eventually(lambda: client.get_server_stats().memory_usage_mb < 3.1)
    assert set(client.push_pull([np.ones(2**18, "f")])["0"]) == {-1}


def test_concurrent_pushes_all_count_and_readers_see_single_versions(rig):
    model = {name: np.zeros(size, "f") for name, size in [("a", 40_000), ("b", 3), ("c", 9_000)]}
    server = rig.start(model, optimizer=SGD(1))
    gradients = {name: array - 1 for name, array in model.items()}
    done = threading.Event()

    def push(client):
        return [client.push_gradients(gradients) for _ in range(60)]

    def read(pull):
        seen = []
        while not done.is_set() or not seen:
            (value,) = np.unique(np.concatenate(list(pull().values())))
            seen.append(value)
        return seen

    readers = [
        rig.background(read, f) for f in (rig.client().pull_parameters, rig.client().snapshot)
    ]
    shared = rig.client(9)  # two threads on one client
    pushers = [rig.background(push, c) for c in (rig.client(0), rig.client(1), shared, shared)]
    try:
        assert sorted(v for pusher in pushers for v in pusher.result()) == list(range(1, 241))
    finally:
        done.set()
    for reader in readers:
        assert reader.result() == sorted(reader.result())
    assert set(server.snapshot()["a"]) == {240}


def test_statistics_count_what_happened(rig):
    model = [np.zeros(2**18, "f")]
    server = rig.start(model, num_nodes=3, optimizer=SGD(1, momentum=0.9))
    first, second, observer = rig.client(0), rig.client(2), rig.client()
    first.push_gradients(model)
    observer.force_aggregation()
    first.pull_parameters()
    observer.snapshot()
    second.push_gradients(model)
    stats = observer.get_server_stats()
    assert isinstance(stats, gp.ParameterServerStats)
    assert (stats.num_parameters, stats.total_pushes, stats.total_pulls) == (1, 2, 2)
    assert (stats.current_version, stats.pending_updates, stats.waiting_for) == (1, 1, [0, 1])
    assert stats.active_workers == 2
    assert stats.memory_usage_mb == 4  # two versions, the momentum and the pending push
    assert stats.bytes_received == pytest.approx(2**21, abs=2000)
    assert stats.bytes_sent == pytest.approx(2**21, abs=2000)
    assert [(w.worker_id, w.state, w.updates) for w in stats.workers] == [
        (0, "connected", 1),
        (2, "connected", 1),
    ]
    second.close()
    assert (server.stats().active_workers, server.stats().pending_updates) == (1, 1)


def test_closing_ends_a_wait_and_later_calls_say_so(rig):
    server = rig.start(MODEL, num_nodes=2, optimizer=SGD(1))
    client = rig.client(0)
    waiting = rig.background(client.push_pull, MODEL)
    eventually(server.pending_updates_count)
    client.close()
    client.close()
    for call in (waiting.result, client.pull_parameters):
        with pytest.raises(gp.GradpoolError, match="closed"):
            call()
    assert values(rig.client(1).push_pull(MODEL)) == {"w": [0, 0], "b": [0]}


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_a_tensor_over_2_gib_makes_the_round_trip(rig):
    size = 2**29 + 1001
    marks = [0, 2**28, 2**29 - 1, 2**29, size - 1]
    tensor = np.zeros(size, "f")
    rig.start([tensor], optimizer=SGD(1))
    tensor[marks] = [1, 2, 3, 4, 5]
    rig.client(0, timeout=280).push_pull([tensor], out=[tensor])
    assert tensor[marks].tolist() == [-1, -2, -3, -4, -5]
    assert np.count_nonzero(tensor.view("u4")) == 5


@pytest.mark.parametrize(
    ("server", "options", "error", "message"),
    [
        ("localhost", {}, ValueError, "malformed address 'localhost'"),
        (5000, {}, TypeError, "address"),
        ([], {}, ValueError, "empty"),
        (None, {"transport": "udp"}, ValueError, "'udp'"),
        (None, {"worker_id": -1}, ValueError, "worker_id"),
        (None, {"timeout": 0}, ValueError, "timeout"),
        (None, {"compression": "zip"}, ValueError, "'zip'"),
        (None, {"pull_compression": "int2"}, ValueError, "'int2'"),
    ],
)
def test_bad_arguments_are_named(server, options, error, message):
    with pytest.raises(error, match=message):
        gp.ParameterServerClient(gp.ParameterServer() if server is None else server, **options)


def test_a_port_in_use_is_named():
    with gp.serve(gp.ParameterServer()) as endpoint, pytest.raises(OSError, match=endpoint.address):
        gp.serve(gp.ParameterServer(), endpoint.address)


def test_a_long_wait_for_a_server_is_mentioned_once(monkeypatch, caplog):
    monkeypatch.setattr(sys.modules["gradpool._transport.dial"], "_SILENT_SECONDS", 0)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(gp.ServerUnavailableError, match=address):
            gp.ParameterServerClient(address, connect_timeout=0.5)
    assert caplog.text.count(f"still trying to reach a server at {address}") == 1


def test_a_timeout_names_the_limit_that_ended_the_call():
    with gp.ParameterServerClient(gp.ParameterServer(), 0) as client:
        core = core_of(client)
        with pytest.raises(gp.TimeoutError, match=r"timeout of 0(\.\d+)? s"):
            ClientCalls(core, BaseVersions(), Deadline(0.3)).pull_parameters(min_version=0)
