"""A Hugging Face model's way in through `--init`, a wrapper, `export` and from_pretrained."""

import shutil

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from torch.testing import assert_close

import gradpool as gp
import gradpool.torch
from gradpool._cli import main
from gradpool._cli.serve import initial

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.timeout(300)  # the imports alone are slow on a busy machine

FILE = "adapter_model.safetensors"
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


def export(model, file, *flags, **options):
    """Trains whatever `model` holds, and exports it."""
    inner = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)
    server, options = gp.ParameterServer(), {"share_frozen": False} | options
    with gradpool.torch.DiLoCo(model, inner, server, 0, sync_every=2, **options) as optimizer:
        train(getattr(model, "net", model), optimizer)
    with gp.serve(server) as endpoint:
        return CliRunner().invoke(main, ["export", endpoint.address, str(file), *flags])


def llama(folder, **options):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 8}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes, **options)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return lambda: transformers.LlamaForCausalLM.from_pretrained(folder)


def lora(**options):
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)


def attach(way, model, config, folder):
    """The adapted model, whose untrained adapter is saved as that way's users would."""
    if way == "inject":
        peft.inject_adapter_in_model(config, model, "mine")
        config.save_pretrained(folder)
        tensors = peft.get_peft_model_state_dict(model, adapter_name="mine")
        safetensors.torch.save_file(tensors, folder / FILE)
        return model
    if way == "add_adapter":
        model.add_adapter(config, "mine")
    else:
        model = peft.get_peft_model(model, config)
    model.save_pretrained(folder)
    return model


def assert_loads_as(model, base, folder):
    loaded = peft.PeftModel.from_pretrained(base(), folder)
    assert_close(loaded(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("share_frozen", [False, True])
@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("way", ["get_peft_model", "add_adapter", "inject"])
def test_an_export_loads_as_the_trained_model(tmp_path, way, wrapped, share_frozen):
    base, folder = llama(tmp_path), tmp_path / "adapter"
    model = attach(way, base(), lora(modules_to_save=["lm_head"]), folder)
    module = torch.nn.ModuleDict({"net": model}) if wrapped else model
    assert export(module, folder / FILE, share_frozen=share_frozen).exit_code == 0
    assert_loads_as(model, base, folder)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    loaded.load_adapter(folder)
    assert_close(loaded(TOKENS).logits, model(TOKENS).logits)

    if not share_frozen:  # and it goes back in
        other = attach(way, base(), lora(modules_to_save=["lm_head"]), tmp_path / "x")
        with serving(folder / FILE) as endpoint:
            tune(torch.nn.ModuleDict({"net": other}) if wrapped else other, endpoint.address, 0)
        assert_close(other(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
        lambda: peft.LoHaConfig(r=2, target_modules=["v_proj"]),
        lambda: peft.LoKrConfig(r=2, target_modules=["v_proj"]),
        lambda: lora(trainable_token_indices=[1, 2]),
    ],
)
def test_other_methods_load_as_the_trained_model(tmp_path, config):
    base, folder = llama(tmp_path), tmp_path / "adapter"
    model = attach("get_peft_model", base(), config(), folder)
    assert export(model, folder / FILE).exit_code == 0
    assert_loads_as(model, base, folder)


@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.VeraConfig(r=2, target_modules=["v_proj"], modules_to_save=["norm"]),
        lambda: peft.AdaLoraConfig(target_modules=["v_proj"], total_step=9),
        lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
)
def test_unknown_methods_are_refused(tmp_path, config):
    result = export(peft.get_peft_model(llama(tmp_path)(), config()), tmp_path / FILE)
    assert result.exit_code == 1 and "load_parameters" in result.stderr
    assert not (tmp_path / FILE).exists()


def test_without_pefts_file_an_injected_adapter_needs_its_place(tmp_path):
    base, folder = llama(tmp_path), tmp_path / "adapter"
    module = torch.nn.ModuleDict({"net": attach("add_adapter", base(), lora(), folder)})
    (folder / FILE).unlink()
    assert "--submodule" in export(module, folder / FILE).stderr
    assert "holds no adapter" in export(module, folder / FILE, "--submodule", "ent").stderr
    assert export(module, folder / FILE, "--submodule", "net").exit_code == 0
    assert_loads_as(module.net, base, folder)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("tied", [False, True])
def test_a_resized_embedding_is_kept_or_the_export_is_refused(tmp_path, tied):
    unchanged, folder = llama(tmp_path, tie_word_embeddings=tied), tmp_path / "adapter"

    def base():
        (model := unchanged()).resize_token_embeddings(10, mean_resizing=False)
        return model

    model = attach("get_peft_model", base(), lora(), folder)
    before = (folder / FILE).read_bytes()
    assert "--keep" in export(model, folder / FILE).stderr
    assert (folder / FILE).read_bytes() == before
    assert export(model, folder / FILE, "--keep").exit_code == 0
    assert_loads_as(model, base, folder)
    if tied:
        model.get_input_embeddings().requires_grad_()
        assert "may be tied" in export(model, folder / FILE, "--keep").stderr


def test_each_of_two_adapters_goes_to_its_own_file(tmp_path):
    base, folder = llama(tmp_path), tmp_path / "adapter"
    model = peft.get_peft_model(base(), lora())
    model.add_adapter("other", lora(lora_alpha=3))
    model.set_adapter("other")
    model.save_pretrained(folder)
    assert "export it there" in export(model, folder / FILE).stderr
    assert "--adapter" in export(model, folder / FILE, share_frozen=True).stderr
    assert export(model, folder / "other" / FILE, share_frozen=True).exit_code == 0
    assert_loads_as(model, base, folder / "other")
    model.set_adapter("default")
    assert export(model, folder / FILE, "--adapter", "default", share_frozen=True).exit_code == 0
    assert_loads_as(model, base, folder)


def test_the_file_of_an_adapter_of_another_rank_is_not_replaced(tmp_path):
    base, folder = llama(tmp_path), tmp_path / "adapter"
    attach("get_peft_model", base(), lora(rank_pattern={"q_proj": 4}), folder)
    assert "another adapter's" in export(peft.get_peft_model(base(), lora()), folder / FILE).stderr
