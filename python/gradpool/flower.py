"""Flower's FedAvg, with the arithmetic of each round done by a `gp.ParameterServer`."""

import dataclasses
import io
import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from . import optim
from ._base import checks
from ._base.extras import needs
from ._base.wording import printable, quoted
from ._server import cohort
from ._server.parameter_server import ParameterServer, coordinator_of
from ._tensors import arrays as tensors
from ._update.optimizers import Optimizer, OptimizerMap

with needs("flower", "gradpool.flower"):
    from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord
    from flwr.serverapp import Grid
    from flwr.serverapp.strategy import FedAvg

__all__ = ["Strategy"]

_log = logging.getLogger("gradpool.flower")


class Strategy(FedAvg):  # type: ignore[misc]  # Flower is not installed where mypy runs
    """Flower's `FedAvg`, whose `aggregate_train` is one round of `server`.

    The server's rule and optimizer decide what a round does, and Flower decides who is in it,
    whatever the server's quorum. The server numbers each round's replies from 0. It leaves out a
    reply that does not fit the model or is not finite, and skips a round that has fewer than
    `min_updates_per_round`.

    The results are Flower's own, to within rounding: integer arrays are averaged as float64, and
    `gp.optim.Adam` takes FedAdam's bias correction. But no optimizer steps the server's buffers,
    such as BatchNorm's statistics.

    Args:
        server: If it has no model, it takes Flower's `initial_arrays`.
        fedavg_options: Those of `FedAvg`, such as `fraction_train`.
    """

    def __init__(self, server: ParameterServer, **fedavg_options: Any) -> None:
        if not isinstance(server, ParameterServer):
            raise TypeError(f"server must be a gp.ParameterServer, not {type(server).__name__}")
        super().__init__(**fedavg_options)
        self.server = server
        self._coordinator = coordinator_of(server)
        self._resumes = server.current_round() > 0  # until Flower has been seen to have that model
        self._earlier_steps = cohort.steps_taken(self._coordinator)

    def arrays(self) -> ArrayRecord:
        """The server's model. After `ParameterServer.load`, pass it as `initial_arrays`."""
        return ArrayRecord(
            {name: _serialised(each) for name, each in self.server.snapshot().items()}
        )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """As `FedAvg`'s. The server's next step will be from `arrays`."""
        if self._coordinator.state.model is None:
            self.server.initialize(self._read(arrays))
        elif self._resumes or self._has_optimizer:
            self._step_from(self._read(arrays))
        messages: Iterable[Message] = super().configure_train(server_round, arrays, config, grid)
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Closes one round of the server with the replies' arrays, and returns its model."""
        valid, _ = self._check_and_log_replies(replies, is_train=True)
        valid.sort(key=lambda reply: reply.metadata.src_node_id)  # so their order changes no bit
        updates, contents, refusals = [], [], []
        for reply in valid:
            try:
                updates.append(self._update_in(reply))
                contents.append(reply.content)
            except (ValueError, TypeError) as error:
                _log.warning("left out a reply to round %d: %s", server_round, error)
                self._coordinator.count_refusal(None, error)
                refusals.append(error)
        if refusals and not updates:
            raise refusals[0]
        if len(updates) < (self._coordinator.settings.min_updates_per_round or 1):
            _log.warning("skipped round %d, which has %d replies", server_round, len(updates))
            return None, None
        metrics = self.train_metrics_aggr_fn(contents, self.weighted_by_key)
        cohort.close_round(self._coordinator, updates, self._optimizers(server_round))
        return self.arrays(), metrics

    def _update_in(self, reply: Message) -> cohort.Update:
        [arrays] = reply.content.array_records.values()
        [metrics] = reply.content.metric_records.values()
        model, settings = self._read(arrays), self._coordinator.settings
        if self._coordinator.state.model is None and not self._has_optimizer:
            self.server.initialize(model)  # only its shapes matter
        layout, sender = self._coordinator.initialized().layout, reply.metadata.src_node_id
        values = layout.read(model, label := f"array {{}} from node {sender}")
        if settings.check_finite and (index := values.first_refused()) is not None:
            raise layout.non_finite(index, label)
        name = f"{quoted(self.weighted_by_key)} from node {sender}"
        return cohort.Update(values, checks.number(name, metrics[self.weighted_by_key]))

    @property
    def _has_optimizer(self) -> bool:
        settings = self._coordinator.settings
        return settings.optimizer is not None or settings.averaging.optimizer is not None

    def _read(self, record: ArrayRecord) -> dict[str, tensors.Array]:
        """The arrays by name. Integers become float64, unless the server has them as integers."""
        served = self._coordinator.state.model
        specs = () if served is None else served.layout.specs
        integers = {spec.name for spec in specs if spec.dtype not in tensors.FLOATS}
        model = {name: _view(name, array) for name, array in record.items()}
        for name, array in model.items():
            if array.dtype.kind in "biu" and name not in integers:
                model[name] = array.astype(np.float64)
        return model

    def _step_from(self, model: Mapping[str, tensors.Array]) -> None:
        """Flower's model differs from the server's if a wrapper has changed it, as with noise."""
        values = self._coordinator.initialized().layout.read(model, "Flower's array {}")
        if not tensors.same_bits(values.arrays(), self.server.get_global_parameters()):
            if self._resumes:
                raise ValueError(
                    f"the server is at version {self.server.current_round()}, and Flower began "
                    "with another model; pass initial_arrays=strategy.arrays(), or a new server"
                )
            cohort.replace_model(self._coordinator, values)
        self._resumes = False

    def _optimizers(self, server_round: int) -> OptimizerMap | None:
        """The server's, with each Adam set to take FedAdam's step."""
        if (own := self._coordinator.settings.optimizer) is None:
            return None
        counts = cohort.steps_taken(self._coordinator) + 1, self._earlier_steps + server_round
        layout = self._coordinator.initialized().layout
        if isinstance(own, Mapping):
            return OptimizerMap.of({k: _as_flowers(v, *counts) for k, v in own.items()}, layout)
        return OptimizerMap.of(_as_flowers(own, *counts), layout)


def _as_flowers(optimizer: Optimizer, step: int, server_round: int) -> Optimizer:
    """An optimizer whose `step`th step is the one that Flower takes in that round.

    FedAdam corrects the bias as of the following round, and adds eps before that, not after.
    """
    if not isinstance(optimizer, optim.Adam):
        return optimizer
    beta1, beta2 = optimizer.betas

    def correction(count: int) -> float:
        return math.sqrt(1 - beta2**count) / (1 - beta1**count)

    lr = optimizer.lr * correction(server_round + 1) / correction(step)
    return dataclasses.replace(optimizer, lr=lr, eps=optimizer.eps / math.sqrt(1 - beta2**step))


def _view(name: str, array: Array) -> tensors.Array:
    """`array.numpy()` without its copy, which would take longer than the whole round."""
    file = io.BytesIO(array.data)
    try:
        if np.lib.format.read_magic(file) != (1, 0):
            raise ValueError("it is not in NumPy's format 1.0")
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
        flat = np.frombuffer(array.data, dtype, offset=file.tell())
        return flat.reshape(shape, order="F" if fortran else "C")
    except Exception as error:  # NumPy's parser of headers has many
        raise ValueError(f"cannot read array {quoted(name)}: {printable(str(error))}") from None


def _serialised(array: tensors.Array) -> Array:
    """`Array(array)` in one copy, where that makes three."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    data = b"".join([header.getvalue(), array.reshape(-1).view(np.uint8).data])
    return Array(str(array.dtype), array.shape, "numpy.ndarray", data)
