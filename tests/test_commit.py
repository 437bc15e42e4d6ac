"""Closing a round: trimmed means, Yogi, clipping, the gradient's norm and held versions."""

import json
import math
import pathlib
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import gradpool as gp
from gradpool import _native
from gradpool._tensors.layout import Layout
from gradpool._update.optimizers import OptimizerMap
from gradpool._update.stepper import Stepper

FLOWER = json.loads(pathlib.Path(__file__).with_name("flower_values.json").read_text())
FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
MEDIAN = 0.5


class Rounds:
    """A store and its stepper, with no server around them."""

    def __init__(self, model, optimizer=None, *, clip=None, buffers=()):
        self.layout, values = Layout.of(model, buffers=buffers)
        self.store = _native.Store(values, 0, False)
        self.stepper = Stepper(self.layout, clip)
        self.optimizers = optimizer and OptimizerMap.of(optimizer, self.layout)
        self.norm = None

    def close(self, models, *, weights=None, damping=None, parameters=True, **options):
        ones = [1.0] * len(models)
        tensors = [self.layout.read(model, "tensor {}", partial=True) for model in models]
        terms = tuple(zip(tensors, weights or ones, damping or ones, strict=True))
        self.norm = self.stepper.commit(
            self.store, terms, None, self.optimizers, parameters, **options
        )
        return self.layout.by_name([array.copy() for array in self.store.pin(None).arrays()])


def named(rows):
    return [{"w": row} for row in rows]


def trimmed_mean(rows, fraction):
    rows = np.sort(np.asarray(rows, np.float64), axis=0)
    if fraction == MEDIAN:
        return np.median(rows, axis=0)
    dropped = int(fraction * len(rows))
    return rows[dropped : len(rows) - dropped].mean(axis=0)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("fraction", [0, 0.1, 0.25, 0.49, MEDIAN])
def test_trimmed_means_follow_numpy_whatever_the_weights(dtype, fraction):
    random = np.random.default_rng(0)
    for count in (1, 2, 3, 4, 8, 9, 33, 300):
        rows = random.normal(size=(count, 2101)).astype(dtype)
        weights = random.integers(0, 3, count).astype(float).tolist()
        result = Rounds({"w": rows[0]}).close(named(rows), weights=weights, trim=fraction)["w"]
        eps = float(ml_dtypes.finfo(dtype).eps)
        atol = 1e-14 if dtype is np.float64 else 2e-6
        np.testing.assert_allclose(result.astype(float), trimmed_mean(rows, fraction), eps, atol)


@pytest.mark.parametrize("count", [7, 10])
def test_trimmed_means_are_flowers(count):
    models = named(np.array(FLOWER["models"][:count]))
    rounds = Rounds(models[0])
    assert rounds.close(models, trim=MEDIAN)["w"].tolist() == FLOWER[f"median of {count}"]
    for fraction in (0.1, 0.3, 0.49):
        expected = FLOWER[f"trimmed mean {fraction} of {count}"]
        np.testing.assert_allclose(rounds.close(models, trim=fraction)["w"], expected, atol=1e-15)


def test_a_median_is_taken_even_if_every_weight_is_zero():
    models = named(np.float32([[1], [7], [3]]))
    assert Rounds(models[0]).close(models, weights=[0.0] * 3, trim=MEDIAN)["w"] == 3


def test_a_median_outvotes_infinities_and_nans():
    rows = np.float32([[1, -np.inf], [np.nan, 5], [2, 6], [3, np.inf], [4, -np.nan]])
    assert Rounds({"w": rows[0]}).close(named(rows), trim=MEDIAN)["w"].tolist() == [3, 6]


def test_a_missing_gradient_counts_as_zero_but_a_missing_buffer_has_no_say():
    def model(value, *names):
        return {name: np.full(2, value, int if name == "count" else float) for name in names}

    everything = ("w", "running", "count")
    rounds = Rounds(model(0, *everything, "idle"), gp.optim.SGD(1), buffers=["running"])
    pushes = [model(4, *everything), model(8, *everything), model(1, "count")]
    result = rounds.close(pushes, damping=[1, 0.25, 1], parameters=False, trim=MEDIAN)
    assert {name: array[0] for name, array in result.items()} == {
        "w": -2,  # the median of 4, 0.25 * 8 and 0
        "running": 6,
        "count": 8,
        "idle": 0,
    }


@pytest.mark.parametrize("trim", [None, 0.2, MEDIAN])
@pytest.mark.parametrize("parameters", [False, True])
@pytest.mark.parametrize("clip", [None, 0.5])
def test_damped_and_clipped_rounds_follow_torch(trim, parameters, clip):
    random = np.random.default_rng(0)
    theirs = torch.from_numpy(random.normal(size=5000))
    rounds = Rounds({"w": theirs.numpy()}, gp.optim.SGD(0.5, momentum=0.9), clip=clip)
    reference = torch.optim.SGD([theirs], 0.5, momentum=0.9)
    damping = [1, 0.5, 1, 0.1, 0, 1]
    for _ in range(3):
        rows, current = random.normal(size=(6, 5000)), theirs.numpy()
        result = rounds.close(named(rows), damping=damping, parameters=parameters, trim=trim)
        anchor = current if parameters else 0
        combined = trimmed_mean(anchor + np.array(damping)[:, None] * (rows - anchor), trim or 0)
        theirs.grad = torch.from_numpy(current - combined if parameters else combined)
        norm = torch.nn.utils.clip_grad_norm_([theirs], clip or math.inf)
        reference.step()
        assert rounds.norm == pytest.approx(norm.item(), rel=1e-12)
        np.testing.assert_allclose(result["w"], theirs, atol=1e-12)


def test_a_round_can_do_without_the_steppers_clipping():
    rounds = Rounds({"w": np.zeros(2)}, gp.optim.SGD(1), clip=1.0)
    assert rounds.close([{"w": np.array([300.0, 400])}], clip=False)["w"].tolist() == [300, 400]
    assert rounds.norm == 500


def test_yogi_is_flowers_across_an_export_of_its_state():
    rounds = Rounds({"w": np.zeros(4)}, gp.optim.Yogi())
    for number, model in enumerate(np.array(FLOWER["models"])):
        result = rounds.close([{"w": model * 0.5**number}])
        rounds.stepper = rounds.stepper.restored(rounds.stepper.export())
    np.testing.assert_allclose(result["w"], FLOWER["FedYogi"], rtol=1e-13)


@pytest.mark.parametrize("dtype", FLOATS)
def test_yogi_follows_its_formula(dtype):
    random = np.random.default_rng(0)
    rounds = Rounds({"w": np.zeros(300, dtype)}, gp.optim.Yogi(0.1, betas=(0.5, 0.75), eps=0.01))
    x = m = v = 0
    for _ in range(10):
        g = random.integers(-4, 5, 300) / 2  # so that v often equals g**2
        result = rounds.close([{"w": g.astype(dtype)}], parameters=False)["w"]
        m = 0.5 * m + 0.5 * g
        v = v - 0.25 * g**2 * np.sign(v - g**2)
        x = x - 0.1 * m / (np.sqrt(v) + 0.01)
    np.testing.assert_allclose(result.astype(float), x, float(ml_dtypes.finfo(dtype).eps), 1e-6)
    np.testing.assert_array_equal(rounds.stepper.export()["w"].arrays["exp_avg_sq"], v)


EXTREMES = [
    *((np.float32, power) for power in (-149, -100, -70, 0, 62, 125)),
    *((ml_dtypes.bfloat16, power) for power in (-130, -70, 125)),
    *((np.float64, power) for power in (-1074, -700, -530, 510, 1000)),
]


@pytest.mark.parametrize(("dtype", "power"), EXTREMES)
@pytest.mark.parametrize("parameters", [False, True])
@pytest.mark.parametrize("clip", [None, 1.0])
def test_the_norm_is_right_at_extreme_sizes(dtype, power, parameters, clip):
    gradient = np.ldexp(np.tile([3.0, -4.0], 10_000), power).astype(dtype)
    rounds = Rounds({"w": np.zeros_like(gradient)}, gp.optim.SGD(0.5), clip=clip)
    rounds.close([{"w": gradient}], parameters=parameters)
    assert rounds.norm == pytest.approx(math.ldexp(500, power), rel=1e-5, abs=0)


def test_the_norm_of_zeros_is_zero():
    rounds = Rounds({"w": np.ones(3, np.float32)}, gp.optim.SGD(0.5))
    rounds.close([{"w": np.float32([0, -0.0, 0])}], parameters=False)
    assert rounds.norm == 0


@pytest.mark.parametrize(
    ("dtype", "power"), [(np.float32, 125), (np.float64, 600), (np.float64, 1021)]
)
@pytest.mark.parametrize("clip", [1e-9, 1.0])
def test_a_huge_gradient_is_clipped_to_the_limit_and_not_to_zero(dtype, power, clip):
    direction = np.tile([3.0, -4.0], 10_000)
    rounds = Rounds({"w": np.zeros(direction.shape, dtype)}, gp.optim.SGD(1), clip=clip)
    result = rounds.close([{"w": np.ldexp(direction, power).astype(dtype)}], parameters=False)
    np.testing.assert_allclose(result["w"], -clip * direction / 500, rtol=1e-6)


@pytest.mark.parametrize("summed", [False, True])
def test_a_round_keeps_subnormals_though_the_closing_thread_flushes_them(summed):
    bits = np.arange(1, 100, dtype=np.int32)
    rounds = Rounds({"w": np.zeros(99, np.float32)})
    models = named([(bits * 2).view(np.float32), (bits * 4).view(np.float32)])
    terms = tuple((rounds.layout.read(model, "tensor {}"), 1.0, 1.0) for model in models)
    total = _native.Accumulator(rounds.layout.native)
    assert torch.set_flush_denormal(True)
    try:
        for term in terms if summed else ():
            total.add(*term)
        rounds.stepper.commit(rounds.store, () if summed else terms, total, None, True)
        assert not (models[0]["w"] * 1).view(np.int32).any()  # the thread has its own mode back
    finally:
        torch.set_flush_denormal(False)
    np.testing.assert_array_equal(rounds.store.pin(None).arrays()[0].view(np.int32), bits * 3)


HOLD_VERSIONS = """
import numpy as np, psutil, gradpool as gp
server, model = gp.ParameterServer(), [np.zeros(10, np.float32)]
server.initialize(model)
held, sizes = [], []
for _ in range(3):
    sizes.append(psutil.Process().memory_info().rss)
    for _ in range(2000):
        held.append(server.snapshot())
        server.submit_update(0, model)
print(psutil.Process().memory_info().rss - sizes[2], sizes[1] - sizes[0])
"""


def test_later_snapshots_cost_no_more_memory_to_hold_than_the_first():
    output = subprocess.check_output([sys.executable, "-c", HOLD_VERSIONS], timeout=100)
    last, first = map(int, output.split())
    assert last < 1.5 * first
