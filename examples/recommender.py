"""A recommender whose embeddings live on two shards, trained by four workers that never wait.

It factorises a made-up matrix of ratings. Each step pulls and pushes only the rows of its batch.
One process trains the same model with torch alone, on as many batches, for comparison.
"""

import contextlib
import multiprocessing

import torch

import gradpool as gp
from gradpool.torch import RemoteEmbedding

USERS, ITEMS, RANK = 1500, 1000, 6
WORKERS, STEPS, BATCH, RATE = 4, 1200, 1024, 0.3
NOISE = 0.3  # in the ratings, so no model's error can be lower


def ratings():
    """Pairs of a user's and an item's row in one table, and their ratings: to train and to test."""
    seed = torch.Generator().manual_seed(0)
    tastes = torch.randn(USERS + ITEMS, RANK, generator=seed) / RANK**0.25
    users = torch.randint(USERS, (160_000,), generator=seed)
    pairs = torch.stack([users, USERS + torch.randint(ITEMS, users.shape, generator=seed)], 1)
    scores = predict(tastes[pairs]) + NOISE * torch.randn(len(pairs), generator=seed)
    return (pairs[10_000:], scores[10_000:]), (pairs[:10_000], scores[:10_000])


def initial():
    return 0.1 * torch.randn(USERS + ITEMS, RANK, generator=torch.Generator().manual_seed(1))


def predict(rows):
    return (rows[:, 0] * rows[:, 1]).sum(1)


def train(table, step, steps, seed):
    (pairs, scores), _ = ratings()
    for batch in torch.randint(len(pairs), (steps, BATCH), generator=torch.manual_seed(seed)):
        (predict(table(pairs[batch])) - scores[batch]).square().mean().backward()
        step()


@torch.no_grad()
def error(table):
    _, (pairs, scores) = ratings()
    return (predict(table(pairs)) - scores).square().mean().sqrt()


def one_process():
    table = torch.nn.Embedding.from_pretrained(initial(), freeze=False, sparse=True)
    optimizer = torch.optim.Adagrad(table.parameters(), RATE)
    with torch.sparse.check_sparse_tensor_invariants(False):
        train(table, lambda: (optimizer.step(), optimizer.zero_grad()), STEPS, seed=0)
    return error(table)


def worker(addresses, worker_id):
    torch.set_num_threads(1)
    with gp.ParameterServerClient(addresses, worker_id) as client:
        table = RemoteEmbedding(client, "table")
        train(table, table.push, STEPS // WORKERS, seed=worker_id)


def on_shards():
    with contextlib.ExitStack() as stack:
        shards = [gp.ParameterServer(optimizer=gp.optim.Adagrad(RATE)) for _ in range(2)]
        addresses = [stack.enter_context(gp.serve(shard)).address for shard in shards]
        client = stack.enter_context(gp.ParameterServerClient(addresses))
        client.initialize_parameters({"table": initial()})
        with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
            pool.starmap(worker, [(addresses, k) for k in range(WORKERS)])
        return error(RemoteEmbedding(client, "table"))


if __name__ == "__main__":
    print(f"one process: held-out error {one_process():.3f}")
    print(f"{WORKERS} workers on 2 shards: held-out error {on_shards():.3f}")
