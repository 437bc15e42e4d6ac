"""One of ten silos is hostile. Its token stops all but its weights, and a robust rule stops those.

The mean is ruined; the median, the trimmed mean and Krum are not.
"""

import contextlib
import logging
import secrets

import digits
import numpy as np

import gradpool as gp

SILOS, ROUNDS = 10, 30
BAD = 0


def krum(contributions):
    """The contribution that lies closest to its nearest neighbours (Blanchard and others, 2017)."""
    points = [np.concatenate([a.ravel() for a in c.tensors.values()]) for c in contributions]
    distances = np.array([[np.sum((a - b) ** 2) for b in points] for a in points])
    scores = np.sort(distances)[:, 1 : len(points) - 2].sum(axis=1)
    return contributions[scores.argmin()].tensors


def attack(address, tokens, client, poison):
    """What the bad silo tries while the round holds only its own weights, and what comes of it."""
    own, victim = tokens[BAD], BAD + 1

    def pose_as_the_server():
        with gp.serve(gp.ParameterServer(), token=own) as fake:
            gp.ParameterServerClient(fake.address, token=tokens[victim])  # as the victim would

    forged = own.replace(f"worker={BAD}", f"worker={victim}")
    for what, attempt in {
        "force the round": client.force_aggregation,
        "take another's id": lambda: gp.ParameterServerClient(address, victim, token=own),
        "forge a token": lambda: gp.ParameterServerClient(address, token=forged),
        "weigh 1e9": lambda: client.submit_update(poison, weight=1e9),
        "bring an optimizer": lambda: client.push_gradients(poison, optimizer=gp.optim.SGD(1e9)),
        "claim a future version": lambda: client.submit_update(poison, base_version=10**6),
        "pose as the server": pose_as_the_server,
    }.items():
        try:
            attempt()
            yield f"{what}: it worked"
        except gp.AuthenticationError as error:
            yield f"{what}: refused ({error})"


def train(strategy, silos):
    """Returns the model, and what came of the bad silo's attempts."""
    rng, root, outcomes = np.random.default_rng(0), secrets.token_hex(32), []
    tokens = [
        gp.derive_token(root, worker_id=silo, max_weight=len(data.labels))
        for silo, data in enumerate(silos)
    ]
    server = gp.ParameterServer(strategy, SILOS)
    server.initialize(digits.initial())
    with gp.serve(server, token=root) as endpoint, contextlib.ExitStack() as stack:
        address = endpoint.address
        clients = [stack.enter_context(gp.ParameterServerClient(address, token=t)) for t in tokens]
        for number in range(ROUNDS):
            for silo, (client, data) in enumerate(zip(clients, silos, strict=True)):
                model = client.pull_parameters()
                for _ in range(5):
                    batch = digits.sample(data, 32, rng)
                    for name, gradient in digits.gradients(model, batch).items():
                        model[name] -= 0.2 * gradient
                if silo == BAD:
                    model = {name: -10 * array for name, array in model.items()}
                client.submit_update(model, weight=len(data.labels))
                if silo == BAD and number == ROUNDS - 1:
                    outcomes += attack(address, tokens, client, model)
    return server.snapshot(), outcomes


def main():
    logging.getLogger("gradpool").setLevel(logging.ERROR)  # or the server logs each refusal too
    data, test = digits.load()
    silos = [data.take(np.arange(silo, len(data.labels), SILOS)) for silo in range(SILOS)]
    for name, strategy in {
        "mean": gp.AveragingStrategy.weighted(),
        "median": gp.AveragingStrategy.median(),
        "trimmed mean": gp.AveragingStrategy.trimmed_mean(0.1),
        "Krum": gp.AveragingStrategy.custom(krum),
    }.items():
        model, outcomes = train(strategy, silos)
        print(f"{name}: accuracy {digits.accuracy(model, test):.1%}")
    print("The bad silo also tried to", *outcomes, sep="\n  ")


if __name__ == "__main__":
    main()
