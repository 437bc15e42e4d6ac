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

# A compressor's state for a checkpoint: its numbers, and its arrays by name.
Residuals: TypeAlias = tuple[dict[str, list[float]], dict[str, Array]]


class ErrorFeedbackState(NamedTuple):
    """All that a `Compressor` remembers. It is replaced whole, so Ctrl-C cannot leave it torn."""

    residual: dict[int, Array]  # by index, of the tensors that have been pushed whole
    # By index, the last pushed tensors' next residual, until that push is known to count.
    pending: dict[int, Array]
    # By index, a factor that is yet to be applied to a residual. It waits for that tensor's next
    # push, so that a push costs only the tensors that it holds.
    scales: dict[int, float]
    unit: float = 1.0  # the share of a round that `residual` is scaled for
    shares: tuple[float, ...] = ()  # of the latest pushes
    weight: float | None = None  # that the last push was given
    others_weight: float = 0.0  # of the rest of its round
    accepted: bool = False  # whether the push that left those has counted


class Compressor:
    """Encodes one worker's gradients, and keeps the residual: what the encoding has left out.

    A gradient counts with its share of a round, which is its weight over the round's total. So
    the residual counts with the share of the push that left it, and must be scaled for a push with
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
        self._state = ErrorFeedbackState({}, {}, {})

    @property
    def unsettled(self) -> bool:
        """Whether a push has been accepted since the last `encode`."""
        return self._state.accepted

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
        state, indices = self._state, gradients.indices
        offered = list(range(len(self._layout))) if indices is None else indices
        if list(state.pending) != offered:  # so that pushes of fragments cost only a fragment more
            self._state = state = state._replace(pending={})
            pending = {index: self._zeros(index) for index in offered}
            fresh = {index: self._zeros(index) for index in offered if index not in state.residual}
            self._state = state = state._replace(residual=state.residual | fresh, pending=pending)
        if due := state.scales.keys() & offered:
            scaled = {i: _finite_sum([(state.scales[i], state.residual[i])]) for i in due}
            scales = {i: scale for i, scale in state.scales.items() if i not in due}
            self._state = state = state._replace(residual=state.residual | scaled, scales=scales)
        payload = self._encoding.payload_layout(self._layout, indices).native.empty(None)
        before = self._wide.write([state.residual[i] for i in offered], "residual {}", indices)
        after = self._wide.write(list(state.pending.values()), "residual {}", indices).tensors
        spike = math.inf if clip_norm is None else _SPIKE * clip_norm / state.unit
        self._encoding.encode(gradients, payload, before.tensors, after, spike)
        return payload

    def accept(self) -> None:
        """The last encoded push counted."""
        self._state = self._state._replace(accepted=True)

    def export(self, last_weights: tuple[float, float] | None) -> Residuals:
        """The state, with what the next `encode` will be told. The arrays are not copied."""
        state, names = self._state, self._layout.names
        arrays = {f"residual/{names[index]}": array for index, array in state.residual.items()}
        if state.accepted:
            arrays |= {f"next/{names[index]}": array for index, array in state.pending.items()}
        numbers = {
            "state": [state.unit, state.others_weight, float(state.accepted)],
            "scales": [state.scales.get(index, 1.0) for index in sorted(state.residual)],
            "shares": list(state.shares),
            "weight": [] if state.weight is None else [state.weight],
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
            residual, pending = (dict(sorted(each.items())) for each in parts.values())
            self._wide.write(list(residual.values()), "residual {}", list(residual))
            self._wide.write(list(pending.values()), "residual {}", list(pending))
            factors = zip(residual, numbers.get("scales", ()), strict=False)
            scales = {index: factor for index, factor in factors if factor != 1}
            unit, others, accepted = numbers["state"]
            shares, weight = tuple(numbers["shares"]), next(iter(numbers["weight"]), None)
        except (KeyError, ValueError):
            return False
        if not pending.keys() <= residual.keys():
            return False
        self._state = ErrorFeedbackState(
            residual, pending, scales, unit, shares, weight, others, bool(accepted)
        )
        return True

    def _zeros(self, index: int) -> Array:
        spec = self._wide.specs[index]
        return np.zeros(spec.shape, spec.dtype)

    def _settle(self, weight: float | None, last_weights: tuple[float, float] | None) -> None:
        """Takes in the last accepted push's residual, and scales all for a push of `weight`."""
        state = self._state
        share, shares, last_weight, others = (
            state.unit,
            state.shares,
            state.weight,
            state.others_weight,
        )
        if state.accepted and last_weights is not None:
            last_weight, total = last_weights
            share, others = last_weight / total if total else 0.0, total - last_weight
            if not shares:  # the guess so far was that all pushes have the same share
                state = state._replace(unit=share or state.unit)
            shares = (*shares[1 - _REMEMBERED_SHARES :], share)

        # A guess that is too low repays too much at once, and one that is too high only repays
        # slowly. So it is the highest of the recent shares and of the one that `weight` suggests.
        guesses = list(shares)
        if weight and last_weight is not None and weight != last_weight:
            guesses.append(weight / (weight + others))
        unit = max(guesses, default=0.0) or state.unit

        residual, pending, scales = state.residual.copy(), state.pending.copy(), state.scales.copy()
        counted = state.pending if state.accepted else {}
        if share == state.unit == unit:
            for index in counted:
                residual[index], pending[index] = pending[index], residual[index]
        else:
            # The push repaid `share` of the old residual's `unit`, and left a new one at `share`.
            for index, old in state.residual.items():
                if index in counted:
                    terms = [((state.unit - share) / unit, old), (share / unit, pending[index])]
                    residual[index] = _finite_sum(terms)
                elif state.unit != unit:
                    scales[index] = scales.get(index, 1.0) * (state.unit / unit)
        self._state = ErrorFeedbackState(
            residual, pending, scales, unit, shares, last_weight, others
        )


def _finite_sum(terms: list[tuple[float, Array]]) -> Array:
    """The sum of each factor times its array, with an overflow held at the largest finite value."""
    total = np.zeros_like(terms[0][1])
    with np.errstate(all="ignore"):
        for factor, array in terms:
            if factor:
                total += factor * array
    np.nan_to_num(total, copy=False)
    return total
