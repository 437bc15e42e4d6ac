"""The UCI handwritten digits, as scikit-learn ships them: 1,797 images of 8 by 8 pixels."""

from typing import NamedTuple

import numpy as np

from .._base.extras import needs
from .._tensors.arrays import Array


class Digits(NamedTuple):
    images: Array  # a row of 64 values from 0 to 1 for each
    labels: Array

    def take(self, rows: Array | slice) -> "Digits":
        return Digits(self.images[rows], self.labels[rows])

    def share(self, index: int, count: int) -> "Digits":
        """One of `count` parts that differ in size by at most one image."""
        return self.take(slice(index, None, count))

    def batches(self, count: int, rng: np.random.Generator) -> list["Digits"]:
        """One shuffled epoch, cut into `count` batches."""
        return [self.take(r) for r in np.array_split(rng.permutation(len(self.labels)), count)]


def load() -> tuple[Digits, Digits]:
    """The training set and a held-out fifth, shuffled the same way every time."""
    with needs("demo", "the demo"):
        from sklearn.datasets import load_digits  # type: ignore[import-untyped]

    images, labels = load_digits(return_X_y=True)
    digits = Digits((images / 16).astype(np.float32), labels)
    order, held_out = np.random.default_rng(0).permutation(len(labels)), len(labels) // 5
    return digits.take(order[held_out:]), digits.take(order[:held_out])
