"""What torch, its optimizers and its checkpointing expect of anything that passes for their own."""

import copy
import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.optim.optimizer import register_optimizer_step_post_hook

import gradpool as gp
import gradpool.torch as gpt
from support.modules import assert_equal, copied, linear, linear_loss, noise, take_step
from support.ranks import run_ranks, run_threads
from support.training import SERVED, SYNCHRONOUS

KINDS = ["all_reduce", *SERVED, "diloco"]


def wrap(kind, model, inner, server=None, **options):
    """Either wrapper. DiLoCo syncs with an outer step that changes nothing."""
    if kind == "diloco":
        options = {"sync_every": 1, "outer_optimizer": gp.optim.SGD(1)} | options
        return gpt.DiLoCo(model, inner, server or gp.ParameterServer(), 0, **options)
    return gpt.DistributedOptimizer(model, inner, kind, server=server, **options)


def adam(model):
    return optim.Adam(model.parameters(), 0.1, weight_decay=0.1)


def plain_run(make, ranks, steps):
    model = linear()
    opt = make(model)
    for step in range(steps):
        take_step(opt, model, ranks, step)
    return model, opt


def test_a_step_through_a_server_makes_few_python_calls():
    model, calls = linear(), []
    package = os.path.dirname(gp.__file__)

    def count(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            calls.append(frame.f_code.co_name)

    with wrap("parameter_server", model, adam(model)) as opt:
        for step in range(2):
            take_step(opt, model, [0], step)
        sys.setprofile(count)
        try:
            opt.step()
        finally:
            sys.setprofile(None)
    assert "commit" in calls and len(calls) <= 120, calls


@pytest.mark.parametrize("kind", KINDS)
def test_backward_through_a_weight_that_a_step_has_written_raises(kind):
    model, x = linear(), torch.ones(3, requires_grad=True)
    # Under DiLoCo the inner step skips a parameter with no gradient, but the sync writes it.
    with wrap(kind, model, adam(model)) as opt:
        loss = model(x).sum()
        if kind != "diloco":
            loss.backward(retain_graph=True)
        opt.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward(inputs=[x])


@pytest.mark.parametrize("writer", ["all_reduce", *SERVED, "local", "load_parameters"])
def test_the_other_writers_of_torch_tensors_tell_autograd_too(writer):
    model, x, sgd = linear(), torch.ones(3, requires_grad=True), gp.optim.SGD(1)
    weight, gradient = model.weight, torch.ones(2, 3)
    if writer == "local":
        local = gp.LocalParameterServer(sgd)
        local.init(0, [weight])
        loss = model(x).sum()
        local.update(0, [gradient], [weight])
    elif writer == "load_parameters":
        loss = model(x).sum()
        gpt.load_parameters(model, {"weight": gradient})
    else:
        with gp.DistributedOptimizer([weight], sgd, writer) as opt:
            loss = model(x).sum()
            version = weight._version
            opt.step([gradient])
            assert weight._version > version
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward(inputs=[x])
    assert weight.untyped_storage().resizable()


@pytest.mark.parametrize("kind", KINDS)
def test_storages_stay_resizable_and_a_moved_one_is_followed(kind):
    model = nn.BatchNorm1d(2)
    with wrap(kind, model, adam(model)) as opt:
        for value in (1.0, 2.0):
            model.running_mean.resize_(100_000).resize_(2).fill_(value)
            model.weight.grad = torch.ones(2)
            opt.step()
            assert model.running_mean.tolist() == [value] * 2
        model.running_mean.resize_(3)
        with pytest.raises(gp.TensorMismatchError, match="'running_mean'"):
            opt.step()
        model.running_mean.resize_(2)
    for tensor in (*model.state_dict().values(), model.weight.grad):
        assert tensor.untyped_storage().resizable()


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_lazily_conjugated_and_negated_gradients_are_averaged(strategy):
    def work(group):
        model = nn.ParameterList([torch.tensor([1 + 1j]), torch.zeros(())])
        with wrap(strategy, model, optim.SGD(model.parameters(), 1), group=group) as opt:
            value = torch.tensor([2 + 4j]) * group.rank
            model[0].grad, model[1].grad = value.conj(), value.clone()[0].conj().imag
            assert model[0].grad.is_conj() and model[1].grad.is_neg()
            opt.step()
        return model[0].item(), model[1].item()

    assert run_threads(2, work) == [(3j, 2)] * 2


@pytest.mark.parametrize("make", [adam, lambda model: optim.SGD(model.parameters(), 0.1)])
@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_distributed_checkpoint_on_one_rank_takes_no_step(strategy, make):
    def work(group):
        model = linear()
        with wrap(strategy, model, make(model), group=group) as opt:
            for step in range(3):
                opt.zero_grad()
                if group.rank == 1:
                    saved = get_state_dict(model, opt)[1]["state"]
                    assert [entry["step"] for entry in saved.values()] == [step] * 2 * (
                        make is adam
                    )
                take_step(opt, model, [group.rank], step)
            return copied(model)

    expected = copied(plain_run(make, [0, 1], 3)[0])
    torch.testing.assert_close(run_threads(2, work), [expected] * 2)


def test_distributed_checkpoint_does_not_move_dilocos_sync():
    model, server = linear(), gp.ParameterServer()
    with wrap("diloco", model, optim.SGD(model.parameters(), 0.1), server, sync_every=2) as opt:
        get_state_dict(model, opt)
        take_step(opt, model, [0], 0)
        assert server.current_round() == 0


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("strategy", ["all_reduce", *SERVED])
def test_distributed_checkpoint_resumes_exactly(strategy, flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    saved = get_state_dict(*plain_run(adam, [0], 2), options=options)
    dcp.save(dict(zip("mo", saved, strict=True)), checkpoint_id=tmp_path)
    for steps in (2, 4):  # a close with no step must keep the loaded model too
        model = linear(9)
        with wrap(strategy, model, adam(model)) as opt:
            state = dict(zip("mo", get_state_dict(model, opt, options=options), strict=True))
            state = copy.deepcopy(state)
            dcp.load(state, checkpoint_id=tmp_path)
            set_state_dict(
                model,
                opt,
                model_state_dict=state["m"],
                optim_state_dict=state["o"],
                options=options,
            )
            with warnings.catch_warnings(action="error"):
                for step in range(2, steps):
                    take_step(opt, model, [0], step)
        plain, plain_opt = plain_run(adam, [0], steps)
        torch.testing.assert_close(copied(model), copied(plain))
        torch.testing.assert_close(opt.state_dict()["state"], plain_opt.state_dict()["state"])


@pytest.mark.parametrize("kind", KINDS)
def test_every_step_hook_runs_once_and_in_order(kind):
    model, calls = linear(), []
    inner = optim.SGD(model.parameters(), 0.1)

    def note(name):
        return lambda *_: calls.append((name, torch.equal(model.bias, linear().bias)))

    with wrap(kind, model, inner) as opt, register_optimizer_step_post_hook(note("global")):
        opt.register_step_pre_hook(note("wrapper before"))
        opt.register_step_post_hook(note("wrapper after"))
        inner.register_step_pre_hook(note("before"))
        inner.register_step_pre_hook(lambda *_: setattr(model.weight, "grad", None))
        inner.register_step_post_hook(note("after"))
        take_step(opt, model, [0], 0)
    names = ["wrapper before", "before", "after", "global", "wrapper after"]
    assert calls == list(zip(names, [True, True, False, False, False], strict=True))
    assert torch.equal(model.weight, linear().weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_load_hooks_decide_what_is_loaded(kind, dtype):
    def before(_, state):
        state = copy.deepcopy(state)
        state["state"][0]["exp_avg"].fill_(1)
        return state

    model = linear().to(dtype)
    with wrap(kind, model, adam(model)) as opt:
        opt.register_load_state_dict_pre_hook(before)
        opt.register_load_state_dict_post_hook(lambda o: o.state[model.bias]["exp_avg"].fill_(2))
        opt.load_state_dict(plain_run(adam, [0], 1)[1].state_dict())
        loaded = opt.state_dict()["state"]
    assert [entry["exp_avg"].unique().item() for entry in loaded.values()] == [1, 2]


@pytest.mark.parametrize("kind", KINDS)
def test_float16_gradients_under_a_scaler_are_refused_as_torch_refuses_them(kind):
    model, scaler = linear().half(), torch.amp.GradScaler("cpu", init_scale=4)
    with wrap(kind, model, adam(model)) as opt:
        scaler.scale(linear_loss(model, 0, 0)).backward()
        with pytest.raises(ValueError, match=r"unscale (float16|FP16) gradients"):
            scaler.step(opt)
    assert_equal(copied(model), copied(linear().half()))


def compiled(model):
    return torch.compile(model, backend="eager")


@pytest.mark.slow
def test_a_compiled_training_step_leaves_the_wrapper_untraced():
    def work(rank):
        model = linear()
        with wrap("all_reduce", model, adam(model)) as opt:

            @compiled
            def step(x):
                opt.zero_grad()
                with opt.no_sync(), opt.weighted(4):
                    (model(x[:2]) - 1).square().mean().div(2).backward()
                (model(x[2:]) - 1).square().mean().div(2).backward()
                opt.step()

            step(noise(4, 3, seed=100 * rank))
            return copied(model)

    torch.testing.assert_close(run_ranks(2, work), [copied(plain_run(adam, [0, 1], 1)[0])] * 2)


@pytest.mark.parametrize("kind", [*SERVED, "diloco"])
def test_a_compiled_module_has_its_own_names_on_the_server(kind):
    model, server = compiled(nn.Sequential(compiled(nn.BatchNorm1d(2)))), gp.ParameterServer()
    wrap(kind, model, adam(model), server).close()
    assert list(server.snapshot()) == list(nn.Sequential(nn.BatchNorm1d(2)).state_dict())


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("kind", [*SERVED, "diloco"])
def test_a_checkpoint_with_the_compilers_prefix_still_resumes(kind, compiles, tmp_path):
    def momentum(model):
        return optim.SGD(model.parameters(), 0.1, momentum=0.5)

    old, path = compiled(linear()), tmp_path / "old.safetensors"
    server, outer = gp.ParameterServer(), gp.optim.SGD(0.1, momentum=0.5)
    with gp.ParameterServerClient(server, 0) as client:
        client.initialize_parameters(old.state_dict())
        linear_loss(old._orig_mod, 0, 0).backward()
        client.push_gradients({n: p.grad for n, p in old.named_parameters()}, optimizer=outer)
    server.save(path)

    model, server = linear(9), gp.ParameterServer.load(path)
    inner, options = momentum(model), {}
    if kind == "diloco":  # whose drift is then the gradient
        inner = optim.SGD(model.parameters(), 1)
        options = {"outer_optimizer": dict.fromkeys(old.state_dict(), outer)}
    with wrap(kind, compiled(model) if compiles else model, inner, server, **options) as opt:
        take_step(opt, model, [0], 1)
    plain, plain_opt = plain_run(momentum, [0], 2)
    torch.testing.assert_close(copied(model), copied(plain))
    if kind != "diloco":
        torch.testing.assert_close(opt.state_dict()["state"], plain_opt.state_dict()["state"])

    evaluated = linear(5)
    gpt.load_parameters(compiled(evaluated) if compiles else evaluated, server.snapshot())
    assert_equal(copied(evaluated), copied(model))


@pytest.mark.parametrize(
    ("make", "defaults", "own"),
    [
        (optim.AdamW, {"weight_decay": 0.5}, {"decoupled_weight_decay": False}),
        (optim.Adam, {"weight_decay": 0.5}, {"decoupled_weight_decay": True}),
        (optim.SGD, {"momentum": 0.5, "nesterov": True}, {"momentum": 0}),
        (optim.SGD, {}, {"amsgrad": True, "decoupled_weight_decay": True, "name": object()}),
        (optim.RMSprop, {}, {"centered": True, "momentum": 0.5}),
    ],
)
def test_a_server_honours_an_option_of_one_group(make, defaults, own):
    def grouped(model):
        return make([{"params": [model.weight]}, {"params": [model.bias], **own}], 0.1, **defaults)

    model = linear()
    with wrap("parameter_server", model, grouped(model)) as opt:
        for step in range(3):
            take_step(opt, model, [0], step)
    torch.testing.assert_close(copied(model), copied(plain_run(grouped, [0], 3)[0]))


def test_a_server_refuses_an_option_that_it_lacks_wherever_it_is_set():
    model = linear()
    for inner, option in (
        (
            optim.Adam([{"params": model.weight}, {"params": model.bias, "amsgrad": True}]),
            "amsgrad",
        ),
        (
            optim.Adagrad(
                [{"params": model.parameters(), "initial_accumulator_value": 0}],
                initial_accumulator_value=1,
            ),
            "initial_accumulator_value",
        ),
    ):
        with pytest.raises(ValueError, match=option):
            wrap("parameter_server", model, inner)


def test_under_mp_spawn_the_wrapper_spans_torchs_group_and_the_hook_refuses_a_group_of_one(
    tmp_path,
):
    def work(rank):
        for name in ("RANK", "WORLD_SIZE", "GRADPOOL_ADDRESS"):  # which mp.spawn does not set
            del os.environ[name]
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/s", rank=rank, world_size=2)
        for strategy in ("all_reduce", "parameter_server"):
            model = linear(rank)
            with gpt.DistributedOptimizer(model, adam(model), strategy) as opt:
                take_step(opt, model, [rank], 0)
                torch.testing.assert_close(copied(model), copied(plain_run(adam, [0, 1], 1)[0]))
        model = nn.parallel.DistributedDataParallel(linear())
        model.register_comm_hook(gp.Group(), gpt.all_reduce_hook)
        with pytest.raises((ValueError, RuntimeError), match=r"average nothing.*mp\.spawn"):
            model(torch.ones(3)).sum().backward()
        dist.barrier()

    run_ranks(2, work, env={"GLOO_SOCKET_IFNAME": "lo"})


@pytest.mark.slow
def test_the_wrappers_import_where_torch_has_no_distributed():
    script = """
import torch, torch.distributed as dist
optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters())
dist.is_available = lambda: False
del dist.GradBucket, dist.is_initialized
import gradpool.torch
gradpool.torch.DistributedOptimizer(model, optimizer).close()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=100)
