"""Rows that measure a group of ranks."""
