"""A journalled server for tests, and ways to upset it."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import gradpool as gp
from gradpool._client.client import core_of
from gradpool._client.remote_model import RemoteModel
from gradpool._tensors.layout import Layout
from support.disk import Disk, restore
from support.servers import f32

ZERO = [f32(0)]


class Journalled(contextlib.ExitStack):
    """A served server with a journal, which can lose its power and come back at its address."""

    def __init__(self, folder, model=ZERO, **settings):
        super().__init__()
        self.path = restore({}, folder) / "model"
        self.address = "127.0.0.1:0"
        self.server = gp.ParameterServer(**settings)
        if model is not None:
            self.server.initialize(model)
        self._running = self.enter_context(contextlib.ExitStack())
        self.threads = self.enter_context(ThreadPoolExecutor(16))
        self.serve()

    def serve(self, journal=True):
        self.disk = self._running.enter_context(Disk(self.path.parent))
        self.endpoint = self._running.enter_context(
            gp.serve(self.server, self.address, checkpoint=self.path, journal=journal)
        )
        self.address = self.endpoint.address

    def stop(self, cleanly=False):
        """The server outlives its power by a moment, so no change may be on its way to it."""
        files = self.disk.after_a_power_cut()
        self._running.close()
        if not cleanly:
            restore(files, self.path.parent)

    def restart(self, cleanly=False, journal=True, **settings):
        self.stop(cleanly)
        self.server = gp.ParameterServer.load(self.path, **settings)
        self.serve(journal)

    def client(self, worker_id=None, **options):
        client = gp.ParameterServerClient(self.address, worker_id, timeout=60, **options)
        self.callback(client.close)
        return client

    def states(self):
        return [worker.state for worker in self.server.stats().workers]


def set_state(client, model, state):
    layout, values = Layout.of(model)
    return RemoteModel(core_of(client), layout).set_state(values, state)


def failing(number):
    return mock.Mock(side_effect=OSError(number, os.strerror(number)))
