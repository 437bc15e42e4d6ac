"""A learner trains on batches that actor processes pick with its newest model.

The actors follow it through snapshots, which on one host copy nothing and never hold up a step.
"""

import multiprocessing

import digits
import numpy as np

import gradpool as gp

ACTORS, STEPS = 2, 400


def act(address, data, batches, seed):
    """Of four random batches, sends the one that the model does worst on."""
    rng = np.random.default_rng(seed)
    with gp.ParameterServerClient(address) as client:
        for _ in range(STEPS // ACTORS):
            model = client.snapshot()
            candidates = [digits.sample(data, 32, rng) for _ in range(4)]
            scores = [digits.accuracy(model, batch) for batch in candidates]
            batches.put((model.version, candidates[np.argmin(scores)]))


def main():
    train, test = digits.load()
    server = gp.ParameterServer()
    server.initialize(digits.initial())
    context = multiprocessing.get_context("spawn")
    batches, lags = context.Queue(ACTORS), []

    with gp.serve(server) as endpoint, gp.ParameterServerClient(server, 0) as learner:
        jobs = [(endpoint.address, train.share(k, ACTORS), batches, k) for k in range(ACTORS)]
        actors = [context.Process(target=act, args=job, daemon=True) for job in jobs]
        for actor in actors:
            actor.start()
        for step in range(STEPS):
            version, batch = batches.get(timeout=60)
            model = learner.snapshot()
            lags.append(model.version - version)
            adam = gp.optim.Adam(0.01 * (1 - step / STEPS))
            learner.push_gradients(digits.gradients(model, batch), optimizer=adam)
        for actor in actors:
            actor.join()

    print(f"the actors were {np.mean(lags):.1f} versions behind on average")
    print(f"after {STEPS} steps: accuracy {digits.accuracy(server.snapshot(), test):.1%}")


if __name__ == "__main__":
    main()
