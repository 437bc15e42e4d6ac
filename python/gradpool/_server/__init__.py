"""The parameter server. Begin with machine/, which is all its logic and none of its I/O.

A request, whatever its transport, reaches a `Session` (net/session.py), which hands it to the
`Coordinator`. That has the `Runner` decide it, log it (storage/) and apply it.
"""
