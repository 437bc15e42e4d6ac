"""Error feedback: what compression leaves out of one push is added to later ones."""

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from .._native import Tensors
from .arrays import Array
from .compression import Encoding
from .layout import Layout, Spec

_REMEMBERED_SHARES = 8
# Under clipping, a residual this many times the clip norm is left from a spike. The server has
# clipped that spike already, and repaying it would crowd out the real gradients for many steps.
_SPIKE = 1024.0

# A compressor's books for a checkpoint: its numbers, and its arrays by name.
Residuals: TypeAlias = tuple[dict[str, list[float]], dict[str, Array]]


class _Books(NamedTuple):
    """All that a `Compressor` remembers. It is replaced whole, so Ctrl-C cannot leave it torn."""

    residual: dict[int, Array]  # by index, of the tensors that have been pushed whole
    # By index, the last pushed tensors' next residual, until that push is known to count.
    spare: dict[int, Array]
    # By index, a factor that is yet to be applied to a residual. It waits for that tensor's next
    # push, so that a push costs only the tensors that it holds.
    scales: dict[int, float]
    unit: float = 1.0  # the share of a round at which `residual` is owed
    shares: tuple[float, ...] = ()  # of the latest pushes
    weight: float | None = None  # that the last push was given
    others: float = 0.0  # the weight of the rest of its round
    accepted: bool = False  # whether the push that left those has counted


class Compressor:
    """Encodes one worker's gradients, and keeps the residual: what the encoding has left out.

    A gradient counts with its share of a round, which is its weight over the round's total. So
    the residual is owed at the share of the push that left it, and must be scaled for a push with
    another. That share is known only once the round has closed. The compressor therefore guesses
    it, and corrects the residual for the difference before the next push.

    A push that the server refuses leaves no trace.
    """

    def __init__(self, layout: Layout, encoding: Encoding) -> None:
        self._layout = layout
        self._encoding = encoding
        self._wide = Layout(
            Spec(spec.name, spec.wide_dtype, (0,) if spec.buffer else spec.shape)
            for spec in layout.specs
        )
        self._books = _Books({}, {}, {})

    @property
    def unsettled(self) -> bool:
        """Whether a push has been accepted since the last `encode`."""
        return self._books.accepted

    def encode(
        self,
        gradients: Tensors,
        weight: float | None,
        last_weights: tuple[float, float] | None,
        clip_norm: float | None,
    ) -> Tensors:
        """A push's payload. Call `accept` if the server takes it.

        Args:
            gradients: Some or all of the layout's tensors.
            weight: The push's, or None for the same as the last one's.
            last_weights: The last accepted push's weight and its round's total, if they are known.
            clip_norm: What the server clips to, if it does.
        """
        self._settle(weight, last_weights)
        books, indices = self._books, gradients.indices
        offered = list(range(len(self._layout))) if indices is None else indices
        if list(books.spare) != offered:  # so that pushes of fragments cost only a fragment more
            self._books = books = books._replace(spare={})
            spare = {index: self._zeros(index) for index in offered}
            fresh = {index: self._zeros(index) for index in offered if index not in books.residual}
            self._books = books = books._replace(residual=books.residual | fresh, spare=spare)
        if due := books.scales.keys() & offered:
            scaled = {i: _finite_sum([(books.scales[i], books.residual[i])]) for i in due}
            scales = {i: scale for i, scale in books.scales.items() if i not in due}
            self._books = books = books._replace(residual=books.residual | scaled, scales=scales)
        payload = self._encoding.payload_layout(self._layout, indices).native.empty(None)
        before = self._wide.write([books.residual[i] for i in offered], "residual {}", indices)
        after = self._wide.write(list(books.spare.values()), "residual {}", indices).tensors
        spike = math.inf if clip_norm is None else _SPIKE * clip_norm / books.unit
        self._encoding.encode(gradients, payload, before.tensors, after, spike)
        return payload

    def accept(self) -> None:
        """The last encoded push counted."""
        self._books = self._books._replace(accepted=True)

    def export(self, last_weights: tuple[float, float] | None) -> Residuals:
        """The books, with what the next `encode` will be told. The arrays are not copied."""
        books, names = self._books, self._layout.names
        arrays = {f"residual/{names[index]}": array for index, array in books.residual.items()}
        if books.accepted:
            arrays |= {f"next/{names[index]}": array for index, array in books.spare.items()}
        numbers = {
            "state": [books.unit, books.others, float(books.accepted)],
            "scales": [books.scales.get(index, 1.0) for index in sorted(books.residual)],
            "shares": list(books.shares),
            "weight": [] if books.weight is None else [books.weight],
            "last_weights": list(last_weights or ()),
        }
        return numbers, arrays

    def restore(self, saved: Residuals) -> bool:
        """Takes over an `export`'s arrays. Returns False if they are not those of this layout."""
        numbers, arrays = saved
        parts: dict[str, dict[int, Array]] = {"residual": {}, "next": {}}
        try:
            for key, array in arrays.items():
                part, name = key.split("/", 1)
                parts[part][self._layout.index[name]] = array
            residual, spare = (dict(sorted(each.items())) for each in parts.values())
            self._wide.write(list(residual.values()), "residual {}", list(residual))
            self._wide.write(list(spare.values()), "residual {}", list(spare))
            factors = zip(residual, numbers.get("scales", ()), strict=False)
            scales = {index: factor for index, factor in factors if factor != 1}
            unit, others, accepted = numbers["state"]
            shares, weight = tuple(numbers["shares"]), next(iter(numbers["weight"]), None)
        except (KeyError, ValueError):
            return False
        if not spare.keys() <= residual.keys():
            return False
        self._books = _Books(residual, spare, scales, unit, shares, weight, others, bool(accepted))
        return True

    def _zeros(self, index: int) -> Array:
        spec = self._wide.specs[index]
        return np.zeros(spec.shape, spec.dtype)

    def _settle(self, weight: float | None, last_weights: tuple[float, float] | None) -> None:
        """Takes in the last accepted push's residual, and scales all for a push of `weight`."""
        books = self._books
        share, shares, last_weight, others = books.unit, books.shares, books.weight, books.others
        if books.accepted and last_weights is not None:
            last_weight, total = last_weights
            share, others = last_weight / total if total else 0.0, total - last_weight
            if not shares:  # the guess so far was that all pushes have the same share
                books = books._replace(unit=share or books.unit)
            shares = (*shares[1 - _REMEMBERED_SHARES :], share)

        # A guess that is too low repays too much at once, and one that is too high only repays
        # slowly. So it is the highest of the recent shares and of the one that `weight` suggests.
        guesses = list(shares)
        if weight and last_weight is not None and weight != last_weight:
            guesses.append(weight / (weight + others))
        unit = max(guesses, default=0.0) or books.unit

        residual, spare, scales = books.residual.copy(), books.spare.copy(), books.scales.copy()
        counted = books.spare if books.accepted else {}
        if share == books.unit == unit:
            for index in counted:
                residual[index], spare[index] = spare[index], residual[index]
        else:
            # The push repaid `share` of the old residual's `unit`, and left a new one at `share`.
            for index, old in books.residual.items():
                if index in counted:
                    terms = [((books.unit - share) / unit, old), (share / unit, spare[index])]
                    residual[index] = _finite_sum(terms)
                elif books.unit != unit:
                    scales[index] = scales.get(index, 1.0) * (books.unit / unit)
        self._books = _Books(residual, spare, scales, unit, shares, last_weight, others)


def _finite_sum(terms: list[tuple[float, Array]]) -> Array:
    """The sum of each factor times its array, with an overflow held at the largest finite value."""
    total = np.zeros_like(terms[0][1])
    with np.errstate(all="ignore"):
        for factor, array in terms:
            if factor:
                total += factor * array
    np.nan_to_num(total, copy=False)
    return total
