import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import gradpool as gp
from support.servers import f32

OPTIMIZERS = [
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True}),
    ("Adam", {"lr": 0.01}),
    ("AdamW", {"lr": 0.01, "weight_decay": 0.1}),
    ("Adagrad", {"lr": 0.1}),
    ("RMSprop", {"lr": 0.01, "momentum": 0.5, "centered": True}),
]


@pytest.fixture
def local():
    with gp.LocalParameterServer(gp.optim.SGD(0.5)) as local:
        yield local


def test_four_devices_with_one_gradient_take_one_step_on_four_times_it(local):
    replicas, grads = [f32(1, 2) for _ in range(4)], [f32(1, -1) for _ in range(4)]
    local.init("w", replicas)
    local.update("w", grads, replicas)
    assert [r.tolist() for r in replicas] == [[-1, 4]] * 4
    assert [g.tolist() for g in grads] == [[1, -1]] * 4


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_torch_replicas_follow_torch_on_their_reduced_grad(name, options, reduction):
    torch.manual_seed(0)
    reference = torch.randn(7, 5, requires_grad=True)
    replicas = [reference.detach().clone().requires_grad_() for _ in range(3)]
    expected = getattr(torch.optim, name)([reference], **options)
    with gp.LocalParameterServer(getattr(gp.optim, name)(**options), reduction=reduction) as local:
        local.init(0, replicas)
        for _ in range(20):
            for replica in replicas:
                replica.grad = torch.randn(7, 5)
            reference.grad = getattr(torch, reduction)(torch.stack([r.grad for r in replicas]), 0)
            expected.step()
            local.update(0, None, replicas)
    torch.testing.assert_close(replicas[0], reference)
    assert all(torch.equal(replica, replicas[0]) for replica in replicas)


def test_the_step_starts_from_the_first_param_and_the_lists_may_differ_in_length(local):
    params = [f32(10), f32(-3), f32(np.nan)]
    local.init("w", params[:1])
    local.update("w", [f32(2), np.array([4.0])], params)
    assert [p.item() for p in params] == [7, 7, 7]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (6, 4)])
def test_any_shape_strides_and_byte_order_come_out_right_by_index(local, shape):
    start = np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + np.float32(1)
    grad = np.array(start * 3, order="F")
    params = [
        np.array(start, order="F"),
        np.zeros(shape, ">f4"),
        np.zeros((*shape, 2), np.float32)[..., 1],
    ]
    local.init("w", params)
    local.update("w", [grad], params)
    for param in params:
        np.testing.assert_array_equal(param, start * -0.5)


@pytest.mark.parametrize("size", [5, 3_000_001])
def test_a_replica_listed_twice_and_a_gradient_that_is_a_replica_step_once(local, size):
    first, second = np.full(size, 8, np.float32), np.full(size, 2, np.float32)
    local.init("w", [first, second])
    local.update("w", [first, second], [first, second, first])
    assert (first == 3).all() and (second == 3).all()


@pytest.mark.parametrize("shift", [-1, 1])
def test_a_gradient_that_overlaps_a_replica_is_read_before_it_is_written(local, shift):
    memory = np.arange(1002, dtype=np.float32)
    param, grad = memory[1:1001], memory[1 + shift : 1001 + shift]
    expected = param - 0.5 * grad
    local.init("w", [param])
    local.update("w", [grad], [param])
    np.testing.assert_array_equal(param, expected)


def test_a_missing_grad_counts_as_zero_and_none_at_all_takes_no_step():
    replicas = [torch.ones(2, requires_grad=True) for _ in range(2)]
    with gp.LocalParameterServer(gp.optim.SGD(1, weight_decay=0.5), reduction="mean") as local:
        local.init("w", replicas)
        local.update("w", None, replicas)
        assert replicas[0].tolist() == [1, 1]
        replicas[1].grad = torch.tensor([4.0, 8.0])
        local.update("w", None, replicas)
    assert [r.tolist() for r in replicas] == [[-1.5, -3.5]] * 2


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_half_master_keeps_small_steps_and_follows_edits(dtype):
    param = np.ones(2, dtype)
    with gp.LocalParameterServer(gp.optim.SGD(2**-14)) as local:
        local.init("w", [param])
        for step in range(512):
            if step == 256:
                param[1] = 0.5
            local.update("w", [np.ones(2, dtype)], [param])
    assert param.tolist() == [1 - 2**-5, 0.5 - 2**-6]


def test_nothing_is_checked_for_being_finite(local):
    param = f32(1, 1)
    local.init("w", [param])
    local.update("w", [f32(np.nan, np.inf)], [param])
    np.testing.assert_array_equal(param, [np.nan, -np.inf])


def test_optimizers_by_id_and_for_one_step():
    a, b = f32(0), f32(0)
    with gp.LocalParameterServer({"a": gp.optim.SGD(1), 7: gp.optim.SGD(2)}) as local:
        local.init("a", [a])
        local.init(7, [b])
        with pytest.raises(ValueError, match="no entry for 'c'"):
            local.init("c", [f32(0)])
        local.update("a", [f32(1)], [a], optimizer=gp.optim.SGD(10))
        local.update("a", [f32(1)], [a])
        local.update(7, [f32(1)], [b])
        with pytest.raises(ValueError, match="first step with SGD"):
            local.update(7, [f32(1)], [b], optimizer=gp.optim.Adam())
    assert (a.item(), b.item()) == (-11, -2)


def test_threads_lose_no_step_on_their_own_ids_or_a_shared_one(local):
    params = {key: np.zeros(100_000, np.float32) for key in (0, 1, 2, 3, "shared")}
    for key, param in params.items():
        local.init(key, [param])
    grad = np.full(100_000, 2, np.float32)

    def work(own):
        for key in [own, "shared"] * 25:
            local.update(key, [grad], [params[key]])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert [set(p.tolist()) for p in params.values()] == [{-25}] * 4 + [{-100}]


def test_contiguous_input_needs_no_temporary(local):
    arrays = [np.ones(1 << 20, np.float32) for _ in range(4)]
    tracemalloc.start()
    try:
        local.init("w", arrays[:2])
        local.update("w", arrays[2:], arrays[:2])
        assert tracemalloc.get_traced_memory()[1] < arrays[0].nbytes / 10
    finally:
        tracemalloc.stop()


def read_only(array):
    array.flags.writeable = False
    return array


OVERLAP = f32(1, 2, 3)


@pytest.mark.parametrize(
    ("key", "grads", "others", "error", "text"),
    [
        ("v", [f32(1, 1)], [], gp.TensorMismatchError, "'v' is unknown"),
        ("w", [f32(1, 1), f32(1)], [], gp.TensorMismatchError, r"gradient 1 of 'w' has shape"),
        ("w", [np.ones(2, int)], [], gp.TensorMismatchError, "dtype int64"),
        ("w", [f32(1, 1)], [f32(1)], gp.TensorMismatchError, r"replica 1 of 'w' has shape"),
        ("w", [f32(1, 1)], [np.ones(2)], gp.TensorMismatchError, "dtype float64"),
        ("w", [f32(1, 1)], [read_only(f32(1, 1))], ValueError, "replica 1 of 'w' is read-only"),
        ("w", [f32(1, 1)], [None], ValueError, "replica 1 of 'w' is missing"),
        ("w", [f32(1, 1)], [OVERLAP[:2], OVERLAP[1:]], ValueError, "overlap"),
        ("w", [], [], ValueError, "grads is empty"),
        ("w", f32(1, 1), [], TypeError, "grads must be a list"),
        ("w", None, [], TypeError, r"\.grad"),
    ],
)
def test_a_bad_update_writes_nothing_and_leaves_no_state(key, grads, others, error, text):
    param = f32(1, 2)
    with gp.LocalParameterServer(gp.optim.SGD(1, momentum=0.5)) as local:
        local.init("w", [param])
        with pytest.raises(error, match=text):
            local.update(key, grads, [param, *others])
        local.update("w", [f32(1, 1)], [param])
    assert param.tolist() == [0, 1]


def test_misuse_is_a_clear_error(local):
    with pytest.raises(ValueError, match="'sum' or 'mean'"):
        gp.LocalParameterServer(gp.optim.SGD(1), reduction="max")
    with pytest.raises(TypeError, match=r"gradpool\.optim"):
        gp.LocalParameterServer(None)
    with pytest.raises(ValueError, match="values is empty"):
        local.init("w", [])
    with pytest.raises(gp.TensorMismatchError, match="replica 1"):
        local.init("w", [f32(1), f32(1, 2)])
    local.init("w", [f32(1)])
    with pytest.raises(gp.AlreadyInitializedError, match="'w'"):
        local.init("w", [f32(1)])
    with pytest.raises(ValueError, match="params is empty"):
        local.update("w", None, [])
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(local)
    local.close()
    with pytest.raises(RuntimeError, match="closed"):
        local.update("w", [f32(1)], [f32(1)])
    with pytest.raises(RuntimeError, match="closed"):
        local.init("v", [f32(1)])
