"""A recommender whose three tables live on two shards, trained by two workers in step.

It predicts made-up ratings from a user, an item and the item's tags. The tables are remote, so a
step pulls and pushes only the rows of its batch. The ranks average the dense layers' gradients.
One process trains the same model with torch alone, on the same batches, for comparison.
"""

import contextlib
import multiprocessing
import socket

import torch
from torch import nn

import gradpool as gp
from gradpool.torch import (
    DistributedOptimizer,
    RemoteEmbeddingBag,
    RemoteEmbeddings,
    RemoteOptimizer,
)

HEIGHTS, WIDTH = {"user": 600, "item": 400, "tags": 50}, 4
WORKERS, STEPS, BATCH, RATE = 2, 400, 1024, 0.3
NOISE = 0.3  # in the ratings, so no model's error can be lower


class Recommender(nn.Module):
    def __init__(self, tables, tags):
        super().__init__()
        torch.manual_seed(2)
        self.tables, self.tags = tables, tags
        self.dense = nn.Sequential(nn.Linear(WIDTH, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, users, items, tags):
        rows = self.tables({"user": users, "item": items})  # one pull
        return (rows["user"] * rows["item"]).sum(1) + self.dense(self.tags(tags)).squeeze(1)


class LocalEmbeddings(nn.ModuleDict):
    def forward(self, ids):
        return {name: self[name](each) for name, each in ids.items()}


def random_tables(seed, scale):
    seed = torch.Generator().manual_seed(seed)
    return {name: scale * torch.randn(n, WIDTH, generator=seed) for name, n in HEIGHTS.items()}


def ratings(count, seed):
    """Users, items, three tags for each, and the ratings."""
    truth, seed = random_tables(0, WIDTH**-0.25), torch.Generator().manual_seed(seed)
    users, items = (torch.randint(HEIGHTS[n], (count,), generator=seed) for n in ("user", "item"))
    tags = torch.randint(HEIGHTS["tags"], (count, 3), generator=seed)
    scores = (truth["user"][users] * truth["item"][items]).sum(1)
    scores += truth["tags"][tags].mean((1, 2)).abs() * 4
    return users, items, tags, scores + NOISE * torch.randn(count, generator=seed)


def train(model, optimizers, share=slice(None)):
    """Returns the error on ratings that it has not seen."""
    for step in range(STEPS):
        *features, scores = (each[share] for each in ratings(BATCH, seed=10 + step))
        model.zero_grad()
        (model(*features) - scores).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
    *features, scores = ratings(10_000, seed=9)
    with torch.no_grad():
        return (model(*features) - scores).square().mean().sqrt().item()


def one_process():
    *tables, tags = random_tables(1, 0.1).items()
    own = {"freeze": False, "sparse": True}
    model = Recommender(
        LocalEmbeddings({name: nn.Embedding.from_pretrained(t, **own) for name, t in tables}),
        nn.EmbeddingBag.from_pretrained(tags[1], **own),
    )
    sparse = torch.optim.Adagrad([*model.tables.parameters(), model.tags.weight], RATE)
    with torch.sparse.check_sparse_tensor_invariants(False):
        return train(model, [sparse, torch.optim.Adam(model.dense.parameters(), 0.01)])


def worker(shards, rendezvous, rank):
    torch.set_num_threads(1)
    with (
        gp.ParameterServerClient(shards, rank) as client,
        gp.Group(rank, WORKERS, rendezvous) as group,
    ):
        client.initialize_parameters(random_tables(1, 0.1))
        model = Recommender(
            RemoteEmbeddings(client, ["user", "item"]), RemoteEmbeddingBag(client, "tags")
        )
        sparse = RemoteOptimizer(model, gp.optim.Adagrad(RATE))  # one push
        adam = torch.optim.Adam(model.dense.parameters(), 0.01)
        with DistributedOptimizer(model, adam, group=group) as dense:
            return train(model, [sparse, dense], slice(rank, None, WORKERS))


def on_shards():
    with contextlib.ExitStack() as stack:
        servers = [gp.ParameterServer(num_nodes=WORKERS) for _ in range(2)]
        shards = [stack.enter_context(gp.serve(server)).address for server in servers]
        with socket.create_server(("127.0.0.1", 0)) as free:
            rendezvous = f"127.0.0.1:{free.getsockname()[1]}"
        with multiprocessing.get_context("spawn").Pool(WORKERS) as pool:
            return pool.starmap(worker, [(shards, rendezvous, k) for k in range(WORKERS)])[0]


if __name__ == "__main__":
    print(f"one process: held-out error {one_process():.3f}")
    print(f"{WORKERS} workers on 2 shards: held-out error {on_shards():.3f}")
