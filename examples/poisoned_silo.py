"""One of ten silos sends harmful weights. The mean is ruined; the median and Krum are not."""

import digits
import numpy as np

import gradpool as gp

SILOS, POISONED, ROUNDS = 10, 1, 30


def krum(contributions):
    """The contribution that lies closest to its nearest neighbours (Blanchard and others, 2017)."""
    points = [np.concatenate([a.ravel() for a in c.tensors.values()]) for c in contributions]
    distances = np.array([[np.sum((a - b) ** 2) for b in points] for a in points])
    scores = np.sort(distances)[:, 1 : len(points) - POISONED - 1].sum(axis=1)
    return contributions[scores.argmin()].tensors


def train(strategy, silos):
    rng = np.random.default_rng(0)
    server = gp.ParameterServer(strategy, SILOS)
    server.initialize(digits.initial())
    for _ in range(ROUNDS):
        for silo_id, data in enumerate(silos):
            model = {name: array.copy() for name, array in server.snapshot().items()}
            for _ in range(5):
                for name, gradient in digits.gradients(model, digits.sample(data, 32, rng)).items():
                    model[name] -= 0.2 * gradient
            if silo_id < POISONED:
                model = {name: -10 * array for name, array in model.items()}
            server.submit_update(silo_id, model, weight=len(data.labels))
    return server.snapshot()


def main():
    data, test = digits.load()
    silos = [data.take(np.arange(silo, len(data.labels), SILOS)) for silo in range(SILOS)]
    for name, strategy in {
        "mean": gp.AveragingStrategy.weighted(),
        "median": gp.AveragingStrategy.median(),
        "trimmed mean": gp.AveragingStrategy.trimmed_mean(0.1),
        "Krum": gp.AveragingStrategy.custom(krum),
    }.items():
        print(f"{name}: accuracy {digits.accuracy(train(strategy, silos), test):.1%}")


if __name__ == "__main__":
    main()
