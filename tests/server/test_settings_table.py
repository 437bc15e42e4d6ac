"""Every server setting in each kind of round: it changes the outcome, or a warning names it."""

import inspect

import numpy as np
import pytest

import gradpool as gp
from support.servers import f32
from support.warned import recorded

Strategy = gp.AveragingStrategy
SGD = gp.optim.SGD(0.5)
ACTS, WARNS = "acts", "warns"

# The setting and its value; what it does in rounds of gradients, and in rounds of parameters.
TABLE = [
    ("strategy", Strategy.arithmetic(), WARNS, ACTS),
    ("strategy", Strategy.momentum(0.5), WARNS, ACTS),
    ("strategy", Strategy.ema(0.5), WARNS, ACTS),
    ("strategy", Strategy.median(), ACTS, ACTS),
    ("strategy", Strategy.trimmed_mean(0.4), ACTS, ACTS),
    ("strategy", Strategy.custom(lambda each: each[0].tensors), ACTS, ACTS),
    ("num_nodes", 4, ACTS, ACTS),
    ("expected_updates_per_round", 2, ACTS, ACTS),
    ("optimizer", gp.optim.Adam(), ACTS, ACTS),
    ("clip_grad_norm", 0.1, ACTS, WARNS),
    ("staleness", gp.Staleness(limit=0), ACTS, ACTS),
    ("staleness", gp.Staleness(factor=0.5), ACTS, ACTS),
    ("staleness", gp.Staleness(exponent=0.5), ACTS, ACTS),
    ("deterministic", False, ACTS, ACTS),
    ("check_finite", False, ACTS, ACTS),
    ("repeats", True, ACTS, ACTS),
]
# These act only with time or a loss, and test_rounds_model.py plays them against the rules.
TIMED = {"min_updates_per_round", "round_timeout", "lost_after"}

# Node, values and weight. The first round's sum depends on its order; the third has a repeat and
# a NaN.
PUSHES = [
    *[(2, (1e8, 1), 1), (0, (-1e8, 2), 1), (1, (1, 7), 2)],
    *[(0, (1, 1), 1), (1, (2, 2), 1), (2, (9, 9), 3)],
    *[(0, (1, 1), 1), (0, (1, 1), 1), (1, (np.nan, 1), 1)],
]


def history(kind, settings):
    """What each push leads to, and the warnings on the way."""
    outcomes = []
    with recorded() as warned:
        server = gp.ParameterServer(**{"num_nodes": 3} | settings)
        server.initialize([f32(0, 0)])
        for node, values, weight in PUSHES:
            with gp.ParameterServerClient(server, node) as client:
                options = {"weight": weight, "base_version": 0}
                try:
                    if kind == "parameters":
                        client.submit_update([f32(*values)], **options)
                    else:
                        own = None if "optimizer" in settings else SGD
                        client.push_gradients([f32(*values)], optimizer=own, **options)
                except gp.GradpoolError as error:
                    outcomes.append(type(error))
            outcomes.append((server.current_round(), server.snapshot()["0"].tobytes()))
    return outcomes, " ".join(str(each.message) for each in warned)


@pytest.mark.parametrize("kind", ["gradients", "parameters"])
@pytest.mark.parametrize("row", TABLE, ids=lambda row: f"{row[0]}={row[1]}")
def test_a_setting_acts_or_warns(row, kind):
    name, value, *expected = row
    outcomes, warned = history(kind, {name: value})
    if expected[kind == "parameters"] == ACTS:
        assert outcomes != history(kind, {})[0] and not warned
    else:
        assert outcomes == history(kind, {})[0] and name in warned


def test_the_table_has_every_setting():
    assert {row[0] for row in TABLE} | TIMED == set(
        inspect.signature(gp.ParameterServer).parameters
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"round_timeout": 5},
        {"min_updates_per_round": 1},
        {"min_updates_per_round": 2, "expected_updates_per_round": 3},
    ],
    ids=str,
)
def test_a_setting_that_can_never_apply_warns_at_construction(settings):
    with pytest.warns(UserWarning, match=f"{next(iter(settings))} has no effect"):
        gp.ParameterServer(**settings)


def test_damping_warns_when_an_update_has_no_base_version():
    server = gp.ParameterServer(staleness=gp.Staleness(factor=0.5))
    server.initialize([f32(0)])
    with pytest.warns(UserWarning, match="base_version"):
        server.submit_update(0, [f32(1)])


@pytest.mark.parametrize("name", inspect.signature(gp.ParameterServer).parameters)
def test_assigning_to_a_setting_warns(name):
    with pytest.warns(UserWarning, match=f"ParameterServer.{name} has no effect"):
        setattr(gp.ParameterServer(), name, 1)
