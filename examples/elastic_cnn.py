"""Trains a convolutional network with workers, validation and early stopping, as ranks come and go.

    gradpool run --elastic -n 3 examples/elastic_cnn.py --kill-at 30

That kills rank 0 at step 30, and the launcher adds another rank. Kill any yourself, too. If you
kill them all, the same command resumes.
"""

import argparse
import dataclasses
import os
import signal

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Dataset, random_split

import gradpool as gp
import gradpool.torch


class Digits(Dataset):
    def __init__(self):
        pixels, self.labels = load_digits(return_X_y=True)
        self.images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return self.images[row], self.labels[row]


@dataclasses.dataclass
class Best:
    """What early stopping remembers. It is carried, so newcomers and a resumed job have it too."""

    loss: float = float("inf")
    epoch: int = 0

    def state_dict(self):
        return dataclasses.asdict(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def main(args):
    torch.manual_seed(0)
    train, held_out = random_split(Digits(), [0.8, 0.2])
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
    adam, best = torch.optim.Adam(model.parameters(), lr=3e-3), Best()

    def validate(batch):
        scores, labels = model(batch[0]), batch[1]
        loss = nn.functional.cross_entropy(scores, labels, reduction="sum")
        return loss, (scores.argmax(1) == labels).sum()

    elastic = gp.Elastic(checkpoint=args.checkpoint, checkpoint_every=20)
    with gradpool.torch.DistributedOptimizer(model, adam, elastic=elastic, carry=[best]) as opt:
        loader = opt.loader(train, 64, epochs=args.epochs, num_workers=2)
        doomed = opt.rank == 0 and opt.steps == 0
        for epoch in range(loader.epoch, args.epochs):
            if epoch - best.epoch > args.patience:  # the same on every rank
                break
            for images, labels in loader:
                if doomed and opt.steps == args.kill_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                opt.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                opt.step()
            loss, right = opt.evaluate(held_out, 64, validate)
            if loss < best.loss:
                best.loss, best.epoch = loss, epoch
            if opt.rank == 0:
                accuracy = right / len(held_out)
                print(f"epoch {epoch}, {opt.world_size} ranks: accuracy {accuracy:.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--patience", type=int, default=5, help="epochs without a better loss")
    parser.add_argument("--checkpoint", default="digits.safetensors")
    parser.add_argument("--kill-at", type=int, help="the step at which rank 0 kills itself")
    main(parser.parse_args())
