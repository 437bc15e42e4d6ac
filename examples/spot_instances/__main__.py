"""Fine-tunes distilgpt2 on three workers with slow links: one joins late, one is killed, one is
preempted, and the server's machine vanishes. Plots the held-out loss of streaming DiLoCo, plain
DiLoCo and an all-reduce at each step.

    python -m examples.spot_instances --plot losses.png

Run it from a checkout, with the privilege to make network namespaces: each host is one, on a bridge
that leads nowhere else. A step is padded by a sleep to a fixed time, as an accelerator's is to its
host, so the times do not depend on this machine.

Only the last block is trained, without dropout, on the text of Python's `pydoc_data.topics`. A step
is 2 sequences of 32 tokens under AdamW at 3e-4, and `sync_every` is 10. The loss is the shared
model's, on 1,024 tokens from the text's last tenth. The servers' links are not limited, and a
folder stands in for their bucket.
"""

import argparse
import contextlib
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from benchmarks.harness import links
from matplotlib.figure import Figure

import gradpool.torch

from . import training

METHODS = {
    "all-reduce": "all-reduce at each step, undisturbed",
    "plain": "plain DiLoCo",
    "streaming": "streaming DiLoCo, 4 bits each way",
}

parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
parser.add_argument("--plot", type=Path, default=Path("diloco.png"))
parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder")
parser.add_argument("--text", type=Path, help="by default, Python's own reference manual")
parser.add_argument("--rate", default="50mbit", help="of each worker's link, each way")
parser.add_argument("--seconds", type=float, default=120, help="of each method's run")
parser.add_argument("--step-seconds", type=float, default=1)
parser.add_argument("--sync-every", type=int, default=10)
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--length", type=int, default=32, help="tokens in a sequence")
parser.add_argument("--lr", type=float, default=3e-4)
parser.add_argument("--held-out", type=int, default=32, help="sequences, from the last tenth")
parser.add_argument("--points", type=int, default=10, help="on each curve")
parser.add_argument("--keep-server", action="store_true", help="disturb only the workers")
args = parser.parse_args()


def run(method, folder):
    """Trains for `args.seconds`, and leaves models and logs in `folder`."""
    rates = [args.rate] * training.WORKERS + [None, None]
    with links.network(len(rates), rates) as hosts, contextlib.ExitStack() as stack:
        *workers, machine, _ = hosts
        places = hosts[:1] if method == "all-reduce" else hosts[-2:]
        addresses = [f"{host.ip}:{links.PORT}" for host in places]
        either = "|".join(addresses)
        jobs = [
            stack.enter_context(links.start(host, training.work, args, method, either, folder, i))
            for i, host in enumerate(workers)
        ]
        for job in jobs:
            job.receive()
        if method != "all-reduce":
            for host, address in zip(places, addresses, strict=True):  # the second stands by
                jobs.append(
                    stack.enter_context(links.start(host, training.serve, args, address, folder))
                )
                jobs[-1].receive()
        for job in jobs:
            job.resume()
        if method == "all-reduce":
            time.sleep(args.seconds)
        elif args.keep_server:
            print(f"{method}: at the end the workers were {jobs[-2].receive()}")
        else:
            time.sleep(training.VANISHES * args.seconds)
            machine.unplug()  # first, so that no connection is even closed
            for process in jobs[-2].processes():
                process.kill()
            print(f"{method}: at the end the standby's workers were {jobs[-1].receive()}")
        if not jobs[2].processes():
            jobs[2].result()  # which raises with its last words


def held_out_loss():
    with torch.no_grad():
        return float(np.mean([model(rows, labels=rows).loss for rows in held_out.split(8)]))


model, _, held_out = training.load(args)
os.environ["HF_HUB_OFFLINE"] = "1"  # for the workers, whose hosts reach only each other
first = held_out_loss()
figure = Figure(figsize=(7, 4), layout="constrained")
axes = figure.add_subplot(xlabel="wall time (s)", ylabel="held-out loss")
for method in args.methods:
    with tempfile.TemporaryDirectory() as name:
        run(method, Path(name))
        curve = [(0.0, first)]
        for path in sorted(Path(name).glob("*.npz"), key=lambda path: float(path.stem)):
            gradpool.torch.load_parameters(model.transformer.h[-1], dict(np.load(path)))
            curve.append((float(path.stem), held_out_loss()))
        steps = [float(s) for log in Path(name).glob("*.log") for s in log.read_text().split()]
    late = sum(seconds > args.step_seconds for seconds in steps)
    print(f"{method}: {len(steps)} steps in all, of which {late} overran their time")
    print(f"{method}:", ", ".join(f"{loss:.3f} at {at:.0f} s" for at, loss in curve), flush=True)
    axes.plot(*zip(*curve, strict=True), marker="o", markersize=3, label=METHODS[method])

for share, event in (
    (training.JOINS, "one joins"),
    *([] if args.keep_server else [(training.VANISHES, "server lost")]),
    (training.KILLED, "one is killed"),
    (training.PREEMPTED, "one is preempted"),
):
    axes.axvline(share * args.seconds, color="0.8", zorder=0)
    axes.text(share * args.seconds, 1.01, event, ha="center", transform=axes.get_xaxis_transform())
axes.legend()
figure.savefig(args.plot, dpi=110)
