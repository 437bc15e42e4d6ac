"""The ranks of a torch.distributed group as one worker."""

import contextlib
import gc
import threading
from collections.abc import Iterator

import msgspec
import torch
import torch.distributed as dist

from ..._base.wording import quoted
from ..._protocol.messages import Failure
from .._model.module import ModuleTensors

_HEARTBEAT_SECONDS = 0.5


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

    def __init__(self, group: dist.ProcessGroup, replica: ModuleTensors) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "process_group must be a torch.distributed group that this rank is in, such as "
                f"torch.distributed.group.WORLD, not {quoted(group)}"
            )
        self.rank, self.is_first = group.rank(), group.rank() == 0
        self.size = group.size()
        self._group = group
        self._source = dist.get_global_rank(group, 0)
        self._replica = replica
        self._device = replica.tensor(0).device

    def total(self, value: float) -> float:
        tensor = torch.tensor([value], dtype=torch.float64, device=self._device)
        dist.all_reduce(tensor, group=self._group)
        return float(tensor)

    @contextlib.contextmanager
    def heartbeats(self) -> Iterator[None]:
        """For the first rank, while the others wait in `hand_on`.

        torch ends a collective after the group's timeout, which a sync may well outlast.
        """
        done = threading.Event()

        def beat() -> None:
            with contextlib.suppress(RuntimeError):  # which `hand_on` will meet too
                while not done.wait(_HEARTBEAT_SECONDS):
                    self._broadcast(torch.tensor([0], device=self._device))

        thread = threading.Thread(target=beat, name="gradpool-heartbeat", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
        thread.join()  # not after an interrupt, when the others may be gone

    def hand_on(self, outcome: Outcome) -> Outcome:
        """Returns the first rank's outcome, and copies the tensors that it has written."""
        message = torch.frombuffer(bytearray(msgspec.msgpack.encode(outcome)), dtype=torch.uint8)
        size = torch.tensor([len(message)], device=self._device)
        self._broadcast(size)
        while not size:  # a heartbeat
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


def wider_ddp_group(replica: ModuleTensors, ranks: int) -> "dist.ProcessGroup | None":
    """The group over which DistributedDataParallel averages the model, if it has more ranks.

    A module does not know what wraps it, so this looks through the process's objects.
    """
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > ranks):
        return None
    own = set(map(id, replica.parameters.values()))
    for each in gc.get_objects():
        if (
            issubclass(type(each), torch.nn.parallel.DistributedDataParallel)
            and hasattr(each, "reducer")  # which one that failed to construct lacks
            and each.process_group.size() > ranks
            and not own.isdisjoint(map(id, each.parameters()))
        ):
            group: dist.ProcessGroup = each.process_group
            return group
    return None


def without_ddp(model: torch.nn.Module) -> torch.nn.Module:
    """The module whose tensors have the names that a lone worker's have."""
    inner = getattr(model, "_orig_mod", model)  # of torch.compile
    if isinstance(inner, torch.nn.parallel.DistributedDataParallel):
        module: torch.nn.Module = inner.module
        return module
    return model
