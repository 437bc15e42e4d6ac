"""FedAvgM over ten silos with skewed labels, five of which connect in each round."""

import digits
import numpy as np

import gradpool as gp

SILOS, COHORT, ROUNDS = 10, 5, 60


def skewed_silos(data, rng):
    """Each digit's images go mostly to a few silos."""
    shares = rng.dirichlet([0.3] * SILOS, size=10)
    owners = np.array([rng.choice(SILOS, p=shares[label]) for label in data.labels])
    return [data.take(owners == silo) for silo in range(SILOS)]


def take_part(address, silo_id, data, rate, rng):
    """One silo's round. Only parameters and a sample count leave it."""
    with gp.ParameterServerClient(address, silo_id) as client:
        model = client.pull_parameters()
        for _ in range(10):
            for name, gradient in digits.gradients(model, digits.sample(data, 16, rng)).items():
                model[name] -= rate * gradient
        client.submit_update(model, weight=len(data.labels))


def main():
    rng = np.random.default_rng(0)
    train, test = digits.load()
    silos = skewed_silos(train, rng)
    for silo_id, data in enumerate(silos):
        print(f"silo {silo_id} has, of each digit: {np.bincount(data.labels, minlength=10)}")

    server = gp.ParameterServer(gp.AveragingStrategy.momentum(0.8), SILOS, COHORT)
    server.initialize(digits.initial())
    with gp.serve(server) as endpoint, gp.ParameterServerClient(endpoint.address) as evaluator:
        for version in range(1, ROUNDS + 1):
            rate = 0.08 * (1 - (version - 1) / ROUNDS)
            for silo_id in rng.choice(SILOS, COHORT, replace=False):
                take_part(endpoint.address, silo_id, silos[silo_id], rate, rng)
            if version % 10 == 0:
                model = evaluator.snapshot(min_version=version)
                print(f"round {model.version}: accuracy {digits.accuracy(model, test):.1%}")


if __name__ == "__main__":
    main()
