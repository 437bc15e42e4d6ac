import ssl


def contexts(authority, *, mutual=False):
    """A server's and a client's TLS contexts for loopback, from a `trustme.CA`."""
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    if mutual:
        server.verify_mode = ssl.CERT_REQUIRED
        authority.configure_trust(server)
        authority.issue_cert("rank.test").configure_cert(client)
    return server, client
