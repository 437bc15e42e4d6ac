"""compression= under the collective strategies, with what only torch has."""

import io

import pytest
import torch

import gradpool.torch as gpt
from support.ranks import run_threads

SIZES = [70_000, 5, 90_001, 300]


def loss(model, rank, step):
    """Its gradients are the random factors, whatever the parameters are."""
    generator = torch.Generator().manual_seed(100 * step + rank)
    return sum((p * (2 * torch.rand(len(p), generator=generator) - 1)).sum() for p in model)


def new_model():
    return torch.nn.ParameterList(torch.zeros(size) for size in SIZES)


def wrapped(model, group, **options):
    inner = torch.optim.SGD(model.parameters(), 1.0)
    return gpt.DistributedOptimizer(model, inner, group=group, compression="int4", **options)


def flat(model):
    return torch.cat([p.detach() for p in model])


def plain(opt, model, rank, steps):
    for step in steps:
        opt.zero_grad()
        loss(model, rank, step).backward()
        opt.step()


def repay(opt, model):
    for _ in range(25):
        opt.zero_grad()
        sum(0 * p.sum() for p in model).backward()
        opt.step()


def exact(steps, ranks):
    model = new_model()
    sum(loss(model, rank, step) for rank in range(ranks) for step in steps).backward()
    return -torch.cat([p.grad for p in model]) / ranks


@pytest.mark.parametrize("hosts", ["abc", "aab"])
def test_neither_overlap_nor_a_discarded_mean_nor_a_resume_changes_a_bit(hosts):
    def work(group):
        results = []
        for options in {"overlap": False}, {"overlap": True}, {"average": "step"}:
            with wrapped(model := new_model(), group, **options) as opt:
                plain(opt, model, group.rank, range(4))
            results.append(flat(model))
        with wrapped(model := new_model(), group) as opt:
            plain(opt, model, group.rank, range(2))
            loss(model, group.rank, 9).backward()
            opt.zero_grad()
        torch.save(opt.state_dict(), file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        torch.optim.SGD(model.parameters()).load_state_dict(saved)
        with wrapped(model, group) as opt:
            opt.load_state_dict(saved)
            plain(opt, model, group.rank, range(2, 4))
        return [*results, flat(model)]

    first, *others = (each for own in run_threads(3, work, hosts=hosts) for each in own)
    assert all(torch.equal(first, other) for other in others)
    assert 0.01 < (first - exact(range(4), 3)).abs().max() < 2 / 7


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_several_passes_count_a_residual_once(overlap, weighted):
    def work(group):
        with wrapped(model := new_model(), group, overlap=overlap) as opt:
            for step in range(6):
                if weighted:  # so each mean is added to the last, and not made again
                    with opt.weighted(1):
                        loss(model, group.rank, step).backward()
                else:
                    loss(model, group.rank, step).backward()
                if step % 3 == 2:
                    opt.step()
                    opt.zero_grad()
            repay(opt, model)
        return flat(model)

    assert (run_threads(2, work, hosts="ab")[0] - exact(range(6), 2)).abs().max() < 1e-5


@pytest.mark.parametrize("overlap", [False, True])
def test_a_gradscaler_changes_no_bit_though_it_overflows_and_grows(overlap):
    def work(group):
        with wrapped(unscaled := new_model(), group) as opt:
            plain(opt, unscaled, group.rank, [0, 1, 2, 4, 5])
        scaler = torch.amp.GradScaler("cpu", 2.0**10, growth_interval=2, backoff_factor=2**-4)
        with wrapped(model := new_model(), group, overlap=overlap) as opt:
            for step in range(6):
                opt.zero_grad()
                factor = torch.inf if (step, group.rank) == (3, 1) else 0
                scaler.scale(loss(model, group.rank, step) + factor * model[1][0]).backward()
                scaler.step(opt)
                scaler.update()
        return torch.equal(flat(model), flat(unscaled)), scaler.get_scale()

    assert run_threads(2, work, hosts="ab") == [(True, 2.0**8)] * 2


@pytest.mark.parametrize("cause", ["a scaler that is gone", "a spike that was clipped"])
def test_a_resume_does_not_repay_what_is_out_of_scale(cause):
    def work(group):
        scaler = torch.amp.GradScaler("cpu", enabled="scaler" in cause)
        with wrapped(model := new_model(), group) as opt:
            scaler.scale(loss(model, group.rank, 0) * (1e6 if "spike" in cause else 1)).backward()
            if "spike" in cause:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(opt)
            scaler.update()
            saved = opt.state_dict()
        with wrapped(model := new_model(), group) as opt:
            opt.load_state_dict(saved)
            plain(opt, model, group.rank, [1])
        return flat(model)

    assert (run_threads(2, work, hosts="ab")[0] - exact([1], 2)).abs().max() < 2 / 7


@pytest.mark.parametrize("hosts", ["ab", "aab"])
@pytest.mark.parametrize("cause", ["a scaler that backs off", "a spike that is skipped"])
def test_a_rank_in_join_does_not_repay_what_is_out_of_scale(cause, hosts):
    def work(group):
        scaler = torch.amp.GradScaler("cpu", 2.0**20, 2, 2**-10, enabled="scaler" in cause)
        with wrapped(model := new_model(), group) as opt:
            for step in range(4 if group.rank else 1):
                opt.zero_grad()
                factor = 1 if step != 2 else torch.inf if "scaler" in cause else 1e6
                scaler.scale(factor * loss(model, 0, step)).backward()
                if factor != 1e6:
                    scaler.step(opt)
                    scaler.update()
        return flat(model)

    assert (run_threads(len(hosts), work, hosts=hosts)[0] - exact([0, 1, 3], 1)).abs().max() < 0.5
