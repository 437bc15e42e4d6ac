"""A progress bar for long work, where someone is there to see it."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from .wording import printable

_DELAY_SECONDS = 0.5  # work that ends sooner shows nothing, unless it is of many bytes
_LARGE_BYTES = 32 << 20
_REFRESH_SECONDS = 0.1

_line = threading.Lock()  # of the terminal, which has room for one bar


@contextlib.contextmanager
def progress_bar(
    task: str, total: int | None = None, done: Callable[[], int] = lambda: 0
) -> Iterator[None]:
    """While the block runs, shows on stderr how many of `total` bytes are `done()`.

    Without a `total` it shows only that the work goes on. Off a terminal, or inside another such
    block, it does nothing.
    """
    if sys.stderr is None or not sys.stderr.isatty() or not _line.acquire(blocking=False):
        yield
        return
    ended = threading.Event()
    with contextlib.ExitStack() as stack:
        stack.callback(_line.release)
        drawer = threading.Thread(
            target=_draw, args=(task, total, done, ended), name="gradpool-progress", daemon=True
        )
        drawer.start()
        stack.callback(drawer.join)
        stack.callback(ended.set)
        yield


def _draw(task: str, total: int | None, done: Callable[[], int], ended: threading.Event) -> None:
    if (total or 0) < _LARGE_BYTES and ended.wait(_DELAY_SECONDS):
        return
    from rich import console, progress

    amounts = [progress.DownloadColumn(), progress.TransferSpeedColumn()] if total else []
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *amounts,
        progress.TimeRemainingColumn() if total else progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        shown = bar.add_task(printable(task), total=total, completed=done())
        while not ended.wait(_REFRESH_SECONDS):
            bar.update(shown, completed=min(done(), total or 0), refresh=True)
