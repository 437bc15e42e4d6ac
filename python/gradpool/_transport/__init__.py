"""Authenticated, framed connections over TCP and Unix sockets. Knows nothing of training."""

from .address import Address, is_loopback
from .connection import Broken, Connection, Stalled, too_long
from .credentials import Credentials, Principal, Tls
from .deadline import Cancelled, Deadline, Expired, Patience
from .dial import check_transport, dial, dial_any
from .lanes import Lanes
from .listener import Listener
from .tokens import Claims

__all__ = [
    "Address",
    "Broken",
    "Cancelled",
    "Claims",
    "Connection",
    "Credentials",
    "Deadline",
    "Expired",
    "Lanes",
    "Listener",
    "Patience",
    "Principal",
    "Stalled",
    "Tls",
    "check_transport",
    "dial",
    "dial_any",
    "is_loopback",
    "too_long",
]
