"""A server's stats for Prometheus, read at each scrape, so that steps pay nothing for them.

The number of series is bounded: only connected DiLoCo workers have series of their own.
"""

import collections
import contextlib
import logging
import math
import socket
import threading
import typing
from collections.abc import Callable, Iterator
from typing import Any

from ..._base.extras import needs
from ..._protocol.stats import ParameterServerStats, WorkerStats
from ..._transport import Address

with needs("metrics", "gradpool serve --metrics"):
    import prometheus_client
    from prometheus_client import core, registry

_log = logging.getLogger("gradpool.server")

_CONNECTIONS = 16
_CONNECTION_SECONDS = 10.0  # of silence; Prometheus' own default limit for a scrape
_MOST_WORKERS = 256  # with series of their own
_STALENESS_BOUNDS = (0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 1024, math.inf)
_STATES = typing.get_args(typing.get_type_hints(WorkerStats)["state"])


@contextlib.contextmanager
def exported(stats: Callable[[], ParameterServerStats], address: Address) -> Iterator[Address]:
    """Answers scrapes at `address`, and gives it back with the port that was chosen."""
    # A scrape with `name[]=` finds only the names that a collector gave as it was registered.
    collectors = registry.CollectorRegistry(auto_describe=True)
    collectors.register(_Collector(stats))
    prometheus_client.ProcessCollector(registry=collectors)
    try:
        ip = address.resolve()[0][1][0]  # the first, as the server takes, for a name with several
        http, _ = prometheus_client.start_http_server(address.port, ip, collectors)
    except OSError as error:
        raise OSError(error.errno, f"cannot serve metrics on {address}: {error.strerror}") from None
    with http:
        _limit_connections(http)
        try:
            yield Address(address.host, http.server_port)
        finally:
            http.shutdown()


def _limit_connections(http: Any) -> None:
    """Sets a `socketserver`'s hooks to cut idle connections, and the oldest of too many.

    Anyone who reaches the port can connect, and each connection costs a thread and a descriptor of
    the training server.
    """
    lock, held = threading.Lock(), collections.deque[socket.socket]()  # oldest first

    def admit(connection: socket.socket, origin: object) -> bool:
        connection.settimeout(_CONNECTION_SECONDS)
        with lock:
            held.append(connection)
            if len(held) > _CONNECTIONS:
                with contextlib.suppress(OSError):
                    held.popleft().shutdown(socket.SHUT_RDWR)  # its thread then closes it
        return True

    def close(connection: socket.socket) -> None:
        with lock, connection, contextlib.suppress(ValueError):
            held.remove(connection)

    http.verify_request, http.close_request = admit, close
    http.handle_error = lambda *_: _log.debug("a scrape of the metrics failed", exc_info=True)
    http.socket.listen(128)  # so that a burst of connections does not make a scrape retry


def _reports(workers: list[WorkerStats]) -> Iterator[core.Metric]:
    """What the connected DiLoCo workers said with their last pushes."""
    steps = core.GaugeMetricFamily(
        "gradpool_worker_steps",
        "Of a connected DiLoCo worker, at its last push.",
        labels=["worker"],
    )
    reports = core.GaugeMetricFamily(
        "gradpool_worker_report", "As given to DiLoCo.step().", labels=["worker", "name"]
    )
    syncing = [w for w in workers if w.steps is not None and w.state == "connected"]
    for worker in syncing[:_MOST_WORKERS]:
        steps.add_metric([str(worker.worker_id)], worker.steps or 0)
        for name, value in worker.report.items():
            reports.add_metric([str(worker.worker_id), name], math.nan if value is None else value)
    return iter([steps, reports])


class _Collector(registry.Collector):
    """Turns one reading of the stats into metrics."""

    def __init__(self, stats: Callable[[], ParameterServerStats]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[core.Metric]:
        stats = self._stats()
        refused = sum(w.last_refusal is not None and w.state != "left" for w in stats.workers)
        norm = math.nan if stats.last_gradient_norm is None else stats.last_gradient_norm
        for name, text, value in (
            ("version", "Rounds closed.", stats.current_version),
            ("tensors", "Tensors in the model.", stats.num_parameters),
            ("active_workers", "Worker ids connected now.", stats.active_workers),
            ("pending_updates", "Contributions in the open round.", stats.pending_updates),
            ("awaited_workers", "Workers that the open round lacks.", len(stats.waiting_for)),
            ("refused_workers", "Workers whose latest contribution was refused.", refused),
            (
                "memory_bytes",
                "Versions, optimizer state and staging.",
                stats.memory_usage_mb * 2**20,
            ),
            ("gradient_norm", "Of the last step, before clipping; NaN before one.", norm),
        ):
            yield core.GaugeMetricFamily(f"gradpool_{name}", text, value)
        for name, text, value in (
            ("pushes", "Accepted contributions.", stats.total_pushes),
            (
                "rejected_updates",
                "Refused pushes, and refusals by role.",
                stats.rejected_updates,
            ),
            ("pulls", "Pulls and snapshots served.", stats.total_pulls),
            ("received_bytes", "From clients, by any transport.", stats.bytes_received),
            ("sent_bytes", "To clients, by any transport.", stats.bytes_sent),
        ):
            yield core.CounterMetricFamily(f"gradpool_{name}", text, value)

        workers = core.GaugeMetricFamily(
            "gradpool_workers", "Among the 4,096 ids seen last.", labels=["state"]
        )
        for state in _STATES:
            workers.add_metric([state], sum(worker.state == state for worker in stats.workers))
        yield workers
        yield from _reports(stats.workers)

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
            sum_value=stats.staleness_sum,
        )
