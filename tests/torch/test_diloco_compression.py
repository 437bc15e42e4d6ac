"""What a DiLoCo sync costs, in requests and in bytes, and its error feedback."""

import functools

import numpy as np
import pytest
import torch
from torch import nn, optim

import gradpool as gp
import gradpool.torch as gpt
from gradpool._server.net.session import Session
from support.diloco import PLAIN, run, together
from support.proxy import Proxy
from support.servers import Rig, assert_same_bits, eventually

SIZE = 1 << 19


def worker(rig, number, size=SIZE, server=None, **options):
    """A model whose inner steps follow a fixed gradient, and that has a frozen part and a mask."""
    model = nn.ParameterDict({"w": torch.zeros(size), "frozen": torch.ones(3)})
    model["frozen"].requires_grad_(False)
    model.register_buffer("mask", torch.ones(2))
    generator = torch.Generator().manual_seed(number or 0)
    model["w"].grad = torch.randn(size, generator=generator)
    inner = optim.SGD([model["w"]], 1)
    opt = gpt.DiLoCo(model, inner, server or rig.target(), number, **{"sync_every": 1} | options)
    rig.callback(opt.leave)
    return model, opt


@pytest.fixture
def requests(rig, monkeypatch):
    """The names of the requests that the rig's server handles."""
    seen, handle = [], Session.handle

    def counting(session, request, payload):
        if session._coordinator is rig.server._coordinator:
            seen.append(type(request).__name__)
        return handle(session, request, payload)

    monkeypatch.setattr(Session, "handle", counting)
    return seen


@pytest.mark.parametrize(
    "options", [{}, {"compression": gp.SparseLoCo()}, {"fragments": 2, "sync_every": 2}], ids=str
)
def test_a_sync_is_one_request(rig, requests, options):
    rig.start()
    workers = [worker(rig, number, 100, **options)[1] for number in range(2)]
    requests.clear()
    together(rig, *(functools.partial(run, each, 4) for each in workers))
    assert requests == ["Contribute"] * 8


@pytest.mark.parametrize("options", [{}, {"fragments": 2, "sync_every": 2}], ids=str)
def test_a_start_is_five_requests(rig, requests, options):
    rig.start()
    worker(rig, None, 100, **options)
    assert requests == ["Enrol", "ClaimId", "Initialize", "Enrol", "Pull"]
    requests.clear()
    worker(rig, None, 100, **options)
    assert requests == ["Enrol", "ClaimId", "Pull", "GetChanges", "Membership"]


def test_a_worker_takes_its_id_on_the_connection_that_it_came_by():
    with Rig("tcp") as rig:
        rig.start()
        proxy = rig.enter_context(Proxy(rig.target()))
        worker(rig, None, 100, proxy.address, transport="tcp")
        assert proxy.round_trips == 8  # of which two connect, and one takes the id


@pytest.mark.parametrize("shards", [1, 2])
def test_sparse_loco_sends_few_bytes_each_way_and_leaves_the_workers_exact(rig, shards):
    servers = [gp.ParameterServer(num_nodes=2) for _ in range(shards)]
    targets = [rig.target(server) for server in servers]
    pairs = [worker(rig, number, SIZE, targets, compression=gp.SparseLoCo()) for number in range(2)]
    before = [server.stats() for server in servers]
    together(rig, *(functools.partial(run, opt, 3) for _, opt in pairs))
    stats = list(zip(before, [server.stats() for server in servers], strict=True))
    assert 120 * sum(b.bytes_received - a.bytes_received for a, b in stats) < 6 * 4 * SIZE
    assert 20 * sum(b.bytes_sent - a.bytes_sent for a, b in stats) < 6 * 4 * SIZE
    served = rig.client(shards=servers).pull_parameters()["w"]
    assert 0 < np.count_nonzero(served) <= 6 * SIZE / 64  # which momentum would have made dense
    assert all(np.array_equal(model["w"].detach(), served) for model, _ in pairs)


@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("compression", ["int4", gp.TopK(0.1), gp.SparseLoCo()], ids=str)
def test_a_syncs_error_feedback_is_a_plain_clients_whatever_its_share(rig, compression, saves):
    """A sync encodes into its residual once the round has closed, or else for a checkpoint."""
    server = rig.start(num_nodes=2)
    options = {"compression": compression, "outer_optimizer": PLAIN, "sync_every": 2, "delay": 1}
    model, opt = worker(rig, 0, 5000, **options)
    _, peer = worker(rig, 1, 5000, sync_every=2, delay=1, outer_optimizer=PLAIN)

    twin = gp.ParameterServer(num_nodes=2, optimizer=PLAIN)
    twin.initialize({"w": np.zeros(5000, "f")})
    client = gp.ParameterServerClient(twin, 0, compression=compression)
    other = gp.ParameterServerClient(twin, 1)
    gradients = [torch.randn(5000, generator=torch.Generator().manual_seed(n)) for n in range(2)]
    for weights in (1, 1), (1, 3), (1, 0.25), (1, 0.25), (1, 9), (1, 1):
        anchor = model["w"].detach().clone()
        drifts = [(anchor - (anchor - gradient)).numpy() for gradient in gradients]
        opt.step(weight=weights[0])
        eventually(lambda: server.stats().pending_updates)
        if saves:
            opt.state_dict()
        peer.step(weight=weights[1])
        opt.step(weight=0)
        peer.step(weight=0)
        client.push_gradients({"w": drifts[0]}, weight=weights[0])
        other.push_pull({"w": drifts[1]}, weight=weights[1])
        assert_same_bits({"w": server.snapshot()["w"]}, client.pull_parameters())
