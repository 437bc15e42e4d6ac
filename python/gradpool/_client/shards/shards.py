"""One model over several independent servers, driven at once."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import cast

import msgspec

from ..._base.wording import listed
from ..._native import Tensors
from ..._protocol import messages as protocol
from ..._protocol.settings import Settings
from ..._protocol.stats import ParameterServerStats
from ..._tensors.arrays import Array
from ..._tensors.layout import Indices, Layout
from ..._tensors.rows import TableRows
from ..._transport import Deadline
from ..._update.state import State
from ..backend import ACCEPTED_NOTE, GRACE_SECONDS, Answer, Push, WaitExpired
from ..base_versions import Pulled, VersionVector
from ..channels.channel import Channel
from ..requester import ClientOptions
from ..server_proxy import ServerProxy
from . import row_parts, setup, shard_checks
from .fan_out import FanOut
from .partition import Part

_LOOK_SECONDS = 1.0  # how long a shard waits for its round before the others are looked at
# What must be decided once for a whole job, the first shard decides.
_FOR_THE_FIRST = protocol.TakeRows, protocol.GetJobStatus, protocol.ClaimId, protocol.ExpectRanks


class Shards:
    """Several servers as one `Backend`: it cuts each push into parts, and joins each pull's.

    Each shard has its own versions and rounds, and the lowest version is reported.
    """

    def __init__(self, channels: Sequence[Channel], options: ClientOptions) -> None:
        self.proxies = [ServerProxy(channel, options, is_shard=True) for channel in channels]
        self._fan_out = FanOut(self.proxies)
        self._each = self._fan_out.each
        self._layout: Layout | None = None
        self._model = ""  # the `Shard.model` that goes with that layout
        self._parts: list[Part] = []  # empty until every shard is known to be in its place
        self._settings: list[Settings] = []  # the shards', when they were last found equal
        # The kind of push that every shard is known to take, and for which tensors.
        self._approved: tuple[object, frozenset[int]] | None = None
        self._failed: tuple[int, list[bytes]] | None = None  # the last push's number and runs

    @property
    def settings(self) -> Settings:
        return self.proxies[0].settings

    @property
    def restarts(self) -> int:
        return sum(proxy.restarts for proxy in self.proxies)

    def connect(self, deadline: Deadline) -> None:
        self._each(lambda _, proxy: proxy.connect(deadline), deadline)
        shard_checks.check_distinct(self.proxies)  # first, since a standby would answer no more
        setup.check_list(self._fan_out, deadline)

    def ask(self, request: protocol.Request, expected: type[Answer], deadline: Deadline) -> Answer:
        if isinstance(request, _FOR_THE_FIRST):
            return self.proxies[0].ask(request, expected, deadline)
        if isinstance(request, protocol.Enrol):  # in turn, so that a refusal stops it
            replies = [proxy.ask(request, expected, deadline) for proxy in self.proxies]
        else:
            replies = self._each(lambda _, proxy: proxy.ask(request, expected, deadline), deadline)
        if each := [reply.stats for reply in replies if isinstance(reply, protocol.Stats)]:
            return cast(Answer, protocol.Stats(self._combined(each, deadline)))
        return replies[0]

    def describe(self, deadline: Deadline, wait: bool = False) -> Layout | None:
        if self._parts and all(proxy.description for proxy in self.proxies):
            return self._layout
        self._parts, self._approved = [], None
        found = setup.find_model(self._fan_out, deadline, wait=wait)
        if found.newest is None or not found.whole:
            return None
        if self._layout is None or self._layout.specs != tuple(found.newest.specs):
            self._layout = Layout(found.newest.specs)
        self._parts = shard_checks.check_parts(self.proxies, self._layout)
        self._model = found.newest.model
        return self._layout

    def initialize(self, layout: Layout, values: Tensors, deadline: Deadline) -> bool:
        self._parts = []
        created = setup.initialize(self._fan_out, layout, values, deadline)
        self.describe(deadline, wait=True)
        for proxy in self.proxies:
            proxy.take_initial_version(created)
        return created

    def contribute(self, push: Push, deadline: Deadline) -> protocol.Accepted:
        pushes = self._split(push, deadline)
        with self._noting_acceptance():
            replies = self._each(lambda i, proxy: proxy.contribute(pushes[i], deadline), deadline)
        holding = min(reply.holding for reply in replies)
        # The first shard says who closed the round, since each has its own order of arrival.
        return protocol.Accepted(holding, replies[0].closed, min(r.version for r in replies))

    def push_pull(self, push: Push, target: Tensors, deadline: Deadline) -> Pulled:
        if push.on_accepted is not None:
            push = msgspec.structs.replace(push, on_accepted=self._after_all(push.on_accepted))
        pushes = self._split(push, deadline)
        with self._noting_acceptance():
            return self._gather(target, None, deadline, pushes)

    def pull(self, target: Tensors, min_version: int | None, deadline: Deadline) -> Pulled:
        if self._failed is not None:
            self._skip_failed_push(*self._failed, deadline)
        return self._gather(target, min_version, deadline, None)

    def pull_rows(
        self, tables: Sequence[TableRows], min_version: int | None, deadline: Deadline
    ) -> Pulled:
        assert self._layout is not None
        if self._failed is not None:
            self._skip_failed_push(*self._failed, deadline)
        shares = [row_parts.shares_of(part, tables, fill=False) for part in self._parts]
        pulled = self._gather(self._layout.native.empty([]), min_version, deadline, None, shares)
        for share in itertools.chain(*shares):
            share.merge()
        return pulled

    def snapshot(self, min_version: int | None, deadline: Deadline) -> tuple[list[Array], Pulled]:
        assert self._layout is not None
        target = self._layout.native.empty(None)
        return target.arrays(), self.pull(target, min_version, deadline)

    def changed_since(self, versions: VersionVector, deadline: Deadline, synced: bool) -> Indices:
        assert self._layout is not None
        changed: set[int] = set()
        answers = self._each(lambda _, p: p.changed_since(versions, deadline, synced), deadline)
        for part, positions in zip(self._parts, answers, strict=True):
            changed.update(
                part.tensors if positions is None else (part.tensors[p] for p in positions)
            )
        return None if len(changed) == len(self._layout) else sorted(changed)

    def get_state(self, deadline: Deadline) -> State:
        assert self._layout is not None
        state: State = {}
        shares = self._each(lambda _, proxy: proxy.get_state(deadline), deadline)
        for part, share in zip(self._parts, shares, strict=True):
            part.merge_state(share, self._layout, state)
        return state

    def set_state(self, values: Tensors, state: State, deadline: Deadline) -> bool:
        arrays, self._approved = values.arrays(), None

        def send(index: int, proxy: ServerProxy) -> bool:
            part = self._parts[index]
            return proxy.set_state(
                part.select(None, arrays, False), part.select_state(state), deadline
            )

        # The first shard goes first: if it has begun to step, no other is set back to version 0.
        return send(0, self.proxies[0]) and all(
            self._each(send, deadline, range(1, len(self.proxies)))
        )

    def hand_back(self, request: protocol.HandBack, values: Tensors, deadline: Deadline) -> bool:
        arrays, self._approved = values.arrays(), None

        def send(index: int, proxy: ServerProxy) -> bool:
            part = self._parts[index].select(None, arrays, False)
            return proxy.hand_back(request, part, deadline)

        return any(self._each(send, deadline))

    def refill(self, values: Tensors, deadline: Deadline) -> None:
        """Gives their parts to shards that have come back empty, while others hold the model."""
        assert self._layout is not None
        setup.refill(self._fan_out, self._model, self._layout, values, deadline)

    def close(self, dropped: bool) -> None:
        self._fan_out.stop()
        for proxy in self.proxies:
            proxy.close(dropped)

    def _combined(
        self, each: list[ParameterServerStats], deadline: Deadline
    ) -> ParameterServerStats:
        tensors = len(self._layout or ()) if self._parts else 0
        if not tensors and any(s.num_parameters for s in each):
            shard = setup.survey(self._fan_out, deadline).newest
            tensors = len(shard.specs) if shard else 0
        norms = [s.last_gradient_norm for s in each if s.last_gradient_norm is not None]
        return dataclasses.replace(
            min(each, key=lambda s: s.current_version),
            num_parameters=tensors,
            total_pushes=min(s.total_pushes for s in each),
            total_pulls=min(s.total_pulls for s in each),
            memory_usage_mb=sum(s.memory_usage_mb for s in each),
            pending_updates=max(s.pending_updates for s in each),
            rejected_updates=max(s.rejected_updates for s in each),
            bytes_received=sum(s.bytes_received for s in each),
            bytes_sent=sum(s.bytes_sent for s in each),
            transfers=[transfer for s in each for transfer in s.transfers],
            last_gradient_norm=math.hypot(*norms) if norms else None,
        )

    def _after_all(self, on_accepted: Callable[[int], None]) -> Callable[[int], None]:
        """What each shard calls, so that the last to accept a push calls `on_accepted`."""
        holding: list[int] = []

        def note(version: int) -> None:
            holding.append(version)
            if len(holding) == len(self.proxies):
                on_accepted(min(holding))

        return note

    def _runs(self) -> list[bytes]:
        return [proxy.run for proxy in self.proxies]

    def _split(self, push: Push, deadline: Deadline) -> list[Push]:
        """Each shard's part of a push. Raises for a restart now, while no shard has applied it."""
        if push.staleness is not None and push.staleness.limit is not None:
            raise ValueError(
                "shards cannot apply a staleness limit, since each would decide on its own; "
                "use a limit of None"
            )
        if any(proxy.needs_attention() for proxy in self.proxies):
            self._each(lambda _, proxy: proxy.connect(deadline), deadline)
        if (settings := [proxy.settings for proxy in self.proxies]) != self._settings:
            shard_checks.check_settings(self.proxies)  # a journalled restart can change them
            self._settings = settings

        sequence = max(proxy.sequence for proxy in self.proxies)  # one number on every shard
        indices, arrays, pushes = push.tensors.indices, push.tensors.arrays(), []
        for proxy, part in zip(self.proxies, self._parts, strict=True):
            proxy.sequence = sequence
            groups = None if push.groups is None else push.groups.select(part.tensors)
            tensors = part.select(indices, arrays, False)
            rows = [share.rows for share in row_parts.shares_of(part, push.rows, fill=True)]
            pushes.append(msgspec.structs.replace(push, tensors=tensors, groups=groups, rows=rows))
        self._check_everywhere(push, pushes, deadline)
        return pushes

    @contextlib.contextmanager
    def _noting_acceptance(self) -> Iterator[None]:
        """Adds to an error from the next push which shards have accepted it."""
        sequence = self.proxies[0].sequence + 1
        self._failed = sequence, self._runs()
        try:
            yield
            self._failed = None
        except Exception as error:
            holders = [i for i, proxy in enumerate(self.proxies) if proxy.applied == sequence]
            if len(holders) == len(self.proxies):
                error.add_note(ACCEPTED_NOTE)
            elif holders:
                error.add_note(
                    f"Shards {listed(holders)} have counted their parts of the push, and the "
                    "others may not have. Do not repeat it; resume with a pull."
                )
            raise

    def _skip_failed_push(self, sequence: int, runs: list[bytes], deadline: Deadline) -> None:
        """If a push reached only some shards, lets the others' rounds close without it."""
        self._each(lambda _, proxy: proxy.connect(deadline), deadline)  # which settles who has it
        missed = [i for i, proxy in enumerate(self.proxies) if proxy.applied < sequence]
        if runs == self._runs() and len(missed) < len(runs):
            self._tell(dict.fromkeys(missed, protocol.SkipRound()), deadline)
        self._failed = None

    def _check_everywhere(self, push: Push, shares: list[Push], deadline: Deadline) -> None:
        """Asks every shard whether it would take the push's optimizer, before any of them steps.

        Only a shard knows which optimizer classes its tensors began with. Asking costs a round
        trip, so it is skipped for tensors that have passed with these classes.
        """
        kind = push.kind, None if push.groups is None else push.groups.classes
        assert self._layout is not None
        indices = range(len(self._layout)) if push.indices is None else push.indices
        passed = self._approved[1] if self._approved and self._approved[0] == kind else None
        if passed is not None and (len(passed) == len(self._layout) or passed.issuperset(indices)):
            return

        def check(index: int, proxy: ServerProxy) -> None:
            share = shares[index]
            optimizer = None if share.groups is None else share.groups.encoded
            request = protocol.CheckPush(share.kind == "parameter", share.indices, optimizer)
            proxy.ask(request, protocol.Done, deadline)

        try:
            self._each(check, deadline)
        except ValueError:
            self.ask(protocol.NoteRefusal(), protocol.Done, deadline)
            raise
        self._approved = kind, frozenset(indices).union(passed or ())

    def _gather(
        self,
        target: Tensors,
        min_version: int | None,
        deadline: Deadline,
        pushes: list[Push] | None,
        rows: Sequence[list[row_parts.RowShare]] = (),
    ) -> Pulled:
        """Pulls from every shard, after pushing if there are `pushes`.

        With `rows`, each shard fills its shares of them in place of its part of `target`.

        Waits come in short spells, so that one shard's error is not held up by another's round.
        """
        indices, arrays = target.indices, target.arrays()
        targets = [part.select(indices, arrays, True) for part in self._parts]
        pulled: Pulled = []
        waiting_since: dict[int, float] = {}  # by shard

        def fetch(index: int, proxy: ServerProxy) -> WaitExpired | None:
            own = targets[index]
            try:
                if pushes is not None:
                    pulled.extend(proxy.push_pull(pushes[index], own, deadline, _LOOK_SECONDS))
                else:
                    waited = monotonic() - waiting_since[index] if index in waiting_since else 0.0
                    timing = min_version, deadline, _LOOK_SECONDS, waited
                    if rows:
                        pulled.extend(proxy.pull_rows([each.rows for each in rows[index]], *timing))
                    else:
                        pulled.extend(proxy.pull(own, *timing))
            except WaitExpired as lacking:
                waiting_since.setdefault(index, monotonic() - _LOOK_SECONDS)
                return lacking
            return None

        waiting: Sequence[int] = range(len(self.proxies))
        while True:
            outcomes = self._each(fetch, deadline, waiting)
            late = {index: why for index, why in zip(waiting, outcomes, strict=True) if why}
            if not late:
                return pulled
            pushes, waiting = None, list(late)
            if deadline.remaining() <= GRACE_SECONDS:
                name = self.proxies[waiting[0]].channel.name
                raise WaitExpired(f"on {name}, {late[waiting[0]]}")
            if min_version is None and len(late) < len(self.proxies):
                self._realign(waiting, deadline)

    def _realign(self, late: Sequence[int], deadline: Deadline) -> None:
        """Ends waits that only a push which missed some shards can have caused.

        This worker's round is still open on the `late` shards, and not on the others. Normally
        every shard gets the same pushes, so that passes by itself. But after a timeout, a restart
        or a worker's death, workers can end up waiting for each other on different shards. Each
        shard's last push from each node shows both cases exactly:

        - This worker's last push never reached a shard, whose round must then close without it.
        - Another's did not, so a late shard has paired its later pushes with the wrong rounds. It
          has already used the very pushes that closed this round elsewhere, and must close short.
        """
        asking, expected = protocol.GetLastPushes(), protocol.LastPushes
        last = self._each(lambda _, proxy: proxy.ask(asking, expected, deadline).pushes, deadline)
        node, others = self.proxies[0].node, [i for i in range(len(last)) if i not in late]
        # Without this worker's own push, so that a round which has just begun is left alone.
        ahead = {each: push for each, push in last[others[0]].items() if each != node}
        requests: dict[int, protocol.Request] = dict.fromkeys(late, protocol.Realign(ahead))
        if node is not None and node in last[late[0]]:
            for index in others:
                if last[index].get(node) != last[late[0]][node]:
                    requests[index] = protocol.SkipRound()
        self._tell(requests, deadline)

    def _tell(self, requests: dict[int, protocol.Request], deadline: Deadline) -> None:
        """Sends some shards a request each."""
        self._each(lambda i, p: p.ask(requests[i], protocol.Done, deadline), deadline, requests)
