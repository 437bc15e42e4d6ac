"""A model's round trip from a GPU to the host and back, beside one bare pinned copy each way."""

import math
from collections.abc import Callable

from ..harness.processes import Unavailable, require, run
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import time_steps
from ..harness.work import Work, gpt2, resnet50, verify


def _mirror(work: Work, device: str) -> list[float]:
    """What a wrapper does around its exchange: every tensor to the mirror, and back."""
    import torch

    from gradpool.torch._model.module import ModuleTensors

    model = torch.nn.ParameterList(map(torch.from_numpy, work.parameters())).to(device)
    replica = ModuleTensors(model)
    seconds = time_steps(lambda: replica.bind_mirror(None).finish(), work)

    # A round trip that copied nothing would leave the same values, so change them on the way.
    output = replica.bind_mirror(None)
    for array in output.tensors.arrays():
        array *= 2
    output.finish()
    verify([p.detach().cpu().numpy() for p in model], (2, work.parameters()))
    return seconds


def _bare(work: Work, device: str) -> list[float]:
    """The same bytes as one tensor, which is the least that staging could cost."""
    import torch

    values = torch.rand(sum(map(math.prod, work.shapes)), device=device)
    host = torch.empty(values.shape, pin_memory=values.is_cuda)

    def step() -> None:  # each of these copies returns when it is done
        host.copy_(values)
        values.copy_(host)

    seconds = time_steps(step, work)
    verify([host.numpy()], (1, [values.cpu().numpy()]))
    return seconds


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _on_gpu(work: Work, function: Callable[[Work, str], list[float]]) -> list[float]:
    require("torch")
    if not run(_has_gpu):
        raise Unavailable("there is no CUDA GPU")
    return run(function, work, "cuda")


def _row(name: str, title: str, work: Work) -> Row:
    return Row(
        f"staging/{name}",
        f"GPU to host and back, {title}",
        Contestant(GRADPOOL, _on_gpu, work, (_mirror,)),
        (Contestant("bare pinned copy", _on_gpu, work, (_bare,), is_bound=True),),
        kind="cost",
    )


ROWS = [
    _row("resnet50", "ResNet-50's 161 tensors", Work(resnet50(), steps=50)),
    _row("gpt2", "GPT-2's 148 tensors", Work(gpt2(), steps=20)),
]
