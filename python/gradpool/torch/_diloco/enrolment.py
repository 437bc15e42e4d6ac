"""How a worker shows that it belongs to the server's job, and not to another of the same shapes."""

import zlib
from collections.abc import Mapping

import numpy as np
import torch

from ..._base import checks
from ..._client.core import ClientCore
from ..._client.remote_model import RemoteModel
from ..._protocol.messages import (
    Claimed,
    ClaimId,
    Digests,
    Enrol,
    Enrolled,
    GetJobStatus,
    JobStatus,
)
from ..._transport import Deadline
from ...errors import NotInitializedError
from .._model.module import ModuleTensors


class Enrolment:
    """The job's name, and digests of the parameters that no training will change.

    Attributes:
        began: The digests of the parameters that the job began with, as far as its server knows.
        arrival: The job's status as this worker took its id, if its own client asked for that.
    """

    def __init__(self, replica: ModuleTensors, job: object) -> None:
        self.began: Digests = {}
        self.arrival: JobStatus | None = None
        self._replica = replica
        self._name = checks.job_name(job)
        self._base = _digests(replica.inventory.left_out)
        self._run = b""  # of the server, when it last enrolled this worker

    def apply(self, core: ClientCore) -> None:
        """Raises, with nothing changed on the server, if this worker does not fit the job."""
        shared, presumed = self._replica.inventory.parameters, {}
        try:
            RemoteModel(core).attach(self._replica.layout)
        except NotInitializedError:  # so the server cannot yet say what the job begins with
            presumed = _digests(shared)
        frozen = _digests({name: p for name, p in shared.items() if not p.requires_grad})
        self.began = presumed | core.ask(Enrol(self._name, self._base, frozen), Enrolled).began
        self._run = core.run

    def declare_start(self, core: ClientCore) -> None:
        """Says that the job begins with the parameters that the module has now."""
        began = _digests(self._replica.inventory.parameters)
        self.began = core.ask(Enrol(self._name, self._base, began=began), Enrolled).began

    def renew(self, core: ClientCore, claimed_id: bool) -> None:
        """Enrols again if the server has restarted, and so may have forgotten the job.

        An id that the server chose, it may since have given to a newcomer.
        """
        if core.run != self._run or core.settings.has_no_quorum:
            core.ask(Enrol(self._name, self._base), Enrolled)
            if claimed_id and job_status(core).id_taken:
                core.rename(core.ask(ClaimId(), Claimed).node)
            self._run = core.run


def job_status(core: ClientCore, scope: Deadline | None = None) -> JobStatus:
    return core.ask(GetJobStatus(), JobStatus, scope)


def _digests(parameters: Mapping[str, torch.Tensor]) -> Digests:
    """Leaves out those whose values are not here, as under accelerate's offloading."""
    return {name: _digest(p) for name, p in parameters.items() if not p.is_meta}


def _digest(tensor: torch.Tensor, so_far: int = 0) -> int:
    if hasattr(tensor, "__tensor_flatten__"):  # a subclass such as a quantised one, made of others
        for part in tensor.__tensor_flatten__()[0]:
            so_far = _digest(getattr(tensor, part), so_far)
        return so_far
    dense = tensor.detach().to_dense().cpu().resolve_conj().contiguous()
    # Not by numpy(), after which torch would refuse to resize the storage.
    return zlib.crc32(np.from_dlpack(dense.reshape(-1).view(torch.uint8)).data, so_far)
