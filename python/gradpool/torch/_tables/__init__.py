"""Embedding tables that stay on a server."""
