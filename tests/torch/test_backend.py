"""Every call of the "gradpool" backend beside Gloo's, on one host and across two.

Starting processes is the cost, so one launch runs all the checks.
"""

import datetime
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.testing import assert_close

from support import namespaces
from support.process_groups import SIZE, beside_gloo, sample

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64]
LARGE = 700_001  # elements: several rounds, by socket too
SHAPES = [(), (0,), (5,), (4, 3), (LARGE,)]
REDUCTIONS = [
    *itertools.product(FLOATS, ["SUM", "AVG", "PRODUCT", "MIN", "MAX"]),
    *itertools.product(INTEGERS, ["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"]),
    *itertools.product([torch.complex64], ["SUM", "AVG"]),
]
KINDS = [
    *((shape, torch.float32) for shape in SHAPES),
    *(((4, 3), dtype) for dtype in [*FLOATS, *INTEGERS, torch.complex64]),
]
# It may lack AVG, reduce_scatter and all_to_all, and its reduce_scatter_tensor may only sum.
OLD_GLOO = torch.__version__ < "2.13"
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def same(call, gloo, *arguments, exact=True):
    """`call(group, *arguments)` must return on gradpool's group what it returns on Gloo's."""
    ours = call(None, *arguments)
    try:
        theirs = call(gloo, *arguments)
    except RuntimeError:
        if OLD_GLOO:
            return
        raise
    tolerance = {"rtol": 0, "atol": 0} if exact else {}
    assert_close(ours, theirs, **tolerance, msg=lambda text: f"{arguments}: {text}")


def blanks(shape, dtype=torch.float32):
    return [torch.ones(shape, dtype=dtype) for _ in range(SIZE)]


def strided(tensor):
    """The same values with gaps between them, and transposed."""
    holder = torch.zeros(*tensor.shape[::-1], 2, dtype=tensor.dtype)[..., 0]
    return holder.permute(*reversed(range(tensor.ndim))).copy_(tensor)


@check
def all_reduce(rank, gloo):
    def call(group, shape, dtype, op):
        tensor = sample(rank, shape, dtype)
        dist.all_reduce(tensor, getattr(ReduceOp, op), group)
        return tensor

    for dtype, op in REDUCTIONS:
        same(call, gloo, (7, 5), dtype, op, exact=op != "AVG")
    for shape, op in itertools.product(SHAPES, ["SUM", "PRODUCT"]):
        same(call, gloo, shape, torch.float32, op)


@check
def infinities_and_overflow(rank, gloo):
    def call(group, values, dtype):
        tensor = torch.tensor(values[rank], dtype=dtype)
        dist.all_reduce(tensor, group=group)
        return tensor.nan_to_num(7, 8, 9)

    inf = float("inf")
    same(call, gloo, [[inf, inf, 1], [1, -inf, 1], [1, 1, float("nan")]], torch.float32)
    same(call, gloo, [[100, -100]] * SIZE, torch.int8)
    same(call, gloo, [[2**60 + 1]] * SIZE, torch.int64)


@check
def reduce(rank, gloo):
    def call(group, shape, dtype, op, root):
        tensor = sample(rank, shape, dtype)
        dist.reduce(tensor, root, getattr(ReduceOp, op), group)
        if rank != root and group is None:  # where Gloo leaves partial sums
            assert torch.equal(tensor, sample(rank, shape, dtype))
        return tensor if rank == root else None

    for index, (dtype, op) in enumerate(REDUCTIONS):
        if not dtype.is_complex:
            same(call, gloo, (7, 5), dtype, op, index % SIZE, exact=op != "AVG")
    same(call, gloo, (LARGE,), torch.float32, "SUM", 1)


@check
def reduce_scatter(rank, gloo):
    def listed(group, shape, dtype, op):
        output = torch.ones(shape, dtype=dtype)
        inputs = [sample(10 * rank + each, shape, dtype) for each in range(SIZE)]
        dist.reduce_scatter(output, inputs, getattr(ReduceOp, op), group)
        assert group or torch.equal(inputs[rank], sample(11 * rank, shape, dtype))
        return output

    def single(group, shape, dtype, op):
        output = torch.ones(shape, dtype=dtype)
        whole = sample(rank, (SIZE * shape[0], *shape[1:]), dtype)
        dist.reduce_scatter_tensor(output, whole, getattr(ReduceOp, op), group)
        return output

    for call in (listed, single):
        for dtype, op in REDUCTIONS:
            if not dtype.is_complex and (op == "SUM" or not OLD_GLOO):
                same(call, gloo, (2, 5), dtype, op, exact=op != "AVG")
        for shape in (0,), (LARGE,):
            same(call, gloo, shape, torch.float32, "SUM")
    total = sum(sample(each, (SIZE * 2,), torch.complex64) for each in range(SIZE))
    assert torch.equal(single(None, (2,), torch.complex64, "SUM"), total.chunk(SIZE)[rank])


@check
def broadcast(rank, gloo):
    def call(group, shape, dtype, root):
        tensor = sample(rank, shape, dtype)
        dist.broadcast(tensor, root, group)
        return tensor

    for index, kind in enumerate(KINDS):
        same(call, gloo, *kind, index % SIZE)
    small = (6,), torch.float8_e4m3fn  # which Gloo lacks
    assert torch.equal(call(None, *small, 1).float(), sample(1, (6,)))


@check
def all_gather(rank, gloo):
    def listed(group, shape, dtype):
        dist.all_gather(outputs := blanks(shape, dtype), sample(rank, shape, dtype), group)
        return outputs

    def single(group, shape, dtype):
        output = torch.cat(blanks(shape or (1,), dtype))
        dist.all_gather_into_tensor(output, sample(rank, shape or (1,), dtype), group)
        return output

    for call, kind in itertools.product((listed, single), KINDS):
        same(call, gloo, *kind)
    uneven = [torch.ones(each, 2) for each in range(SIZE)]  # which NCCL allows, and Gloo does not
    dist.all_gather(uneven, sample(rank, (rank, 2)))
    assert_close(uneven, [sample(each, (each, 2)) for each in range(SIZE)])


@check
def gather_and_scatter(rank, gloo):
    def gather(group, shape, dtype, root):
        outputs = blanks(shape, dtype) if rank == root else None
        dist.gather(sample(rank, shape, dtype), outputs, root, group)
        return outputs

    def scatter(group, shape, dtype, root):
        inputs = [sample(each, shape, dtype) for each in range(SIZE)] if rank == root else None
        dist.scatter(output := torch.ones(shape, dtype=dtype), inputs, root, group)
        return output

    for call, (index, kind) in itertools.product((gather, scatter), enumerate(KINDS)):
        if call is scatter or not kind[1].is_complex:
            same(call, gloo, *kind, index % SIZE)
    whole = strided(torch.ones(SIZE * 2, 3))
    dist.group.WORLD.gather_single(whole, sample(rank, (2, 3)), 1).wait()
    assert rank != 1 or torch.equal(whole, torch.cat([sample(r, (2, 3)) for r in range(SIZE)]))


@check
def all_to_all(rank, gloo):
    def listed(group, shape, dtype):
        inputs = [sample(10 * rank + each, shape, dtype) for each in range(SIZE)]
        dist.all_to_all(outputs := blanks(shape, dtype), inputs, group)
        return outputs

    def even(group, shape, dtype):
        tensor = sample(rank, (SIZE, *shape), dtype)
        dist.all_to_all_single(output := torch.ones_like(tensor), tensor, group=group)
        return output

    def uneven(group, width):
        rows = torch.tensor([[0, 1, 4], [2, 0, 0], [3, 5, 1]])
        sent, expected = rows[rank].tolist(), rows[:, rank].tolist()
        output = torch.ones(sum(expected), width)
        dist.all_to_all_single(output, sample(rank, (sum(sent), width)), expected, sent, group)
        return output

    for call, kind in itertools.product((listed, even), KINDS):
        same(call, gloo, *kind)
    for width in (2, 100_001):
        same(uneven, gloo, width)


@check
def coalesced(rank, gloo):
    shapes = [(2, 3), (0,), (4,)]

    def tensors():
        return [sample(rank, shape) for shape in shapes]

    def reduced(group, op):
        dist.all_reduce_coalesced(values := tensors(), op, group, async_op=True).wait()
        return values

    def gathered(group):
        outputs = [[torch.ones(shape) for shape in shapes] for _ in range(SIZE)]
        dist.all_gather_coalesced(outputs, tensors(), group)
        return outputs

    def managed(group, function, outputs, inputs):
        results = [torch.ones(outputs * count) for count in (2, 5)]
        with dist._coalescing_manager(group):
            for result, count in zip(results, (2, 5), strict=True):
                function(result, sample(rank, (inputs * count,)), group=group)
        return results

    same(reduced, gloo, ReduceOp.SUM)
    same(reduced, gloo, ReduceOp.PRODUCT)
    same(gathered, gloo)
    same(managed, gloo, dist.all_gather_into_tensor, SIZE, 1)
    same(managed, gloo, dist.reduce_scatter_tensor, 1, SIZE)


@check
def sparse_all_reduce(rank, gloo):
    def call(group, shape, dims):
        count = 0 if rank == 1 else 6  # with repeats
        indices = sample(rank, (dims, count), torch.int64).abs()
        values = sample(rank, (count, *shape[dims:]))
        tensor = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)
        [result] = dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()
        assert tensor.is_coalesced()
        return tensor.indices(), tensor.values(), result.to_dense()

    for shape, dims in [((4,), 1), ((5, 3), 1), ((4, 5), 2)]:
        same(call, gloo, shape, dims)
    tensor = torch.eye(2).to_sparse()
    with torch.device("meta"):  # the default device is not the collective's
        dist.all_reduce(tensor)
    assert torch.equal(tensor.to_dense(), SIZE * torch.eye(2))


@check
def tensors_that_are_not_contiguous(rank, gloo):
    """Gloo is given contiguous ones, since it refuses or garbles the others."""

    def call(group):
        form = strided if group is None else torch.clone
        own = [form(sample(rank, (6, 4))) for _ in range(9)]
        lists = [[form(sample(rank + r, (6, 4))) for r in range(SIZE)] for _ in range(4)]
        whole = form(sample(rank, (6 * SIZE, 4)))
        dist.all_reduce(own[0], group=group)
        dist.all_reduce(own[1], ReduceOp.PRODUCT, group)
        dist.broadcast(own[2], 1, group)
        dist.all_gather(lists[0], own[3], group)
        dist.reduce_scatter(own[4], lists[1], group=group)
        dist.all_to_all(lists[2], lists[1], group)
        dist.all_to_all_single(own[5], own[3], group=group)
        dist.reduce_scatter_tensor(own[6], whole, group=group)
        dist.all_gather_into_tensor(whole, own[3], group)
        dist.scatter(own[7], lists[1] if rank == 2 else None, 2, group)
        dist.gather(own[3], lists[3] if rank == 2 else None, 2, group)
        sent = dist.isend(own[3], (rank + 1) % SIZE, group)
        dist.recv(own[8], (rank - 1) % SIZE, group)
        sent.wait()
        return own, lists, whole

    same(call, gloo)
    column = sample(rank, (1, 4))[:, 1]  # contiguous by torch's rules, though its stride is 4
    dist.broadcast(column, 0)
    assert column == sample(0, (1, 4))[0, 1]
    negated = sample(rank, (1,), torch.complex64).conj().imag
    dist.all_reduce(negated)
    assert negated == -sum(sample(each, (1,), torch.complex64).imag for each in range(SIZE))


@check
def outputs_that_overlap_their_inputs(rank, gloo):
    everyone = torch.stack([sample(each, (SIZE, LARGE // 4)) for each in range(SIZE)])
    dist.all_to_all_single(tensor := everyone[rank].clone(), tensor)
    assert torch.equal(tensor, everyone[:, rank])
    dist.reduce_scatter_tensor((tensor := everyone[rank].clone())[rank], tensor)
    assert torch.equal(tensor[rank], everyone[:, rank].sum(0))
    dist.all_gather_into_tensor(tensor := everyone[rank].clone(), tensor[rank])
    assert torch.equal(tensor, everyone.diagonal().T)
    count = everyone.shape[2]
    dist.all_gather_into_tensor(tensor := everyone[rank].flatten().clone(), tensor[:-7][-count:])
    assert torch.equal(tensor, everyone.flatten(1)[:, :-7][:, -count:].flatten())


@check
def objects(rank, gloo):
    def call(group):
        own = {"rank": rank, "text": "é" * 100_000 * rank}
        dist.all_gather_object(everyone := [None] * SIZE, own, group)
        dist.broadcast_object_list(told := [own, rank], 2, group)
        dist.gather_object(own, at_root := [None] * SIZE if rank == 1 else None, 1, group)
        dist.scatter_object_list(dealt := [None], everyone[::-1], 0, group)
        passed = [own]
        if rank == 0:
            dist.send_object_list(passed, 2, group)
        elif rank == 2:
            assert dist.recv_object_list(passed, 0, group) == 0
        return everyone, told, at_root, dealt, passed

    assert call(None) == call(gloo)


@check
def futures(rank, gloo):
    def call(group):
        tensors = [sample(rank + index, (1000,)) for index in range(20)]
        works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor in tensors]
        dist.broadcast(between := sample(rank, (3,)), 1, group)
        halves = [work.get_future().then(lambda done: done.value()[0] / 2) for work in works]
        gathering = dist.all_gather(blanks((3,)), between, group, async_op=True)
        assert dist.barrier(group, async_op=True).wait()
        assert all(work.wait() and work.is_completed() for work in works)
        return torch.futures.wait_all(halves), tensors, gathering.get_future().wait()

    same(call, gloo)


@check
def a_callback_may_wait_for_a_collective_of_its_own(rank, gloo):
    def again(done):
        return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()[0]

    def start(index):
        return dist.all_reduce(torch.tensor([index]), async_op=True)

    expected = [SIZE * SIZE * index for index in range(30)]
    chained = [start(index).get_future().then(again) for index in range(30)]
    assert torch.cat(torch.futures.wait_all(chained)).tolist() == expected
    works = [start(index) for index in range(30)]
    if rank == 0:  # so that its callbacks are added to futures that are done
        works[-1].wait()
    chained = [work.get_future().then(again) for work in works]
    assert torch.cat(torch.futures.wait_all(chained)).tolist() == expected


@check
def send_and_receive(rank, gloo):
    def ring(group, shape, dtype):
        received = torch.ones(shape, dtype=dtype)
        batch = [
            dist.P2POp(dist.isend, sample(rank, shape, dtype), (rank + 1) % SIZE, group),
            dist.P2POp(dist.irecv, received, (rank - 1) % SIZE, group),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        return received

    def tagged(group, count):
        """Tags are received out of order, and each tag's messages in order, around a collective."""
        if rank == 1:
            works = [dist.isend(sample(i, (count,)), 2, group, tag=i % 2) for i in range(4)]
        dist.barrier(group)
        received = [torch.ones(count) for _ in range(4)]
        for tensor, tag in zip(received, [1, 1, 0, 0], strict=True):
            assert rank != 2 or dist.recv(tensor, 1, group, tag) == 1
        assert rank != 1 or all(work.wait() for work in works)
        return received

    def from_anyone(group, count):
        if rank != 1:
            return dist.send(sample(rank, (count,)), 1, group, tag=5)
        received = [torch.ones(count) for _ in range(2)]
        return dict(sorted((dist.recv(each, None, group, 5), each) for each in received))

    for kind in KINDS:
        same(ring, gloo, *kind)
    for call, count in itertools.product((tagged, from_anyone), (3, LARGE)):
        same(call, gloo, count)


@check
def a_wait_that_times_out_can_be_repeated(rank, gloo):
    tensor = torch.tensor([rank])
    if rank == 0:
        works = [dist.irecv(received := torch.zeros(1), 1), dist.all_reduce(tensor, async_op=True)]
        for work in works:
            with pytest.raises(RuntimeError, match=r"did not finish within 0\.01 s"):
                work.wait(datetime.timedelta(milliseconds=10))
            assert not work.is_completed()
    dist.barrier(gloo)
    if rank == 0:
        assert all(work.wait() for work in works) and (tensor, received) == (3, 4)
    else:
        dist.all_reduce(tensor)
    if rank == 1:
        dist.send(torch.tensor([4.0]), 0)


@check
def subgroups(rank, gloo):
    for ranks in [1, 2], [0, 2], [1]:
        group = dist.new_group(ranks)
        if rank in ranks:
            assert (dist.get_backend(group), group.name()) == ("gradpool", "gradpool")
            dist.all_reduce(total := torch.tensor(10**rank), group=group)
            dist.broadcast(told := torch.tensor(rank), ranks[-1], group)
            dist.all_gather(everyone := [torch.tensor(9) for _ in ranks], torch.tensor(rank), group)
            assert (total, told, everyone) == (sum(10**r for r in ranks), ranks[-1], ranks)
            if len(ranks) == 2 and rank == ranks[0]:
                assert dist.recv(told, group=group) == 2 and told == 7
            elif len(ranks) == 2:
                dist.send(torch.tensor(7), ranks[0], group)
            dist.destroy_process_group(group)


@check
def autograd_and_storages_are_respected(rank, gloo):
    def passed_on(tensor):
        sent = dist.isend(torch.ones(SIZE), (rank + 1) % SIZE)
        dist.recv(tensor, (rank - 1) % SIZE)
        sent.wait()

    for write in (
        dist.all_reduce,
        lambda tensor: dist.all_reduce(tensor, async_op=True).wait(),
        lambda tensor: dist.all_gather_into_tensor(tensor, torch.ones(1)),
        lambda tensor: dist.all_to_all_single(tensor, torch.ones(SIZE)),
        passed_on,
    ):
        weight = torch.ones(SIZE, requires_grad=True)
        loss = (weight * weight).sum()
        write(weight)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        weight.untyped_storage().resize_(0)
    with torch.inference_mode():
        dist.all_reduce(tensor := strided(torch.ones(2, 2)), async_op=True).wait()
    assert tensor.tolist() == [[SIZE] * 2] * 2


@check
def the_profiler_shows_each_call_with_its_inputs(rank, gloo):
    def events(group):
        with torch.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(2, 3), group=group)
            dist.broadcast(torch.ones(4), 1, group, async_op=True).wait()
            dist.all_gather(blanks((5,)), torch.ones(5), group)
            sent = dist.isend(torch.ones(6), (rank + 1) % SIZE, group)
            dist.recv(torch.ones(6), (rank - 1) % SIZE, group)
            sent.wait()
        prefix = f"{dist.get_backend(group)}:"
        ours = [each for each in profile.events() if each.name.startswith(prefix)]
        return sorted((each.name.removeprefix(prefix), each.input_shapes) for each in ours)

    assert events(None) == events(gloo) != []
    with torch.profiler.profile():
        for later in (False, True):
            with pytest.raises(RuntimeError, match="called all_reduce"):
                dist.all_reduce(torch.ones(rank), async_op=later).wait()


def run_all_checks(rank, gloo):
    for function in CHECKS:
        function(rank, gloo)


def test_every_call_gives_gloos_result_on_one_host():
    beside_gloo(run_all_checks)


def test_every_call_gives_gloos_result_across_hosts():
    with namespaces.cluster(2) as (a, b):
        beside_gloo(run_all_checks, [a, b, a])
