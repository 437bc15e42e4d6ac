"""A worker process. It is given the workspace, the strategy, and any server's address or --kill."""

import signal
import sys

from ..errors import GradpoolError
from . import elastic, training
from .workspace import Workspace

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # without a traceback from every worker
    folder, strategy, *rest = sys.argv[1:]
    try:
        if rest == ["--kill"]:
            elastic.train(Workspace(folder), strategy)
        else:
            training.train(Workspace(folder), strategy, *rest)
    except GradpoolError as error:
        sys.exit(f"a worker stopped: {error}")
