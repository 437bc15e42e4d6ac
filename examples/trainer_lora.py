"""Trains LoRA adapters on a text file with Hugging Face's Trainer, as one DiLoCo worker.

    pip install ".[huggingface]" peft
    gradpool serve --bind 127.0.0.1:5000 --quorum all &
    python examples/trainer_lora.py book.txt --server 127.0.0.1:5000 --output a &
    python examples/trainer_lora.py book.txt --server 127.0.0.1:5000 --output b

Only the adapters travel. Under torchrun, all the ranks are one worker.
"""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from gradpool.huggingface import DiLoCoCallback

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="a UTF-8 file")
parser.add_argument("--server", required=True, help="the address of `gradpool serve`")
parser.add_argument("--output", required=True, help="a folder for this worker's adapters")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=500, help="of the whole job")
parser.add_argument("--sync-every", type=int, default=50)
parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
parser.add_argument("--lr", type=float, default=5e-4)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer.encode(args.text.read_text(encoding="utf-8"), verbose=False))
data = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.length, args.length)]
model = get_peft_model(
    AutoModelForCausalLM.from_pretrained(args.model),
    LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
)
settings = TrainingArguments(
    args.output,
    max_steps=args.steps,
    learning_rate=args.lr,
    logging_steps=args.sync_every,
    report_to="none",
)
callback = DiLoCoCallback(args.server, sync_every=args.sync_every, share_frozen=False)
trainer = Trainer(model, settings, train_dataset=data, callbacks=[callback])
with callback:  # so that the server hears of an error at once
    trainer.train()
trainer.save_model()
