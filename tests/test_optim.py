import dataclasses
import inspect
import itertools
import pickle

import numpy as np
import pytest
import torch

import gradpool as gp
from gradpool._tensors.layout import Layout
from gradpool._update.optimizers import CLASSES, OptimizerMap
from gradpool._update.state import SLOTS
from gradpool._update.stepper import Stepper

NAMES = ["SGD", "Adam", "AdamW", "Adagrad", "RMSprop"]


def grid(name, **choices):
    rows = itertools.product(*choices.values())
    return [(name, dict(zip(choices, row, strict=True))) for row in rows]


DECAY = [0, 0.1]
BETAS = [(0.9, 0.999), (0.3, 0.5), (0.0, 0.0)]
SETTINGS = [
    *((name, {}) for name in NAMES),
    *grid("SGD", lr=[0.1], momentum=[0, 0.9], dampening=[0, 0.3], weight_decay=DECAY),
    *grid("SGD", lr=[0.1], momentum=[0.9], nesterov=[True], weight_decay=DECAY),
    *grid("Adam", lr=[0.01], betas=BETAS, eps=[1e-3], weight_decay=DECAY),
    *grid("AdamW", lr=[0.01], betas=BETAS, eps=[1e-3], weight_decay=DECAY),
    *grid("Adagrad", lr=[0.1], eps=[1e-10, 1e-2], weight_decay=DECAY),
    *grid(
        "RMSprop",
        alpha=[0.9, 0.4],
        eps=[0.1],
        momentum=[0, 0.8],
        centered=[False, True],
        weight_decay=DECAY,
    ),
]


class Twins:
    """One model stepped by gradpool, and a copy in the wide dtype for torch to step."""

    def __init__(self, dtype=torch.float64, clip=None):
        self.generator = torch.Generator().manual_seed(0)
        shapes = {"w": (5, 7), "b": (3,), "scale": ()}
        self.ours = {name: self.random(shape, dtype) for name, shape in shapes.items()}
        self.wide = torch.promote_types(dtype, torch.float32)
        self.theirs = {name: p.to(self.wide, copy=True) for name, p in self.ours.items()}
        self.layout, _ = Layout.of(self.ours)
        self.stepper = Stepper(self.layout, clip)
        self.tolerance = 1e-11 if dtype is torch.float64 else 2e-5

    def random(self, shape, dtype):
        return torch.randn(shape, generator=self.generator).to(dtype)

    def step(self, optimizer, without=()):
        """Steps our model, and leaves the same gradients in the other's `.grad`."""
        gradients = {
            name: self.random(p.shape, p.dtype)
            for name, p in self.ours.items()
            if name not in without
        }
        for name, p in self.theirs.items():
            p.grad = gradients[name].to(self.wide, copy=True) if name in gradients else None
        return self.stepper.step(
            [(self.layout.read(gradients, "gradient {}", partial=True), 1.0, 1.0)],
            OptimizerMap.of(optimizer, self.layout),
            [self.layout.write(self.ours, "parameter {}", read_first=True)],
        )

    def assert_close(self, ours, theirs):
        ours = torch.as_tensor(ours)
        rounding = max(self.tolerance, torch.finfo(ours.dtype).eps / 2)
        torch.testing.assert_close(ours.to(self.wide), theirs, rtol=rounding, atol=self.tolerance)

    def assert_same_parameters(self):
        for name, p in self.theirs.items():
            self.assert_close(self.ours[name], p)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16], ids=str
)
@pytest.mark.parametrize(("name", "options"), SETTINGS, ids=str)
def test_parameters_and_state_follow_torch(name, options, dtype):
    twins = Twins(dtype)
    reference = getattr(torch.optim, name)(twins.theirs.values(), **options)
    optimizer = getattr(gp.optim, name)(**options)
    for step in range(30):
        twins.step(optimizer, without=["b"] if step % 3 == 0 else [])
        reference.step()
    twins.assert_same_parameters()

    for tensor, state in twins.stepper.export().items():
        parameter = twins.theirs[tensor]
        expected = dict(reference.state[parameter])
        assert state.steps == expected.pop("step", 20 if tensor == "b" else 30)
        if dtype.itemsize == 2:
            expected["master"] = parameter
        assert state.arrays.keys() == expected.keys()
        for key, array in state.arrays.items():
            twins.assert_close(array, expected[key])


def test_hyperparameters_may_change_at_every_step():
    twins = Twins()
    reference = torch.optim.SGD(twins.theirs.values())
    for step, momentum in enumerate([0, 0, 0.9, 0.5, 0, 0.7, 0.7]):
        options = {"lr": 0.9**step, "momentum": momentum, "dampening": 0.1}
        twins.step(gp.optim.SGD(**options))
        reference.param_groups[0].update(options)
        reference.step()
    twins.assert_same_parameters()


def test_parameter_groups_may_mix_classes():
    twins = Twins()
    classes = {"w": "AdamW", "b": "SGD", "scale": "Adagrad"}
    references = [getattr(torch.optim, c)([twins.theirs[n]], 0.1) for n, c in classes.items()]
    for _ in range(5):
        twins.step({n: getattr(gp.optim, c)(0.1) for n, c in classes.items()})
        for reference in references:
            reference.step()
    twins.assert_same_parameters()


@pytest.mark.parametrize("clip", [0.5, 100.0])
def test_clipping_follows_torch(clip):
    twins = Twins(clip=clip)
    reference = torch.optim.SGD(twins.theirs.values(), 0.1, weight_decay=0.1)
    for _ in range(5):
        norm = twins.step(gp.optim.SGD(0.1, weight_decay=0.1))
        expected = torch.nn.utils.clip_grad_norm_(twins.theirs.values(), clip)
        assert norm == pytest.approx(expected.item(), rel=1e-12)
        reference.step()
    twins.assert_same_parameters()


def test_exported_state_resumes_in_another_stepper():
    twins = Twins(torch.bfloat16)
    reference = torch.optim.Adam(twins.theirs.values())
    for _ in range(20):
        twins.step(gp.optim.Adam())
        reference.step()
        state, twins.stepper = twins.stepper.export(), Stepper(twins.layout)
        twins.stepper.restore(state)
    twins.assert_same_parameters()


def test_a_half_types_master_follows_edits_to_the_parameter():
    twins = Twins(torch.float16)
    twins.step(gp.optim.SGD(0.1))
    twins.ours["w"].fill_(7)
    twins.step(gp.optim.SGD(0))
    assert twins.ours["w"].eq(7).all()


def test_the_first_step_fixes_the_class():
    twins = Twins()
    twins.step(gp.optim.Adam(), without=["w"])
    other = OptimizerMap.of(gp.optim.AdamW(), twins.layout)
    twins.stepper.check(other, [0])
    with pytest.raises(ValueError, match=r"'b' took its first step with Adam, .* with AdamW"):
        twins.stepper.check(other, None)


@pytest.mark.parametrize("name", NAMES)
def test_defaults_are_torchs_and_only_lr_is_positional(name):
    theirs = inspect.signature(getattr(torch.optim, name)).parameters
    for argument, ours in inspect.signature(getattr(gp.optim, name)).parameters.items():
        assert ours.default == theirs[argument].default
        assert (ours.kind is ours.KEYWORD_ONLY) == (argument != "lr")


@pytest.mark.parametrize("name", [*NAMES, "Yogi"])
def test_optimizers_are_frozen_values(name):
    optimizer = getattr(gp.optim, name)(0.5)
    with pytest.raises(dataclasses.FrozenInstanceError):
        optimizer.lr = 1
    assert dataclasses.replace(optimizer, lr=0.25).lr == 0.25
    assert {pickle.loads(pickle.dumps(optimizer))} == {optimizer}


def test_the_core_and_python_know_the_same_optimizers():
    assert set(CLASSES) == set(gp.optim.__all__) == set(SLOTS) - {None}


def test_scalars_of_any_library_become_plain_floats():
    optimizer = gp.optim.Adam(torch.tensor(0.5), betas=np.array([0.5, 0.25]), eps=np.float32(1))
    assert repr(optimizer) == "Adam(lr=0.5, betas=(0.5, 0.25), eps=1.0, weight_decay=0.0)"


@pytest.mark.parametrize("name", [*NAMES, "Yogi"])
def test_every_number_must_be_finite_and_not_negative(name):
    cls = getattr(gp.optim, name)
    for argument in (key for key, value in vars(cls()).items() if type(value) is float):
        for bad in (-1e-9, np.nan, np.inf):
            with pytest.raises(ValueError, match=f"{name}'s {argument} must be finite"):
                cls(**{argument: bad})
        for bad in ("0.1", None, True, [0.1], np.ones(2), np.complex64(1j)):
            with pytest.raises(TypeError, match=f"{name}'s {argument} must be a number"):
                cls(**{argument: bad})


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("SGD", {"nesterov": True}, ValueError, "needs a momentum"),
        ("SGD", {"nesterov": True, "momentum": 0.9, "dampening": 0.1}, ValueError, "no dampening"),
        ("SGD", {"nesterov": "no"}, TypeError, "True or False"),
        ("Adam", {"betas": (0.9, 1)}, ValueError, "below 1"),
        ("Adam", {"betas": (-0.1, 0.9)}, ValueError, "betas"),
        ("AdamW", {"betas": 0.9}, ValueError, "two numbers"),
        ("AdamW", {"betas": (0.9, 0.9, 0.9)}, ValueError, "two numbers"),
        ("Yogi", {"betas": (0.9, 1)}, ValueError, "below 1"),
        ("RMSprop", {"alpha": 1.5}, ValueError, "at most 1"),
    ],
)
def test_contradictory_options_are_refused(name, options, error, message):
    with pytest.raises(error, match=message):
        getattr(gp.optim, name)(**options)


def test_yogi_takes_the_same_steps_wherever_an_optimizer_goes(tmp_path):
    yogi, gradients = gp.optim.Yogi(0.1), np.random.default_rng(0).normal(size=(4, 5))
    expected = m = v = 0
    for g in gradients:
        m = 0.9 * m + 0.1 * g
        v = v - 0.01 * g**2 * np.sign(v - g**2)
        expected = expected - 0.1 * m / (np.sqrt(v) + 1e-3)

    local_result = [np.zeros(5)]
    with gp.LocalParameterServer(yogi) as local:
        local.init(0, local_result)
        for g in gradients:
            local.update(0, [g], local_result)

    replica = [np.zeros(5)]
    with gp.DistributedOptimizer(replica, yogi) as optimizer:
        for g in gradients:
            optimizer.step([g])

    server = gp.ParameterServer()
    server.initialize([np.zeros(5)])
    for g in gradients:  # the push brings the optimizer, and a checkpoint its state
        with gp.serve(server) as endpoint, gp.ParameterServerClient(endpoint.address, 0) as client:
            client.push_gradients([g], optimizer=yogi)
        server.save(tmp_path / "checkpoint")
        server = gp.ParameterServer.load(tmp_path / "checkpoint")

    for [result] in (local_result, replica, server.get_global_parameters()):
        np.testing.assert_allclose(result, expected, rtol=1e-12)
