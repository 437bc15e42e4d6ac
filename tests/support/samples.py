"""Seeded models and gradients. It imports no gradpool, so any release can be given them."""

import ml_dtypes
import numpy as np

BUFFERS = ["running"]


def model(seed, length=20_000):
    """Every kind of tensor. By default "long" is leased over shared memory, and cut by shards."""
    generator = np.random.default_rng(seed)
    floats = np.float32, np.float64, np.float16, ml_dtypes.bfloat16
    return {np.dtype(t).name: generator.normal(size=(3, 23)).astype(t) for t in floats} | {
        "long": generator.normal(size=length).astype(np.float32),
        "scalar": np.array(generator.normal(), np.float32),
        "empty": np.zeros((0, 4), np.float32),
        "running": generator.normal(size=5).astype(np.float32),
        "count": np.array([seed]),
        "seen": np.array([seed % 2 == 0]),
    }


def bits(value):
    """A nest of containers with each array or tensor as its dtype, shape and bytes, for `==`."""
    if hasattr(value, "items"):
        return {key: bits(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [bits(each) for each in value]
    if hasattr(value, "numpy"):
        return bits(value.detach().numpy())
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tobytes()
    return value
