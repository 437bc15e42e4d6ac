"""Fits a small network with Lightning, as one DiLoCo worker.

    pip install ".[lightning]"
    gradpool serve --bind 127.0.0.1:5000 --quorum all &
    python examples/lightning_regression.py 127.0.0.1:5000 &
    python examples/lightning_regression.py 127.0.0.1:5000

A worker that starts late takes up the job's step and learning rate, and ends with the others.
"""

import sys

import lightning
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment

from gradpool.lightning import DiLoCoCallback

STEPS = 300


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(
            torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1)
        )

    def training_step(self, x):
        return (self.net(x) - x.mean(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        adam = torch.optim.AdamW(self.parameters(), 0.003)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(adam, STEPS)
        return [adam], [{"scheduler": cosine, "interval": "step"}]


model = Regression()
trainer = lightning.Trainer(
    max_steps=STEPS,
    devices=1,
    callbacks=[DiLoCoCallback(sys.argv[1], sync_every=10)],
    plugins=[LightningEnvironment()],  # each worker is a job of its own, whatever started it
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(1600, 8), batch_size=16))
print(f"step {trainer.global_step}: loss {model.training_step(torch.randn(256, 8)):.3f}")
