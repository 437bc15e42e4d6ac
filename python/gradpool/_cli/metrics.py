"""A server's stats for Prometheus, read at each scrape, so that steps pay nothing for them.

No label holds a worker id or a tensor's name, so the number of series is fixed.
"""

import contextlib
import math
import typing
from collections.abc import Callable, Iterator

from .._base.extras import needs
from .._protocol.stats import ParameterServerStats, WorkerStats
from .._transport import Address

with needs("metrics", "gradpool serve --metrics"):
    import prometheus_client
    from prometheus_client import core, registry

_STALENESS_BOUNDS = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, math.inf)
_STATES = typing.get_args(typing.get_type_hints(WorkerStats)["state"])


@contextlib.contextmanager
def exported(stats: Callable[[], ParameterServerStats], address: Address) -> Iterator[Address]:
    """Answers scrapes at `address`, and gives it back with the port that was chosen."""
    collectors = registry.CollectorRegistry()
    collectors.register(_Collector(stats))
    prometheus_client.ProcessCollector(registry=collectors)
    try:
        _, target = address.resolve()[0]  # as the server does, for names with several addresses
        http, _ = prometheus_client.start_http_server(address.port, target[0], collectors)
    except OSError as error:
        raise OSError(error.errno, f"cannot serve metrics on {address}: {error.strerror}") from None
    with http:
        try:
            yield Address(address.host, http.server_port)
        finally:
            http.shutdown()


class _Collector(registry.Collector):
    def __init__(self, stats: Callable[[], ParameterServerStats]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[core.Metric]:
        stats = self._stats()
        norm = math.nan if stats.last_gradient_norm is None else stats.last_gradient_norm
        for name, text, value in (
            ("version", "Rounds closed.", stats.current_version),
            ("tensors", "Tensors in the model.", stats.num_parameters),
            ("active_workers", "Worker ids connected now.", stats.active_workers),
            ("pending_updates", "Contributions in the open round.", stats.pending_updates),
            ("awaited_workers", "Workers that the open round lacks.", len(stats.waiting_for)),
            ("memory_bytes", "Versions, state and staging.", stats.memory_usage_mb * 2**20),
            ("gradient_norm", "Of the last step, before clipping.", norm),
        ):
            yield core.GaugeMetricFamily(f"gradpool_{name}", text, value)
        for name, text, value in (
            ("pushes", "Accepted contributions.", stats.total_pushes),
            ("rejected_updates", "Refused contributions.", stats.rejected_updates),
            ("pulls", "Pulls and snapshots served.", stats.total_pulls),
            ("received_bytes", "From clients, by any transport.", stats.bytes_received),
            ("sent_bytes", "To clients, by any transport.", stats.bytes_sent),
        ):
            yield core.CounterMetricFamily(f"gradpool_{name}", text, value)

        workers = core.GaugeMetricFamily("gradpool_workers", "Workers seen.", labels=["state"])
        for state in _STATES:
            workers.add_metric([state], sum(worker.state == state for worker in stats.workers))
        yield workers

        counts = stats.staleness_histogram.items()
        yield core.HistogramMetricFamily(
            "gradpool_staleness",
            "Versions by which accepted contributions were late.",
            buckets=[
                (
                    "+Inf" if bound == math.inf else f"{bound:.1f}",
                    sum(n for late, n in counts if late <= bound),
                )
                for bound in _STALENESS_BOUNDS
            ],
            sum_value=sum(late * n for late, n in counts),
        )
