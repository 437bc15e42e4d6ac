"""A torch module's tensors as gradpool's arrays, on whichever device they are."""
