"""One model over several independent servers, driven at once."""

import concurrent.futures
import contextlib
import dataclasses
import math
import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from ..._native import Tensors
from ..._protocol import messages as protocol
from ..._protocol.settings import Settings
from ..._protocol.stats import ParameterServerStats
from ..._tensors.arrays import Array
from ..._tensors.layout import Indices, Layout
from ..._transport import Deadline
from ..._transport.deadline import SLICE
from ..._update.state import State
from ...errors import ServerRestartedError
from ..backend import GRACE_SECONDS, Push, WaitExpired
from ..channels.channel import Channel
from ..requester import ClientOptions
from ..server_proxy import ServerProxy
from . import shard_checks
from .partition import Part, partition

_Result = TypeVar("_Result")

_LOOK_SECONDS = 1.0  # how long a shard waits for its round before the others are looked at


class Shards:
    """A `Backend`. Each shard has its own versions and rounds; the lowest version is reported."""

    def __init__(self, channels: Sequence[Channel], options: ClientOptions) -> None:
        self._links = [ServerProxy(channel, options, is_shard=True) for channel in channels]
        self._options = options
        self._threads = concurrent.futures.ThreadPoolExecutor(len(channels), "gradpool-shard")
        self._running: list[concurrent.futures.Future[Any]] = []
        self._layout: Layout | None = None
        self._parts: list[Part] = []  # empty until every shard is known to be in its place
        self._vetted: tuple[object, Indices] | None = None  # see _vet

    @property
    def transport(self) -> str:
        transports = {link.transport for link in self._links}
        return next(name for name in ("tcp", "shm", "local") if name in transports)

    @property
    def settings(self) -> Settings:
        return self._links[0].settings

    @property
    def run(self) -> bytes | None:
        return self._links[0].run

    @property
    def version(self) -> int:
        return min(link.version for link in self._links)

    def connect(self, deadline: Deadline) -> None:
        self._each(lambda _, link: link.connect(deadline), deadline)
        self._survey(deadline)

    def describe(self, deadline: Deadline, wait: bool = False) -> Layout | None:
        if self._parts and all(link.description for link in self._links):
            return self._layout
        self._parts, self._vetted = [], None
        if wait:
            self._survey(deadline)
            self._links[0].describe(deadline, wait=True)
        if self._survey(deadline) is None:
            return None
        self._await_initializer(deadline)
        shard = shard_checks.check_places(self._links)
        assert shard is not None
        if self._layout is None or self._layout.specs != tuple(shard.specs):
            self._layout = Layout(shard.specs)
        self._parts = shard_checks.check_parts(self._links, self._layout)
        return self._layout

    def initialize(self, layout: Layout, values: Tensors, deadline: Deadline) -> bool:
        """Whoever initialises the first shard does the others too, so the values never mix."""
        for link in self._links:
            link.description = None  # for the versions now
        created = False
        if self.describe(deadline) is None:
            count, model, arrays = len(self._links), secrets.token_hex(16), values.arrays()
            parts = partition(layout, count)

            def initialize(index: int, link: ServerProxy) -> bool:
                shard = protocol.Shard(index, count, model, list(layout.specs))
                own = parts[index].select(None, arrays, False)
                return link.initialize(parts[index].layout, own, deadline, shard)

            if created := initialize(0, self._links[0]):
                self._each(initialize, deadline, range(1, count))
            self.describe(deadline)
        for link in self._links:
            link.take_initial_base(created)
        return created

    def contribute(self, push: Push, deadline: Deadline) -> protocol.Accepted:
        pushes = self._split(push, deadline)
        replies = self._each(lambda index, link: link.contribute(pushes[index], deadline), deadline)
        holding = min(reply.holding for reply in replies)
        # Two last contributions can reach the shards in opposite orders; one of them must say so.
        return protocol.Accepted(holding, replies[0].closed, self.version)

    def push_pull(self, push: Push, target: Tensors, deadline: Deadline) -> None:
        self._gather(target, None, deadline, self._split(push, deadline))

    def pull(self, target: Tensors, min_version: int | None, deadline: Deadline) -> None:
        self._gather(target, min_version, deadline, None)

    def snapshot(self, min_version: int | None, deadline: Deadline) -> list[Array]:
        assert self._layout is not None
        target = self._layout.native.empty(None)
        self.pull(target, min_version, deadline)
        return target.arrays()

    def gradient_arrays(self, layout: Layout) -> list[Array]:
        return layout.zeros()

    def note_refusal(self, deadline: Deadline) -> None:
        self._each(lambda _, link: link.note_refusal(deadline), deadline)

    def force(self, deadline: Deadline) -> None:
        self._each(lambda _, link: link.force(deadline), deadline)

    def set_member(self, member: bool, deadline: Deadline) -> None:
        self._each(lambda _, link: link.set_member(member, deadline), deadline)

    def stats(self, deadline: Deadline) -> ParameterServerStats:
        each = self._each(lambda _, link: link.stats(deadline), deadline)
        shard = self._survey(deadline) if any(s.num_parameters for s in each) else None
        norms = [s.last_gradient_norm for s in each if s.last_gradient_norm is not None]
        return dataclasses.replace(
            min(each, key=lambda s: s.current_version),
            num_parameters=len(shard.specs) if shard else 0,
            total_pushes=min(s.total_pushes for s in each),
            total_pulls=min(s.total_pulls for s in each),
            memory_usage_mb=sum(s.memory_usage_mb for s in each),
            pending_updates=max(s.pending_updates for s in each),
            rejected_updates=max(s.rejected_updates for s in each),
            bytes_received=sum(s.bytes_received for s in each),
            bytes_sent=sum(s.bytes_sent for s in each),
            last_gradient_norm=math.hypot(*norms) if norms else None,
        )

    def get_state(self, deadline: Deadline) -> State:
        assert self._layout is not None
        state: State = {}
        shares = self._each(lambda _, link: link.get_state(deadline), deadline)
        for part, share in zip(self._parts, shares, strict=True):
            part.merge_state(share, self._layout, state)
        return state

    def set_state(self, values: Tensors, state: State, deadline: Deadline) -> bool:
        arrays, self._vetted = values.arrays(), None

        def send(index: int, link: ServerProxy) -> bool:
            part = self._parts[index]
            return link.set_state(
                part.select(None, arrays, False), part.select_state(state), deadline
            )

        # The first shard decides, so that the others do not go back on their own.
        return send(0, self._links[0]) and all(
            self._each(send, deadline, range(1, len(self._links)))
        )

    def close(self, dropped: bool) -> None:
        self._threads.shutdown()
        for link in self._links:
            link.close(dropped)

    def _survey(self, deadline: Deadline) -> protocol.Shard | None:
        """Looks at every server, and returns a shard's record if any is initialised."""
        self._each(lambda _, link: link.describe(deadline), deadline)
        shard_checks.check_settings(self._links)
        return shard_checks.check_places(self._links)

    def _await_initializer(self, deadline: Deadline) -> None:
        """Some shards have the model. Another client may be giving it to the rest right now."""
        stepped = any(link.description and link.description.version for link in self._links)
        limit = deadline.within(self._options.connect_timeout)
        for index, link in enumerate(self._links):
            if link.describe(deadline) is None and not stepped:
                with contextlib.suppress(WaitExpired):
                    link.describe(deadline.within(limit.remaining() + GRACE_SECONDS), wait=True)
            if link.description is None:
                raise ValueError(
                    f"{link.channel.name}, given as shard {index}, is empty while others hold the "
                    "model: it is the wrong server, or restarted without its checkpoint"
                )

    def _split(self, push: Push, deadline: Deadline) -> list[Push]:
        """Each shard's share. A restart is looked for first, while the push is still unapplied."""
        if push.staleness is not None and push.staleness.limit is not None:
            raise ValueError(
                "shards cannot apply a staleness limit, since each would decide on its own; "
                "use a limit of None"
            )
        if any(link.needs_attention() for link in self._links):
            self._each(lambda _, link: link.connect(deadline), deadline)

        sequence = max(link.sequence for link in self._links)  # one number on every shard
        indices, arrays, pushes = push.tensors.indices, push.tensors.arrays(), []
        for link, part in zip(self._links, self._parts, strict=True):
            link.sequence = sequence
            groups = None if push.groups is None else push.groups.select(part.tensors)
            tensors = part.select(indices, arrays, False)
            pushes.append(dataclasses.replace(push, tensors=tensors, groups=groups))
        self._vet(push, pushes, deadline)
        return pushes

    def _vet(self, push: Push, shares: list[Push], deadline: Deadline) -> None:
        """Only a shard knows its tensors' optimizer classes, and none may step if one refuses.

        That costs a round trip, so it is skipped for the classes and tensors that last passed.
        """
        kind = push.parameters, None if push.groups is None else push.groups.classes
        indices = push.tensors.indices
        if self._vetted in ((kind, None), (kind, indices)):
            return
        try:
            self._each(lambda index, link: link.vet(shares[index], deadline), deadline)
        except ValueError:
            self.note_refusal(deadline)
            raise
        self._vetted = kind, indices

    def _gather(
        self,
        target: Tensors,
        min_version: int | None,
        deadline: Deadline,
        pushes: list[Push] | None,
    ) -> None:
        """Pulls from every shard, after pushing if there are `pushes`.

        Waits come in short spells, so that one shard's error is not held up by another's round.
        """
        indices, arrays = target.indices, target.arrays()
        targets = [part.select(indices, arrays, True) for part in self._parts]
        bases = [link.base for link in self._links]

        def fetch(index: int, link: ServerProxy) -> WaitExpired | None:
            try:
                if pushes is None:
                    link.pull(targets[index], min_version, deadline, _LOOK_SECONDS)
                else:
                    link.push_pull(pushes[index], targets[index], deadline, _LOOK_SECONDS)
            except WaitExpired as lacking:
                return lacking
            if indices is not None:  # all of this shard may still be only some of the model
                link.base = bases[index]
            return None

        waiting: Sequence[int] = range(len(self._links))
        while True:
            outcomes = self._each(fetch, deadline, waiting)
            late = {index: why for index, why in zip(waiting, outcomes, strict=True) if why}
            if not late:
                return
            pushes, waiting = None, list(late)
            if deadline.remaining() <= GRACE_SECONDS:
                raise WaitExpired(f"on {self._links[waiting[0]].channel.name}, {late[waiting[0]]}")
            if min_version is None and len(late) < len(self._links):
                self._realign(waiting, deadline)

    def _realign(self, late: Sequence[int], deadline: Deadline) -> None:
        """Brings shards whose rounds have slipped against the others back into step.

        When a restart or a worker's death costs one shard a contribution, that shard pairs each
        worker's later contributions with the wrong round, and workers end up waiting for each other
        on different shards. The sign is exact: this worker's round has closed on one shard, and a
        late one has already used the very contributions that closed it.
        """
        ahead = next(link for index, link in enumerate(self._links) if index not in late)
        request = protocol.Realign(
            ahead.exchange(protocol.GetMarks(), protocol.Marks, deadline).marks
        )
        self._each(lambda _, link: link.exchange(request, protocol.Done, deadline), deadline, late)

    def _each(
        self,
        call: Callable[[int, ServerProxy], _Result],
        deadline: Deadline,
        indices: Iterable[int] | None = None,
    ) -> list[_Result]:
        """Calls every link, or those at `indices`, at once. Returns or raises when all are done."""
        if self._running:  # a signal handler has interrupted a call, which still has the links
            concurrent.futures.wait(self._running)
        futures: list[concurrent.futures.Future[_Result]] = []
        self._running = futures
        try:
            for index in range(len(self._links)) if indices is None else indices:
                futures.append(self._threads.submit(call, index, self._links[index]))
            while concurrent.futures.wait(futures, SLICE).not_done:
                pass
        except BaseException:
            deadline.cancelled = True
            concurrent.futures.wait(futures)  # they hold the caller's arrays
            raise
        self._running = []
        for future in futures:
            if isinstance(restarted := future.exception(), ServerRestartedError):
                raise restarted  # ahead of any other error, since it is reported only once
        return [future.result() for future in futures]
