"""Compressed pushes and pulls. With SGD(1) from zero, the model is minus what was sent."""

import math

import ml_dtypes
import numpy as np
import pytest

import gradpool as gp
from gradpool._client.client import core_of
from gradpool._protocol import messages as protocol
from gradpool._tensors.compression import Encoding
from gradpool._transport import Deadline
from support.servers import assert_same_bits, f32

SGD = gp.optim.SGD(1)
ALL = ["fp16", "bf16", "int8", "int4", gp.TopK(0.1)]


def sent(client, gradient):
    before = client.pull_parameters()["0"]
    return before - client.push_pull([gradient])["0"]


def fresh(rig, compression, like):
    rig.start([np.zeros_like(like)], optimizer=SGD)
    return rig.client(0, compression=compression)


def test_top_k_sends_the_largest_and_owes_the_rest(rig):
    gradient = f32(0.1, 3, 0.2, 4, 0.05)
    client = fresh(rig, gp.TopK(0.4), gradient)
    assert sent(client, gradient).tolist() == [0, 3, 0, 4, 0]
    assert sent(client, gradient * 0).tolist() == f32(0.1, 0, 0.2, 0, 0).tolist()


@pytest.mark.parametrize("size", [1, 7, 1000, 70_001])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_top_k_agrees_with_a_stable_sort(rig, size, dtype):
    gradient = np.random.default_rng(size).integers(-50, 50, size).astype(dtype)  # many ties
    for fraction in (0.01, 0.37, 1):
        largest = np.argsort(-abs(gradient), kind="stable")[: math.ceil(fraction * size)]
        expected = np.zeros_like(gradient)
        expected[largest] = gradient[largest]
        actual = sent(fresh(rig, gp.TopK(fraction), gradient), gradient)
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(("kind", "half"), [("fp16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_half_encodings_round_as_numpy_does(rig, kind, half):
    values = np.random.default_rng(0).normal(size=300_001).astype("f")
    rounded = values.astype(half).astype("f")
    np.testing.assert_array_equal(sent(fresh(rig, kind, values), values), rounded)
    model = {"w": values, "mask": f32(1.0001, np.inf), "count": np.int64(2**60 + 1)}
    rig.start(model, ["mask"])
    client = rig.client(pull_compression=kind)
    assert_same_bits(client.pull_parameters(), model | {"w": rounded})
    assert_same_bits(client.snapshot(), model | {"w": rounded})
    assert_same_bits(client.pull_parameters(["count"]), {"count": model["count"]})
    assert_same_bits(rig.server.snapshot(), model)


def test_int8_scales_each_block_on_its_own(rig):
    rng = np.random.default_rng(0)
    scales = np.repeat([1e-30, 1, 0, 1e30, 1e-3], 256)[:-9]
    gradient = (rng.uniform(-1, 1, scales.size) * scales).astype("f")
    error = abs(sent(fresh(rig, "int8", gradient), gradient) - gradient)
    assert (error <= scales / 127 * 0.501).all()


def test_int4_rounds_each_block_of_64_to_sevenths_of_its_largest(rig):
    blocks = np.random.default_rng(0).normal(size=(5, 64)) * [[1e-30], [1], [0], [1e30], [1e-3]]
    blocks = blocks.astype("f")
    blocks[-1, -9:] = 0  # and left out, so that the last block is short and odd
    scales = abs(blocks).max(axis=1, keepdims=True) / np.float32(7)
    expected = np.rint(blocks / np.where(scales, scales, 1)) * scales
    gradient = blocks.ravel()[:-9]
    actual = sent(fresh(rig, "int4", gradient), gradient)
    np.testing.assert_array_equal(actual, expected.ravel()[:-9])


@pytest.mark.parametrize("compression", ALL)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_what_was_sent_plus_the_residual_is_what_was_given(rig, compression, dtype):
    rng = np.random.default_rng(1)
    gradients = rng.normal(size=(5, 3001)).astype(dtype)
    gradients[2, 5] = 200_000  # past float16
    client = fresh(rig, compression, gradients[0])
    for gradient in gradients:
        client.push_gradients([gradient])
    for _ in range(20):  # drains the residual
        model = client.push_pull([np.zeros(3001, dtype)])["0"]
    tolerance = 1e-5 if dtype == "f4" else 1e-12
    unsendable = 2.0**-25 if compression == "fp16" else 0  # rounds to 0, so stays owed
    expected = gradients.sum(0, "f8")
    np.testing.assert_allclose(-model, expected, rtol=tolerance, atol=tolerance + unsendable)


@pytest.mark.parametrize("compression", ALL)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_tensors_lose_nothing_either(rig, compression, dtype):
    gradient = np.random.default_rng(2).normal(size=700).astype(dtype)
    client = fresh(rig, compression, gradient)
    client.push_gradients([gradient])
    for _ in range(12):
        model = client.push_pull([gradient * dtype(0)])["0"]
    np.testing.assert_array_equal(-model, gradient)


@pytest.mark.parametrize("compression", ALL)
def test_refused_pushes_and_missing_entries_leave_the_residual_alone(rig, compression):
    rng = np.random.default_rng(3)
    gradients = [{"w": rng.normal(size=500).astype("f"), "mean": f32(1.0001)} for _ in range(3)]
    results = []
    for disturbed in (False, True):
        rig.start({"w": np.zeros(500, "f"), "mean": f32(0)}, ["mean"], optimizer=SGD)
        client = rig.client(0, compression=compression)
        for gradient in gradients:
            if disturbed:
                with pytest.raises(gp.NonFiniteError, match="'w'"):
                    client.push_gradients({"w": np.full(500, np.nan, "f")})
                with pytest.raises(gp.StaleUpdateError):
                    client.push_gradients(gradient, base_version=99)
                client.push_gradients({"mean": f32(5)})
            client.push_gradients(gradient)
        results.append(client.pull_parameters())
    assert_same_bits(*results)
    assert results[0]["mean"] == f32(1.0001)


def test_a_push_whose_wait_times_out_still_moves_the_residual(rig):
    rig.start([f32(0, 0)], num_nodes=2, optimizer=SGD)
    client = rig.client(0, compression=gp.TopK(0.5), timeout=0.5)
    with pytest.raises(gp.TimeoutError):
        client.push_pull([f32(1, 2)])
    client.force_aggregation()
    client.push_gradients([f32(0, 0)])
    client.force_aggregation()
    assert client.pull_parameters()["0"].tolist() == [-1, -2]


@pytest.mark.parametrize(
    ("compression", "ratio"),
    [("fp16", 1.95), ("bf16", 1.95), ("int8", 3.7), ("int4", 7), (gp.TopK(0.01), 40)],
)
def test_fewer_bytes_reach_the_server(rig, compression, ratio):
    gradient = np.random.default_rng(4).normal(size=100_000).astype("f")
    client = fresh(rig, compression, gradient)
    client.push_gradients([gradient])
    assert gradient.nbytes / rig.server.stats().bytes_received >= ratio


@pytest.mark.parametrize(
    ("encoding", "payload", "error"),
    [
        (Encoding("topk", 0.5), [np.uint32([0, 4]), f32(1, 1)], gp.ProtocolError),
        (Encoding("topk", 0.5), [np.uint32([1, 1]), f32(1, 1)], gp.ProtocolError),
        (Encoding("topk", 0.5), [np.uint32([0, 1]), f32(1, np.nan)], gp.NonFiniteError),
        (Encoding("int8"), [f32(np.inf), np.int8([1, 1, 1, 1])], gp.NonFiniteError),
        (Encoding("int4"), [f32(np.nan), np.int8([1, 1])], gp.NonFiniteError),
        (Encoding("fp16"), [np.float16([0, 0, 0, np.inf])], gp.NonFiniteError),
    ],
)
def test_a_malformed_payload_is_refused_like_any_bad_contribution(rig, encoding, payload, error):
    client = fresh(rig, None, f32(0, 0, 0, 0))
    layout = encoding.payload_layout(core_of(client).layout(), None)
    tensors = layout.read([np.concatenate([part.view("u1") for part in payload])], "{}")
    request = protocol.Contribute(1, False, None, encoding=encoding)
    with pytest.raises(error):
        core_of(client).backend.exchange(request, protocol.Accepted, Deadline(30), tensors)
    assert rig.server.stats().rejected_updates == 1
    assert sent(client, f32(1, 2, 3, 4)).tolist() == [1, 2, 3, 4]
