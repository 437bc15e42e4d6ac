"""gradpool.torch.DistributedOptimizer against one process's torch.optim."""

import contextlib
import functools
import io
import warnings

import pytest
import torch
from torch import nn, optim

import gradpool as gp
import gradpool.torch as gpt
from gradpool.torch._model import arrays as _arrays
from support.modules import (
    Awkward,
    assert_equal,
    copied,
    linear,
    linear_loss,
    noise,
    seeded,
    take_step,
)
from support.ranks import run_threads
from support.training import SERVED, STRATEGIES, SYNCHRONOUS

ADAM = functools.partial(optim.Adam, lr=0.1)
EXPRESSIBLE = [
    functools.partial(optim.SGD, lr=0.1),
    functools.partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    functools.partial(optim.Adam, lr=torch.tensor(0.1), weight_decay=0.1),
    functools.partial(optim.Adam, lr=0.1, weight_decay=0.1, decoupled_weight_decay=True),
    functools.partial(optim.AdamW, lr=0.1, fused=True),
    functools.partial(optim.Adagrad, lr=0.1),
    functools.partial(optim.RMSprop, momentum=0.5, centered=True),
]
INEXPRESSIBLE = [
    functools.partial(optim.Adam, amsgrad=True),
    functools.partial(optim.SGD, maximize=True),
    functools.partial(optim.Adagrad, lr_decay=0.1),
    optim.NAdam,
    type("SGD", (optim.SGD,), {}),
]


def wrapped(strategy, group=None, make=ADAM, model=None, **options):
    model = linear(group.rank if group else 0) if model is None else model
    inner = make(model.parameters())
    return model, gpt.DistributedOptimizer(model, inner, strategy, group=group, **options)


def outcome(model, opt):
    return copied(model), copied(opt)["state"]


def reference(ranks_by_step, make=ADAM):
    model = linear()
    opt = make(model.parameters())
    for step, ranks in enumerate(ranks_by_step):
        if ranks:
            take_step(opt, model, ranks, step)
    return outcome(model, opt)


def assert_all_match(results, expected):
    torch.testing.assert_close(results[0], expected)
    for result in results:
        assert_equal(result, results[0])


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("make", EXPRESSIBLE)
@pytest.mark.parametrize("strategy", ["all_reduce", *SERVED])
def test_a_run_moves_between_plain_and_wrapped_optimizers(strategy, make):
    model = linear()
    inner = make(model.parameters())
    take_step(inner, model, [0], 0)
    with gpt.DistributedOptimizer(model, inner, strategy) as opt:
        take_step(opt, model, [0], 1)
        saved = through_a_file((model.state_dict(), opt.state_dict()))
    assert saved[1].keys() == inner.state_dict().keys()

    model, opt = wrapped(strategy, make=make, model=linear(9))
    with opt:
        model.load_state_dict(saved[0])
        opt.load_state_dict(saved[1])
        assert opt.param_groups is opt.optimizer.param_groups
        take_step(opt, model, [0], 2)
    plain = make(model.parameters())
    plain.load_state_dict(through_a_file(opt.state_dict()))
    take_step(plain, model, [0], 3)
    torch.testing.assert_close(outcome(model, plain), reference([[0]] * 4, make))


@pytest.mark.parametrize("make", INEXPRESSIBLE)
def test_only_the_collective_strategies_take_any_optimizer(make):
    def work(group):
        for strategy in SERVED:
            with pytest.raises(ValueError, match="use the all_reduce or hierarchical"):
                wrapped(strategy, group, make)
        model, opt = wrapped("all_reduce", group, make)
        with opt:
            for step in range(1 + group.rank):
                take_step(opt, model, [group.rank], step)
        return outcome(model, opt)

    assert_all_match(run_threads(2, work), reference([[0, 1], [1]], make))


def test_ranks_with_different_optimizers_are_refused():
    def work(group):
        with pytest.raises(gp.TensorMismatchError, match=r"rank 1 has SGD .* rank 0 has Adam"):
            wrapped("all_reduce", group, [optim.Adam, optim.SGD][group.rank])
        with pytest.raises(gp.TensorMismatchError, match="'weight' is in no group of rank 1"):
            wrapped("all_reduce", group, lambda given: ADAM([list(given)[group.rank]]))

    run_threads(2, work)


def test_lbfgs_searches_on_the_mean_loss():
    make = functools.partial(optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")

    def search(model, opt, ranks):
        def closure():
            opt.zero_grad()
            loss = sum(linear_loss(model, rank, 0) for rank in ranks) / len(ranks)
            loss.backward()
            return loss

        opt.step(closure)

    def work(group):
        model, opt = wrapped("all_reduce", group, make, linear().double())
        with opt:
            if group.rank:
                search(model, opt, [group.rank])
            opt.join()
            search(model, opt, [group.rank])
        return copied(model)

    model = linear().double()
    opt = make(model.parameters())
    for ranks in ([1, 2], [0, 1, 2]):
        search(model, opt, ranks)
    assert_all_match(run_threads(3, work), copied(model))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_after_a_join_ranks_have_one_model_and_state_and_step_again(strategy):
    def work(group):
        model, opt = wrapped(strategy, group)
        with opt:
            for step in range([0, 3, 1][group.rank]):
                take_step(opt, model, [group.rank], step)
            opt.join()
            joined = outcome(model, opt.optimizer)
            take_step(opt, model, [group.rank], 3)
        return joined, outcome(model, opt.optimizer)

    results, ranks = run_threads(3, work), [[1, 2], [1], [1], [0, 1, 2]]
    if strategy == "asynchronous":
        assert [state[0]["step"] for _, state in results[0]] == [4, 7]
        assert_all_match(results, results[0])
    else:
        assert_all_match(results, (reference(ranks[:3]), reference(ranks)))


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_rank_zeros_state_and_hyperparameters_decide(strategy):
    def work(group):
        model = linear(group.rank)
        inner = optim.Adam(model.parameters(), 0.1 + group.rank)
        take_step(inner, model, [group.rank], 0)
        with gpt.DistributedOptimizer(model, inner, strategy, group=group) as opt:
            take_step(opt, model, [group.rank], 1)
            assert opt.param_groups[0]["lr"] == 0.1 + group.rank
        return outcome(model, opt)

    assert_all_match(run_threads(2, work), reference([[0], [0, 1]]))


@pytest.mark.parametrize("on_wrapper", [True, False])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_schedulers_hooks_closures_and_new_groups_work(strategy, on_wrapper):
    model, calls = nn.ParameterList([torch.zeros(()), torch.zeros(())]), []
    inner = optim.SGD([model[0]], 1)

    def closure():
        opt.zero_grad()
        (loss := model[0] + model[1]).backward()
        return loss

    with (
        warnings.catch_warnings(action="error"),
        gpt.DistributedOptimizer(model, inner, strategy) as opt,
    ):
        assert isinstance(opt, optim.Optimizer) and opt.defaults is inner.defaults
        schedule = optim.lr_scheduler.ExponentialLR(opt if on_wrapper else inner, 0.5)
        opt.register_step_post_hook(lambda *_: calls.append(model[0].item()))
        opt.step(closure)
        schedule.step()
        opt.add_param_group({"params": [model[1]], "lr": 4})
        assert opt.step(closure) == -1
    assert calls == [-1, -1.5] and model[1] == -4


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_a_join_does_not_make_a_lagging_scheduler_decay_twice(strategy):
    def work(group):
        model, rates = nn.ParameterList([torch.zeros(())]), []
        _, opt = wrapped(strategy, group, functools.partial(optim.SGD, lr=1), model)
        with opt:
            schedule = optim.lr_scheduler.StepLR(opt, 3, 0.5)
            for _ in range(2):
                for _ in range(2 + group.rank):
                    model[0].grad, before = torch.ones(()), model[0].item()
                    opt.step()
                    schedule.step()
                    rates.append(before - model[0].item())
                opt.param_groups[0]["count"] = group.rank
                opt.join()
                assert opt.param_groups[0]["count"] == 1
        return rates

    assert run_threads(2, work) == [[1, 1, 1, 0.5], [1, 1, 1, 1, 0.5, 0.5]]


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_overflow_on_one_rank_skips_that_step_on_every_synchronous_rank(strategy, unscales):
    make = functools.partial(optim.SGD, lr=0.1, momentum=0.9)

    def work(group):
        model, opt = wrapped(strategy, group, make, average="step")
        scaler, skipped = torch.amp.GradScaler("cpu"), []
        with opt:
            for step in range(3):
                before = copied(model)
                opt.zero_grad()
                scaler.scale(linear_loss(model, group.rank, step)).backward()
                if step == group.rank == 1:
                    model.bias.grad[0] = torch.inf
                if unscales:
                    scaler.unscale_(opt)
                    nn.utils.clip_grad_value_(model.parameters(), 100)  # hides the infinity
                scaler.step(opt)
                scaler.update()
                skipped.append(torch.equal(model.weight, before["weight"]))
        assert scaler.get_scale() == (2**15 if skipped[1] else 2**16)
        return skipped, outcome(model, opt)

    skipped, results = zip(*run_threads(2, work), strict=True)
    assert skipped == ([False, strategy in SYNCHRONOUS, False], [False, True, False])
    if strategy in SYNCHRONOUS:
        assert_all_match(results, reference([[0, 1], [], [0, 1]], make))
    else:
        assert results[0][0]["weight"].abs().max() < 10  # and so unscaled


def test_synchronize_averages_once_and_again_after_more_backward_passes():
    def work(group):
        model = nn.ParameterList([torch.zeros(100_000)])
        _, opt = wrapped("all_reduce", group, functools.partial(optim.SGD, lr=1), model)
        with opt:
            (model[0].sum() * group.rank).backward()
            opt.synchronize(weight=1 + 2 * group.rank)
            assert (model[0].grad == 0.75).all()
            model[0].grad *= 4
            sent = group.stats().bytes_sent
            opt.step()
            assert group.stats().bytes_sent - sent < 10_000

            opt.synchronize()
            (model[0].sum() * group.rank).backward()
            opt.step()
        return model[0].unique().item()

    assert run_threads(2, work) == [-6.5, -6.5]
    with wrapped("parameter_server")[1] as opt, pytest.raises(ValueError, match="clip_grad_norm"):
        opt.synchronize()


def test_a_scaler_sees_another_ranks_overflow_through_synchronize():
    def work(group):
        model, opt = wrapped("all_reduce", group)
        scaler = torch.amp.GradScaler("cpu", init_scale=8)
        with opt:
            scaler.scale(linear_loss(model, 0, 0) / group.rank).backward()
            opt.synchronize()
            scaler.unscale_(opt)
            scaler.step(opt)
            scaler.update()
        assert scaler.get_scale() == 4
        return outcome(model, opt)

    assert_all_match(run_threads(2, work), reference([]))


@pytest.mark.parametrize("unscales", [False, True])
def test_a_mean_of_differently_scaled_gradients_is_refused(unscales):
    def work(group):
        model, opt = wrapped("all_reduce", group)
        scaler = torch.amp.GradScaler("cpu", init_scale=8 << group.rank)
        with opt:
            scaler.scale(linear_loss(model, group.rank, 0)).backward()
            if unscales:
                scaler.unscale_(opt)
            with pytest.raises(ValueError, match="have the scales 8, 16"):
                scaler.step(opt)
        return outcome(model, opt)

    assert_all_match(run_threads(2, work), reference([]))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_norm_beyond_float16_still_clips(strategy):
    model = nn.ParameterList([torch.zeros(100).half()])
    _, opt = wrapped(strategy, None, functools.partial(optim.SGD, lr=1), model, clip_grad_norm=1)
    with opt:
        model[0].grad = torch.full_like(model[0], 1e4)
        opt.step()
    torch.testing.assert_close(model[0].detach(), torch.full_like(model[0], -0.1))


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_a_nan_batch_raises_on_all_and_batch_norm_recovers(strategy):
    def work(group):
        model, opt = wrapped(strategy, group, model=nn.BatchNorm1d(2))
        with opt:
            for poisoned in (True, False):
                x = torch.full((2, 2), torch.nan if poisoned and group.rank else 10.0)
                opt.zero_grad()
                model(x).sum().backward()
                refusal = pytest.raises(gp.NonFiniteError, match="from rank 1")
                with refusal if poisoned else contextlib.nullcontext():
                    opt.step()
                assert (model.bias == 0).all() == poisoned
        return model.running_mean

    assert_all_match(run_threads(2, work), torch.full((2,), 1.9))


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_weights_apply_to_gradients_and_to_replaced_buffers(strategy):
    def work(group):
        model = nn.ParameterList([torch.zeros(()), torch.zeros(1, dtype=torch.complex64)])
        model.register_buffer("seen", torch.zeros(1))
        _, opt = wrapped(
            strategy, group, functools.partial(optim.SGD, lr=1), model, buffer_sync="mean"
        )
        with opt:
            model.seen = torch.tensor([8.0 * group.rank])
            if group.rank:
                model[0].grad, model[1].grad = torch.tensor(4.0), torch.tensor([4j])
            opt.step(weight=0)
            opt.step(weight=1 + 2 * group.rank)
        return model[0].item(), model[1].item(), model.seen.item()

    first, second = run_threads(2, work)
    assert first == second == (-3, -3j, 6)


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_bfloat16_trains_and_resumes_to_the_same_bits(strategy):
    def run(steps, saved=None):
        def work(group):
            model, opt = wrapped(strategy, group, model=linear().bfloat16())
            with opt:
                if saved:
                    model.load_state_dict(saved[0])
                    opt.load_state_dict(saved[1])
                for step in steps:
                    take_step(opt, model, [group.rank], step)
            return through_a_file((model.state_dict(), opt.state_dict()))

        return run_threads(2, work)[1]

    whole, resumed = run(range(6)), run(range(3, 6), run(range(3)))
    assert_equal((resumed[0], resumed[1]["state"]), (whole[0], whole[1]["state"]))
    expected = {name: tensor.bfloat16() for name, tensor in reference([[0, 1]] * 6)[0].items()}
    torch.testing.assert_close(whole[0], expected, rtol=0.02, atol=0.02)


def train_awkward(group, strategy, *, contiguous=False, **options):
    model = seeded(Awkward)
    if contiguous:
        model.to(memory_format=torch.contiguous_format)
    _, opt = wrapped(
        strategy, group, functools.partial(optim.SGD, lr=0.1, momentum=0.9), model, **options
    )
    with opt:
        for step in range(2 + group.rank):
            opt.zero_grad()
            model(noise(4, 3, 5, 5, seed=group.rank + step)).square().mean().backward()
            opt.step()
    return outcome(model, opt)


@pytest.mark.parametrize("strategy", ["all_reduce", "parameter_server"])
def test_memory_formats_and_staging_do_not_change_the_result(strategy, monkeypatch):
    copies, on_host = [], _arrays.on_host
    monkeypatch.setattr(
        _arrays, "on_host", lambda t: copies.append(on_host(t) is not t) or on_host(t)
    )
    expected = run_threads(2, lambda group: train_awkward(group, strategy))[0]
    assert copies and not any(copies)

    mixed = run_threads(2, lambda group: train_awkward(group, strategy, contiguous=group.rank == 1))
    assert_all_match(mixed, expected)

    # As for a tensor on a GPU, which these tests lack.
    monkeypatch.setattr(
        _arrays, "on_host", lambda t: t.detach().clone(memory_format=torch.contiguous_format)
    )
    assert_all_match(run_threads(2, lambda group: train_awkward(group, strategy)), expected)


def test_an_outside_server_holds_the_model_by_name_and_shape():
    server = gp.ParameterServer(num_nodes=2)
    results = run_threads(2, lambda group: train_awkward(group, "parameter_server", server=server))
    model = seeded(Awkward, 5)
    with warnings.catch_warnings(action="error"):
        gpt.load_parameters(model, server.snapshot())
    assert_equal(copied(model), results[0][0])
    torch.testing.assert_close(results, run_threads(2, lambda g: train_awkward(g, "all_reduce")))


def test_load_parameters_writes_nothing_unless_all_fits():
    model, ones = linear(), torch.ones(2, 3).numpy()
    for pulled in ({"weight": ones, "bias": ones}, {"weight": ones, "other": ones}, [ones]):
        with pytest.raises(gp.TensorMismatchError):
            gpt.load_parameters(model, pulled)
    assert_equal(copied(model), copied(linear()))
    gpt.load_parameters(model, {"weight": ones})
    assert_equal(copied(model), copied(linear()) | {"weight": torch.ones(2, 3)})

    tied = seeded(Awkward, 1)
    gpt.load_parameters(tied, copied(seeded(Awkward)))
    assert_equal(copied(tied), copied(seeded(Awkward)))


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_one_ranks_sparse_gradient_or_foreign_parameter_is_refused_on_all(strategy):
    def work(group):
        model = nn.Embedding(4, 2, sparse=group.rank == 1)
        with pytest.raises(ValueError, match="that the model lacks"):
            inner = ADAM((linear() if group.rank else model).parameters())
            gpt.DistributedOptimizer(model, inner, strategy, group=group)
        _, opt = wrapped(strategy, group, model=model)
        with opt, pytest.raises(TypeError, match="gradient 'weight' is sparse"):
            model(torch.tensor([1])).sum().backward()
            opt.step()

    run_threads(2, work)


def test_an_overflow_outside_the_optimizer_does_not_skip_every_later_step():
    def work(group):
        model = linear()
        inner = optim.SGD([model.bias], 0.1)  # so nothing ever clears the weight's gradient
        scaler, skipped = torch.amp.GradScaler("cpu"), []
        with gpt.DistributedOptimizer(model, inner, group=group) as opt:
            for step in range(3):
                before = model.bias.clone()
                opt.zero_grad()
                factor = torch.inf if step == group.rank == 1 else 1
                scaler.scale(linear_loss(model, group.rank, step) * factor).backward()
                scaler.step(opt)
                scaler.update()
                skipped.append(torch.equal(model.bias, before))
        return skipped

    assert run_threads(2, work) == [[False, True, False]] * 2


def test_mixed_up_arguments_and_classes_are_told_what_to_use():
    model = linear()
    inner = ADAM(model.parameters())
    with pytest.raises(TypeError, match="the model first"):
        gpt.DistributedOptimizer(inner, model)
    with pytest.raises(TypeError, match="the model first"):
        gpt.DiLoCo(inner, model, gp.ParameterServer(), 0, sync_every=1)
    for given in (model, model.parameters(), list(model.parameters())):
        with pytest.raises(TypeError, match=r"gradpool\.torch\.DistributedOptimizer"):
            gp.DistributedOptimizer(given, inner)


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_ranks_may_give_their_optimizers_the_parameters_in_different_orders(strategy):
    def work(group):
        model = linear()
        inner = ADAM(list(model.parameters())[:: -1 if group.rank else 1])  # as from a set
        with gpt.DistributedOptimizer(model, inner, strategy, group=group) as opt:
            for step in range(2 - group.rank):
                take_step(opt, model, [group.rank], step)
            opt.join()
            take_step(opt, model, [group.rank], 2)
        return copied(model)

    assert_all_match(run_threads(2, work), reference([[0, 1], [0], [0, 1]])[0])
