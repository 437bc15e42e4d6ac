"""Four replicas of a model in one process, kept equal by a LocalParameterServer."""

import digits
import numpy as np

import gradpool as gp

REPLICAS, STEPS = 4, 400


def main():
    rng = np.random.default_rng(0)
    train, test = digits.load()
    shares = [train.share(k, REPLICAS) for k in range(REPLICAS)]
    replicas = [digits.initial() for _ in range(REPLICAS)]

    with gp.LocalParameterServer(gp.optim.Adam(0.005), reduction="mean") as local:
        for name in replicas[0]:
            local.init(name, [replica[name] for replica in replicas])
        for _ in range(STEPS):
            grads = [
                digits.gradients(replica, digits.sample(share, 16, rng))
                for replica, share in zip(replicas, shares, strict=True)
            ]
            for name in replicas[0]:
                local.update(name, [g[name] for g in grads], [r[name] for r in replicas])

    for k, replica in enumerate(replicas):
        print(f"replica {k}: accuracy {digits.accuracy(replica, test):.1%}")


if __name__ == "__main__":
    main()
