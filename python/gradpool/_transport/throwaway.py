"""TLS 1.3 with a certificate that nobody issued. The handshake's proofs vouch for it instead."""

import contextlib
import datetime
import functools
import os
import ssl
from collections.abc import Iterator
from typing import NamedTuple


class Throwaway(NamedTuple):
    """A listener's certificate. Its private key exists only inside `context`."""

    context: ssl.SSLContext
    certificate: bytes  # in DER, as a client receives it


def generate() -> Throwaway:
    # Imported here, since it is slow to load and only a listener with a token needs it.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "gradpool")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.datetime(2000, 1, 1),  # nobody checks the dates
        not_valid_after=datetime.datetime(9999, 1, 1),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0  # sessions are never resumed
    with _piped(certificate.public_bytes(pem)) as certificate_path, _piped(private) as key_path:
        context.load_cert_chain(certificate_path, key_path)
    return Throwaway(context, certificate.public_bytes(serialization.Encoding.DER))


@functools.cache
def client_context() -> ssl.SSLContext:
    """Accepts any certificate. TLS still makes the listener prove that it holds its private key."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


@contextlib.contextmanager
def _piped(data: bytes) -> Iterator[str]:
    """A path from which a few hundred bytes can be read once: `ssl` loads keys only by path."""
    source, sink = os.pipe()
    with open(source, "rb"):
        with open(sink, "wb") as file:
            file.write(data)
        yield f"/dev/fd/{source}"
