"""The collectives that a program makes between two steps: `all_reduce` and `evaluate`.

None changes anything of the program's before it has its result, so an elastic job can try it again
with other ranks.
"""

import abc
import hashlib
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from .. import _native
from .._base import checks
from .._base.stopwatch import TRANSFER
from .._base.wording import quoted
from .._collective import LayoutCache
from .._tensors.arrays import FLOATS
from .._tensors.trees import dumps, loads
from .roll_call import RollCall, Team

_Result = TypeVar("_Result")

_NO_MEAN = (
    "the mean of integers or booleans would not fit their dtype; pass op='sum', 'max' or 'min', or "
    "convert them to floats"
)


class Collective(abc.ABC, Generic[_Result]):
    @abc.abstractmethod
    def attempt(self, team: Team) -> _Result:
        """Runs on every rank. A mistake on one raises on all."""

    def start_over(self) -> None:
        """Forgets the work of earlier attempts, since this rank has been given another model."""


class Reduction(Collective[Callable[[], None]]):
    """Its result is the function that overwrites the tensors."""

    def __init__(self, tensors: Any, op: str, layouts: LayoutCache) -> None:
        self._tensors, self._op, self._layouts = tensors, op, layouts

    def attempt(self, team: Team) -> Callable[[], None]:
        with RollCall(team, "all_reduce()", everyone=True) as roll:
            if not isinstance(op := self._op, str) or op not in _native.OPS:
                raise ValueError(f"op must be 'mean', 'sum', 'max' or 'min', not {quoted(op)}")
            layout, output = self._layouts.write(self._tensors, read_first=True)
            if op == "mean":
                pairs = zip(layout.specs, output.tensors.arrays(), strict=True)
                integers = [array.tobytes() for spec, array in pairs if spec.dtype not in FLOATS]
                if integers and len(integers) == len(layout.specs):
                    raise ValueError(_NO_MEAN)
                roll.note = hashlib.sha256(b"".join(integers)).digest()
        # Beside floats they may be a model's counters, which are equal and so their own mean.
        if len(set(roll.notes.values()) - {b""}) > 1:
            raise ValueError(_NO_MEAN)
        reduced = layout.native.empty(None)
        with team.stopwatch.held_up(TRANSFER):
            team.communicator.reduce(layout, output.tensors, reduced, op=op)

        def write() -> None:
            for array, result in zip(output.tensors.arrays(), reduced.arrays(), strict=True):
                np.copyto(array, result)
            output.finish()

        return write


class Evaluation(Collective[Any]):
    """Sums a function's results over whole batches, which are dealt out to the ranks.

    A rank keeps its sums between attempts, so only the batches of a lost rank are done again.

    Args:
        count, size: The rows in the data, and in a batch.
        results: Yields the function's result for each of the given batches.
    """

    def __init__(
        self, count: int, size: int, results: Callable[[list[range]], Iterable[Any]]
    ) -> None:
        self._count, self._size = count, checks.integer("batch_size", size, at_least=1)
        if not count:
            raise ValueError("the data set to evaluate on is empty")
        self._results = results
        self.start_over()

    def start_over(self) -> None:
        self._done: list[int] = []  # the first row of each batch that is in `_sums`
        self._sums: Any = None

    def attempt(self, team: Team) -> Any:
        count, size = self._count, self._size
        with RollCall(team, f"evaluate({count} rows, {size})", everyone=True) as roll:
            roll.note = msgspec.msgpack.encode(self._done)
        done = set().union(*map(msgspec.msgpack.decode, roll.notes.values()))
        own = [row for row in range(0, count, size) if row not in done][team.rank :: team.size]
        with RollCall(team, "the sums of evaluate()", everyone=True) as roll:
            if batches := [range(row, min(row + size, count)) for row in own]:
                for row, result in zip(own, self._results(batches), strict=True):
                    self._sums = _added(self._sums, _plain(result))
                    self._done.append(row)
            roll.note = dumps(self._sums)
        total = None
        for note in roll.notes.values():  # in the same order on all, and so with the same bits
            total = _added(total, loads(note))
        return total


def _plain(result: Any) -> Any:
    """A function's result as Python numbers, and as arrays whose sums will not overflow."""
    if isinstance(result, Mapping):
        return {key: _plain(value) for key, value in result.items()}
    if isinstance(result, list | tuple):
        return (list if isinstance(result, list) else tuple)(map(_plain, result))
    if hasattr(result, "tolist"):  # an array or a tensor, on any device
        result = result.tolist()
        if isinstance(result, list) and (array := np.array(result)).dtype.kind in "bif":
            return array + 0  # which makes booleans count
    if isinstance(result, numbers.Real):
        return int(result) if isinstance(result, numbers.Integral) else float(result)
    raise TypeError(
        f"evaluate() adds up what its function returns, which must be numbers or arrays, or a dict "
        f"or tuple of them, not {quoted(result)}"
    )


def _added(sums: Any, more: Any) -> Any:
    """None is the sum of nothing, as is a key that a dict lacks."""
    if sums is None or more is None:
        return more if sums is None else sums
    if (form := _form(sums)) != _form(more):
        raise ValueError(
            f"the function of evaluate() returned {form} for one batch and {_form(more)} for "
            "another, which cannot be added up; return sums over the batch's rows"
        )
    if isinstance(sums, dict):
        return {key: _added(sums.get(key), more.get(key)) for key in sums | more}
    if isinstance(sums, list | tuple):
        return type(sums)(map(_added, sums, more))
    return sums + more


def _form(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"{len(value)} values"
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape}"
    return "a dict" if isinstance(value, dict) else "a number"
