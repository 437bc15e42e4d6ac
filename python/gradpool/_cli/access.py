"""The token and TLS, from flags. A token is never an argument, where any user could read it."""

import contextlib
import ssl
from collections.abc import Iterator
from pathlib import Path

import click

FILE = click.Path(exists=True, dir_okay=False)

token_file = click.option(
    "--token-file", type=FILE, help="A file that holds the token, instead of $GRADPOOL_TOKEN."
)
tls_key = click.option(
    "--tls-key", type=FILE, help="The certificate's private key, unless its file includes it."
)


def read_token(path: str | None) -> str | None:
    """None leaves the choice to $GRADPOOL_TOKEN."""
    if path is None:
        return None
    token = Path(path).read_text(errors="surrogateescape").strip()
    if not token:
        raise ValueError(f"the token file {path!r} is empty")
    return token


def server_tls(cert: str | None, key: str | None, client_ca: str | None) -> ssl.SSLContext | None:
    if cert is None:
        if key or client_ca:
            raise click.UsageError("--tls-key and --tls-client-ca need --tls-cert")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _identify(context, cert, key)
    if client_ca is not None:
        with _loading("certificates", client_ca):
            context.load_verify_locations(client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def client_tls(
    wanted: bool, ca: str | None, cert: str | None, key: str | None
) -> ssl.SSLContext | None:
    if key and not cert:
        raise click.UsageError("--tls-key needs --tls-cert")
    if not (wanted or ca or cert):
        return None
    with _loading("certificates", ca):
        context = ssl.create_default_context(cafile=ca)
    if cert is not None:
        _identify(context, cert, key)
    return context


def _identify(context: ssl.SSLContext, cert: str, key: str | None) -> None:
    def refuse_to_prompt() -> str:
        raise ValueError(f"the private key in {key or cert!r} is encrypted; give a decrypted copy")

    with _loading("a certificate and its private key", cert, key):
        context.load_cert_chain(cert, key, refuse_to_prompt)


@contextlib.contextmanager
def _loading(what: str, *paths: str | None) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        files = " and ".join(repr(path) for path in paths if path)
        reason = (error.reason or "not in PEM format").lower().replace("_", " ")
        raise ValueError(f"cannot read {what} from {files}: {reason}") from None
