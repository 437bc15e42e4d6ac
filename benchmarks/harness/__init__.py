"""Runs the rows' contestants, checks their results, and writes the report."""
