"""A server's stats, drawn for a terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box, filesize
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from ..._base.wording import listed, printable
from ..._protocol.stats import ParameterServerStats, StorageStats, TransferStats, WorkerStats
from .status_elastic import elastic_tables
from .status_progress import progress_table

_STYLES = {"connected": "green", "disconnected": "yellow", "left": "dim", "lost": "bold red"}
_MOST_ROWS = 32
_MOST_REASONS = 3
_MOST_TRANSFERS = 6
_OTHER_LINES = 20  # what a screen shows besides the workers' rows
_TABLE_LINES = 4  # a table's heading and margins


def show(address: str, readings: Iterable[ParameterServerStats | str], *, live: bool) -> None:
    """Prints each reading, or the reason for its absence. If `live`, each replaces the last."""
    console = Console(markup=False, highlight=False, emoji=False)
    if live and console.is_interactive:
        with Live(console=console, screen=True, auto_refresh=False) as screen:
            for reading in readings:
                rows = console.height - _OTHER_LINES
                if not isinstance(reading, str) and (
                    reading.elastic or _any_progress(reading.workers)
                ):
                    rows = (rows - _TABLE_LINES) // 2  # each worker is in two tables
                screen.update(_page(address, reading, max(rows, 1)), refresh=True)
    else:
        for reading in readings:
            console.print(_page(address, reading, _MOST_ROWS))


def _page(address: str, reading: ParameterServerStats | str, rows: int) -> Group:
    title = Text(printable(address), "bold")
    if isinstance(reading, str):
        return Group(title, Text(reading, "red"))
    if reading.elastic is not None and not reading.num_parameters:  # so there is nothing else
        return Group(title, *elastic_tables(reading.elastic, rows))
    elastic = elastic_tables(reading.elastic, rows) if reading.elastic else []
    workers = _workers(reading, rows) if reading.workers else []
    return Group(
        title,
        _summary(reading),
        *workers,
        *_transfers(reading.transfers),
        *_refusals(reading.workers),
        *elastic,
    )


def _summary(stats: ParameterServerStats) -> Table:
    tensors, norm = stats.num_parameters, stats.last_gradient_norm
    waiting = f", waiting for {listed(stats.waiting_for)}" if stats.waiting_for else ""
    received, sent = map(filesize.decimal, (stats.bytes_received, stats.bytes_sent))
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    for row in (
        ("version", f"{stats.current_version:,} ({stats.rounds_per_second:,.1f} rounds/s)"),
        ("tensors", f"{tensors:,}" if tensors else "none: not initialised"),
        ("open round", f"{stats.pending_updates:,} pending{waiting}"),
        ("workers", f"{stats.active_workers:,} connected"),
        ("contributions", f"{stats.total_pushes:,} accepted, {stats.rejected_updates:,} refused"),
        ("traffic", f"{received} in, {sent} out, {stats.total_pulls:,} pulled"),
        ("memory", filesize.decimal(round(stats.memory_usage_mb * 2**20))),
        ("gradient norm", "-" if norm is None else f"{norm:.4g}"),
        *([("kept", _kept(stats.storage))] if stats.storage else []),
        ("settings", _settings(stats.settings) or "-"),
    ):
        table.add_row(*row)
    return table


def _kept(storage: StorageStats) -> str:
    if storage.standing_by:
        return "by another server; this one is its standby"
    parts = ["with a journal" if storage.journal else "without a journal"]
    if storage.seconds_since_save is not None:
        parts.append(
            f"version {storage.saved_version:,} saved {storage.seconds_since_save:,.0f} s ago"
        )
    if storage.standby is not None:
        parts.append(f"a standby at {printable(storage.standby)}")
    return ", ".join(parts)


def _settings(settings: Mapping[str, Any]) -> str:
    """Those that are set, with nested ones spelt as `staleness.limit`."""
    shown = []
    for name, value in settings.items():
        if isinstance(value, Mapping):
            shown += [f"{name}.{key}={each}" for key, each in value.items() if each is not None]
        elif value is not None:
            shown.append(f"{name}={value}")
    return printable(" ".join(shown))


def _transfers(transfers: Sequence[TransferStats]) -> list[Text]:
    """The oldest of the large payloads in transit."""
    lines = []
    for each in transfers[:_MOST_TRANSFERS]:
        way = "upload from" if each.direction == "upload" else "download to"
        who = "a client" if each.worker_id is None else f"worker {each.worker_id}"
        done, total = map(filesize.decimal, (each.bytes_done, each.bytes_total))
        cuts = f", cuts: {each.cuts:,}" if each.cuts else ""
        text = f"{way} {who}: {done} of {total} in {each.seconds:,.0f} s, {each.state}{cuts}"
        lines.append(Text(text, "" if each.state == "moving" else "yellow"))
    if hidden := len(transfers) - len(lines):
        lines.append(Text(f"and {hidden:,} more transfers; --json lists them"))
    return lines


def _refusals(workers: Sequence[WorkerStats]) -> list[Text]:
    """Why some workers' latest contributions were refused."""
    failing = sorted((each for each in workers if each.last_refusal), key=lambda w: -w.refused)
    return [
        Text(
            f"worker {each.worker_id} was last refused: {printable(str(each.last_refusal))}", "red"
        )
        for each in failing[:_MOST_REASONS]
    ]


def _workers(stats: ParameterServerStats, rows: int) -> list[Table]:
    awaited = set(stats.waiting_for)
    shown = _most_telling(stats.workers, awaited, rows)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, caption_justify="left")
    for heading in ("worker", "state", "contributions", "last one", "staleness", "round"):
        table.add_column(heading, justify="left" if heading in ("state", "round") else "right")
    for worker in shown:
        table.add_row(
            str(worker.worker_id),
            Text(worker.state, _STYLES[worker.state]),
            f"{worker.updates:,}" + (f" ({worker.refused:,} refused)" if worker.refused else ""),
            _ago(worker.seconds_since_update),
            "-" if worker.last_staleness is None else str(worker.last_staleness),
            "awaited" if worker.worker_id in awaited else "",
        )
    if hidden := len(stats.workers) - len(shown):
        table.caption = f"and {hidden:,} more; --json lists them"
    if not _any_progress(shown):
        return [table]
    return [table, progress_table("worker", {each.worker_id: each for each in shown})]


def _any_progress(workers: Sequence[WorkerStats]) -> bool:
    return any(worker.host is not None for worker in workers)


def _most_telling(workers: Sequence[WorkerStats], awaited: set[int], n: int) -> list[WorkerStats]:
    """When not all fit, the lost, the refused and the awaited are kept, in order of id."""

    def urgency(worker: WorkerStats) -> tuple[bool, ...]:
        return (
            worker.state != "lost",
            worker.last_refusal is None,
            worker.worker_id not in awaited,
            worker.state != "connected",
        )

    return sorted(sorted(workers, key=urgency)[:n], key=lambda worker: worker.worker_id)


def _ago(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    for unit, length in (("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit} ago"
    return f"{seconds:.1f} s ago"
