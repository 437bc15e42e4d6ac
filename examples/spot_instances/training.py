"""What runs on each host: a server, or a worker that fine-tunes a language model's last block."""

import contextlib
import os
import signal
import sys
import threading
import time
from pydoc_data.topics import topics

import numpy as np
from benchmarks.harness.processes import pause

import gradpool as gp

WORKERS = 3
# As shares of the run: when worker 2 joins, the server's machine vanishes, worker 0 is killed and
# worker 1 is preempted.
JOINS, VANISHES, KILLED, PREEMPTED = 0.25, 0.35, 0.5, 0.75
STREAMING = {
    "fragments": 2,
    "delay": 2,
    "mix": 0.5,
    "compression": "int4",
    "pull_compression": "int4",
}


def load(args):
    """The model, with all but its last block frozen; the training tokens; the held-out rows."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = args.text.read_text(encoding="utf-8") if args.text else "".join(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer.encode(" ".join(text.split()), verbose=False))
    train, held_out = tokens.tensor_split([-(len(tokens) // 10)])
    held_out = held_out.unfold(0, args.length, args.length)
    model = AutoModelForCausalLM.from_pretrained(args.model).requires_grad_(False).eval()
    model.transformer.h[-1].requires_grad_(True)
    rows = torch.linspace(0, len(held_out) - 1, args.held_out).long()
    return model, train.unfold(0, args.length, 1), held_out[rows]


def save(folder, seconds, arrays):
    """Keeps a model to be judged after the run, so that judging takes no time from it."""
    np.savez(folder / f"{seconds:.3f}.npz", **arrays)


def serve(args, address, folder):
    """Serves or stands by, as `gradpool serve --standby` does. Saves the model at fixed times."""
    server = gp.ParameterServer(expected_updates_per_round="all")
    bucket = (folder / "bucket").as_uri()  # on real machines, such as "s3://bucket/job"
    with gp.serve(
        server, address, checkpoint=bucket, standby=True, takeover_after=args.seconds / 30
    ):
        pause()
        began, version = time.monotonic(), 0
        for point in range(1, args.points + 1):
            time.sleep(max(0, began + args.seconds * point / args.points - time.monotonic()))
            stats = server.stats()
            if not stats.storage.standing_by and stats.current_version > version:
                version = stats.current_version
                save(folder, time.monotonic() - began, server.snapshot())
        pause({worker.worker_id: worker.state for worker in server.stats().workers})


def work(args, method, address, folder, number):
    """Trains until it is stopped. Each step adds a line to a file: the seconds that it computed."""
    import torch

    import gradpool.torch

    model, train, _ = load(args)
    block = model.transformer.h[-1]
    adam = torch.optim.AdamW(block.parameters(), args.lr, fused=True)
    generator = torch.Generator().manual_seed(number)
    pause()
    began, points = time.monotonic(), 1

    def signal_at(share, which):
        threading.Timer(share * args.seconds, os.kill, (os.getpid(), which)).start()

    def leave(*_):
        optimizer.leave()
        sys.exit()

    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open(folder / f"{number}.log", "w", buffering=1))
        if method == "all-reduce":  # which could not outlive a rank, so none is disturbed
            group = stack.enter_context(gp.Group(number, WORKERS, address, host=str(number)))
            optimizer = gradpool.torch.DistributedOptimizer(block, adam, group=group)
        else:
            if number == 2:
                time.sleep(JOINS * args.seconds)
            else:
                signal_at(*[(KILLED, signal.SIGKILL), (PREEMPTED, signal.SIGTERM)][number])
            options = STREAMING if method == "streaming" else {}
            optimizer = gradpool.torch.DiLoCo(
                block, adam, address, number, sync_every=args.sync_every, transport="tcp", **options
            )
            signal.signal(signal.SIGTERM, leave)
        while True:
            step_began = time.monotonic()
            batch = train[torch.randint(len(train), (args.batch,), generator=generator)]
            optimizer.zero_grad()
            loss = model(batch, labels=batch).loss
            # The backward pass is about half of the work, and may overlap with an all-reduce.
            time.sleep(max(0, step_began + args.step_seconds / 2 - time.monotonic()))
            loss.backward()
            print(time.monotonic() - step_began, file=log)
            time.sleep(max(0, step_began + args.step_seconds - time.monotonic()))
            if method != "all-reduce":
                optimizer.step(report={"loss": loss})
                continue
            optimizer.step()
            due = int((time.monotonic() - began) / args.seconds * args.points)
            if number == 0 and points <= due <= args.points:
                points = due + 1
                arrays = {name: each.numpy() for name, each in block.state_dict().items()}
                save(folder, time.monotonic() - began, arrays)
