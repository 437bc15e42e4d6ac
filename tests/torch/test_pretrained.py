"""A Hugging Face model's way in through `--init`, a wrapper, `export` and from_pretrained."""

import shutil

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from torch.testing import assert_close

import gradpool as gp
import gradpool.torch
from gradpool._cli import initial, main

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.timeout(300)  # the imports alone are slow on a busy machine

TOKENS = torch.arange(8).view(2, 4)
EMBEDDING, MASK = "transformer.wte.weight", "transformer.h.0.attn.bias"
FILES = {  # the ways in which published files differ from the module
    "as saved": lambda tensors: tensors,
    "old masks": lambda tensors: tensors | {MASK: torch.ones(1, 1, 8, 8).tril()},
    "no prefix": lambda tensors: {
        name.removeprefix("transformer."): tensor
        for name, tensor in FILES["old masks"](tensors).items()
    },
    "the head for the embedding": lambda tensors: {
        name.replace(EMBEDDING, "lm_head.weight"): tensor for name, tensor in tensors.items()
    },
}


def tiny(seed, layers=1):
    config = transformers.GPT2Config(
        vocab_size=8, n_positions=8, n_embd=8, n_head=2, bos_token_id=7, eos_token_id=7
    )
    config.n_layer = layers
    torch.manual_seed(seed)
    return transformers.GPT2LMHeadModel(config).eval()  # without dropout


def saved(model, folder, edit=lambda tensors: tensors):
    model.save_pretrained(folder)
    path = folder / "model.safetensors"
    safetensors.torch.save_file(edit(safetensors.torch.load_file(path)), path, {"format": "pt"})
    return folder


def serving(folder, quorum=None):
    server = gp.ParameterServer(expected_updates_per_round=quorum)
    initial.initialize(server, [str(folder)], (), ())
    return gp.serve(server)


def sgd(model):
    first, *rest = model.parameters()
    return torch.optim.SGD([{"params": [first], "lr": 0.02}, {"params": rest}], 0.01, momentum=0.9)


def train(model, optimizer, steps=2):
    for _ in range(steps):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()


def diloco(model, address):
    """With this outer step, one worker's DiLoCo is just its inner optimizer."""
    outer = gp.optim.SGD(1.0)
    return gradpool.torch.DiLoCo(model, sgd(model), address, 0, sync_every=2, outer_optimizer=outer)


def streaming(model, address):
    outer = gp.optim.SGD(1.0)
    options = {"sync_every": 2, "fragments": 2, "outer_optimizer": outer}
    return gradpool.torch.DiLoCo(model, sgd(model), address, 0, **options)


def on_server(model, address):
    return gradpool.torch.DistributedOptimizer(
        model, sgd(model), "parameter_server", server=address
    )


def check_export(source, original, folder, expected):
    folder.mkdir()
    shutil.copy(original / "config.json", folder)
    arguments = ["export", str(source), str(folder / "model.safetensors")]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    loaded, report = type(expected).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_close(loaded.state_dict(), expected.state_dict())


@pytest.mark.parametrize("wrap", [diloco, streaming, on_server])
@pytest.mark.parametrize("form", FILES)
def test_a_model_goes_in_is_trained_and_loads_back(form, wrap, tmp_path):
    reference, model = tiny(0), tiny(1)
    original = saved(reference, tmp_path / "in", FILES[form])
    train(reference, sgd(reference))
    with serving(original, "all" if wrap is streaming else None) as endpoint:
        with wrap(model, endpoint.address) as optimizer:
            optimizer.load_state_dict(optimizer.state_dict())  # which uploads the model again
            train(model, optimizer)
        check_export(endpoint.address, original, tmp_path / "out", reference)
        with gp.ParameterServerClient(endpoint.address) as client:
            pulled = client.pull_parameters()
    gradpool.torch.load_parameters(fresh := tiny(2), pulled)
    assert_close(fresh.state_dict(), reference.state_dict())
    if form == "old masks":
        assert pulled[MASK].sum() == 36


def test_a_body_alone_takes_the_sharded_files_of_a_model_with_a_head(tmp_path):
    (whole := tiny(0)).save_pretrained(tmp_path, max_shard_size=1000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    with serving(tmp_path) as endpoint, diloco(body := tiny(1).transformer, endpoint.address):
        assert_close(body.state_dict(), whole.transformer.state_dict(), rtol=0, atol=0)


def test_other_differences_are_still_refused(tmp_path):
    def doubled(tensors):
        return tensors | {"lm_head.weight": tensors[EMBEDDING].clone()}

    for words, folder in {
        r"lacks 'transformer\.h\.1\.": saved(tiny(0, layers=2), tmp_path / "deeper"),
        "'lm_head.weight' as a tensor apart.*--skip": saved(tiny(0), tmp_path / "both", doubled),
    }.items():
        with serving(folder) as endpoint, pytest.raises(gp.TensorMismatchError, match=words):
            diloco(tiny(1), endpoint.address)


ADAPTERS = {
    "LoRA": {"target_modules": ["c_attn"]},
    "DoRA": {"target_modules": ["c_attn"], "use_dora": True},
    "with biases": {"target_modules": ["c_attn"], "lora_bias": True},
    "an embedding and a whole layer": {"target_modules": ["wpe"], "modules_to_save": ["ln_f"]},
}


def adapted(base, seed, name="default", **options):
    peft = pytest.importorskip("peft")
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config, name).eval()


def tune(model, address, steps):
    inner = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.5)
    options = {"sync_every": 2, "outer_optimizer": gp.optim.SGD(1.0), "share_frozen": False}
    with gradpool.torch.DiLoCo(model, inner, address, 0, **options) as optimizer:
        train(model, optimizer, steps)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", ["default", "mine"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_goes_out_and_in_under_the_names_that_peft_saves(tmp_path, kind, name):
    base = saved(tiny(0), tmp_path / "base")
    model = adapted(base, 1, name, **ADAPTERS[kind])
    model.save_pretrained(tmp_path / "adapter")
    [file] = (tmp_path / "adapter").rglob("adapter_model.safetensors")
    untrained = safetensors.torch.load_file(file)
    with gp.serve(gp.ParameterServer()) as endpoint:
        tune(model, endpoint.address, steps=2)
        assert CliRunner().invoke(main, ["export", endpoint.address, str(file)]).exit_code == 0
    model.save_pretrained(tmp_path / "expected")
    [expected] = (tmp_path / "expected").rglob(file.name)
    exported = safetensors.torch.load_file(file)
    assert_close(exported, safetensors.torch.load_file(expected), rtol=0, atol=0)
    assert not all(torch.equal(exported[key], untrained[key]) for key in untrained)

    other = adapted(base, 2, name, **ADAPTERS[kind])
    with serving(file) as endpoint:
        tune(other, endpoint.address, steps=0)
    assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_transformers_loads_an_exported_adapter_by_itself(tmp_path):
    model = adapted(saved(tiny(0), tmp_path / "base"), 1, **ADAPTERS["LoRA"])
    model.save_pretrained(folder := tmp_path / "adapter")
    with gp.serve(gp.ParameterServer()) as endpoint:
        tune(model, endpoint.address, steps=2)
        CliRunner().invoke(
            main, ["export", endpoint.address, f"{folder}/adapter_model.safetensors"]
        )
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_close(loaded(TOKENS).logits, model(TOKENS).logits)


def test_two_adapters_do_not_go_into_one_adapter_file(tmp_path):
    server, file = gp.ParameterServer(), tmp_path / "adapter_model.safetensors"
    with gp.ParameterServerClient(server, 0) as client:
        client.initialize_parameters({f"x.lora_A.{name}.weight": torch.ones(1) for name in "ab"})
    with gp.serve(server) as endpoint:
        result = CliRunner().invoke(main, ["export", endpoint.address, str(file)])
    assert result.exit_code == 1 and "belong to two adapters" in result.stderr
    assert not file.exists()
