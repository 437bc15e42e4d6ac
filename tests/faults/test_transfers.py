"""Large payloads: they go at once, resume after a cut, and are answered while they still arrive."""

import asyncio
import logging
import math
import socket
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
import torch

import gradpool as gp
import gradpool.torch
from gradpool._base import limits
from gradpool._client.channels.transfers import ChannelTransfers
from gradpool._protocol import messages as protocol
from gradpool._transport import Connection, Deadline, frames, segments
from support.processes import gradpool as command
from support.proxy import DOWN, UP, Proxy
from support.servers import Rig, assert_same_bits, eventually

SGD, ADAM = gp.optim.SGD(1), gp.optim.Adam(0.1)
MB = 1_000_000


def model(seed):
    """About 4.5 MB, in tensors that end between the 64-byte marks."""
    rng = np.random.default_rng(seed)
    return {
        "big": rng.normal(size=(701, 1001)).astype("f"),
        "count": np.int64(seed),
        "half": rng.normal(size=300_001).astype(ml_dtypes.bfloat16),
        "empty": np.zeros((0, 2), "f"),
        "double": rng.normal(size=140_003),
    }


SIZE = sum(array.nbytes for array in model(0).values())


class Site(Rig):
    """Clients over TCP, each behind a proxy that records what it carries."""

    def __init__(self, secure):
        super().__init__("tcp")
        self.token = "secret" if secure else None  # which encrypts whatever passes a proxy

    def relay(self, server=None):
        server = server or self.server
        if server not in self._addresses:
            self._addresses[server] = self.enter_context(gp.serve(server, token=self.token)).address
        return self.enter_context(Proxy(self._addresses[server], record=True))

    def behind(self, proxies, worker_id=0, **options):
        options = {"transport": "tcp", "timeout": 60, "token": self.token} | options
        client = gp.ParameterServerClient([each.address for each in proxies], worker_id, **options)
        self.callback(client.close)
        return client

    def proxied(self, worker_id=0, **options):
        proxy = self.relay()
        return proxy, self.behind([proxy], worker_id, **options)

    def twin(self, nodes=1, **settings):
        """Clients of a server in this process that starts as the others do."""
        server = gp.ParameterServer(num_nodes=nodes, **settings)
        server.initialize(model(0))
        return [self.enter_context(gp.ParameterServerClient(server, n)) for n in range(nodes)]


@pytest.fixture(params=[False, True], ids=["plain", "tls"])
def site(request):
    with Site(request.param) as site:
        yield site


@pytest.fixture
def slow(monkeypatch):
    """Has the server take loopback for a slow link."""
    monkeypatch.setattr("gradpool._server.net.preview._SLOW_ON_LOOPBACK", (0, math.inf))
    monkeypatch.setattr("gradpool._server.net.preview._LOOK_SECONDS", 0)


def carried(proxy, direction):
    return len(proxy.recorded[direction])


def cutting(site, proxy, direction, every, call):
    """Makes a call whose connections are each cut after so many bytes. Counts the cuts."""
    cuts, finished = 0, threading.Event()
    proxy.cut(direction, every)
    result = site.background(call)
    result.add_done_callback(lambda _: finished.set())
    while not finished.is_set():
        if proxy.fired.wait(0.002):
            cuts += 1
            proxy.cut(direction, every)
    proxy.disarm()
    return result.result(), cuts


# Resuming


@pytest.mark.parametrize("compression", [None, "fp16"])
@pytest.mark.parametrize("direction", [UP, DOWN])
def test_a_call_ends_on_a_link_that_never_carries_a_whole_payload(
    site, direction, compression, caplog
):
    options = {"compression": compression, "pull_compression": compression}
    plain = site.start(model(0), optimizer=ADAM)
    whole = site.enter_context(gp.ParameterServerClient(plain, 0, **options))
    server = site.start(model(0), optimizer=ADAM)
    proxy, client = site.proxied(**options)
    for step in 1, 2:
        pulled, cuts = cutting(
            site, proxy, direction, 600_001, lambda s=step: client.push_pull(model(s))
        )
        assert_same_bits(pulled, whole.push_pull(model(step)))
        assert cuts >= 1
    assert server.stats().total_pushes == 2
    assert direction == UP or "was cut at" in caplog.text


@pytest.mark.parametrize("far", [False, True], ids=["near", "lanes"])
def test_lossless_changes_are_exact_through_cuts_with_shards(far, monkeypatch):
    monkeypatch.setattr(sys.modules["gradpool._transport.dial"], "peer_is_far", lambda sock: far)
    rng, values = np.random.default_rng(0), {"w": np.zeros(MB, "f")}
    with Site(secure=False) as site:
        servers = [site.start(), site.start()]
        proxies = [site.relay(server) for server in servers]
        client = site.behind(proxies, compression="lossless", pull_compression="lossless")
        client.initialize_parameters(values)
        for step, share in enumerate([1, 0.6, 0.6, 0.001], start=1):
            if step == 3:  # so the changes are refused, and come again whole under their number
                servers[1]._coordinator.submitters._kept.clear()
            values["w"][rng.random(MB) < share] += 1
            _, up = cutting(site, proxies[1], UP, 600_001, lambda: client.submit_update(values))
            pulled, down = cutting(site, proxies[1], DOWN, 600_001, client.pull_parameters)
            assert_same_bits(pulled, values)
            assert bool(up) == bool(down) == (share > 0.5)
            assert [server.current_round() for server in servers] == [step, step]


def test_an_upload_goes_on_from_its_cut(site):
    server = site.start()
    proxy, client = site.proxied()
    proxy.stall(UP, 3 * MB)
    call = site.background(client.initialize_parameters, model(0))
    (transfer,) = eventually(
        lambda: [t for t in server.stats().transfers if t.bytes_done > 2.9 * MB]
    )
    assert (transfer.worker_id, transfer.direction, transfer.state) == (0, "upload", "moving")
    before = carried(proxy, UP)
    proxy.drop(tell_server=False)  # as a link that dies does
    assert call.result()
    assert carried(proxy, UP) - before < SIZE - 2.8 * MB
    assert_same_bits(server.snapshot(), model(0))
    assert server.stats().transfers == []


@pytest.mark.parametrize("call", ["pull_parameters", "snapshot"])
def test_a_download_goes_on_from_its_cut_though_the_model_has_moved_on(site, call):
    ones = {"w": np.arange(8 * MB, dtype="f")}  # more than the sockets' buffers hold
    server = site.start(ones)
    proxy, client = site.proxied()
    proxy.stall(DOWN, 10 * MB)
    pulled = site.background(getattr(client, call))
    assert proxy.fired.wait(30)
    server.submit_update(1, {"w": -ones["w"]})
    before = carried(proxy, DOWN)
    proxy.drop(tell_server=False)
    assert_same_bits(pulled.result(), ones)
    assert carried(proxy, DOWN) - before < 23 * MB


def test_an_abandoned_upload_is_no_part_of_the_next(site):
    server = site.start(model(0), optimizer=SGD)
    proxy, client = site.proxied(timeout=1)
    client.pull_parameters(["count"])
    proxy.stall(UP, 2 * MB)
    with pytest.raises(gp.TimeoutError):
        client.push_gradients(model(1))
    assert_same_bits(client.push_pull(model(2)), site.twin(optimizer=SGD)[0].push_pull(model(2)))
    eventually(lambda: not server.stats().transfers)


def test_cut_uploads_are_kept_within_the_budget_and_not_for_ever(site, monkeypatch):
    monkeypatch.setattr("gradpool._server.net.transfers._BUDGET_BYTES", 1)
    server = site.start(model(0), optimizer=SGD)
    for node in range(4):
        proxy, client = site.proxied(node, connect_timeout=1)
        client.pull_parameters(["count"])
        proxy.stall(UP, MB)
        site.background(client.push_gradients, model(1))
        eventually(
            lambda n=node: [
                t for t in server.stats().transfers if t.worker_id == n and t.bytes_done
            ]
        )
        proxy.refusing = True
        proxy.drop()
        eventually(lambda: {each.state for each in server.stats().transfers} == {"cut"})
    assert [each.worker_id for each in server.stats().transfers] == [2, 3]
    monkeypatch.setattr("gradpool._server.net.transfers._KEPT_SECONDS", 0)
    eventually(lambda: not server.stats().transfers)


def test_a_prefix_is_copied_however_the_buffers_are_cut():
    data = bytes(range(40))
    source = [memoryview(data[a:b]) for a, b in [(0, 3), (3, 3), (3, 30), (30, 40)]]
    for count in range(41):
        target = [memoryview(bytearray(size)) for size in (17, 0, 1, 22)]
        segments.copy_prefix(source, target, count)
        assert b"".join(target) == data[:count].ljust(40, b"\0")
        assert b"".join(segments.after(source, count)) == data[count:]


# Taking turns, stalls and visibility


@pytest.mark.parametrize(("nodes", "at_once"), [(5, 5), (None, 2)])
def test_uploads_that_a_round_will_hold_do_not_queue(nodes, at_once, monkeypatch):
    monkeypatch.setattr("gradpool._server.net.transfers._BUDGET_BYTES", 1)
    monkeypatch.setattr("gradpool._server.net.transfers._STALL_SECONDS", 1000)
    with Site(secure=False) as site:
        server, proxies, pushes = site.start(model(0), num_nodes=nodes, optimizer=SGD), [], []
        for node in range(5):
            proxy, client = site.proxied(node)
            proxy.stall(UP, MB)
            proxies.append(proxy)
            pushes.append(site.background(client.push_gradients, model(1)))
        expected = ["moving"] * at_once + ["queued"] * (5 - at_once)
        eventually(lambda: sorted(each.state for each in server.stats().transfers) == expected)
        for proxy in proxies:
            proxy.resume()
        assert sorted(push.result() for push in pushes) == ([1] * 5 if nodes else [1, 2, 3, 4, 5])


def test_a_peer_that_does_not_read_is_not_taken_for_dead(monkeypatch):
    monkeypatch.setattr("gradpool._transport.connection._LOOK_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender = Connection(socket.create_connection(listener.getsockname()), "the reader")
        reader = Connection(listener.accept()[0], "the sender")
    reader.trust()
    sender.break_when_unacknowledged(1)
    sent, received = b"\1" * 30 * MB, bytearray(30 * MB)

    def read():
        reader.receive(Deadline(30))
        reader.receive_into([memoryview(received)], Deadline(30))

    late = threading.Timer(2.5, read)
    late.start()
    try:
        sender.send(b"message", Deadline(30), [memoryview(sent)])
    finally:
        late.join()
        sender.close()
        reader.close()
    assert received.count(1) == len(sent)


def test_a_worker_that_stalls_in_mid_upload_is_not_lost(monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.1)
    with Site(secure=False) as site:
        server = site.start(model(0), num_nodes=2, optimizer=SGD, lost_after=0)
        client = site.client(0)
        client.pull_parameters(["count"])
        awake, send = threading.Event(), ChannelTransfers.send

        def suspended(transfers, connection, request, payload, deadline):
            monkeypatch.setattr(ChannelTransfers, "send", send)
            head = frames.encode(protocol.encode(request), sum(map(len, payload)))
            connection.socket.sendall(head + bytes(payload[0][:1000]))
            awake.wait(60)
            connection.socket.sendall(bytes(payload[0][1000:2000]))

        monkeypatch.setattr(ChannelTransfers, "send", suspended)
        push = site.background(client.push_gradients, model(1))
        site.callback(awake.set)
        eventually(lambda: [each for each in server.stats().transfers if each.state == "cut"])
        assert server.stats().workers[0].state == "connected"
        awake.set()
        assert push.result() == 1


def test_a_long_transfer_is_in_the_log_the_status_and_the_timeout(monkeypatch, caplog):
    monkeypatch.setattr("gradpool._server.net.transfers._LONG_SECONDS", 0)
    with Site(secure=False) as site, caplog.at_level(logging.INFO):
        server = site.start({"w": np.zeros(8 * MB, "f")}, optimizer=SGD)
        proxy, client = site.proxied(7)
        proxy.stall(UP, 2 * MB + 10_000)
        site.background(client.push_gradients, {"w": np.ones(8 * MB, "f")})
        eventually(lambda: "upload from worker 7, at 2.0 of 32.0 MB, has taken" in caplog.text)
        assert "upload from worker 7: 2.0 MB of 32.0 MB" in command("status", site.target()).stdout
        proxy.resume()
        eventually(server.current_round)
        proxy, client = site.proxied(8, timeout=1)
        proxy.stall(DOWN, 2 * MB + 10_000)
        with pytest.raises(gp.TimeoutError, match=r"download .* had reached 2\.0 of 32\.0 MB"):
            client.pull_parameters()


# Previews


def held_at_the_end(site, proxy, call, *arguments, size=SIZE, **options):
    """Starts a call, and holds up the last bytes of its push."""
    proxy.stall(UP, size - 1000)
    proxy.recorded[DOWN].clear()
    return site.background(call, *arguments, **options)


@pytest.mark.usefixtures("slow")
def test_the_reply_starts_before_the_last_push_has_ended_and_has_the_same_bits(site):
    site.start(model(0), num_nodes=3, optimizer=ADAM, staleness=gp.Staleness(factor=0.5))
    twins = site.twin(3, optimizer=ADAM, staleness=gp.Staleness(factor=0.5))
    (first_proxy, first), (last_proxy, last) = site.proxied(0), site.proxied(2)
    local = site.enter_context(gp.ParameterServerClient(site.server, 1))
    for step in range(3):
        ways = [{"weight": 3, "optimizer": gp.optim.Adam(step + 1)}, {"base_version": 0}, {}]
        local.push_gradients(model(10 + step), **ways[1])
        first_proxy.recorded[DOWN].clear()
        calls = [
            site.background(first.push_pull, model(step), **ways[0]),
            held_at_the_end(site, last_proxy, last.push_pull, model(20 + step)),
        ]
        eventually(lambda: carried(first_proxy, DOWN) > 0.9 * SIZE)
        assert site.server.current_round() == step
        last_proxy.resume()
        for node, twin in enumerate(twins):
            twin.push_gradients(model(10 * node + step), **ways[node])
        expected = [twin.pull_parameters() for twin in twins][0]  # noqa: RUF015
        for call, proxy in zip(calls, (first_proxy, last_proxy), strict=True):
            assert_same_bits(call.result(), expected)
            assert carried(proxy, DOWN) < 1.02 * SIZE  # so the preview was right, and was kept


@pytest.mark.usefixtures("slow")
@pytest.mark.parametrize("upset", ["a NaN at the end", "another's step", "a cut"])
def test_a_preview_that_does_not_come_true_leaves_no_trace(site, upset):
    server = site.start(model(0), optimizer=ADAM)
    (twin,), (proxy, client) = site.twin(optimizer=ADAM), site.proxied()
    out, gradients = client.push_pull(model(1)), model(2)
    before = twin.push_pull(model(1))
    if upset == "a NaN at the end":
        gradients["double"][-1] = np.nan
    call = held_at_the_end(site, proxy, client.push_pull, gradients, out=out)
    eventually(lambda: carried(proxy, DOWN) > SIZE / 4)
    assert_same_bits(out, before)
    if upset == "another's step":
        server.submit_update(1, model(3))
        twin.submit_update(model(3))
    elif upset == "a cut":
        proxy.drop()
    proxy.resume()
    if upset == "a NaN at the end":
        with pytest.raises(gp.NonFiniteError):
            call.result()
        assert_same_bits(out, before)
        assert_same_bits(client.pull_parameters(), before)
    else:
        assert_same_bits(call.result(), twin.push_pull(gradients))
    assert_same_bits(client.push_pull(model(4)), twin.push_pull(model(4)))


@pytest.mark.usefixtures("slow")
def test_shards_preview_to_the_asyncio_client(site):
    servers = [gp.ParameterServer(optimizer=ADAM) for _ in range(2)]
    proxies = [site.relay(server) for server in servers]

    async def main():
        addresses = [proxy.address for proxy in proxies]
        async with gp.AsyncParameterServerClient(
            addresses, 0, transport="tcp", token=site.token
        ) as client:
            await client.initialize_parameters(model(0))
            proxies[0].stall(UP, SIZE // 2 - 10_000)
            call = asyncio.create_task(client.push_pull(model(1)))
            await asyncio.to_thread(eventually, lambda: carried(proxies[0], DOWN) > SIZE / 8)
            proxies[0].resume()
            return await call

    assert_same_bits(asyncio.run(main()), site.twin(optimizer=ADAM)[0].push_pull(model(1)))


@pytest.mark.usefixtures("slow")
def test_a_wrappers_separate_push_and_pull_use_the_preview(site):
    own, plain = (torch.nn.ParameterList([torch.ones(MB)]) for _ in range(2))
    site.start(num_nodes=1)
    proxy, client = site.proxied()
    inner = torch.optim.SGD(own.parameters(), 0.5)
    with gradpool.torch.DistributedOptimizer(own, inner, "parameter_server", server=client) as opt:
        own[0].grad = plain[0].grad = torch.arange(MB, dtype=torch.float32)
        step = held_at_the_end(site, proxy, opt.step, size=4 * MB)
        eventually(lambda: carried(proxy, DOWN) > MB)
        assert (own[0] == 1).all()
        proxy.resume()
        step.result()
        assert carried(proxy, DOWN) < 4.1 * MB
    torch.optim.SGD(plain.parameters(), 0.5).step()
    assert torch.equal(own[0], plain[0])


@pytest.mark.usefixtures("slow")
def test_nothing_is_previewed_under_clipping():
    with Site(secure=False) as site:
        settings = {"optimizer": SGD, "clip_grad_norm": 1}
        server = site.start(model(0), **settings)
        endpoint = gp.serve(server)
        proxy = site.enter_context(Proxy(site.enter_context(endpoint).address, record=True))
        call = held_at_the_end(site, proxy, site.behind([proxy]).push_pull, model(1))
        eventually(lambda: [t for t in server.stats().transfers if t.bytes_done > 0.99 * SIZE])
        assert carried(proxy, DOWN) < 1000
        proxy.resume()
        assert_same_bits(call.result(), site.twin(**settings)[0].push_pull(model(1)))
