"""Keeps accelerate from starting torch.distributed in a rank of an elastic job.

accelerate takes a launcher's variables for a fixed group, and forms it as soon as a script makes
its `TrainingArguments`. A rank that replaces a dead one would wait there for ever.
"""

import functools
import os
from typing import Any

import torch
from accelerate import PartialState

from .._training.elastic.membership import REPLACEMENT

_OF_A_GROUP = ("LOCAL_RANK", "WORLD_SIZE")


def hide_elastic_launcher() -> None:
    """Does nothing unless this process was started by `gradpool run --elastic`."""
    construct = PartialState.__init__

    @functools.wraps(construct)
    def alone(self: PartialState, *arguments: Any, **options: Any) -> None:
        hidden = {name: os.environ.pop(name) for name in _OF_A_GROUP if name in os.environ}
        try:
            construct(self, *arguments, **options)
        finally:
            os.environ.update(hidden)

    if REPLACEMENT in os.environ:
        PartialState.__init__ = alone


def choose_gpu(args: Any) -> None:
    """Gives each of a launcher's ranks its own, as Trainer would have under torch.distributed."""
    if args.device.type == "cuda":
        number = int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
        torch.cuda.set_device(number)
        args._setup_devices, args._n_gpu = torch.device("cuda", number), 1
