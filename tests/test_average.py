import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes
from numpy.testing import assert_allclose, assert_array_equal

import gradpool as gp

FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]


def lists(*rows, dtype=np.float32):
    return [[np.array(row, dtype)] for row in rows]


@pytest.mark.parametrize(
    ("rows", "weights", "expected"),
    [
        ([[1, 2], [3, 4], [5, 6]], None, [3, 4]),
        ([[2], [6]], [0.75, 0.25], [3]),
        ([[2, 4], [4, 6]], [100, 300], [3.5, 5.5]),
        ([[2, 4], [4, 6]], np.array([1, 3]), [3.5, 5.5]),
        ([[2], [4]], [2.0**1023, 2.0**1023], [3]),
        ([[2], [4]], [5e-324, 5e-324], [3]),
        ([[0.1, -0.0]], [7], [0.1, -0.0]),
        ([[3e38], [3e38]], None, [3e38]),
        ([[np.nan], [4]], [0, 1], [4]),
        ([[np.nan, np.inf], [4, 4]], None, [np.nan, np.inf]),
    ],
)
def test_known_means_are_exact(rows, weights, expected):
    (mean,) = gp.average(lists(*rows), weights)
    assert_array_equal(mean, np.array(expected, np.float32), strict=True)


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(
    dtype=st.sampled_from(FLOATS),
    shape=array_shapes(min_dims=0, min_side=0, max_side=9),
    weights=st.lists(st.floats(1e-6, 1e6), min_size=1, max_size=20),
)
def test_the_mean_is_float64s_up_to_rounding(dtype, shape, weights):
    values = np.random.default_rng(0).uniform(1, 2, (len(weights), *shape)).astype(dtype)
    (mean,) = gp.average([[each] for each in values], weights)
    assert (mean.dtype, mean.shape) == (dtype, shape)
    exact = np.tensordot(weights, values.astype(float), 1) / sum(weights)
    summed_in = np.finfo(np.float64 if dtype is np.float64 else np.float32)
    rounding = float(ml_dtypes.finfo(dtype).eps) / 2 + (len(weights) + 2) * float(summed_in.eps)
    assert_allclose(mean.astype(float), exact, rtol=rounding)


def test_a_large_model_gives_numpys_bits():
    a, b = np.random.default_rng(0).random((2, 3_000_001), np.float32)
    assert_array_equal(gp.average([[a], [b]])[0], (a + b) / 2)


def test_mappings_give_a_dict_in_the_first_models_order():
    one, three = np.ones(2), np.full(2, 3.0)
    mean = gp.average(iter([{"w": one, "b": three}, {"b": three, "w": three}]))
    assert [(name, array.tolist()) for name, array in mean.items()] == [
        ("w", [2, 2]),
        ("b", [3, 3]),
    ]


def test_tuples_give_a_list_of_fresh_arrays():
    array = np.ones(2)
    mean = gp.average([(array,)])
    assert type(mean) is list
    mean[0][:] = 5
    assert array.tolist() == [1, 1]


@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "q"])
def test_integers_and_booleans_take_the_maximum_beside_floats_and_are_refused_alone(dtype):
    values = np.random.default_rng(0).integers(-(2**62), 2**62, (3, 70)).astype(dtype)
    values[:, ::3] = 0
    result, _ = gp.average([[each, np.ones(1)] for each in values], [1, 2, 3])
    assert_array_equal(result, values.max(axis=0), strict=True)
    with pytest.raises(ValueError, match="only integers or booleans"):
        gp.average([[each] for each in values])


def test_out_receives_the_mean_and_is_returned():
    out = [np.empty(2, np.float32)]
    assert gp.average(lists([1, 2], [3, 4]), out=out)[0] is out[0]
    assert out[0].tolist() == [2, 3]


@pytest.mark.parametrize("chosen", [0, 8, 11])
def test_out_may_be_one_of_the_models(chosen):
    models = lists(*([k] * 5000 for k in range(12)))
    gp.average(models, out=models[chosen])
    assert_array_equal(models[chosen][0], 5.5)


def test_tied_tensors_are_averaged_once_in_place():
    ours, theirs = np.zeros(3), np.full(3, 4.0)
    model = {"embedding": ours, "head": ours}
    gp.average([model, {"embedding": theirs, "head": theirs}], out=model)
    assert ours.tolist() == [2, 2, 2]


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(starts=st.lists(st.sampled_from([0, 1, 39, 40, 80, 120]), min_size=4, max_size=4))
def test_out_may_overlap_the_models_anywhere(starts):
    memory = np.arange(240.0)
    a, b, c, d = (memory[start : start + 40] for start in starts)
    out = [memory[40:80], memory[80:120]]
    expected = [(a + c) / 2, (b + d) / 2]
    gp.average([[a, b], [c, d]], out=out)
    assert_array_equal(out, expected)


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ([0, 0], ValueError, "sum to 0"),
        ([1], ValueError, "1 weights for 2 models"),
        ([1, -1], ValueError, "weight of model 1"),
        ([np.nan, 1], ValueError, "weight of model 0"),
        ([np.inf, 1], ValueError, "finite"),
        ([10**400, 1], ValueError, "finite"),
        (["1", 1], TypeError, "must be a number"),
        ([None, 1], TypeError, "must be a number"),
        (3, TypeError, "weights must be a list"),
        ({0: 1, 1: 3}, TypeError, "weights must be a list"),
    ],
)
def test_bad_weights_are_refused_and_out_is_untouched(weights, error, message):
    out = [np.zeros(1, np.float32)]
    with pytest.raises(error, match=message):
        gp.average(lists([1], [2]), weights, out=out)
    assert out[0] == 0


@pytest.mark.parametrize(
    ("models", "error", "message"),
    [
        ([], ValueError, "no models"),
        ([{}], ValueError, "at least one tensor"),
        (None, TypeError, "list of models"),
        ({"w": np.ones(1)}, TypeError, "list of models"),
        (np.ones((2, 2)), TypeError, "list of models"),
    ],
)
def test_bad_collections_of_models_are_refused(models, error, message):
    with pytest.raises(error, match=message):
        gp.average(models)


def test_a_list_goes_by_position_beside_a_mapping_whose_numbers_are_out_of_order():
    first = {"1": np.full(2, 10.0), "0": np.zeros(2)}
    out = [np.empty(2), np.empty(2)]
    result = gp.average([first, [np.full(2, 2.0), np.full(2, 20.0)]], out=out)
    assert (result["0"][0], result["1"][0]) == (out[0][0], out[1][0]) == (1, 15)
