import signal

import pytest

from support import no_skips
from support.servers import TRANSPORTS, Rig


def pytest_configure(config):
    config.pluginmanager.register(no_skips)
    # A shell's background job ignores Ctrl-C, and so would every process that the tests start.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _no_token_from_outside(monkeypatch):
    monkeypatch.delenv("GRADPOOL_TOKEN", raising=False)


@pytest.fixture(params=TRANSPORTS)
def rig(request):
    """Runs a test on each transport."""
    with Rig(request.param) as rig:
        yield rig
