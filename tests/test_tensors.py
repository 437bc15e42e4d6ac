"""What may be passed as an array or a model. Every entry point shares this code with `average`."""

import itertools
import types

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import gradpool as gp
from gradpool._tensors.arrays import as_array, as_writable
from gradpool._tensors.layout import Layout

FLOATS = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]


def numbers(dtype=np.float32):
    return np.arange(0, 48, 2).reshape(2, 3, 4).astype(dtype)


def misaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def as_torch(array):
    return torch.from_numpy(array.astype(float)).to(getattr(torch, array.dtype.name))


class OnlyDlpack:
    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = tensor.__dlpack_device__


class OnlyArray:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


# Each gives the same values by index, held another way.
WRITABLE = {
    "plain": np.copy,
    "fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "misaligned": misaligned,
    "byte-swapped": lambda a: a.byteswap().view(a.dtype.newbyteorder()),
    "subclass": lambda a: a.copy().view(np.recarray),
    "torch": as_torch,
    "torch-transposed": lambda a: as_torch(a.T.copy()).permute(2, 1, 0),
    "torch-offset": lambda a: as_torch(np.stack([a * 0, a]))[1],
    "torch-parameter": lambda a: torch.nn.Parameter(as_torch(a)),
}
READABLE = WRITABLE | {
    "read-only": lambda a: np.broadcast_to(a, a.shape),
    "torch-in-a-graph": lambda a: as_torch(a).requires_grad_() * 1,
    "torch-negated": lambda a: torch._neg_view(-as_torch(a)),
    "dlpack": lambda a: OnlyDlpack(as_torch(a)),
    "__array__": OnlyArray,
}


def values(array):
    return array.tolist() if isinstance(array, torch.Tensor) else array.astype(float).tolist()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", READABLE)
def test_any_array_is_read_by_index(kind, dtype):
    given, zeros = READABLE[kind](numbers(dtype)), np.zeros((2, 3, 4), dtype)
    for models in ([[given], [zeros]], [[zeros], [given]]):
        (mean,) = gp.average(models)
        assert type(mean) is np.ndarray
        assert mean.dtype == dtype
        assert values(mean) == values(numbers() / 2)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("kind", WRITABLE)
def test_any_writable_array_is_updated_by_index(kind, dtype):
    model, other = [WRITABLE[kind](numbers(dtype))], [np.zeros((2, 3, 4), dtype)]
    gp.average([model, other], out=model)
    assert values(model[0]) == values(numbers() / 2)
    assert not other[0].any()


def test_a_torch_tensor_can_still_be_resized_after_a_read_and_a_write():
    given, out = torch.ones(2), torch.zeros(2, dtype=torch.bfloat16)
    gp.average([[out.clone()], [given]], out=[out])
    assert out.tolist() == [0.5, 0.5]
    assert [tensor.resize_(1000).numel() for tensor in (given, out)] == [1000, 1000]


def test_an_array_keeps_its_torch_tensors_memory_alive():
    array = as_array(torch.full((100_000,), 3.0), "it")
    torch.zeros(100_000)  # which would be given the same memory
    assert set(array) == {3}


def test_a_conjugated_view_is_read_by_its_values():
    view = torch.tensor([1 + 2j]).conj()
    assert as_array(view, "it").tolist() == [1 - 2j]
    assert gp.average([[view.imag]])[0].tolist() == [-2]
    with pytest.raises(TypeError, match="resolve_conj"):
        as_writable(view, "it")


def test_a_torch_tensor_without_memory_is_refused():
    with pytest.raises(TypeError, match="no memory"):
        gp.average([[torch._efficientzerotensor(3)]])


@pytest.mark.parametrize("transposed", [False, True])
def test_autograd_is_told_of_a_write_and_not_of_a_read(transposed):
    weight = torch.nn.Parameter(torch.ones(2, 2).T if transposed else torch.ones(2, 2))
    loss = weight.square().sum()
    gp.average([[weight]])
    loss.backward(retain_graph=True)
    gp.average([[np.zeros((2, 2), "f")]], out=[weight])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_strided_output_leaves_its_gaps_alone():
    memory = np.full(6, -1.0)
    gp.average([[np.arange(3.0)]], out=[memory[::2]])
    assert memory.tolist() == [0, -1, 1, -1, 2, -1]


def test_a_broadcast_view_is_read():
    for given in (np.broadcast_to(np.float32(3), (2, 2)), torch.tensor(3.0).expand(2, 2)):
        assert gp.average([[given]])[0].tolist() == [[3, 3], [3, 3]]


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,) * 12])
def test_odd_shapes_are_kept(shape, library):
    out = [library.zeros(shape)]
    (mean,) = gp.average([[library.ones(shape)], [library.ones(shape) * 3]], out=out)
    assert mean.shape == shape
    assert (out[0] == 2).all()


def test_numpy_scalars_give_0d_arrays():
    means = gp.average([[np.float32(1), np.int64(4)], [np.float64(3), np.int64(2)]])
    assert [repr(mean) for mean in means] == ["array(2., dtype=float32)", "array(4)"]


@pytest.mark.parametrize(("own", "other"), list(itertools.permutations(FLOATS, 2)))
def test_another_float_dtype_is_converted(own, other):
    (mean,) = gp.average([[np.zeros((2, 3, 4), own)], [numbers(other)]])
    assert_array_equal(mean, (numbers() / 2).astype(own), strict=True)


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
def test_conversion_comes_before_the_finite_check():
    layout, _ = Layout.of({"mask": np.ones(1, "f2"), "w": np.ones(1, "f2")}, buffers=["mask"])

    def refused(mask, w):
        return layout.read([np.array([mask]), np.array([w])], "gradient {}").first_refused()

    assert refused(1e9, 6e4) is None
    assert refused(0.0, 7e4) == 1
    assert refused(np.nan, 0.0) == 0


def test_a_state_dict_and_any_other_mapping_are_models():
    state = torch.nn.BatchNorm1d(2).state_dict()
    mean = gp.average([state, types.MappingProxyType(state)])
    assert list(mean) == list(state)
    assert mean["num_batches_tracked"].dtype == np.int64


def test_a_lists_tensors_are_named_by_position():
    mean = gp.average([[np.ones(1), np.ones(2)], {"1": np.zeros(2), "0": np.ones(1)}])
    assert [array.tolist() for array in mean] == [[1], [0.5, 0.5]]


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (np.ones(2), "put a single array in a list"),
        (torch.ones(2), "put a single array in a list"),
        (None, "not NoneType"),
        ({"w": {"inner": np.ones(2)}}, "'w'.*a model is flat"),
        ({"layer": {"w": np.ones(2)}}, "'layer'.*a model is flat"),
        ({"w": [1.0, 2.0]}, "'w'.*must be an array, not list"),
        ({"w": 1.0}, "'w'.*must be an array, not float"),
        ({"w": torch.ones(2, device="meta")}, "'w'.*is on meta"),
        ({"w": torch.ones(2).to_sparse()}, "'w'.*to_dense"),
        ({"w": torch.ones(2).to(torch.float8_e5m2)}, "'w'.*cannot be read"),
        ({"w": OnlyArray("text")}, "'w'.*cannot be read"),
    ],
)
def test_what_is_not_a_model_is_a_type_error(model, message, first):
    with pytest.raises(TypeError, match=message):
        gp.average([model] if first else [{"w": np.ones(2)}, model])


@pytest.mark.parametrize("dtype", [complex, object, "U1", "M8[s]", "f4,f4", np.longdouble])
def test_an_unsupported_dtype_lists_the_supported_ones(dtype):
    with pytest.raises(TypeError, match=r"'w' has dtype .* supported ones are float32"):
        gp.average([{"w": np.zeros(2, dtype)}])


def test_a_name_must_be_a_string():
    with pytest.raises(TypeError, match="name must be a string, not 0"):
        gp.average([{0: np.ones(1)}])


@pytest.mark.parametrize("as_out", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": np.ones((3, 2))}, r"'w'.* has shape \(3, 2\); the parameter has shape \(2, 3\)"),
        ({"w": np.ones((1, 3))}, r"'w'.* has shape \(1, 3\)"),
        ({"w": np.ones(6)}, r"'w'.* has shape \(6,\)"),
        ({"n": np.ones(1, np.int64)}, r"'n'.* has shape \(1,\); the parameter has shape \(\)"),
        ({"w": np.ones((2, 3), np.int64)}, "'w'.* has dtype int64; .* float64"),
        ({"w": np.ones((2, 3), np.complex64)}, "'w'.* has dtype complex64"),
        ({"n": np.array(1.0)}, "'n'.* has dtype float64; .* int64"),
        ({"w": None}, "'w'.* is missing"),
        ({"\x1b[2J": np.ones(1)}, r"'\\x1b\[2J'.* is not in the model"),
    ],
)
def test_a_mismatch_names_the_tensor_and_both_sides(changes, message, as_out):
    model = {"w": np.ones((2, 3)), "n": np.array(1, np.int64)}
    wrong = model | changes
    with pytest.raises(gp.TensorMismatchError, match=message):
        gp.average([model], out=wrong) if as_out else gp.average([model, wrong])


def test_absent_tensors_are_a_mismatch():
    model = {"w": np.ones(1), "b": np.ones(1)}
    with pytest.raises(gp.TensorMismatchError, match="'b' of model 1 is missing"):
        gp.average([model, {"w": np.ones(1)}])
    with pytest.raises(gp.TensorMismatchError, match="1 entries; the model has 2"):
        gp.average([model, [np.ones(1)]])


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.frombuffer(bytes(8), np.float32), ValueError, "read-only"),
        (torch.zeros(1).expand(2), ValueError, "broadcast view"),
        (torch._neg_view(torch.zeros(2)), TypeError, "resolve_neg"),
        (OnlyArray(np.zeros(2, np.float32)), TypeError, "NumPy array or a torch tensor"),
        (np.zeros(2, np.float64), gp.TensorMismatchError, "dtype float64"),
    ],
)
def test_an_output_that_writes_would_not_reach_is_refused(out, error, message):
    with pytest.raises(error, match=message):
        gp.average([[np.ones(2, np.float32)]], out=[out])
