"""Gives each worker its own order of data, though all run one script with one seed."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_SCRIPTS_SEED = (
    "_gradpool_seed"  # the attribute in which a sampler keeps the seed that it came with
)


class DataOrder:
    """Mixes a worker's id into seeds. Worker 0 keeps the script's, as if it were alone."""

    def __init__(self, worker_id: int) -> None:
        self._worker_id = worker_id
        self._scripts_seed = torch.initial_seed()

    def seed_globals(self) -> None:
        """For augmentation, dropout, and whatever shuffles without a generator of its own."""
        if self._worker_id:
            seed = self._mixed(self._scripts_seed)
            torch.manual_seed(seed)
            np.random.seed(seed)
            random.seed(seed)

    def seed_samplers(self, loader: object, epoch: int) -> bool:
        """Makes an epoch's order depend only on the seed, the worker and the epoch.

        Returns whether it changed anything.
        """
        changed = False
        for sampler in _samplers(loader) if self._worker_id else ():
            own = getattr(sampler, "__dict__", {})
            # As accelerate's sampler and DistributedSampler call theirs. They add the epoch.
            if names := [n for n in ("initial_seed", "seed") if isinstance(own.get(n), int)]:
                own[names[0]] = self._mixed(own.setdefault(_SCRIPTS_SEED, own[names[0]]))
            elif isinstance(generator := own.get("generator", False), torch.Generator | None):
                seed = self._scripts_seed if generator is None else generator.initial_seed()
                seed = self._mixed(own.setdefault(_SCRIPTS_SEED, seed)) + epoch
                device = "cpu" if generator is None else generator.device
                own["generator"] = torch.Generator(device).manual_seed(seed)
            else:
                continue
            changed = True
        return changed

    def _mixed(self, seed: int) -> int:
        """A hash, since a sum would make the worker after this one read its next epoch."""
        return int(np.random.SeedSequence([seed % 2**64, self._worker_id]).generate_state(1)[0])


def _samplers(holder: Any) -> Iterator[Any]:
    """A loader's samplers, through those that only batch or shard another."""
    inner = [getattr(holder, "batch_sampler", None), getattr(holder, "sampler", None)]
    if isinstance(holder, torch.utils.data.Sampler):  # Lightning's DistributedSamplerWrapper
        inner.append(getattr(getattr(holder, "dataset", None), "_sampler", None))
    for sampler in inner:
        if sampler is not None:
            yield sampler
            yield from _samplers(sampler)
