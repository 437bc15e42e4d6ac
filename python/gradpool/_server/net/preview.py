"""The next version of the model, worked out while the pushes that make it are still arriving.

Without this, a slow link carries a push one way, and only then the reply the other way. The real
step cannot begin early: it updates the optimizer state in place, and a push may yet be refused at
its last byte. So each range of bytes that every contributor has delivered is stepped on a copy of
its state, and sent as a *preview*, which the client keeps apart from its model. The round then
closes as usual, the server compares the real version with the preview, and the reply leaves out the
bytes that match.

That comparison is all that correctness rests on. A preview reads the state without the lock, and
guesses who will contribute; if it is wrong, it has only cost time. No caller sees it before the
reply, so it need not wait for a journal's sync.
"""

import bisect
import contextlib
import itertools
import logging
import threading
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any

import numpy as np

from ..._native import Pinned, Tensors
from ..._protocol import messages as protocol
from ..._tensors.arrays import Array
from ..._tensors.layout import Layout, Spec
from ..._transport import Connection
from ..._update.optimizers import OptimizerMap
from ..._update.state import TensorState
from ..._update.stepper import Stepper
from ...errors import GradpoolError
from ..machine import decide
from ..machine.model import ServedModel
from ..machine.payloads import PushedTensors
from ..machine.records import Contribution
from ..machine.state import ServerState
from .transfers import Transfers, Upload

_log = logging.getLogger("gradpool.server")

_ALIGNMENT = 64  # of tensors in a payload, and so of the ranges
_LEAST_BYTES, _MOST_BYTES = 128 << 10, 8 << 20  # in one step
_FRAME_BYTES = 64 << 10  # small, since a client stops sending while it reads one
_MOST_ARRAYS = 100_000  # contributors times tensors, past which the bookkeeping costs too much
_LOOK_SECONDS = 0.01  # between two attempts to start a preview
# An upload is slow once it has taken this many seconds at under this many bytes a second. On a fast
# link the second pass would cost more than it saves, and loopback is slow only for want of a CPU.
_SLOW, _SLOW_ON_LOOPBACK = (0.01, 300e6), (0.1, 60e6)

_Source = tuple[Contribution, PushedTensors, Upload | None]  # None if it is all there


class Preview:
    """One round's preview, in the packed form of the contributions' tensors. Thread-safe."""

    def __init__(
        self, state: ServerState, sources: list[_Source], optimizers: OptimizerMap
    ) -> None:
        """Call it with the state held still. The sources are in node order."""
        model = state.initialized()
        self.version = state.rounds.version  # that it steps from
        self._rounds = state.rounds
        self._inputs: _Inputs | None = _Inputs(model, sources, optimizers)
        self.size = self._inputs.starts[-1]
        self._memory = np.zeros(self.size, np.uint8)
        self._computed = 0
        self._confirmed: tuple[int, int] | None = None  # a version, and how many bytes match it
        self._lock = threading.Lock()

    def ready(self, offset: int) -> memoryview:
        """The bytes from `offset` on that are known by now."""
        if offset == self._computed and self._lock.acquire(blocking=False):
            try:
                self._advance()
            finally:
                self._lock.release()
        return self._memory.data[offset : self._computed]

    def confirmed(self, real: Pinned) -> int:
        """How many bytes at the start are those of the real tensors."""
        with self._lock:
            self._inputs = None
            if real.nbytes != self.size or real.version <= self.version:
                return 0
            whole = real.indices is None  # or else another pull of this size could be of others
            if not whole or self._confirmed is None or self._confirmed[0] != real.version:
                self._confirmed = real.version, _matching(self._memory[: self._computed], real)
            return self._confirmed[1]

    def stop(self) -> None:
        """Lets go of the contributions and of the version that it steps from."""
        self._inputs = None

    def _advance(self) -> None:
        inputs, size = self._inputs, self.size
        if inputs is None or self._rounds.version != self.version:
            return self.stop()
        end = min(inputs.delivered(), self._computed + _MOST_BYTES, size)
        end -= end % _ALIGNMENT
        if end - self._computed >= min(_LEAST_BYTES, size - self._computed) > 0:
            try:
                inputs.step(self._memory, self._computed, end)
                self._computed = end
            except (GradpoolError, ValueError, MemoryError) as error:
                _log.debug("no preview of version %d: %s", self.version + 1, error)
                self.stop()


class _Inputs:
    """Flat views of all that a round's step reads."""

    def __init__(self, model: ServedModel, sources: list[_Source], optimizers: OptimizerMap):
        self._sources = sources
        self._tensors = [pushed.tensors for _, pushed, _ in sources]
        self._optimizers = optimizers
        indices = sources[0][0].indices
        self._indices = list(range(len(model.layout))) if indices is None else indices
        self._specs = [model.layout.specs[index] for index in self._indices]
        self._current = _flat(model.store.pin(indices))
        self._state = model.stepper.export(copy=False)
        self._gradients = [_flat(tensors) for tensors in self._tensors if tensors is not None]
        sizes = (array.nbytes + -array.nbytes % _ALIGNMENT for array in self._current)
        self.starts = [0, *itertools.accumulate(sizes)]  # each tensor's first byte, then the end

    def delivered(self) -> int:
        """How many bytes have come from every contributor."""
        if any(s[1].tensors is not t for s, t in zip(self._sources, self._tensors, strict=True)):
            return 0  # lent memory has gone back to its owner
        return min(self.starts[-1] if up is None else up.done for _, _, up in self._sources)

    def step(self, memory: Array, begin: int, end: int) -> None:
        """Writes the next values of a range of bytes, which it steps as a small model."""
        pieces: list[tuple[int, slice]] = []
        values, specs, state = [], [], {}
        first = bisect.bisect_right(self.starts, begin) - 1
        for position in range(first, bisect.bisect_left(self.starts, end)):
            spec, start, old = self._specs[position], self.starts[position], self._current[position]
            elements = slice(max(begin - start, 0) // old.itemsize, (end - start) // old.itemsize)
            new = memory[start : start + old.nbytes].view(old.dtype)[elements]
            new[:] = old[elements]
            pieces.append((position, elements))
            values.append(new)
            specs.append(Spec(spec.name, spec.dtype, new.shape, spec.buffer))
            if (saved := self._state.get(spec.name)) is not None:
                arrays = {key: array.reshape(-1)[elements] for key, array in saved.arrays.items()}
                state[spec.name] = TensorState(saved.optimizer, saved.steps, arrays)

        layout = Layout(specs)
        stepper = Stepper(layout)
        stepper.restore(state)  # which copies it
        terms = [
            (
                layout.read([own[p][cut] for p, cut in pieces], "{}"),
                each.weight or 0.0,
                each.damping,
            )
            for (each, _, _), own in zip(self._sources, self._gradients, strict=True)
        ]
        optimizers = self._optimizers.select([self._indices[position] for position, _ in pieces])
        stepper.step(terms, optimizers, [layout.write(values, "{}")])


class Previews:
    """Decides whether the open round gets a preview. Thread-safe."""

    def __init__(self, state: ServerState, read: Callable[..., Any], transfers: Transfers) -> None:
        self._state = state
        self._read = read
        self._transfers = transfers
        settings = state.settings
        # Clipping needs the whole gradient, and the others do not take a plain weighted mean.
        self.possible = (
            settings.clip_grad_norm is None
            and settings.deterministic
            and not settings.repeats
            and not settings.averaging.replaces_mean
        )
        self.links_are_slow = False  # whether any upload has been
        # The sessions that stream it own it, so its memory goes with the last of their replies.
        self._latest: Callable[[], Preview | None] = lambda: None
        self._next_look = 0.0

    def current(self) -> Preview | None:
        """The open round's preview, once every contribution to it has begun to arrive."""
        preview, now = self._latest(), monotonic()
        if preview is not None and preview.version == self._state.rounds.version:
            return preview
        if now < self._next_look:
            return None
        self._next_look = now + _LOOK_SECONDS
        if uploads := [each for each in self._transfers.uploads() if each.draft is not None]:
            slow = any(_is_slow(each, now) for each in uploads)
            self.links_are_slow |= slow
            if slow:
                started: Preview | None = self._read(self._start, uploads)
                return started
        return None

    def _start(self, uploads: list[Upload]) -> Preview | None:
        state, rounds, settings = self._state, self._state.rounds, self._state.settings
        if (preview := self._latest()) is not None and preview.version == rounds.version:
            return preview
        sources: dict[int, _Source] = {c.node: (c, p, None) for c, p in rounds.pending.values()}
        for upload in uploads:
            assert upload.draft is not None
            draft, pushed = upload.draft
            if draft.node not in sources:
                with contextlib.suppress(GradpoolError, ValueError):
                    draft = decide.weighed(state, draft, state.members.by_id.get(draft.node))
                    sources[draft.node] = draft, pushed, upload

        if settings.quorum == 1:  # only a lone worker's version stands still during its upload
            complete = len(sources) == 1 == state.members.connected()
        elif settings.quorum in (None, settings.num_nodes):
            complete = sources.keys() >= set(rounds.waiting_for())
        else:
            complete = len(sources) == settings.quorum
        if not sources or not complete:
            return None
        ordered = [sources[node] for node in sorted(sources)]
        contributions, model = [each for each, _, _ in ordered], state.initialized()
        alike = all(
            each.kind == "gradient"
            and isinstance(pushed.tensors, Tensors)
            and not each.rows
            and each.indices == contributions[0].indices
            for each, pushed, _ in ordered
        )
        optimizers = model.optimizers_for(contributions)
        if not alike or optimizers is None or len(ordered) * len(model.layout) > _MOST_ARRAYS:
            return None
        try:
            preview = Preview(state, ordered, optimizers)
        except MemoryError:
            return None
        self._latest = weakref.ref(preview)
        return preview


class PreviewSender:
    """Streams the preview of one push's reply, on its connection's thread."""

    def __init__(self, previews: Previews, connection: Connection, size: int) -> None:
        self._previews, self._connection, self._size = previews, connection, size
        self._preview: Preview | None = None
        self._sent = 0

    def send_more(self) -> None:
        """Sends as much of the coming version as is known, and as the socket takes at once."""
        preview = self._preview or self._previews.current()
        if preview is not None and preview.size == self._size:
            self._preview = preview
            while (ready := preview.ready(self._sent)) and self._connection.writable():
                part = ready[:_FRAME_BYTES]
                self._connection.send(protocol.encode(protocol.PreviewPart()), None, [part])
                self._sent += len(part)

    def came_true(self, real: Tensors) -> int:
        """How many bytes at the start of the real reply the client has already."""
        if self._preview is None or not isinstance(real, Pinned):
            return 0
        return min(self._sent, self._preview.confirmed(real))


def _is_slow(upload: Upload, now: float) -> bool:
    connection = upload.connection
    if connection is None or connection.is_local:
        return False
    on_loopback = connection.peer.startswith(("127.", "[::1]"))
    seconds, rate = _SLOW_ON_LOOPBACK if on_loopback else _SLOW
    return now - upload.began >= seconds and upload.done < rate * (now - upload.began)


def _flat(tensors: Tensors) -> list[Array]:
    return [array.reshape(-1) for array in tensors.arrays()]


def _matching(preview: Array, real: Tensors) -> int:
    """How many bytes at the start of `preview` are the same in `real`, to the nearest block."""
    matched = 0
    for segment in real.segments():
        for start in range(0, len(segment), _LEAST_BYTES):
            block = np.frombuffer(segment, np.uint8)[start : start + _LEAST_BYTES]
            block = block[: len(preview) - matched]
            if not len(block) or not np.array_equal(block, preview[matched : matched + len(block)]):
                return matched
            matched += len(block)
    return matched
