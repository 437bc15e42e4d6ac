"""`loader`, `evaluate`, `all_reduce` and `stop` in a group of fixed ranks."""

import multiprocessing

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import gradpool as gp
import gradpool.torch
from support.loader_jobs import DATA, HELD_OUT, check, train
from support.ranks import run_threads


def wrapped(model=None, **options):
    model = model or torch.nn.Linear(4, 1, dtype=torch.float64)
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    return gradpool.torch.DistributedOptimizer(model, sgd, **options)


@pytest.mark.parametrize("strategy", ["all_reduce", "hierarchical"])
def test_three_ranks_train_and_validate_as_one_process_does(strategy):
    runs = run_threads(3, lambda group: train(group=group, strategy=strategy), hosts="aab")
    check(runs)
    assert sum(run.evaluated for run in runs) == 3 * len(HELD_OUT)
    assert all(len(run.history) == 3 for run in runs)


@pytest.mark.parametrize(
    ("where", "at", "ranks", "steps"),
    [
        ("after evaluate", 5, [0, 1], 5),
        ("after evaluate", 5, [1], 5),
        ("in evaluate", 5, [1], 5),
        ("step", 5, [0], 5),
        ("batch", 7, [1], 8),
        ("step", 7, [1], 8),
    ],
)
@pytest.mark.parametrize("strategy", ["all_reduce", "parameter_server"])
def test_stop_on_any_rank_ends_every_loader_at_one_step(strategy, where, at, ranks, steps):
    def hook(now, opt):
        if (now, opt.steps) == (where, at) and opt.rank in ranks:
            opt.stop()

    check(run_threads(2, lambda group: train(hook, group=group, strategy=strategy)), steps)


def test_stop_is_for_good_and_is_refused_where_ranks_share_no_steps():
    with wrapped() as opt:
        for _ in opt.batches(10, 2):
            opt.step()
            opt.stop()
        assert opt.steps == 1
        with pytest.raises(ValueError, match=r"stop\(\) has ended"):
            opt.loader(DATA, 2)
    with wrapped() as opt:
        loader = opt.loader(range(4), 2, epochs=3)
        while loader.epoch < 3:
            for _ in loader:
                opt.step()
            opt.stop()
        assert opt.steps == 2
    with wrapped(strategy="asynchronous") as opt, pytest.raises(ValueError, match="with break"):
        opt.stop()


def test_a_loop_of_more_epochs_than_the_loader_has_is_refused():
    with wrapped() as opt:
        loader = opt.loader(range(4), 2)
        with pytest.raises(ValueError, match="made with epochs=1"):
            for _ in range(3):
                for _ in loader:
                    opt.step()
        assert opt.steps == 2
        with pytest.raises(ValueError, match=r"use evaluate\(\)"):
            opt.loader(range(2), 2)


def test_batch_normalisation_survives_a_short_batch_and_evaluation_leaves_it_alone():
    def work(group):
        norm, frozen = (torch.nn.BatchNorm1d(4, 1e-5, 1.0, dtype=torch.float64) for _ in range(2))
        model = torch.nn.Sequential(norm, frozen.eval())
        with wrapped(model, group=group) as opt:
            for x, _ in opt.loader(DATA, 8, shuffle=False):
                opt.zero_grad()
                model(x).square().mean().backward()
                opt.step()
            modes = opt.evaluate(HELD_OUT, 1, lambda b: (model(b[0]).requires_grad, norm.training))
        assert modes == (0, 0) and norm.training and not frozen.training
        torch.testing.assert_close(norm.running_mean, DATA[32:][0].mean(0))

    run_threads(3, work)


def test_the_loader_takes_a_data_loaders_arguments_and_leaves_no_worker():
    before = multiprocessing.active_children()
    with wrapped() as opt:
        options = {"num_workers": 2, "persistent_workers": True, "collate_fn": tuple}
        loader = opt.loader(range(7), 3, epochs=2, shuffle=False, drop_last=True, **options)
        seen = []
        for _ in range(3):
            for rows in loader:
                seen.append((loader.epoch, rows))
                opt.step()
                if opt.steps == 1:
                    break
        with pytest.raises(ValueError, match="made with epochs=2"):
            next(iter(loader))
        assert len(multiprocessing.active_children()) == len(before) + 2
    assert seen == [(0, (0, 1, 2)), (0, (3, 4, 5)), (1, (0, 1, 2)), (1, (3, 4, 5))]
    assert (len(loader), loader.epoch) == (2, 2) and multiprocessing.active_children() == before


def test_a_share_that_is_left_without_a_step_comes_again():
    def work(group):
        with wrapped(group=group) as opt:
            loader, seen = opt.loader(range(12), 4, shuffle=False), []
            for _ in range(3):
                for number, rows in enumerate(loader):
                    if number == 1:
                        break
                    seen += rows.tolist()
                    opt.step()
                assert opt.evaluate(HELD_OUT, 4, lambda batch: len(batch[0])) == len(HELD_OUT)
        return seen

    assert run_threads(2, work) == [[0, 1, 4, 5, 8, 9], [2, 3, 6, 7, 10, 11]]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(9))


def test_what_cannot_be_shared_out_is_refused_with_the_reason():
    with wrapped() as opt:
        for call in (opt.loader, lambda *arguments: opt.evaluate(*arguments, len)):
            with pytest.raises(ValueError, match="IterableDataset cannot be shared out, since"):
                call(Stream(), 2)
            with pytest.raises(TypeError, match="unlike a DataLoader"):
                call(DataLoader(DATA), 2)
            with pytest.raises(ValueError, match="batch_size"):
                call(DATA, 0)
            with pytest.raises(ValueError, match=r"no batch|is empty"):
                call([], 2)
        for name, value in {"sampler": [0], "in_order": False}.items():
            with pytest.raises(ValueError, match=name):
                opt.loader(DATA, 2, **{name: value})
        with pytest.raises(RuntimeError, match=r"use loader\(\)"):
            iter(DataLoader(DATA, batch_sampler=opt.batches(len(DATA), 2), num_workers=1))


def test_evaluate_adds_up_numbers_arrays_and_their_containers():
    def counts(rows):
        sums = {"pair": (rows.sum(), 0.5), "odd": np.bincount(rows % 2, minlength=2).astype("u1")}
        return sums | ({"last": True} if 999 in rows else {})

    def work(group):
        with gp.DistributedOptimizer([np.ones(1)], gp.optim.SGD(), group=group) as opt:
            assert opt.evaluate(np.arange(3), 8, len) == 3  # which leaves two ranks idle
            with pytest.raises(ValueError, match="cannot be added up"):
                opt.evaluate(np.arange(10), 3, lambda rows: rows)
            with pytest.raises(TypeError, match="must be numbers"):
                opt.evaluate(np.arange(10), 3, lambda rows: "text" if group.rank else 1)
            with pytest.raises(gp.TensorMismatchError, match=r"rank 1 is in evaluate\(11 rows"):
                opt.evaluate(np.arange(10 + group.rank), 3, len)
            return opt.evaluate(np.arange(1000), 7, counts)

    for totals in run_threads(3, work):
        assert totals.pop("odd").tolist() == [500, 500]
        assert totals == {"pair": (499_500, 71.5), "last": 1}


def test_all_reduce_writes_in_place_and_a_mistake_raises_on_every_rank():
    def work(group):
        with wrapped(group=group) as opt:
            loss = torch.tensor(float(group.rank), requires_grad=True) * 2
            opt.all_reduce(loss)
            counts = {"rows": torch.tensor([group.rank, 5]), "other": np.ones(2, "f")}
            opt.all_reduce(counts, "sum")
            with pytest.raises(ValueError, match="mean of integers"):
                opt.all_reduce(counts["rows"])
            opt.all_reduce([loss, counts["rows"]])  # equal integers are their own mean
            with pytest.raises(ValueError, match="mean of integers"):
                opt.all_reduce([loss, torch.tensor(group.rank)])
            with pytest.raises(ValueError, match="op must be"):
                opt.all_reduce(loss, "product" if group.rank else "sum")
        return loss.item(), counts["rows"].tolist(), counts["other"].tolist()

    assert run_threads(2, work) == [(1, [1, 10], [2, 2])] * 2
