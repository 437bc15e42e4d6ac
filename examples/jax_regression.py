"""Fits a sine with a small network in plain JAX, on several ranks.

    pip install jax
    gradpool run -n 2 examples/jax_regression.py --strategy all_reduce

JAX computes the gradients, and gradpool averages them and takes Adam's step.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import gradpool as gp

STEPS, BATCH = 200, 48


def by_name(tree):
    """A tree's arrays as the flat mapping that gradpool takes, with names such as "hidden/w"."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def initial():
    keys = jax.random.split(jax.random.key(0))
    return {
        "hidden": {"w": jax.random.normal(keys[0], (1, 32)), "b": jnp.zeros(32)},
        "output": {"w": jax.random.normal(keys[1], (32, 1)) / 32, "b": jnp.zeros(1)},
    }


def loss_of(params, inputs):
    hidden = jnp.tanh(inputs @ params["hidden"]["w"] + params["hidden"]["b"])
    outputs = hidden @ params["output"]["w"] + params["output"]["b"]
    return jnp.mean((outputs - jnp.sin(inputs)) ** 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--strategy", default="all_reduce")
    args = parser.parse_args()

    params, gradients_of = initial(), jax.jit(jax.grad(loss_of))
    structure = jax.tree.structure(params)
    # JAX's arrays are immutable, so gradpool steps NumPy copies of them.
    arrays = {name: np.array(leaf) for name, leaf in by_name(params).items()}

    def current():
        # Copied again, since JAX may otherwise share memory that the next step writes.
        return jax.tree.unflatten(structure, [jnp.array(array) for array in arrays.values()])

    rng = np.random.default_rng(0)  # every rank draws the same batch, and takes its share
    with (
        gp.Group() as group,
        gp.DistributedOptimizer(arrays, gp.optim.Adam(0.02), args.strategy, group=group) as adam,
    ):
        for _ in range(STEPS):
            share = rng.uniform(-3, 3, (BATCH, 1))[group.rank :: group.world_size]
            adam.step(by_name(gradients_of(current(), share)), weight=len(share))
        loss = loss_of(current(), jnp.linspace(-3, 3, 100)[:, None])
        print(f"rank {group.rank}: loss {loss:.6f}")


if __name__ == "__main__":
    main()
