"""Results as Markdown tables."""

import math
from collections.abc import Iterable, Sequence

from .results import Measurement, Result, best
from .rows import GRADPOOL

# The rows that the README shows. It shows every loss to a peer other than gradpool too.
HEADLINES = (
    "server/100mb",
    "server/100mb-zero-copy",
    "server/4kb",
    "server/1000-tensors",
    "all-reduce/100mb-gloo",
    "all-reduce/100mb-mpi",
    "all-reduce/4kb-gloo",
    "all-reduce/4kb-mpi",
    "training/step",
    "training/backend",
    "kernels/average",
    "rules/median",
    "sparse/step",
    "links/step-tuned",
    "links/step-defaults",
    "links/server-step",
    "links/diloco",
    "lora/traffic",
    "elastic/pause",
    "elastic/batches-lost",
)
_PREFIXES = {-2: "µ", -1: "m", 0: "", 1: "K", 2: "M", 3: "G"}


def every_row(results: Iterable[Result]) -> str:
    header = ["row", "gradpool", "peer", "ratio (spread)", "worst size", "target", "result"]
    return _table(header, map(cells, results))


def headlines(results: Iterable[Result]) -> str:
    lines = []
    for result in results:
        peer = best(result.peers)
        lost = peer and _is_loss(result.kind, result.ratio) and GRADPOOL not in peer.name
        if result.name in HEADLINES or lost:
            ours = _measurement(result.gradpool, result.unit)
            theirs = f"{peer.name}: {_measurement(peer, result.unit)}" if peer else ""
            ratio = _ratio(result.kind, result.ratio) if result.kind != "limit" else ""
            worst = _ratio(result.kind, result.sizes[0].ratio) if result.sizes else ""
            lines.append([result.title, ours, theirs, ratio, worst])
    return _table(["work", "gradpool", "peer", "ratio", "at the worst size"], lines)


def cells(result: Result) -> list[str]:
    ours = _measurement(result.gradpool, result.unit)
    if result.kind == "evenness" and result.ratio:
        ours = f"{result.gradpool.name.removeprefix(f'{GRADPOOL}, ')}: {ours}"
    elif (result.kind == "limit" or not result.peers) and len(set(result.gradpool.repeats)) > 1:
        low, high = (_quantity(end(result.gradpool.repeats), result.unit) for end in (min, max))
        ours += f" ({low} to {high})"
    peers = "; ".join(f"{peer.name}: {_measurement(peer, result.unit)}" for peer in result.peers)
    ratio = _ratio(result.kind, result.ratio)
    worst = target = ""
    if result.spread:
        ratio += f" ({_round(result.spread[0]):g} to {_round(result.spread[1]):g})"
    if result.sizes and result.ratio:
        worst = f"{_ratio(result.kind, result.sizes[0].ratio)} at {result.sizes[0].label}"
    if result.target is not None:
        bound = "at most" if result.kind in ("cost", "limit") else "at least"
        limit = result.kind == "limit"
        target = (
            f"{bound} {_quantity(result.target, result.unit) if limit else times(result.target)}"
        )
    verdict = f"**{result.verdict}**" if result.verdict in ("missed", "FAILED") else result.verdict
    return [result.title, ours, peers, ratio, worst, target, verdict]


def times(ratio: float) -> str:
    return f"{_round(ratio):g}x"


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *lines))


def _is_loss(kind: str, ratio: float | None) -> bool:
    return kind == "gain" and ratio is not None and _round(ratio) < 1


def _ratio(kind: str, ratio: float | None) -> str:
    if ratio is None:
        return ""
    return times(ratio) + " as much" * (kind != "gain") + ", **a loss**" * _is_loss(kind, ratio)


def _measurement(measurement: Measurement, unit: str) -> str:
    if measurement.value is not None:
        return _quantity(measurement.value, unit)
    return "FAILED" if measurement.error else f"not measured ({measurement.absent})"


def _quantity(value: float, unit: str) -> str:
    power = 0
    if unit in ("s", "B", "B/s") and value:
        power = max(-2 * (unit == "s"), min(3, math.floor(math.log10(abs(_round(value))) / 3)))
    return f"{_round(value / 1000**power):,g} {_PREFIXES[power]}{unit}".strip()


def _round(value: float) -> float:
    return float(f"{value:.3g}")
