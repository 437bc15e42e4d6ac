"""Tokens that are derived from the root token, and may do less than it.

    gp1:worker=3:max-weight=500.0:expires=1798711200000:KEY        gp1:observer:KEY

KEY is the HMAC of the claims before it, under the root. A client sends the claims and proves the
whole token, which the server derives again. So the server keeps no table of tokens, and whoever
edits a claim holds a token that the server does not arrive at.
"""

import datetime
import hmac
import math
import os
import re
import time
from typing import NamedTuple

from .._base import checks
from ..errors import AuthenticationError

_PREFIX = b"gp1:"
_CLAIMS = re.compile(
    rb"gp1:(?:observer|worker=(?P<worker>\d{1,19})(?::max-weight=(?P<weight>[0-9.e+-]{1,32}))?)"
    rb"(?::expires=(?P<expires>-?\d{1,18}))?"
)
_KEY = re.compile(rb"[0-9a-f]{64}")
_HMAC_BLOCK_BYTES = 64  # of SHA-256


class Claims(NamedTuple):
    """What a derived token says of its holder."""

    worker_id: int | None = None  # None for an observer
    max_weight: float | None = None
    expires: int | None = None  # in milliseconds since 1970

    @classmethod
    def decode(cls, text: bytes) -> "Claims":
        """Takes only what `encode` gives, so that no two tokens have the same claims."""
        try:
            if match := _CLAIMS.fullmatch(text):
                worker, weight, expires = match.groups()
                claims = cls(
                    checks.integer("worker", int(worker)) if worker else None,
                    checks.number("weight", float(weight), above=0) if weight else None,
                    int(expires) if expires else None,
                )
                if claims.encode() == text:
                    return claims
        except ValueError:
            pass
        raise _damaged()

    def encode(self) -> bytes:
        parts = ["observer" if self.worker_id is None else f"worker={self.worker_id}"]
        if self.max_weight is not None:
            parts.append(f"max-weight={self.max_weight!r}")
        if self.expires is not None:
            parts.append(f"expires={self.expires}")
        return _PREFIX + ":".join(parts).encode()

    def token(self, root: bytes) -> bytes:
        text = self.encode()
        return text + b":" + sign(root, text).hex().encode()

    @property
    def holder(self) -> str:
        return "an observer" if self.worker_id is None else f"worker {self.worker_id}"

    @property
    def seconds_left(self) -> float:
        """By this machine's clock. Only the server's counts."""
        return math.inf if self.expires is None else self.expires / 1000 - time.time()


def claims_of(token: bytes) -> Claims | None:
    """A derived token's claims, which only the root's holder can verify. None for a root."""
    if not token.startswith(_PREFIX):
        return None
    text, _, key = token.rpartition(b":")
    if not _KEY.fullmatch(key):
        raise _damaged()
    return Claims.decode(text)


def derive_token(
    root: str,
    *,
    worker_id: int | None = None,
    max_weight: float | None = None,
    expires: datetime.timedelta | None = None,
) -> str:
    """A token for one worker, or for an observer, of the servers whose token is `root`.

    A worker may pull, and contribute under its own id. An observer may see `stats()`, and no
    tensor. Anything else raises `AuthenticationError`.

    Args:
        root: The server's token. A derived token's holder can test guesses at it, so it must be
            random, as `gradpool token` makes it.
        worker_id: The only id under which it contributes. Without one, the token is an observer's.
        max_weight: The most that one contribution may weigh.
        expires: How long from now the server accepts it.
    """
    if not isinstance(root, str):
        raise TypeError(f"root must be the server's token, a string, not {type(root).__name__}")
    if not root:
        raise ValueError("root is empty; pass the server's token")
    if claims_of(secret := os.fsencode(root)) is not None:
        raise ValueError("this token is itself derived; only the server's own can derive others")
    if worker_id is not None:
        worker_id = checks.integer("worker_id", worker_id)
    if max_weight is not None:
        max_weight = checks.number("max_weight", max_weight, above=0)
        if worker_id is None:
            raise ValueError("max_weight needs worker_id, since an observer contributes nothing")
    if not isinstance(expires, datetime.timedelta | None):
        raise TypeError(f"expires must be a datetime.timedelta, not {type(expires).__name__}")
    end = None if expires is None else round(1000 * (time.time() + expires.total_seconds()))
    return Claims(worker_id, max_weight, end).token(secret).decode()


def sign(key: bytes, text: bytes) -> bytes:
    """HMAC-SHA256, under a key of any length."""
    # OpenSSL in FIPS mode refuses a key under 112 bits. HMAC pads a key with zeros to a whole block
    # anyway, so padding it here changes nothing.
    return hmac.digest(key.ljust(_HMAC_BLOCK_BYTES, b"\0"), text, "sha256")


def _damaged() -> AuthenticationError:
    return AuthenticationError(
        "the token begins as a worker's or an observer's does, but is cut short or altered; copy "
        "the whole line that `gradpool token` printed"
    )
