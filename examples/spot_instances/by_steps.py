"""Fine-tunes distilgpt2's last block under DiLoCo with each kind of compression, for the same steps
on the same batches. Prints the held-out losses and a sync's bytes, and plots the losses.

    python -m examples.spot_instances.by_steps --plot docs/sparseloco.png
    python -m examples.spot_instances.by_steps --methods sparse --outer-rates 0.5 1 2

The workers are threads, and nothing is timed. The model and the text are those of the timed run.
"""

import argparse
import copy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from matplotlib.figure import Figure

import gradpool as gp
import gradpool.torch

from . import training

METHODS = {
    "plain": ("plain DiLoCo", {}),
    "int4": ("4 bits each way", {"compression": "int4", "pull_compression": "int4"}),
    "sparse": ("SparseLoCo", {"compression": gp.SparseLoCo()}),
}

parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
parser.add_argument("--plot", type=Path, default=Path("sparseloco.png"))
parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
parser.add_argument("--outer-rates", nargs="+", type=float, help="of SGD without momentum")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder")
parser.add_argument("--text", type=Path, help="by default, Python's own reference manual")
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--steps", type=int, default=120, help="of each worker")
parser.add_argument("--sync-every", type=int, default=10)
parser.add_argument("--judge-every", type=int, default=20, help="a multiple of --sync-every")
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--length", type=int, default=32, help="tokens in a sequence")
parser.add_argument("--lr", type=float, default=3e-4)
parser.add_argument("--held-out", type=int, default=32, help="sequences, from the last tenth")
args = parser.parse_args()

model, train, held_out = training.load(args)


@torch.no_grad()
def prepared(rows):
    """The rows, and what the frozen blocks make of them, which is the same in every run."""
    return rows, model.transformer(rows, output_hidden_states=True).hidden_states[-2]


def loss_of(block, rows, hidden):
    logits = model.lm_head(model.transformer.ln_f(block(hidden))[:, :-1])
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


@torch.no_grad()
def held_out_loss(block):
    return float(torch.stack([loss_of(block, *batch) for batch in judged]).mean())


def work(server, number, options):
    """Trains one worker. The first returns the shared model's curve, and a sync's mean bytes."""
    block = copy.deepcopy(model.transformer.h[-1])
    adam = torch.optim.AdamW(block.parameters(), args.lr, fused=True)
    curve, syncs = [(0, first_loss)], args.workers * (args.steps // args.sync_every - 1)
    with gradpool.torch.DiLoCo(
        block, adam, server, number, sync_every=args.sync_every, **options
    ) as optimizer:
        for step, batch in enumerate(batches[number], 1):
            optimizer.zero_grad()
            loss_of(block, *batch).backward()
            optimizer.step()
            if step == args.sync_every:  # so that the first download is not counted
                early = server.stats()
            if number == 0 and step % args.judge_every == 0:
                curve.append((step, held_out_loss(block)))
    late = server.stats()
    up, down = late.bytes_received - early.bytes_received, late.bytes_sent - early.bytes_sent
    return curve, up / syncs, down / syncs


shape = args.workers, args.steps, args.batch
drawn = train[torch.randint(len(train), shape, generator=torch.Generator().manual_seed(0))]
batches = [[prepared(rows) for rows in own] for own in drawn]
judged = [prepared(rows) for rows in held_out.split(8)]
first_loss = held_out_loss(model.transformer.h[-1])

figure = Figure(figsize=(7, 4), layout="constrained")
axes = figure.add_subplot(xlabel="steps of each worker", ylabel="held-out loss")
for method in args.methods:
    for rate in args.outer_rates or [None]:
        label, options = METHODS[method]
        if rate is not None:
            label, options = f"{label} at {rate}", options | {"outer_optimizer": gp.optim.SGD(rate)}
        server = gp.ParameterServer(num_nodes=args.workers)
        with ThreadPoolExecutor(args.workers) as pool:
            jobs = [pool.submit(work, server, number, options) for number in range(args.workers)]
        (curve, up, down), *_ = [job.result() for job in jobs]
        label += f": {up / 1e6:.2f} MB up, {down / 1e6:.2f} down"
        print(f"{label};", ", ".join(f"{loss:.3f} at {at}" for at, loss in curve), flush=True)
        axes.plot(*zip(*curve, strict=True), marker="o", markersize=3, label=label)
axes.legend(title="in each sync")
figure.savefig(args.plot, dpi=110)
