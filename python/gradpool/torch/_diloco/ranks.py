"""The ranks of a torch.distributed group as one worker."""

import gc

import msgspec
import torch
import torch.distributed as dist

from ..._base.wording import quoted
from ..._client.user_warnings import warn
from ..._protocol.messages import Failure
from .._module import ModuleReplica


class Outcome(msgspec.Struct, array_like=True):
    """What every rank must know after the first has talked to the server."""

    worker_id: int = 0
    steps: int = 0
    dropped: int = 0  # the syncs that were dropped since the last outcome
    quiet_steps: int = 0  # how many of the coming steps need no outcome
    behind: bool = False  # whether the next step must begin by taking the server's model
    ended: bool = False
    weighted: bool | None = None  # whether steps are given weights; None before the first
    written: list[int] = []  # the model's tensors that have changed
    failure: Failure | None = None


class HostRanks:
    """Hands the first rank's results on. Each method is a collective, which all ranks call."""

    def __init__(self, group: dist.ProcessGroup, replica: ModuleReplica) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "process_group must be a torch.distributed group that this rank is in, such as "
                f"torch.distributed.group.WORLD, not {quoted(group)}"
            )
        self.is_first = group.rank() == 0
        self.size = group.size()
        self._group = group
        self._source = dist.get_global_rank(group, 0)
        self._replica = replica
        self._device = replica.tensor(0).device

    def total(self, value: float) -> float:
        tensor = torch.tensor([value], dtype=torch.float64, device=self._device)
        dist.all_reduce(tensor, group=self._group)
        return float(tensor)

    def hand_on(self, outcome: Outcome) -> Outcome:
        """Returns the first rank's outcome, and copies the tensors that it has written."""
        message = torch.frombuffer(bytearray(msgspec.msgpack.encode(outcome)), dtype=torch.uint8)
        size = torch.tensor([len(message)], device=self._device)
        self._broadcast(size)
        message = message.to(self._device) if self.is_first else size.new_empty(int(size)).byte()
        self._broadcast(message)
        outcome = msgspec.msgpack.decode(message.cpu().numpy().tobytes(), type=Outcome)
        for index in outcome.written:
            tensor = self._replica.tensor(index).detach()
            dense = tensor.resolve_conj().to(self._device).contiguous()
            if dense.numel():  # as bytes, which every backend carries
                self._broadcast(dense.reshape(-1).view(torch.uint8))
                tensor.copy_(dense)  # which tells autograd, even if they are the same memory
        return outcome

    def _broadcast(self, tensor: torch.Tensor) -> None:
        dist.broadcast(tensor, self._source, self._group)


def warn_if_under_ddp(replica: ModuleReplica, ranks: int) -> None:
    """Warns if DistributedDataParallel averages over more ranks than the worker has.

    A framework may wrap the model after DiLoCo has, and a module does not know what wraps it. So
    this looks through the process's objects, and is for the first step only.
    """
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > ranks):
        return
    own = set(map(id, replica.parameters.values()))
    for each in gc.get_objects():
        if (
            issubclass(type(each), torch.nn.parallel.DistributedDataParallel)
            and hasattr(each, "reducer")  # which one that failed to construct lacks
            and each.process_group.size() > ranks
            and not own.isdisjoint(map(id, each.parameters()))
        ):
            warn(
                "DiLoCo's model is also under DistributedDataParallel, which averages the "
                f"gradients of {each.process_group.size()} ranks at every step, so sync_every "
                "saves no traffic between them; make those ranks one worker with process_group=, "
                "or with the DiLoCoCallback of gradpool.huggingface or gradpool.lightning"
            )
            return
