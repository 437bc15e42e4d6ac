"""Feeds the wrappers from torch data sets, through DataLoader."""
