"""The parameter server.

Every client, whatever its transport, sends its requests to a `Session`, which hands them to the
`Coordinator`. The coordinator decides what happens, and writes each decision as a record
(records.py). `ServerState.apply(record)` is the only code that changes the state: the model, the
open round and the table of workers.
"""
