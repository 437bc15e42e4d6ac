"""What one side of a connection proves itself with, and what it expects of the other."""

import dataclasses
import os
import ssl
import warnings
from typing import NamedTuple, TypeAlias

from .._base import checks
from .._base.wording import quoted
from .tokens import Claims, claims_of

# A user's `tls` argument. None has a token encrypt every link that leaves loopback, True those on
# loopback too, and False none. A context brings the user's own certificates.
Tls: TypeAlias = ssl.SSLContext | bool | None


@dataclasses.dataclass(frozen=True)
class Credentials:
    """A user's `token`, `tls` and `insecure` arguments, checked and with the environment read."""

    token: bytes = dataclasses.field(default=b"", repr=False)  # empty for none
    tls: Tls = None
    insecure: bool = False
    ticket: bytes = dataclasses.field(default=b"", repr=False)  # see `handshake.LocalOffer`

    @classmethod
    def of(cls, token: object, tls: object, insecure: object = False) -> "Credentials":
        """The defaults are $GRADPOOL_TOKEN and $GRADPOOL_TLS."""
        if not isinstance(token, str | bytes | None):
            raise TypeError(f"token must be a string, not {type(token).__name__}")
        if not isinstance(tls, ssl.SSLContext | bool | None):
            raise TypeError(f"tls must be an ssl.SSLContext or a bool, not {type(tls).__name__}")
        if token is None:
            variable = os.environb.get(b"GRADPOOL_TOKEN", b"")
            token = trimmed_token(variable) or variable  # blanks alone must not turn the token off
        if tls is True and not token:
            raise ValueError(
                "tls=True needs a token, by which each side recognises the other; set "
                "$GRADPOOL_TOKEN, or pass an ssl.SSLContext"
            )
        if tls is None and _tls_is_turned_off():
            tls = False
        token = os.fsencode(token)
        if claims_of(trimmed := trimmed_token(token)) is not None:  # which refuses a damaged one
            token = trimmed  # whitespace may be part of a root, but never of a derived token
        return cls(token, tls, checks.flag("insecure", insecure))

    @property
    def claims(self) -> Claims | None:
        """What the token says of its holder, if it is a derived one."""
        return claims_of(self.token)

    @property
    def context(self) -> ssl.SSLContext | None:
        """The user's own TLS context."""
        return self.tls if isinstance(self.tls, ssl.SSLContext) else None

    @property
    def token_encrypts(self) -> bool:
        """Whether connections use TLS with a throwaway certificate, for which the token vouches."""
        return bool(self.token) and self.tls in (None, True)

    @property
    def own_user_only(self) -> bool:
        """Whether nothing but its user id can show that the peer is welcome."""
        certified = self.context is not None and self.context.verify_mode == ssl.CERT_REQUIRED
        return not (self.token or self.insecure or certified)

    def warn_if_unverified(self, stacklevel: int = 2) -> None:
        """Warns of a TLS context that would connect to any certificate at all.

        Whoever connects calls this once, at construction. `stacklevel` counts from that caller.
        """
        tls = self.context
        if tls and tls.protocol != ssl.PROTOCOL_TLS_SERVER and tls.verify_mode == ssl.CERT_NONE:
            warnings.warn(
                "the tls= context verifies nobody (its verify_mode is ssl.CERT_NONE), so anyone on "
                "the path can read and change the tensors, even with a token; connect with "
                "ssl.create_default_context(cafile=...), or set verify_mode = ssl.CERT_REQUIRED",
                stacklevel=stacklevel + 1,
            )


class Principal(NamedTuple):
    """What the client of a connection has proved about itself. Under `insecure`, maybe nothing."""

    knows_token: bool = False
    uid: int | None = None  # as the kernel gave it, where the listener admits only its own user
    certificate: bytes = b""  # in DER, if the user's own TLS has verified one on this connection
    claims: Claims | None = None  # if its token is derived from the listener's


def trimmed_token(text: bytes) -> bytes:
    """The token in a file's or a variable's text, whichever editor or shell it came through.

    A byte-order mark, the whitespace around it and Windows' line ends are no part of it.
    """
    token = text.decode("utf-8-sig", "surrogateescape").strip().replace("\r\n", "\n")
    return token.encode(errors="surrogateescape")


def _tls_is_turned_off() -> bool:
    value = os.environ.get("GRADPOOL_TLS", "").strip()
    if value not in ("", "0", "1"):
        raise ValueError(f"$GRADPOOL_TLS must be 0 or 1, not {quoted(value)}")
    return value == "0"
