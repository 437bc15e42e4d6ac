"""Averaging during backward(): it happens, and gives the bits of averaging at its end."""

import contextlib
import socket
import ssl
import threading

import pytest
import torch
import torch.distributed as dist
import trustme
from torch import nn, optim

import gradpool as gp
import gradpool.torch as gpt
from gradpool._collective import communicator_of
from support.modules import assert_equal, copied, noise, seeded
from support.ranks import CONTEXT, Ranks, run_ranks, run_threads, thread_outcomes
from support.servers import eventually
from support.training import SERVED, two_hosts

WIDTH = 260  # so that each weight fills a bucket
LAYER_BYTES = 4 * WIDTH * (WIDTH + 1)


class Deep(nn.Module):
    """Its layers run in the opposite order to that of its parameters, and one may be skipped."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x, skipped=None):
        for position in reversed(range(4)):
            if position != skipped:
                x = self.layers[position](x).tanh()
        return (self.norm(x) - x).square().mean()


def loss(model, rank, step, **options):
    x = noise(4, WIDTH, seed=100 * rank + step)
    return model(x.to(model.norm.weight.dtype), **options)


def plain(model, opt, rank, step):
    loss(model, rank, step).backward()
    opt.step()


def accumulated(model, opt, rank, step):
    for part in range(2):
        loss(model, rank, step + 50 * part).backward()
    opt.step()


def accumulated_under_no_sync(model, opt, rank, step):
    with opt.no_sync():
        for part in range(step % 3):
            loss(model, rank, step + 50 * part).backward()
    plain(model, opt, rank, step)


def accumulated_unevenly(model, opt, rank, step):
    for part in range((rank + step) % 3):
        loss(model, rank, step + 50 * part).backward()
    opt.step()


def unused(model, opt, rank, step):
    loss(model, rank, step, skipped=(step + rank * (step % 2)) % 4).backward()
    opt.step()


def _scale(gradient, factor):
    gradient.mul_(factor)


def edited_in_the_pass(model, opt, rank, step):
    weight = model.layers[0].weight  # whose bucket has left by the time of the hook
    with model.layers[3].bias.register_hook(lambda _: _scale(weight.grad, 1 + rank)):
        loss(model, rank, step).backward()
    opt.step()


def interrupted(model, opt, rank, step):
    if rank == step % 3:
        with model.layers[3].bias.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
            loss(model, rank, step + 50).backward()
        model.zero_grad(set_to_none=step < 3)
    plain(model, opt, rank, step)


def in_a_flat_buffer(model, opt, rank, step):
    flat = torch.zeros(2, WIDTH, WIDTH)
    model.layers[0].weight.grad, model.layers[1].weight.grad = flat
    loss(model, rank, step).backward()
    assert_equal(flat[1], model.layers[1].weight.grad)
    opt.step(weight=1 + rank)


def clipped(model, opt, rank, step):
    with opt.weighted(1 + rank + step):
        loss(model, rank, step).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    opt.step()


def weighted(model, opt, rank, step):
    loss(model, rank, step).backward()
    opt.step(weight=0 if step == 4 + rank else 3 + rank * (step != 3))


def scaled(model, opt, rank, step):
    scaler = vars(opt).setdefault("scaler", torch.amp.GradScaler("cpu", init_scale=64))
    scaler.scale(loss(model, rank, step) * (torch.inf if (rank, step) == (1, 3) else 1)).backward()
    scaler.step(opt)
    scaler.update()


def refused(model, opt, rank, step):
    spoil = model.layers[1 + rank].bias.register_hook(lambda g: g / (step != 2 or rank == 0))
    loss(model, rank, step).backward()
    spoil.remove()
    if step == 2:
        with pytest.raises(gp.NonFiniteError, match=r"'layers\.2\.bias' from rank 1"):
            opt.step()
    elif step == 3:
        with pytest.raises(ValueError, match="weight"):
            opt.step(weight=-rank)
    else:
        opt.step()


def uneven_data(model, opt, rank, step):
    if step == 4:
        loss(model, rank, step).backward()  # which no step follows
        opt.join()
    elif step == 5 or step <= 2 * rank:
        plain(model, opt, rank, step)


def unfrozen(model, opt, rank, step):
    model.layers[0].requires_grad_(step in (2, 3, 5))
    plain(model, opt, rank, step)


def with_a_closure(model, opt, rank, step):
    opt.step(lambda: loss(model, rank, step).backward())


def train(group, one_step, overlap, strategy="all_reduce", dtype=torch.float32, **options):
    """The model, its last gradients, and the bytes sent in each step."""
    model, sent = seeded(Deep, group.rank).to(dtype), []
    inner = optim.SGD(model.parameters(), 0.1, momentum=0.5)
    with gpt.DistributedOptimizer(
        model, inner, strategy, group=group, overlap=overlap, **options
    ) as opt:
        for step in range(6):
            before = group.stats().bytes_sent
            opt.zero_grad()
            one_step(model, opt, group.rank, step)
            sent.append(group.stats().bytes_sent - before)
    return (copied(model), [p.grad for p in model.parameters()]), sent


def assert_same_bits(size, one_step, hosts=None, **options):
    def work(group):
        return [train(group, one_step, overlap, **options) for overlap in (True, False)]

    results = run_threads(size, work, hosts=hosts)
    for (with_overlap, _), (without, _) in results:
        assert_equal(with_overlap, without)
    return [sent for _, sent in results[0]]


@pytest.mark.parametrize(
    "one_step",
    [
        accumulated,
        accumulated_unevenly,
        unused,
        edited_in_the_pass,
        interrupted,
        in_a_flat_buffer,
        weighted,
        refused,
        uneven_data,
        unfrozen,
    ],
)
def test_overlap_does_not_change_a_bit(one_step):
    assert_same_bits(3, one_step, two_hosts(3), clip_grad_norm=0.1)


@pytest.mark.parametrize(
    "one_step", [plain, accumulated_under_no_sync, clipped, with_a_closure, scaled]
)
def test_a_step_sends_each_gradient_once(one_step):
    for sent in assert_same_bits(2, one_step, "ab"):
        assert max(sent) < 1.02 * 4 * LAYER_BYTES


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_hierarchical_strategy_and_half_types_give_the_same_bits(dtype):
    assert_same_bits(4, scaled, two_hosts(4), strategy="hierarchical", dtype=dtype)


@pytest.mark.parametrize(
    ("hosts", "overlap", "early"), [("ab", None, True), ("aa", None, False), ("aa", True, True)]
)
def test_gradients_travel_before_backward_ends_and_the_group_stays_free(hosts, overlap, early):
    def work(group):
        model = seeded(Deep)
        inner = optim.SGD(model.parameters(), 0.1)
        with gpt.DistributedOptimizer(model, inner, group=group, overlap=overlap) as opt:
            plain(model, opt, group.rank, 0)  # which shows the order of the layers
            before = group.stats().bytes_sent

            def near_the_end(gradient):
                if early:
                    eventually(lambda: group.stats().bytes_sent - before > 2 * LAYER_BYTES)
                else:
                    assert group.stats().bytes_sent == before
                group.barrier()

            model.layers[3].weight.register_hook(near_the_end)
            plain(model, opt, group.rank, 1)
            threads = [t for t in threading.enumerate() if t.name == "gradpool-collective"]
            group.barrier()
        group.barrier()
        assert len(threads) >= 2 * early and not any(t.is_alive() for t in threads)

    run_threads(2, work, hosts=hosts)


def test_a_dropped_optimizer_leaves_no_hook_and_no_thread():
    def work(group):
        model = seeded(Deep)
        opt = gpt.DistributedOptimizer(model, optim.SGD(model.parameters()), group=group)
        plain(model, opt, group.rank, 0)
        del opt  # with no collection of cycles, whose time would differ among the ranks
        before = group.stats().bytes_sent
        loss(model, group.rank, 0).backward()
        return group.stats().bytes_sent - before

    assert run_threads(2, work, hosts="ab") == [0, 0]
    assert all(thread.name != "gradpool-collective" for thread in threading.enumerate())


def test_overlap_has_the_groups_token_and_tls():
    authority = trustme.CA()
    server, client = (ssl.SSLContext(p) for p in (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT))
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)

    def work(rank, address):
        tls = client if rank else server
        with gp.Group(rank, 3, address, host=str(rank), token="secret", tls=tls) as group:
            assert_equal(train(group, plain, True)[0], train(group, plain, False)[0])

    assert thread_outcomes(3, work) == [None] * 3


def test_without_a_second_set_of_links_only_overlap_true_fails(caplog):
    def work(rank, address):
        with contextlib.ExitStack() as stack:
            group = stack.enter_context(gp.Group(rank, 2, address, host=str(rank)))
            communicator = communicator_of(group)  # which formed with time to spare
            communicator.settings = communicator.settings._replace(connect_timeout=0.3)
            if rank == 0:  # something else takes the group's port
                stack.enter_context(socket.create_server(("127.0.0.1", int(address.split(":")[1]))))
            with pytest.raises(gp.GradpoolError, match="second set of links"):
                train(group, plain, True)
            assert_equal(train(group, plain, None)[0], train(group, plain, False)[0])

    assert thread_outcomes(2, work) == [None] * 2
    assert "will not travel during backward()" in caplog.text


def test_bad_overlap_arguments_are_refused_on_every_rank():
    def work(group):
        for strategy in SERVED:
            with pytest.raises(ValueError, match="overlap=True applies only"):
                train(group, plain, True, strategy)
        with pytest.raises(ValueError, match="overlap=True applies only"):
            train(group, plain, True, average="step")
        with pytest.raises(TypeError, match="overlap must be"):
            train(group, plain, "yes" if group.rank else None)
        with pytest.raises(gp.TensorMismatchError, match="rank 1 has overlap=False"):
            train(group, plain, [True, False][group.rank])
        train(group, accumulated_under_no_sync, None, "parameter_server")

    run_threads(2, work)


@pytest.mark.parametrize("how", ["wrapper", "hook"])
def test_a_rank_that_dies_in_mid_backward_is_named(how, tmp_path):
    def work(rank, midway):
        model = forward = seeded(Deep)
        opt = optim.SGD(model.parameters(), 0.1)
        with gp.Group(host=str(rank)) as group:
            if how == "hook":
                dist.init_process_group("gloo", f"file://{tmp_path}/s", rank=rank, world_size=2)
                forward = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1)
                forward.register_comm_hook(group, gpt.all_reduce_hook)
            else:
                opt = gpt.DistributedOptimizer(model, opt, group=group)
            with pytest.raises(gp.WorkerLostError) as caught:
                for step in range(3):
                    if (rank, step) == (1, 2):
                        model.layers[3].weight.register_hook(
                            lambda _: midway.set() or threading.Event().wait()
                        )
                    forward(noise(4, WIDTH, seed=step)).backward()
                    opt.step()
        return caught.value.worker_ids

    midway = CONTEXT.Event()
    with Ranks(2, work, midway, env={"GLOO_SOCKET_IFNAME": "lo"}) as ranks:
        assert midway.wait(60)
        ranks.signal(1)
        assert ranks.outcome(0) == [1]


def test_the_hook_lets_backward_go_on_while_a_bucket_waits_for_another_rank(tmp_path):
    def work(rank, reached):
        dist.init_process_group("gloo", f"file://{tmp_path}/s", rank=rank, world_size=2)
        models = [seeded(Deep), seeded(Deep)]
        hooked, gloo = (nn.parallel.DistributedDataParallel(m, bucket_cap_mb=0.1) for m in models)
        with gp.Group() as group:
            hooked.register_comm_hook(group, gpt.all_reduce_hook)
            for step in range(3):  # DistributedDataParallel settles its buckets in the second
                x = noise(4, WIDTH, seed=10 * rank + step)
                gloo(x).backward()
                value = hooked(x)
                if step == 2 and rank == 0:
                    models[0].layers[3].weight.register_hook(lambda _: reached.set())
                elif step == 2:
                    assert reached.wait(60)
                value.backward()
        assert all(thread.name != "gradpool-collective" for thread in threading.enumerate())
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in models))

    run_ranks(2, work, CONTEXT.Event(), env={"GLOO_SOCKET_IFNAME": "lo"})
