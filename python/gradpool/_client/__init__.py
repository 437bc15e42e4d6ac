"""The server's clients, from the top down:

- `client` and `aio` are the public classes, and `user_calls` binds their users' arrays. A training
  wrapper binds its own, and holds a `RemoteModel` instead.
- `ClientCore` takes bound tensors, lets one call run at a time, and gives each a deadline.
- A `Backend` is a `ServerProxy` for one server, or `Shards`, which drives several proxies at once.
- A proxy is a `Requester`, which reconnects and resends so that each request takes effect once.
- A `Channel` carries one request and its reply, in this process or over a socket.
"""
