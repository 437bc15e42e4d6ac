"""Passes a module's backward passes on to the driver that a wrapper has at the time."""

import torch

from ..._training.progress import TrainingProgress
from .passes import Passes
from .trainee import TorchJob


class DriverListener:
    """A `PassListener`."""

    def __init__(self, progress: TrainingProgress[TorchJob], passes: Passes) -> None:
        self._progress = progress
        self._passes = passes

    def before_growth(self, parameter: torch.Tensor) -> None:
        if self._passes.held.used is not None or self._passes.local:  # not in a step's first pass
            self._progress.job.strategy.before_growth(parameter)

    def after_growth(self, parameter: torch.Tensor) -> None:
        self._progress.job.strategy.after_growth(parameter)

    def after_pass(self) -> None:
        driver = self._progress.job.strategy
        reached = driver.peers.end_pass(driver)
        # Once its group is gone, a model is the program's own again. A step would still raise.
        if reached and (driver.team.elastic or driver.team.communicator.usable):
            self._progress.average(lambda job: job.running.peers.average(job.running, reached))
