"""Network namespaces as hosts on one bridge, which has no link to anything outside.

    with cluster(2, rate="1gbit") as (a, b):
        run_ranks(4, work, hosts=[a, a, b, b], env={"GRADPOOL_TOKEN": "secret"})
        a.bytes_sent()

    with cluster(2, rtt_ms=[0, 100], loss=[0, 0.001], congestion="cubic") as (near, far):
        endpoint = near.call(gp.serve, server, f"{near.ip}:0", token="secret")

A test that uses them is skipped without iproute2 or the privilege.
"""

import contextlib
import ctypes
import dataclasses
import itertools
import json
import os
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import PIPE

import pytest

_CLONE_NEWNET = 0x40000000
_CLONE_NEWNS = 0x20000
_MS_BIND = 0x1000
_MS_PRIVATE_TREE = 0x40000 | 0x4000  # MS_PRIVATE | MS_REC
_DELAY_LINE = Path(__file__).with_name("delay_line.py")
INTERFACE = "eth0"


@dataclasses.dataclass(frozen=True)
class Host:
    name: str
    ip: str

    @property
    def mac(self):
        return "02:00:" + ":".join(f"{int(part):02x}" for part in self.ip.split("."))

    def call(self, function, *args, **options):
        """What `function` returns on this host, where the sockets and threads it makes stay."""
        with ThreadPoolExecutor(1, initializer=enter, initargs=(self.name,)) as thread:
            return thread.submit(function, *args, **options).result()

    def command(self, *argv):
        """A command line that runs `argv` on this host."""
        return ["ip", "netns", "exec", self.name, *argv]

    def bytes_sent(self):
        """By the interface's own counter, which leaves out loopback."""
        [link] = json.loads(_run(f"ip -n {self.name} -json -stats link show {INTERFACE}"))
        return link["stats64"]["tx"]["bytes"]

    def is_listening(self):
        """Whether any TCP socket of this host is."""
        return bool(_run(f"ip netns exec {self.name} ss --no-header --listening --tcp"))

    def connections(self):
        """How many of this host's TCP sockets are connected."""
        return _run(f"ip netns exec {self.name} ss --no-header --tcp").count(b"ESTAB")

    def allow_socket_buffers(self, size):
        """Lets TCP's buffers grow to `size` bytes each way, as an administrator could."""
        for name in "tcp_wmem", "tcp_rmem":
            self.call(Path(f"/proc/sys/net/ipv4/{name}").write_text, f"4096 131072 {size}")

    def add_address(self, ip):
        _run(f"ip -n {self.name} address add {ip}/24 dev {INTERFACE}")

    def send_into_the_void(self, ip):
        """Makes what this host sends to `ip` vanish without an error, as at a firewall."""
        _run(f"ip -n {self.name} neighbour add {ip} lladdr 02:00:00:00:00:01 dev {INTERFACE}")

    def unplug(self):
        """Drops every packet from now on, without a word to either side."""
        _run(f"ip -n {self.name} link set {INTERFACE} down")


@contextlib.contextmanager
def loopback_only():
    """The name of a new namespace that has nothing but loopback."""
    name = f"gradpool-{secrets.token_hex(4)}"
    try:
        _run(f"ip netns add {name}")
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs iproute2 and the privilege to make network namespaces")
    try:
        _run(f"ip -n {name} link set lo up")
        yield name
    finally:
        _run(f"ip netns delete {name}")


@contextlib.contextmanager
def cluster(count, *, rate=None, rtt_ms=0, loss=0, congestion=None):
    """`count` hosts, each with a link to the bridge. An option may be a list of one for each link.

    Args:
        rate: A limit each way, such as "1gbit".
        rtt_ms: What the link adds to a round trip. One between two hosts crosses two links.
        loss: The share of its packets that the link drops, each way.
        congestion: The hosts' congestion control, such as "cubic". Under "lock cubic" a socket
            cannot choose another, as on machines that deny BBR to ordinary users.
    """
    options = [o if isinstance(o, list) else [o] * count for o in (rate, rtt_ms, loss, congestion)]
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(loopback_only())
        _run(f"ip -n {switch} link add name br0 up type bridge")
        hosts = [
            Host(stack.enter_context(loopback_only()), f"10.77.0.{index + 1}")
            for index in range(count)
        ]
        for index, (host, *link) in enumerate(zip(hosts, *options, strict=True)):
            _plug(stack, switch, f"port{index}", host, *link)
        if any(options[1]):  # ARP would add a round trip to the first connection
            for host, other in itertools.permutations(hosts, 2):
                _run(
                    f"ip -n {host.name} neighbour add {other.ip} lladdr {other.mac} dev {INTERFACE}"
                )
        yield hosts


def _plug(stack, switch, port, host, rate, rtt_ms, loss, congestion):
    """Joins a host to a port of the switch."""
    if rtt_ms or loss:
        far = f"{port}far"
        words = [sys.executable, "-I", "-S", _DELAY_LINE, port, far, str(rtt_ms / 2), str(loss)]
        line = subprocess.Popen(["ip", "netns", "exec", switch, *words], stdin=PIPE, stdout=PIPE)
        stack.enter_context(line)
        stack.callback(line.kill)  # forked children may hold its stdin open
        assert line.stdout.readline(), "the delay line did not start"
        _run(f"ip -n {switch} link set {port} txqueuelen 10000")
        _run(f"ip -n {switch} link set {far} txqueuelen 10000 name {INTERFACE} netns {host.name}")
    else:
        _run(f"ip -n {switch} link add name {port} type veth peer {INTERFACE} netns {host.name}")
    _run(f"ip -n {switch} link set {port} up master br0")
    _run(f"ip -n {host.name} address add {host.ip}/24 dev {INTERFACE}")
    _run(f"ip -n {host.name} link set {INTERFACE} address {host.mac} up")
    if congestion is not None:
        _run(f"ip -n {host.name} route replace 10.77.0.0/24 dev {INTERFACE} congctl {congestion}")
    if rate is not None:
        limit = f"root tbf rate {rate} burst 256kb latency {max(50, rtt_ms)}ms"
        _run(f"tc -n {host.name} qdisc add dev {INTERFACE} {limit}")
        _run(f"tc -n {switch} qdisc add dev {port} {limit}")


def enter(name):
    """Moves the calling thread, and those it starts later, into a namespace."""
    with open(f"/run/netns/{name}") as file:
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def use_hosts_file(path):
    """Makes `path` the /etc/hosts of the calling thread, and of those it starts later."""
    libc = ctypes.CDLL(None, use_errno=True)
    if (
        libc.unshare(_CLONE_NEWNS)
        or libc.mount(None, b"/", None, _MS_PRIVATE_TREE, None)  # so that no other process sees it
        or libc.mount(bytes(path), b"/etc/hosts", None, _MS_BIND, None)
    ):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _run(command):
    return subprocess.run(command.split(), check=True, capture_output=True, timeout=30).stdout
