"""Fine-tunes distilgpt2 on a text file with Hugging Face's Trainer, as ranks come and go.

    pip install ".[huggingface]" peft
    gradpool run --elastic -n 2 examples/elastic_trainer.py book.txt --output run --kill-at 10

That kills rank 0 at step 10, and the launcher adds another rank. If all die, the same command
resumes. Only the LoRA adapters travel.
"""

import argparse
import os
import signal
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, TrainingArguments

import gradpool as gp
from gradpool.huggingface import ElasticTrainer

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="a UTF-8 file")
parser.add_argument("--output", type=Path, required=True, help="a folder for the adapters")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
parser.add_argument("--lr", type=float, default=5e-4)
parser.add_argument("--kill-at", type=int, help="the step at which rank 0 kills itself")
args = parser.parse_args()


class Mishap(TrainerCallback):
    def on_train_begin(self, settings, state, control, **_):
        self.doomed = state.is_world_process_zero and state.global_step == 0

    def on_step_begin(self, settings, state, control, **_):
        if self.doomed and state.global_step == args.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)


tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = torch.tensor(tokenizer.encode(args.text.read_text(encoding="utf-8"), verbose=False))
data = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, args.length, args.length)]
held_out = min(len(data) // 10 + 1, 32)
model = get_peft_model(
    AutoModelForCausalLM.from_pretrained(args.model),
    LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", fan_in_fan_out=True),
)
settings = TrainingArguments(
    args.output,
    max_steps=args.steps,
    learning_rate=args.lr,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,  # so a step has 8 sequences, however many ranks share them
    eval_strategy="steps",
    logging_steps=0.25,
    eval_on_start=True,
    disable_tqdm=True,
    report_to="none",
)
trainer = ElasticTrainer(
    model,
    settings,
    train_dataset=data[held_out:],
    eval_dataset=data[:held_out],
    callbacks=[Mishap()],
    elastic=gp.Elastic(checkpoint=args.output / "job.safetensors", checkpoint_every=10),
    share_frozen=False,
)
trainer.train()
trainer.save_model()
