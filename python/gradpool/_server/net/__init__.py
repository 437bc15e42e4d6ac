"""The server on the network: its listener, sessions and transfers, and the elastic arbiter."""
