"""Rows that run inside one process."""
