"""A parameter server as a state machine, with no thread, lock, clock, socket, file or randomness.

Nodes contribute gradients or parameters to the open round. When that has enough of them, one pass
combines them, steps the optimizer and publishes the model's next version. Synchronous SGD, backup
workers, asynchronous SGD, FedAvg and DiLoCo differ only in what "enough" and "combine" mean.

Every change takes two calls:

    record = decide.push(state, now, contribution)    # or raises the refusal; changes nothing
    events = apply(state, record, payload)            # judges nothing

A record is plain data that says what was decided, and its payload is the tensors that go with it.
So the same records always give the same state. That is all there is to a journal, a restart and a
replica, and since a record names the request that caused it, to "exactly once" as well.

Who owns what, in reading order:

    records.py        the changes that can happen, which are also the journal's format
    payloads.py       the tensors that go with them
    state.py          `ServerState`, which holds the next three, and `apply`, which alone changes it
    members.py        a row for each node: whether rounds wait for it, and what it has done
    rounds.py         the open round, and the rule on which it closes
    model.py          the versions and the optimizer state, and the arithmetic of a round
    write_history.py  which rounds wrote which tensors, by which the model counts staleness
    decide.py         a function for each request, which refuses it or gives its record
    job.py            those that only DiLoCo and wrappers that outlive their server need
    capture.py        a state as plain data and back, for checkpoints

The caller (../runner.py) owns the rest. It makes one call at a time, tells the time, in seconds
since the epoch, keeps the records, and acts on the events.
"""
