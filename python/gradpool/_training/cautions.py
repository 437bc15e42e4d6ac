"""The former place of `_client.replaced_settings`."""

from .._client.replaced_settings import warn_if_optimizer_replaced, warn_if_staleness_replaced

__all__ = ["warn_if_optimizer_replaced", "warn_if_staleness_replaced"]
