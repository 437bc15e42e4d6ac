"""Results as Markdown tables: all of them with their targets, and a selection for the manual."""

import math
from collections.abc import Iterable, Sequence

from .results import Measurement, Result, best
from .rows import GRADPOOL

# The README shows these rows, and the worst loss.
HEADLINES = ("server/100mb", "all-reduce/100mb-gloo", "training/step", "elastic/pause")
# The manual shows these, which include the rows where a peer comes closest, and any other loss.
SELECTION = (
    *HEADLINES,
    "kernels/average",
    "kernels/adam-1",
    "flower/mean",
    "flower/median",
    "server/100mb-zero-copy",
    "server/4kb",
    "sparse/step",
    "all-reduce/100mb-mpi",
    "all-reduce/4kb-mpi",
    "training/backend",
    "links/step-tuned",
    "links/step-int4",
    "syncs/sparseloco-up",
    "elastic/loader",
    "journal/20mb",
    "bucket/20mb",
    "bucket/takeover",
)
_PREFIXES = {-2: "µ", -1: "m", 0: "", 1: "K", 2: "M", 3: "G"}


def every_row(results: Iterable[Result]) -> str:
    header = ["row", "gradpool", "peer", "ratio (spread)", "worst size", "of the limit"]
    return _table([*header, "target", "result"], map(cells, results))


def selection(results: Sequence[Result]) -> str:
    """Two tables: gradpool against other libraries, and against a bound or itself."""
    shown = [r for r in results if r.is_loss or (r.name in SELECTION and r.gradpool.repeats)]
    speeds = ([*_speed(r), _worst(r), _share(r)] for r in shown if r.has_rival)
    costs = ([*_figures(r), _cost(r), _worst(r)] for r in shown if not r.has_rival)
    return (
        _table(
            ["work", "gradpool", "peer", "speed-up (spread)", "worst size", "of the limit"], speeds
        )
        + "\n"
        + _table(["work", "gradpool", "bound or baseline", "cost (spread)", "worst size"], costs)
    )


def headlines(results: Sequence[Result]) -> str:
    losses = sorted((r for r in results if r.is_loss), key=lambda r: r.gain(r.ratio))
    shown = [r for r in results if r.name in HEADLINES and r not in losses[:1]] + losses[:1]
    return _table(["work", "gradpool", "peer", "speed-up (spread)"], map(_speed, shown))


def changes(before: Iterable[Result], after: Iterable[Result]) -> str:
    """gradpool's figure in two runs. It has changed only if no repeats of the two overlap.

    The peer's change shows how much of that is the machine's.
    """
    earlier, lines = {result.name: result for result in before}, []
    for new in after:
        if (old := earlier.get(new.name)) and old.gradpool.repeats and new.gradpool.repeats:
            was, now = old.gradpool.repeats, new.gradpool.repeats
            rose, fell = min(now) > max(was), max(now) < min(was)
            better, worse = (rose, fell) if new.unit.endswith("/s") else (fell, rose)
            figures = (_measurement(each.gradpool, new.unit) for each in (old, new))
            own, peers = _change(old.gradpool, new.gradpool), (best(old.peers), best(new.peers))
            verdict = "better" * better + "**worse**" * worse
            lines.append([new.name, *figures, own, _change(*peers), verdict])
    return _table(["row", "before", "after", "change", "the peer's change", "result"], lines)


def cells(result: Result) -> list[str]:
    ours = _measurement(result.gradpool, result.unit)
    if result.kind == "evenness" and result.ratio:
        ours = f"{result.gradpool.name.removeprefix(f'{GRADPOOL}, ')}: {ours}"
    elif (result.kind == "limit" or not result.peers) and len(set(result.gradpool.repeats)) > 1:
        low, high = (_quantity(end(result.gradpool.repeats), result.unit) for end in (min, max))
        ours += f" ({low} to {high})"
    peers = "; ".join(f"{peer.name}: {_measurement(peer, result.unit)}" for peer in result.peers)
    ratio = worst = target = ""
    if result.ratio:
        ratio = times(result.ratio) + " as much" * (result.kind != "gain")
        ratio += _range(result.spread or ()) + _loss_mark(result)
    if result.sizes and result.sizes[0].ratio:
        worst = f"{times(result.sizes[0].ratio)} at {result.sizes[0].label}"
    if result.target is not None:
        bound = "at most" if result.kind in ("cost", "limit") else "at least"
        limit = result.kind == "limit"
        target = (
            f"{bound} {_quantity(result.target, result.unit) if limit else times(result.target)}"
        )
    verdict = f"**{result.verdict}**" if result.verdict in ("missed", "FAILED") else result.verdict
    return [result.title, ours, peers, ratio, worst, _share(result), target, verdict]


def times(ratio: float) -> str:
    return f"{_round(ratio):g}x"


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, ["---"] * len(header), *lines))


def _figures(result: Result) -> list[str]:
    """The work, gradpool's figure, and the best peer's."""
    peer = best(result.peers)
    theirs = f"{peer.name}: {_measurement(peer, result.unit)}" if peer else ""
    return [result.title, _measurement(result.gradpool, result.unit), theirs]


def _speed(result: Result) -> list[str]:
    if not result.ratio:
        return [*_figures(result), ""]
    spread = _range(map(result.gain, result.spread or ()))
    return [*_figures(result), times(result.gain(result.ratio)) + spread + _loss_mark(result)]


def _cost(result: Result) -> str:
    """gradpool's figure over the peer's."""
    if not result.ratio:
        return ""
    spread = _range(1 / result.gain(end) for end in result.spread or ())
    return times(1 / result.gain(result.ratio)) + spread


def _worst(result: Result) -> str:
    """The speed-up or the cost at a sweep's worst size."""
    if not (result.sizes and result.sizes[0].ratio):
        return ""
    gain = result.gain(result.sizes[0].ratio)
    return times(gain if result.has_rival else 1 / gain)


def _share(result: Result) -> str:
    return f"{result.share:.0%}" if result.share else ""


def _range(ends: Iterable[float]) -> str:
    text = "-".join(f"{_round(end):g}" for end in sorted(ends))
    return text and f" ({text})"


def _loss_mark(result: Result) -> str:
    return ", **a loss**" * result.is_loss


def _change(old: Measurement | None, new: Measurement | None) -> str:
    return f"{new.value / old.value - 1:+.0%}" if old and new and old.value and new.value else ""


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
