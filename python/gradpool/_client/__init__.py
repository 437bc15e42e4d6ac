"""The server's clients.

`ParameterServerClient` checks arguments and serialises calls. Beneath it is a `Backend`: a `Link`
to one server, or `Shards`, which drives several links at once. A link is a `Caller`, which
reconnects and resends through a `Channel`, in this process or over a socket.
"""
