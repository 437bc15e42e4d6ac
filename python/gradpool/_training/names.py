"""The former place of `_tensors.names`."""

from .._tensors.names import AliasedLayout, plain_name, spelling_of

__all__ = ["AliasedLayout", "plain_name", "spelling_of"]
