"""A wire with delay and loss between two tap devices, for kernels that lack netem.

    python delay_line.py FIRST SECOND ONE_WAY_MS LOSS

It makes the devices, prints a line, and carries their frames until its stdin ends.

Python cannot forward a fast link packet by packet, so the devices hand over TCP's large segments of
up to 64 KB. Loss is still by packet: it cuts one packet's worth out of such a segment.
"""

import collections
import contextlib
import fcntl
import itertools
import math
import os
import random
import select
import struct
import sys
import time

# See linux/if_tun.h.
_TUNSETIFF, _TAP_WITH_VIRTIO_HEADER = 0x400454CA, 0x0002 | 0x1000 | 0x4000
_TUNSETOFFLOAD, _CHECKSUMS_AND_TSO = 0x400454D0, 0x01 | 0x02
# Offsets in a frame: struct virtio_net_hdr, Ethernet, IPv4 without options, then TCP.
_GSO_TYPE, _GSO_SIZE, _IP, _TCP = 1, 4, 24, 44
_FIN = 0x01
_BATCH, _TICK_SECONDS = 2000, 0.0002  # waking for each frame would take most of the time


def open_tap(name):
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TAP_WITH_VIRTIO_HEADER))
    fcntl.ioctl(tap, _TUNSETOFFLOAD, _CHECKSUMS_AND_TSO)
    return tap


class Loss:
    """Drops each packet with the same probability."""

    def __init__(self, probability):
        rng = random.Random()
        gaps = iter(lambda: 1 + int(math.log(1 - rng.random(), 1 - probability)), None)
        self._doomed = itertools.accumulate(gaps) if probability else itertools.repeat(math.inf)
        self._next = next(self._doomed)  # the number of the next packet to drop
        self._seen = 0

    def survivors(self, frame):
        """The frames that are left of this one."""
        if not frame[_GSO_TYPE]:
            return [] if self._lost_among(1) else [frame]
        [packet] = struct.unpack_from("H", frame, _GSO_SIZE)
        headers = _TCP + 4 * (frame[_TCP + 12] >> 4)
        size = len(frame) - headers
        if not (lost := self._lost_among(math.ceil(size / packet))):
            return [frame]
        starts = [0, *((index + 1) * packet for index in lost)]
        stops = [*(index * packet for index in lost), size]
        return [_cut(frame, headers, a, b) for a, b in zip(starts, stops, strict=True) if a < b]

    def _lost_among(self, count):
        """The indices of those to drop among the next `count` packets."""
        first, lost = self._seen + 1, []
        self._seen += count
        while self._next <= self._seen:
            lost.append(self._next - first)
            self._next = next(self._doomed)
        return lost


def _cut(frame, headers, start, stop):
    """A segment with only that range of the data. Nobody verifies an offloaded TCP checksum."""
    piece = bytearray(frame[:headers] + frame[headers + start : headers + stop])
    if headers + stop < len(frame):
        piece[_TCP + 13] &= ~_FIN
    [sequence] = struct.unpack_from("!I", piece, _TCP + 4)
    struct.pack_into("!I", piece, _TCP + 4, (sequence + start) % 2**32)
    struct.pack_into("!H", piece, _IP + 2, len(piece) - _IP)
    struct.pack_into("!H", piece, _IP + 10, 0)
    struct.pack_into("!H", piece, _IP + 10, -sum(struct.unpack_from("!10H", piece, _IP)) % 0xFFFF)
    return piece


def carry(first, second, seconds, loss):
    across = {first: second, second: first}
    in_flight = collections.deque()  # when each frame arrives, where, and the frame
    while True:
        pause = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else None
        for tap in select.select([sys.stdin, first, second], [], [], pause)[0]:
            if tap is sys.stdin:
                return
            with contextlib.suppress(BlockingIOError):
                for _ in range(_BATCH):
                    for frame in loss.survivors(os.read(tap, 1 << 17)):
                        in_flight.append((time.monotonic() + seconds, across[tap], frame))
        while in_flight and in_flight[0][0] <= time.monotonic():
            _, tap, frame = in_flight.popleft()
            try:
                os.write(tap, frame)
            except OSError:  # the device is down
                continue
        time.sleep(_TICK_SECONDS)


if __name__ == "__main__":
    taps = [open_tap(name) for name in sys.argv[1:3]]
    print("ready", flush=True)
    carry(*taps, float(sys.argv[3]) / 1000, Loss(float(sys.argv[4])))
