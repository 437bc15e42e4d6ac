"""Tensor names without the part that `torch.compile` adds to them."""

_COMPILED = "_orig_mod"  # the attribute in which a compiled module keeps the original


def plain_name(name: str) -> str:
    """The name that a tensor has in the module that was compiled."""
    if not isinstance(name, str) or _COMPILED not in name:
        return name
    *modules, last = name.split(".")
    return ".".join([*(module for module in modules if module != _COMPILED), last])
