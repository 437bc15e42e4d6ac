"""A small regression, trained by elastic ranks and by one plain loop to compare them with."""

import contextlib
import os
import signal

import numpy as np

import gradpool as gp
from gradpool._server.parameter_server import coordinator_of

COUNT, SIZE, FEATURES = 50, 8, 6  # so the last batch of an epoch has two rows
PER_EPOCH = 7
_generator = np.random.default_rng(0)
X, Y = _generator.normal(size=(COUNT, FEATURES)), _generator.normal(size=COUNT)


@contextlib.contextmanager
def arbiter(address="127.0.0.1:0", *, founders=1, **options):
    """A served server, which waits for no earlier run's members. Yields it and its address."""
    server = gp.ParameterServer()
    coordinator_of(server).arbiter.grace, coordinator_of(server).arbiter.founders = 0, founders
    with gp.serve(server, address, **options) as endpoint:
        yield server, endpoint.address


def global_batches(epochs, seed=0):
    """Every batch whole, as a group of one is given them."""
    with gp.DistributedOptimizer([np.zeros(1)], gp.optim.SGD(), group=gp.Group(0, 1)) as alone:
        for rows in alone.batches(COUNT, SIZE, epochs=epochs, seed=seed):
            yield rows
            alone.step([None])


def gradient(weights, rows):
    return X[rows].T @ (X[rows] @ weights - Y[rows]) / len(rows)


def momentum_sgd(start, epochs, rate=lambda step: 0.05):
    """Where one process ends, by plain NumPy."""
    weights, velocity = start.copy(), 0.0
    for step, rows in enumerate(global_batches(epochs)):
        velocity = 0.9 * velocity + gradient(weights, rows)
        weights -= rate(step) * velocity
    return weights


def die():
    os.kill(os.getpid(), signal.SIGKILL)
