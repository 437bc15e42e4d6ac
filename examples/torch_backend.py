"""An ordinary DistributedDataParallel program, in which only the backend's name is gradpool's.

python examples/torch_backend.py
python examples/torch_backend.py --backend gloo
"""

import argparse
import tempfile

import torch
import torch.distributed as dist
from torch import nn

import gradpool.torch  # noqa: F401 (registers the backend)


def train(rank, args, folder):
    dist.init_process_group(
        args.backend, f"file://{folder}/store", rank=rank, world_size=args.ranks
    )
    torch.manual_seed(rank)
    network = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))
    model = nn.parallel.DistributedDataParallel(network)
    adam = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(1, 201):
        inputs = 6 * torch.rand(32, 1) - 3
        adam.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), inputs.sin())
        loss.backward()
        adam.step()
        if step % 50 == 0:
            dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
            if rank == 0:
                print(f"step {step}: loss {mean:.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="gradpool")
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train, (args, folder), args.ranks)
