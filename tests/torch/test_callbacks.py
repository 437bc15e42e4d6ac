"""The callbacks for Trainer and Lightning, with the real packages, against DiLoCo by hand."""

import concurrent.futures
import contextlib
import copy
import os
import runpy
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import gradpool as gp
import gradpool.torch as gpt
from support.modules import assert_equal, copied, noise, seeded, tiny_gpt2
from support.ranks import run_ranks
from support.servers import eventually

accelerate = pytest.importorskip("accelerate")
lightning = pytest.importorskip("lightning")
environments = pytest.importorskip("lightning.pytorch.plugins.environments")
transformers = pytest.importorskip("transformers")

import gradpool.huggingface  # noqa: E402
import gradpool.lightning  # noqa: E402

pytestmark = pytest.mark.timeout(300)  # their imports alone are slow on a busy machine

EXAMPLES = Path(__file__).parents[2] / "examples"
ROWS, TOTAL, EVERY = noise(16, 3, seed=1), 8, 3


@pytest.fixture(autouse=True)
def _restore_global_state():
    before = dict(os.environ)
    yield
    accelerate.state.AcceleratorState._reset_state(True)
    os.environ.clear()
    os.environ.update(before)


class Net(lightning.LightningModule):
    """A model for both frameworks. Its rate falls evenly to 0 at step TOTAL."""

    def __init__(self):
        super().__init__()
        self.layer = seeded(lambda: nn.Linear(3, 2))
        self.seen, self.rows, self.fail_at = [], [], None

    def forward(self, x, return_loss=True):
        if len(self.seen) == self.fail_at:
            raise ZeroDivisionError
        self.rows += x[:, 0].tolist()
        self.seen.append(loss := (self.layer(x).float() - 1).square().mean())
        return {"loss": loss}

    def training_step(self, x):
        return self(x)

    def configure_optimizers(self):
        sgd = optim.SGD(self.parameters(), 0.1, momentum=0.5)
        falling = optim.lr_scheduler.LambdaLR(sgd, lambda step: 1 - step / TOTAL)
        return [sgd], [{"scheduler": falling, "interval": "step"}]


def by_hand(steps=TOTAL, *, start=0, model=None, bf16=False, outer_rate=0.5):
    """A lone worker's DiLoCo in plain torch, on batches of two rows. Gives the model and losses."""
    model = Net() if model is None else copy.deepcopy(model)
    anchors, losses = copy.deepcopy(model), []
    [inner], _ = model.configure_optimizers()
    outer = optim.SGD(anchors.parameters(), outer_rate)
    for step in range(start, steps):
        inner.param_groups[0]["lr"] = 0.1 * (1 - step / TOTAL)
        inner.zero_grad()
        with torch.autocast("cpu", enabled=bf16):
            loss = model(ROWS[2 * (step - start) :][:2])["loss"]
        loss.backward()
        inner.step()
        losses.append(loss.item())
        if (step + 1 - start) % EVERY == 0 or step + 1 == steps:
            for anchor, own in zip(anchors.parameters(), model.parameters(), strict=True):
                anchor.grad = (anchor - own).detach()
            outer.step()
            model.load_state_dict(anchors.state_dict())
    model.seen = []
    return model, losses


def options():
    return {"sync_every": EVERY, "outer_optimizer": gp.optim.SGD(0.5)}


def with_trainer(
    server, folder, *, model=None, stop=None, resume=None, rows=2, others=(), own=None, **settings
):
    """Each framework's runner saves after every step, and stops early after step `stop`."""

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == stop

    model = model or Net()
    [sgd], [schedule] = model.configure_optimizers()
    defaults = {"max_steps": TOTAL, "save_steps": 1, "logging_steps": 1, "max_grad_norm": 0}
    defaults["train_sampling_strategy"] = "sequential"
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=settings.pop("accumulate", 1),
        **defaults | settings,
    )
    data = [{"x": row} for row in ROWS]
    callback = gradpool.huggingface.DiLoCoCallback(
        server, **{"worker_id": 0} | options() | (own or {})
    )
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data,
        optimizers=(sgd, schedule["scheduler"]),
        callbacks=[*others, callback, Stop()],
    )
    with callback:
        trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    return model, trainer.state.global_step, trainer


def with_lightning(
    server,
    folder,
    *,
    model=None,
    stop=None,
    resume=None,
    rows=2,
    bf16=False,
    others=(),
    own=None,
    shuffle=False,
    **settings,
):
    class SaveAndStop(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.save_checkpoint(folder / f"{trainer.global_step}.ckpt")
            trainer.should_stop |= trainer.global_step == stop

    model = model or Net()
    defaults = {
        "max_steps": TOTAL,
        "plugins": [environments.LightningEnvironment()],
        "precision": "bf16-mixed" if bf16 else "32-true",
    }
    callback = gradpool.lightning.DiLoCoCallback(
        server, **{"worker_id": 0} | options() | (own or {})
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        accumulate_grad_batches=settings.pop("accumulate", 1),
        callbacks=[*others, callback, SaveAndStop()],
        **defaults | settings,
    )
    # Lightning does not skip the data that a checkpoint has seen.
    data = ROWS.roll(-2 * (resume or 0), 0)
    sampler = torch.utils.data.DistributedSampler(data, trainer.world_size, rank(), shuffle=False)
    loader = torch.utils.data.DataLoader(data, rows, sampler=sampler)
    if shuffle:
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(ROWS, rows, shuffle=True)
    trainer.fit(model, loader, ckpt_path=resume and folder / f"{resume}.ckpt")
    return model, trainer.global_step, trainer


def rank():
    return int(os.environ.get("RANK", 0))


def served(server):
    gpt.load_parameters(model := Net(), server.snapshot())
    return model


def assert_close(model, expected):
    torch.testing.assert_close(copied(model), copied(expected))


@pytest.fixture(params=[with_trainer, with_lightning])
def train(request):
    return request.param


@pytest.fixture
def server():
    return gp.ParameterServer(expected_updates_per_round="all")


@pytest.mark.parametrize("settings", [{}, {"rows": 1, "accumulate": 2}, {"bf16": True}], ids=str)
def test_training_is_diloco_by_hand_and_ends_closed(train, server, tmp_path, settings):
    model, steps, _ = train(server, tmp_path, **settings)
    expected, losses = by_hand(bf16="bf16" in settings)
    assert_close(model, expected)
    assert_equal(copied(served(server)), copied(model))
    [worker] = server.stats().workers
    assert (steps, worker.steps, worker.state, server.snapshot().version) == (
        TOTAL,
        TOTAL,
        "left",
        3,
    )
    assert worker.report == {"loss": pytest.approx(losses[-1], rel=1e-4)}


def test_a_peer_that_stands_still_halves_every_outer_step(train, tmp_path):
    server, peer = gp.ParameterServer(num_nodes=2), Net()

    def stand_still():
        with gpt.DiLoCo(
            peer, optim.SGD(peer.parameters()), server, 1, timeout=60, **options()
        ) as opt:
            while opt.steps < TOTAL:
                opt.step()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        standing = pool.submit(stand_still)
        model, _, _ = train(server, tmp_path)
        standing.result()
    assert_close(model, by_hand(outer_rate=0.25)[0])
    assert_equal(copied(peer), copied(model))


def test_a_wrapped_optimizer_is_refused(train, server, tmp_path):
    model = Net()
    with gpt.DiLoCo(model, optim.SGD(model.parameters()), gp.ParameterServer(), **options()) as opt:
        schedule = {"scheduler": optim.lr_scheduler.ExponentialLR(opt, 0.5)}
        model.configure_optimizers = lambda: ([opt], [schedule])
        with pytest.raises(ValueError, match="give the trainer a plain optimizer"):
            train(server, tmp_path, model=model)


def test_each_manual_step_counts_and_a_joiner_with_a_schedule_is_refused(server, tmp_path):
    class Manual(Net):
        automatic_optimization = False

        def training_step(self, x):
            for _ in range(2):
                self.optimizers().zero_grad()
                self.manual_backward(self(x)["loss"])
                self.optimizers().step()

    with_lightning(server, tmp_path, model=Manual(), stop=4)
    with pytest.raises(ValueError, match="its LambdaLR has acted is unknown under manual"):
        with_lightning(server, tmp_path, model=Manual())
    (joiner := Manual()).configure_optimizers = lambda: optim.SGD(joiner.parameters())
    _, steps, _ = with_lightning(server, tmp_path, model=joiner)
    assert (steps, len(joiner.seen), server.stats().workers[0].steps) == (TOTAL, 4, TOTAL)


def test_a_joiner_goes_on_from_where_an_early_stop_left_the_job(train, server, tmp_path):
    first, steps, _ = train(server, tmp_path, stop=4)
    assert (steps, server.stats().workers[0].state) == (4, "left")
    assert_close(first, before := by_hand(4)[0])

    joiner, steps, trainer = train(server, tmp_path)
    expected, losses = by_hand(start=4, model=before)
    assert (steps, len(joiner.seen)) == (TOTAL, 4)
    assert_close(joiner, expected)
    if train is with_trainer:
        *logs, summary = trainer.state.log_history
        assert [log["loss"] for log in logs] == pytest.approx(losses, rel=1e-3)
        assert summary["train_loss"] == pytest.approx(sum(losses) / 4)


def test_a_worker_that_joins_a_finished_job_only_takes_its_model(train, server, tmp_path, caplog):
    first, _, _ = train(server, tmp_path, rows=4)
    assert "already ended" not in caplog.text
    late, steps, trainer = train(server, tmp_path, rows=4)
    assert "already ended, at step 8" in caplog.text
    assert train is with_lightning or trainer.state.epoch == 2
    assert (steps, server.snapshot().version) == (TOTAL, 3)
    assert_equal(copied(late), copied(first))


def test_joining_a_finished_job_leaves_the_running_statistics_alone(train, server, tmp_path):
    class Normalised(Net):
        def __init__(self):
            super().__init__()
            self.layer = nn.Sequential(nn.BatchNorm1d(3), self.layer)

    first, late = (train(server, tmp_path, model=Normalised())[0] for _ in range(2))
    torch.testing.assert_close(late.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_min_epochs_does_not_make_a_joiner_train_a_finished_job(server, tmp_path):
    for _ in range(2):
        model, steps, _ = with_lightning(server, tmp_path, max_steps=-1, max_epochs=1, min_epochs=1)
    assert (steps, model.seen, server.snapshot().version) == (TOTAL, [], 3)


def test_resuming_between_syncs_is_exact(train, tmp_path):
    server, model = gp.ParameterServer(num_nodes=1), Net()
    model.fail_at = 5
    with pytest.raises(ZeroDivisionError):
        train(server, tmp_path, model=model)
    assert server.snapshot().version == 1
    assert_close(train(server, tmp_path, resume=5)[0], by_hand()[0])


def test_an_old_checkpoint_does_not_drag_the_model_back(train, server, tmp_path):
    first, _, _ = train(server, tmp_path, stop=7)
    resumed, steps, _ = train(server, tmp_path, resume=2)
    assert (steps, len(resumed.seen)) == (TOTAL, 1)
    torch.testing.assert_close(resumed.seen[0], first(ROWS[4:6])["loss"])


def test_a_new_server_takes_a_resumed_model_and_its_steps(train, server, tmp_path):
    first, _, _ = train(server, tmp_path)
    fresh = gp.ParameterServer(expected_updates_per_round="all")
    resumed, steps, _ = train(fresh, tmp_path, resume=6)
    assert steps == fresh.stats().workers[0].steps == TOTAL
    assert_close(resumed, first)


def test_the_best_model_that_trainer_loads_at_the_end_is_not_pushed(server, tmp_path):
    model, steps, _ = with_trainer(
        server,
        tmp_path,
        stop=5,
        eval_strategy="steps",
        load_best_model_at_end=True,
        metric_for_best_model="loss",
        greater_is_better=True,  # so that the best is an early one
    )
    assert steps == 5
    assert_close(served(server), by_hand(5)[0])
    assert not torch.allclose(model.layer.bias, served(server).layer.bias)


def test_a_lightning_joiner_takes_up_the_epoch_and_its_schedule(server, tmp_path):
    class ByEpoch(Net):
        def configure_optimizers(self):
            self.log_of_steps, self.sgd = [], optim.SGD(self.parameters(), 0.1)
            return [self.sgd], [optim.lr_scheduler.ExponentialLR(self.sgd, 0.5)]

        def training_step(self, x):
            rate = self.sgd.param_groups[0]["lr"]
            self.log_of_steps.append((self.global_step, self.current_epoch, rate))
            return self(x)

    settings = {"max_steps": -1, "max_epochs": 3, "rows": 4}
    with_lightning(server, tmp_path, model=ByEpoch(), stop=6, **settings)
    joiner, _, _ = with_lightning(server, tmp_path, model=ByEpoch(), **settings)
    assert joiner.log_of_steps == [(s, s // 4, 0.1 / 2 ** (s // 4)) for s in range(6, 12)]


class Recording(Net):
    """Keeps each step's number, epoch and rate, and the model as each epoch ends."""

    def __init__(self, **schedule):
        super().__init__()
        self.schedule, self.log_of_steps, self.after_epoch = schedule, {}, None

    def configure_optimizers(self):
        self.sgd = optim.SGD(self.parameters(), 0.1)
        halving = optim.lr_scheduler.ExponentialLR(self.sgd, 0.5)
        return [self.sgd], [{"scheduler": halving, **self.schedule}]

    def training_step(self, x):
        self.log_of_steps[self.global_step] = self.current_epoch, self.sgd.param_groups[0]["lr"]
        return self(x)

    def on_train_epoch_end(self):
        self.after_epoch = copied(self)


@pytest.mark.parametrize(
    ("schedule", "settings", "stop", "resume"),
    [
        ({}, {"rows": 4}, 10, None),
        ({}, {"rows": 4}, 11, None),
        ({}, {"rows": 4}, 5, 3),
        ({}, {"rows": 4}, 9, 2),
        ({"interval": "step", "frequency": 3}, {"rows": 4}, 6, None),
        ({"interval": "step", "frequency": 2}, {"rows": 2, "accumulate": 2}, 7, None),
        ({"interval": "step", "frequency": 2}, {"rows": 2, "accumulate": 3}, 3, None),
    ],
    ids=str,
)
def test_lightning_skips_ahead_to_where_an_unbroken_run_is(
    server, tmp_path, schedule, settings, stop, resume
):
    def run(server, **more):
        model, common = Recording(**schedule), {"max_steps": -1, "max_epochs": 3}
        return with_lightning(server, tmp_path, model=model, **common, **settings, **more)[0]

    unbroken = run(gp.ParameterServer())
    run(server, stop=stop)
    late = run(server, resume=resume)
    assert list(late.log_of_steps.items()) == list(unbroken.log_of_steps.items())[stop:]
    assert_equal(late.after_epoch, copied(served(server)))


def test_lightnings_last_epoch_ends_synced_when_manual_steps_pass_max_steps(server, tmp_path):
    class Manual(Recording):
        automatic_optimization = False

        def training_step(self, x):
            for _ in range(2):
                self.optimizers().zero_grad()
                self.manual_backward(self(x)["loss"])
                self.optimizers().step()

    model, steps, _ = with_lightning(server, tmp_path, model=Manual(), max_steps=7)
    assert steps == 8
    assert_equal(model.after_epoch, copied(served(server)))


def test_resuming_is_exact_when_the_trainer_counts_ahead_of_the_job(train, tmp_path):
    def after_falling_back(folder, fail_at):
        """A checkpoint of step 5 meets a server that another run has left at step 4."""
        server, model = gp.ParameterServer(num_nodes=1), Net()
        train(server, folder, stop=4)
        train(gp.ParameterServer(), folder, stop=5, rows=1)
        model.fail_at = fail_at
        with contextlib.suppress(ZeroDivisionError):
            train(server, folder, model=model, resume=5)
        return model if fail_at is None else train(server, folder, resume=5 + fail_at)[0]

    assert_close(
        after_falling_back(tmp_path / "cut", 2), after_falling_back(tmp_path / "whole", None)
    )


BY_EPOCHS = {"max_steps": -1, "max_epochs": 4, "rows": 4}
pl_callbacks = lightning.pytorch.callbacks


class Decay(lightning.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            module.sgd.param_groups[0]["lr"] /= 3
            module.layer.bias.data.zero_()

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == 1:
            module.sgd.param_groups[0]["lr"] /= 5


class Accumulate(lightning.Callback):
    def on_train_epoch_start(self, trainer, module):
        trainer.accumulate_grad_batches = trainer.current_epoch + 1


@pytest.mark.parametrize(
    ("other", "stop"),
    [
        (lambda: pl_callbacks.GradientAccumulationScheduler({0: 4, 2: 1}), 7),
        (lambda: pl_callbacks.GradientAccumulationScheduler({0: 1, 1: 3}), 7),
        (lambda: pl_callbacks.GradientAccumulationScheduler({0: 1, 1: 3}), 10),
        (Decay, 9),
        (Accumulate, 7),
        (Accumulate, 9),
    ],
)
def test_a_lightning_joiner_passes_through_the_epochs_that_it_missed(server, tmp_path, other, stop):
    def run(server, **more):
        model = Recording()
        return model, with_lightning(
            server, tmp_path, model=model, others=[other()], **BY_EPOCHS, **more
        )[1]

    unbroken, total = run(gp.ParameterServer())
    run(server, stop=stop)
    before = served(server)
    late, steps = run(server)
    assert steps == total
    assert list(late.log_of_steps.items()) == list(unbroken.log_of_steps.items())[stop:]
    if late.seen:
        torch.testing.assert_close(late.seen[0], before(ROWS[:4])["loss"])


def test_a_joiner_is_refused_if_it_would_need_the_past(server, tmp_path):
    def plateau(self):
        sgd = optim.SGD(self.parameters())
        schedule = optim.lr_scheduler.ReduceLROnPlateau(sgd, patience=1)
        return [sgd], [{"scheduler": schedule, "monitor": "loss"}]

    with_lightning(server, tmp_path, stop=9, **BY_EPOCHS)
    averaging = pl_callbacks.StochasticWeightAveraging(0.1, swa_epoch_start=2)
    with pytest.raises(ValueError, match="StochasticWeightAveraging needs the weights"):
        with_lightning(server, tmp_path, others=[averaging], **BY_EPOCHS)
    for train, settings in (
        (with_lightning, BY_EPOCHS),
        (with_trainer, {"max_steps": 16, "eval_strategy": "steps", "eval_steps": 4}),
    ):
        model = type("Plateau", (Net,), {"configure_optimizers": plateau})()
        with pytest.raises(ValueError, match="ReduceLROnPlateau has not seen"):
            train(server, tmp_path, model=model, **settings)
    assert not server.stats().active_workers


class Epochs(transformers.TrainerCallback):
    def __init__(self):
        self.events = []

    def on_epoch_begin(self, args, state, control, **_):
        self.events.append(("begin", state.epoch, state.global_step))

    def on_epoch_end(self, args, state, control, **_):
        self.events.append(("end", state.epoch, state.global_step))


@pytest.mark.parametrize("stop", [4, 9])
def test_a_trainer_joiners_callbacks_hear_of_every_epoch(server, tmp_path, stop):
    settings = {"max_steps": -1, "num_train_epochs": 4, "rows": 4, "save_strategy": "no"}
    with_trainer(gp.ParameterServer(), tmp_path, others=[unbroken := Epochs()], **settings)
    with_trainer(server, tmp_path, stop=stop, **settings)
    joiner, steps, _ = with_trainer(server, tmp_path, others=[late := Epochs()], **settings)
    assert (steps, len(joiner.seen)) == (16, 16 - stop)
    assert [event[:2] for event in late.events] == [event[:2] for event in unbroken.events]
    assert late.events[1::2] == unbroken.events[1::2]


def test_a_worker_that_was_cut_off_goes_on_from_the_jobs_step(train, server, tmp_path):
    class CutOff(Net):
        def forward(self, x, return_loss=True):
            if len(self.seen) == 1:
                client.leave()
                with gpt.DiLoCo(peer, optim.SGD(peer.parameters()), server, 1, **options()) as opt:
                    while opt.steps < 6:
                        opt.step()
            return super().forward(x)

    with gp.ParameterServerClient(server, 0) as client:
        peer = Net()
        model, steps, _ = train(client, tmp_path, model=CutOff(), rows=4)
    assert (steps, len(model.seen), server.stats().workers[0].steps) == (TOTAL, 5, TOTAL)


@pytest.mark.parametrize(
    "averaging",
    [
        lambda: pl_callbacks.EMAWeightAveraging(decay=0.99),
        lambda: pl_callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2),
    ],
)
def test_an_average_stays_in_the_module_and_is_not_pushed(server, tmp_path, averaging, monkeypatch):
    class Normalised(Net):
        def __init__(self):
            super().__init__()
            self.norm, self.trained = nn.BatchNorm1d(3), {}

        def on_train_batch_end(self, *_):
            self.trained.setdefault(self.global_step, self.layer.bias.detach().clone())

    monkeypatch.setattr("gradpool.torch._diloco.trained._SMALL_BYTES", 0)
    stop, own = (
        (None if "Stochastic" in str(averaging()) else 14),
        {"outer_optimizer": gp.optim.SGD(1)},
    )
    model, _, _ = with_lightning(
        server, tmp_path, model=Normalised(), others=[averaging()], stop=stop, own=own, **BY_EPOCHS
    )
    shared = torch.tensor(server.snapshot()["layer.bias"])
    torch.testing.assert_close(shared, model.trained[stop or 16])
    assert not torch.allclose(shared, model.layer.bias)


def test_workers_with_one_seed_read_different_orders_and_resume_their_own(train, tmp_path):
    def rows(worker_id, folder, **more):
        shuffled = (
            {"shuffle": True} if train is with_lightning else {"train_sampling_strategy": "random"}
        )
        own, settings = {"worker_id": worker_id}, {"rows": 4, "max_steps": 12, **shuffled, **more}
        return train(
            settings.pop("server", gp.ParameterServer()), tmp_path / folder, own=own, **settings
        )[0].rows

    orders = [rows(worker_id, str(worker_id)) for worker_id in range(3)]
    epochs = [tuple(order[start : start + 16]) for order in orders for start in (0, 16, 32)]
    assert len(set(epochs)) == 9 and len(set(map(frozenset, epochs))) == 1
    assert rows(None, "1", resume=4) == orders[1][16:]
    with gp.ParameterServerClient(server := gp.ParameterServer(), 1) as holder:  # of that id
        holder.leave()
        assert rows(None, "1", resume=4, server=server)[:16] != orders[1][16:32]


def test_sigterm_ends_a_wait_for_the_other_workers(train, tmp_path):
    def preempt():
        eventually(lambda: server.stats().pending_updates, 60)
        os.kill(os.getpid(), signal.SIGTERM)

    server, before = gp.ParameterServer(num_nodes=2), signal.getsignal(signal.SIGTERM)
    settings = {"enable_jit_checkpoint": True} if train is with_trainer else {}
    with concurrent.futures.ThreadPoolExecutor(1) as pool, contextlib.suppress(SystemExit):
        pool.submit(preempt)
        try:
            train(server, tmp_path, own={"timeout": 60}, **settings)
        finally:
            signal.signal(signal.SIGTERM, before)
    assert (server.stats().workers[0].state, server.stats().pending_updates) == ("left", 1)


def test_the_jobs_name_reaches_the_server(train, server, tmp_path):
    train(server, tmp_path, stop=1, own={"job": "one"})
    with pytest.raises(ValueError, match="'one'"):
        train(server, tmp_path, own={"job": "other"})


def test_a_step_that_lightnings_scaler_skips_counts(server, tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    precision = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    model, _, _ = with_lightning(
        server,
        tmp_path,
        precision=None,
        plugins=[precision, environments.LightningEnvironment()],
        gradient_clip_val=1.0,
    )
    assert scaler.get_scale() < 2.0**20
    assert (server.stats().workers[0].steps, server.snapshot().version) == (TOTAL, 3)
    assert model(ROWS)["loss"] < Net()(ROWS)["loss"]


def test_accelerate_prepares_the_wrapper(server):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = accelerator.prepare(Net())
    [sgd], _ = model.configure_optimizers()
    with gpt.DiLoCo(model, sgd, server, **options()) as diloco:
        optimizer = accelerator.prepare(diloco)
        for row in ROWS.split(1):
            sgd.param_groups[0]["lr"] = 0.1 * (1 - diloco.steps / TOTAL)
            with accelerator.accumulate(model):
                accelerator.backward(model(row)["loss"])
                optimizer.step()
                optimizer.zero_grad()
    assert_close(model, by_hand()[0])


@pytest.mark.slow
def test_a_jobs_ranks_are_one_worker(tmp_path):
    def work(rank, addresses):
        os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE="2")
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        environment = environments.TorchElasticEnvironment()
        ddp = {"strategy": "ddp", "devices": 2, "plugins": [environment]}
        models = [
            with_trainer(addresses[0], tmp_path, rows=1)[0],
            with_lightning(addresses[1], tmp_path, rows=1, **ddp)[0],
        ]
        dist.destroy_process_group()
        return list(map(copied, models))

    servers = [gp.ParameterServer(expected_updates_per_round="all") for _ in range(2)]
    env = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    with gp.serve(servers[0]) as one, gp.serve(servers[1]) as other:
        first, second = run_ranks(2, work, [one.address, other.address], env=env)
    assert_equal(first, second)
    torch.testing.assert_close(first, [copied(by_hand()[0])] * 2)
    assert [len(server.stats().workers) for server in servers] == [1, 1]


@pytest.mark.parametrize("module", [gradpool.huggingface, gradpool.lightning])
def test_wrong_options_are_refused_at_construction(module):
    with pytest.raises(TypeError, match="sync_every"):
        module.DiLoCoCallback("127.0.0.1:1")
    with pytest.raises(TypeError, match="fragmnets"):
        module.DiLoCoCallback("127.0.0.1:1", sync_every=2, fragmnets=2)
    with pytest.raises(ValueError, match="leave process_group= out"):
        module.DiLoCoCallback("127.0.0.1:1", sync_every=2, process_group=None)


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    torch.manual_seed(0)
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.slow
def test_the_lora_example_learns_and_shares_only_adapters(server, tmp_path, monkeypatch):
    pytest.importorskip("peft")
    arguments = [tiny_gpt2(tmp_path), "--model", tmp_path, "--output", tmp_path / "out"]
    arguments += ["--steps", 30, "--sync-every", 5, "--length", 8, "--lr", 0.01]
    with gp.serve(server) as endpoint:
        names = run_example(
            monkeypatch, "trainer_lora.py", *arguments, "--server", endpoint.address
        )
    first, *_, last, _ = names["trainer"].state.log_history
    assert last["loss"] < first["loss"] - 0.05
    assert server.snapshot().version == 6 and all("lora_" in name for name in server.snapshot())


def test_the_lightning_example_learns(server, monkeypatch, capsys):
    with gp.serve(server) as endpoint:
        run_example(monkeypatch, "lightning_regression.py", endpoint.address)
    assert float(capsys.readouterr().out.split("step 300: loss ")[1]) < 0.01
