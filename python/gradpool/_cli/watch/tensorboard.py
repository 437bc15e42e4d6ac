"""The page's series as TensorBoard's events."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import get_args

from ..._base.extras import needs
from ..._base.stopwatch import KINDS
from ..._base.wording import printable
from ..._protocol.history import Attendance, JobSample

with needs("watch", "gradpool watch --tensorboard"):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter


class EventLog:
    """One file of scalars. TensorBoard groups tags by their first part, which names the series."""

    def __init__(self, folder: str) -> None:
        self._writer = EventFileWriter(folder)

    def write(self, shard: int, samples: list[JobSample]) -> None:
        """Every shard has the same workers, so those are taken from the first."""
        for sample in samples:
            seconds, job = sample.end - sample.start, f"shard {shard}" if shard else "job"
            rates = {"rounds": sample.rounds, "bytes_in": sample.received, "bytes_out": sample.sent}
            scalars = {f"{job}/{name}_per_second": n / seconds for name, n in rates.items()}
            if sample.storage is not None:
                if sample.storage.saved_version is not None:
                    scalars[f"{job}/saved_version"] = sample.storage.saved_version
                scalars[f"{job}/standby"] = sample.storage.standby is not None
            if not shard:
                counts = Counter(sample.states.values())
                scalars |= {f"workers/{state}": counts[state] for state in get_args(Attendance)}
                self._write_workers(sample)
            self._add(sample.end, sample.version, scalars)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _write_workers(self, sample: JobSample) -> None:
        for worker, news in sample.news.items():
            series = {name: math.nan if x is None else x for name, x in news.report.items()}
            if total := sum(news.spent):
                shares = zip(KINDS, news.spent, strict=True)
                series |= {f"{kind}_share": seconds / total for kind, seconds in shares}
            self._add(news.at, news.steps, {f"{name}/{worker}": x for name, x in series.items()})

    def _add(self, at: float, step: int, scalars: Mapping[str, float]) -> None:
        values = [Summary.Value(tag=printable(tag), simple_value=x) for tag, x in scalars.items()]
        self._writer.add_event(Event(wall_time=at, step=step, summary=Summary(value=values)))
