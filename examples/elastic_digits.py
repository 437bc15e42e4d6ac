"""A job that loses a rank and gains another, and ends with the weights of one process.

    gradpool run --elastic -n 3 examples/elastic_digits.py

Rank 0 kills itself at step 40. The others go on, and the launcher starts a replacement.
"""

import os
import signal
import time

import digits
import numpy as np

import gradpool as gp

train, test = digits.load()


def fit(**where):
    model, size = digits.initial(), 0
    with gp.DistributedOptimizer(model, gp.optim.SGD(0.05, momentum=0.9), **where) as opt:
        for rows in opt.batches(len(train.labels), 64, epochs=10):
            if "elastic" in where and opt.world_size != size:
                size = opt.world_size
                if opt.rank == 0:
                    print(f"step {opt.steps}: {size} ranks")
            if "elastic" in where:
                if (opt.steps, opt.rank, size) == (40, 0, 3):
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(0.1 if size < 3 else 0)  # or it would end before the replacement is up
            opt.step(digits.gradients(model, train.take(rows)) if len(rows) else {})
    return model, opt.rank


model, rank = fit(elastic=gp.Elastic())
if rank == 0:
    alone, _ = fit(group=gp.Group(0, 1))
    gap = max(np.abs(model[name] - alone[name]).max() for name in model)
    print(f"accuracy {digits.accuracy(model, test):.1%}, within {gap:.0e} of one process")
