"""Peers trust each other's messages because of the protocol's version, so it must follow them."""

import hashlib
import re
import struct

import msgspec

from gradpool._collective.messages import GroupMessage
from gradpool._protocol import elastic, messages
from gradpool._transport import frames, handshake

# After a change to a released protocol, raise _VERSION in frames.pyx, and then pin the new pair.
PINNED = 2, "c12f425e9fd06d81"

MESSAGES = [
    messages.Request,
    messages.Reply,
    elastic.RankReport,
    elastic.JobView,
    GroupMessage,
    *(
        getattr(handshake, name)
        for name in ("Greeting", "Challenge", "Proof", "Admitted", "Denied")
    ),
]


def described(value):
    """A type from msgspec.inspect as text: its tags, fields and bounds, but no class's module."""
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value)
        kept = {name: fields[name] for name in sorted(fields.keys() & KEPT)}
        return f"{type(value).__name__}{described(tuple(kept.items()))}"
    if isinstance(value, tuple):
        return f"({', '.join(map(described, value))})"
    return repr(value)


KEPT = {
    *("tag", "array_like", "fields", "encode_name", "required", "type", "types", "values"),
    *("item_type", "item_types", "key_type", "value_type", "ge", "gt", "le", "lt", "max_length"),
}


def test_the_messages_change_only_with_the_protocols_version():
    text = described(msgspec.inspect.multi_type_info(MESSAGES))
    assert re.search(r"'Contribute'.*'sequence'.*'staleness_histogram'", text)
    _, version = struct.unpack_from("<4sI", frames.encode(b"", 0))
    assert (version, hashlib.sha256(text.encode()).hexdigest()[:16]) == PINNED
