"""The ways in which a request reaches a server: in this process, or over a socket."""
