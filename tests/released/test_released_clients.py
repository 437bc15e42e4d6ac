"""Released clients and wrappers work with today's server.

Each program runs under the released gradpool twice: against its own server, and against today's.
It must see the same bits.
"""

import asyncio
import contextlib
import dataclasses
import ssl
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trustme

import gradpool as gp
from support import samples
from support.proxy import DOWN, UP, Proxy
from support.ranks import reserved_address
from support.samples import BUFFERS, bits

pytestmark = pytest.mark.parametrize("transport", ["shm", "tcp"])


@contextlib.contextmanager
def serving(settings, shards=1, access=dict):
    """The address of a new server, or a list for shards. `settings` and `access` make arguments."""
    with contextlib.ExitStack() as stack:
        servers = [gp.ParameterServer(**settings()) for _ in range(shards)]
        addresses = [stack.enter_context(gp.serve(s, **access())).address for s in servers]
        yield addresses if shards > 1 else addresses[0]


@pytest.fixture
def compare(released, transport):
    """Runs `program(connect)`, where `connect(worker_id, **options)` gives a released client."""

    def run(program, address):
        def connect(worker_id=None, kind=None, **options):
            kind = kind or gp.ParameterServerClient
            return kind(address, worker_id, transport=transport, timeout=60, **options)

        return bits(program(connect))

    def with_its_own_server(program, *server):
        with serving(*server) as address:
            return run(program, address)

    def compare(program, *server):
        expected = released.call(with_its_own_server, program, *server)
        with serving(*server) as address:
            assert released.call(run, program, address) == expected
        assert expected

    return compare


def adam():
    return {"num_nodes": 2, "optimizer": gp.optim.Adam(0.01)}


def two_workers(connect, **options):
    """Rounds of gradients, by each way to push and to pull."""
    with connect(0, **options) as first, connect(1, **options) as second:
        seen = [c.initialize_parameters(samples.model(0), buffers=BUFFERS) for c in (first, second)]
        for step in range(1, 4):
            seen.append(first.push_gradients(samples.model(step), weight=2.0))
            seen.append(second.push_pull(samples.model(10 + step)))
            seen.append(first.pull_parameters(["long", "count"]))
            seen.append(bits(first.snapshot()))
        arrays = first.gradient_arrays()
        for array in arrays.values():
            array[...] = 1
        first.push_gradients(arrays, optimizer=gp.optim.Adam(0.5))
        seen.append(second.push_pull({"scalar": np.float32(3)}, out=samples.model(0)))
        return [*seen, first.transport, second.get_local_version()]


@pytest.mark.parametrize(("shards", "clip"), [(1, None), (1, 5.0), (3, None)])
def test_rounds_of_gradients(compare, shards, clip):
    compare(two_workers, lambda: adam() | {"clip_grad_norm": clip}, shards)


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"compression": "fp16", "pull_compression": "bf16"},
        lambda: {"compression": "bf16", "pull_compression": "fp16"},
        lambda: {"compression": "int8"},
        lambda: {"compression": gp.TopK(0.1)},
    ],
    ids=["fp16", "bf16", "int8", "top-k"],
)
@pytest.mark.parametrize("shards", [1, 2])
def test_compression(compare, options, shards):
    compare(lambda connect: two_workers(connect, **options()), adam, shards)


def test_mutual_tls_and_a_token(compare, tmp_path):
    authority, trusted, own = trustme.CA(), tmp_path / "ca.pem", tmp_path / "own.pem"
    authority.cert_pem.write_to_path(trusted)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)

    def access(purpose="CLIENT_AUTH"):
        context = ssl.create_default_context(ssl.Purpose[purpose], cafile=trusted)
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_cert_chain(own)
        return {"tls": context, "token": "short"}

    def program(connect):
        right = access("SERVER_AUTH")
        for wrong in ({"token": "wrong"}, {"token": None}, {"tls": None}):
            with pytest.raises(gp.AuthenticationError):
                connect(0, **right | wrong)
        return two_workers(connect, **right)

    compare(program, adam, 1, access)


@pytest.mark.parametrize(
    "strategy", [("weighted",), ("arithmetic",), ("ema", 0.9), ("momentum", 0.5)]
)
def test_rounds_of_parameters(compare, strategy):
    def settings():
        return {
            "strategy": getattr(gp.AveragingStrategy, strategy[0])(*strategy[1:]),
            "num_nodes": 3,
        }

    def program(connect):
        with connect(0) as first, connect(1) as second, connect(2) as third:
            first.initialize_parameters(samples.model(0), buffers=BUFFERS)
            seen = [first.submit_update(samples.model(1)), second.submit_update(samples.model(2))]
            seen += [third.force_aggregation(), third.pull_parameters()]
            third.leave()
            seen += [
                c.submit_update(samples.model(n), weight=n) for n, c in ((3, first), (4, second))
            ]
            return [*seen, first.pull_parameters()]

    compare(program, settings)


def test_refusals_and_stats(compare):
    def program(connect):
        with connect(0) as first, connect(1) as second:
            with pytest.raises(gp.NotInitializedError):
                first.push_gradients([np.ones(2)])
            first.initialize_parameters([np.zeros(2)])
            with pytest.raises(gp.TensorMismatchError):
                second.initialize_parameters([np.zeros(3)])
            with pytest.raises(gp.NonFiniteError):
                first.push_gradients([np.full(2, np.nan)])
            first.push_gradients([np.ones(2)])
            with pytest.raises(gp.DuplicateUpdateError):
                first.push_gradients([np.ones(2)])
            second.push_pull([np.ones(2)])
            with pytest.raises(gp.StaleUpdateError):
                first.push_gradients([np.ones(2)], staleness=gp.Staleness(0), base_version=0)
            first.push_gradients([np.ones(2)], staleness=gp.Staleness(None, 0.5), base_version=0)
            stats = dataclasses.asdict(first.get_server_stats())
        for measured in ("memory_usage_mb", "bytes_received", "bytes_sent"):
            assert stats.pop(measured) > 0
        assert stats.pop("rounds_per_second") >= 0
        for worker in stats["workers"]:
            assert worker.pop("seconds_since_update") >= 0
        return stats

    compare(program, adam)


@pytest.mark.parametrize("direction", [UP, DOWN])
def test_a_cut_push_is_resent_and_counts_once(released, transport, direction):
    def connect(address):
        gp.kept_for_the_test = gp.ParameterServerClient(address, 0, transport=transport)
        gp.kept_for_the_test.pull_parameters()

    def push():
        with gp.kept_for_the_test as client:
            return client.push_pull([np.ones(4)])["0"].tolist()

    server = gp.ParameterServer(optimizer=gp.optim.SGD(1.0))
    server.initialize([np.zeros(4)])
    with gp.serve(server) as endpoint, Proxy(endpoint.address) as proxy:
        released.call(connect, proxy.address)
        proxy.cut(direction, 25)
        assert released.call(push) == [-1] * 4
        assert proxy.disarm()
    assert (server.current_round(), server.stats().total_pushes) == (1, 1)


def test_the_asyncio_client_and_async_sgd(compare):
    def program(connect):
        async def start():
            async with connect(1, gp.AsyncParameterServerClient) as client:
                await client.initialize_parameters(samples.model(0), buffers=BUFFERS)
                return await client.push_pull(samples.model(1), optimizer=gp.optim.SGD(0.1))

        with connect(0) as client:
            seen = [asyncio.run(start())]
            with gp.AsyncSGD(gp.AsyncSGDConfig(0.1, 0.5), 0, client) as optimizer:
                for step in range(3):
                    optimizer.step(samples.model(step))
                return [*seen, optimizer.get_parameters()]

    compare(program, dict)


@pytest.mark.parametrize("shards", [1, 2])
def test_the_numpy_wrapper_uploads_and_downloads_optimizer_state(compare, shards):
    def program(connect):
        def train(weights, state=None, **where):
            adamw = gp.optim.AdamW(0.01)
            with gp.DistributedOptimizer(weights, adamw, buffers=BUFFERS, **where) as optimizer:
                if state is not None:
                    optimizer.load_state_dict(state)
                for step in range(2):
                    optimizer.step({"long": samples.model(step)["long"], "scalar": np.float32(1)})
                return optimizer.state_dict()

        state = train(weights := samples.model(0))
        with connect(0) as client:
            return weights, train(weights, state, strategy="parameter_server", server=client)

    compare(program, lambda: {"num_nodes": 1}, shards)


def test_the_torch_wrappers(compare):
    def program(connect):
        import torch

        import gradpool.torch

        def train(wrap):
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
            groups = [{"params": each.parameters()} for each in model]
            groups[1]["lr"] = 0.1
            with (
                connect(0) as client,
                wrap(model, torch.optim.SGD(groups, 0.01, 0.9), client) as opt,
            ):
                for _ in range(5):
                    opt.zero_grad()
                    model(torch.randn(8, 4)).sin().mean().backward()
                    opt.step()
                state = opt.state_dict()["state"]
            return model.state_dict(), state

        return (
            train(
                lambda model, sgd, client: gradpool.torch.DistributedOptimizer(
                    model, sgd, "parameter_server", server=client
                )
            ),
            train(
                lambda model, sgd, client: gradpool.torch.DiLoCo(
                    model, sgd, client, 0, sync_every=2
                )
            ),
        )

    compare(program, lambda: {"expected_updates_per_round": "all"})


@pytest.mark.parametrize("released_rank", [0, 1])
def test_ranks_of_two_releases_refuse_each_other_by_name(released, transport, released_rank):
    def join(rank, address):
        try:
            gp.Group(rank, 2, address, transport=transport)
        except gp.GradpoolError as error:
            return str(error)

    with reserved_address() as address, ThreadPoolExecutor(1) as threads:
        ours = threads.submit(join, 1 - released_rank, address)
        assert "different releases of gradpool" in released.call(join, released_rank, address)
        assert "different releases of gradpool" in ours.result()
