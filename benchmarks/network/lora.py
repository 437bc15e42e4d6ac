"""Traffic of a DiLoCo sync when most of the model is frozen, as in fine-tuning with LoRA.

The model is distilgpt2's tensor shapes, frozen, with adapters of rank 8 on each attention's input
projection. The figure is the largest of three syncs over TCP, after the model has been sent once.
"""

import math

import gradpool as gp

from ..harness.processes import require, run
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.work import LR, Work, gpt2, verify

_BLOCKS, _RANK, _WIDTH = 6, 8, 768  # distilgpt2, with adapters on each attention's input
_ADAPTERS = Work(((_RANK, _WIDTH), (3 * _WIDTH, _RANK)) * _BLOCKS, steps=0)
_TRAINABLE_BYTES = 4 * sum(map(math.prod, _ADAPTERS.shapes))


def _traffic(frozen: Work) -> object:
    require("torch")
    return run(_sync, frozen)


def _sync(frozen: Work) -> list[float]:
    """The bytes of each sync in its busier direction, as a server on TCP counts them."""
    import torch

    import gradpool.torch

    model = torch.nn.Module()
    model.base = torch.nn.ParameterList(map(torch.from_numpy, frozen.parameters()))
    model.base.requires_grad_(False)
    model.adapters = torch.nn.ParameterList(map(torch.from_numpy, _ADAPTERS.parameters()))
    for adapter, gradient in zip(model.adapters, _ADAPTERS.gradients(), strict=True):
        adapter.grad = torch.from_numpy(gradient)

    server, inner = gp.ParameterServer(), torch.optim.SGD(model.adapters, LR)
    traffic = []
    with (
        gp.serve(server) as endpoint,
        gp.ParameterServerClient(endpoint.address, 0, transport="tcp") as client,
        gradpool.torch.DiLoCo(
            model, inner, client, 0, sync_every=1, outer_optimizer=gp.optim.SGD(1)
        ) as optimizer,
    ):
        for _ in range(frozen.steps):
            before = client.get_server_stats()
            optimizer.step()
            after = client.get_server_stats()
            sent = after.bytes_sent - before.bytes_sent
            traffic.append(max(sent, after.bytes_received - before.bytes_received))
    served = server.snapshot()
    verify(
        [served[f"adapters.{index}"] for index in range(len(model.adapters))],
        (1, _ADAPTERS.parameters()),
        (-LR * frozen.steps, _ADAPTERS.gradients()),
    )
    return traffic


ROWS = [
    Row(
        "lora/traffic",
        "LoRA on distilgpt2 (328 MB frozen, 590 KB trained): bytes each way in a DiLoCo sync",
        Contestant(GRADPOOL, _traffic, Work(gpt2(_BLOCKS), steps=3)),
        target=1.1 * _TRAINABLE_BYTES,
        kind="limit",
        unit="B",
        figure=max,
    )
]
