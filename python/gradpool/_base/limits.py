"""What a peer may ask of this process: far above real use, and checked before allocating."""

MESSAGE_BYTES = 64 << 20  # a frame's typed part, which at most lists every tensor's name and shape
HANDSHAKE_BYTES = 2048  # the same, before authentication
HANDSHAKE_SECONDS = 5.0
UNAUTHENTICATED = 256  # connections in their handshake; one more evicts the oldest
CONNECTIONS = 4096
LANES = 32  # TCP connections that carry one stream over a long link
ALL_LANES = 1024  # that a process adds to all its streams
RANKS = 1024  # in a group, where every pair is linked

TENSORS = 1 << 18
NAME_LENGTH = 4096
RANK = 32
MODEL_BYTES = 1 << 40

STALL_SECONDS = 60.0  # how long a frame in progress may go without moving a byte
