"""Synchronous against asynchronous SGD, when one worker of four is ten times slower.

Both use the same number of gradients. Accuracy against time is drawn into slow_worker.png.
"""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor, wait

import digits
import numpy as np
from matplotlib.figure import Figure

import gradpool as gp

DELAYS = [0.001, 0.001, 0.001, 0.01]  # each worker's extra seconds for a gradient
GRADIENTS = 1200
RATE, MOMENTUM = 0.1, 0.5


def gradient(model, worker_id, data, rng):
    time.sleep(DELAYS[worker_id])
    return digits.gradients(model, digits.sample(data, 64, rng))


def synchronous(server, worker_id, data, tickets):
    """Every round waits for the slow worker. Its step is a mean, so the rate is scaled up."""
    rng, sgd = np.random.default_rng(worker_id), gp.optim.SGD(RATE * len(DELAYS), momentum=MOMENTUM)
    with gp.ParameterServerClient(server, worker_id) as client:
        model = client.pull_parameters()
        while next(tickets) < GRADIENTS:
            client.push_pull(gradient(model, worker_id, data, rng), out=model, optimizer=sgd)
        client.leave()


def asynchronous(server, worker_id, data, tickets):
    """Nobody waits. The slow worker's gradients come late, and are damped."""
    rng, names = np.random.default_rng(worker_id), list(server.snapshot())
    config = gp.AsyncSGDConfig(RATE, MOMENTUM, max_staleness=40, staleness_factor=0.98)
    with gp.AsyncSGD(config, worker_id, server) as opt:
        while next(tickets) < GRADIENTS:
            model = dict(zip(names, opt.get_parameters(), strict=True))
            opt.step(gradient(model, worker_id, data, rng))


def race(work, quorum, train, test):
    """Trains with a thread for each worker. Returns the times and the accuracies."""
    server = gp.ParameterServer(num_nodes=len(DELAYS), expected_updates_per_round=quorum)
    server.initialize(digits.initial())
    tickets, curve, began = itertools.count(), [], time.monotonic()
    with ThreadPoolExecutor(len(DELAYS)) as pool:
        running = workers = [
            pool.submit(work, server, k, train, tickets) for k in range(len(DELAYS))
        ]
        while running:
            running = wait(workers, timeout=0.03).not_done
            curve.append((time.monotonic() - began, digits.accuracy(server.snapshot(), test)))
    for worker in workers:
        worker.result()
    return np.transpose(curve)


def main():
    train, test = digits.load()
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for work, quorum in [(synchronous, len(DELAYS)), (asynchronous, 1)]:
        seconds, accuracy = race(work, quorum, train, test)
        axes.plot(seconds, accuracy, label=work.__name__)
        best, last = accuracy.max(), accuracy[-1]
        print(f"{work.__name__}: {seconds[-1]:.1f} s, best accuracy {best:.1%}, last {last:.1%}")
    axes.set(xlabel="seconds", ylabel="held-out accuracy", ylim=(0.7, 1), title="One slow worker")
    axes.legend(loc="lower right")
    figure.savefig("slow_worker.png", dpi=150)


if __name__ == "__main__":
    main()
