"""A client's requests to one server."""

import math
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from .._base import limits
from .._native import Tensors
from .._protocol import messages as protocol
from .._protocol.settings import PlainSettings
from .._tensors import row_payload
from .._tensors.arrays import Array
from .._tensors.changes import ChangeReceiver, ChangeSender, MissingBaseError
from .._tensors.compression import LOSSLESS
from .._tensors.error_feedback import Compressor, Residuals
from .._tensors.layout import Indices, Layout
from .._tensors.row_payload import RowSet, values_layout
from .._tensors.rows import TableRows
from .._transport import Deadline
from .._update.state import State, join_state, split_state, state_layout
from .backend import ACCEPTED_NOTE, Push
from .base_versions import Pulled, VersionVector
from .channels.channel import Channel
from .requester import IDLE, ClientOptions, Requester, time_to_wait

_MOST_IDS = limits.MESSAGE_BYTES // 8 - 1024  # which leaves room for the rest of the message
_IDS_PER_TABLE = 8  # as many as would fill the room that describing a table takes


class ServerProxy(Requester):
    """One server as a client sees it: its model's layout, and the state of compression.

    It is the `Backend` of a client with one server, whose methods are described there.
    """

    def __init__(self, channel: Channel, options: ClientOptions, *, is_shard: bool = False) -> None:
        super().__init__(channel, options)
        self.description: protocol.Description | None = None  # of this run, once it has a model
        self._is_shard = is_shard
        # Whether the `Welcome` is recent enough to decide if a model is worth offering.
        self._just_begun = False
        self._layout: Layout | None = None
        self._compressor: Compressor | None = None
        self._receiver: ChangeReceiver | None = None  # for pulls of changes
        self._sender: ChangeSender | None = None  # for lossless submissions
        self._written: Indices = None  # as in the reply to the last sync
        self._weights: protocol.Weights | None = None  # of the last push, once its round has closed

    @property
    def proxies(self) -> "list[ServerProxy]":
        return [self]

    @property
    def layout(self) -> Layout:
        assert self._layout is not None
        return self._layout

    # The model

    def begin_as(self, options: ClientOptions, arriving: bool, deadline: Deadline) -> None:
        super().begin_as(options, arriving, deadline)
        self._just_begun = not self._is_shard

    def describe(self, deadline: Deadline, wait: bool = False) -> Layout | None:
        if self.description is None:
            description = self._latest_description(deadline, wait)
            if description.specs is None:
                return None
            if description.shard is not None and not self._is_shard:
                raise ValueError(
                    f"{self.channel.name} is shard {description.shard.index} of "
                    f"{description.shard.count}; give the client every shard's address, in order"
                )
            pushes, pulls = self._options.push_encoding, self._options.pull_encoding
            if self._layout is None or self._layout.specs != tuple(description.specs):
                layout = Layout(description.specs)
                if pushes == LOSSLESS:
                    self._sender = ChangeSender(layout)
                elif pushes:
                    self._compressor = Compressor(layout, pushes)
                if pulls and pulls.pulls_changes:
                    self._receiver = ChangeReceiver(layout, pulls)
                self._layout = layout
            self.channel.share(self._layout, self.settings.check_finite)
            self.description = description
        return self._layout

    def initialize(self, layout: Layout, values: Tensors, deadline: Deadline) -> bool:
        if not self._just_begun:
            self.description = self.welcomed = None  # so that the version is asked for again
        is_empty, self._just_begun = self.describe(deadline) is None, False
        created = is_empty and self.offer(layout, values, deadline)
        self.take_initial_version(created)
        return created

    def offer(
        self,
        layout: Layout,
        values: Tensors,
        deadline: Deadline,
        shard: protocol.Shard | None = None,
        replaces: str | None = None,
    ) -> bool:
        """Sends a first model, and returns whether the server took it."""
        request = protocol.Initialize(self._number(), list(layout.specs), shard, replaces)
        done = self.exchange(request, protocol.Done, deadline, values)
        self.description, self.welcomed = None, done.description
        self.describe(deadline)
        return done.effective

    def _latest_description(self, deadline: Deadline, wait: bool) -> protocol.Description:
        """The one that came unasked, if it still holds: a shard's or an empty server's may not."""
        told = self.welcomed
        if told is not None and told.specs is None and self._just_begun and not wait:
            return told
        self.welcomed = None
        if told is not None and told.specs is not None and not self._is_shard:
            return told
        request = protocol.Describe(time_to_wait(deadline) if wait else None)
        return self.exchange(request, protocol.Description, deadline)

    def take_initial_version(self, created: bool) -> None:
        """Sets `version` after an initialisation, whoever won it."""
        assert self.description is not None
        self.version = 0 if created else self.description.version

    # Pushing and pulling

    def contribute(self, push: Push, deadline: Deadline) -> protocol.Accepted:
        request, payload = self._contribution(push, None, deadline)
        if self._sender is not None and request.parameters:
            accepted = self._submit_changes(self._sender, request, payload, deadline)
        else:
            accepted = self.exchange(request, protocol.Accepted, deadline, payload)
        self.version = accepted.version
        return accepted

    def push_pull(
        self, push: Push, target: Tensors, deadline: Deadline, patience: float = math.inf
    ) -> Pulled:
        """The server waits for the round for at most `patience` seconds."""
        pull = protocol.Pull(target.indices, None, 0.0, self._options.pull_encoding)
        request, payload = self._contribution(push, pull, deadline)
        try:
            if push.on_accepted is not None:
                self._expect_acknowledgement(request.sequence, push.on_accepted)
            return self._fetch(request, pull, payload, target, deadline, patience, push.on_lent)
        except Exception as error:
            if self.applied == request.sequence and not self._is_shard:
                error.add_note(ACCEPTED_NOTE)
            raise
        finally:
            if push.on_accepted is not None:
                self.channel.on_acknowledged = None
                if self._compressor is not None:
                    self._compressor.end_loan()

    def pull(
        self,
        target: Tensors,
        min_version: int | None,
        deadline: Deadline,
        patience: float = math.inf,
        waited: float = 0.0,
    ) -> Pulled:
        """A caller that waits in spells of `patience` seconds says how long it has `waited`."""
        pull = protocol.Pull(target.indices, min_version, 0.0, self._options.pull_encoding)
        pull.waited = waited
        return self._fetch(pull, pull, None, target, deadline, patience)

    def pull_rows(
        self,
        tables: Sequence[TableRows],
        min_version: int | None,
        deadline: Deadline,
        patience: float = math.inf,
        waited: float = 0.0,
    ) -> Pulled:
        wait = min(patience, time_to_wait(deadline))
        pull = protocol.Pull([rows.tensor for rows in tables], min_version, wait, waited=waited)
        asked, repeated = _without_excess_repeats(self.layout, tables)
        pull.rows = [(RowSet.of(rows), rows.ids.tobytes()) for rows in asked]
        result = values_layout(self.layout, [wanted for wanted, _ in pull.rows])
        target = result.write([rows.values for rows in asked], "rows").tensors
        reply = self.exchange(
            pull,
            protocol.Parameters,
            deadline,
            take=lambda _: self.channel.receive(result, target, deadline),
        )
        for whole, distinct, positions in repeated:
            whole[...] = distinct[positions]
        self.version, self._weights = reply.version, reply.weights or self._weights
        return [(self.run, pull.indices, self.version)]

    def snapshot(self, min_version: int | None, deadline: Deadline) -> tuple[list[Array], Pulled]:
        if self._options.pull_encoding is not None:
            decoded = self.layout.native.empty(None)
            return decoded.arrays(), self.pull(decoded, min_version, deadline)
        borrowed: list[Tensors] = []
        reply = self.exchange(
            protocol.Pull(None, min_version, time_to_wait(deadline), in_place=True),
            protocol.Parameters,
            deadline,
            take=lambda _: borrowed.append(self.channel.borrow(self.layout, None, deadline)),
        )
        self.version, self._weights = reply.version, reply.weights or self._weights
        return borrowed[-1].arrays(), [(self.run, None, self.version)]

    def _contribution(
        self, push: Push, pull: protocol.Pull | None, deadline: Deadline
    ) -> tuple[protocol.Contribute, Tensors]:
        """A push's request and payload."""
        staleness, payload, base = push.staleness, push.tensors, push.base
        indices, layout = payload.indices, self._layout
        assert layout is not None
        held = push.indices if push.rows else indices
        self.sequence += 1
        request = protocol.Contribute(
            self.sequence,
            push.kind == "parameter",
            indices,
            push.weight,
            base if isinstance(base, int) else base.oldest(self.run, layout, held),
            None if push.groups is None else push.groups.encoded,
            None if staleness is None else (staleness.limit, staleness.factor),
            None,
            pull,
            checked=push.checked,
            staleness_exponent=0.0 if staleness is None else staleness.exponent,
            sync=push.sync,
            preview=self._options.pull_encoding is None
            and (push.then_pull if pull is None or push.sync else pull.indices == indices),
        )
        if self._compressor is not None:
            if self._state is not IDLE:  # and so perhaps unsure whether the last push counted
                self.connect(deadline)
            if push.kind == "gradient":
                request.encoding = self._options.push_encoding
                payload = self._compress(self._compressor, push, deadline)
                self._if_applied = request.sequence, self._compressor.accept
        if push.rows:
            request.rows = list(map(RowSet.of, push.rows))
            payload = row_payload.pack(layout, payload, push.rows)
        return request, payload

    def _submit_changes(
        self, sender: ChangeSender, request: protocol.Contribute, whole: Tensors, deadline: Deadline
    ) -> protocol.Accepted:
        request.changes, payload = sender.encode(whole)
        try:
            accepted = self.exchange(request, protocol.Accepted, deadline, payload)
        except MissingBaseError:
            sender.held = None
            request.changes, payload = sender.encode(whole)
            accepted = self.exchange(request, protocol.Accepted, deadline, payload)
        sender.held = request.changes.reached if accepted.kept else None
        return accepted

    def _take_settings(self, plain: PlainSettings) -> None:
        super()._take_settings(plain)
        if self.settings.quorum != 1:  # so a push that was taken to be alone may not have been
            self._weights = None

    def _expect_acknowledgement(self, sequence: int, on_accepted: Callable[[int], None]) -> None:
        def acknowledged(holding: int) -> None:
            self.channel.on_acknowledged = None  # a resend is acknowledged again
            self._learn_applied(sequence)
            on_accepted(holding)

        self.channel.on_acknowledged, self._written = acknowledged, None

    def _compress(self, compressor: Compressor, push: Push, deadline: Deadline) -> Tensors:
        """A push's payload. The compressor must first learn how much the last push counted."""
        settings, weights = self.settings, self._weights
        clip, lent = settings.clip_grad_norm, push.on_accepted is not None
        if settings.averaging.replaces_mean:  # weights do not give a push its share
            return compressor.encode(push.tensors, None, None, clip, lent)
        # A pull after the last push has brought its weights. Without one, they must be asked for.
        if weights is None and compressor.unsettled and settings.quorum != 1:
            weights = self.exchange(protocol.GetWeights(), protocol.Weighed, deadline).weights
        payload = compressor.encode(push.tensors, push.weight, weights, clip, lent)
        # Alone in its round, a push counts in full unless it weighs nothing.
        weight = 1.0 if push.weight is None else push.weight
        self._weights = (weight, weight) if settings.quorum == 1 else None
        return payload

    def _fetch(
        self,
        request: protocol.Request,
        pull: protocol.Pull,
        payload: Tensors | None,
        target: Tensors,
        deadline: Deadline,
        patience: float,
        on_lent: Callable[[Tensors], None] | None = None,
    ) -> Pulled:
        """Sends `request`, which is or carries `pull`, and writes the reply's tensors."""
        layout, receiver, written = self._layout, self._receiver, True
        assert layout is not None
        if receiver is not None:
            pull.held = receiver.held(pull.indices)

        def take(reply: protocol.Parameters) -> None:
            nonlocal written
            if self._compressor is not None and request is not pull:  # before `target` is written
                counts = not self.settings.averaging.replaces_mean
                self._compressor.end_loan(
                    True, (reply.weights or self._weights) if counts else None
                )
            self._written = reply.written
            if pull.encoding is None:
                if on_lent and not self._is_shard and self.channel.transport != "tcp":
                    return on_lent(self.channel.borrow(layout, pull.indices, deadline))
                return self.channel.receive(layout, target, deadline)

            def read(encoded: Layout) -> Tensors:
                received = encoded.native.empty(None)
                self.channel.receive(encoded, received, deadline)
                return received

            if receiver is not None:
                written = receiver.receive(reply.catch_up, target, read)
                return None
            pull.encoding.decode(read(pull.encoding.payload_layout(layout, pull.indices)), target)

        pull.wait = min(patience, time_to_wait(deadline))
        reply = self.exchange(request, protocol.Parameters, deadline, payload, take)
        self.version, self._weights = reply.version, reply.weights or self._weights
        if not written:  # a signal handler has pulled meanwhile, so the changes no longer fit
            return self.pull(target, reply.version, deadline)
        return [(self.run, pull.indices, self.version)]

    # Other requests

    def changed_since(self, versions: VersionVector, deadline: Deadline, synced: bool) -> Indices:
        if synced and self._written is not None:
            return self._written
        if self.run not in versions:
            return None
        request = protocol.GetChanges(versions[self.run])
        return self.exchange(request, protocol.Changes, deadline).indices

    def residuals(self) -> Residuals | None:
        return None if self._compressor is None else self._compressor.export(self._weights)

    def restore_residuals(self, saved: Residuals) -> bool:
        """Returns False, with nothing changed, if they are not of this model or are not needed."""
        if self._compressor is None or not self._compressor.restore(saved):
            return False
        self.earlier_pushes = 0  # what they held back is not lost after all
        if weights := saved[0].get("last_weights"):
            self._weights = weights[0], weights[-1]
        return True

    def get_state(self, deadline: Deadline) -> State:
        arrays: list[Array] = []

        def take(reply: protocol.SavedState) -> None:
            layout = state_layout(self.layout, reply.records)
            arrays[:] = [a.copy() for a in self.channel.borrow(layout, None, deadline).arrays()]

        reply = self.exchange(protocol.GetState(), protocol.SavedState, deadline, take=take)
        return join_state(reply.records, arrays)

    def set_state(self, values: Tensors, state: State, deadline: Deadline) -> bool:
        records, arrays = split_state(state)
        layout = state_layout(self.layout, records, after_model=True)
        payload = layout.read(values.arrays() + arrays, "state array {}")
        request = protocol.SetState(self._number(), records)
        return self.exchange(request, protocol.Done, deadline, payload).effective

    def hand_back(self, request: protocol.HandBack, values: Tensors, deadline: Deadline) -> bool:
        theirs = self.exchange(protocol.GetJobStatus(), protocol.JobStatus, deadline)
        if theirs.version and not request.position.is_beyond(theirs.version, theirs.steps):
            return False  # which spares the upload
        request = msgspec.structs.replace(request, sequence=self._number())
        return self.exchange(request, protocol.Done, deadline, values).effective

    def close(self, dropped: bool) -> None:
        try:
            super().close(dropped)
        finally:
            self._compressor = self._receiver = self._sender = self._if_applied = None
            self.channel.share(None, False)

    def _forget_run(self) -> None:
        self.description = self._weights = None
        self._just_begun = False


def _without_excess_repeats(
    layout: Layout, tables: Sequence[TableRows]
) -> tuple[list[TableRows], list[tuple[Array, Array, Array]]]:
    """The rows to ask for. A server sends no more rows than its table has, repeats included.

    For each table whose repeats were left out, it also returns the caller's array, the one for its
    distinct rows, and the position among those of each of the caller's rows.
    """
    asked, repeated = [], []
    most = _MOST_IDS - _IDS_PER_TABLE * len(tables)
    too_many = sum(len(rows.ids) for rows in tables) > most
    for rows in tables:
        if too_many or rows.values.size > math.prod(layout.specs[rows.tensor].shape):
            ids, positions = np.unique(rows.ids, return_inverse=True)
            values = np.empty((len(ids), rows.values.shape[1]), rows.values.dtype)
            repeated.append((rows.values, values, positions))
            asked.append(rows._replace(ids=ids, values=values))
        else:
            asked.append(rows)
    if too_many and (count := sum(len(rows.ids) for rows in asked)) > most:
        raise ValueError(f"a pull of {count} rows is past the limit of {most} at once")
    return asked, repeated
