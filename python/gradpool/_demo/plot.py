"""The demo's learning curves."""

from collections.abc import Sequence
from pathlib import Path

from .._base.extras import needs
from .workspace import Report

with needs("demo", "--plot"):
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter


def check_path(path: Path) -> None:
    """Raises now for what would otherwise fail after the training."""
    if not path.parent.is_dir():
        raise ValueError(f"--plot: the folder {str(path.parent)!r} does not exist")
    if _format(path) not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot: cannot write {path.suffix!r} files; try .png, .svg or .pdf")


def draw(reports: Sequence[Report], title: str, path: Path, killed_at: float | None) -> None:
    """`killed_at` is when a rank was killed, in epochs."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    figure.suptitle(title)
    losses, accuracy = figure.subplots(1, 2)
    epochs = [report.epoch for report in reports]
    losses.semilogy(epochs, [report.train_loss for report in reports], label="training")
    losses.semilogy(epochs, [report.test_loss for report in reports], label="held out")
    if killed_at is not None:
        losses.axvline(killed_at, color="C3", linestyle=":", label="rank 0 is killed")
    losses.legend(frameon=False)
    accuracy.plot(epochs, [report.test_accuracy for report in reports], color="C1")
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    for axes, label in [(losses, "cross-entropy"), (accuracy, "held-out accuracy")]:
        axes.set(xlabel="epoch", ylabel=label)
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, format=_format(path), dpi=150)


def _format(path: Path) -> str:
    return path.suffix[1:].lower() or "png"
