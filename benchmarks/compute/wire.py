"""Compression: the bytes that a server counts for a push or a pull, and the speed of encoding.

Encoding includes error feedback.
"""

import math

import numpy as np

import gradpool as gp
from gradpool._tensors.compression import Compression, PullCompression, push_encoding
from gradpool._tensors.error_feedback import Compressor
from gradpool._tensors.layout import Layout

from ..harness.processes import run
from ..harness.rows import GRADPOOL, Contestant, Row
from ..harness.timing import time_steps
from ..harness.work import MB, Array, Disagreement, Work, verify
from ..serving.server import serving

# The most that one push may be off, relative to its largest gradient.
_ROUNDING = {"fp16": 2**-11, "bf16": 2**-8, "int8": 1 / 127, "int4": 1 / 14}


def _gradient(work: Work) -> Array:
    """Normal rather than uniform, since the speed of top-k depends on the tails."""
    return np.random.default_rng(0).standard_normal(work.shapes[0], np.float32)


def _verify(decoded: Array, gradient: Array, compression: Compression) -> None:
    """Checks a first push, to which error feedback has added nothing yet."""
    if isinstance(compression, gp.SparseLoCo):  # a bin's mean keeps its sum, and its members' sign
        sent = decoded != 0
        if not 1 <= sent.mean() / compression.density < 2 or (decoded * gradient < 0).any():
            raise Disagreement("SparseLoCo has sent other elements than the largest")
        sums = (np.abs(each[sent]).sum(dtype=float, keepdims=True) for each in (decoded, gradient))
        decoded, gradient = sums
    if isinstance(compression, gp.TopK):
        magnitudes = np.abs(gradient)
        least = np.sort(magnitudes)[-math.ceil(compression.fraction * gradient.size)]
        either = (magnitudes == least) & (np.abs(decoded) > least / 2)  # ties may fall both ways
        gradient = gradient * ((magnitudes > least) | either)
    verify([decoded], (1, [gradient]), tolerance=_ROUNDING.get(compression, 0) + 1e-6)


def _wire_bytes(work: Work, compression: Compression) -> list[float]:
    with serving(work, optimizer=gp.optim.SGD(1)) as (_, address):
        return run(_push_once, work, address, compression)


def _push_once(work: Work, address: str, compression: Compression) -> list[float]:
    gradient = _gradient(work)
    with gp.ParameterServerClient(address, 0, transport="tcp", compression=compression) as client:
        start = client.pull_parameters()["0"]
        before = client.get_server_stats().bytes_received
        client.push_gradients([gradient])
        received = client.get_server_stats().bytes_received - before
        _verify(start - client.pull_parameters()["0"], gradient, compression)
    return [received]


def _pulled_bytes(work: Work, compression: PullCompression) -> list[float]:
    with serving(work, optimizer=gp.optim.SGD(1)) as (_, address):
        return run(_pull_each_round, work, address, compression)


def _pull_each_round(work: Work, address: str, compression: PullCompression) -> list[float]:
    """The bytes of each pull after the first. The last must be off by one step's rounding only."""
    gradient, counts = _gradient(work), []
    with (
        gp.ParameterServerClient(
            address, 0, transport="tcp", pull_compression=compression
        ) as client,
        gp.ParameterServerClient(address) as observer,
    ):
        client.pull_parameters()
        for _ in range(work.steps):
            before = client.get_server_stats().bytes_sent
            model = client.push_pull([gradient])["0"]
            counts.append(client.get_server_stats().bytes_sent - before)
        error = model - observer.pull_parameters()["0"]
    verify([gradient + error], (1, [gradient]), tolerance=1.1 * _ROUNDING.get(compression, 0))
    return counts


def _changed_bytes(work: Work, mode: PullCompression, share: float, counter: str) -> list[float]:
    return run(_publish_and_pull, work, mode, share, counter)


def _publish_and_pull(work: Work, mode: PullCompression, share: float, counter: str) -> list[float]:
    """A learner changes a share of its weights, and an actor follows. Gives one way's bytes."""
    [weights], random = work.parameters(), np.random.default_rng(0)
    server, counts = gp.ParameterServer(), []
    server.initialize([weights])
    with (
        gp.serve(server) as endpoint,
        gp.ParameterServerClient(endpoint.address, 0, transport="tcp", compression=mode) as learner,
        gp.ParameterServerClient(endpoint.address, transport="tcp", pull_compression=mode) as actor,
    ):
        for _ in range(1 + work.steps):
            weights.view(np.uint16)[random.random(weights.shape) < share] ^= 1
            before = getattr(server.stats(), counter)
            learner.submit_update([weights], base_version=server.current_round())
            if actor.pull_parameters()["0"].tobytes() != weights.tobytes():
                raise Disagreement("the actor's bits are not the learner's")
            counts.append(getattr(server.stats(), counter) - before)
    return counts[1:]


def _encoding_speed(work: Work, compression: Compression) -> list[float]:
    return run(_encode, work, compression)


def _encode(work: Work, compression: Compression) -> list[float]:
    """With error feedback, as a client does it. No public call encodes without also sending."""
    gradient, encoding = _gradient(work), push_encoding(compression)
    assert encoding is not None
    layout, tensors = Layout.of([gradient])
    compressor = Compressor(layout, encoding)

    decoded = layout.zeros()
    encoding.decode(
        compressor.encode(tensors, None, None, None), layout.write(decoded, "decoded {}").tensors
    )
    _verify(decoded[0], gradient, compression)

    def step() -> None:
        compressor.encode(tensors, None, None, None)
        compressor.accept()

    return [gradient.nbytes / seconds for seconds in time_steps(step, work)]


_PULL = Work.of(4 * MB, steps=20)
_PUSH, _ENCODE = Work.of(4 * MB, steps=1), Work.of(100 * MB, steps=7)
_KINDS: dict[str, Compression] = {
    "fp16": "fp16",
    "bf16": "bf16",
    "int8": "int8",
    "int4": "int4",
    "top-1%": gp.TopK(0.01),
    "sparseloco": gp.SparseLoCo(),
}

ROWS = [
    row
    for name, compression in _KINDS.items()
    for row in (
        Row(
            f"compression/{name.rstrip('%')}-bytes",
            f"Bytes on the wire for a push of 4 MB, {name}",
            Contestant(GRADPOOL, _wire_bytes, _PUSH, (compression,)),
            (Contestant(f"{GRADPOOL}, uncompressed", _wire_bytes, _PUSH, (None,)),),
            unit="B",
        ),
        Row(
            f"compression/{name.rstrip('%')}-speed",
            f"Encoding 100 MB as {name}",
            Contestant(GRADPOOL, _encoding_speed, _ENCODE, (compression,)),
            unit="B/s",
        ),
    )
]
ROWS += [
    Row(
        f"compression/{kind}-pull",
        f"Bytes on the wire for a pull of 4 MB after each round, {kind}",
        Contestant(GRADPOOL, _pulled_bytes, _PULL, (kind,)),
        (Contestant(f"{GRADPOOL}, uncompressed", _pulled_bytes, _PULL, (None,)),),
        target,
        unit="B",
    )
    for kind, target in (("int8", 3.6), ("int4", 6.5))
]
_BF16 = Work.of(4 * MB, steps=5, dtype="bfloat16")
ROWS += [
    Row(
        f"compression/lossless-{way}-{name}",
        f"Bytes on the wire for a lossless {way} of 4 MB of bf16, with {share:.2%} changed",
        Contestant(GRADPOOL, _changed_bytes, _BF16, ("lossless", share, counter)),
        (Contestant(f"{GRADPOOL}, uncompressed", _changed_bytes, _BF16, (None, share, counter)),),
        target,
        "cost" if share == 1 else "gain",
        unit="B",
    )
    for way, counter in (("pull", "bytes_sent"), ("submission", "bytes_received"))
    for name, share, target in (("few", 0.0075, 60), ("all", 1, 1.02))
]
