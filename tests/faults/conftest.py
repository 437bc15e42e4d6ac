import pytest

import gradpool as gp
from support.proxy import Proxy
from support.servers import Rig


class WiredRig(Rig):
    """A rig whose clients can be put behind a proxy."""

    def proxy(self, **options):
        return self.enter_context(Proxy(self.target(), **options))

    def client_at(self, address, worker_id=None, **options):
        options = {"transport": self.transport, "timeout": 60} | options
        client = gp.ParameterServerClient(address, worker_id, **options)
        self.callback(client.close)
        return client


@pytest.fixture(params=["shm", "tcp"])
def wired(request):
    """Runs a test on each transport that has a socket."""
    with WiredRig(request.param) as rig:
        yield rig
