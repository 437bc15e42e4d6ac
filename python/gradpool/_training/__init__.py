"""`DistributedOptimizer` for NumPy arrays, and all that the PyTorch one shares with it.

BaseOptimizer    the public members of both
  TrainingLoop   counts steps and cuts batches; an `ElasticLoop` also replaces its job
    Job          one fixed set of ranks, from construction to close
      Team       keeps them in step, by roll calls
      Replica    this rank's model and optimizer: arrays, or a torch module
      Strategy   how a step reaches the other replicas: through a reducer, or a server
"""
