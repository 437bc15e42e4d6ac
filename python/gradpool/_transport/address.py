"""Network addresses in the form that users write them, host:port, and what they resolve to."""

import contextlib
import ipaddress
import re
import socket
from typing import Any, NamedTuple

from .._base.wording import quoted

_FORM = re.compile(
    r"(?:tcp://)?(?:\[(?P<v6>[^\]]+)\]|(?P<host>[\w.-]+)):(?P<port>\d{1,5})", re.ASCII
)
_NOT_A_MACHINE = re.compile(r"^[\d.]+$|:|localhost|loopback", re.IGNORECASE)


class Address(NamedTuple):
    """A TCP address. `host` is a name or an IP address, without brackets."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: object) -> "Address":
        """Reads host:port, tcp://host:port or [::1]:port."""
        if not isinstance(text, str):
            raise TypeError(f"an address is a string such as '127.0.0.1:5000', not {quoted(text)}")
        match = _FORM.fullmatch(text)
        if match is None or int(match["port"]) > 65535 or not _well_formed(match):
            raise ValueError(
                f"malformed address {quoted(text)}; expected host:port, tcp://host:port or "
                f"[::1]:port, with a port up to 65535{suggested_address(text)}"
            )
        return cls(match["v6"] or match["host"], int(match["port"]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def resolve(self) -> list[tuple[socket.AddressFamily, Any]]:
        """Each socket address this stands for, IPv4 first. Raises OSError."""
        found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        return sorted(((f[0], f[4]) for f in found), key=lambda f: f[0] != socket.AF_INET)

    @property
    def names_a_machine(self) -> bool:
        """Whether `host` is a name that other machines could use too.

        An IP address is not, and neither is a name for loopback itself, such as localhost.
        """
        return not _NOT_A_MACHINE.search(self.host)


def suggested_address(text: str) -> str:
    """For a bare port or a URL, the end of a message that offers what was probably meant."""
    if port := re.fullmatch(r":?(\d{1,5})", text, re.ASCII):
        return f"; on this machine, that port is 127.0.0.1:{port[1]}"
    return "; leave out the http://" if text.startswith("http://") else ""


def _well_formed(match: re.Match[str]) -> bool:
    try:
        if match["v6"]:
            ipaddress.IPv6Address(match["v6"])
        else:
            match["host"].encode("idna")  # refuses empty and overlong labels
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    """Whether a host is a loopback IP address. A name is not looked up."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return False
