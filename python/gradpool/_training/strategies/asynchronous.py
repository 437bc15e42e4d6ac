"""Asynchronous: the server steps on each rank's gradients as they come, and no rank waits."""

import atexit
import contextlib
import sys
from collections.abc import Callable

from ..._protocol.settings import Settings
from ...errors import GradpoolError, ServerRestartedError, StaleUpdateError
from .server_strategy import ServerStrategy
from .strategy import RankGradients


class Asynchronous(ServerStrategy):
    def quorum(self) -> int:
        return 1

    def check_rounds(self, settings: Settings) -> None:
        size = self.communicator.world_size
        if settings.quorum != 1 or (settings.num_nodes or size) < size:
            raise ValueError(
                f"the asynchronous strategy needs a quorum of 1 and room for {size} ranks, but the "
                f"server has num_nodes={settings.num_nodes} and a quorum of "
                f"{settings.quorum or 'all'}; give it expected_updates_per_round=1"
            )

    def start(self) -> None:
        super().start()
        if self.options.server is None and self.communicator.world_size > 1:
            atexit.register(self._join_at_exit)

    def step(self, contribute: Callable[[], RankGradients]) -> None:
        self._check_ranks()
        own, parameters = contribute(), self.replica.bind()
        self._steps += 1
        with self._watching():
            try:
                push = self._push_arguments(own, own.groups)
                self._access.client.push_pull(**push, out=self._by_name(parameters))
                parameters.finish()
            except StaleUpdateError:
                self.dropped_steps += 1
                self._pull()
            except ServerRestartedError:
                self._recover()

    def release(self, failed: bool) -> None:
        atexit.unregister(self._join_at_exit)
        super().release(failed)

    def _join_at_exit(self) -> None:
        """A script that never closes must not end rank 0's server under the slower ranks."""
        crashed = hasattr(sys, "last_value")
        if self.communicator.usable and not crashed:
            with contextlib.suppress(GradpoolError):
                self.join()
