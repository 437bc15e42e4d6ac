"""Elastic jobs of real processes, which must end where one plain loop does."""

import contextlib
import functools
import json
import signal
import ssl
import time

import numpy as np
import pytest
import torch
import trustme

import gradpool as gp
import gradpool.torch
from gradpool._collective import Communicator
from gradpool._server.net.arbiter import Arbiter
from gradpool._training.elastic import handover
from gradpool.torch._optimizer import hyperparameters
from support import namespaces
from support.elastic_jobs import (
    COUNT,
    FEATURES,
    PER_EPOCH,
    SIZE,
    X,
    Y,
    arbiter,
    die,
    global_batches,
    gradient,
    momentum_sgd,
)
from support.processes import ServerProcess
from support.processes import gradpool as command
from support.ranks import CONTEXT, PATIENCE, Died, Ranks, run_ranks
from support.servers import eventually

SGD = gp.optim.SGD(0.05, momentum=0.9)
EPOCHS = 2
START = np.ones(FEATURES)


@pytest.fixture
def event():
    """An event for the ranks, which must stay referenced until they have started."""
    return CONTEXT.Event()


def train(address, each_batch=lambda opt: None, start=START, strategy="all_reduce", **settings):
    """One rank's whole job. Returns its weights, and the steps that it saw repeated."""
    weights, repeated = start.copy(), []
    elastic = gp.Elastic(address, **{"timeout": 60} | settings)
    with gp.DistributedOptimizer([weights], SGD, strategy, elastic=elastic) as opt:
        for rows in opt.batches(COUNT, SIZE, epochs=EPOCHS):
            each_batch(opt)
            opt.step([gradient(weights, rows) if len(rows) else None])
            if not opt.stepped:
                repeated.append(opt.steps)
    assert opt.steps == EPOCHS * PER_EPOCH
    return weights, repeated


def survivors(outcomes, count):
    """Checks that they have the same bits, and one process's weights."""
    alive = [each for each in outcomes if not isinstance(each, Died)]
    for each in alive:
        if isinstance(each, BaseException):
            raise each
    assert len(alive) == count and len({weights.tobytes() for weights, _ in alive}) == 1
    np.testing.assert_allclose(alive[0][0], momentum_sgd(START, EPOCHS), rtol=1e-11)
    return [repeated for _, repeated in alive]


def await_newcomer(opt):
    eventually(lambda: opt._loop.job.team.newcomer_seen_here)


def fail_collective(number, act, *, after):
    """Has `act` happen before or after this process's collective of that number, from 1."""
    run, calls = Communicator._run, iter(range(1, 10**6))

    def counted(self, *args):
        due = next(calls) == number
        if due and not after:
            act()
        result = run(self, *args)
        if due and after:
            act()
        return result

    Communicator._run = counted


@pytest.mark.parametrize("victims", [[0], [2], [0, 1]], ids=str)
def test_a_lost_share_repeats_its_batch(victims):
    def work(_):
        return train(
            address, lambda o: (o.steps, o.world_size) == (5, 3) and o.rank in victims and die()
        )

    with arbiter(founders=3) as (server, address), Ranks(3, work) as ranks:
        assert survivors(ranks.outcomes(), 3 - len(victims)) == [[5]] * (3 - len(victims))
        stats = server.stats().elastic
    events = [event.what for event in stats.events]
    assert events == ["joined"] * 3 + ["lost"] * len(victims) + ["left"] * (3 - len(victims))
    assert stats.finished and stats.steps == 14


def lose_the_next_step():
    """The last collective of this process's next step finishes on the other ranks only."""
    all_gather = Communicator.all_gather

    def gather(self, message, **options):
        result = all_gather(self, message, **options)
        if b"step()" not in message:
            return result
        Communicator.all_gather = all_gather
        self.abort(error := gp.WorkerLostError("cut", []))
        raise error

    Communicator.all_gather = gather


@pytest.mark.parametrize("step", [3, 13], ids=["in mid-job", "the last"])
def test_a_step_that_finished_on_some_ranks_counts_on_all(step):
    def work(_):
        return train(
            address, lambda opt: (opt.rank, opt.steps) == (0, step) and lose_the_next_step()
        )

    with arbiter(founders=2) as (_, address), Ranks(2, work) as ranks:
        assert sorted(survivors(ranks.outcomes(), 2)) == [[], [4] if step == 3 else []]


@pytest.mark.parametrize("collective", range(1, 12))
def test_a_rank_that_is_half_caught_up_when_the_one_ahead_dies_goes_back(collective):
    def work(rank):
        def each_batch(opt):
            if (rank, opt.steps, opt.world_size) == (0, 3, 2):
                lose_the_next_step()
            if (rank, opt.steps) == (1, 4):
                fail_collective(1 + collective, die, after=True)

        return train(address, each_batch)

    with arbiter(founders=2) as (_, address), Ranks(2, work) as ranks:
        survivors(ranks.outcomes(), 1)


@pytest.mark.parametrize("dies_at", [None, 1, 6, 8, 9], ids=lambda n: f"dying at collective {n}")
def test_a_newcomer_takes_the_jobs_state_and_no_batch_is_repeated_for_it(event, dies_at):
    def work(rank, begun):
        if rank == 2:
            assert begun.wait(PATIENCE)
            if dies_at:
                fail_collective(dies_at, die, after=False)
            return train(address, start=np.full(FEATURES, 99.0))
        return train(address, lambda o: o.steps == 4 and (begun.set(), await_newcomer(o)))

    with arbiter(founders=2) as (_, address), Ranks(3, work, event) as ranks:
        assert not any(survivors(ranks.outcomes(), 2 if dies_at else 3))


def test_a_newcomer_with_another_model_is_refused_and_the_job_goes_on(event):
    def work(rank, begun):
        if rank == 0:
            return train(address, lambda o: o.steps == 4 and (begun.set(), await_newcomer(o)))
        assert begun.wait(PATIENCE)
        with pytest.raises(gp.TensorMismatchError, match="shape"):
            train(address, start=np.ones(2))
        die()

    with arbiter() as (_, address), Ranks(2, work, event) as ranks:
        assert survivors(ranks.outcomes(), 1) == [[]]


@pytest.mark.parametrize("misfit", ["seed=1", "epochs=3", r"no batches\(\)", "lr=0.5"])
def test_so_is_one_with_other_batches_or_hyperparameters(event, misfit):
    def work(rank, begun):
        if rank == 0:
            return train(address, lambda o: o.steps == 4 and (begun.set(), await_newcomer(o)))
        assert begun.wait(PATIENCE)
        sgd = gp.optim.SGD(0.5, momentum=0.9) if "lr" in misfit else SGD
        with (
            pytest.raises(gp.TensorMismatchError, match=f"this rank .*{misfit}"),
            gp.DistributedOptimizer([START.copy()], sgd, elastic=gp.Elastic(address)) as opt,
        ):
            if "batches" not in misfit:
                next(
                    opt.batches(
                        COUNT,
                        SIZE,
                        epochs=EPOCHS + ("epochs" in misfit),
                        seed=int("seed" in misfit),
                    )
                )
            opt.step([None])
        die()

    with arbiter() as (_, address), Ranks(2, work, event) as ranks:
        survivors(ranks.outcomes(), 1)


def test_a_torch_optimizer_is_compared_as_it_was_constructed():
    def construction(lr, steps=0, head=0.1, **options):
        model = torch.nn.Linear(1, 1)
        groups = [{"params": model.weight}, {"params": model.bias, "lr": head}]
        sgd = torch.optim.SGD(groups, lr, **options)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(sgd, 0.5)
        for _ in range(steps):
            sgd.step()
            scheduler.step()
        return hyperparameters.construction(sgd)

    assert construction(1) == construction(1.0, steps=2, foreach=True)
    assert construction(1)[0] != construction(2)[0]
    assert construction(1)[1] != construction(1, head=0.2)[1]


def test_below_min_size_the_job_waits_for_a_newcomer_or_its_timeout(event):
    def work(rank, died):
        if rank == 2:
            assert died.wait(PATIENCE)
        return train(
            address,
            lambda o: (rank, o.steps) == (1, 5) and (died.set(), die()),
            START + 9 * (rank == 2),
            min_size=2,
        )

    with arbiter() as (_, address):
        with Ranks(3, work, event) as ranks:
            survivors(ranks.outcomes(), 2)
        with pytest.raises(gp.TimeoutError, match="2 ranks, of which 1 are there"):
            train(address, min_size=2, timeout=0.5)


def test_a_rank_that_closes_early_leaves_and_its_rows_still_count():
    def work(rank):
        with contextlib.suppress(RuntimeError):
            return train(address, lambda opt: (rank, opt.steps) == (1, 5) and opt.close())
        die()

    with arbiter(founders=2) as (server, address), Ranks(2, work) as ranks:
        assert survivors(ranks.outcomes(), 1) == [[5]]
        assert [event.what for event in server.stats().elastic.events][2:] == ["left", "left"]


def test_a_suspended_rank_is_left_behind_and_returns_as_a_newcomer():
    def work(rank, gone_on):
        def each_batch(opt):
            if (rank, opt.steps) == (1, 3):
                signal.raise_signal(signal.SIGSTOP)
            if (rank, opt.steps) == (0, 8):
                assert opt.world_size == 1
                gone_on.set()
                await_newcomer(opt)

        return train(address, each_batch, lost_after=1.0)

    gone_on = CONTEXT.Event()
    with arbiter(founders=2) as (_, address), Ranks(2, work, gone_on) as ranks:
        assert gone_on.wait(PATIENCE)
        ranks.signal(1, signal.SIGCONT)
        assert survivors(ranks.outcomes(), 2) == [[3], [9]]


def test_when_all_have_died_a_checkpoint_goes_on():
    def first_run(_, saved):
        weights = START.copy()
        with gp.DistributedOptimizer([weights], SGD, elastic=gp.Elastic(address)) as opt:
            for rows in opt.batches(COUNT, SIZE, epochs=EPOCHS):
                opt.step([gradient(weights, rows)])
                if opt.steps == 5:
                    saved.put((weights, opt.state_dict()))
                    raise KeyError

    def resumed(rank, weights, state):
        elastic = gp.Elastic(address, steps=5 * rank, min_size=2)
        weights = weights if rank else np.zeros(FEATURES)
        if rank == 0:
            eventually(lambda: gp.ParameterServerClient(address).get_server_stats().elastic.waiting)
        with gp.DistributedOptimizer([weights], SGD, elastic=elastic) as opt:
            if rank == 1:
                opt.load_state_dict(state)
            for rows in opt.batches(COUNT, SIZE, epochs=EPOCHS):
                opt.step([gradient(weights, rows)])
        return weights, None

    saved = CONTEXT.SimpleQueue()
    with arbiter() as (_, address):
        with pytest.raises(KeyError):
            run_ranks(1, first_run, saved)
        survivors(run_ranks(2, resumed, *saved.get()), 2)
        survivors([train(address)], 1)  # a finished job makes room for another


def test_a_newcomers_old_checkpoint_gives_way_to_the_job(event):
    def work(rank, begun):
        if rank == 0:
            return train(address, lambda o: o.steps == 4 and (begun.set(), await_newcomer(o)))
        assert begun.wait(PATIENCE)
        weights = START.copy()
        with gp.DistributedOptimizer([weights], SGD, elastic=gp.Elastic(address, steps=2)) as opt:
            weights[:] = 99
            with pytest.warns(UserWarning, match="gives way"):
                opt.load_state_dict({"state": {}})
            for rows in opt.batches(COUNT, SIZE, epochs=EPOCHS):
                opt.step([gradient(weights, rows)])
        return weights, None

    with arbiter() as (_, address):
        survivors(run_ranks(2, work, event), 2)


def test_a_rank_that_misses_the_end_of_a_load_is_not_taken_to_have_it():
    def work(rank):
        weights, broadcast = START.copy(), handover.broadcast_tree

        def fail_at_the_last(*args):
            broadcast(*args)
            handover.broadcast_tree = broadcast
            raise gp.WorkerLostError("cut", [])

        with gp.DistributedOptimizer([weights], SGD, elastic=gp.Elastic(address)) as opt:
            if rank == 0:
                weights[:] = 5
                opt.load_state_dict({"state": {}})
            else:
                handover.broadcast_tree = fail_at_the_last
            while opt.steps < 2:
                opt.step([weights.copy()])
        assert handover.broadcast_tree is broadcast
        return weights.tolist()

    with arbiter(founders=2) as (_, address):
        first, second = run_ranks(2, work)
    assert first == second


@pytest.mark.slow
def test_training_goes_on_without_the_server_and_membership_after_its_restart():
    def work(rank, begun, down, stepped_without, restarted):
        def each_batch(opt):
            if opt.steps == 2:
                begun.set()
                assert down.wait(PATIENCE)
            if opt.steps == 6 and rank < 2:
                stepped_without.set()
                await_newcomer(opt)
            if (rank, opt.steps) == (0, 9):
                die()

        if rank == 2:
            assert restarted.wait(PATIENCE)
        return train(address, each_batch, START + 9 * (rank == 2), min_size=1 + (rank < 2))

    events = begun, down, stepped_without, restarted = [CONTEXT.Event() for _ in range(4)]
    with ServerProcess() as process:
        address = process.address
        with Ranks(3, work, *events) as ranks:
            assert begun.wait(PATIENCE)
            shown = command("status", process.address).stdout
            assert "2 members" in shown and shown.count("connected") == shown.count("joined") == 2
            process.kill()
            down.set()
            assert stepped_without.wait(PATIENCE)
            process.restart()
            restarted.set()
            survivors(ranks.outcomes(), 2)
        job = json.loads(command("status", "--json", process.address).stdout)["elastic"]
    assert (job["finished"], job["steps"]) == (True, 14)


@pytest.mark.slow
def test_ranks_find_the_standby_of_a_server_that_has_frozen(tmp_path):
    def work(rank, begun, replaced):
        def each_batch(opt):
            if opt.steps == 2:
                begun.set()
                assert replaced.wait(PATIENCE)
            if (rank, opt.steps) == (0, 9):
                die()

        return train(address, each_batch, START, min_size=1 + (rank == 0))

    events = begun, replaced = [CONTEXT.Event() for _ in range(2)]
    flags = "--checkpoint", tmp_path.as_uri(), "--standby", "--takeover-after", 2
    with ServerProcess(*flags) as first, ServerProcess(*flags) as second:
        address = f"{first.address}|{second.address}"
        with Ranks(2, work, *events) as ranks:
            assert begun.wait(PATIENCE)
            first.process.send_signal(signal.SIGSTOP)
            eventually(lambda: "over, at version" in second.log)
            replaced.set()
            survivors(ranks.outcomes(), 1)
        job = json.loads(command("status", "--json", "--timeout", 30, address).stdout)["elastic"]
    assert (job["finished"], job["steps"]) == (True, 14)


@pytest.mark.parametrize("strategy", ["all_reduce", "hierarchical"])
def test_across_hosts_with_tls_only_the_half_that_reaches_the_server_goes_on(strategy):
    authority = trustme.CA()
    trusted = authority.cert_pem.bytes().decode()
    own = authority.issue_cert("127.0.0.1", "10.77.0.1").private_key_and_cert_chain_pem.bytes()

    def work(rank, paused, cut, done):
        if rank == 4:
            tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            with trustme.Blob(own).tempfile() as path:
                tls.load_cert_chain(path)
            with arbiter("0.0.0.0:5000", founders=4, token="secret", tls=tls):
                return done.wait(PATIENCE)

        def each_batch(opt):
            if (opt.steps, opt.world_size) == (5, 4):
                paused.wait(PATIENCE)
                assert cut.wait(PATIENCE)
            assert rank < 2 or opt.steps <= 5

        tls = ssl.create_default_context(cadata=trusted)
        address = "10.77.0.1:5000" if rank else "127.0.0.1:5000"
        settings = {"token": "secret", "tls": tls, "lost_after": 1.0}
        return train(address, each_batch, strategy=strategy, **settings)

    paused, cut, done = CONTEXT.Barrier(5), CONTEXT.Event(), CONTEXT.Event()
    with (
        namespaces.cluster(2) as (a, b),
        Ranks(5, work, paused, cut, done, hosts=[a, a, b, b, a]) as ranks,
    ):
        paused.wait(PATIENCE)
        b.unplug()
        cut.set()
        assert survivors([ranks.outcome(0), ranks.outcome(1)], 2) == [[5], [5]]
        assert ranks.processes[2].is_alive() and ranks.processes[3].is_alive()
        done.set()


def test_a_wrong_token_is_raised_at_once():
    with arbiter(token="secret") as (_, address), pytest.raises(gp.AuthenticationError):
        train(address, token="wrong")


# PyTorch


def torch_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Linear(FEATURES, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)
    )
    adam = torch.optim.Adam(model.double().parameters(), 0.05)
    return model, adam, torch.optim.lr_scheduler.MultiStepLR(adam, [2, 6, 9], 0.5)


def loss_of(model, rows):
    return (model(torch.tensor(X[rows]))[:, 0] - torch.tensor(Y[rows])).square().mean()


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


@pytest.mark.parametrize("style", ["plain", "overlap", "scaler", "synchronize", "closure"])
def test_a_torch_job_keeps_its_schedule_through_a_newcomer_a_split_step_and_a_death(event, style):
    def work(rank, begun):
        if rank == 2:
            assert begun.wait(PATIENCE)
        model, adam, scheduler = torch_model(seed=rank // 2)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0**rank, enabled=style == "scaler")
        scaler.scale(torch.ones(1))  # since a first share may be empty
        with gradpool.torch.DistributedOptimizer(
            model,
            adam,
            elastic=gp.Elastic(address, timeout=60),
            carry=[scheduler, scaler],
            overlap=style == "overlap",
            clip_grad_norm=None if style == "synchronize" else 0.5,
        ) as opt:
            split = False
            for rows in opt.batches(COUNT, SIZE, epochs=EPOCHS):
                if opt.steps == 3:
                    begun.set()
                    await_newcomer(opt)
                if (rank, opt.steps, split) == (1, 5, False):
                    split = True
                    lose_the_next_step()
                if (rank, opt.steps) == (0, 8):
                    die()
                opt.zero_grad()
                if style == "closure":
                    opt.step(lambda: loss_of(model, rows).backward())  # noqa: B023
                else:
                    scaler.scale(loss_of(model, rows)).backward()
                    if style == "synchronize":
                        opt.synchronize()
                        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                    scaler.step(opt)
                    scaler.update()
                if opt.stepped:
                    scheduler.step()
        return flat(model), scheduler.last_epoch

    model, adam, scheduler = torch_model(seed=0)
    for rows in global_batches(EPOCHS):
        adam.zero_grad()
        loss_of(model, rows).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        adam.step()
        scheduler.step()
    with arbiter(founders=2) as (_, address), Ranks(3, work, event) as ranks:
        dead, *alive = ranks.outcomes()
    assert isinstance(dead, Died) and all(isinstance(each, tuple) for each in alive), (dead, alive)
    assert alive[0][0].tobytes() == alive[1][0].tobytes() and alive[0][1] == alive[1][1] == 14
    np.testing.assert_allclose(alive[0][0], flat(model), rtol=1e-9)


@pytest.mark.parametrize("split", [1, 3], ids=["in mid-job", "the last"])
@pytest.mark.parametrize("before_step", [False, True])
def test_an_edit_of_the_weights_around_a_split_step_is_made_once(before_step, split):
    """The rank that is ahead begins the next batch twice. tests/torch/test_loops.py has torch's."""

    def work(rank):
        weights, elastic = np.zeros(1), gp.Elastic(address, timeout=60)
        with gp.DistributedOptimizer(
            [weights], gp.optim.SGD(1, momentum=0.5), elastic=elastic
        ) as opt:
            for _ in opt.batches(8, 2):
                if (rank, opt.steps) == (1, split):
                    lose_the_next_step()
                weights *= 0.5 if before_step else 1
                opt.step([np.ones(1)])
                weights *= 1 if before_step else 0.5
        return weights.item()

    with arbiter(founders=2) as (_, address):
        assert run_ranks(2, work) == [-3.25 if before_step else -1.625] * 2


def test_an_unlisted_average_survives_a_death_and_reaches_a_newcomer(event):
    def train_with_average(wrap, each_batch=lambda opt: None):
        model, adam, scheduler = torch_model(0)
        average = torch.optim.swa_utils.AveragedModel(model)
        with wrap(model, adam) as opt:
            for rows in opt.batches(COUNT, SIZE):
                each_batch(opt)
                opt.zero_grad()
                loss_of(model, rows).backward()
                opt.step()
                scheduler.step()
                average.update_parameters(model)
        return flat(average)

    def work(rank, begun):
        def each_batch(opt):
            if opt.steps == 2:
                begun.set()
                await_newcomer(opt)
            if (rank, opt.steps) == (0, 4):
                die()

        assert rank < 2 or begun.wait(PATIENCE)
        wrap = functools.partial(gradpool.torch.DistributedOptimizer, elastic=gp.Elastic(address))
        return train_with_average(wrap, each_batch)

    with arbiter(founders=2) as (_, address), Ranks(3, work, event) as ranks:
        _, *alive = ranks.outcomes()
    alone = train_with_average(gradpool.torch.DistributedOptimizer)
    np.testing.assert_allclose(alive, [alone] * 2, rtol=1e-9)


def test_what_a_newcomer_could_not_be_given_is_refused():
    model, adam, first = torch_model(0)
    second = torch.optim.lr_scheduler.MultiStepLR(adam, [1])
    with arbiter() as (_, address):
        elastic = gp.Elastic(address, timeout=60)
        with pytest.raises(ValueError, match="2 MultiStepLRs act on the same parameters"):
            gradpool.torch.DistributedOptimizer(model, adam, elastic=elastic)
        with gradpool.torch.DistributedOptimizer(
            model, adam, elastic=elastic, carry=[first]
        ) as opt:
            late, scaler = (
                torch.optim.lr_scheduler.ReduceLROnPlateau(opt),
                torch.amp.GradScaler("cpu"),
            )
            scaler.scale(loss_of(model, [0])).backward()
            with pytest.raises(ValueError, match=r"ReduceLROnPlateau anew.*carry="):
                opt.step()
            late.optimizer = None
            with pytest.raises(ValueError, match=r"GradScaler anew.*carry="):
                scaler.step(opt)
            assert opt.steps == 0 == second.last_epoch


@pytest.mark.parametrize("synchronized", [False, True])
@pytest.mark.slow
def test_without_batches_the_survivors_step_on_the_gradients_that_they_have(event, synchronized):
    def work(rank, begun):
        if rank == 3:
            assert begun.wait(PATIENCE)
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.constant_(model.weight, 99.0 * (rank == 3))
        sgd = torch.optim.SGD(model.parameters(), 1.0)
        with gradpool.torch.DistributedOptimizer(model, sgd, elastic=gp.Elastic(address)) as opt:
            while opt.steps < 4:
                if (rank, opt.steps) == (2, 1):
                    fail_collective(2, die, after=True)
                if opt.steps == 2:
                    begun.set()
                    await_newcomer(opt)
                opt.zero_grad()
                model(torch.tensor([(3.0, 9.0, 30.0, 3.0)[rank]])).backward()
                if synchronized:
                    opt.synchronize()
                model.weight.grad.clamp_(max=100)  # an edit, which must not get the step refused
                opt.step()
                assert opt.stepped
        return model.weight.item()

    with arbiter(founders=3) as (_, address), Ranks(4, work, event) as ranks:
        first, second, dead, newcomer = ranks.outcomes()
    # A rank that dies after the mean was made has already given its gradient.
    assert isinstance(dead, Died) and first == second == newcomer
    assert first in (-14 - 14 - 6 - 5, -14 - 6 - 6 - 5, -14 - 10 - 6 - 5)


# The launcher

SCRIPT = """
import os, sys, numpy as np, gradpool as gp
weights = np.full(1, 0.0 if not os.environ["GRADPOOL_REPLACEMENT"] else 99.0)
elastic = gp.Elastic(min_size=int(sys.argv[1]))
doomed = os.environ["RANK"] == "0" and not os.environ["GRADPOOL_REPLACEMENT"]
with gp.DistributedOptimizer([weights], gp.optim.SGD(1.0), elastic=elastic) as opt:
    for rows in opt.batches(60, 6):
        if opt.steps == int(sys.argv[2]) and doomed:
            os.kill(os.getpid(), 9)
        opt.step([np.full(1, rows.mean())])
print(round(weights[0], 6))
"""


@pytest.mark.parametrize(("min_size", "step", "printed"), [(3, 4, [3]), (1, 9, [2, 3])])
@pytest.mark.slow
def test_gradpool_run_replaces_a_dead_rank_but_never_restarts_a_job(
    tmp_path, min_size, step, printed
):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    done = command("run", "--elastic", "-n", 3, script, min_size, step)
    assert done.returncode == 0 and done.stderr.count("replacing it") == 1, done.stderr
    assert set(done.stdout.split()) == {"-295.0"} and len(done.stdout.split()) in printed


LATE_SCRIPT = """
import os, signal, sys, numpy as np, gradpool as gp
from pathlib import Path
pid_file, elastic = Path(sys.argv[1]), gp.Elastic(lost_after=1.0)
with gp.DistributedOptimizer([np.zeros(1)], gp.optim.SGD(1.0), elastic=elastic) as opt:
    for rows in opt.batches(12, 2):
        if (opt.steps, opt.rank) == (3, 1):
            pid_file.write_text(str(os.getpid()))
            signal.raise_signal(signal.SIGSTOP)
        opt.step([np.ones(1)])
os.kill(int(pid_file.read_text()), signal.SIGCONT)
sys.exit(int(sys.argv[2]))
"""


@pytest.mark.parametrize("status", [0, 7])
@pytest.mark.slow
def test_gradpool_run_ends_as_the_ranks_that_finished_the_job_do(tmp_path, status):
    (script := tmp_path / "train.py").write_text(LATE_SCRIPT)
    done = command("run", "--elastic", "-n", 2, script, tmp_path / "pid", status)
    assert done.returncode == status and "replacing it" not in done.stderr, done.stderr


def test_gradpool_run_gives_up_on_a_script_that_always_fails(tmp_path):
    (script := tmp_path / "train.py").write_text("raise SystemExit(7)")
    done = command("run", "--elastic", "-n", 2, script)
    assert done.returncode == 7 and done.stderr.count("replacing it") == 6


def test_a_founder_takes_no_step_before_the_server_knows_that_it_has_the_model(monkeypatch):
    """Or, if it died at once, the server would let a newcomer silently begin again."""
    hear, known = Arbiter.hear, []

    def slow_to_hear(self, report, connection):
        if report.standing == "member":
            time.sleep(0.2)
            known.append(True)
        return hear(self, report, connection)

    monkeypatch.setattr(Arbiter, "hear", slow_to_hear)
    with arbiter() as (_, address):
        elastic = gp.Elastic(address, lost_after=60)
        with gp.DistributedOptimizer([START.copy()], SGD, elastic=elastic):
            assert known
