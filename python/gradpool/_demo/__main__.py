"""A worker process. It is given the workspace, the strategy, and a server's address or a flag."""

import signal
import sys

from ..errors import GradpoolError
from . import elastic, training
from .workspace import Workspace

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # without a traceback from every worker
    folder, strategy, *rest = sys.argv[1:]
    try:
        if rest in (["--kill"], ["--watch"]):
            elastic.train(Workspace(folder), strategy, watched=rest == ["--watch"])
        else:
            training.train(Workspace(folder), strategy, *rest)
    except GradpoolError as error:
        sys.exit(f"a worker stopped: {error}")
