"""Two optimizers on one module, under a GradScaler whose scale differs from rank to rank."""

import contextlib

import pytest
import torch
from torch import optim

import gradpool.torch as gpt
from support.modules import linear, linear_loss
from support.ranks import run_threads
from support.warned import warns


@contextlib.contextmanager
def two_wrappers(group, scale):
    model = linear()
    with (
        gpt.DistributedOptimizer(model, optim.SGD([model.weight], 0.1), group=group) as first,
        gpt.DistributedOptimizer(model, optim.SGD([model.bias], 0.1), group=group) as second,
    ):
        yield model, first, second, torch.amp.GradScaler("cpu", init_scale=scale)


def assert_as_one_process(results, turns):
    """Each turn names the parameters that step on one backward pass."""
    model = linear()
    for step, names in enumerate(turns):
        model.zero_grad()
        (sum(linear_loss(model, rank, step) for rank in (0, 1)) / 2).backward()
        optim.SGD([getattr(model, name) for name in names], 0.1).step()
    for result in results:
        torch.testing.assert_close(result.state_dict(), model.state_dict())


@pytest.mark.filterwarnings("ignore:another wrapper has averaged")
@pytest.mark.parametrize("order", ["steps", "unscales late", "second syncs", "first syncs"])
def test_a_mean_that_another_wrapper_took_of_different_scales_is_refused(order):
    def work(group):
        with two_wrappers(group, 8 << group.rank) as (model, first, second, scaler):
            scaler.scale(linear_loss(model, group.rank, 0)).backward()
            if order == "first syncs":
                scaler.unscale_(first)
                first.synchronize()
            else:
                scaler.step(first)
            if order in ("unscales late", "second syncs"):
                scaler.unscale_(second)
            if order == "second syncs":
                second.synchronize()
            with pytest.raises(ValueError, match=r"unscale_\(\) on every wrapper"):
                scaler.step(second)
        assert torch.equal(model.bias, linear().bias)

    run_threads(2, work)


@pytest.mark.parametrize("unscales", [False, True])
def test_so_is_one_of_sparse_gradients(unscales):
    def work(group):
        model = torch.nn.Sequential(torch.nn.Embedding(4, 2, sparse=True), torch.nn.Linear(2, 1))
        scaler = torch.amp.GradScaler("cpu", init_scale=8 << group.rank)
        table, head = (optim.SGD(part.parameters(), 0.1) for part in model)
        with (
            gpt.DistributedOptimizer(model, head, group=group) as first,
            gpt.DistributedOptimizer(model, table, group=group) as second,
        ):
            scaler.scale(model(torch.tensor([group.rank])).sum()).backward()
            scaler.step(first)
            if unscales:
                scaler.unscale_(second)
            with pytest.raises(ValueError, match="on every wrapper"):
                scaler.step(second)

    with contextlib.nullcontext() if unscales else pytest.warns(UserWarning, match="still scaled"):
        run_threads(2, work)


def test_equal_scales_still_step_but_each_rank_is_warned_once():
    def work(group):
        with two_wrappers(group, 8) as (model, first, second, scaler):
            for step in range(2):
                model.zero_grad()
                scaler.scale(linear_loss(model, group.rank, step)).backward()
                scaler.step(first)
                scaler.step(second)
                scaler.update()
        return model

    with warns("while they were still scaled") as caught:
        results = run_threads(2, work)
    assert len(caught) == 2
    assert_as_one_process(results, [["weight", "bias"]] * 2)


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("turns", [[["weight", "bias"]] * 3, [["weight"], ["bias"]] * 2])
def test_unscaling_both_first_or_taking_turns_is_right(turns, set_to_none):
    def work(group):
        with two_wrappers(group, 8 << group.rank) as (model, first, second, scaler):
            for step, names in enumerate(turns):
                model.zero_grad(set_to_none)
                scaler.scale(linear_loss(model, group.rank, step)).backward()
                if len(names) == 2:
                    scaler.unscale_(first)
                    scaler.unscale_(second)
                for name in names:
                    scaler.step(first if name == "weight" else second)
                scaler.update()
        return model

    assert_as_one_process(run_threads(2, work), turns)


def train_beside(make_second, group, *, unscales_first):
    """A wrapper steps the weight, and then another optimizer steps the bias."""
    model, scaler = linear(), torch.amp.GradScaler("cpu", init_scale=8 << group.rank)
    with (
        gpt.DistributedOptimizer(model, optim.SGD([model.weight], 0.1), group=group) as first,
        make_second(model, group) as second,
    ):
        for step in range(4):
            model.zero_grad()
            scaler.scale(linear_loss(model, group.rank, step)).backward()
            if unscales_first:
                scaler.unscale_(second)
            scaler.step(first)
            if not unscales_first and not second.defaults["fused"]:
                scaler.unscale_(second)
            scaler.step(second)
            scaler.update()
    return model


SECONDS = {
    "plain": lambda model, group: contextlib.nullcontext(optim.SGD([model.bias], 0.1)),
    "fused": lambda model, group: contextlib.nullcontext(optim.SGD([model.bias], 0.1, fused=True)),
    "served": lambda model, group: gpt.DistributedOptimizer(
        model, optim.SGD([model.bias], 0.1), "parameter_server", group=group
    ),
}


@pytest.mark.parametrize("second", SECONDS)
def test_any_optimizer_that_is_unscaled_after_a_wrappers_step_warns_each_rank_once(second):
    with warns("before they were unscaled") as caught:
        run_threads(2, lambda group: train_beside(SECONDS[second], group, unscales_first=False))
    assert len(caught) == 2


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize("second", SECONDS)
def test_one_that_is_unscaled_before_it_is_right(second):
    results = run_threads(2, lambda g: train_beside(SECONDS[second], g, unscales_first=True))
    assert_as_one_process(results, [["weight", "bias"]] * 4)


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize("set_to_none", [False, True])
def test_clipping_or_a_gradient_that_halves_is_not_taken_for_unscaling(set_to_none):
    def work(group):
        model, scaler = linear(), torch.amp.GradScaler("cpu")
        second = optim.SGD([model.bias], 0.1)
        with gpt.DistributedOptimizer(model, optim.SGD([model.weight], 0.1), group=group) as first:
            for step in range(4):
                model.zero_grad(set_to_none)
                scaler.scale(sum(p.sum() for p in model.parameters()) / 2**step).backward()
                scaler.unscale_(second)
                scaler.step(first)
                if step == 2:
                    torch.nn.utils.clip_grad_norm_(model.bias, 0.01)
                scaler.step(second)
                scaler.update()
        return model

    one, other = run_threads(2, work)
    assert torch.equal(one.bias, other.bias) and not torch.equal(one.bias, linear().bias)
