"""`gradpool.flower.Strategy` against Flower's own strategies, each running real ClientApps."""

import copy
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Context, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flower
from flwr.supercore.task_identity import TaskIdentity

import gradpool as gp
from gradpool.flower import Strategy
from support import isolated_ray

ROOT = pathlib.Path(__file__).parents[2]
RULES = gp.AveragingStrategy
NODES = 7


class Grid:
    """Hands each message to a ClientApp, in this process."""

    def __init__(self, app):
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
        self.app = app
        self.contexts = {  # Flower's node ids take all 64 bits
            2**64 - 1 - i: Context(1, 2**64 - 1 - i, {"partition-id": i}, RecordDict(), {})
            for i in range(NODES)
        }

    def get_node_ids(self):
        return list(self.contexts)

    def send_and_receive(self, messages, timeout):
        for message in map(copy.deepcopy, messages):
            yield self.app(message, self.contexts[message.metadata.dst_node_id])


def record(model):
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in model.items()})


def model_in(arrays):
    return {name: array.numpy() for name, array in arrays.items()}


def initial(dtype=np.float64):
    return {"w": np.linspace(-1, 1, 35, dtype=dtype).reshape(5, 7), "b": np.zeros((), dtype)}


def grid(tamper=lambda node, model, server_round: model):
    """Each node pulls the model towards a target of its own. `tamper` gives None to fail."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        node, model = context.node_config["partition-id"], model_in(message.content["arrays"])
        random = np.random.default_rng(node)
        for name, array in model.items():
            model[name] = np.array((array + random.normal(size=array.shape)) / 2, array.dtype)
        if (model := tamper(node, model, message.content["config"]["server-round"])) is None:
            return Message(Error(0, "it crashed"), reply_to=message)
        arrays = model if isinstance(model, ArrayRecord) else record(model)
        metrics = MetricRecord({"num-examples": 10 + 3 * node, "loss": float(node)})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        total = float(message.content["arrays"]["w"].numpy().sum())
        metrics = MetricRecord({"num-examples": 1, "total": total})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return Grid(app)


def run(strategy, nodes=None, model=None, rounds=5):
    np.random.seed(0)  # for the privacy wrappers' noise
    return strategy.start(nodes or grid(), record(model or initial()), rounds)


def assert_same(ours, theirs, tolerance=1e-12):
    assert list(ours.arrays) == list(theirs.arrays)
    for name, expected in model_in(theirs.arrays).items():
        np.testing.assert_allclose(ours.arrays[name].numpy(), expected, tolerance, tolerance)


def adam():
    return gp.optim.Adam(0.1, betas=(0.9, 0.99), eps=1e-3)


METHODS = {
    "FedAvg": (flower.FedAvg, {}),
    "FedMedian": (flower.FedMedian, {"strategy": RULES.median(), "num_nodes": NODES}),
    "FedTrimmedAvg": (
        flower.FedTrimmedAvg,
        {"strategy": RULES.trimmed_mean(0.2), "expected_updates_per_round": "all"},
    ),
    "FedAvgM": (lambda: flower.FedAvgM(server_momentum=0.9), {"strategy": RULES.momentum(0.9)}),
    "FedAvgM with a rate": (
        lambda: flower.FedAvgM(server_learning_rate=0.5, server_momentum=0.9),
        {"optimizer": gp.optim.SGD(0.5, momentum=0.9), "deterministic": False},
    ),
    "FedAdam": (flower.FedAdam, {"optimizer": adam(), "expected_updates_per_round": 2}),
    "FedAdam by tensor": (flower.FedAdam, {"optimizer": {"w": adam(), "b": adam()}}),
    "FedAdagrad": (flower.FedAdagrad, {"optimizer": gp.optim.Adagrad(0.1, eps=1e-3)}),
    "FedYogi": (flower.FedYogi, {"optimizer": gp.optim.Yogi()}),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-12), (np.float32, 1e-5)])
@pytest.mark.parametrize("method", METHODS)
def test_the_results_are_flowers(method, dtype, tolerance):
    make, settings = METHODS[method]
    server = gp.ParameterServer(**settings)
    ours, theirs = (run(each, model=initial(dtype)) for each in (Strategy(server), make()))
    assert_same(ours, theirs, tolerance)
    assert ours.arrays["w"].numpy().dtype == dtype and server.current_round() == 5
    assert ours.train_metrics_clientapp[5]["loss"] == pytest.approx(483 / 133)
    total = theirs.evaluate_metrics_clientapp[5]["total"]
    assert ours.evaluate_metrics_clientapp[5]["total"] == pytest.approx(total, abs=1e-4)


@pytest.mark.parametrize("method", ["FedAvg", "FedMedian", "FedAdam"])
def test_rounds_that_lack_some_nodes_or_all_are_flowers(method):
    def crash(node, model, server_round):
        return None if server_round == 3 or node < server_round else model

    make, settings = METHODS[method]
    ours = run(Strategy(gp.ParameterServer(**settings)), grid(crash))
    assert_same(ours, run(make(), grid(crash)))


@pytest.mark.parametrize("method", ["FedAvg", "FedMedian", "FedAdam", "FedYogi"])
def test_under_the_privacy_wrapper_each_step_is_from_the_noised_model(method):
    def private(strategy):
        return flower.DifferentialPrivacyServerSideFixedClipping(strategy, 0.5, 1.0, NODES)

    make, settings = METHODS[method]
    model = {"w": initial()["w"]}
    ours = run(private(Strategy(gp.ParameterServer(**settings))), model=model)
    assert_same(ours, run(private(make()), model=model))
    plain = run(make(), model=model).arrays["w"].numpy()
    assert np.abs(ours.arrays["w"].numpy() - plain).max() > 0.01


def test_flower_samples_the_nodes():
    server = gp.ParameterServer()
    run(Strategy(server, fraction_train=0.5))
    assert server.stats().total_pushes == 5 * 3


def test_integers_and_other_memory_orders_are_averaged_as_flower_does():
    def tamper(node, model, server_round):
        return {"w": np.asfortranarray(model["w"]), "count": np.array(node + server_round)}

    model = {"w": initial()["w"], "count": np.array(0)}
    ours = run(Strategy(gp.ParameterServer()), grid(tamper), model)
    assert_same(ours, run(flower.FedAvg(), grid(tamper), model))


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (Array(np.full((5, 7), np.nan)), "NaN"),
        (Array(np.zeros(3)), "has shape"),
        (Array("float64", (5, 7), "numpy.ndarray", b"rubbish"), "cannot read array 'w'"),
        (
            Array("float64", (5, 7), "numpy.ndarray", Array(np.ones((5, 7))).data[:-8]),
            "cannot read",
        ),
    ],
)
def test_a_bad_reply_is_left_out_alone(array, words, caplog):
    def spoil(node, model, server_round):
        return model if node else ArrayRecord({"w": array, "b": Array(model["b"])})

    server = gp.ParameterServer()
    ours = run(Strategy(server), grid(spoil))
    assert_same(ours, run(flower.FedAvg(), grid(lambda node, model, _: model if node else None)))
    assert server.stats().rejected_updates == 5 and words in caplog.text
    with pytest.raises(ValueError, match=words):
        run(Strategy(gp.ParameterServer()), grid(lambda node, model, _: spoil(0, model, 0)))


def test_a_round_below_the_minimum_is_skipped():
    server = gp.ParameterServer(num_nodes=NODES, min_updates_per_round=5)
    run(Strategy(server), grid(lambda node, model, number: model if node >= number else None))
    assert server.current_round() == 2


def test_a_custom_rule_gets_the_whole_round():
    server = gp.ParameterServer(RULES.custom(lambda all: max(all, key=lambda c: c.weight).tensors))
    heaviest = grid(lambda node, model, _: model if node == NODES - 1 else None)
    assert_same(run(Strategy(server)), run(flower.FedAvg(), heaviest))


def test_a_job_resumes_from_its_journal_and_never_from_an_older_model(tmp_path):
    server, path = gp.ParameterServer(optimizer=adam()), tmp_path / "job.safetensors"
    with gp.serve(server, checkpoint=path):
        run(Strategy(server), rounds=3)
        resumed = Strategy(gp.ParameterServer.load(path))
    with pytest.raises(ValueError, match=r"initial_arrays=strategy.arrays\(\)"):
        run(resumed)
    assert_same(run(resumed, model=model_in(resumed.arrays()), rounds=2), run(flower.FedAdam()))


def test_a_server_that_cannot_take_the_round_says_why():
    with pytest.raises(ValueError, match="round of 7 is more than the server's num_nodes of 3"):
        run(Strategy(gp.ParameterServer(num_nodes=3)))
    server = gp.ParameterServer(num_nodes=NODES)
    server.initialize(initial())
    server.submit_update(0, initial())
    with pytest.raises(ValueError, match="from elsewhere"):
        run(Strategy(server))
    assert (server.current_round(), server.pending_updates_count()) == (0, 1)


def test_the_manuals_program_runs():
    page = (ROOT / "docs" / "federated.md").read_text().partition("## Flower")[2]
    names = {"gp": gp, "grid": grid(), "arrays": record(initial())}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], names)
    assert_same(names["result"], run(flower.FedYogi(), rounds=3))


SIMULATION = """
from flwr.simulation import run_simulation
from digits_app import client_app, server_app
from support import isolated_ray
isolated_ray.check()
options = {"init_args": {"include_dashboard": False, "num_cpus": 1}}
options["client_resources"] = {"num_cpus": 1, "num_gpus": 0}
run_simulation(server_app, client_app, 4, backend_config=options)
"""


@pytest.mark.timeout(300)  # Ray starts many processes, slowly on a busy machine
def test_the_example_runs_in_flowers_own_simulation():
    with isolated_ray.sandbox() as box:
        env = box.env | {"PYTHONPATH": f"{box.env['PYTHONPATH']}:{ROOT / 'examples/flower_app'}"}
        command = box.command(sys.executable, "-c", SIMULATION)
        printed = subprocess.check_output(command, env=env, text=True, timeout=280)
    assert float(re.findall(r"accuracy ([\d.]+)%", printed)[-1]) > 90
