import contextlib
import dataclasses
import http.client
import socket
import subprocess
import sys
import urllib.parse

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import gradpool as gp
from gradpool._cli.monitor import metrics
from gradpool._transport import Address
from support.processes import ServerProcess
from support.servers import f32


def scrape(url):
    connection = http.client.HTTPConnection(url.netloc, timeout=30)  # never through a proxy
    connection.request("GET", f"{url.path}?{url.query}")
    text = connection.getresponse().read().decode()
    connection.close()
    return {
        (sample.name.removeprefix("gradpool_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_metrics_follow_the_server_in_a_fixed_set_of_series_at_the_given_address_only():
    with ServerProcess("--optimizer", "sgd", "--metrics", "127.0.0.1:0") as server:
        url = urllib.parse.urlsplit(server.read_line().split()[-1])
        sockets = psutil.Process(server.pid).net_connections()
        assert {f"{s.laddr.ip}:{s.laddr.port}" for s in sockets} == {server.address, url.netloc}
        empty = scrape(url)
        assert empty["version",] == 0

        for worker_id in range(4):
            with gp.ParameterServerClient(server.address, 1000 * worker_id) as client:
                client.initialize_parameters([f32(0, 0)])
                client.push_pull([f32(3, 4)], base_version=0)
        with gp.ParameterServerClient(server.address, 7) as client:
            with pytest.raises(gp.NonFiniteError):
                client.push_pull([f32(float("nan"), 0)])
            scraped = scrape(url)
        assert server.stop() == 0

    assert scraped.keys() == empty.keys()
    assert {
        ("version",): 4,
        ("pushes_total",): 4,
        ("pulls_total",): 4,
        ("rejected_updates_total",): 1,
        ("gradient_norm",): 5,
        ("refused_workers",): 1,
        ("workers", "connected"): 1,
        ("workers", "disconnected"): 4,
        ("staleness_bucket", "0.0"): 1,
        ("staleness_bucket", "2.0"): 3,
        ("staleness_count",): 4,
        ("staleness_sum",): 0 + 1 + 2 + 3,
    }.items() <= scraped.items()


def test_without_the_extra_one_line_says_what_to_install():
    program = (
        "import sys; sys.modules['prometheus_client'] = None\n"
        "from gradpool._cli import main; main(['serve', '--metrics', '127.0.0.1:0'])"
    )
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60
    )
    [line] = run.stderr.splitlines()
    assert run.returncode == 1 and "gradpool[metrics]" in line


def test_a_lost_worker_is_counted_though_no_round_waits_for_it():
    server = gp.ParameterServer(lost_after=0)
    with pytest.raises(KeyError), gp.ParameterServerClient(server, 3):
        raise KeyError
    with metrics.exported(server.stats, Address("127.0.0.1", 0)) as address:
        assert scrape(urllib.parse.urlsplit(f"http://{address}/metrics"))["workers", "lost"] == 1


def test_a_filtered_scrape_has_just_the_series_that_it_names():
    server = gp.ParameterServer()
    names = "gradpool_pushes_total", "gradpool_worker_steps", "process_open_fds"
    query = urllib.parse.urlencode({"name[]": names}, doseq=True)
    workers = []  # none until the exporter has started

    def stats():
        return dataclasses.replace(server.stats(), workers=workers)

    with (
        metrics.exported(stats, Address("127.0.0.1", 0)) as address,
        gp.ParameterServerClient(server, 3),
    ):
        workers += [dataclasses.replace(each, steps=40) for each in server.stats().workers]
        scraped = scrape(urllib.parse.urlsplit(f"http://{address}/metrics?{query}"))
    assert scraped.pop(("process_open_fds",)) > 0
    assert scraped == {("pushes_total",): 0, ("worker_steps", "3"): 40}


def test_idle_connections_are_capped_and_cut_while_scrapes_go_on(monkeypatch):
    def is_cut(connection):
        return connection.recv(1) == b""

    with (
        metrics.exported(gp.ParameterServer().stats, Address("127.0.0.1", 0)) as address,
        contextlib.ExitStack() as stack,
    ):
        monkeypatch.setattr(metrics, "_CONNECTION_SECONDS", 3600)
        idle = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(60)]
        assert scrape(urllib.parse.urlsplit(f"http://{address}/metrics"))["version",] == 0
        assert all(is_cut(connection) for connection in idle[: -metrics._CONNECTIONS])

        monkeypatch.setattr(metrics, "_CONNECTION_SECONDS", 0.1)
        unfinished = stack.enter_context(socket.create_connection(address, 30))
        unfinished.sendall(b"GET /metrics HTTP/1.0\r\nAccept: ")
        assert is_cut(unfinished)
