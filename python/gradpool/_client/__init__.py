"""The server's clients.

`ParameterServerClient` checks arguments and serialises calls. Beneath it is a `Backend`: a
`ServerProxy` for one server, or `Shards`, which drives several at once. A proxy is a `Requester`,
which reconnects and resends through a `Channel`, in this process or over a socket.
"""
