"""The parameter server.

`Rounds` decides when a round closes and `ServedModel` does the arithmetic; `Coordinator` joins them
under one lock. Every client, whatever its transport, reaches the coordinator through a `Session`.
"""
