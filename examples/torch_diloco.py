"""Fine-tunes a pretrained language model on a text file, as one worker of a DiLoCo run.

    pip install transformers
    gradpool serve --bind 127.0.0.1:5000 --quorum all &
    python examples/torch_diloco.py book.txt --server 127.0.0.1:5000 &
    python examples/torch_diloco.py book.txt --server 127.0.0.1:5000

Kill a worker and start it again, or add another, at any time: it starts from the current model.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import gradpool.torch

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="a UTF-8 file; its last tenth is held out")
parser.add_argument("--server", required=True, help="the address of `gradpool serve`")
parser.add_argument("--worker", type=int, help="this worker's id; by default a free one")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=500)
parser.add_argument("--sync-every", type=int, default=50)
parser.add_argument("--batch", type=int, default=4)
parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--compression", choices=["fp16", "bf16", "int8", "int4"])
parser.add_argument("--save", type=Path, help="a folder for the result")
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer.encode(args.text.read_text(encoding="utf-8"), verbose=False))
if len(tokens) < 10 * args.length:
    parser.error(f"{args.text} has {len(tokens)} tokens; it needs ten times --length")
train, held_out = tokens.tensor_split([-(len(tokens) // 10)])
train = train.unfold(0, args.length, 1)
held_out = held_out.unfold(0, args.length, args.length)[:8]

model = AutoModelForCausalLM.from_pretrained(args.model)
adam = torch.optim.AdamW(model.parameters(), lr=args.lr)
torch.seed()  # so that workers, and a worker's lives, draw different batches


def report():
    model.eval()
    with torch.no_grad():
        loss = model(held_out, labels=held_out).loss
    model.train()
    print(
        f"worker {optimizer.worker_id}, step {optimizer.steps}: held-out loss {loss:.3f}",
        flush=True,
    )


with gradpool.torch.DiLoCo(
    model, adam, args.server, args.worker, sync_every=args.sync_every, compression=args.compression
) as optimizer:
    report()
    for step in range(1, args.steps + 1):
        batch = train[torch.randint(len(train), (args.batch,))]
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step(report={"loss": loss})
        if step % args.sync_every == 0:
            report()

if args.save:
    model.save_pretrained(args.save)
    tokenizer.save_pretrained(args.save)
