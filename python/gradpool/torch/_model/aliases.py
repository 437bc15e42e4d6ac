"""How the tensors in a module's saved files may differ from its own, by from_pretrained's rules."""

import collections
from itertools import chain

import torch

from ..._tensors.names import plain_name
from ..._training.adapters import FILE_PREFIX, name_in_file

# Buffers that older releases of transformers saved, as patterns. It ignores them for every model.
_ONCE_SAVED = (r"(^|\.)position_ids$", r"rotary_emb\.inv_freq$")


def aliases_of(model: torch.nn.Module) -> dict[str, list[str]]:
    """The other names of each tensor.

    A file has a tied tensor under just one of its names. A transformers model also loads files that
    have its `base_model_prefix` where it does not, or the reverse. An adapter's file has PEFT's
    names, and one from DistributedDataParallel has "module." first.
    """
    by_tensor = collections.defaultdict(list)
    for name, tensor in chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    ):
        by_tensor[id(tensor)].append(plain_name(name))
    aliases: dict[str, list[str]] = {}
    adapted = _adapted_prefix(model)
    for tied in by_tensor.values():
        names = [*tied, *(f"module.{name}" for name in tied)]
        if adapted is not None:
            saved = [name_in_file(name, adapted) for name in tied if name.startswith(adapted)]
            names += [*saved, *(name.removeprefix(FILE_PREFIX) for name in saved)]
        if base := _base_prefix(model):
            names += [n.removeprefix(base) if n.startswith(base) else base + n for n in tied]
        aliases |= {name: [n for n in dict.fromkeys(names) if n != name] for name in tied}
    return aliases


def obsolete_in(model: torch.nn.Module) -> list[str]:
    """Patterns for what a transformers model ignores in a file, such as GPT-2's old masks."""
    if not _base_prefix(model):
        return []
    return [*(getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()), *_ONCE_SAVED]


def _adapted_prefix(model: torch.nn.Module) -> str | None:
    """What begins the names of the first submodule that PEFT has given an adapter, if any."""
    for path, module in model.named_modules():
        if "peft_config" in vars(module):
            prefix = plain_name(f"{path}." if path else "")
            return prefix + "model." if hasattr(module, "inject_adapter") else prefix  # a tuner
    return None


def _base_prefix(model: torch.nn.Module) -> str:
    """What begins the names of a transformers model's body, such as "bert.", or else nothing."""
    name = getattr(model, "base_model_prefix", None)
    return f"{name}." if name and isinstance(name, str) else ""
