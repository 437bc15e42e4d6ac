"""Elastic data parallelism: a job whose ranks may die, leave and join while it trains."""
