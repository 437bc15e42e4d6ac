"""SparseLoCo's pushes, against its definition in NumPy."""

import math

import ml_dtypes
import numpy as np
import pytest

import gradpool as gp
from gradpool import _native
from support.servers import assert_same_bits

SGD = gp.optim.SGD(1)


def reference(residual, gradient, density=1 / 64, decay=0.95):
    """What is sent. The residual is updated in place."""
    residual *= decay
    residual += gradient.astype(residual.dtype)
    sent = np.zeros(residual.size, "f")
    for begin in range(0, residual.size, 4096):
        block = residual[begin : begin + 4096].astype("f")
        kept = np.argsort(-abs(block), kind="stable")[: math.ceil(density * block.size)]
        kept = kept[block[kept] != 0]
        values = block[kept].astype("d")
        bins = (values < 0) + 2 * (abs(values) * len(kept) > abs(values).sum())
        for each in set(bins):
            sent[begin + kept[bins == each]] = values[bins == each].mean()
    sent = sent.astype(gradient.dtype)
    residual -= sent.astype(residual.dtype)
    return sent


def received(server, client, gradient):
    """What the server makes of a push, read from a model that is first set to zeros."""
    server.submit_update(1, [np.zeros_like(gradient)], base_version=server.current_round())
    client.push_gradients([gradient], optimizer=SGD, base_version=server.current_round())
    return 0 - server.snapshot()["0"]


WIDEST = _native.simd_level()
NARROWER = {"avx512": ["baseline", "avx2"], "avx2": ["baseline"]}.get(WIDEST, [])


@pytest.fixture(params=[*NARROWER, WIDEST])
def simd(request):
    """Each instruction set that this processor has."""
    _native.select_simd(request.param)
    yield
    _native.select_simd(WIDEST)


@pytest.mark.usefixtures("simd")
@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", ml_dtypes.bfloat16])
def test_pushes_have_the_references_bits(dtype):
    rng = np.random.default_rng(0)
    for size, density, decay in (1, 1, 0), (4097, 0.3, 1), (300_001, 1 / 64, 0.95), (77, 0.01, 0.5):
        server = gp.ParameterServer(expected_updates_per_round=1)
        server.initialize([np.zeros(size, dtype)])
        client = gp.ParameterServerClient(server, 0, compression=gp.SparseLoCo(density, decay))
        residual = np.zeros(size, "d" if dtype == "f8" else "f")
        draws = rng.normal(size=(3, size))
        # Mostly zeros, which must stay so; then many ties; then neither.
        for drawn in draws[0] * (draws[0] > 2.8), draws[1].round(), draws[2]:
            gradient = drawn.astype(dtype)
            expected = reference(residual, gradient, density, decay)
            assert np.array_equal(received(server, client, gradient), expected)


def test_a_round_is_the_mean_over_all_its_workers_in_a_170th_of_the_bytes(rig):
    size, rng = 1 << 19, np.random.default_rng(0)
    server = rig.start({"w": np.zeros(size, "f"), "n": np.int64(0)}, num_nodes=2, optimizer=SGD)
    gradients = rng.normal(size=(2, size)).astype("f")
    for node, gradient in enumerate(gradients):
        client = rig.client(node, compression=gp.SparseLoCo())
        client.push_gradients({"w": gradient, "n": np.int64(2**60 + 1)})
    first, second = (reference(np.zeros(size, "f"), gradient) for gradient in gradients)
    expected = {"w": 0 - (first + second) / 2, "n": np.array(2**60 + 1)}
    assert_same_bits(server.snapshot(), expected)
    assert gradients.nbytes / server.stats().bytes_received > 160


@pytest.mark.parametrize("options", [{"density": 0}, {"density": 2}, {"decay": -1}, {"decay": 1.1}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=f"SparseLoCo's {next(iter(options))}"):
        gp.SparseLoCo(**options)
