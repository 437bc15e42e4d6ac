"""What torch builds on a process group, on the "gradpool" backend beside Gloo."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gradpool as gp
import gradpool.torch as gpt
from support import namespaces
from support.process_groups import SIZE, beside_gloo, process_group, sample
from support.ranks import run_ranks


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 5))


def train(model, rank, steps=3, inputs=lambda seed: sample(seed, (4, 8))):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        optimizer.zero_grad()
        model(inputs(10 * step + rank)).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def data_parallel(rank, gloo):
    def plain(group):
        """Ranks begin with different weights, and the buckets are many."""
        options = {"bucket_cap_mb": 1e-4, "gradient_as_bucket_view": True}
        return train(DistributedDataParallel(network(rank), process_group=group, **options), rank)

    def uneven(group):
        model = network(rank)
        model.register_parameter("unused", nn.Parameter(torch.ones(2)))
        model = DistributedDataParallel(model, process_group=group, find_unused_parameters=True)
        with model.join():
            train(model, rank, steps=1 + rank)
        return dict(model.named_parameters())

    def uneven_among_those_left(group):
        model = DistributedDataParallel(network(rank), process_group=group)
        with model.join(divide_by_initial_world_size=False):
            train(model, rank, steps=1 + rank)
        return dict(model.named_parameters())

    def hooked(group):
        model = DistributedDataParallel(network(rank), process_group=group)
        model.register_comm_hook(group, default_hooks.allreduce_hook)
        return train(model, rank)

    def sparse(group):
        torch.manual_seed(rank)
        model = nn.Sequential(nn.Embedding(4, 3, sparse=True), nn.Linear(3, 1))
        model = DistributedDataParallel(model, process_group=group)
        return train(model, rank, inputs=lambda seed: sample(seed, (2,), torch.int64).abs())

    for variant in (plain, uneven, uneven_among_those_left, hooked, sparse):
        assert_close(variant(None), variant(gloo))


def sharded(seed, mesh):
    model = network(seed)
    for module in (model[0], model[3], model):
        fully_shard(module, mesh=mesh)
    return model


def whole(model):
    return {name: value.full_tensor() for name, value in model.named_parameters()}


def fully_sharded_and_checkpointed(rank, gloo, folder):
    mesh = init_device_mesh("cpu", (SIZE,))
    model, reference = sharded(0, mesh), network(0)
    models = [model]
    if torch.__version__ >= "2.13":  # the oldest torch cannot shard in two dimensions on a CPU
        grid = init_device_mesh("cpu", (SIZE, 1), mesh_dim_names=("copies", "shards"))
        models.append(sharded(0, grid))
    train(DistributedDataParallel(reference, process_group=gloo), rank)
    for each in models:
        train(each, rank)
        assert_close(whole(each), dict(reference.named_parameters()))

    dcp.save(model.state_dict(), checkpoint_id=folder / "now")
    dcp.async_save(model.state_dict(), checkpoint_id=folder / "later").result()
    for name in ("now", "later"):
        restored = sharded(1, mesh)
        dcp.load(restored.state_dict(), checkpoint_id=folder / name)
        assert_close(whole(restored), whole(model), rtol=0, atol=0)

    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, {} if rank else network(2).state_dict(), options=options)
    assert_close(whole(model), dict(network(2).named_parameters()), rtol=0, atol=0)


def distributed_tensors(rank):
    mesh, values = init_device_mesh("cpu", (SIZE,)), sample(0, (7, 5))
    rows = distribute_tensor(sample(rank, (7, 5)), mesh, [Shard(0)])
    assert torch.equal(rows.redistribute(placements=[Replicate()]).to_local(), values)
    gram = rows.T @ rows
    assert gram.placements == (Partial(),)
    assert torch.equal(gram.redistribute(placements=[Shard(1)]).full_tensor(), values.T @ values)
    pending = gram.redistribute(placements=[Replicate()], async_op=True).to_local()
    dist.all_reduce(pending)
    assert torch.equal(pending, SIZE * values.T @ values)


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.slow
def test_ddp_fully_shard_and_checkpoints_give_what_they_give_on_gloo(hosts, tmp_path):
    def main(rank, gloo):
        data_parallel(rank, gloo)
        fully_sharded_and_checkpointed(rank, gloo, tmp_path)
        distributed_tensors(rank)

    if hosts == 1:
        beside_gloo(main)
    else:
        with namespaces.cluster(2) as (a, b):
            beside_gloo(main, [a, b, b])


def test_a_sharded_module_is_refused_by_name(tmp_path):
    def check():
        mesh = init_device_mesh("cpu", (1,))
        gathered, parallel = sharded(0, mesh), network(0)
        gathered.unshard()
        bias = distribute_tensor(parallel[3].bias.data, mesh, [Replicate()])
        parallel[3].bias = nn.Parameter(bias)
        for model, cause in (
            (nn.Sequential(sharded(0, mesh)), "module '0' is under FSDP"),
            (gathered, "the model is under FSDP"),
            (parallel, "tensor '3.bias' is a DTensor"),
        ):
            sgd = torch.optim.SGD(model.parameters(), 0.1)
            with pytest.raises(ValueError, match=cause):
                gpt.DistributedOptimizer(model, sgd)
            with pytest.raises(ValueError, match=cause):
                gpt.DiLoCo(model, sgd, gp.ParameterServer(), sync_every=1)
            with pytest.raises(ValueError, match=cause):
                gpt.load_parameters(model, {})

    alone(check, tmp_path)


@pytest.mark.slow
def test_torch_compile_traces_nothing_of_gradpools(tmp_path):
    def check():
        plain, hooked = (DistributedDataParallel(nn.Linear(2, 1)) for _ in range(2))
        hooked.register_comm_hook(gp.Group(), gpt.all_reduce_hook)

        @torch.compile(backend="eager")
        def step(x):
            (plain(x) + hooked(x)).backward()
            dist.all_reduce(x, async_op=True).wait()

        traced, tracker = set(), torch._dynamo.convert_frame.input_codes  # which holds them weakly
        tracker.add = lambda code, add=tracker.add: (traced.add(code.co_filename), add(code))
        for _ in range(2):  # the second step broadcasts DDP's rebuilt buckets
            step(torch.ones(2))
        assert plain.module.bias.grad == hooked.module.bias.grad == 2
        assert traced and not [name for name in traced if name.startswith(gp.__path__[0])]

    alone(check, tmp_path)


def alone(function, folder):
    def main(rank):
        with process_group(f"file://{folder}/store", rank, size=1):
            function()

    run_ranks(1, main)
