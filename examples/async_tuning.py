"""How rate, momentum, damping and clipping behave when four workers train asynchronously.

    python examples/async_tuning.py

The workers take turns in one process, so every gradient is three versions old and each run gives
the same figures. Prints the held-out accuracy on the digits: the mean and the worst of five seeds.
"""

import numpy as np
from sklearn.datasets import load_digits

import gradpool as gp

WORKERS, STEPS, BATCH, SEEDS = 4, 150, 32, 5  # STEPS batches for each worker

IMAGES, LABELS = load_digits(return_X_y=True)
ORDER = np.random.default_rng(0).permutation(len(LABELS))
IMAGES, LABELS = (IMAGES[ORDER] / 16).astype(np.float32), LABELS[ORDER]
HELD_OUT = len(LABELS) // 5


def forward(model, rows):
    hidden = np.maximum(IMAGES[rows] @ model[0] + model[1], 0)
    return hidden, hidden @ model[2] + model[3]


def gradients(model, rng, count):
    """Of the mean cross-entropy on `count` training images."""
    rows = rng.integers(HELD_OUT, len(LABELS), count)
    hidden, logits = forward(model, rows)
    error = np.exp(logits - logits.max(axis=1, keepdims=True))
    error = (error / error.sum(axis=1, keepdims=True) - np.eye(10)[LABELS[rows]]) / count
    back = (error @ model[2].T) * (hidden > 0)
    return [IMAGES[rows].T @ back, back.sum(axis=0), hidden.T @ error, error.sum(axis=0)]


def accuracy(
    seed, workers=WORKERS, rate=0.1, momentum=0.9, factor=None, clip=None, warm_up=1, batches=1
):
    rng = np.random.default_rng(seed)
    first, second = rng.normal(0, 0.18, (64, 128)), rng.normal(0, 0.125, (128, 10))
    server = gp.ParameterServer(clip_grad_norm=clip)
    server.initialize([a.astype(np.float32) for a in (first, np.zeros(128), second, np.zeros(10))])
    config = gp.AsyncSGDConfig(rate, momentum, staleness_factor=factor)
    team = [gp.AsyncSGD(config, worker, server) for worker in range(workers)]
    for step in range(STEPS * WORKERS // workers // batches):
        for opt in team:
            opt.step(
                gradients(opt.get_parameters(), rng, BATCH * batches),
                learning_rate=rate * min(1, (step + 1) / warm_up),
            )
    for opt in team:
        opt.close()
    logits = forward(list(server.snapshot().values()), slice(HELD_OUT))[1]
    return (logits.argmax(axis=1) == LABELS[:HELD_OUT]).mean()


RUNS = {
    "synchronous": {"workers": 1, "batches": WORKERS},  # one step on all four workers' batches
    "asynchronous": {},  # each gradient is divided by 1 + s
    "undamped": {"factor": 1},
    "undamped, rate / 4": {"factor": 1, "rate": 0.1 / WORKERS},
    "undamped, momentum 0.5": {"factor": 1, "momentum": 0.5},
    "undamped, with a warm-up": {"factor": 1, "warm_up": 50},
    "undamped, 4 batches a step": {"factor": 1, "batches": 4},
    "factor 0.9": {"factor": 0.9},
    "factor 0.5": {"factor": 0.5},
    "clip 0.1": {"clip": 0.1},
    "undamped, clip 0.1": {"factor": 1, "clip": 0.1},
}

if __name__ == "__main__":
    for name, settings in RUNS.items():
        scores = [accuracy(seed, **settings) for seed in range(SEEDS)]
        print(f"{name:28} {np.mean(scores):6.1%} {min(scores):6.1%}")
