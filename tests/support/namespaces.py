"""Network namespaces as hosts on one bridge, which has no link to anything outside.

    with cluster(2, rate="1gbit") as (a, b):
        run_ranks(4, work, hosts=[a, a, b, b], env={"GRADPOOL_TOKEN": "secret"})
        a.bytes_sent()

A test that uses them is skipped without iproute2 or the privilege.
"""

import contextlib
import ctypes
import dataclasses
import json
import os
import secrets
import subprocess

import pytest

_CLONE_NEWNET = 0x40000000
_CLONE_NEWNS = 0x20000
_MS_BIND = 0x1000
_MS_PRIVATE_TREE = 0x40000 | 0x4000  # MS_PRIVATE | MS_REC
INTERFACE = "eth0"


@dataclasses.dataclass(frozen=True)
class Host:
    name: str
    ip: str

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
def cluster(count, *, rate=None):
    """`count` hosts. `rate`, such as "1gbit", or a list of one for each, limits links each way."""
    rates = rate if isinstance(rate, list) else [rate] * count
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(loopback_only())
        _run(f"ip -n {switch} link add name br0 up type bridge")
        hosts = []
        for index in range(count):
            host = Host(stack.enter_context(loopback_only()), f"10.77.0.{index + 1}")
            _run(
                f"ip -n {switch} link add name port{index} up master br0 "
                f"type veth peer name {INTERFACE} netns {host.name}"
            )
            _run(f"ip -n {host.name} address add {host.ip}/24 dev {INTERFACE}")
            _run(f"ip -n {host.name} link set {INTERFACE} up")
            if rates[index] is not None:
                limit = f"root tbf rate {rates[index]} burst 256kb latency 50ms"
                _run(f"tc -n {host.name} qdisc add dev {INTERFACE} {limit}")
                _run(f"tc -n {switch} qdisc add dev port{index} {limit}")
            hosts.append(host)
        yield hosts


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
