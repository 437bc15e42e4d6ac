"""What `.grad` holds after `backward()`, and when a mean is made again or refused.

Each rank's gradient is a number that it chooses, so the right values can be worked out by hand.
"""

import contextlib

import pytest
import torch
from torch import nn, optim

import gradpool as gp
import gradpool.torch as gpt
from support.ranks import reserved_address, run_threads, thread_outcomes


class Slopes(nn.Module):
    def __init__(self, size=1):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.zeros(size)), nn.Parameter(torch.zeros(size))

    def backward(self, slope):
        (slope * (self.a + self.b)).sum().backward()


def on_two_ranks(body, strategy="all_reduce", size=1, **options):
    """Runs `body(model, optimizer, rank)`, and returns the weight that both ranks then have."""

    def work(group):
        model = Slopes(size)
        inner = optim.SGD(model.parameters(), 1)
        with gpt.DistributedOptimizer(model, inner, strategy, group=group, **options) as opt:
            body(model, opt, group.rank)
            before_close = model.a.sum().item()
        return before_close

    first, second = run_threads(2, work, timeout=30)
    assert first == second
    return first


def test_grad_is_the_mean_outside_no_sync_and_stays_the_same_tensor():
    def body(model, opt, rank):
        with opt.no_sync():
            model.backward(2 * rank)
        gradient = model.a.grad
        assert gradient == 2 * rank
        for total in (3, 5):
            model.backward(4 * rank)
            assert model.a.grad is gradient and gradient == total
        torch.autograd.grad(model.a * rank, model.a)
        assert gradient == 5
        opt.step()
        kept = gradient.detach()
        for _ in range(2):
            opt.zero_grad()
            model.backward(0)
            opt.step()
        assert kept == 5

    assert on_two_ranks(body) == -5


def test_a_mean_that_is_too_large_for_the_cache_is_exact_and_checked():
    size = 4_200_001
    slopes = torch.randn(2, size, generator=torch.Generator().manual_seed(0))

    def body(model, opt, rank):
        for place in (0, size // 3, size // 2, size - 1):
            model.backward(slopes[rank].index_fill(0, torch.tensor(place), (1, torch.inf)[rank]))
            with pytest.raises(gp.NonFiniteError, match="rank 1"):
                opt.step()
            opt.zero_grad()
        model.backward(slopes[rank])
        assert model.a.grad.equal(slopes.sum(0) / 2) and model.b.grad.equal(model.a.grad)

    assert on_two_ranks(body, size=size) == 0


@pytest.mark.parametrize("call", ["step", "synchronize", "both"])
def test_a_late_weight_applies_to_all_the_passes(call):
    def body(model, opt, rank):
        model.backward(4 * rank)
        model.backward(8 * rank)
        if call != "step":
            opt.synchronize(weight=1 + 2 * rank)
            model.a.grad *= 2
        opt.step(weight=None if call == "synchronize" else 1 + 2 * rank)

    assert on_two_ranks(body) == (-9 if call == "step" else -18)


def test_each_weighted_pass_has_its_own_weights():
    def body(model, opt, rank):
        for weights in ((1, 3), (1, 1), (3, 0)):
            with opt.weighted(weights[rank]):
                model.backward(4 * rank)
        opt.step()

    assert on_two_ranks(body) == -(3 + 2 + 0)


@pytest.mark.parametrize("strategy", ["all_reduce", "parameter_server"])
def test_local_passes_with_different_weights_are_refused(strategy):
    def body(model, opt, rank):
        with pytest.raises(ValueError, match="different weights have been added up"):
            with opt.weighted(1), opt.no_sync():
                model.backward(1)
            with opt.weighted(1 + rank):
                model.backward(1)
            opt.step()

    assert on_two_ranks(body, strategy) == 0


EDITS = {
    "in place": lambda p: p.grad.clamp_(max=0.5),
    "through .data": lambda p: p.grad.data.mul_(0.5),
    "replaced": lambda p: setattr(p, "grad", p.grad / 2),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("cause", ["a weight was given after", "a further backward pass"])
def test_a_mean_that_was_edited_is_not_made_again_and_the_job_goes_on(cause, edit):
    def body(model, opt, rank):
        with pytest.raises(ValueError, match=cause):
            model.backward(2 * rank)
            if "further" in cause and rank:
                model.backward(1)
            EDITS[edit](model.a)
            opt.step(weight=1 + rank * ("weight" in cause))
        opt.zero_grad()
        model.backward(2 * rank)
        EDITS[edit](model.a)
        opt.step(weight=7)  # which is the same on all ranks, and so changes nothing

    assert on_two_ranks(body, size=3000) == -1500


def test_a_late_weight_after_a_second_optimizers_step_is_refused():
    def work(group):
        model = Slopes()
        with gpt.DistributedOptimizer(model, optim.SGD([model.a], 1), group=group) as opt:
            model.backward(1 + group.rank)
            optim.SGD([model.b], 1, fused=True).step()
            with pytest.raises(ValueError, match="a weight was given after"):
                opt.step(weight=1 + group.rank)

    run_threads(2, work)


def test_an_edited_mean_is_the_start_of_the_next_as_under_ddp():
    def body(model, opt, rank):
        model.backward(4 * rank)
        model.a.grad.clamp_(max=1)
        model.backward(4 * rank)
        opt.step()

    assert on_two_ranks(body) == -3


def test_clearing_a_mostly_zero_gradient_through_data_is_seen():
    def body(model, opt, rank):
        for _ in range(2):
            model.a[4001].mul(2 * rank).backward()
            assert model.a.grad.sum() == 1
            model.a.grad.data.zero_()
        model.a[4001].mul(2 * rank).backward()
        opt.step()

    assert on_two_ranks(body, size=5000) == -1


@pytest.mark.parametrize("edit", ["clips", "clears one", "clears all"])
def test_a_rank_with_no_pass_takes_the_others_edits(edit):
    def body(model, opt, rank):
        if rank:
            model.backward(8)
            model.a.grad.clamp_(max=1)
            if edit != "clips":
                (opt if edit == "clears all" else nn.ParameterList([model.a])).zero_grad()
        opt.step()

    assert on_two_ranks(body) == (-1 if edit == "clips" else 0)


def test_a_rank_that_joins_between_two_passes_counts_with_what_it_has():
    def body(model, opt, rank):
        model.backward(2 + 2 * rank)
        if rank:
            model.backward(10)
            opt.step()
            opt.zero_grad()
            model.backward(100)
            opt.step()
        opt.join()

    assert on_two_ranks(body) == -(2 + 14) / 2 - 100


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(
    ("strategy", "quiet", "refusal"),
    [
        ("all_reduce", False, "edited differently on each rank"),
        ("all_reduce", True, "still this rank's own"),
        ("parameter_server", False, "still this rank's own"),
    ],
)
def test_edits_of_a_ranks_own_gradient_need_average_step(strategy, quiet, refusal, edit):
    def body(model, opt, rank):
        with opt.no_sync() if quiet else contextlib.nullcontext():
            model.backward(3 - 2 * rank)
        if rank:
            EDITS[edit](model.a)
        opt.step()

    with pytest.raises(ValueError, match=f"{refusal}.*average='step'"):
        on_two_ranks(body, strategy)
    assert on_two_ranks(body, strategy, average="step") == -1.75


def test_a_mean_that_the_program_has_mended_is_stepped_on():
    def body(model, opt, rank):
        model.backward(torch.nan if rank else 1)
        for parameter in model.parameters():
            parameter.grad.nan_to_num_(2)
        opt.step()

    assert on_two_ranks(body) == -2


def test_a_parameter_that_is_unfrozen_just_before_the_pass_is_averaged_in_it():
    def work(group):
        model = Slopes().requires_grad_(False)
        with gpt.DistributedOptimizer(model, optim.SGD(model.parameters()), group=group):
            model.b.requires_grad_(True)
            model.backward(2 * group.rank)
            return model.a.grad, model.b.grad.item()

    assert run_threads(2, work) == [(None, 1)] * 2


@pytest.mark.parametrize("view", [lambda p: p, lambda p: p.data], ids=["tensor", ".data"])
def test_parameters_that_the_ranks_edit_differently_are_refused(view):
    def body(model, opt, rank):
        with torch.no_grad():
            view(model.a).add_(1)
            opt.step()
            view(model.a).add_(rank)
        with pytest.raises(gp.TensorMismatchError, match="values of 'a' differ"):
            opt.step()
        opt.join()

    assert on_two_ranks(body) == 1


def test_two_modules_with_their_own_groups_take_different_numbers_of_passes():
    def work(rank, address):
        models = Slopes(), Slopes()
        with contextlib.ExitStack() as stack:
            opts = []
            for model, place in zip(models, (address, other_address), strict=True):
                group = stack.enter_context(gp.Group(rank, 2, place, timeout=30))
                inner = optim.SGD(model.parameters(), 1)
                opts.append(
                    stack.enter_context(gpt.DistributedOptimizer(model, inner, group=group))
                )
            for _ in range(1 + 2 * rank):
                (models[rank].a + 2 * models[1 - rank].a).backward()
            for opt in opts:
                opt.step()
            return [model.a.item() for model in models]

    with reserved_address() as other_address:
        assert thread_outcomes(2, work) == [[-3.5, -2.5]] * 2


def test_a_pass_with_no_weight_on_any_rank_leaves_the_earlier_ones():
    def body(model, opt, rank):
        with opt.weighted(1 + rank):
            model.backward(100 * rank)
        opt.zero_grad()  # a step that is left out, and whose weights go with it
        model.backward(2 * rank)
        opt.step()
        opt.zero_grad()
        for weight, slope in ((4, 2 * rank), (0, torch.nan), (2, 4 * rank), (0, torch.nan)):
            with opt.weighted(weight):
                model.backward(slope)
        opt.step()

    assert on_two_ranks(body) == -4


def test_an_overflow_that_a_late_weight_leaves_out_skips_no_step():
    def body(model, opt, rank):
        scaler = torch.amp.GradScaler("cpu", init_scale=4)
        scaler.scale(model.a.sum() * (torch.nan if rank else 3)).backward()
        scaler.step(opt, weight=1 - rank)
        scaler.update()
        assert scaler.get_scale() == 4

    assert on_two_ranks(body) == -3


@pytest.mark.parametrize(
    ("case", "refusal"),
    [
        ("mean", "edited differently on each rank"),
        ("local", "still this rank's own"),
        ("parameter", "values of 'a' differ"),
    ],
)
def test_an_edit_of_one_element_in_thousands_is_refused_too(case, refusal):
    def body(model, opt, rank):
        model.backward(1)
        edited = {"mean": model.a.grad, "local": model.a.grad.data, "parameter": model.a.data}
        edited[case][4999] = 5 + rank
        opt.step()

    with pytest.raises(ValueError, match=refusal):
        on_two_ranks(body, "parameter_server" if case == "local" else "all_reduce", size=5000)


def test_a_model_that_was_converted_and_back_is_averaged_in_backward_or_refused():
    def body(model, opt, rank):
        model.double().float()
        model.backward(2 * rank)
        with pytest.raises(ValueError, match="did not average 'a', 'b'"):
            opt.step()
        model.double().float()
        opt.zero_grad()
        model.backward(2 * rank)
        assert model.a.grad == 1
        opt.step()

    assert on_two_ranks(body) == -1


def test_a_late_weight_for_a_parameter_that_another_wrapper_has_averaged_is_refused():
    def work(group):
        model = Slopes()
        with (
            gpt.DistributedOptimizer(model, optim.SGD(model.parameters()), group=group) as older,
            gpt.DistributedOptimizer(model, optim.SGD([model.b]), group=group),
        ):
            model.backward(group.rank)
            with pytest.raises(ValueError, match="another wrapper had averaged"):
                older.step(weight=1 + group.rank)

    run_threads(2, work, timeout=30)
