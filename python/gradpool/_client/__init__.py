"""The server's clients. A push goes through four layers:

1. `ClientCalls`, under both public clients, binds a user's arrays to the server's layout. A
   training wrapper binds its own, and holds a `RemoteModel` instead.
2. `ClientCore` lets one call run at a time, and gives each a deadline.
3. Its `Backend` is a `ServerProxy` for one server, or `Shards`, which drives several proxies at
   once. A proxy is a `Requester`: it reconnects and resends so that each request takes effect once.
4. A `Channel` carries one request and its reply, in this process or over a socket.

A request without tensors needs no method in any of them: it is `core.ask(request, Reply)`.
"""
