"""The command `python -m benchmarks`: chooses rows, measures them and writes the report."""

import fnmatch
import signal
import sys
import time
from pathlib import Path

import click

from .compute import flower, kernels, rules, staging, wire
from .groups import all_reduce, distant, elastic, training
from .harness import report, tables
from .harness.measuring import run_rows
from .harness.processes import ROOT
from .harness.rows import Row
from .network import diloco, duplex, encryption, lora, overlap, syncs
from .serving import bucket, growth, journal, load, memory, server, sparse

_GROUPS = (
    kernels,
    rules,
    flower,
    server,
    sparse,
    all_reduce,
    training,
    staging,
    overlap,
    distant,
    elastic,
    diloco,
    syncs,
    load,
    journal,
    bucket,
    memory,
    duplex,
    encryption,
    growth,
    wire,
    lora,
)
ROWS = [row for group in _GROUPS for row in group.ROWS]


@click.command()
@click.option(
    "--only",
    multiple=True,
    metavar="NAME",
    help="A group (server), a row (server/4kb) or a pattern (*/4kb*). May be repeated.",
)
@click.option("--list", "list_rows", is_flag=True, help="Name the rows instead of running them.")
@click.option("--peers/--no-peers", default=True, help="Without peers, results are still checked.")
@click.option(
    "--repeats",
    type=click.IntRange(min=1),
    default=3,
    show_default=True,
    help="How often the contestants of a timed row take turns.",
)
@click.option(
    "--scale",
    type=click.FloatRange(0, 1, min_open=True),
    default=1.0,
    help="Shrink sizes and steps, to try the harness itself.",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default=ROOT / "build" / "benchmarks",
    help="The folder for results.json, .md and .png; build/benchmarks by default.",
)
@click.option("--docs", is_flag=True, help="Measure the manual's rows, and write them there.")
@click.option("--reuse", is_flag=True, help="Take the results in --out instead of measuring.")
@click.option(
    "--against",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The --out folder of an earlier run, to compare with row by row.",
)
def main(
    only: tuple[str, ...],
    list_rows: bool,
    peers: bool,
    repeats: int,
    scale: float,
    out: Path,
    docs: bool,
    reuse: bool,
    against: Path | None,
) -> None:
    """Measure gradpool beside its peers.

    Exits with 1 if a contestant fails or its result is wrong. A missed target is only reported.
    """
    rows = _select(tables.SELECTION if docs else only)
    if list_rows:
        for row in rows:
            click.echo(f"{row.name:36}{row.title}")
        return
    if docs and (only or not peers or scale != 1):
        raise click.UsageError("--docs chooses its own rows: no --only, --no-peers or --scale")
    for folder in (out if reuse else None, against):
        if folder and not (folder / "results.json").exists():
            raise click.UsageError(f"{folder} holds no results")
    earlier = report.load(against) if against else None  # now, since it may be --out itself

    run = report.load(out) if reuse else _measure(rows, scale, peers, repeats, out)
    report.save(run, out)
    click.echo(f"{report.markdown(run)}\nWritten to {out}")
    if earlier:
        click.echo(f"\n{tables.changes(earlier.results, run.results)}")
    if failed := [result.name for result in run.results if result.verdict == "FAILED"]:
        raise click.ClickException(f"these rows FAILED: {', '.join(failed)}")
    if docs:
        if run.scale != 1 or set(tables.SELECTION) - {result.name for result in run.results}:
            raise click.UsageError(f"--docs needs the manual's rows at full size; {out} lacks some")
        report.publish(run, ROOT)


def _select(patterns: tuple[str, ...]) -> list[Row]:
    names, chosen = [row.name for row in ROWS], set()
    for pattern in patterns or ("*",):
        found = fnmatch.filter(names, pattern) + fnmatch.filter(names, f"{pattern}/*")
        if not found:
            raise click.BadParameter(f"{pattern!r} is no row or group; see --list")
        chosen.update(found)
    return [row for row in ROWS if row.name in chosen]


def _measure(rows: list[Row], scale: float, peers: bool, repeats: int, out: Path) -> report.Run:
    """Saves the figures after each row, so that a run that is cut short keeps what it has."""
    results, start = [], time.monotonic()
    for result in run_rows(rows, scale=scale, peers=peers, repeats=repeats):
        results.append(result)
        report.save_figures(report.describe(results, repeats, scale), out)
        summary = " | ".join(cell.replace("**", "") for cell in tables.cells(result)[1:] if cell)
        click.echo(f"[{time.monotonic() - start:3.0f} s] {result.name}: {summary}", err=True)
        for measurement in (result.gradpool, *result.peers, *filter(None, [result.floor])):
            if measurement.error:
                click.echo(f"{measurement.name}: {measurement.error}", err=True)
    return report.describe(results, repeats, scale)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwind, so that the running jobs are ended
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    main()
