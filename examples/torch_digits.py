"""Trains a small convolutional network on scikit-learn's handwritten digits, on several ranks.

    torchrun --standalone --nproc-per-node 2 examples/torch_digits.py --strategy all_reduce

It also runs under `gradpool run -n 2`, mpirun, Slurm and plain `python`.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import gradpool as gp
import gradpool.torch

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--strategy", default="all_reduce")
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

torch.manual_seed(0)
pixels, classes = load_digits(return_X_y=True)
images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16
labels = torch.tensor(classes)
test, train = torch.randperm(len(labels)).tensor_split([360])

model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1),
    nn.BatchNorm2d(16),
    nn.ReLU(),
    nn.Conv2d(16, 32, 3, padding=1),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Linear(32 * 4 * 4, 10),
)
adam = torch.optim.Adam(model.parameters(), lr=3e-3)

with (
    gp.Group() as group,
    gradpool.torch.DistributedOptimizer(model, adam, args.strategy, group=group) as optimizer,
):
    share = train[group.rank :: group.world_size]
    for epoch in range(1, args.epochs + 1):
        model.train()
        for batch in share[torch.randperm(len(share))].split(32):
            optimizer.zero_grad()
            # Batches are weighed against each other, unless each is a step of its own.
            with optimizer.weighted(1 if args.strategy == "asynchronous" else len(batch)):
                nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        optimizer.join()  # the ranks' shares may differ by a batch

        if group.rank == 0:
            model.eval()
            with torch.no_grad():
                right = model(images[test]).argmax(1) == labels[test]
            print(f"epoch {epoch}: test accuracy {right.float().mean():.3f}", flush=True)
