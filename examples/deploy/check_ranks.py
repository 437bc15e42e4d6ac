"""Shows whether all the ranks of a job find each other. Try a new launcher with this first."""

import numpy as np

import gradpool as gp

with gp.Group() as group:
    ranks = np.concatenate(group.all_gather(np.array([group.rank])))
    assert ranks.tolist() == list(range(group.world_size))
    print(f"rank {group.rank} has reached all {group.world_size}")
