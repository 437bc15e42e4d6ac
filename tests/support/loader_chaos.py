"""The faults of elastic_chaos.py, in a torch script with a loader, validation and a checkpoint.

    python -m support.loader_chaos [--faults 300] [--seed 0]

Ranks also die in an evaluation, while saving, and all at once. Each epoch's validation sets the
next one's rate, so a held-out row that was lost or counted twice shows in the weights too.
"""

import os
import time

import numpy as np
import torch
from torch.utils.data import TensorDataset

import gradpool as gp
import gradpool.torch
from gradpool._server.storage import checkpoint_file
from support import elastic_chaos
from support.elastic_chaos import CONTEXT, LOST_AFTER, ChaosJob, arm
from support.elastic_jobs import die
from support.processes import PATIENCE
from support.servers import eventually

COUNT, SIZE, PER_EPOCH, LENGTH, EPOCHS = 101, 7, 15, 4_000, 10**6
_generator = torch.Generator().manual_seed(0)
_ROWS, _HELD_OUT, _PATTERN = (
    torch.randn(count, generator=_generator, dtype=torch.float64) for count in (COUNT, 29, LENGTH)
)
_TRAPS = {"kill in an evaluation": 1, "kill rank 0 while it saves": 2}


def build():
    model = torch.nn.ParameterList([torch.zeros(LENGTH, dtype=torch.float64)])
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def loss(weights, rows):
    return rows.mean() * (_PATTERN @ weights) + 5e-6 * weights @ weights


def score(weights, rows):
    return (rows + 1e-3 * weights[0].detach()).square().sum().item()


def rank_main(address, founder, transport, last_step, downloading, results, trap):
    """It dies at the place that `trap` names, if it is the first to get there."""
    write = checkpoint_file.write

    def spring(fault):
        if trap.value == _TRAPS[fault]:
            trap.value = -os.getpid()
            die()

    def write_or_die(*arguments):
        write(*arguments)
        spring("kill rank 0 while it saves")

    def validate(batch):
        if opt.rank == 1:
            spring("kill in an evaluation")
        return score(model[0], *batch)

    checkpoint_file.write, watch = write_or_die, arm(downloading)
    torch.set_num_threads(1)
    model, sgd = build()
    elastic = gp.Elastic(
        address,
        transport=transport,
        lost_after=2 * LOST_AFTER,
        timeout=PATIENCE,
        checkpoint=os.path.join(results, "job.safetensors"),
        checkpoint_every=4,
    )
    with gradpool.torch.DistributedOptimizer(model, sgd, elastic=elastic) as opt:
        watch(opt)
        workers = {"num_workers": 1, "multiprocessing_context": "fork", "persistent_workers": True}
        # As arrays, since the shared memory of tensors makes a killed rank's worker complain.
        loader = opt.loader(_ROWS.tolist(), SIZE, epochs=EPOCHS, collate_fn=np.array, **workers)
        for _ in range(loader.epoch, EPOCHS):
            for rows in loader:
                opt.zero_grad()
                loss(model[0], torch.from_numpy(rows)).backward()
                opt.step()
                time.sleep(0.01)  # or the ranks would leave a newcomer no processor to start on
            total = opt.evaluate(TensorDataset(_HELD_OUT), 4, validate)
            sgd.param_groups[0]["lr"] = 0.3 / total
            if opt.steps >= last_step.value and not opt.catching_up:
                break
    np.save(os.path.join(results, f"{os.getpid()}.npy"), model[0].detach().numpy())


class LoaderChaosJob(ChaosJob):
    faults = (*ChaosJob.faults, *_TRAPS, "kill every rank")
    preloaded = (*ChaosJob.preloaded, "gradpool.torch", "torch._dynamo")
    further_steps = 3 * PER_EPOCH

    def __init__(self, generator, results):
        super().__init__(generator, results)
        self.trap = CONTEXT.RawValue("q", 0)

    def process(self, *arguments):
        return CONTEXT.Process(target=rank_main, args=(*arguments, self.trap))

    def inflict(self, fault, members):
        if fault in _TRAPS:
            self.trap.value = _TRAPS[fault]
            eventually(lambda: self.trap.value < 0, PATIENCE)
            self.kill(-self.trap.value)
        elif fault == "kill every rank":
            steps = self.stats().steps
            self.kill(*self.alive)
            self.start()
            self.settled()
            joined = self.stats().events[-1]
            assert joined.steps >= steps - 4, f"it resumed at {joined.steps}, from {steps}"
        else:
            super().inflict(fault, members)

    def one_process(self, steps):
        """The reference: whole batches, and plain torch, to the end of an epoch."""
        model, sgd = build()
        with gp.DistributedOptimizer([np.zeros(1)], gp.optim.SGD(), group=gp.Group(0, 1)) as order:
            for rows in order.batches(COUNT, SIZE, epochs=-(-steps // PER_EPOCH)):
                order.step([None])
                sgd.zero_grad()
                loss(model[0], _ROWS[rows]).backward()
                sgd.step()
                if order.steps % PER_EPOCH == 0:
                    sgd.param_groups[0]["lr"] = 0.3 / score(model[0], _HELD_OUT)
        return model[0].detach().numpy()


if __name__ == "__main__":
    elastic_chaos.main(LoaderChaosJob)
