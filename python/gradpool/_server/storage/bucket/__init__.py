"""A checkpoint and its journal under a prefix of an object store, which also decides who serves.

The journal is numbered objects, each created only if it does not exist. So of two servers, one gets
the next number and the other learns that it has been replaced: there is no consensus here, and
safety needs no clock. docs/formats.md describes the objects.

    store.py     the few requests that are needed, retried
    layout.py    the objects' names and bytes
    log.py       the holder's end: puts batches of entries, and confirms that it still holds
    follower.py  everyone else's end: a replay that keeps going, and the takeover
    saves.py     checkpoints, and deleting what they make useless
    keeper.py    all that, for an endpoint
"""
