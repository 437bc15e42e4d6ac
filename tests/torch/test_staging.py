"""Both wrappers with their tensors staged through the mirror, on a GPU and on a stand-in."""

import contextlib
import copy
import ctypes
import datetime
import functools
import weakref
from unittest import mock

import psutil
import pytest
import torch
from torch import nn, optim

import gradpool as gp
import gradpool.torch as gpt
from gradpool.torch._model import cuda as _cuda
from gradpool.torch._model.mirror import Mirror
from gradpool.torch._model.module import ModuleTensors
from support.devices import StandIn
from support.diloco import counters, run, together, values
from support.modules import Awkward, assert_equal, copied, linear, noise, seeded, take_step
from support.ranks import run_threads
from support.training import SERVED, STRATEGIES

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
FUSED = functools.partial(optim.AdamW, lr=0.05, fused=True)
SGD = functools.partial(optim.SGD, lr=0.1, momentum=0.9)
# A last bit of a weight can change how autocast rounds it. A step is fifty times as large.
HALF_PRECISION = {"rtol": 0, "atol": 1e-3}
OVERFLOW_STEP = 2


@pytest.fixture
def stand_in(monkeypatch):
    return StandIn(monkeypatch)


@pytest.fixture(params=["cpu", "stand-in", GPU])
def device(request):
    if request.param == "stand-in":
        request.getfixturevalue("stand_in")
    return "cuda" if request.param == "cuda" else "cpu"


staged = pytest.mark.parametrize("device", ["stand-in", GPU], indirect=True)


def wrapped(model, kind):
    if kind == "diloco":
        return gpt.DiLoCo(model, SGD(model.parameters()), gp.ParameterServer(), 0, sync_every=1)
    return gpt.DistributedOptimizer(model, SGD(model.parameters()), kind)


# Against plain torch, with autocast, GradScaler and a fused optimizer


class Learner:
    def __init__(self, device, seed=0):
        layers = seeded(lambda: nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)), seed)
        self.device, self.model = device, layers.to(device)
        self.optimizer = FUSED(self.model.parameters())
        self.scaler = torch.amp.GradScaler(device, init_scale=256)

    def step(self, ranks, step):
        """Steps on the mean of those ranks' gradients."""
        self.optimizer.zero_grad()
        for rank in ranks:
            x = noise(16, 3, seed=100 * rank + step).to(self.device)
            with torch.autocast(self.device, torch.float16):
                loss = (self.model(x).float() - 1).square().mean()
            self.scaler.scale(loss * (1e9 if step == OVERFLOW_STEP else 1)).backward()
        for parameter in self.model.parameters():
            if len(ranks) > 1:  # a server strategy refuses any edit
                parameter.grad /= len(ranks)
        self.scaler.step(self.optimizer)
        self.scaler.update()


@pytest.mark.parametrize(
    ("strategy", "overlap"), [("all_reduce", True), *((each, None) for each in STRATEGIES)]
)
def test_distributed_optimizer_equals_plain_torch(device, strategy, overlap):
    size = 1 if strategy == "asynchronous" else 2

    def work(group):
        own = Learner(device, seed=group.rank)
        own.optimizer = gpt.DistributedOptimizer(
            own.model, own.optimizer, strategy, group=group, overlap=overlap
        )
        with own.optimizer:
            for step in range(6):
                own.step([group.rank], step)
        return copied(own.model), own.scaler.get_scale()

    results, plain = run_threads(size, work), Learner(device)
    for step in range(6):
        plain.step(range(size), step)
    for state, scale in results:
        torch.testing.assert_close(state, copied(plain.model), **HALF_PRECISION)
        assert_equal(state, results[0][0])
        assert scale == plain.scaler.get_scale() == 128


def test_diloco_equals_plain_torch(device, rig):
    rig.start(num_nodes=2)
    workers = [Learner(device, seed) for seed in range(2)]
    for i, own in enumerate(workers):
        own.optimizer = gpt.DiLoCo(own.model, own.optimizer, rig.client(i), i, sync_every=3)

    def work(i):
        with workers[i].optimizer:
            for step in range(6):
                workers[i].step([i], step)

    together(rig, lambda: work(0), lambda: work(1))

    center, plain = Learner(device).model, [Learner(device), Learner(device)]
    outer = optim.SGD(center.parameters(), 0.7, momentum=0.9, nesterov=True)
    for steps in (range(3), range(3, 6)):
        for i, own in enumerate(plain):
            own.model.load_state_dict(center.state_dict())
            for step in steps:
                own.step([i], step)
        for name, parameter in center.named_parameters():
            drifts = [parameter.data - own.model.get_parameter(name).data for own in plain]
            parameter.grad = sum(drifts) / 2
        outer.step()
    for own in workers:
        torch.testing.assert_close(copied(own.model), copied(center), **HALF_PRECISION)
        assert own.scaler.get_scale() == 128


# The same bits as without the mirror


def odd_model(device, seed):
    """`Awkward`, with more dtypes, an empty tensor, and one with gaps in its memory."""
    model = seeded(Awkward, seed).to(device)
    for name, tensor in {
        "brain": noise(5, seed=seed).bfloat16(),
        "wave": torch.view_as_complex(noise(3, 2, seed=seed)),
        "empty": torch.zeros(0, 2),
    }.items():
        model.register_parameter(name, nn.Parameter(tensor.to(device)))
    model.gaps = nn.Parameter(noise(4, 6, seed=seed).to(device)[:, ::2])
    model.register_buffer("flags", torch.tensor([True, seed == 1], device=device))
    return model


def train_odd(model, optimizer, rank, steps):
    """Its losses are element by element, so a GPU gives the same bits each time."""
    used = [p for name, p in model.named_parameters() if "unused" not in name]
    for step in range(steps):
        optimizer.zero_grad()
        noises = [noise(*p.shape, seed=10 * rank + step).to(p) for p in used]
        sum((p - n).abs().square().sum() for p, n in zip(used, noises, strict=True)).backward()
        model.norm.running_mean += rank + step
        model.norm.num_batches_tracked += 1 + rank
        optimizer.step()
    return copy.deepcopy([p.grad for p in used if p.requires_grad])


def assert_the_mirror_changes_nothing(train):
    mirrored = train()
    with mock.patch.object(_cuda, "holds", lambda tensor: False):
        assert_equal(mirrored, train())


@staged
@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("all_reduce", {}),
        ("all_reduce", {"overlap": True}),
        ("all_reduce", {"buffer_sync": "first"}),
        ("parameter_server", {}),
        ("parameter_server", {"compression": "int8"}),
        ("asynchronous", {}),
    ],
)
def test_distributed_optimizer_gives_the_same_bits(device, strategy, options):
    def work(group):
        model = odd_model(device, group.rank)
        inner = SGD(model.parameters())
        with gpt.DistributedOptimizer(model, inner, strategy, group=group, **options) as opt:
            gradients = train_odd(model, opt, group.rank, 3 + group.rank)
        return copied(model), copied(opt)["state"], gradients

    assert_the_mirror_changes_nothing(
        lambda: run_threads(1 if strategy == "asynchronous" else 2, work)
    )


@staged
@pytest.mark.parametrize(
    "options", [{}, {"fragments": 2, "delay": 1, "mix": 0.5}, {"pull_compression": "int8"}]
)
def test_diloco_gives_the_same_bits(device, options):
    def train():
        server, model = gp.ParameterServer(expected_updates_per_round="all"), odd_model(device, 0)
        with gpt.DiLoCo(model, SGD(model.parameters()), server, 0, sync_every=4, **options) as opt:
            train_odd(model, opt, 0, 9)
            midway = copied(model)
        return midway, copied(model)

    assert_the_mirror_changes_nothing(train)


@staged
@pytest.mark.parametrize("strategy", SERVED)
def test_reading_an_edited_parameter_does_not_overwrite_its_gradient(device, strategy):
    model = nn.ParameterList([torch.zeros(2)]).to(device)
    with gpt.DistributedOptimizer(model, optim.SGD(model.parameters(), 1), strategy) as opt:
        model[0].grad = torch.ones_like(model[0])
        with torch.no_grad():
            model[0].fill_(7)
        opt.step()
    assert model[0].tolist() == [6, 6]


@staged
def test_a_resized_buffer_is_reported_rather_than_broadcast(device):
    model = nn.BatchNorm1d(3).to(device)
    with gpt.DistributedOptimizer(model, SGD(model.parameters())) as opt:
        whole, model.running_mean = model.running_mean, torch.ones(1, device=device)
        with pytest.raises(gp.TensorMismatchError, match=r"running_mean.* has shape \(1,\)"):
            opt.step()
        model.running_mean = whole


@pytest.mark.gpu
def test_copies_follow_the_work_queued_on_the_callers_stream():
    model = nn.ParameterList([torch.zeros(1 << 22)]).cuda()
    model[0].grad = torch.zeros_like(model[0])
    with gpt.DistributedOptimizer(model, optim.SGD(model.parameters(), 1), SERVED[0]) as opt:
        opt.step()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9)  # cycles, during which a copy that did not wait would run
            model[0].grad.fill_(1)
            opt.step()
        assert (model[0] == -1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["all_reduce", "parameter_server", "diloco"])
def test_the_mirror_takes_the_models_size_and_returns_it_at_close(monkeypatch, kind):
    size = (128 + 4) << 20  # which a power of two would nearly double
    model = nn.ParameterList([torch.zeros(size // 4, device="cuda")])
    model[0].grad = torch.ones_like(model[0])
    pinned_bytes, blocks = _cuda.pinned_bytes, []
    assert pinned_bytes(64).is_pinned()  # and CUDA has loaded what that needs

    def measured(count):
        before = psutil.Process().memory_info().rss
        block = pinned_bytes(count).zero_()
        blocks.append((block.data_ptr(), psutil.Process().memory_info().rss - before))
        return block

    def is_pinned(address):
        byte = (ctypes.c_uint8 * 1).from_address(address)  # which is never read
        return torch.frombuffer(byte, dtype=torch.uint8).is_pinned()

    monkeypatch.setattr(_cuda, "pinned_bytes", measured)
    with wrapped(model, kind) as opt:
        opt.step()
        [(address, resident)] = blocks
        assert resident == pytest.approx(size, rel=0.1)
        assert is_pinned(address) and is_pinned(address + size - 1)
    assert not is_pinned(address)
    with open("/proc/self/maps") as maps:
        assert f"{address:x}-{address + size:x}" not in maps.read()


@pytest.mark.gpu
def test_the_gpu_still_works_after_cuda_refused_to_pin(monkeypatch):
    monkeypatch.setattr(_cuda, "_FOR_EVERY_GPU", 1 << 20)  # no such flag
    values = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="cudaHostRegister failed"):
        _cuda.pinned_bytes(64)
    assert (values + 1).tolist() == [2, 2]


def test_a_block_is_pinned_at_its_own_size_until_its_last_view_goes(monkeypatch):
    cuda = mock.MagicMock(**{"cudaHostRegister.return_value": 0})
    monkeypatch.setattr(_cuda, "cudart", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "device", cuda.device)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "memory_reserved", [0, 512, 0].__getitem__)
    view = _cuda.pinned_bytes(5000).numpy()[:10]
    address = view.ctypes.data
    cuda.cudaHostRegister.assert_called_once_with(address, 5000, 1)
    cuda.cudaHostUnregister.assert_not_called()
    del view
    cuda.cudaHostUnregister.assert_called_once_with(address)
    assert cuda.device.call_args_list == [mock.call(1)] * 2


# What is copied


DOWN, UP = ["down", "down", "wait"], ["up", "up", "wait"]  # two tensors, in one batch


def test_a_collective_step_copies_each_gradient_once_each_way(stand_in):
    model = linear()
    with gpt.DistributedOptimizer(model, SGD(model.parameters())) as opt:
        for step in range(3):
            assert (
                stand_in.traffic(functools.partial(take_step, opt, model, [0], step)) == DOWN + UP
            )
    assert [len(block) for block in stand_in.blocks] == [128]  # each padded to 64 bytes


@pytest.mark.parametrize("strategy", SERVED)
def test_a_server_step_downloads_nothing_that_its_pull_overwrites(stand_in, strategy):
    model = linear()
    with gpt.DistributedOptimizer(model, SGD(model.parameters()), strategy) as opt:
        for step in range(3):
            log = stand_in.traffic(functools.partial(take_step, opt, model, [0], step))
            assert log == DOWN + UP


def test_only_a_pull_after_the_push_writes_where_the_gradients_wait(stand_in):
    """A recovery, or a reply that overlaps a push, must leave a resend its own values."""
    replica = ModuleTensors(linear())
    slots = replica.mirror.download({i: torch.ones_like(p) for i, p in replica.parameters.items()})
    recovery, reply = replica.bind(), replica.bind_target(None, while_pushing=True)
    for array in (*recovery.arrays(), *reply.arrays()):
        array[...] = 7
    recovery.finish()
    assert all((slot == 1).all() for slot in slots.values())
    assert all((parameter == 7).all() for parameter in replica.parameters.values())


@pytest.mark.parametrize(("mix", "expected"), [(0, DOWN + UP), (0.5, DOWN + DOWN + UP)])
def test_diloco_downloads_for_an_answer_only_if_it_mixes(stand_in, mix, expected):
    model, opt = counters(gp.ParameterServer(), 0, size=2, sync_every=3, mix=mix)
    assert stand_in.log == DOWN + UP
    with opt:
        opt.step()  # the first also reads a few values, to see whether weights were loaded
        assert stand_in.traffic(opt.step) == []
        assert stand_in.traffic(opt.step) == expected
        assert values(model) == [-3, -3]
    assert len(stand_in.blocks) == 1


def test_leaving_from_a_signal_during_a_download_keeps_the_answer(stand_in, monkeypatch):
    model, opt = counters(gp.ParameterServer(), 0, size=2, mix=0.5)
    uninterrupted = Mirror._copy
    opt.step()
    stand_in.log.clear()

    def interrupted(*args, **kwargs):
        """A signal's handler runs as the wait returns, for the download that an answer mixes."""
        uninterrupted(*args, **kwargs)
        if stand_in.log == DOWN + DOWN:
            opt.leave()

    monkeypatch.setattr(Mirror, "_copy", interrupted)
    opt.step()
    assert values(model) == [-2, -2]
    with pytest.raises(Exception, match="closed"):
        opt.step()


def test_diloco_by_the_clock_keeps_the_steps_taken_during_a_sync(stand_in):
    model, opt = counters(gp.ParameterServer(), 0, sync_every=datetime.timedelta(microseconds=1))
    with opt:
        run(opt, 20)
    assert values(model) == [-20]


def test_tensors_that_are_not_on_the_gpu_stay_out_of_the_mirror(stand_in, monkeypatch):
    monkeypatch.setattr(_cuda, "holds", lambda tensor: tensor.dim() == 2)
    model, plain = linear(), linear()
    with gpt.DistributedOptimizer(model, SGD(model.parameters())) as opt:
        log = stand_in.traffic(lambda: take_step(opt, model, [0], 0))
    assert log == ["down", "wait", "plain", "up", "wait"]
    take_step(SGD(plain.parameters()), plain, [0], 0)
    assert_equal(copied(model), copied(plain))


@pytest.mark.parametrize("kind", ["all_reduce", "parameter_server", "diloco"])
def test_closing_gives_up_the_pinned_memory(stand_in, kind):
    model = linear()
    with wrapped(model, kind) as opt:
        take_step(opt, model, [0], 0)
        memory = weakref.ref(stand_in.blocks.pop().untyped_storage())
        assert memory() is not None
    assert memory() is None


def test_training_goes_on_if_memory_cannot_be_pinned(stand_in, monkeypatch, caplog):
    monkeypatch.setattr(_cuda, "pinned_bytes", mock.Mock(side_effect=RuntimeError("no memory")))
    model, opt = counters(gp.ParameterServer(), 0)
    with opt:
        run(opt, 3)
    assert values(model) == [-3]
    assert caplog.text.count("cannot pin 64 bytes") == 1


def test_an_interrupted_batch_leaves_no_copy_in_flight(stand_in):
    model = linear()
    stream = type(_cuda.SideStream("cpu"))
    start = stream.start

    def interrupted(self, copies):
        start(self, copies[:1])
        raise KeyboardInterrupt

    with mock.patch.object(stream, "start", interrupted), pytest.raises(KeyboardInterrupt):
        gpt.DiLoCo(model, SGD(model.parameters()), gp.ParameterServer(), 0, sync_every=1)
    assert stand_in.log == ["down", "wait"]


def test_the_side_stream_waits_for_the_current_one_before_it_copies(monkeypatch):
    calls = mock.Mock()

    @contextlib.contextmanager
    def on(stream):
        calls.enter(stream)
        yield
        calls.exit()

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: calls.side)
    monkeypatch.setattr(torch.cuda, "current_stream", {calls.side.device: "current"}.get)
    monkeypatch.setattr(torch.cuda, "stream", on)
    stream = _cuda.SideStream(torch.device("cuda:1"))
    stream.start([(calls.target, "source")])
    stream.wait()
    assert calls.mock_calls == [
        mock.call.side.wait_stream("current"),
        mock.call.enter(calls.side),
        mock.call.target.copy_("source", non_blocking=True),
        mock.call.exit(),
        mock.call.side.synchronize(),
    ]
