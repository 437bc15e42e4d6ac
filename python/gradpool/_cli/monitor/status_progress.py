"""What workers and ranks say of themselves, drawn for a terminal."""

from collections.abc import Mapping

from rich import box
from rich.table import Table

from ..._base.stopwatch import KINDS
from ..._base.wording import printable
from ..._protocol.stats import ElasticMember, WorkerStats


def progress_table(heading: str, rows: Mapping[int, WorkerStats | ElasticMember]) -> Table:
    """In one table with the rest, numbers would be cut. The first column has that `heading`."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=0)
    for each in (heading, *KINDS, "steps"):
        table.add_column(each, justify="right", no_wrap=True)
    for each in ("host", "report"):
        table.add_column(each, overflow="fold")
    for number, row in rows.items():
        total = sum(row.timings.values())
        shares = (f"{row.timings.get(kind, 0) / total:.0%}" if total else "-" for kind in KINDS)
        report = " ".join(
            f"{name}={'non-finite' if value is None else format(value, '.4g')}"
            for name, value in row.report.items()
        )
        steps = "-" if row.steps is None else f"{row.steps:,}"
        table.add_row(str(number), *shares, steps, printable(row.host or "-"), printable(report))
    return table
