"""The data and the network of `gradpool demo`, for the examples. Put your own in their place.

They need the demo extra. A model is a dict of NumPy arrays, and data has `images` and `labels`.
"""

from gradpool._demo.digits import load
from gradpool._demo.network import accuracy, gradients, initial

__all__ = ["accuracy", "gradients", "initial", "load", "sample"]


def sample(data, size, rng):
    return data.take(rng.integers(len(data.labels), size=size))
