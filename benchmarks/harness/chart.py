"""A run's ratios as a bar chart."""

from pathlib import Path

from .results import Result, best
from .tables import times

_AHEAD, _BEHIND = "#1b7f5c", "#d9822b"


def draw(rows: list[Result], machine: str, path: Path) -> None:
    """Draws a bar for each row that was measured against another library, from 1x to its ratio."""
    from matplotlib.figure import Figure

    results = [result for result in rows if result.has_rival and result.ratio]
    figure = Figure(figsize=(12, 1.8 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    labels, extent = [], [0.5, 2.0]
    for y, result in enumerate(results):
        labels.append(f"{result.title.replace('`', '')}  ·  {best(result.peers).name}")
        speed, spread = result.gain(result.ratio), list(map(result.gain, result.spread or ()))
        axes.barh(y, speed - 1, 0.62, left=1, color=_BEHIND if result.is_loss else _AHEAD)
        axes.plot(spread, [y] * len(spread), "k|-", linewidth=0.8)
        axes.text(1.01, y, times(speed), transform=axes.get_yaxis_transform(), va="center")
        extent += [speed, *spread]

    axes.set_xscale("log")
    ticks = [step * 10**power for power in range(-2, 4) for step in (1, 2, 5)]
    axes.set_xticks(ticks, map(times, ticks))
    axes.minorticks_off()
    axes.set_xlim(min(extent) / 1.2, max(extent) * 1.1)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", alpha=0.3)
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.set_xlabel("the peer's time ÷ gradpool's and its spread (left of 1x is a loss)")
    figure.suptitle(f"gradpool beside its peers: {machine}")
    figure.savefig(path, dpi=120)
