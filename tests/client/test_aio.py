import asyncio
import gc
import inspect
import logging
import os
import pickle
import threading

import numpy as np
import pytest

import gradpool as gp
from support.ranks import reserved_address, run_ranks
from support.servers import eventually, f32

SGD = gp.optim.SGD(1)


def client_threads():
    return [thread for thread in threading.enumerate() if thread.name == "gradpool-asyncio"]


@pytest.fixture(autouse=True)
def _no_thread_left_and_nothing_logged(caplog):
    yield
    assert not client_threads()
    gc.collect(0)
    assert not [r for r in caplog.get_records("call") if r.levelno >= logging.ERROR]


def connect(rig, worker_id=None, **options):
    if rig.transport != "local":
        options["transport"] = rig.transport
    return gp.AsyncParameterServerClient(rig.target(), worker_id, **options)


async def until(condition):
    await asyncio.to_thread(eventually, condition)


def test_it_has_the_blocking_clients_whole_interface():
    def interface(cls):
        return {
            name: inspect.signature(member)
            for name, member in inspect.getmembers(cls, inspect.isfunction)
            if not name.startswith("_") or name == "__init__"
        }

    assert interface(gp.AsyncParameterServerClient) == interface(gp.ParameterServerClient)


def test_every_method_passes_its_arguments_on(rig):
    server = rig.start(num_nodes=2)

    async def main():
        async with connect(rig, 0) as client, connect(rig, 1) as other:
            assert client.transport == rig.transport
            model = {"w": f32(0), "mean": f32(0)}
            assert await client.initialize_parameters(model, buffers=["mean"])
            assert not await client.submit_update({"w": f32(8), "mean": f32(8)}, weight=3)
            assert await other.submit_update(model)
            assert (await client.snapshot(min_version=1))["w"] == 6

            gradients = await client.gradient_arrays()
            gradients["w"][:], gradients["mean"][:] = 4, 1
            half = gp.Staleness(factor=0.5)
            late = {"optimizer": SGD, "staleness": half, "base_version": 0}
            assert await client.push_gradients(gradients, **late) == 2
            await client.force_aggregation()
            out = {"w": f32(0)}
            await client.pull_parameters(["w"], out=out, min_version=2)
            assert (out["w"], client.get_local_version()) == (4, 2)

            await other.leave()
            await client.push_pull(gradients, out=model, **late)
            assert (model["w"], model["mean"]) == (3, 1)
            with pytest.raises(gp.NonFiniteError):
                await client.push_pull({"w": f32(np.nan)}, optimizer=SGD)
            assert (await client.get_server_stats()).current_version == 3

    asyncio.run(main())
    assert server.stats().active_workers == 0


def test_dozens_on_one_loop_wait_on_one_round(rig):
    count = 48
    rig.start([f32(0)], num_nodes=count, optimizer=SGD)

    async def worker(k):
        async with connect(rig, k) as client:
            return [(await client.push_pull([f32(2 * k)]))["0"].item() for _ in range(2)]

    async def main():
        return await asyncio.gather(*map(worker, range(count)))

    assert asyncio.run(main()) == [pytest.approx([-47, -94])] * count


def test_it_connects_at_first_use_keeps_order_and_outlives_a_loop(rig):
    server = rig.start([f32(0)], optimizer=SGD)
    client = connect(rig, 0)
    assert (client.transport, client.get_local_version()) == (None, 0)
    assert (server.stats().active_workers, client_threads()) == (0, [])

    async def main():
        return await asyncio.gather(*(client.push_gradients([f32(1)]) for _ in range(5)))

    assert asyncio.run(main()) == [1, 2, 3, 4, 5]
    assert asyncio.run(client.pull_parameters())["0"] == -5
    asyncio.run(client.close())
    asyncio.run(client.close())


def test_a_cancelled_call_lets_go_of_its_arrays_and_keeps_its_push(rig):
    server = rig.start([f32(0)], num_nodes=2, optimizer=SGD, lost_after=1)

    async def main():
        async with connect(rig, 0) as client, connect(rig, 1) as other:
            gradients, out = await client.gradient_arrays(), [f32(77)]
            gradients["0"][:] = 2
            waiting = asyncio.create_task(client.push_pull(gradients, out=out))
            queued = asyncio.create_task(client.force_aggregation())
            await until(server.pending_updates_count)
            queued.cancel()
            while waiting.cancel():  # however often
                await asyncio.sleep(0.01)
            assert waiting.cancelled() and queued.cancelled()
            gradients["0"][:] = 1000
            assert (await other.push_pull([f32(4)]))["0"] == -3
            assert (await client.pull_parameters())["0"] == -3
            assert out[0] == 77

    asyncio.run(main())


def test_a_cancelled_await_does_not_return_while_the_input_is_being_read():
    reading, release, server = threading.Event(), threading.Event(), gp.ParameterServer()

    class Slow:
        def __array__(self, dtype=None, copy=None):
            reading.set()
            release.wait(60)
            return f32(1)

    async def main():
        async with gp.AsyncParameterServerClient(server) as client:
            call = asyncio.create_task(client.initialize_parameters([Slow()]))
            await until(reading.is_set)
            call.cancel()
            finished, _ = await asyncio.wait([call], timeout=0.2)
            release.set()
            assert not finished
            with pytest.raises(asyncio.CancelledError):
                await call

    asyncio.run(main())


def test_a_restart_met_by_a_cancelled_call_is_reported_by_the_next():
    reading, release = threading.Event(), threading.Event()

    class Slow:
        def __array__(self, dtype=None, copy=None):
            reading.set()
            release.wait(60)
            raise gp.ServerRestartedError("met after the caller gave up")

    async def main():
        async with gp.AsyncParameterServerClient(gp.ParameterServer()) as client:
            call = asyncio.create_task(client.initialize_parameters([Slow()]))
            await until(reading.is_set)
            call.cancel()
            release.set()
            with pytest.raises(asyncio.CancelledError):
                await call
            with pytest.raises(gp.ServerRestartedError):
                await client.get_server_stats()
            assert await client.initialize_parameters([f32(1)])

    asyncio.run(main())


def test_the_timeout_includes_the_wait_behind_other_calls(rig):
    rig.start([f32(0)])

    async def main():
        async with connect(rig, timeout=0.5) as client:
            calls = [client.pull_parameters(min_version=1) for _ in range(40)]  # 20 s if it did not
            errors = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 15)
            assert {type(error) for error in errors} == {gp.TimeoutError}
            assert (await client.pull_parameters())["0"] == 0

    asyncio.run(main())


def test_closing_ends_running_and_queued_calls(rig):
    server = rig.start([f32(0)], num_nodes=2, optimizer=SGD)

    async def main():
        client = connect(rig, 0)
        calls = [client.push_pull([f32(1)]), client.force_aggregation()]
        outcomes = asyncio.gather(*calls, return_exceptions=True)
        await until(server.pending_updates_count)
        await asyncio.gather(client.close(), client.close())
        assert ["closed" in str(error) for error in await outcomes] == [True, True]
        with pytest.raises(RuntimeError, match="closed"):
            await client.get_server_stats()

    asyncio.run(main())
    assert server.pending_updates_count() == 1


def test_leaving_by_an_exception_counts_as_a_dropped_connection(rig):
    rig.start([f32(0)], num_nodes=2, optimizer=SGD, lost_after=0)

    async def main():
        async with connect(rig, 1):
            raise KeyError

    with pytest.raises(KeyError):
        asyncio.run(main())
    with pytest.raises(gp.WorkerLostError):
        rig.client(0).push_pull([f32(1)])


def test_connecting_can_be_cancelled_can_fail_and_can_be_tried_again():
    async def main(address):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.05), gp.AsyncParameterServerClient(address):
                pass
        assert not client_threads()
        client = gp.AsyncParameterServerClient(address, connect_timeout=1)
        with pytest.raises(gp.ServerUnavailableError):
            await client.get_server_stats()
        with gp.serve(gp.ParameterServer(), address):
            async with client:
                assert (await client.get_server_stats()).num_parameters == 0

    with reserved_address() as address:
        asyncio.run(main(address))


def test_bad_arguments_raise_at_construction():
    with pytest.raises(TypeError, match="server must be"):
        gp.AsyncParameterServerClient(7)
    with pytest.raises(ValueError, match="transport"):
        gp.AsyncParameterServerClient("127.0.0.1:1", transport="udp")


def test_a_forgotten_client_ends_its_thread():
    client = gp.AsyncParameterServerClient(gp.ParameterServer())
    asyncio.run(client.get_server_stats())
    (thread,) = client_threads()
    del client
    thread.join(20)


def use_across_a_fork(rank):
    client = gp.AsyncParameterServerClient(gp.ParameterServer())
    asyncio.run(client.get_server_stats())
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(RuntimeError, match="fork"):
                asyncio.run(client.get_server_stats())
            asyncio.run(client.close())
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1], asyncio.run(client.get_server_stats()).current_version


@pytest.mark.slow
def test_it_crosses_neither_a_fork_nor_a_pickle():
    assert run_ranks(1, use_across_a_fork) == [(0, 0)]
    with pytest.raises(TypeError, match="pass the server's address"):
        pickle.dumps(gp.AsyncParameterServerClient(gp.ParameterServer()))


def test_the_timeout_includes_connecting():
    async def main(address):
        client = gp.AsyncParameterServerClient(address, timeout=0.1, connect_timeout=1000)
        calls = [client.get_server_stats() for _ in range(3)]
        errors = await asyncio.gather(*calls, return_exceptions=True)
        await client.close()
        return errors

    with reserved_address() as address:
        assert [type(error) for error in asyncio.run(main(address))] == [gp.TimeoutError] * 3


@pytest.mark.parametrize("call", ["pull_parameters", "snapshot"])
def test_a_pull_that_was_cancelled_too_late_to_stop_it_does_not_make_the_client_fresh(rig, call):
    server = rig.start([f32(0)], optimizer=SGD)

    async def main():
        async with connect(rig, 0) as client:
            await client.pull_parameters()
            for _ in range(3):
                server.submit_update(1, [f32(0)])
            pull = asyncio.create_task(getattr(client, call)())
            await asyncio.sleep(0)
            eventually(lambda: client.get_local_version() == 3)  # while the loop stands still
            pull.cancel()
            await asyncio.wait([pull])
            assert pull.cancelled()
            await client.push_pull([f32(1)])
            await client.push_gradients([f32(1)])

    asyncio.run(main())
    assert server.stats().staleness_histogram == {0: 4, 3: 1}
