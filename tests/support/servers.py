"""Servers and clients for tests, on any transport, all closed when the test ends."""

import contextlib
import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np

import gradpool as gp
from gradpool._client.client import core_of

TRANSPORTS = ["local", "shm", "tcp"]


def f32(*values):
    return np.array(values, np.float32)


def eventually(condition, seconds=20):
    """Waits for something that has no event to wait on, and returns its value."""
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.005)
    return value


def assert_same_bits(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape), name
        assert actual[name].tobytes() == array.tobytes(), name


@contextlib.contextmanager
def impatient(client, *, timeout=60, connect_timeout=60):
    """Short limits for the calls that are meant to pass them, so that load fails no others."""
    core = core_of(client)
    options = dataclasses.replace(core.options, connect_timeout=connect_timeout)
    with (
        mock.patch.object(core.lock, "timeout", timeout),
        mock.patch.object(core.backend, "_options", options),
    ):
        yield


class Rig(contextlib.ExitStack):
    def __init__(self, transport):
        super().__init__()
        self.transport = transport
        self.server = None
        self._addresses = {}
        # Shut down last, once closing the clients has ended whatever waits in them.
        self._threads = self.enter_context(ThreadPoolExecutor(32))

    def start(self, model=None, buffers=(), **settings):
        """A new server, to which later clients connect."""
        self.server = gp.ParameterServer(**settings)
        if model is not None:
            self.server.initialize(model, buffers=buffers)
        return self.server

    def target(self, server=None):
        """What a client is given to reach a server on this transport."""
        server = server or self.server
        if self.transport == "local":
            return server
        if server not in self._addresses:
            self._addresses[server] = self.enter_context(gp.serve(server)).address
        return self._addresses[server]

    def client(self, worker_id=None, *, shards=None, **options):
        target = self.target() if shards is None else [self.target(each) for each in shards]
        if self.transport != "local":
            options.setdefault("transport", self.transport)
        options.setdefault("timeout", 60)
        client = gp.ParameterServerClient(target, worker_id, **options)
        self.callback(client.close)
        return client

    def background(self, function, *args, **kwargs):
        return self._threads.submit(function, *args, **kwargs)
