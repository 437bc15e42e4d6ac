"""A worker process. Its arguments are the workspace, the strategy and any server's address."""

import signal
import sys

from ..errors import GradpoolError
from .training import train
from .workspace import Workspace

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # without a traceback from every worker
    try:
        train(Workspace(sys.argv[1]), *sys.argv[2:])
    except GradpoolError as error:
        sys.exit(f"a worker stopped: {error}")
