"""Error feedback for compressed collectives: what this rank has left out of the means so far."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..._base.wording import quoted
from ..._tensors.arrays import Array, as_array
from ..._tensors.layout import Layout

# Under clipping, a residual this many times its gradient's norm is left from a spike. That has been
# clipped already, and repaying it would crowd out the real gradients.
_SPIKE = 16.0


class Residuals:
    """What this rank is to add to later means, so that over time nothing is lost.

    A mean may be made several times before a step takes it, or never be taken. So a reduction only
    reads `owed`, and what it would leave is `pending` until `commit`.

    Attributes:
        owed, pending: Flat float32 arrays by tensor name. They are replaced, never written.
        share: The largest part of a step's total weight that this rank's host has had.
        clipped: Whether the program clips or edits the mean before it steps.
        unseen: Whether this rank was in `join()` at the last mean, and so cannot know if the others
            have skipped, clipped or rescaled it.
    """

    def __init__(self) -> None:
        self.clipped = False
        self._read_scale: Callable[[], float] | None = None
        self.clear()

    def clear(self) -> None:
        self.owed: dict[str, Array] = {}
        self.pending: dict[str, Array] = {}
        self.share = self._pending_share = 0.0
        self.unseen = False
        self._scale = 1.0  # by which the loss behind `owed` was multiplied
        # Loaded from a program that clipped, or that scaled its loss as this one may not.
        self._doubtful: set[str] = set()

    def most_repaid(self, name: str) -> float:
        """The multiple of its tensor's gradient past which a residual is dropped."""
        if self.unseen:
            return 1.0
        return _SPIKE if self.clipped or name in self._doubtful else math.inf

    def propose(self, pending: dict[str, Array], share: float) -> None:
        """Notes what the latest mean would leave, in place of any earlier one's."""
        self.pending, self._pending_share = pending, share

    def commit(self, names: Iterable[str] | None = None, *, unseen: bool = False) -> None:
        """The latest mean of these tensors, or of all, has counted."""
        if names is None:
            names, self.share = list(self.pending), max(self.share, self._pending_share)
            self.unseen = unseen
        if counted := {name: self.pending.pop(name) for name in names if name in self.pending}:
            self.owed = self.owed | counted
            self._doubtful.difference_update(counted)

    def note_scale(self, read_scale: Callable[[], float]) -> None:
        """Is given a GradScaler's `get_scale`, while that is the scale of the latest mean."""
        self._read_scale, self._scale = read_scale, read_scale()

    def follow_scale(self) -> None:
        """Brings `owed` to the scale that the next gradients will have."""
        if self._read_scale is not None and (scale := self._read_scale()) != self._scale:
            factor = np.float32(scale / self._scale if self._scale else 0)
            with np.errstate(all="ignore"):
                self.owed = {n: np.nan_to_num(each * factor) for n, each in self.owed.items()}
            self._scale = scale

    def export(self, rank: int, wrap: Callable[[Array], Any]) -> dict[str, Any]:
        """For a `state_dict()`. `wrap` gives a copied array the type that suits it."""
        self.follow_scale()
        arrays = {name: wrap(array.copy()) for name, array in self.owed.items()}
        doubtful = self.clipped or self.unseen or bool(self._doubtful) or self._scale != 1
        numbers = {"rank": rank, "share": self.share, "scale": self._scale, "doubtful": doubtful}
        return numbers | {"arrays": arrays}

    def loader(self, saved: Any, rank: int, layout: Layout) -> Callable[[], None]:
        """Checks an `export`, or None, and returns a function that takes it up.

        What another rank saved is left to that rank, or every rank would repay it.
        """
        if saved is None:
            return self.clear
        try:
            share, scale = float(saved["share"]), float(saved["scale"])
            doubtful = bool(saved["doubtful"])
            own: Mapping[str, Any] = saved["arrays"] if saved["rank"] == rank else {}
            owed = {n: np.array(as_array(a, "a residual"), np.float32) for n, a in own.items()}
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ValueError(f"expected saved residuals, not {quoted(saved)}") from None
        for name, array in owed.items():
            size = math.prod(layout.specs[layout.index[name]].shape) if name in layout.index else -1
            if array.shape != (size,) or not np.isfinite(array).all():
                raise ValueError(f"the saved residual of {quoted(name)} does not fit this model")
        if not (0 <= share <= 1 and 0 <= scale < math.inf):
            raise ValueError(f"the saved residuals have the share {share} and the scale {scale}")

        def load() -> None:
            self.clear()
            self.owed, self.share, self._scale = owed, share if owed else 0.0, scale
            self._doubtful = set(owed if doubtful else ())

        return load
