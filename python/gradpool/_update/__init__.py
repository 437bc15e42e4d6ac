"""The arithmetic of an update: optimizers, their state, and the pass that applies them."""
