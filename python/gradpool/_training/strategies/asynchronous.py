"""Asynchronous: the server steps on each rank's gradients as they come, and no rank waits."""

import atexit
import contextlib
import sys
from typing import Any

from ..._client.user_warnings import warn
from ..._protocol.settings import Settings, default_damping
from ...errors import GradpoolError
from .server_strategy import ServerStrategy, check_ranks


class Asynchronous(ServerStrategy):
    _warned_of_weight = False

    def quorum(self) -> int:
        return 1

    def check_rounds(self, settings: Settings) -> None:
        size = self.team.size
        if not settings.takes_lone_steps or (settings.num_nodes or size) < size:
            raise ValueError(
                f"the asynchronous strategy needs a quorum of 1 and room for {size} ranks, but the "
                f"server has num_nodes={settings.num_nodes} and a quorum of "
                f"{settings.quorum or 'all'}; give it expected_updates_per_round=1, or repeats=True"
            )

    def start(self) -> None:
        super().start()
        if self.options.server is None and self.team.size > 1:
            atexit.register(self._join_at_exit)

    def _step(self, call: Any, weight: float | None) -> None:
        check_ranks(self.team.communicator)
        with self._watching as scope:
            # The server checks for NaNs, and no other rank is waiting on the answer.
            own = self._contribute(call, weight, scope, check_finite=False)
            settings = self._remote.core.settings
            alone = not settings.repeats  # in its round
            if alone and own.weight not in (0, 1) and not self._warned_of_weight:
                self._warned_of_weight = True
                warn(
                    "weight= has no effect under the asynchronous strategy unless it is 0, since "
                    "each gradient is a step of its own; scale the gradients instead"
                )
            if self.replica.unaveraged and self.team.rank != 0:
                own.withhold_buffers(self.replica.layout, self.replica.unaveraged)
            self._begin_step(own.synced)
            if own.weight == 0:  # an empty share, which a median would count as a vote for zero
                return self._pull(own.synced.indices, scope)
            staleness = self.options.staleness or default_damping(settings.staleness)
            self._push_pull(own, staleness, scope, checked=False)

    def release(self, failed: bool) -> None:
        atexit.unregister(self._join_at_exit)
        super().release(failed)

    def _uploads_late_edits(self) -> bool:
        return True  # any rank may be the first to step, and the server then refuses the others'

    def _join_at_exit(self) -> None:
        """A script that never closes must not end rank 0's server under the slower ranks."""
        crashed = hasattr(sys, "last_value")
        if self.team.communicator.usable and not crashed:
            with contextlib.suppress(GradpoolError):
                self.join()
