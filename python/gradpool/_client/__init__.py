"""The server's clients.

`ParameterServerClient` checks arguments and serialises calls. Beneath it is a `Backend`: a `Link`
to one server, which reconnects and resends, or `Shards`, which drives several links at once. A link
speaks through a `Channel`, in this process or over a socket.
"""
