"""An S3 server on loopback, and relays in front of it that fail as a cloud's store does.

obstore asks the cloud's metadata addresses for credentials that it lacks. So whatever uses this
module runs in a network namespace with nothing but loopback, with made-up keys and an endpoint:

    def test_something():
        isolated(scenario)      # a function of the test's module, called in such a namespace

The server is moto's. With $GRADPOOL_TEST_WEED naming SeaweedFS's `weed`, it is that instead.
"""

import collections
import contextlib
import http.client
import http.server
import os
import pathlib
import socket
import subprocess
import sys
import tempfile
import threading
import time

from .namespaces import loopback_only

BUCKET = "jobs"
_TESTS = pathlib.Path(__file__).parents[1]


def run_isolated(*arguments, **options):
    """Runs Python with these arguments in a new namespace."""
    with loopback_only() as namespace:
        path = os.pathsep.join([str(_TESTS), str(_TESTS.parent)])
        kept = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
        command = ["ip", "netns", "exec", namespace, sys.executable, *map(str, arguments)]
        return subprocess.run(command, env=kept | {"PYTHONPATH": path}, text=True, **options)


def isolated(function, *arguments, timeout=110):
    source = "import runpy, sys; runpy.run_path(sys.argv[1])[sys.argv[2]](*sys.argv[3:])"
    where = function.__code__.co_filename, function.__name__
    done = run_isolated("-c", source, *where, *arguments, capture_output=True, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr


def is_isolated():
    return [name for _, name in socket.if_nameindex() if _is_up(name)] == ["lo"]


def _is_up(interface):
    shown = subprocess.run(["ip", "link", "show", "up", "dev", interface], capture_output=True)
    return bool(shown.stdout.strip())


def variables(port):
    """What sends obstore to a port of loopback."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_REGION": "us-east-1",
    }


@contextlib.contextmanager
def server():
    """The port of an S3 server with the empty `BUCKET`. This process's variables point to it."""
    assert is_isolated(), "start this with isolated() or run_isolated()"
    port = 8333  # the namespace is this process's own
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", _MOTO, str(port)]
        if weed := os.environ.get("GRADPOOL_TEST_WEED"):
            command = [weed, "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", f"-s3.port={port}"]
            command += ["-ip.bind=127.0.0.1", "-volume.max=64", "-master.volumeSizeLimitMB=256"]
            command += ["-master.telemetry=false"]
        environment = os.environ | variables(port)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env=environment, cwd=folder, **quiet) as process:
            try:
                os.environ.update(variables(port))
                _make_bucket(port, process)
                yield port
            finally:
                process.kill()


# moto checks a condition and then writes, so of two racing creates both could win. S3 lets one.
# So requests take turns, but for a checkpoint's upload, whose key is its own and has no condition.
_MOTO = """
import sys, threading
from moto.moto_server.werkzeug_app import create_backend_app
from werkzeug.serving import run_simple
from werkzeug.wrappers import Response
import io

app, lock = create_backend_app("s3"), threading.Lock()

def serialised(environ, start_response):
    body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
    if len(body) < int(environ.get("CONTENT_LENGTH") or 0):
        return Response(status=400)(environ, start_response)
    environ["wsgi.input"] = io.BytesIO(body)
    if "/checkpoints/" in environ["PATH_INFO"] and environ["REQUEST_METHOD"] == "PUT":
        return list(app(environ, start_response))
    with lock:
        return list(app(environ, start_response))

run_simple("127.0.0.1", int(sys.argv[1]), serialised, threaded=True)
"""


def _make_bucket(port, process):
    import botocore.exceptions
    import botocore.session

    keys = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up"}
    client = botocore.session.Session().create_client(
        "s3", "us-east-1", endpoint_url=f"http://127.0.0.1:{port}", **keys
    )
    end = time.monotonic() + 90
    while True:
        assert process.poll() is None and time.monotonic() < end, "the S3 server did not start"
        with contextlib.suppress(OSError, botocore.exceptions.ClientError):
            socket.create_connection(("127.0.0.1", port)).close()
            with contextlib.suppress(client.exceptions.BucketAlreadyOwnedByYou):
                client.create_bucket(Bucket=BUCKET)
            client.put_object(Bucket=BUCKET, Key="ready", Body=b"ready")
            return
        time.sleep(0.1)


class Relay(http.server.ThreadingHTTPServer):
    """Passes requests on to the store, but for those to which `fault(method, path)` gives:

    a status             answers with that, and passes nothing on
    "hang up"            passes nothing on, and does not answer
    "lose reply"         passes the request on, and does not answer
    "ignore condition"   passes it on as a plain put
    seconds, a float     passes it on after that long
    """

    request_queue_size = 128  # a reader opens 16 connections at once

    def __init__(self, store_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.store_port = store_port
        self.env = variables(self.server_port)
        self.fault = lambda method, path: None
        self.faults = collections.Counter()
        self.requests = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # as when the client is killed
            super().handle_error(request, client_address)

    def __exit__(self, *exc_info):
        self.shutdown()
        super().__exit__(*exc_info)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        size = int(self.headers.get("Content-Length", 0))
        body, fault = self.rfile.read(size), self.server.fault(self.command, self.path)
        self.server.requests.append((self.command, self.path))
        self.server.faults[fault] += 1
        if fault == "hang up" or len(body) < size:
            self.close_connection = True
            return
        if isinstance(fault, int):
            code = {403: "InvalidAccessKeyId", 501: "NotImplemented"}.get(fault, "SlowDown")
            text = f"<Error><Code>{code}</Code></Error>".encode()
            return self.answer(fault, [("Content-Length", len(text))], text)
        if isinstance(fault, float):
            time.sleep(fault)
        if fault == "ignore condition":
            del self.headers["If-None-Match"]
        store = http.client.HTTPConnection("127.0.0.1", self.server.store_port, timeout=60)
        with contextlib.closing(store):
            store.request(self.command, self.path, body, dict(self.headers))
            response = store.getresponse()
            content = response.read()
        if fault == "lose reply":
            self.close_connection = True
            return
        left_out = {"connection", "transfer-encoding"}
        headers = [each for each in response.getheaders() if each[0].lower() not in left_out]
        if response.getheader("Content-Length") is None:
            headers.append(("Content-Length", len(content)))
        self.answer(response.status, headers, content)

    do_GET = do_PUT = do_HEAD = do_POST = do_DELETE = relay

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass
