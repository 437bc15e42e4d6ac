"""Fuzz targets for what a peer sends and for files, with their seeds and a mutator.

An input is a byte that chooses the target, a byte that chooses a variant, and pieces, each after
its two-byte length. A target returns if the input was handled well, accepted or refused.
`tests/faults/fuzz.py` drives them with atheris, and `tests/faults/test_fuzz.py` from fixed seeds.
"""

import collections
import contextlib
import functools
import hashlib
import io
import itertools
import json
import logging
import os
import pathlib
import select
import socket
import struct
import tempfile
import zlib
from unittest import mock

import ml_dtypes
import msgspec
import numpy as np

import gradpool as gp
from gradpool._client.client import core_of
from gradpool._client.remote_model import RemoteModel
from gradpool._collective import Communicator
from gradpool._collective.forming.launchers import Placement
from gradpool._collective.forming.mesh import GroupSettings, Mesh
from gradpool._collective.messages import RankInfo
from gradpool._collective.network import Network
from gradpool._protocol import messages as protocol
from gradpool._protocol.pulse import Pulse
from gradpool._server.net.session import Session
from gradpool._server.net.socket_session import SocketSession
from gradpool._server.parameter_server import coordinator_of
from gradpool._server.storage import journal
from gradpool._server.storage.schedule import Schedule
from gradpool._server.storage.segment import SegmentReader
from gradpool._tensors.changes import CatchUp, ChangeReceiver, HeldMoves
from gradpool._tensors.compression import LOSSLESS, Encoding
from gradpool._tensors.layout import Layout, Spec
from gradpool._tensors.row_payload import RowSet
from gradpool._training.reducers.compressed import CompressedReducer
from gradpool._training.reducers.residuals import Residuals
from gradpool._transport import (
    Broken,
    Claims,
    Connection,
    Credentials,
    Deadline,
    Principal,
    frames,
    handshake,
    lanes,
)
from gradpool._update.optimizers import OptimizerMap
from gradpool._update.state import StateRecord, TensorState

MODEL = {
    "w": np.ones((2, 3), np.float32),
    "half": np.ones(5, ml_dtypes.bfloat16),
    "wide": np.array(1.0),
    "count": np.zeros(2, np.int64),
}
SETTINGS = [
    {"optimizer": gp.optim.Adam(), "clip_grad_norm": 1.0},
    {"num_nodes": 2, "optimizer": gp.optim.SGD(0.1, momentum=0.9)},
    {"num_nodes": 2, "deterministic": False, "check_finite": False},
    {"expected_updates_per_round": "all", "staleness": gp.Staleness(1, 0.5)},
    {"strategy": gp.AveragingStrategy.momentum(0.5)},
    {"strategy": gp.AveragingStrategy.median(), "num_nodes": 2, "optimizer": gp.optim.Yogi()},
    {"expected_updates_per_round": 3, "repeats": True, "staleness": gp.Staleness(exponent=0.5)},
    None,  # no model yet
]
ROW_SETTINGS = [
    {"optimizer": gp.optim.SparseAdam(), "clip_grad_norm": 1.0},
    {"optimizer": gp.optim.Adagrad(), "num_nodes": 2, "deterministic": False},
    {"optimizer": gp.optim.SGD(), "num_nodes": 2, "strategy": gp.AveragingStrategy.median()},
]
CHANGED = MODEL | {"long": np.ones(700, np.float16)}
SPARSE = [
    ("sparseloco", "float32", 4200, 1 / 64),
    ("sparseloco", "bfloat16", 65, 1.0),
    ("sparseloco", "float64", 1, 0.001),
    ("sparseloco", "float16", 4097, 0.2),
    ("topk", "float32", 300, 0.01),
]
MEANS = [np.ones(300, np.float32), np.ones(5, np.float16)]
HELLO = protocol.Hello(b"fuzz", 0)
_MOST_REQUESTS = 12  # so that the replies, which nobody reads meanwhile, fit in the socket
_MOST_PAYLOAD = 4096
_JOURNAL = pathlib.Path(__file__).parents[1] / "server" / "journal1"


def run(data):
    """Returns the server's replies, or whether a file was loaded."""
    if len(data) >= 2:
        with _no_logged_errors():
            return TARGETS[data[0] % len(TARGETS)](data[1], _split(data[2:]))


def check_seeds():
    """Fails unless the seeds get past the parsers, whose first lines a run would else stay in."""
    outcomes = collections.defaultdict(list)
    for seed in seeds():
        outcomes[TARGETS[seed[0]]].append(run(seed))
    for target in checkpoint_parts, journal_bytes, journal_entries:
        outcomes[target].append(target(0, []))
    check_reach(outcomes)


def check_reach(outcomes):
    """Fails unless some inputs got past the parsers, given what `run` returned for each target."""
    for target, returned in outcomes.items():
        if target in (stream, requests, rows, worker):
            kinds = {type(reply) for replies in returned for reply in replies or ()}
            missing = {protocol.Accepted, protocol.Parameters, protocol.Failure} - kinds
            assert not missing, f"no input to {target.__name__} was answered with {missing}"
        elif target in (changes, sparse, means):
            assert True in returned and False in returned, f"{target.__name__} took all or none"
        elif target in (purposes, ranges):
            assert b"opening" in returned, f"no input to {target.__name__} was delivered"
        elif target in (token, checkpoint_parts, journal_bytes, journal_entries):
            assert True in returned and False in returned, f"{target.__name__} took all or none"


# Targets


def stranger(variant, pieces):
    """Bytes before authentication. None of them can know the token."""
    with _receiving(b"".join(pieces)) as (connection, _):
        try:
            handshake.admit(connection, protocol.SERVICE, Credentials(b"secret", tls=False), None)
        except (gp.AuthenticationError, gp.ProtocolError, Broken):
            return
    raise AssertionError("a stranger was admitted")


def purposes(variant, pieces):
    """What comes with a proof that holds. No made-up ticket makes a connection a lane."""
    purpose = msgspec.Raw(pieces[0] if pieces and pieces[0] else b"\xc0")
    messages = handshake.Greeting("server", b"", True), handshake.Proof(b"right", purpose)
    data = b"".join([*(_frame(protocol.encode(each)) for each in messages), *pieces[1:]])[:8192]
    credentials, tickets = Credentials(b"secret", tls=False), lanes.Tickets()
    with (
        _receiving(data) as (connection, _),
        contextlib.closing(connection),
        mock.patch.object(handshake, "_digest", lambda *_: b"right"),
        contextlib.suppress(gp.AuthenticationError, gp.ProtocolError, Broken),
    ):
        assert handshake.admit(connection, "server", credentials, None, tickets=tickets)
        return connection.receive(Deadline(30))


def ranges(variant, pieces):
    """Bytes on three lanes in turn. Each that comes out was sent for that place in the stream."""
    wires = [b"".join(pieces[lane::3])[:8192] for lane in range(3)]
    offered = collections.defaultdict(set)
    for wire in wires:
        while len(wire) >= lanes.HEADER.size:
            offset, size, *_ = lanes.HEADER.unpack_from(wire)
            wire = wire[lanes.HEADER.size :]
            for place, byte in enumerate(wire[:size], offset):
                offered[place].add(byte)
            wire = wire[size:]
    with contextlib.ExitStack() as stack:
        pairs = [[stack.enter_context(end) for end in socket.socketpair()] for _ in wires]
        for (near, far), wire in zip(pairs, wires, strict=True):
            near.setblocking(False)
            far.sendall(wire)
        merged = stack.enter_context(contextlib.closing(lanes.Lanes(pairs[0][0])))
        for near, _ in pairs[1:]:
            merged.add(near)
        received, target = b"", memoryview(bytearray(1 + variant))
        with contextlib.suppress(ConnectionError):
            while merged.poll(select.POLLIN, 0):
                received += target[: merged.recv_into(target)]
    assert all(byte in offered[place] for place, byte in enumerate(received))
    return received


def stream(variant, pieces):
    """Bytes after authentication."""
    return _serve(_server(variant), b"".join(pieces)[:2048])


def requests(variant, pieces):
    """Pairs of a message and a pattern for its payload, framed with the size that is due."""
    return _serve(_server(variant), _framed(_server(0), pieces))


def worker(variant, pieces):
    """The same under worker 0's token, which can add its own share to a round and nothing more."""

    def check(server):
        stats, state = server.stats(), coordinator_of(server).state
        assert {each.worker_id for each in stats.workers} <= {0}
        assert all(each.weight <= 2 for each, _ in state.rounds.pending.values())
        assert stats.current_version <= stats.total_pushes and not state.job.replaced_at
        assert (state.model is None) == (SETTINGS[variant % len(SETTINGS)] is None)
        if state.settings.num_nodes == 2:
            assert stats.current_version == 0 and not state.model.stepper.export()
            assert all((array == MODEL[name]).all() for name, array in server.snapshot().items())

    return _serve(_server(variant), _framed(_server(0), pieces), Claims(0, 2.0), check)


def token(variant, pieces):
    """Text is a root token, or damaged, or has claims that give the same text back."""
    try:
        claims = Credentials.of(text := b"".join(pieces), None).claims
    except gp.AuthenticationError:
        return False
    if claims is not None:
        assert text.startswith(claims.encode() + b":") and len(text) == len(claims.token(b"root"))
        assert claims.max_weight is None or 0 < claims.max_weight < float("inf")
    return claims is not None


def rows(variant, pieces):
    """The same, to a shard that has "half" from mid-row on. What is refused changes nothing."""

    def shard():
        server = gp.ParameterServer(**ROW_SETTINGS[variant % len(ROW_SETTINGS)])
        layout, values = Layout.of(MODEL)
        whole = [Spec("half", "bfloat16", (3, 2)) if s.name == "half" else s for s in layout.specs]
        server._coordinator.initialize(layout, values, protocol.Shard(1, 2, "model", whole))
        return server

    replies = _serve(server := shard(), _framed(shard(), pieces))
    if not server.stats().total_pushes:
        assert all((array == MODEL[name]).all() for name, array in server.snapshot().items())
    return replies


def _framed(server, pieces):
    data = _frame(protocol.encode(HELLO))
    sizer = Session(server._coordinator, HELLO, None)
    for message, pattern in list(zip(pieces[::2], pieces[1::2], strict=False))[:_MOST_REQUESTS]:
        size = 0
        try:
            if expected := sizer.payload_layout(protocol.decode_request(message)):
                size = min(expected[0].native.packed_bytes(expected[1]), _MOST_PAYLOAD)
        except (gp.GradpoolError, ValueError):
            pass
        except TypeError as error:  # the one refusal of this class; any other is a fault
            assert "has dtype" in str(error)
        data += _frame(message, bytes(itertools.islice(itertools.cycle(pattern or b"\0"), size)))
    return data


def checkpoint_bytes(variant, pieces):
    """A file as it is."""
    return _load(b"".join(pieces))


def checkpoint_parts(variant, pieces):
    """A safetensors header, a manifest and data, joined under a checksum that holds."""
    header, manifest, data = [*pieces, b"", b"", b""][:3]
    blank = "0" * 64
    metadata = {
        "gradpool.format": "1",
        "gradpool.sha256": blank,
        "gradpool.manifest": manifest.decode(errors="replace"),
    }
    header = b'{"__metadata__":' + json.dumps(metadata).encode() + b"," + header[1:]
    content = len(header).to_bytes(8, "little") + header + data
    return _load(content.replace(blank.encode(), hashlib.sha256(content).hexdigest().encode(), 1))


def journal_bytes(variant, pieces):
    """A journal's segments as they are."""
    return _load((_JOURNAL / "model.safetensors").read_bytes(), dict(enumerate(pieces[:4], 1)))


def journal_entries(variant, pieces):
    """Pairs of a message and a payload, in a segment whose checksums hold."""

    def sealed(data):
        return data + struct.pack("<I", zlib.crc32(data))

    checkpoint, number, _ = _journalled(variant % len(SETTINGS))
    segment = sealed(b"GPOLJRNL" + struct.pack("<I", 2) + b"a marker")
    for message, payload in zip(pieces[::2], pieces[1::2], strict=False):
        sizes = struct.pack("<QQQ", len(message), len(payload), len(segment))
        segment += sealed(b"a marker" + sizes) + sealed(message + payload)
    return _load(checkpoint, {number: segment})


def changes(variant, pieces):
    """A plan and a payload of changes, to a receiver that holds the model. Returns if they fit."""
    encoding = [LOSSLESS, Encoding("int8"), Encoding("int4")][variant % 3]
    layout, values = Layout.of(CHANGED)
    receiver, arrays = ChangeReceiver(layout, encoding), layout.zeros()
    target, held = layout.write(arrays, "{}").tensors, [each.tobytes() for each in values.arrays()]
    whole = CatchUp(HeldMoves(1, [1] * 5), b"\xff" * 5, list(map(len, held)))
    assert receiver.receive(whole, target, functools.partial(_filled, b"".join(held)))
    plan, payload = [*pieces, b"", b""][:2]
    try:
        plan = msgspec.msgpack.decode(plan, type=CatchUp)
        if not receiver.receive(plan, target, functools.partial(_filled, payload)):
            return False
    except (msgspec.DecodeError, UnicodeError, RecursionError, gp.ProtocolError):
        return False
    if encoding == LOSSLESS:  # the tensors lie side by side, where a sanitizer sees no overrun
        stream = io.BytesIO(payload.ljust(sum(plan.sizes), b"\0"))
        for array, old, sent, size in zip(arrays, held, plan.sent, plan.sizes, strict=True):
            part = stream.read(size)
            assert array.tobytes() == (part if sent == 255 else _patched(old, part, array.itemsize))
    return True


def _patched(old, part, itemsize):
    """Lossless changes, applied as docs/formats.md says."""
    new, stream, at = bytearray(old), io.BytesIO(part), 0
    while stream.tell() < len(part):
        for shift in itertools.count(0, 7):
            [byte] = stream.read(1)
            at += (byte & 0x7F) * itemsize << shift
            if byte < 0x80:
                break
        memoryview(new)[at : at + itemsize] = stream.read(itemsize)
        at += itemsize
    return new


def sparse(variant, pieces):
    """A sparse payload. One that is taken sets no more elements than its density allows."""
    kind, dtype, size, density = SPARSE[variant % len(SPARSE)]
    layout, encoding = Layout([Spec("w", dtype, (size,))]), Encoding(kind, density)
    [array] = arrays = layout.zeros()
    payload = _filled(b"".join(pieces), encoding.payload_layout(layout, None))
    try:
        encoding.decode(payload, layout.write(arrays, "{}").tensors)
    except gp.ProtocolError:
        return False
    assert np.count_nonzero(array.view(f"u{array.itemsize}")) <= size * density + 2
    return True


def means(variant, pieces):
    """What another host sends in a compressed mean. Returns whether rank 0 has one after it.

    Each round takes two pieces: a header, which is given the right signature, and the rest.
    """
    kind, layout = ["bf16", "int8", "int4"][variant % 3], Layout.of(MEANS)[0]
    rounds, targets = iter(zip(pieces[::2], pieces[1::2], strict=False)), layout.zeros()
    settings = GroupSettings("a", Credentials(b"", tls=False), "tcp", 30, 30)
    mesh = Mesh(Placement(0, 2, None), settings)
    mesh.introduce([mesh.me, RankInfo(1, 2, "", "b", "tcp")])
    track, carry = mesh._new_track(0), Network.carry

    def answer(network, transfers):
        if (message := next(rounds, None)) is None:
            raise EOFError
        header, body = bytearray(message[0][:40].ljust(40, b"\0")), message[1]
        header[8:16] = transfers[0][1][0][8:16]
        if variant < 128:
            header[:4] = len(body).to_bytes(4, "little")
        far.sendall(header + body)
        if variant >= 128:
            far.shutdown(socket.SHUT_WR)  # or rank 0 could wait for the rest
        carry(network, transfers)

    near, far = socket.socketpair()
    track.peers[1].streams.append(Connection(near, "the fuzzer"))
    with (
        far,
        contextlib.closing(Communicator(mesh, track, 30)) as rank,
        mock.patch.object(Network, "carry", answer),
        contextlib.suppress(EOFError, BrokenPipeError, gp.GradpoolError),
        np.errstate(all="ignore"),
    ):
        reducer = CompressedReducer(rank, layout, Encoding(kind), Residuals())
        return bool(reducer.reduce(rank, [0, 1], dict(enumerate(MEANS)), targets, 1.0))
    return False


def _filled(data, layout):
    """A payload of this layout, which begins with `data` and goes on with zeros.

    It has an allocation of its own, whose end a sanitizer watches.
    """
    [size] = layout.specs[0].shape
    return layout.read([np.frombuffer(data[:size].ljust(size, b"\0"), np.uint8).copy()], "{}")


TARGETS = [
    *(stranger, stream, requests),
    *(checkpoint_bytes, checkpoint_parts, journal_bytes, journal_entries),
    *(rows, worker, token),
    *(purposes, ranges, changes, sparse, means),
]


def _server(variant):
    settings = SETTINGS[variant % len(SETTINGS)]
    server = gp.ParameterServer(**(settings or {}))
    if settings is not None:
        server.initialize(MODEL)
    return server


def _serve(server, data, claims=None, check=lambda server: None):
    """Whatever came, every reply is well formed and the server is as usable as before.

    Returns the replies.
    """
    answers = []
    was_empty = not server.stats().num_parameters
    with _receiving(data) as (connection, far):
        connection.trust()
        if claims is not None:  # which come only over TCP
            connection.principal, connection.is_local = Principal(claims=claims), False
        SocketSession(connection, server._coordinator).serve()
        replies = Connection(far, "the server")
        replies.trust()
        with contextlib.suppress(Broken):
            while True:
                answers.append(protocol.decode_reply(replies.receive(None)))
                replies.skip_payload(None)
    check(server)
    stats = server.stats()
    rounds = stats.current_version - coordinator_of(server).state.job.replaced_at
    assert rounds + stats.pending_updates <= stats.total_pushes
    server.force_aggregation()
    assert server.current_round() == stats.current_version + (stats.pending_updates > 0)
    if was_empty and stats.num_parameters:
        with _scratch_file() as path:
            server.save(path)
            assert list(gp.ParameterServer.load(path).snapshot()) == list(server.snapshot())
    return answers


def _load(content, segments=None):
    """A file is refused as a checkpoint, or gives a server that works."""
    with _scratch_file() as path:
        with open(path, "wb") as file:
            file.write(content)
        for number, segment in (segments or {}).items():
            pathlib.Path(f"{path}.journal.{number}").write_bytes(segment)
        try:
            server = gp.ParameterServer.load(path)
        except gp.CheckpointError:
            return False
    server.force_aggregation()  # an open round that a journal brought must be able to close
    if not server.stats().num_parameters:
        server.initialize(MODEL)
    version = server.current_round()
    try:
        server.submit_update(0, server.get_global_parameters(), base_version=version)
    except ValueError:  # values that are not finite, or state of another optimizer's class
        return True
    server.force_aggregation()
    assert server.stats().current_version == version + 1
    return True


@contextlib.contextmanager
def _receiving(data):
    near, far = socket.socketpair()
    with near, far:
        far.sendall(data)
        far.shutdown(socket.SHUT_WR)
        yield Connection(near, "the fuzzer"), far


@contextlib.contextmanager
def _scratch_file():
    with tempfile.TemporaryDirectory() as directory:
        yield os.path.join(directory, "model.safetensors")


@contextlib.contextmanager
def _no_logged_errors():
    """The server survives an exception that it did not expect, but logs it."""
    handler, logger, records = logging.Handler(logging.ERROR), logging.getLogger("gradpool"), []
    handler.emit = records.append
    # An input may hold any numbers, and saving them is rightly logged as an error.
    handler.addFilter(lambda record: "has NaNs or infinities in" not in record.getMessage())
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
    assert not records, logging.Formatter().format(records[0])


def _frame(message, payload=b""):
    return frames.encode(message, len(payload)) + payload


def _split(data):
    pieces = []
    while data:
        end = 2 + int.from_bytes(data[:2], "little")
        pieces.append(data[2:end])
        data = data[end:]
    return pieces


def _joined(pieces):
    return b"".join(len(piece[:0xFFFF]).to_bytes(2, "little") + piece[:0xFFFF] for piece in pieces)


# Seeds and mutation


def seeds():
    """Well-formed inputs for every target. A few are refused, such as a row past the end."""

    def seed(target, variant, pieces):
        return bytes([TARGETS.index(target), variant]) + _joined(pieces)

    greeting = [handshake.Greeting("server", bytes(32), True), handshake.Proof(bytes(32))]
    yield seed(stranger, 0, [_frame(protocol.encode(message)) for message in greeting])
    for claims in Claims(), Claims(3, 1e-7, 1_800_000_000_000):
        greeting[0].claims, text = claims.encode(), claims.token(b"root")
        yield seed(stranger, 0, [_frame(protocol.encode(message)) for message in greeting])
        yield seed(token, 0, [text[:-64], text[-64:]])
    yield seed(token, 0, [b"gp1:worker=1:max-weight=inf:" + bytes(32).hex().encode()])
    for purpose in (b"opening", False), (b"opening", True), (b"", False, bytes(32)):
        yield seed(purposes, 0, [protocol.encode(handshake.Purpose(*purpose))])
    parts = {4: b"ing", 0: b"op", 2: b"en"}
    yield seed(ranges, 2, [lanes.HEADER.pack(at, len(b), 8, 32) + b for at, b in parts.items()])
    yield seed(journal_bytes, 0, [path.read_bytes() for path in sorted(_JOURNAL.glob("*.[0-9]"))])
    plan = protocol.encode(CatchUp(HeldMoves(1, [2] * 5), b"\x01" * 5, [10, 3, 0, 9, 4]))
    for gap in 0, 9:  # the second of which is past the tensor's end
        yield seed(changes, 0, [plan, bytes([1, 7, 7, 7, 7, gap]).ljust(22, b"\0") + b"\x85\5ab"])
    plan = protocol.encode(CatchUp(HeldMoves(1, [2, 1, 1, 1, 2]), bytes([1, 0, 255, 0, 1])))
    for variant in 1, 2:
        yield seed(changes, variant, [plan, bytes(range(256))])
    for bitmap in b"\x55" * 16, b"\xff" * 16:  # a position in each 64, or too many
        for variant in range(len(SPARSE)):
            levels = np.ones(4, "f").tobytes()
            yield seed(sparse, variant, [levels, bytes(range(0, 256, 4)), bitmap])
    for variant, size in enumerate([1024, 520, 288]):  # of the two blocks that each host owns
        for weight, finite in (1, True), (0, True), (1, False):
            body = bytes(size) + struct.pack("<d?B", weight, finite, 0xC0)
            header = struct.pack("<IIQdQQ", len(body), len(body), 0, 0, len(body), 0)
            yield seed(means, variant + 129 * (not weight), [header, body] * 2)
    for variant in range(len(ROW_SETTINGS)):
        for tensor, width, skip, ids in (0, 3, 0, [0, 1]), (1, 2, 1, [0, 2]), (0, 3, 0, [0, 99]):
            wanted, encoded = RowSet(tensor, 2, width, skip), np.array(ids).tobytes()
            push = protocol.Contribute(1, False, [], rows=[wanted])
            pull = protocol.Pull([tensor], 0, 0.0, rows=[(wanted, encoded)])
            # The ids come first in the payload, and again as the values.
            yield seed(rows, variant, [protocol.encode(push), encoded, protocol.encode(pull), b""])
    for variant, settings in enumerate(SETTINGS):
        yield seed(journal_entries, variant, _journalled(variant)[2])
        for script in _scripts(initialized=settings is not None):
            messages = [protocol.encode(request) for request in script]
            for pattern in [b""] if settings is not None else [b"", b"\xff"]:  # zeros, or NaNs
                for target in requests, worker:
                    yield seed(target, variant, [p for each in messages for p in (each, pattern)])
        plain = [HELLO, protocol.Pull(None, 0, 0.0), protocol.GetStats()]
        push = _frame(protocol.encode(protocol.Contribute(1, False, [0])), bytes(64))
        yield seed(stream, variant, [*(_frame(protocol.encode(each)) for each in plain), push])
        if settings is not None:
            content = _checkpoint(variant)
            yield seed(checkpoint_bytes, 0, [content])
            end = 8 + int.from_bytes(content[:8], "little")
            header = json.loads(content[8:end])
            manifest = header.pop("__metadata__")["gradpool.manifest"].encode()
            yield seed(checkpoint_parts, 0, [json.dumps(header).encode(), manifest, content[end:]])


def _scripts(initialized):
    layout = Layout.of(MODEL)[0]
    specs = list(layout.specs)
    if not initialized:
        shard = protocol.Shard(0, 2, "model", [*specs, Spec("rest", "float32", (16,))])
        yield [protocol.Describe(0.0), protocol.Initialize(1, specs), protocol.Pull(None, 0, 0.0)]
        yield [protocol.Initialize(1, specs, shard), protocol.Describe()]
        return
    optimizers = {"w": gp.optim.Adam(), "half": gp.optim.Adam(0.1), "wide": gp.optim.Adam()}
    groups = OptimizerMap.of(optimizers, layout).encoded
    pull = protocol.Pull([0, 2], None, 1.0, Encoding("bf16"))
    yield [protocol.Contribute(1, True, None, 2.0, 0), protocol.Force(2), protocol.GetState()]
    yield [protocol.Contribute(1, False, [0, 3], 1.0, 0, groups, (3, 0.5), None, pull)]
    yield [protocol.CheckPush(False, [0], None), protocol.CheckPush(True, None, None)]
    yield [protocol.Contribute(1, False, None, arena=0, attach=True), protocol.NoteRefusal()]
    for encoding in Encoding("fp16"), Encoding("int8"), Encoding("int4"), Encoding("topk", 0.1):
        yield [protocol.Contribute(1, False, None, None, 0, groups, None, encoding), pull]
    sparse = Encoding("sparseloco", 0.5, 0.9)
    yield [protocol.Contribute(1, False, None, None, 0, groups, None, sparse), pull]
    whole = CatchUp(HeldMoves(1, [1] * 4), b"\xff" * 4, [a.nbytes for a in MODEL.values()])
    moved = CatchUp(HeldMoves(1, [2] * 4), b"\x01" * 4, [10, 3, 0, 9])
    first, second = (protocol.Contribute(n, True, None, None, n - 1) for n in (1, 2))
    first.changes, second.changes = whole, moved
    yield [
        first,
        second,
        protocol.Hello(b"fuzz", 1, 1, arriving=True),
        protocol.Membership(True, True),
    ]
    for kind in "int8", "int4", "lossless":
        changes = protocol.Pull([0, 2], None, 1.0, Encoding(kind), held=HeldMoves(1, [1, 1]))
        yield [changes, protocol.Contribute(1, False, [0], None, 0, groups, None, None, changes)]
    note = protocol.SyncNote(3, 0.5, False, protocol.Turn(1, 2, 0, 0), "host", {"loss": 1.0})
    fragment = protocol.Contribute(1, False, [0], None, 0, groups, sync=note)
    yield [protocol.Contribute(1, False, [0], None, 0, groups, pull=pull, sync=note)]
    yield [protocol.ClaimId(), protocol.GetJobStatus(), fragment]
    position = protocol.JobPosition(5, 40, began={"w": 1})
    yield [protocol.Enrol("job", {"base": 1}, {"w": 2}), protocol.HandBack(1, position), pull]
    yield [protocol.TakeRows(8, 0), protocol.TakeRows(1 << 31, 1 << 60), protocol.SkipRound()]
    yield [protocol.ExpectRanks(2, True), protocol.GetStats()]
    pulse = Pulse((3.0, 2.0, 1.0), "host", {"loss": 0.5})
    yield [protocol.GetHistory(60.0), protocol.Goodbye(pulse)]
    record = StateRecord("half", "Adam", 3, ["exp_avg", "exp_avg_sq", "master"])
    yield [protocol.SetState(1, [record]), protocol.Contribute(2, False, None, None, 0, groups)]
    yield [
        protocol.Pull(None, 0, 0.0, in_place=True),
        protocol.Release([1], [2]),
        protocol.Membership(False),
        protocol.GetChanges(0),
        protocol.GetLastPushes(),
        protocol.Realign({1: (b"other", 1)}),
        protocol.Goodbye(),
    ]


def _checkpoint(variant):
    server = _server(variant)
    server.submit_update(0, MODEL, base_version=0)
    server.force_aggregation()
    with _scratch_file() as path:
        server.save(path)
        with open(path, "rb") as file:
            return file.read()


@functools.cache
def _journalled(variant):
    """A checkpoint, the number of its segment, and that segment's messages and payloads."""
    server = _server(variant)
    if SETTINGS[variant] is not None and server.stats().settings["deterministic"]:
        server.submit_update(1, MODEL, base_version=0)  # which may be carried over
    with (
        _scratch_file() as path,
        # The same token in every run, or the saved corpus would belong to another checkpoint.
        mock.patch.object(journal, "secrets", token_bytes=bytes),
        mock.patch.object(Schedule, "flush"),
        gp.serve(server, checkpoint=path, journal=True),
    ):
        with gp.ParameterServerClient(server, 0) as client:
            if client.initialize_parameters(MODEL):
                layout, values = Layout.of(MODEL)
                state = {"w": TensorState("SGD", 1, {"momentum_buffer": MODEL["w"]})}
                RemoteModel(core_of(client), layout).set_state(values, state)
            server.set_node_weight(0, 2)
            for _ in range(2):
                client.submit_update(MODEL, base_version=server.current_round())
                client.force_aggregation()
            if "optimizer" in (settings := SETTINGS[variant] or {}):
                own = settings["optimizer"]
                client.push_gradients({"w": MODEL["w"]}, optimizer=own, base_version=2)
            elif "strategy" not in settings:
                sparse = {"half": gp.Rows([4, 1], np.ones(2)), "wide": MODEL["wide"]}
                client.push_gradients(sparse, optimizer=gp.optim.SGD(), base_version=2)
            with contextlib.suppress(gp.StaleUpdateError, gp.DuplicateUpdateError):
                client.submit_update(MODEL, base_version=99)
            client.leave()
        [number] = journal.segments_of(path)
        with open(f"{path}.journal.{number}", "rb") as file:
            stored = list(SegmentReader(file).entries())
        pieces = [piece for entry in stored for piece in (entry.message, entry.payload.tobytes())]
        return pathlib.Path(path).read_bytes(), number, pieces


_VALUES = [
    *(None, True, False, [], {}, [[]], [0, 0], [1, 0], "", "\x1b[2J", "__metadata__"),
    *(-1, 0, 1, 2, 3, 255, 2**31, 2**32 - 1, 2**32, 2**40, 2**63 - 1, 2**63, 2**64 - 1),
    *(-1.0, 0.5, 1e-320, 1e308, float("inf"), float("nan")),
    *("w", "half", "count", "float16", "float64", "uint8", "bool", "F16", "I64", "F8_E4M3"),
    *(
        "SGD",
        "RMSprop",
        "master",
        "momentum_buffer",
        "all",
        "ema",
        "median",
        "Yogi",
        "int8",
        "int4",
        "topk",
        "fp16",
    ),
    *("gradient", "parameter", "joined", "left", "goodbye", "dropped", "lost", "excused"),
]


def mutate(data, random, mutate_bytes):
    """Changes one piece: one of its values if it is MessagePack or JSON, and otherwise its bytes.

    Those are parsed in compiled code, where coverage gives a fuzzer no guidance.
    """
    pieces = _split(data[2:])
    if not pieces or random.random() < 0.05:
        return mutate_bytes(data)
    index = random.randrange(len(pieces))
    if random.random() < 0.1:
        pieces += pieces[index - index % 2 :][:2]
    else:
        changed = _with_a_value_changed(pieces[index], random) if random.random() < 0.8 else None
        pieces[index] = changed or mutate_bytes(pieces[index])
    return data[:2] + _joined(pieces)


def _with_a_value_changed(piece, random):
    for codec in msgspec.json, msgspec.msgpack:
        try:
            root = [codec.decode(piece)]
            container, key = random.choice(list(_places(root)))
            value, roll = container[key], random.random()
            if roll < 0.1 and container is not root:
                del container[key]
            elif roll < 0.2 and isinstance(container, list):
                container.insert(key, value)
            elif isinstance(value, bytes):  # such as an encoded optimizer
                container[key] = _with_a_value_changed(value, random) or b"\xc1"
            else:
                alike = [each for each in _VALUES if type(each) is type(value)]
                container[key] = random.choice(alike if alike and roll < 0.7 else _VALUES)
            return codec.encode(root[0])
        except (ValueError, TypeError, OverflowError, RecursionError):
            pass
    return None


def _places(container):
    for key in container if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _places(container[key])
