"""What a wrapper writes and sends: frozen weights, teachers, second optimizers and late changes."""

import contextlib
import itertools
import warnings

import pytest
import torch
from torch import nn, optim

import gradpool as gp
import gradpool.torch as gpt
from support.modules import assert_equal, copied, linear, linear_loss, noise, seeded, take_step
from support.ranks import reserved_address, run_ranks, run_threads, thread_outcomes
from support.training import SERVED, STRATEGIES, SYNCHRONOUS, two_hosts

TRAINABLE_BYTES = 4 * (100 * 400 + 100)


def adapter(seed=0):
    """A frozen layer four times the size of the trained one."""
    return seeded(
        lambda: nn.Sequential(nn.Linear(400, 400).requires_grad_(False), nn.Linear(400, 100)), seed
    )


def train(model, opt, ranks, steps):
    for step in steps:
        opt.zero_grad()
        losses = [model(noise(2, 400, seed=100 * rank + step)).square().mean() for rank in ranks]
        (sum(losses) / len(ranks)).backward()
        opt.step()


def wrap(kind, model, inner, server=None, group=None, worker=0, **options):
    """Either wrapper. DiLoCo syncs at every step with a plain mean, so it too equals SGD."""
    if kind == "diloco":
        server = server or gp.ParameterServer()
        outer = gp.optim.SGD(1)
        return gpt.DiLoCo(
            model, inner, server, worker, sync_every=1, outer_optimizer=outer, **options
        )
    return gpt.DistributedOptimizer(model, inner, kind, server=server, group=group, **options)


def sgd(parameters):
    return optim.SGD(parameters, 0.1)


@pytest.mark.parametrize("strategy", ["all_reduce", "hierarchical"])
def test_frozen_weights_stay_out_of_the_all_reduce_until_they_are_unfrozen(strategy):
    def run(model, opt, ranks, sent=lambda: 0):
        before = sent()
        train(model, opt, ranks, range(2))
        cost = (sent() - before) / 2
        model[0].requires_grad_(True)
        train(model, opt, ranks, range(2, 4))
        return cost, copied(model)

    def work(group):
        model = adapter(group.rank)
        with wrap(strategy, model, sgd(model.parameters()), group=group) as opt:
            return run(model, opt, [group.rank], lambda: group.stats().bytes_sent)

    plain = adapter()
    expected = run(plain, sgd(plain.parameters()), [0, 1])[1]
    for cost, tensors in run_threads(2, work, transport="tcp"):
        assert TRAINABLE_BYTES <= cost < 1.1 * TRAINABLE_BYTES
        torch.testing.assert_close(tensors, expected)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("kind", [*SERVED, "diloco"])
def test_frozen_weights_stay_off_the_servers_link_until_they_are_unfrozen(kind, shards):
    def traffic():
        stats = [server.stats() for server in servers]
        return torch.tensor([[s.bytes_received, s.bytes_sent] for s in stats]).sum(0)

    staleness = gp.Staleness(factor=0.5) if shards > 1 else gp.Staleness(limit=0)
    servers = [gp.ParameterServer(num_nodes=1, staleness=staleness) for _ in range(shards)]
    model, plain = adapter(), adapter()
    with contextlib.ExitStack() as stack:
        addresses = [stack.enter_context(gp.serve(server)).address for server in servers]
        client = stack.enter_context(gp.ParameterServerClient(addresses, 0, transport="tcp"))
        opt = stack.enter_context(wrap(kind, model, sgd(model.parameters()), client))
        before = traffic()
        train(model, opt, [0], range(2))
        for cost in (traffic() - before) / 2:
            assert TRAINABLE_BYTES <= cost < 1.1 * TRAINABLE_BYTES
        model[0].requires_grad_(True)
        train(model, opt, [0], range(2, 4))
    train(plain, sgd(plain.parameters()), [0], range(2))
    train(plain.requires_grad_(True), sgd(plain.parameters()), [0], range(2, 4))
    torch.testing.assert_close(copied(model), copied(plain))


def test_diloco_takes_up_a_frozen_weight_that_another_worker_changed(rig):
    rig.start(expected_updates_per_round=1)
    models = [adapter(), adapter(1)]
    editor, other = (
        wrap("diloco", m, sgd(m[1].parameters()), rig.client(i), worker=i)
        for i, m in enumerate(models)
    )
    with editor, other:
        models[0][0].bias.data.fill_(0.5)
        editor.step()
        other.step()
    torch.testing.assert_close(models[1][0].bias, torch.full((400,), 0.5))
    assert_equal(copied(models[0]), copied(models[1]))


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_a_weight_that_one_rank_unfreezes_is_kept_in_step_while_another_has_joined(strategy):
    def work(group):
        model = adapter()
        with wrap(strategy, model, sgd(model.parameters()), group=group) as opt:
            model[0].requires_grad_(group.rank == 2)
            if group.rank:
                train(model, opt, [group.rank], range(2))
            stepped = copied(model)
        return stepped, copied(model)

    results = run_threads(3, work, hosts=two_hosts(3))
    assert not torch.equal(results[1][0]["0.weight"], adapter()[0].weight)
    for _, closed in results:
        assert_equal(closed, results[1][0])
    assert_equal(results[2][0], results[1][0])


@pytest.mark.parametrize("kind", [*STRATEGIES, "diloco"])
def test_share_frozen_false_leaves_each_worker_its_own_base(kind):
    server = None
    if kind in (*SERVED, "diloco"):
        quorum = 1 if kind == "asynchronous" else 2
        server = gp.ParameterServer(num_nodes=2, expected_updates_per_round=quorum)

    def work(group):
        seed = 0 if kind == "diloco" else group.rank  # whose workers must load the same base
        model = adapter(seed)
        inner = sgd(model.parameters())
        with wrap(kind, model, inner, server, group, group.rank, share_frozen=False) as opt:
            train(model, opt, [group.rank], range(2))
            assert opt.state_dict()["param_groups"][0]["params"] == [0, 1, 2, 3]
            model[0].bias.requires_grad_(True)
            with pytest.raises(
                ValueError, match=r"'0\.bias' has been unfrozen.*share_frozen=False"
            ):
                opt.step()
            model[0].bias.requires_grad_(False)
        assert_equal(copied(model[0]), copied(adapter(seed)[0]))
        return copied(model[1])

    first, second = run_threads(2, work)
    assert_equal(first, second)
    assert server is None or list(server.snapshot()) == ["1.weight", "1.bias"]


@pytest.mark.parametrize("in_optimizer", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_teacher_keeps_its_updates_and_a_join_copies_those_of_the_rank_ahead(
    strategy, in_optimizer
):
    def work(group):
        model = nn.ParameterDict({"student": torch.zeros(1), "teacher": torch.zeros(1)})
        model["teacher"].requires_grad_(False)
        inner = optim.SGD(model.parameters() if in_optimizer else [model["student"]], 1)
        with wrap(strategy, model, inner, group=group) as opt:
            for _ in range(2 * group.rank):
                model["student"].grad = -torch.ones(1)
                opt.step()
                model["teacher"].lerp_(model["student"].detach(), 0.5)
            opt.join()
            joined = model["teacher"].item()
            model["teacher"].data.fill_(7 + group.rank)  # unseen, and with no rank ahead
        return joined, model["teacher"].item(), model["student"].item()

    assert run_threads(2, work) == [(1.25, 7, 2)] * 2


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_join_keeps_the_last_update_of_a_teachers_buffers(strategy):
    def work(group):
        student, teacher = nn.BatchNorm1d(1), nn.BatchNorm1d(1).requires_grad_(False)
        model, seen = nn.ModuleList([student, teacher]), []
        with wrap(strategy, model, sgd(student.parameters()), group=group) as opt:
            for _ in range(2):
                for _ in range(2 * group.rank):
                    student(torch.tensor([[1.0], [3.0]])).sum().backward()
                    opt.step()
                    teacher.load_state_dict(student.state_dict())
                opt.join()
                assert_equal(copied(teacher), copied(student))
                seen.append(teacher.running_mean.item())
        return seen

    assert run_threads(2, work) == [pytest.approx([2 - 2 * 0.9**2, 2 - 2 * 0.9**4])] * 2


def two_optimizers(model):
    return optim.SGD([model.weight], 0.1, momentum=0.5), optim.AdamW([model.bias], 0.1)


def step_both(model, opts, ranks, step):
    model.zero_grad()
    (sum(linear_loss(model, rank, step) for rank in ranks) / len(ranks)).backward()
    for opt in opts:
        opt.step()


@pytest.mark.parametrize("groups", ["one group", "two groups"])
@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_two_wrappers_of_one_module_train_as_plain_optimizers_on_uneven_data(strategy, groups):
    def work(rank, address):
        model = linear(rank)
        with contextlib.ExitStack() as stack:
            first = second = stack.enter_context(gp.Group(rank, 2, address))
            if groups == "two groups":
                second = stack.enter_context(gp.Group(rank, 2, other_address))
            opts = [
                stack.enter_context(wrap(strategy, model, inner, group=group))
                for inner, group in zip(two_optimizers(model), (first, second), strict=True)
            ]
            for step in range(1 + 2 * rank):
                step_both(model, opts, [rank], step)
            for opt in opts:
                opt.join()
            for step in range(3, 5 - rank):
                step_both(model, opts, [rank], step)
        return copied(model)

    plain = linear()
    opts = two_optimizers(plain)
    for step, ranks in enumerate([[0, 1], [1], [1], [0, 1], [0]]):
        step_both(plain, opts, ranks, step)
    with reserved_address() as other_address, warnings.catch_warnings(action="error"):
        torch.testing.assert_close(thread_outcomes(2, work), [copied(plain)] * 2)


@pytest.mark.parametrize("groups", ["one group", "two groups"])
@pytest.mark.parametrize(
    "strategies", list(itertools.product(["all_reduce", "parameter_server"], repeat=2))
)
def test_joining_a_wrapper_with_even_steps_keeps_the_extra_steps_of_another(strategies, groups):
    def work(rank, address):
        model = nn.ParameterList([torch.zeros(()), torch.zeros(())])
        with contextlib.ExitStack() as stack:
            first = second = stack.enter_context(gp.Group(rank, 2, address))
            if groups == "two groups":
                second = stack.enter_context(gp.Group(rank, 2, other_address))
            opts = [
                stack.enter_context(wrap(strategy, model, optim.SGD([parameter], 1), group=group))
                for strategy, parameter, group in zip(
                    strategies, model, (first, second), strict=True
                )
            ]
            for extra in 2 * rank, 1 - rank:
                for index in [0] + [1] * (1 + extra):
                    model.zero_grad()
                    model[index].grad = torch.ones(())
                    opts[index].step()
                for opt in opts:
                    opt.join()
        return [parameter.item() for parameter in model]

    with reserved_address() as other_address, warnings.catch_warnings(action="error"):
        assert thread_outcomes(2, work) == [[-2, -5]] * 2


def test_two_wrappers_with_default_groups_do_not_deadlock_in_processes():
    def work(rank):
        models = [linear(), adapter()]
        first, second = (gpt.DistributedOptimizer(m, sgd(m.parameters())) for m in models)
        with first, second:
            for step in range(1 + 2 * rank):
                take_step(first, models[0], [rank], step)
                train(models[1], second, [rank], [step])
        return [copied(model) for model in models]

    assert_equal(*run_ranks(2, work))


@pytest.mark.parametrize(("steps", "expected"), [((1, 1), [-1, -1]), ((1, 2), [-3, -5 / 3])])
def test_two_dilocos_do_not_deadlock_when_one_worker_ends_early(steps, expected):
    servers = [gp.ParameterServer(num_nodes=2) for _ in range(2)]

    def work(worker, _):
        with contextlib.ExitStack() as stack:
            opts = []
            for server in servers:
                model = nn.ParameterList([torch.zeros(1)])
                model[0].grad, inner = torch.ones(1), optim.SGD(model.parameters(), 1)
                opt = gpt.DiLoCo(
                    model, inner, server, worker, sync_every=2, outer_optimizer=gp.optim.SGD(1)
                )
                opts.append(stack.enter_context(opt))
            for opt in opts * steps[worker]:
                opt.step()

    assert thread_outcomes(2, work) == [None, None]
    assert [server.snapshot()["0"].item() for server in servers] == pytest.approx(expected)


def test_a_wrapper_that_sat_out_steps_must_join_before_it_steps_again():
    def work(group):
        model = linear()
        first, second = (wrap("all_reduce", model, o, group=group) for o in two_optimizers(model))
        with first, second:
            if group.rank:
                step_both(model, [first, second], [1], 0)
            first.join()
            with pytest.raises(ValueError, match=r"rank 0: .*call join\(\) on every optimizer"):
                second.step()
            with pytest.raises(gp.TensorMismatchError, match="different optimizers"):
                [first, second][group.rank].join()

    run_threads(2, work)


def add(model):
    model.append(nn.Linear(2, 2))


def replace(model):
    model[0].weight = nn.Parameter(torch.zeros(2, 2))


def assign(model):
    model.load_state_dict(copied(model), assign=True)


def exchange(model):
    model[0], model[1] = model[1], model[0]


@pytest.mark.parametrize("change", [add, replace, assign, exchange])
@pytest.mark.parametrize("kind", [*SYNCHRONOUS, "asynchronous", "diloco"])
def test_a_parameter_that_is_added_or_replaced_is_refused(kind, change):
    def work(group):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        with wrap(kind, model, sgd(model.parameters()), group=group) as opt:
            if group.rank == group.world_size - 1:
                change(model)
            before = copied(model)
            with pytest.raises(ValueError, match=r"'\d.weight' was (added|replaced) after"):
                model(torch.ones(2)).sum().backward()
                opt.step()
            assert_equal(copied(model), before)

    run_threads(2 if kind in SYNCHRONOUS else 1, work)


@pytest.mark.parametrize("kind", ["all_reduce", "parameter_server", "diloco"])
def test_a_layer_may_be_wrapped_in_another_module_in_mid_run(kind):
    model, plain = adapter(), adapter()
    with wrap(kind, model, sgd(model.parameters())) as opt:
        model[1] = nn.Sequential(model[1], nn.Identity())
        train(model, opt, [0], range(2))
    train(plain, sgd(plain.parameters()), [0], range(2))
    torch.testing.assert_close(list(model.parameters()), list(plain.parameters()))


def test_swapped_memory_and_groups_that_differ_are_refused_until_they_are_equal():
    def work(group):
        model = linear()
        with wrap("all_reduce", model, sgd([model.weight]), group=group) as opt:
            model.weight.data = model.weight.data.clone()
            take_step(opt, model, [group.rank], 0)
            if group.rank:
                torch.utils.swap_tensors(model.weight, nn.Parameter(torch.ones(2, 3)))
            with pytest.raises(gp.TensorMismatchError, match="values of 'weight' differ"):
                take_step(opt, model, [group.rank], 1)
            opt.join()
            opt.add_param_group({"params": [model.bias] * group.rank})
            with pytest.raises(gp.TensorMismatchError, match="'bias' is in group 1 of rank 1"):
                take_step(opt, model, [group.rank], 1)
            opt.param_groups[1]["params"] = [model.bias]
            take_step(opt, model, [group.rank], 1)
            return copied(model)

    assert_equal(*run_threads(2, work))


@pytest.mark.parametrize("strategy", SERVED)
def test_a_server_never_silently_undoes_an_edit(strategy):
    model = adapter()
    with wrap(strategy, model, sgd(model.parameters())) as opt:
        train(model, opt, [0], [0])
        with torch.no_grad():
            model[0].weight.add_(0)
            model[0].bias.add_(1)
            model[1].bias.add_(1)
        with pytest.raises(ValueError, match=r"^'1\.bias' changed since the last step"):
            train(model, opt, [0], [1])
        model[0].requires_grad_(True)
        with pytest.raises(ValueError, match=r"^'0\.bias' changed while frozen"):
            train(model, opt, [0], [2])
    assert_equal(model[0].bias, adapter()[0].bias + 1)


@pytest.mark.parametrize(("steps", "then"), [(0, "step"), (0, "close"), (1, "close")])
@pytest.mark.parametrize("strategy", SERVED)
def test_weights_loaded_before_the_first_step_or_the_close_take_effect(strategy, steps, then):
    model = adapter()
    with wrap(strategy, model, sgd(model.parameters())) as opt:
        train(model, opt, [0], range(steps))
        model.load_state_dict(adapter(1).state_dict())
        getattr(opt, then)()
    assert_equal(copied(model), copied(adapter(1)))


@pytest.mark.parametrize("strategy", SERVED)
def test_ranks_whose_optimizers_hold_different_parts_see_each_others_steps(strategy):
    def work(group):
        model = nn.ParameterList([torch.zeros(()), torch.zeros(())])
        inner = optim.SGD([model[group.rank]], 1)
        undamped = {"staleness": gp.Staleness()} if strategy == "asynchronous" else {}
        with wrap(strategy, model, inner, group=group, **undamped) as opt:
            model[group.rank].grad = torch.ones(())
            opt.step()
            group.barrier()
            opt.zero_grad()
            opt.step()
            return [parameter.item() for parameter in model]

    assert run_threads(2, work) == [[-1 if strategy == "asynchronous" else -0.5] * 2] * 2


@pytest.mark.parametrize("rule", ["mean", "first", "local"])
@pytest.mark.parametrize("kind", [*SYNCHRONOUS, "diloco"])
def test_buffer_sync_gives_the_mean_the_first_ranks_or_each_its_own(kind, rule):
    server = gp.ParameterServer(num_nodes=2) if kind == "diloco" else None

    def work(group):
        model = nn.BatchNorm1d(1)
        model.running_var.fill_(5 + group.rank)
        inner = sgd(model.parameters())
        with wrap(kind, model, inner, server, group, group.rank, buffer_sync=rule) as opt:
            assert model.running_var == 5 or kind == "diloco"  # where either may initialise
            model.running_mean.fill_(2 + 4 * group.rank)
            model.num_batches_tracked.fill_(1 + group.rank)
            opt.step()
        return model.running_mean.item(), model.num_batches_tracked.item()

    expected = {"mean": [(4, 2)] * 2, "first": [(2, 1)] * 2, "local": [(2, 1), (6, 2)]}
    assert run_threads(2, work) == expected[rule]


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_by_default_statistics_take_the_mean_and_other_buffers_the_first_ranks_values(strategy):
    def work(group):
        model = nn.Sequential(nn.BatchNorm1d(1))
        for name in ("mask", "own_running_var"):
            model.register_buffer(name, torch.zeros(1))
        model.register_buffer("order", torch.zeros(2, dtype=torch.int64))
        with wrap(strategy, model, sgd(model.parameters()), group=group) as opt:
            for buffer in (model.mask, model.own_running_var, model[0].running_mean):
                buffer.fill_(1 + group.rank)
            model.order[group.rank] = 1
            opt.step()
            return [buffer.tolist() for buffer in model.buffers()][:4]

    assert run_threads(2, work) == [[[1], [1.5], [1, 0], [1.5]]] * 2


@pytest.mark.parametrize("kind", [*STRATEGIES, "diloco"])
def test_the_first_buffers_are_those_of_the_lowest_rank_that_takes_part(kind):
    server = gp.ParameterServer(expected_updates_per_round="all") if kind == "diloco" else None

    def work(group):
        model = nn.BatchNorm1d(1)
        inner = sgd(model.parameters())
        with wrap(kind, model, inner, server, group, group.rank, buffer_sync="first") as opt:
            if kind == "diloco":
                if group.rank == 0:
                    opt.close()
                group.barrier()
            if group.rank:
                model.running_mean.fill_(group.rank)
                opt.step()
                return model.running_mean.item()

    # An asynchronous step knows nothing of the other ranks, so rank 0 stays the first.
    assert run_threads(3, work)[1:] == [0 if kind == "asynchronous" else 1] * 2
