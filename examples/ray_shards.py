"""Linear regression on Ray: shards as actors, and workers as tasks that outlive a shard's death.

python examples/ray_shards.py                      # on a local Ray
RAY_ADDRESS=auto python examples/ray_shards.py --checkpoint-dir /shared/run    # on a cluster
"""

import argparse

import numpy as np
import ray

import gradpool as gp
import gradpool.ray

TRUTH = np.linspace(-1, 1, 4096, dtype=np.float32).reshape(64, 64)


@ray.remote(num_cpus=0.25)
def train(addresses, token, worker_id, steps):
    rng = np.random.default_rng(worker_id)
    with gp.ParameterServerClient(addresses, worker_id, token=token, connect_timeout=120) as client:
        client.initialize_parameters({"weight": np.zeros_like(TRUTH)})
        model = client.pull_parameters()
        for _ in range(steps):
            x = rng.standard_normal((128, 64), np.float32)
            gradient = x.T @ (x @ model["weight"] - x @ TRUTH) / len(x)
            try:
                client.push_pull({"weight": gradient}, out=model)
            except gp.ServerRestartedError:  # Ray brought a shard back from its checkpoint
                client.pull_parameters(out=model, min_version=0)
        client.leave()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--checkpoint-dir")
    args = parser.parse_args()

    ray.init(include_dashboard=False)
    with gradpool.ray.serve(
        args.shards,
        checkpoint_dir=args.checkpoint_dir,
        num_nodes=args.workers,
        optimizer=gp.optim.SGD(0.1, momentum=0.5),
    ) as shards:
        print("shards at", ", ".join(shards.addresses))
        ray.get(
            [
                train.remote(shards.addresses, shards.token, worker_id, args.steps)
                for worker_id in range(args.workers)
            ]
        )
        with gp.ParameterServerClient(shards.addresses, token=shards.token) as client:
            error = np.abs(client.pull_parameters()["weight"] - TRUTH).max()
            print(f"version {client.get_local_version()}, largest error {error:.1e}")


if __name__ == "__main__":
    main()
