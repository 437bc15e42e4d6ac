"""What the wrappers share in passing for a torch optimizer."""
