"""How PEFT names an adapter's tensors in its file, which is not as the module names them."""

import re

FILE_PREFIX = "base_model.model."  # begins every name in the file, however the adapter was attached

# What holds the tensors of LoRA, DoRA, IA3, LoHa and LoKr, by adapter.
_METHODS = r"lora_(?:embedding_)?[AB]|lora_magnitude_vector|ia3_l|hada_[wt]\w+|lokr_[wt]\w+"
_OF_METHOD = re.compile(rf"\.(?:{_METHODS})(?:\.|$)")
_ADAPTER = re.compile(
    rf"(?P<holder>\.(?:{_METHODS}|trainable_tokens_delta|modules_to_save))"
    r"\.(?!(?:weight|bias)$)(?P<adapter>[^.]+)"
)
_WRAPPERS = re.compile(r"\b(?:_orig_mod|_checkpoint_wrapped_module)\.")  # torch's


def is_adapters_own(name: str) -> bool:
    """Whether a tensor is one that a known method has added to the base model."""
    return _OF_METHOD.search(name) is not None


def adapter_of(name: str) -> str | None:
    """The adapter, such as "default", that a module's name for a tensor mentions."""
    found = _ADAPTER.search(name)
    return found and found["adapter"]


def name_in_file(name: str, base: str) -> str:
    """PEFT's name for a module's tensor. `base` is the prefix of the adapted model's names."""
    name = _WRAPPERS.sub("", "." + name.removeprefix(base))
    name = _ADAPTER.sub(r"\g<holder>", name).replace(".modules_to_save.", ".")
    return FILE_PREFIX + name[1:].replace(".lora_magnitude_vector.weight", ".lora_magnitude_vector")
