"""Small torch models with the parts that trip up distributed training."""

import copy
import threading

import pytest
import torch
from torch import nn

_seeding = threading.Lock()  # ranks on threads share torch's generator


class Awkward(nn.Module):
    """Tied, frozen, unused, scalar and channels_last parameters, and buffers of each kind."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3, bias=False).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(4)
        self.first, self.tied, self.frozen, self.unused, self.sometimes = (
            nn.Linear(4, 4) for _ in range(5)
        )
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))
        self.register_buffer("private", torch.rand(2), persistent=False)

    def forward(self, x, branch=False):
        x = self.norm(self.conv(x)).relu().mean((2, 3))
        x = self.frozen(self.tied(self.first(x).tanh()))
        return (self.sometimes(x) if branch else x) * self.scale


def seeded(make, seed=0):
    with _seeding:
        torch.manual_seed(seed)
        return make()


def linear(seed=0):
    return seeded(lambda: nn.Linear(3, 2), seed)


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def linear_loss(model, rank, step):
    x = noise(4, 3, seed=100 * rank + step).to(model.weight.dtype)
    return (model(x) - 1).square().mean()


def take_step(optimizer, model, ranks, step):
    """One step of a `linear` model, on the mean loss of some ranks' batches."""
    optimizer.zero_grad()
    (sum(linear_loss(model, rank, step) for rank in ranks) / len(ranks)).backward()
    optimizer.step()


def copied(owner):
    return copy.deepcopy(owner.state_dict())


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def tiny_gpt2(folder):
    """Saves a random language model and its tokenizer, and returns a text file to learn."""
    transformers = pytest.importorskip("transformers")
    vocabulary = {letter: number for number, letter in enumerate("abcdefg")}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=8, n_positions=8, n_embd=16, n_layer=1, n_head=2, bos_token_id=7, eos_token_id=7
    )
    seeded(lambda: transformers.GPT2LMHeadModel(config)).save_pretrained(folder)
    (text := folder / "text.txt").write_text("abcdefg" * 100)
    return text
