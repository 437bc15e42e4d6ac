"""The token and TLS, from flags. A token is never an argument, where any user could read it."""

import contextlib
import os
import ssl
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from .._transport.credentials import Tls, trimmed_token

FILE = click.Path(exists=True, dir_okay=False)
CLIENT_WORDING = {  # for `TerseCommand`
    "token=": "--token-file",
    "tls=False": "--no-tls",
    "tls=": "--tls",
    "insecure=True": "--insecure",
}

# For `TerseCommand` too.
TOKEN_REMEDY = {
    r"option\W+--token(?![\w-])": "use $GRADPOOL_TOKEN or --token-file, since ps shows flags"
}
CLIENT_REMEDIES = TOKEN_REMEDY | {
    r"Missing argument '(ADDRESS|SOURCE)'|option\W+(-p|--(port|host|address|server|bind))\b": (
        "give the address that `gradpool serve` printed, as in 127.0.0.1:5000, or a checkpoint"
    ),
    r"Missing argument 'FILE'": "name the file to write too, as in model.safetensors",
}

token_file = click.option(
    "--token-file", type=FILE, help="A UTF-8 file that holds the token, instead of $GRADPOOL_TOKEN."
)
tls_key = click.option(
    "--tls-key", type=FILE, help="The certificate's unencrypted key, unless its file has it."
)
no_tls = click.option(
    "--no-tls", is_flag=True, help="Keep the token, but do not encrypt. Set it on both sides."
)


def client_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the flags with which a command connects to a server. `client_credentials` reads them."""
    for option in (
        click.option(
            "--insecure", is_flag=True, help="Without a token, accept another user's server."
        ),
        no_tls,
        tls_key,
        click.option("--tls-cert", type=FILE, help="A PEM certificate, for mutual TLS."),
        click.option("--tls-ca", type=FILE, help="Connect with TLS, trusting this authority."),
        click.option(
            "--tls", is_flag=True, help="Connect with TLS, trusting the system's authorities."
        ),
        token_file,
    ):
        command = option(command)
    return command


def client_credentials(
    token_file: str | None,
    tls: bool,
    tls_ca: str | None,
    tls_cert: str | None,
    tls_key: str | None,
    no_tls: bool,
    insecure: bool,
) -> dict[str, Any]:
    """A client's `token`, `tls` and `insecure` arguments."""
    context = _client_tls(tls, tls_ca, tls_cert, tls_key)
    return {
        "token": read_token(token_file),
        "tls": tls_argument(context, no_tls),
        "insecure": insecure,
    }


def tls_argument(context: ssl.SSLContext | None, no_tls: bool) -> Tls:
    """The `tls` argument for the context that the other flags have made, and for --no-tls."""
    if no_tls and context is not None:
        raise click.UsageError("--no-tls cannot be used with the other --tls flags")
    return False if no_tls else context


def read_token(path: str | None) -> str | None:
    """The token in a file. None, for no file, leaves the choice to $GRADPOOL_TOKEN."""
    if path is None:
        return None
    data = Path(path).read_bytes()
    # UTF-16 without its byte-order mark can be valid UTF-8, but has NULs, which no variable holds.
    if b"\0" in data or data.decode(errors="replace").encode() != data:
        raise ValueError(f"the token file {path!r} is not UTF-8 text; save it as UTF-8")
    if not (token := trimmed_token(data)):
        raise ValueError(f"the token file {path!r} is empty")
    return os.fsdecode(token)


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


def _client_tls(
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
