"""The synchronous strategies and the hook against DistributedDataParallel on Gloo."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradpool as gp
import gradpool.torch as gpt
from support.modules import Awkward, assert_equal, copied, noise, seeded
from support.ranks import run_ranks
from support.training import SYNCHRONOUS, two_hosts

RANKS, STEPS, CLIP = 3, 5, 0.05


def train(rank, group, how):
    model = seeded(Awkward, rank)
    decayed = [p for p in model.parameters() if p.dim() > 1]
    others = [p for p in model.parameters() if p.dim() <= 1]
    opt = torch.optim.AdamW([{"params": decayed}, {"params": others, "weight_decay": 0}], eps=1e-6)
    schedule = torch.optim.lr_scheduler.OneCycleLR(opt, [0.02, 0.01], total_steps=10)
    forward, with_ddp = model, how in ("ddp", "hook")
    if with_ddp:
        forward = DistributedDataParallel(model, find_unused_parameters=True)
        if how == "hook":
            forward.register_comm_hook(group, gpt.all_reduce_hook)
    else:
        opt = gpt.DistributedOptimizer(model, opt, how, group=group, clip_grad_norm=CLIP)
    loader = torch.utils.data.DataLoader(
        noise(STEPS * 8, 3, 5, 5, seed=rank), 8, num_workers=1, multiprocessing_context="fork"
    )
    for step, images in enumerate(loader):
        opt.zero_grad()
        for half, part in enumerate(images.chunk(2)):
            with forward.no_sync() if with_ddp and half == 0 else contextlib.nullcontext():
                (forward(part, branch=step == rank) - 1).square().mean().backward()
        if with_ddp:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP) > CLIP
        opt.step()
        schedule.step()
    if not with_ddp:
        opt.close()
    assert model.unused.weight.grad is None
    assert model.conv.weight.is_contiguous(memory_format=torch.channels_last)
    parameters = {name: p.detach() for name, p in model.named_parameters()}
    return parameters, opt.state_dict()["state"], copied(model), model.private


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    store = f"file://{tmp_path_factory.mktemp('gloo') / 'store'}"

    def work(rank):
        warnings.filterwarnings("error", ".*scheduler")
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
        with gp.Group(host=two_hosts(RANKS)[rank]) as group:
            results = {how: train(rank, group, how) for how in ["ddp", "hook", *SYNCHRONOUS]}
        dist.destroy_process_group()
        return results

    return run_ranks(RANKS, work, env={"GLOO_SOCKET_IFNAME": "lo"})


@pytest.mark.parametrize("how", ["hook", *SYNCHRONOUS])
def test_parameters_and_state_end_within_rounding_of_ddp(runs, how):
    torch.testing.assert_close(runs[0][how][:2], runs[0]["ddp"][:2], rtol=1e-4, atol=1e-6)
    for run in runs:
        assert_equal(run[how][:2], runs[0][how][:2])


@pytest.mark.parametrize("strategy", SYNCHRONOUS)
def test_persistent_buffers_are_shared_and_the_others_left_alone(runs, strategy):
    for rank, run in enumerate(runs):
        _, _, tensors, private = run[strategy]
        assert_equal(tensors, runs[0][strategy][2])
        torch.testing.assert_close(tensors, runs[0]["all_reduce"][2], rtol=1e-4, atol=1e-6)
        assert tensors["norm.num_batches_tracked"] == 2 * STEPS
        assert_equal(private, seeded(Awkward, rank).private)
