"""`DistributedOptimizer` for a PyTorch module."""
