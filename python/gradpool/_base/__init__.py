"""Helpers that know nothing of tensors or networks."""
