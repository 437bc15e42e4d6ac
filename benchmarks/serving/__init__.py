"""Rows that measure a server."""
