"""Remote tables and `RemoteOptimizer`, against nn.Embedding, nn.EmbeddingBag and torch.optim."""

import asyncio
import gc
import weakref

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import gradpool as gp
import gradpool.torch as gpt
from gradpool._client.client import core_of
from support.ranks import run_threads
from support.servers import Rig

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

NAMES = ["SGD", "Adagrad", "SparseAdam"]
HEIGHT, WIDTH = 23, 7  # so that shards cut the tables in mid-row
ONE = torch.tensor([1])


@pytest.fixture
def rig():
    with Rig("local") as rig:
        yield rig


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def initial():
    tables = torch.randn(3, HEIGHT, WIDTH, generator=seeded(0), dtype=torch.float64)
    return dict(zip(["user", "item.weight", "words"], tables, strict=True))


def clients_of(rig, shards=1, workers=1, **settings):
    servers = [rig.start(**settings) for _ in range(shards)]
    clients = [rig.client(n, shards=servers if shards > 1 else None) for n in range(workers)]
    clients[0].initialize_parameters(initial())
    return clients


class Model(nn.Module):
    """Two tables, a bag and a dense part. Without a client, the tables are torch's own."""

    def __init__(self, client=None):
        super().__init__()
        self.client = client
        self.scale = nn.Parameter(torch.ones(WIDTH, dtype=torch.float64))
        if client is None:
            user, item, words = initial().values()
            own = {"freeze": False, "sparse": True}
            self.user = nn.Embedding.from_pretrained(user, **own)
            self.item = nn.Embedding.from_pretrained(item, padding_idx=-1, **own)
            self.bag = nn.EmbeddingBag.from_pretrained(words, padding_idx=0, **own)
        else:
            names, padding = ["user", "item.weight"], {"item.weight": -1}
            self.tables = gpt.RemoteEmbeddings(client, names, padding_idx=padding)
            self.user, self.item = map(self.tables.__getitem__, names)
            self.bag = gpt.RemoteEmbeddingBag(client, "words", padding_idx=0)

    def forward(self, seed):
        """The loss of a batch. Every third has no items."""
        users, items, words = torch.randint(HEIGHT, (3, 4, 3), generator=seeded(seed))
        ids = {"user": users} | ({"item.weight": items} if seed % 3 else {})
        if self.client is None:
            tables = self.user, self.item
            rows = [table(each) for table, each in zip(tables, ids.values(), strict=False)]
        else:
            rows = list(self.tables(ids).values())
        bags = self.bag(words.flatten(), torch.tensor([0, 2, 2, 7]))
        return (sum(rows).mul_(2) * bags[:, None] * self.scale).sin().sum()

    def sparse_optimizer(self, name):
        if self.client is not None:
            return gpt.RemoteOptimizer(self, getattr(gp.optim, name)(0.1))
        return getattr(optim, name)([self.user.weight, self.item.weight, self.bag.weight], 0.1)

    def dense_optimizer(self):
        """As a user would make it, with the remote tables' empty parameters in it."""
        return optim.Adam(self.parameters() if self.client else [self.scale], 0.01)

    @torch.no_grad()
    def result(self):
        every = torch.arange(HEIGHT)
        return self.user(every), self.item(every), self.bag(every[:, None]), self.scale.clone()


def plain(model, sparse, dense):
    for step in range(6):
        sparse.zero_grad()
        dense.zero_grad()
        model(step).backward()
        dense.step()
        sparse.step()


def accumulating(model, sparse, dense):
    """With a batch that is discarded, steps with no zeroing between them, and a closure."""
    for step in range(4):
        model(50).backward()
        model.zero_grad(set_to_none=step % 2 == 0)
        loss = model(3 * step) / 2
        model(step)  # never differentiated
        loss.backward(retain_graph=True)
        loss.backward()
        sparse.step()
        assert sparse.step(lambda: (model(7).backward(), "loss")[1]) == "loss"
        dense.step()


def scheduled(model, sparse, dense):
    scheduler = optim.lr_scheduler.OneCycleLR(sparse, 0.3, total_steps=7, cycle_momentum=False)
    for step in range(6):
        sparse.zero_grad(set_to_none=False)
        model(step).backward()
        sparse.step()
        scheduler.step()
        sparse.load_state_dict(sparse.state_dict())


def scaled(model, sparse, dense):
    """Step 2 overflows, and leaves an infinity in a table that step 3 does not use."""
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    for step in range(7):
        model.zero_grad()
        scaler.scale(model(step) * (torch.inf if step == 2 else 1)).backward()
        if step % 2:
            scaler.unscale_(sparse)
            for weight in sparse.param_groups[0]["params"]:
                if weight.grad is not None:
                    weight.grad /= 3
        scaler.step(dense)
        scaler.step(sparse)
        scaler.update()
    assert scaler.get_scale() == 2.0**18


def frozen(model, sparse, dense):
    for step in range(8):
        model.zero_grad()
        model.requires_grad_(step not in (1, 2))
        model.scale.requires_grad = True
        model.bag.requires_grad_(step != 4)
        model(step).backward()
        sparse.step()


def differentiated_otherwise(model, sparse, dense):
    for step in range(3):
        model.zero_grad()
        kept = model(1)
        torch.autograd.grad(kept, list(model.parameters()), retain_graph=True)
        model(2).backward(inputs=[model.scale])
        model(step).backward(inputs=list(model.parameters()))
        for reentrant in True, False:
            loss = checkpoint(lambda s: model(4) * s, model.scale, use_reentrant=reentrant)
            (model(5) + loss.sum()).backward()
        sparse.step()


LOOPS = [plain, accumulating, scheduled, scaled, frozen, differentiated_otherwise]


def trained(loop, name, client=None):
    model = Model(client)
    loop(model, model.sparse_optimizer(name), model.dense_optimizer())
    return model.result()


@pytest.mark.parametrize("shards", [1, 4])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_gives_what_it_does_with_torchs_own_tables(rig, loop, name, shards):
    # A lone worker is never stale, unless it steps twice on one gradient.
    staleness = gp.Staleness(factor=1 if loop is accumulating else 0.5)
    [client] = clients_of(rig, shards, staleness=staleness)
    torch.testing.assert_close(trained(loop, name, client), trained(loop, name))


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_asyncio_client_serves_as_well(transport):
    async def main(addresses):
        client = gp.AsyncParameterServerClient(addresses, 0, transport=transport)
        try:
            return await asyncio.to_thread(trained, scaled, "Adagrad", client)
        finally:
            await client.close()

    with Rig(transport) as rig:
        servers = [rig.start() for _ in range(2)]
        rig.client(shards=servers).initialize_parameters(initial())
        result = asyncio.run(main(list(map(rig.target, servers))))
    torch.testing.assert_close(result, trained(scaled, "Adagrad"))


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("name", NAMES)
def test_synchronous_workers_equal_one_process_though_one_overflows_or_is_idle(rig, name, shards):
    weights = [(1, 2, 3), (1, 1, 1), (2, "overflows", 1), (1, 1, "idle"), (1, 1, "idle"), (3, 1, 1)]

    def work(rank, client):
        model, scaler = Model(client), torch.amp.GradScaler("cpu", init_scale=4 << rank)
        sparse = model.sparse_optimizer(name)
        for step, weight in enumerate(each[rank] for each in weights):
            model.zero_grad()
            if weight == "idle":
                sparse.step(weight=0)
                continue
            factor = torch.inf if weight == "overflows" else 1
            scaler.scale(model(3 * step + rank) * factor).backward()
            scaler.step(sparse, weight=weight if factor == 1 else 1)
            scaler.update()
        return model.result()

    clients = clients_of(rig, shards, 3, num_nodes=3)
    running = [rig.background(work, *each) for each in enumerate(clients)]
    alone = Model()
    sparse = alone.sparse_optimizer(name)
    for step, each in enumerate(weights):
        alone.zero_grad()
        counted = {rank: weight for rank, weight in enumerate(each) if isinstance(weight, int)}
        total = sum(weight * alone(3 * step + rank) for rank, weight in counted.items())
        (total / sum(counted.values())).backward()
        sparse.step()
    for result in running:
        torch.testing.assert_close(result.result(), alone.result())


@pytest.mark.parametrize("shards", [1, 2])
def test_several_pushes_in_one_step_take_a_synchronous_round_each(rig, shards):
    def work(rank, client):
        model = Model(client)
        tables = gpt.RemoteOptimizer(model.tables)
        for step in range(4):
            model.zero_grad()
            model(2 * step + rank).backward()
            tables.step()
            model.bag.push()
        return model.result()

    def both(model, sparse, dense):
        for step in range(4):
            model.zero_grad()
            ((model(2 * step) + model(2 * step + 1)) / 2).backward()
            sparse.step()

    settings = {"optimizer": gp.optim.SGD(0.1), "staleness": gp.Staleness(factor=0.5)}
    clients = clients_of(rig, shards, 2, num_nodes=2, **settings)
    for result in [rig.background(work, *each) for each in enumerate(clients)]:
        torch.testing.assert_close(result.result(), trained(both, "SGD"))


@pytest.mark.parametrize("strategy", ["all_reduce", "parameter_server"])
def test_the_dense_part_may_be_in_a_distributed_optimizer(rig, strategy):
    clients = clients_of(rig, 1, 2, num_nodes=2)

    def work(group):
        model = Model(clients[group.rank])
        sparse, adam = model.sparse_optimizer("Adagrad"), model.dense_optimizer()
        with gpt.DistributedOptimizer(model, adam, strategy, group=group) as dense:
            for step in range(4):
                model.zero_grad(set_to_none=step != 2)
                model(2 * step + group.rank).backward()
                dense.step()
                sparse.step()
        return model.result()

    alone = Model()
    optimizers = alone.sparse_optimizer("Adagrad"), alone.dense_optimizer()
    for step in range(4):
        alone.zero_grad(set_to_none=step != 2)
        ((alone(2 * step) + alone(2 * step + 1)) / 2).backward()
        for each in optimizers:
            each.step()
    for result in run_threads(2, work):
        torch.testing.assert_close(result, alone.result())


@pytest.mark.parametrize("as_view", [False, True])
def test_the_model_may_be_in_distributed_data_parallel(rig, as_view, monkeypatch):
    [client] = clients_of(rig)
    model = Model(client)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        ddp = nn.parallel.DistributedDataParallel(
            model, find_unused_parameters=True, gradient_as_bucket_view=as_view
        )
        zeroed_in_place(ddp, model.sparse_optimizer("SGD"), None)
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(model.result(), trained(zeroed_in_place, "SGD"))


def zeroed_in_place(model, sparse, dense):
    for step in range(5):
        model(step + 1).backward()
        if step:  # the first batch is discarded
            sparse.step()
        model.zero_grad(set_to_none=False)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_step_over_26_tables_is_two_round_trips(rig, shards, monkeypatch):
    names = [f"t{number}" for number in range(26)]
    servers = [rig.start(num_nodes=1, optimizer=gp.optim.SGD(1)) for _ in range(shards)]
    client, sent = rig.client(0, shards=servers if shards > 1 else None), []
    client.initialize_parameters({name: torch.zeros(4, 2) for name in names})
    tables = gpt.RemoteEmbeddings(client, names)
    remote = gpt.RemoteOptimizer(tables)
    channel = core_of(client).backend.proxies[-1].channel
    real = channel.call
    monkeypatch.setattr(channel, "call", lambda *given: sent.append(given[0]) or real(*given))
    for step in range(4):
        sent.clear()  # of the first step, in which shards are also asked whether they would take it
        remote.zero_grad()
        sum(tables(dict.fromkeys(names[step:], ONE)).values()).sum().backward()
        remote.step()
    assert [type(request).__name__ for request in sent] == ["Pull", "Contribute"]
    assert client.pull_rows("t25", 1).tolist() == [-4, -4]


@pytest.mark.parametrize("padding", [None, 2])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_bag_takes_every_form_of_input(rig, mode, padding):
    [client] = clients_of(rig)
    ids = torch.tensor([[2, 2, 2], [5, 2, 5], [0, 22, 9]])
    offsets, shares = torch.tensor([0, 3, 3, 4, 9]), torch.rand(9, generator=seeded(0)).double()
    forms = [
        (False, [ids]),
        (False, [ids.flatten().int(), offsets[:-1].int()]),
        (False, [ids[:0, 0], offsets[:1]]),
        (True, [ids.flatten(), offsets]),
        *[(True, [ids.flatten(), offsets, shares.requires_grad_()])] * (mode == "sum"),
    ]
    for last, arguments in forms:
        options = {"mode": mode, "padding_idx": padding, "include_last_offset": last}
        ours = gpt.RemoteEmbeddingBag(client, "words", **options)
        theirs = nn.EmbeddingBag.from_pretrained(initial()["words"], freeze=False, **options)
        outcomes = []
        for bag, holder in (ours, ours), (theirs, theirs.weight):
            shares.grad = None
            (output := bag(*arguments)).sin().sum().backward()
            outcomes.append((output, holder.grad.to_dense(), shares.grad))
        torch.testing.assert_close(*outcomes)


def test_each_table_has_its_own_optimizer_or_the_servers_and_a_scheduler_sets_either(rig):
    rates = {"user": gp.optim.SGD(1), "item.weight": gp.optim.SGD(2), "words": gp.optim.Adam()}
    for given in None, {"user": gp.optim.SGD(1), "item.weight": gp.optim.SGD(2)}:
        [client] = clients_of(rig, 2, optimizer=rates if given is None else None)
        tables = gpt.RemoteEmbeddings(client, ["user", "item.weight"])
        remote = gpt.RemoteOptimizer(tables, given)
        scheduler = optim.lr_scheduler.LambdaLR(remote, [lambda s: 1, lambda s: 0.25**s])
        for _ in range(2):
            remote.zero_grad()
            sum(tables({"user": ONE, "item.weight": ONE}).values()).sum().backward()
            remote.step()
            scheduler.step()
        for name, travel in ("user", 2), ("item.weight", 2.5):
            torch.testing.assert_close(tables[name](ONE)[0], initial()[name][1] - travel)


def test_modules_may_share_a_table_and_a_model_may_have_several_clients(rig):
    first, second = (clients_of(rig, optimizer=gp.optim.SGD(rate))[0] for rate in (1, 4))
    model = nn.ModuleList(gpt.RemoteEmbedding(each, "user") for each in (first, second, first))
    sum(table(ONE).sum() for table in model).backward()
    gpt.RemoteOptimizer(model).step()
    for client, table, travel in (first, model[0], 2), (second, model[1], 4):
        torch.testing.assert_close(table(ONE)[0], initial()["user"][1] - travel)
        assert client.get_local_version() == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_table_is_scaled_and_summed_in_float32(rig, dtype):
    rig.start({"table": torch.zeros(2, 1, dtype=dtype)}, optimizer=gp.optim.SGD(2**-12))
    table = gpt.RemoteEmbedding(rig.client(0), "table")
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    rows = table(ONE.repeat(4096))
    scaler.scale(rows.float().sum()).backward()
    scaler.step(gpt.RemoteOptimizer(table))
    assert (rows.dtype, table(ONE).item()) == (dtype, -1)
    assert table.double()(ONE).dtype == torch.float64


@pytest.mark.parametrize(
    "zero",
    [
        lambda model: optim.SGD(model.parameters(), foreach=True).zero_grad(set_to_none=False),
        lambda model: [each.grad.data.zero_() for each in model.parameters()],
        lambda model: model[0].zero_grad(),
        lambda model: model.float().zero_grad(set_to_none=False),
    ],
)
def test_every_way_of_zeroing_reaches_a_table_and_clipping_does_not_zero_it(rig, zero):
    model = nn.Sequential(gpt.RemoteEmbedding(clients_of(rig)[0], "user"))
    model(ONE).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    assert model[0].grad.sum() == WIDTH
    zero(model)
    model(ONE + 1).sum().backward()
    assert model[0].grad.coalesce().indices().tolist() == [[2]]


def test_a_table_adds_nothing_to_a_state_dict_and_is_freed_without_the_collector(rig):
    model = Model(clients_of(rig)[0])
    assert sum(map(torch.numel, model.parameters())) == WIDTH
    assert list(model.state_dict()) == ["scale"]
    model.load_state_dict({"scale": torch.zeros(WIDTH)})
    gpt.load_parameters(model, {"scale": torch.ones(WIDTH).double()})
    with pytest.raises(RuntimeError, match=r"Unexpected.*bag\.weight"):
        model.load_state_dict({"scale": model.scale, "bag.weight": initial()["words"]})
    model(1).backward()
    gc.disable()
    try:
        bag = weakref.ref(model.bag)
        del model
        assert bag() is None
    finally:
        gc.enable()


def test_a_compiled_model_looks_rows_up_eagerly(rig):
    model = nn.Sequential(gpt.RemoteEmbedding(clients_of(rig)[0], "user"), nn.Tanh())
    compiled, remote = (
        torch.compile(model, backend="eager"),
        gpt.RemoteOptimizer(model, gp.optim.SGD(1)),
    )
    row = initial()["user"][1]
    for _ in range(2):
        model.zero_grad()
        compiled(ONE).sum().backward()
        remote.step()
        row = row - (1 - row.tanh() ** 2)
    torch.testing.assert_close(model[0](ONE)[0], row)


def test_push_sends_one_table_and_is_as_stale_as_its_oldest_lookup(rig):
    client, other = clients_of(rig, 1, 2, optimizer=gp.optim.SGD(1), staleness=gp.Staleness(0))
    user, words = gpt.RemoteEmbedding(client, "user"), gpt.RemoteEmbedding(client, "words")
    (user(ONE) + words(ONE)).sum().backward()
    other.push_gradients({"user": gp.Rows([0], torch.zeros(1, WIDTH))}, base_version=0)
    client.pull_parameters()
    user(ONE).sum().backward()
    with pytest.raises(gp.StaleUpdateError):
        user.push()
    assert (user.push(), words.push(), words.push()) == (2, 3, 4)  # only the second has rows
    torch.testing.assert_close(user(ONE)[0], initial()["user"][1])
    torch.testing.assert_close(words(ONE)[0], initial()["words"][1] - 1)


def test_a_refused_step_leaves_the_scale_and_the_gradient_as_they_were(rig):
    client, other = clients_of(rig, 1, 2, optimizer=gp.optim.SGD(1))
    table, scaler = gpt.RemoteEmbedding(client, "user"), torch.amp.GradScaler("cpu")
    remote = gpt.RemoteOptimizer(table)
    scaler.scale(table(ONE).sum()).backward()
    other.push_gradients({"user": gp.Rows([0], torch.zeros(1, WIDTH))})
    with pytest.raises(gp.StaleUpdateError):
        scaler.step(remote, staleness=gp.Staleness(0))
    scaler.step(remote)
    torch.testing.assert_close(table(ONE)[0], initial()["user"][1] - 1)
    assert table.grad.sum() == WIDTH


def test_push_refuses_a_gradient_that_it_knows_to_be_scaled(rig):
    model = Model(clients_of(rig, optimizer=gp.optim.SGD(1))[0])
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model(1)).backward()
    scaler.step(model.dense_optimizer())
    with pytest.raises(ValueError, match=r"GradScaler.*'user'.*RemoteOptimizer"):
        model.user.push()
    assert rig.server.current_round() == 0


@pytest.mark.parametrize("to_none", [True, False])
def test_push_refuses_to_follow_a_zeroing_that_follows_the_dense_step(rig, to_none):
    model = Model(clients_of(rig, optimizer=gp.optim.SGD(1))[0])
    dense = model.dense_optimizer()
    model(1).backward()
    dense.step()
    model.bag.zero_grad(to_none)  # which means this table, and so is no mistake
    model.item.push()
    dense.zero_grad(to_none)
    with pytest.raises(ValueError, match=r"'user'.*push before zeroing"):
        model.user.push()
    assert (model.bag.push(), model.item.push()) == (2, 3)
    model(1).backward()
    dense.zero_grad(to_none)  # a discarded batch
    assert model.user.push() == 4
    torch.testing.assert_close(model.result()[0], initial()["user"])


def test_a_table_that_only_a_torch_optimizer_holds_is_refused_unless_frozen(rig):
    model = Model(clients_of(rig)[0])
    dense = model.dense_optimizer()
    model(1).backward()
    dense.step()
    dense.zero_grad()
    with pytest.raises(ValueError, match=r"nothing trains table 'user'.*RemoteOptimizer"):
        model(1)
    model.tables.requires_grad_(False)
    gpt.RemoteOptimizer(model.bag, gp.optim.SGD())
    model(1).backward()
    assert (model.user.grad, model.bag.grad.is_sparse) == (None, True)


def test_bad_arguments_are_refused_by_name(rig):
    rig.start(initial() | {"flat": torch.zeros(3), "ids": torch.arange(4).reshape(2, 2)})
    client, sgd = rig.client(0), gp.optim.SGD(1)
    tables = gpt.RemoteEmbeddings(client, ["user", "ids"])
    assert tables({"ids": ONE})["ids"].tolist() == [[2, 3]]
    for call, error, text in [
        (lambda: gpt.RemoteEmbedding(rig.server, "user"), TypeError, "client"),
        (lambda: gpt.RemoteEmbedding(client, "user", padding_idx=HEIGHT), ValueError, "padding"),
        (lambda: gpt.RemoteEmbeddings(client, "user"), TypeError, "list"),
        (lambda: gpt.RemoteEmbeddings(client, ["user", "x"]), ValueError, "'x'"),
        (lambda: gpt.RemoteEmbeddings(client, ["user"], padding_idx={"x": 0}), ValueError, "'x'"),
        (lambda: gpt.RemoteEmbeddingBag(client, "words", mode="min"), ValueError, "'min'"),
        (lambda: gpt.RemoteEmbeddingBag(client, "flat"), ValueError, "two dimensions"),
        (lambda: tables({"words": ONE}), ValueError, "'words'"),
        (lambda: tables({"user": -ONE}), ValueError, "row -1"),
        (lambda: tables(ONE), TypeError, "names"),
        (lambda: gpt.RemoteOptimizer(tables.parameters()), TypeError, "Module"),
        (lambda: gpt.RemoteOptimizer(nn.Linear(1, 1), sgd), ValueError, "no RemoteEmbedding"),
        (lambda: gpt.RemoteOptimizer(tables), ValueError, "'user' has no optimizer"),
        (lambda: gpt.RemoteOptimizer(tables, {"words": sgd}), ValueError, "no entry for 'user'"),
        (lambda: gpt.RemoteOptimizer(tables, gp.optim.Adam()), ValueError, "SparseAdam"),
        (lambda: gpt.RemoteOptimizer(tables, optim.SGD), TypeError, "gp.optim"),
        (
            lambda: gpt.RemoteOptimizer(tables, sgd).add_param_group({"params": [torch.ones(1)]}),
            ValueError,
            "only the remote tables",
        ),
    ]:
        with pytest.raises(error, match=text):
            call()
