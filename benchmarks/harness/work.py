"""The work that every contestant of a row is given, and the check of what it made of it."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, Self, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
Shape: TypeAlias = tuple[int, ...]

KB, MB, GB = 10**3, 10**6, 10**9
LR, MOMENTUM = 0.01, 0.9
_BLOCK = 1 << 18  # elements checked at once, so that checking a large model takes little memory


class Disagreement(Exception):
    """A contestant's result is not the reference's."""


@dataclasses.dataclass(frozen=True)
class Work:
    """A model's tensors, and how many steps to take on them."""

    shapes: tuple[Shape, ...]
    steps: int  # that are timed
    dtype: str = "float32"
    # Who allocates the arrays. NumPy's large ones start 16 bytes past a page, and torch's on a
    # cache line; copies can run at different speeds for the two.
    memory: Literal["NumPy", "torch"] = "NumPy"

    @classmethod
    def of(cls, size: int, steps: int, *, tensors: int = 1, dtype: str = "float32") -> Self:
        """`tensors` vectors of `size` bytes each."""
        return cls(((size // np.dtype(dtype).itemsize,),) * tensors, steps, dtype)

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def nbytes(self) -> int:
        return self.elements * np.dtype(self.dtype).itemsize

    @property
    def label(self) -> str:
        return f"{self.elements:,} floats from {self.memory}"

    @property
    def warm_up(self) -> int:
        return max(3, self.steps // 10)

    @property
    def all_steps(self) -> int:
        return self.warm_up + self.steps

    def scaled(self, scale: float) -> Self:
        """With the elements of each tensor, and the steps, multiplied by about `scale`."""
        shapes = tuple(
            tuple(math.ceil(n * scale ** (1 / len(shape))) for n in shape) for shape in self.shapes
        )
        return dataclasses.replace(self, shapes=shapes, steps=max(2, round(self.steps * scale)))

    def arrays(self, seed: int) -> list[Array]:
        """Values in [0, 1), the same in every process."""
        random = np.random.default_rng(seed)
        arrays = [random.random(s, np.float32).astype(self.dtype, copy=False) for s in self.shapes]
        if self.memory == "NumPy":
            return arrays
        import torch

        return [torch.tensor(array).numpy() for array in arrays]

    def parameters(self) -> list[Array]:
        return self.arrays(0)

    def gradients(self, worker: int = 0) -> list[Array]:
        return self.arrays(1 + worker)


@dataclasses.dataclass(frozen=True)
class Sweep:
    """Works of about one size, so that no row rests on a length that happens to suit somebody."""

    works: tuple[Work, ...]

    @classmethod
    def of(cls, *lengths: int, steps: int) -> Self:
        """A float32 vector of each length, allocated by NumPy and by torch."""
        memories: tuple[Literal["NumPy", "torch"], ...] = ("NumPy", "torch")
        return cls(tuple(Work(((n,),), steps, memory=m) for n in lengths for m in memories))

    @classmethod
    def alternating(cls, *lengths: int, steps: int) -> Self:
        """Half as many works as `of` gives: NumPy and torch take turns."""
        works = cls.of(*lengths, steps=steps).works
        return cls(tuple(works[2 * index + index % 2] for index in range(len(lengths))))

    def __iter__(self) -> Iterator[Work]:
        return iter(self.works)

    def scaled(self, scale: float) -> Self:
        return type(self)(tuple(work.scaled(scale) for work in self))


def resnet50() -> tuple[Shape, ...]:
    """The 161 parameters of ResNet-50 (He et al., 2015): 25,557,032 elements."""

    def convolution(outputs: int, inputs: int, kernel: int) -> list[Shape]:
        return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]  # with its BatchNorm

    shapes, inputs = convolution(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += convolution(width, inputs, 1) + convolution(width, width, 3)
            shapes += convolution(4 * width, width, 1)
            if block == 0:
                shapes += convolution(4 * width, inputs, 1)
            inputs = 4 * width
    return (*shapes, (1000, inputs), (1000,))


def gpt2(blocks: int = 12) -> tuple[Shape, ...]:
    """The 148 parameters of the smallest GPT-2 (Radford et al., 2019): 124,439,808 elements.

    With 6 blocks it is distilgpt2.
    """
    width = 768

    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs, outputs), (outputs,)]

    norm = [(width,), (width,)]
    attention = linear(width, 3 * width) + linear(width, width)
    perceptron = linear(width, 4 * width) + linear(4 * width, width)
    return ((50257, width), (1024, width), *(norm + attention + norm + perceptron) * blocks, *norm)


def verify(
    result: Iterable[Array], *terms: tuple[float, Sequence[Array]], tolerance: float = 1e-4
) -> None:
    """Checks every element against the sum of `factor * model` over `terms`, taken in float64.

    `tolerance` is relative to the largest of the terms. The default admits a thousand steps of
    float32 rounding, but not one step more or less. bfloat16 is allowed its own rounding too.
    """
    factors, models = zip(*terms, strict=True)
    for index, (array, *parts) in enumerate(zip(result, *models, strict=True)):
        if array.shape != parts[0].shape:
            raise Disagreement(f"tensor {index} has shape {array.shape}, not {parts[0].shape}")
        rounding = 2**-8 if array.dtype == ml_dtypes.bfloat16 else 0
        for start in range(0, array.size, _BLOCK):
            got, *blocks = (
                each.reshape(-1)[start : start + _BLOCK].astype(np.float64)
                for each in (array, *parts)
            )
            summands = [factor * block for factor, block in zip(factors, blocks, strict=True)]
            expected = sum(summands[1:], summands[0])
            allowed = (tolerance + rounding) * max(np.abs(each).max() for each in summands)
            errors = np.abs(got - expected)
            if not errors.max() <= allowed:  # which a NaN fails too
                worst = errors.argmax()
                raise Disagreement(
                    f"element {start + worst} of tensor {index} is {got[worst]:.8g}, "
                    f"but should be {expected[worst]:.8g}"
                )


def verify_mean(result: Iterable[Array], models: Sequence[Sequence[Array]]) -> None:
    verify(result, *((1 / len(models), model) for model in models))


def verify_sgd(result: Iterable[Array], work: Work, steps: int) -> None:
    """Checks parameters after `steps` of momentum SGD on `work.gradients()`."""
    travel = LR * sum((1 - MOMENTUM**t) / (1 - MOMENTUM) for t in range(1, steps + 1))
    verify(result, (1, work.parameters()), (-travel, work.gradients()))
