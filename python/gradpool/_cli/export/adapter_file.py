"""Turns a server's model into the tensors of PEFT's `adapter_model.safetensors`."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from ..._base.wording import listed, quoted
from ..._tensors.arrays import Array
from ..._training.adapters import FILE_PREFIX, adapter_of, is_adapters_own, name_in_file

NAME = "adapter_model.safetensors"  # where PEFT and transformers look for an adapter
THROUGH_PEFT = (
    "give the model to the module with gradpool.torch.load_parameters, and call its save_pretrained"
)

_CONFIG = "adapter_config.json"
_METHODS = ("LORA", "IA3", "LOHA", "LOKR")


def as_adapter(
    model: Mapping[str, Array],
    file: Path,
    present: Collection[str],
    adapter: str | None,
    submodule: str | None,
) -> dict[str, Array]:
    """The adapter's tensors, and any of the base model's, since those may have been trained too.

    Args:
        present: The names that the file holds now.
        adapter, submodule: The user's choices, if any.
    """
    own = [name for name in model if is_adapters_own(name)]
    if not own or any(".lora_E" in name for name in model):  # which is AdaLoRA's
        raise ValueError(
            f"the model has no adapter of LoRA, DoRA, IA3, LoHa or LoKr to put in {NAME}; for "
            f"another method, {THROUGH_PEFT}"
        )
    _check_config(file.with_name(_CONFIG))
    adapter = _chosen_adapter(own, file.absolute().parent, adapter)
    own = [name for name in own if adapter_of(name) == adapter]
    base = _base_prefix(own, present) if submodule is None else _given_prefix(own, submodule)
    tensors = {}
    for name, array in model.items():
        if name.startswith(base) and adapter_of(name) in (None, adapter):
            tensors[saved := name_in_file(name, base)] = array
            if adapter is not None and re.search(rf"\.lora_\w+\.{re.escape(adapter)}\b", saved):
                raise ValueError(f"{quoted(name)} is of an unknown kind of adapter; {THROUGH_PEFT}")
    return tensors


def _check_config(path: Path) -> None:
    if not path.exists():
        return
    try:
        config = dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"cannot read the adapter's {str(path)!r}: {error}") from None
    if (method := config.get("peft_type")) not in _METHODS:
        raise ValueError(f"{str(path)!r} describes an adapter of {quoted(method)}; {THROUGH_PEFT}")
    if config.get("ensure_weight_tying"):
        raise ValueError(f"the server has this adapter's tied tensors only once; {THROUGH_PEFT}")


def _chosen_adapter(own: list[str], folder: Path, given: str | None) -> str | None:
    """None if the names are those of a file already, as after `--init`.

    PEFT saves the adapter "default" in the folder that it is given, and others in subfolders.
    """
    adapters = sorted({adapter for name in own if (adapter := adapter_of(name))})
    if given is not None:
        if given not in adapters:
            raise ValueError(
                f"the model has no adapter {quoted(given)}; it has {listed(adapters) or 'one'}"
            )
        return given
    if folder.name in adapters:
        return folder.name
    if len(adapters) > 1:
        raise ValueError(
            f"the model has the adapters {listed(adapters)}, but {NAME} holds one; choose it with "
            "--adapter"
        )
    for adapter in adapters:
        home = folder.parent if adapter == "default" else folder / adapter
        if (home / _CONFIG).exists() and (folder / _CONFIG).exists():
            raise ValueError(
                f"the model has the adapter {quoted(adapter)}, which PEFT saves in {str(home)!r}; "
                "export it there, or insist with --adapter"
            )
        return adapter
    return None


def _base_prefix(own: list[str], present: Collection[str]) -> str:
    """What the names have before those of the adapted model, such as a wrapper's attribute."""
    wrapped = {head + found for head, found, _ in (n.partition(FILE_PREFIX) for n in own) if found}
    if not wrapped:  # by a PeftModel, so only PEFT's own file shows where the adapted model begins
        wanted = {FILE_PREFIX + name.removeprefix(FILE_PREFIX) for name in present}
        parts = own[0].split(".")
        prefixes = ["".join(f"{part}." for part in parts[:count]) for count in range(len(parts))]
        wrapped = {
            prefix
            for prefix in prefixes
            if all(name.startswith(prefix) and name_in_file(name, prefix) in wanted for name in own)
        }
    if len(wrapped) != 1:
        raise ValueError(
            "cannot tell which part of the trained module the adapter belongs to; export over the "
            "file that its save_pretrained writes, or name that part with --submodule, which is "
            "'' for the whole"
        )
    return wrapped.pop()


def _given_prefix(own: list[str], submodule: str) -> str:
    prefix = f"{submodule}." if submodule else ""
    if not (inside := [name.removeprefix(prefix) for name in own if name.startswith(prefix)]):
        raise ValueError(f"{quoted(submodule)} holds no adapter; one tensor is {quoted(own[0])}")
    head, found, _ = inside[0].partition(FILE_PREFIX)
    if found and head:
        raise ValueError(f"the adapter's model is at {quoted(prefix + head[:-1])}; name that")
    return prefix + found
