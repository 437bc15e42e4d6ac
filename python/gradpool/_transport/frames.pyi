from collections.abc import Sequence

def whole(message: bytes, payload: Sequence[memoryview]) -> bytes | None:
    """A frame with its payload, if that is small enough to be worth copying."""

def encode(message: bytes, payload_bytes: int) -> bytes:
    """A frame up to its payload."""

class Decoder:
    message_limit: int
    payload_limit: int
    def __init__(self, message_limit: int, payload_limit: int) -> None: ...
    @property
    def payload_left(self) -> int:
        """The bytes of the last message's payload that have not been claimed."""
    @property
    def idle(self) -> bool:
        """Whether the stream is between frames, with nothing buffered."""
    def space(self) -> memoryview:
        """Where to put the stream's next bytes. Follow with `filled`."""
    def filled(self, count: int) -> None: ...
    def next_message(self) -> bytes | None:
        """The next message, or None if more bytes are needed. Raises ProtocolError."""
    def take_payload(self, target: memoryview) -> int:
        """Claims `len(target)` payload bytes, and returns how many were buffered and copied.

        The caller reads the others from the stream.
        """
