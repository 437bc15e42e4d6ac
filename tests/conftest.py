import signal
import tempfile

import pytest

from support import no_skips
from support.servers import TRANSPORTS, Rig


def pytest_configure(config):
    config.pluginmanager.register(no_skips)
    # A shell's background job ignores Ctrl-C, and so would every process that the tests start.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Where `gradpool serve` saves without --checkpoint, which must not be a real home.
    state, patch = tempfile.TemporaryDirectory(), pytest.MonkeyPatch()
    patch.setenv("XDG_STATE_HOME", state.name)
    config.add_cleanup(state.cleanup)
    config.add_cleanup(patch.undo)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Skips a test marked `gpu` where there is none. CI has none, so `no_skips` must allow it."""
    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("gpu") and not _has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
            patch.delenv("CI", raising=False)
        return (yield)


def _has_gpu():
    import torch  # only here, since it is slow to import and most tests do not need it

    return torch.cuda.is_available()


@pytest.fixture(autouse=True)
def _no_token_from_outside(monkeypatch):
    monkeypatch.delenv("GRADPOOL_TOKEN", raising=False)


@pytest.fixture(params=TRANSPORTS)
def rig(request):
    """Runs a test on each transport."""
    with Rig(request.param) as rig:
        yield rig
