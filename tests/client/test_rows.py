"""Sparse rows through a server, against torch.optim on sparse gradients."""

import asyncio
import contextlib
import shutil

import ml_dtypes
import numpy as np
import pytest
import torch

import gradpool as gp
from gradpool._client.client import core_of
from gradpool._protocol import messages as protocol
from gradpool._tensors import row_payload
from gradpool._tensors.layout import Layout
from gradpool._tensors.row_payload import RowSet
from gradpool._tensors.rows import TableRows
from gradpool._transport import Broken
from support.disk import features_of
from support.journalled import Journalled
from support.servers import TRANSPORTS, Rig, assert_same_bits

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

NAMES = ["SGD", "Adagrad", "SparseAdam"]
HEIGHT, WIDTH = 23, 7  # so that shards cut the table in mid-row
SGD = gp.optim.SGD(1)


@pytest.fixture(params=TRANSPORTS)
def rig(request):
    with Rig(request.param) as rig:
        yield rig


@pytest.fixture
def local():
    with Rig("local") as rig:
        yield rig


def model(dtype=np.float64):
    random = np.random.default_rng(0)
    return {
        "bias": random.random(3).astype(dtype),
        "table": random.random((HEIGHT, WIDTH)).astype(dtype),
    }


def some_rows(random, most=9):
    count = random.integers(most)
    return gp.Rows(random.integers(HEIGHT, size=count), random.normal(size=(count, WIDTH)))


def dense(rows):
    gradient = np.zeros((HEIGHT, WIDTH))
    np.add.at(gradient, rows.indices, rows.values)
    return gradient


class Reference:
    """torch.optim in float64, on the weighted mean of a round's gradients."""

    def __init__(self, name, initial, clip=None):
        self.tensors = {k: torch.tensor(v.astype(np.float64)) for k, v in initial.items()}
        self._optimizer = getattr(torch.optim, name)(self.tensors.values(), 0.1)
        self._clip = clip

    def step(self, pushes, shares):
        for name, tensor in self.tensors.items():
            ids, values = [], []
            for push, share in zip(pushes, shares, strict=True):
                if name in push and share:
                    rows = push[name]
                    rows = rows if isinstance(rows, gp.Rows) else gp.Rows(range(len(rows)), rows)
                    ids.append(np.array(rows.indices, np.int64))
                    values.append(share * rows.values)
            tensor.grad = None
            if ids:
                ids, values = np.concatenate(ids)[None], np.concatenate(values)
                tensor.grad = torch.sparse_coo_tensor(ids, values, tensor.shape).coalesce()
        if self._clip is not None:
            gradients = [each.grad for each in self.tensors.values() if each.grad is not None]
            norm = torch.cat([each.values().flatten() for each in gradients]).norm()
            for each in gradients:
                each.mul_(min(self._clip / (norm + 1e-6), 1))
        self._optimizer.step()

    def check(self, pulled, tolerance=1e-10):
        for name, tensor in self.tensors.items():
            np.testing.assert_allclose(pulled[name].astype(float), tensor, tolerance, tolerance)


def cluster(rig, shards, workers, initial, options=None, **settings):
    servers = [rig.start(num_nodes=workers, **settings) for _ in range(shards)]
    options = {"shards": servers if shards > 1 else None, **(options or {})}
    clients = [rig.client(node, **options) for node in range(workers)]
    clients[0].initialize_parameters(initial)
    return clients


def train(clients, reference, rounds=8, first=0):
    """Rounds with repeated rows, empty pushes, zero weights, and a table that one sends dense."""
    for number in range(first, first + rounds):
        random, pushes = np.random.default_rng(number), []
        weights = [node + 1.0 for node in range(len(clients))]
        for node in range(len(clients)):
            pushes.append({"table": some_rows(random, 1 if number == 2 else 9)})
            if (number + node) % 2:
                pushes[-1]["bias"] = random.normal(size=3)
        if number in (4, 6):
            pushes[number // 6 * -1]["table"] = random.normal(size=(HEIGHT, WIDTH))
        if number == 3 and len(clients) > 1:
            weights[1] = 0
        for node in random.permutation(len(clients)):
            clients[node].push_gradients(pushes[node], weight=weights[node])
        reference.step(pushes, np.array(weights) / sum(weights))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("shards", "workers"), [(1, 1), (1, 3), (3, 2)])
def test_rounds_equal_torch(rig, name, shards, workers):
    clients = cluster(rig, shards, workers, model(), optimizer=getattr(gp.optim, name)(0.1))
    train(clients, reference := Reference(name, model()))
    reference.check(pulled := clients[0].pull_parameters())
    for ids in np.random.default_rng(0).integers(HEIGHT, size=(4, 30)), [22, 0, 7, 7], [], 5:
        rows = clients[-1].pull_rows("table", ids)
        assert_same_bits({"": rows}, {"": pulled["table"][np.array(ids, int)]})


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "settings", [{"deterministic": False}, {"clip_grad_norm": 2.0}, {"repeats": True}], ids=str
)
def test_rows_work_beside_other_settings(local, name, settings):
    clients = cluster(local, 1, 3, model(), optimizer=getattr(gp.optim, name)(0.1), **settings)
    reference = Reference(name, model(), settings.get("clip_grad_norm"))
    train(clients[:1] * 3 if "repeats" in settings else clients, reference)
    reference.check(clients[0].pull_parameters())


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_narrow_types_keep_steps_too_small_for_them(local, dtype):
    initial = model(dtype)
    clients = cluster(local, 2, 2, initial, optimizer=gp.optim.SGD(2**-14))
    for _ in range(512):
        clients[0].push_gradients({"table": gp.Rows([11, 11, 3], np.ones((3, WIDTH), dtype))})
        clients[1].push_gradients({"table": gp.Rows([11], 2 * np.ones((1, WIDTH)))})
    expected = initial["table"].astype(np.float32)
    expected[[11, 3]] -= np.array([[2], [0.5]], np.float32) / 32
    rows = clients[0].pull_rows("table", range(HEIGHT))
    np.testing.assert_allclose(rows.astype(float), expected.astype(dtype).astype(float), atol=2e-5)


def test_a_row_may_be_wider_than_a_shard_and_a_table_may_have_any_rank(local):
    initial = {"wide": np.arange(40.0).reshape(2, 4, 5), "flat": np.arange(9.0)}
    [client] = cluster(local, 7, 1, initial, optimizer=SGD)
    client.push_gradients([gp.Rows([1], np.ones((1, 4, 5))), gp.Rows([[8], [0]], np.ones((2, 1)))])
    np.testing.assert_equal(
        client.pull_rows("wide", [1, 0]), initial["wide"][::-1] - [[[1]], [[0]]]
    )
    assert client.pull_rows("flat", [8, 4, 0]).tolist() == [7, 4, -1]


def test_a_median_counts_missing_rows_as_zeros(local):
    clients = cluster(local, 2, 3, model(), optimizer=SGD, strategy=gp.AveragingStrategy.median())
    pushes = [some_rows(np.random.default_rng(seed), 60) for seed in range(3)]
    for client, rows in zip(clients, pushes, strict=True):
        client.push_gradients({"table": rows})
    expected = model()["table"] - np.median(list(map(dense, pushes)), axis=0)
    np.testing.assert_allclose(clients[0].pull_parameters()["table"], expected, atol=1e-12)


def test_staleness_counts_from_the_pull_of_rows(rig):
    rig.start(model(), optimizer=SGD, staleness=gp.Staleness(1, 0.5))
    slow, fast, push = rig.client(0), rig.client(1), {"table": gp.Rows([2], np.ones((1, WIDTH)))}
    slow.pull_rows("table", [2])
    fast.push_gradients(push, base_version=0)
    slow.push_gradients(push)
    with pytest.raises(gp.StaleUpdateError):
        slow.push_gradients(push)
    np.testing.assert_allclose(slow.pull_rows("table", 2), model()["table"][2] - 1.5)


def test_pull_rows_waits_for_the_round_and_writes_out(rig):
    first, second = cluster(rig, 2, 2, model(), optimizer=SGD)
    push, out = {"table": gp.Rows([11], np.ones((1, WIDTH)))}, torch.zeros(WIDTH, 2).double()
    first.push_gradients(push)
    waiting = rig.background(first.pull_rows, "table", torch.tensor([11, 0]), out=out.T)
    second.push_gradients(push)
    waiting.result()
    np.testing.assert_allclose(out.T, model()["table"][[11, 0]] - [[1], [0]])


def test_compression_covers_the_dense_tensors_and_leaves_rows_exact(rig):
    options = {"compression": "bf16"}
    clients = cluster(rig, 1, 2, model(), options, optimizer=SGD)
    rows = gp.Rows([4, 9], np.full((2, WIDTH), 1 / 3))
    for client in clients:
        client.push_gradients({"table": rows, "bias": np.full(3, 1 / 3)})
    pulled = clients[0].pull_parameters()
    np.testing.assert_equal(pulled["table"], model()["table"] - dense(rows))
    np.testing.assert_equal(pulled["bias"], model()["bias"] - float(ml_dtypes.bfloat16(1 / 3)))
    with pytest.warns(UserWarning, match="compression has no effect on a push of rows alone"):
        clients[0].push_gradients({"table": rows})
    with pytest.warns(UserWarning, match="pull_compression has no effect on pull_rows"):
        exact = rig.client(pull_compression="bf16").pull_rows("table", [4])
    np.testing.assert_equal(exact, pulled["table"][[4]])


def test_snapshots_stay_whole_and_traffic_follows_the_rows(rig):
    table = np.zeros((20_000, 16), np.float32)
    rig.start([table], optimizer=SGD)
    client, random, held = rig.client(0), np.random.default_rng(0), []
    for step in range(40):
        if step % 7 == 0:
            held = [*held[-1:], (client.snapshot(), table.copy())]
        before, ids = rig.server.stats(), random.integers(len(table), size=50)
        client.push_gradients([gp.Rows(ids, np.ones((50, 16), np.float32))])
        np.subtract.at(table, ids, 1)
        np.testing.assert_equal(client.pull_rows("0", ids), table[ids])
        after = rig.server.stats()
        assert after.bytes_received - before.bytes_received < 5000
        assert after.bytes_sent - before.bytes_sent < 5000
        for snapshot, expected in [*held, (rig.server.snapshot(), table)]:
            np.testing.assert_array_equal(snapshot["0"], expected)


@pytest.mark.parametrize("sparsify", ["to_sparse", "to_sparse_csr"])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_tensor_that_is_sparse_within_rows_is_refused_only_by_sparse_adam(local, sparsify):
    local.start(model())
    client, gradient = local.client(0), torch.eye(HEIGHT, WIDTH)
    push = {"table": getattr(gradient, sparsify)()}
    with pytest.raises(ValueError, match="parts of rows"):
        client.push_gradients(push, optimizer=gp.optim.SparseAdam())
    pulled = client.push_pull(push, optimizer=SGD)
    np.testing.assert_equal(pulled["table"], model()["table"] - gradient.numpy())


ROW = np.ones((1, WIDTH))


@pytest.mark.parametrize("shards", [1, 2])
def test_bad_rows_are_refused_and_change_nothing(local, shards):
    [client] = cluster(
        local, shards, 1, initial := model() | {"n": np.zeros(2, int)}, optimizer=SGD
    )
    for ids in [-1], [HEIGHT], [2**70], np.array([2**64 - 1], np.uint64), [1.0], [True], ["1"]:
        with pytest.raises(gp.TensorMismatchError, match="'table'"):
            client.push_gradients({"table": gp.Rows(ids, ROW)})
        with pytest.raises(gp.TensorMismatchError, match="'table'"):
            client.pull_rows("table", ids)
    for push in (
        {"table": gp.Rows([1, 2], ROW)},
        {"table": gp.Rows([1], ROW.astype(int))},
        {"table": torch.ones(2, WIDTH).to_sparse(1)},
        {"n": gp.Rows([1], np.ones(1))},
        {"other": gp.Rows([1], ROW)},
        [gp.Rows([1], ROW)],
    ):
        with pytest.raises(gp.TensorMismatchError):
            client.push_gradients(push)
    push = {"table": gp.Rows([HEIGHT - 1], ROW), "bias": np.ones(3)}
    with pytest.raises(gp.NonFiniteError, match="'table'"):
        client.push_gradients(push | {"table": gp.Rows([HEIGHT - 1], ROW * np.nan)})
    for optimizer in gp.optim.Adam(), gp.optim.SGD(momentum=0.9), gp.optim.Adagrad(weight_decay=1):
        with pytest.raises(ValueError, match="SGD without momentum, Adagrad or SparseAdam"):
            client.push_gradients(push, optimizer=optimizer)
    with pytest.raises(TypeError, match="not Rows"):
        client.submit_update(initial | push)
    assert_same_bits(client.pull_parameters(), initial)


@pytest.mark.parametrize("ids", [[-1], [HEIGHT], [2**63 - 1], [3, 3], [4, 2]], ids=str)
def test_the_server_checks_ids_for_itself(rig, ids):
    rig.start(model(), optimizer=SGD)
    core, layout = core_of(client := rig.client(0)), Layout.of(model())[0]
    rows = TableRows(1, 0, np.array(ids), np.ones((len(ids), WIDTH)))
    payload = row_payload.pack(layout, layout.read({"bias": np.ones(3)}, "", partial=True), [rows])
    with core.call() as call:
        push = protocol.Contribute(1, False, [0], rows=[RowSet.of(rows)])
        with pytest.raises(gp.TensorMismatchError, match="rows of 'table'"):
            core.backend.exchange(push, protocol.Accepted, call, payload)
        good = RowSet(1, 1, WIDTH, 0), bytes(8)
        for wanted in [(RowSet(1, 2, WIDTH, 0), rows.ids.tobytes() * 2)], [good, good]:
            pull = protocol.Pull([1], 0, 0.0, rows=wanted)
            with pytest.raises(gp.TensorMismatchError, match="rows of 'table'"):
                core.backend.exchange(pull, protocol.Parameters, call)
    assert_same_bits(client.pull_parameters(), model())


def test_an_optimizer_that_could_not_step_anothers_rows_is_refused(local):
    first, second = cluster(local, 1, 2, model(), optimizer=SGD)
    second.push_gradients({"table": gp.Rows([0], ROW)})
    with pytest.raises(ValueError, match="SparseAdam"):
        first.push_gradients({"bias": np.ones(3)}, optimizer=gp.optim.Adam())
    assert first.push_gradients({}) == 1


@pytest.mark.parametrize("lost", ["request", "reply"])
def test_a_large_push_and_pull_take_effect_once_across_a_broken_connection(lost, monkeypatch):
    with Rig("tcp") as rig:
        rig.start([np.zeros((9000, 64), np.float32)], optimizer=SGD)
        client, ids = rig.client(0), np.arange(0, 9000, 2)
        channel, cut = core_of(client).backend.channel, set()

        def call(request, *arguments, real=channel.call):
            if not getattr(request, "rows", None) or type(request) in cut:
                return real(request, *arguments)
            cut.add(type(request))
            if lost == "reply":
                real(request, *arguments)
            raise Broken("cut")

        monkeypatch.setattr(channel, "call", call)
        client.push_gradients([gp.Rows(ids, np.ones((len(ids), 64)))])
        assert (client.pull_rows("0", ids) == -1).all()
        assert len(cut) == 2


def test_a_custom_rule_refuses_rows(local):
    rule = gp.AveragingStrategy.custom(lambda inputs: {})
    [client] = cluster(local, 1, 1, model(), optimizer=SGD, strategy=rule)
    with pytest.raises(ValueError, match="custom rule"):
        client.push_gradients({"table": gp.Rows([0], ROW)})


def test_a_checkpoint_resumes_sparse_adam_and_names_it(local, tmp_path):
    reference, path = Reference("SparseAdam", model()), tmp_path / "model"
    train(cluster(local, 1, 1, model(), optimizer=gp.optim.SparseAdam(0.1)), reference, 3)
    local.server.save(path)
    assert "SparseAdam" in features_of(path)
    local.server = gp.ParameterServer.load(path)
    train([local.client(0)], reference, 3, first=3)
    reference.check(local.server.snapshot())


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("carried", [True, False])
def test_the_journal_replays_rows_and_an_open_round(local, tmp_path, deterministic, carried):
    settings = {"optimizer": gp.optim.SparseAdam(0.1), "deterministic": deterministic}
    clients, reference = cluster(local, 1, 2, model(), **settings), Reference("SparseAdam", model())
    (live := tmp_path / "live").mkdir()
    pushes = [{"table": gp.Rows([1, 5], ROW.repeat(2, 0)), "bias": np.ones(3)}, {}]
    with contextlib.ExitStack() as serving:
        serving.enter_context(gp.serve(local.server, checkpoint=live / "model", journal=True))
        train(clients, reference)
        clients[0].push_gradients(pushes[0])
        if carried:  # into the new segment that the last checkpoint begins
            serving.close()
        shutil.copytree(live, tmp_path / "copy")
    local.server = gp.ParameterServer.load(tmp_path / "copy" / "model")
    local.client(1).push_gradients(pushes[1])
    reference.step(pushes, [0.5, 0.5])
    reference.check(local.server.snapshot())


def test_the_asyncio_client_has_the_same_calls():
    async def main(server):
        async with gp.AsyncParameterServerClient(server, 0) as client:
            await client.push_gradients({"table": gp.Rows([3, 3], ROW.repeat(2, 0))})
            rows = await client.pull_rows("table", [3], min_version=1)
            return rows, await client.pull_rows({"table": [3], "bias": [1]})

    (server := gp.ParameterServer(optimizer=SGD)).initialize(model())
    rows = model()["table"][[3]] - 2
    expected = rows, {"table": rows, "bias": model()["bias"][[1]]}
    np.testing.assert_equal(asyncio.run(main(server)), expected)


@pytest.mark.parametrize("shards", [1, 3])
def test_several_tables_come_in_one_pull(rig, shards):
    initial = model() | {"ids": np.arange(12).reshape(4, 3), "half": np.ones((5, 2), np.float16)}
    [client] = cluster(rig, shards, 1, initial, optimizer=SGD)
    wanted = {"ids": [[3], [0]], "table": np.arange(90) % HEIGHT, "half": [], "bias": 2}
    expected = {name: initial[name][np.array(ids, int), ...] for name, ids in wanted.items()}
    assert_same_bits(client.pull_rows(wanted), expected)
    assert client.get_server_stats().total_pulls == 1
    out = {name: np.zeros_like(expected[name], order="F") for name in reversed(wanted)}
    assert client.pull_rows(wanted, out=out)["table"] is out["table"]
    assert_same_bits({name: out[name] for name in wanted}, expected)
    assert client.pull_rows({}) == {}

    for bad in {"other": [0]}, {"bias": [0], "table": [HEIGHT]}:
        with pytest.raises(gp.TensorMismatchError):
            client.pull_rows(bad)
    with pytest.raises(gp.TensorMismatchError, match="'bias' is missing"):
        client.pull_rows({"bias": [0], "ids": [0]}, out={"ids": np.zeros((1, 3), int)})
    for arguments in ["table"], [{"table": [0]}, [0]], [["table"], [0]]:
        with pytest.raises(TypeError, match="indices"):
            client.pull_rows(*arguments)


def test_several_tables_are_of_one_version_while_another_worker_pushes(rig):
    names, ids = [f"t{number}" for number in range(26)], np.arange(40)
    rig.start({name: np.zeros((50, 16)) for name in names}, optimizer=SGD)
    reader, writer = rig.client(), rig.client(0)
    push = dict.fromkeys(names, gp.Rows(ids, np.ones((40, 16))))
    pushing = rig.background(lambda: [writer.push_gradients(push) for _ in range(100)])
    while reader.get_local_version() < 100:
        assert not pushing.done() or pushing.result()
        rows = reader.pull_rows(dict.fromkeys(names, ids))
        assert (np.stack(list(rows.values())) == -reader.get_local_version()).all()


@pytest.mark.parametrize("stop", ["power cut", "checkpoint first", "clean"])
def test_quantised_pulls_of_a_table_give_the_same_bits_after_a_restart(tmp_path, stop):
    random = np.random.default_rng(0)
    with Journalled(tmp_path / "run", model(np.float32), optimizer=SGD) as run:
        client = run.client(0, pull_compression="int4")
        client.pull_parameters()
        for step in range(6):
            client.push_gradients({"table": some_rows(random), "bias": np.ones(3)})
            if stop == "checkpoint first" and step % 2:
                run.server.save(run.path)
            for _ in range(step % 3):
                client.push_gradients({"table": random.normal(size=(HEIGHT, WIDTH))})
            before, exact = client.pull_parameters(), run.server.snapshot()["table"]
            assert 0 < abs(before["table"] - exact).max() < 0.5
            run.restart(stop == "clean")
            assert_same_bits(client.pull_parameters(), before)
