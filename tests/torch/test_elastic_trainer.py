"""`ElasticTrainer` with a tiny language model, against a plain `Trainer` on the whole batches."""

import json

import pytest
import torch

import gradpool as gp
from support.elastic_jobs import arbiter, die
from support.ranks import CONTEXT, PATIENCE, Died, Ranks
from support.servers import eventually

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

from gradpool.huggingface import ElasticTrainer  # noqa: E402

pytestmark = pytest.mark.timeout(300)  # the imports alone are slow on a busy machine

ALONE = {"WORLD_SIZE": "1"}  # as for a rank that is started by hand
STEPS = 12  # three epochs of 21 rows, in batches of 6


def rows(count, seed):
    """With unequal numbers of labels, so that a mean over ranks is not one over tokens."""
    tokens = torch.randint(8, (count, 6), generator=torch.Generator().manual_seed(seed))
    labels = [row.masked_fill(torch.arange(6) > 1 + n % 5, -100) for n, row in enumerate(tokens)]
    return [{"input_ids": row, "labels": each} for row, each in zip(tokens, labels, strict=True)]


def trainer(folder, *, seed=0, lora=False, callbacks=(), settings=None, **options):
    torch.manual_seed(seed)
    no_dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    sizes = {"vocab_size": 8, "n_positions": 8, "n_embd": 8, "n_head": 2, "n_layer": 1}
    config = transformers.GPT2Config(**sizes, **no_dropout, bos_token_id=7, eos_token_id=7)
    model = transformers.GPT2LMHeadModel(config)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", fan_in_fan_out=True))
    usual = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "per_device_eval_batch_size": 3,
        "train_sampling_strategy": "sequential",
        "learning_rate": 0.5,
        "optim": "sgd",
        "logging_steps": 2,
        "eval_strategy": "epoch",
        "save_strategy": "epoch",
    }
    args = transformers.TrainingArguments(
        str(folder), use_cpu=True, report_to="none", **usual | (settings or {})
    )
    kind = ElasticTrainer if "elastic" in options else transformers.Trainer
    data = {"train_dataset": rows(21, 0), "eval_dataset": rows(10, 1)}
    return kind(model, args, callbacks=list(callbacks), **data | options)


def outcome(trained):
    trained.train()
    kept = "step", "loss", "grad_norm", "learning_rate", "eval_loss", "train_loss"
    history = [{k: log[k] for k in kept if k in log} for log in trained.state.log_history]
    history.append([int(log["epoch"]) for log in trained.state.log_history])
    weights = torch.nn.utils.parameters_to_vector(trained.model.parameters()).detach()
    return {"weights": weights.numpy(), "history": history, "flos": trained.state.total_flos}


def check(outcomes, expected, count, rtol=1e-4, atol=1e-5):
    alive = [each for each in outcomes if not isinstance(each, Died)]
    for each in alive:
        if isinstance(each, BaseException):
            raise each
    assert len(alive) == count and len({each["weights"].tobytes() for each in alive}) == 1
    for each in alive:
        torch.testing.assert_close(each, expected, rtol=rtol, atol=atol)


class At(transformers.TrainerCallback):
    """Calls a function as a step begins."""

    def __init__(self, function):
        self.function = function

    def on_step_begin(self, args, state, control, **_):
        self.function(state)


@pytest.mark.slow
def test_through_a_death_in_a_step_one_in_a_save_and_a_newcomer_it_equals_a_plain_trainer(tmp_path):
    def work(rank, invited):
        def each_step(state):
            if (state.global_step, made._wrapper.world_size) == (1, 3) and made._wrapper.rank == 0:
                die()
            if (state.global_step, made._wrapper.world_size) == (6, 1):
                invited.set()
                eventually(lambda: made._wrapper._loop.job.team.newcomer_seen_here, PATIENCE)

        def save_or_die(*arguments):
            if (made.state.global_step, made._wrapper.world_size) == (4, 2):
                die()
            save(*arguments)

        elastic = gp.Elastic(address)
        made = trainer(tmp_path / "job", seed=rank // 3, callbacks=[At(each_step)], elastic=elastic)
        save, made._save_optimizer_and_scheduler = made._save_optimizer_and_scheduler, save_or_die
        assert rank < 3 or invited.wait(PATIENCE)
        return outcome(made)

    invited = CONTEXT.Event()
    with arbiter(founders=3) as (_, address), Ranks(4, work, invited, env=ALONE) as ranks:
        check(ranks.outcomes(), outcome(trainer(tmp_path / "plain")), 2)
    for step in (4, 8, 12):
        state = tmp_path / "job" / f"checkpoint-{step}" / "trainer_state.json"
        assert json.loads(state.read_text())["global_step"] == step


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True])
def test_lora_goes_through_a_death_and_a_newcomer_with_only_its_adapters_shared(tmp_path, bf16):
    def work(rank, invited):
        def each_step(state):
            if (state.global_step, rank) == (2, 0):
                die()
            if (state.global_step, made._wrapper.world_size) == (5, 1):
                invited.set()
                eventually(lambda: made._wrapper._loop.job.team.newcomer_seen_here, PATIENCE)

        sharing = {"elastic": gp.Elastic(address), "share_frozen": False}
        made = trainer(tmp_path / "job", callbacks=[At(each_step)], **options, **sharing)
        assert rank < 2 or invited.wait(PATIENCE)
        return outcome(made)

    options, invited = {"lora": True, "settings": {"bf16": bf16}}, CONTEXT.Event()
    with arbiter(founders=2) as (_, address), Ranks(3, work, invited, env=ALONE) as ranks:
        outcomes = ranks.outcomes()
    # Under bf16, passes of other rows round otherwise.
    tolerances = {"rtol": 0.03, "atol": 3e-3} if bf16 else {}
    check(outcomes, outcome(trainer(tmp_path / "plain", **options)), 2, **tolerances)


@pytest.mark.parametrize(
    "options",
    [
        {"lora": True, "settings": {"max_steps": 6, "include_num_input_tokens_seen": "all"}},
        {"settings": {"bf16": True, "per_device_train_batch_size": 3, "eval_on_start": True}},
        {"compute_metrics": lambda predicted: {"loss": predicted.predictions.mean()}},
    ],
    ids=["lora", "bf16", "metrics"],
)
def test_one_rank_equals_a_plain_trainer(tmp_path, options):
    with arbiter() as (_, address):
        made = trainer(tmp_path, elastic=gp.Elastic(address), **options)
        actual = outcome(made)
    plain = trainer(tmp_path, **options)
    check([actual], outcome(plain), 1)
    assert made.state.num_input_tokens_seen == plain.state.num_input_tokens_seen


@pytest.mark.slow
def test_early_stopping_keeps_its_patience_across_a_resume_and_the_best_model_is_loaded(tmp_path):
    def made(folder, *callbacks, **options):
        stopping = transformers.EarlyStoppingCallback(2, early_stopping_threshold=10)
        settings = {"num_train_epochs": 9, "load_best_model_at_end": True}
        return trainer(folder, callbacks=[stopping, *callbacks], settings=settings, **options)

    def crash(state):
        if state.global_step == 10:
            raise MemoryError

    with arbiter() as (_, address):
        elastic = gp.Elastic(address, checkpoint=tmp_path / "run.safetensors", checkpoint_every=3)
        with pytest.raises(MemoryError):
            made(tmp_path, At(crash), elastic=elastic).train()
        steps = []
        resumed = made(tmp_path, At(lambda state: steps.append(state.global_step)), elastic=elastic)
        check([outcome(resumed)], expected := outcome(made(tmp_path / "plain")), 1)
        again = made(tmp_path, At(lambda state: steps.append(state.global_step)), elastic=elastic)
        torch.testing.assert_close(outcome(again)["weights"], expected["weights"])
    assert steps == [9, 10, 11]


def test_a_callback_that_stops_at_a_step_as_at_a_time_limit_is_resumed(tmp_path):
    class Limit(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == 5

    with arbiter() as (_, address):
        elastic = gp.Elastic(address, checkpoint=tmp_path / "run.safetensors")
        lives = (trainer(tmp_path, callbacks=[Limit()], elastic=elastic) for _ in range(2))
        assert [each.train().global_step for each in lives] == [5, STEPS]


def test_it_resumes_from_trainers_own_checkpoint_and_takes_a_grad_scaler(tmp_path):
    expected = outcome(trainer(tmp_path))["weights"]
    with arbiter() as (_, address):
        made = trainer(tmp_path, seed=1, elastic=gp.Elastic(address))
        made.accelerator.scaler = torch.amp.GradScaler("cpu", 4.0, growth_interval=2)
        made._load_scaler = lambda _: None
        assert made.train(str(tmp_path / "checkpoint-8")).global_step == STEPS
    actual = torch.nn.utils.parameters_to_vector(made.model.parameters()).detach().numpy()
    torch.testing.assert_close(actual, expected)
    assert made.accelerator.scaler.get_scale() == 16


def test_what_cannot_be_elastic_is_refused(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(rows(9, 0))

    elastic = gp.Elastic("127.0.0.1:1")
    for name, value in {
        "auto_find_batch_size": True,
        "train_sampling_strategy": "group_by_length",
    }.items():
        with pytest.raises(ValueError, match=name):
            trainer(tmp_path, elastic=elastic, settings={name: value})
    with pytest.raises(ValueError, match="IterableDataset cannot"):
        trainer(
            tmp_path, elastic=elastic, train_dataset=Stream(), settings={"max_steps": 2}
        ).train()
