"""A journalled server previews its reply over a slow link, and still shows nothing unsynced."""

import math
import os
import threading
from unittest import mock

import numpy as np
import pytest

import gradpool as gp
from support.journalled import Journalled
from support.proxy import DOWN, UP, Proxy
from support.servers import eventually

ONES = np.ones(1_000_000, np.float32)


@pytest.mark.parametrize("upset", ["a slow sync", "a power cut"])
def test_a_preview_travels_early_and_is_shown_only_after_the_sync(upset, tmp_path, monkeypatch):
    monkeypatch.setattr("gradpool._server.net.preview._SLOW_ON_LOOPBACK", (0, math.inf))
    monkeypatch.setattr("gradpool._server.net.preview._LOOK_SECONDS", 0)
    with Journalled(tmp_path / "run", [ONES], optimizer=gp.optim.SGD(1.0)) as run:
        proxy = run.enter_context(Proxy(run.address, record=True))
        client = gp.ParameterServerClient(proxy.address, 0, transport="tcp", timeout=60)
        run.callback(client.close)
        out = client.pull_parameters()

        def received():
            return len(proxy.recorded[DOWN])

        proxy.stall(UP, ONES.nbytes - 1000)
        proxy.recorded[DOWN].clear()
        call = run.threads.submit(client.push_pull, [-2 * ONES], out=out)
        eventually(lambda: received() > ONES.nbytes / 4)
        if upset == "a power cut":
            run.restart()
            proxy.drop()
            proxy.resume()
        else:
            syncing, go_on = threading.Event(), threading.Event()
            with mock.patch.object(os, "fsync", lambda fd: syncing.set() or go_on.wait(60)):
                proxy.resume()
                assert syncing.wait(60)
                with pytest.raises(TimeoutError):
                    call.result(0.2)
                assert (out["0"] == 1).all()
                go_on.set()
                call.result()
            assert received() < 1.02 * ONES.nbytes  # so the preview was kept
        assert (call.result()["0"] == 3).all() and run.server.current_round() == 1
