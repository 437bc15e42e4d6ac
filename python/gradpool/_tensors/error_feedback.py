"""Error feedback: what compression leaves out of one push is added to later ones."""

import math
import sys
import threading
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


class _EncodedPush(NamedTuple):
    """A push's gradients, and what encoding them again takes."""

    gradients: Tensors
    indices: list[int]
    payload: Tensors
    spike: float


class Compressor:
    """Encodes one worker's gradients, and keeps the residual: what the encoding has left out.

    A gradient counts with its share of a round, which is its weight over the round's total. So
    the residual counts with the share of the push that left it, and must be scaled for a push with
    another. That share is known only once the round has closed. The compressor therefore guesses
    it, and corrects the residual for the difference before the next push.

    A push that the server refuses leaves no trace. So its residual is kept apart until its round
    has closed, unless its gradients are *lent* until then: they are then encoded a second time,
    straight into the residual, which saves that memory.
    """

    def __init__(self, layout: Layout, encoding: Encoding) -> None:
        self._layout = layout
        self._encoding = encoding
        self._wide = Layout(
            Spec(spec.name, spec.wide_dtype, (0,) if spec.buffer else spec.shape)
            for spec in layout.specs
        )
        self._state = ErrorFeedbackState({}, {}, {})
        self._loan: _EncodedPush | None = None
        self._lock = threading.RLock()  # since a checkpoint may end a loan from another thread

    @property
    def unsettled(self) -> bool:
        """Whether the last push was accepted, and its share of its round is yet to be learnt."""
        return self._state.accepted

    def encode(
        self,
        gradients: Tensors,
        weight: float | None,
        last_weights: tuple[float, float] | None,
        clip_norm: float | None,
        lent: bool = False,
    ) -> Tensors:
        """A push's payload. Call `accept` if the server takes it.

        Args:
            gradients: Some or all of the layout's tensors.
            weight: The push's, or None for the same as the last one's.
            last_weights: The last accepted push's weight and its round's total, if they are known.
            clip_norm: What the server clips to, if it does.
            lent: Whether the gradients stay as they are until `end_loan`.
        """
        self._settle(last_weights)
        self._rescale(weight)
        state, indices = self._state, gradients.indices
        offered = list(range(len(self._layout))) if indices is None else indices
        if fresh := {index: self._zeros(index) for index in offered if index not in state.residual}:
            self._state = state = state._replace(residual=state.residual | fresh)
        for index in state.scales.keys() & offered:
            _scale(state.residual[index], state.scales.pop(index))
        payload = self._encoding.payload_layout(self._layout, indices).native.empty(None)
        spike = math.inf if clip_norm is None else _SPIKE * clip_norm / state.unit
        push = _EncodedPush(gradients, offered, payload, spike)
        if lent:
            self._state = state._replace(pending={})
            self._encode(push, None)
            self._loan = push
        else:
            self._encode_pending(push)
        return payload

    def accept(self) -> None:
        """The last encoded push counted."""
        with self._lock:
            self._state = self._state._replace(accepted=True)

    def end_loan(self, closed: bool = False, weights: tuple[float, float] | None = None) -> None:
        """Lets go of any lent gradients. If their round has `closed`, these were its weights."""
        with self._lock:
            loan, self._loan = self._loan, None
            if loan is not None and closed:
                self.accept()
                self._settle(weights, loan)
            elif loan is not None:
                self._encode_pending(loan)

    def export(self, last_weights: tuple[float, float] | None) -> Residuals:
        """The state, with what the next `encode` will be told. The arrays are not copied."""
        self.end_loan()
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

    def _encode(
        self,
        push: _EncodedPush,
        after: dict[int, Array] | None,
        shares: tuple[float, float] = (0, 1),
    ) -> None:
        """Fills the payload, and writes the residual that results into `after`."""

        def bound(arrays: dict[int, Array]) -> Tensors:
            some = [arrays[index] for index in push.indices]
            return self._wide.write(some, "residual {}", push.gradients.indices).tensors

        before, result = bound(self._state.residual), None if after is None else bound(after)
        self._encoding.encode(push.gradients, push.payload, before, result, push.spike, shares)

    def _encode_pending(self, push: _EncodedPush) -> None:
        if list(self._state.pending) != push.indices:  # so that fragments cost only a fragment more
            self._state = self._state._replace(pending={})
            self._state = self._state._replace(pending={i: self._zeros(i) for i in push.indices})
        self._encode(push, self._state.pending)

    def _settle(
        self, weights: tuple[float, float] | None, loan: _EncodedPush | None = None
    ) -> None:
        """Takes in the last push's residual, if that was accepted."""
        state = self._state
        if not state.accepted:
            return
        share = unit = state.unit
        if weights is not None:
            weight, total = weights
            share = weight / total if total else 0.0
            if not state.shares:  # the guess so far was that all pushes have the same share
                unit = share or unit
            shares = (*state.shares[1 - _REMEMBERED_SHARES :], share)
            state = state._replace(shares=shares, weight=weight, others_weight=total - weight)

        # The push repaid `share` of the old residual's `unit`, and left a new one at `share`.
        larger = max(unit, share)
        of_old, of_new = (unit - share) / larger, share / larger
        residual, pending, scales = state.residual.copy(), state.pending.copy(), state.scales
        if loan is not None:
            self._encode(loan, residual, (of_old, of_new))
        for index, new in state.pending.items():
            if share == unit:
                residual[index], pending[index] = new, residual[index]
            else:
                residual[index] = _finite_sum([(of_old, residual[index]), (of_new, new)])
        if larger != unit:
            scales = scales | dict.fromkeys(loan.indices if loan else pending, larger / unit)
        self._state = state._replace(
            residual=residual, pending=pending, scales=scales, unit=unit, accepted=False
        )

    def _rescale(self, weight: float | None) -> None:
        """Guesses the share of a push of `weight`, and scales the residual for it."""
        # A guess that is too low repays too much at once, and one that is too high only repays
        # slowly. So it is the highest of the recent shares and of the one that `weight` suggests.
        state = self._state
        guesses = list(state.shares)
        if weight and state.weight is not None and weight != state.weight:
            guesses.append(weight / (weight + state.others_weight))
        if (unit := max(guesses, default=0.0) or state.unit) != state.unit:
            scales = {i: state.scales.get(i, 1.0) * (state.unit / unit) for i in state.residual}
            self._state = state._replace(scales=scales, unit=unit)


def _scale(array: Array, factor: float) -> None:
    """Multiplies in place, with an overflow held at the largest finite value."""
    most = np.finfo(array.dtype).max
    with np.errstate(all="ignore"):
        np.multiply(array, np.float64(min(factor, sys.float_info.max)), out=array)
    np.clip(array, -most, most, out=array)


def _finite_sum(terms: list[tuple[float, Array]]) -> Array:
    """The sum of each factor times its array, with an overflow held at the largest finite value."""
    total = np.zeros_like(terms[0][1])
    with np.errstate(all="ignore"):
        for factor, array in terms:
            if factor:
                total += factor * array
    np.nan_to_num(total, copy=False)
    return total
