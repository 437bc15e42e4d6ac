"""A run's ratios as a bar chart."""

from pathlib import Path

from .results import Result, best
from .rows import GRADPOOL
from .tables import times

_COLOURS = {"met": "#1b7f5c", "missed": "#d9822b", "no target": "#5b7fa6", "not measured": "#999"}


def draw(rows: list[Result], machine: str, path: Path) -> None:
    """Draws a bar for each row whose peer is not gradpool. Bars start at 1x; a loss points left."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    results = [r for r in rows if r.unit == "s" and r.peers and GRADPOOL not in r.peers[0].name]
    figure = Figure(figsize=(12, 1.8 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    labels, extent = [], [0.5, 2.0]
    for y, result in enumerate(results):
        peer = best(result.peers) or result.peers[0]
        labels.append(f"{result.title.replace('`', '')}  ·  {peer.name}")
        speed, target = (
            1 / ratio if ratio and result.kind != "gain" else ratio
            for ratio in (result.ratio, result.target)
        )
        if target and result.kind != "limit":  # a limit is not a ratio
            axes.plot(target, y, "k|", markersize=14, markeredgewidth=2)
        if speed:
            axes.barh(y, speed - 1, 0.62, left=1, color=_COLOURS[result.verdict])
        note = times(speed) if speed else result.verdict.replace("no target", "not measured")
        axes.text(1.01, y, note, transform=axes.get_yaxis_transform(), va="center")
        extent += [speed or 1, target or 1]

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
    axes.set_xlabel("the peer's time ÷ gradpool's (left of 1x, gradpool is slower)")
    figure.suptitle(f"gradpool beside its peers: {machine}")
    verdicts = {result.verdict for result in results if result.ratio}
    legend = [Patch(color=colour, label=v) for v, colour in _COLOURS.items() if v in verdicts]
    mark = Line2D([], [], color="k", marker="|", ms=12, mew=2, linestyle="", label="target")
    figure.legend(handles=[*legend, mark], loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=120)
