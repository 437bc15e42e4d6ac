import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradpool import ProtocolError
from gradpool._transport import frames


def frame(message, payload=b""):
    """The format as documented, without the codec."""
    return struct.pack("<4sIIQ", b"GPOL", 2, len(message), len(payload)) + message + payload


def decode(data, step, limits=(1 << 20, 1 << 20)):
    """The whole frames in a stream that arrives `step` bytes at a time, and the decoder."""
    decoder, found, rest = frames.Decoder(*limits), [], memoryview(data)
    while True:
        while (message := decoder.next_message()) is None:
            if not rest:
                return found, decoder
            space = decoder.space()
            count = min(step, len(space), len(rest))
            space[:count], rest = rest[:count], rest[count:]
            decoder.filled(count)
        payload = bytearray(decoder.payload_left)
        taken = decoder.take_payload(payload)
        missing = len(payload) - taken
        if missing > len(rest):
            return found, None
        payload[taken:], rest = rest[:missing], rest[missing:]
        found.append((message, bytes(payload)))


def test_the_encoding_is_the_documented_one():
    assert frames.encode(b"hello", 3) + b"abc" == frame(b"hello", b"abc")
    assert frames.encode(b"", 2**40)[12:] == (2**40).to_bytes(8, "little")


@pytest.mark.parametrize("step", [1, 7, 1 << 20], ids=["byte by byte", "in pieces", "whole"])
@pytest.mark.parametrize("size", [0, 1, 16363, 16364, 16365, 40_000])
def test_frames_of_any_size_arrive_in_any_pieces(step, size):
    content = (bytes(range(251)) * 200)[:size]
    sent = [(content, b"x"), (b"m", content), (b"", b"")]
    found, decoder = decode(b"".join(frame(*each) for each in sent), step)
    assert found == sent
    assert decoder.idle


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.tuples(st.binary(), st.binary()), max_size=5), st.integers(1, 99), st.data())
def test_trailing_bytes_wait_for_the_rest_of_their_frame(sent, step, data):
    unfinished = frame(b"unfinished")[: data.draw(st.integers(1, 29))]
    found, decoder = decode(b"".join(frame(*each) for each in sent) + unfinished, step)
    assert found == sent
    assert not decoder.idle


@pytest.mark.parametrize("step", [1, 100])
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"H", "expected a gradpool frame"),
        (frame(b"fine") + b"GPO!", "expected a gradpool frame"),
        (struct.pack("<4sIIQ", b"GPOL", 1, 0, 0), "version 1 and this side 2"),
        (frame(bytes(11))[:20], "message of 11 bytes is past the limit of 10"),
        (frame(b"", bytes(21))[:20], "payload of 21 bytes is past the limit of 20"),
    ],
)
def test_a_bad_header_is_refused_before_its_body(data, reason, step):
    assert decode(frame(bytes(10), bytes(20)), step, (10, 20))[0] == [(bytes(10), bytes(20))]
    with pytest.raises(ProtocolError, match=reason):
        decode(data, step, (10, 20))


def test_a_payload_can_be_neither_overread_nor_ignored():
    decoder, data = frames.Decoder(10, 10), frame(b"m", b"abc") + frame(b"next")
    decoder.space()[: len(data)] = data
    decoder.filled(len(data))
    assert decoder.next_message() == b"m"
    with pytest.raises(ProtocolError, match="shorter"):
        decoder.take_payload(bytearray(4))
    with pytest.raises(ProtocolError, match="3 bytes"):
        decoder.next_message()
    with pytest.raises(ValueError, match="space"):
        decoder.filled(1 << 20)
