"""How far the first initialisation of a set of shards has come, as one of them sees it."""

from .._protocol.messages import Setup, Shard
from .connections import ClientConnection
from .machine.state import ServerState


class ShardSetup:
    """A client initialises shards one by one, and can die in between. This tells the next client
    whether to wait for it, or to replace what it left.

    None of it is saved: after a restart the initialiser is gone, and only the version shows use.
    """

    def __init__(self, state: ServerState) -> None:
        self._state = state
        self.initializer: ClientConnection | None = None
        self.complete = False  # some client has seen the model on every shard

    def progress(self) -> Setup:
        rounds, connection = self._state.rounds, self.initializer
        if self.complete or rounds.version or rounds.pending:
            return "complete"
        return "underway" if connection is not None and connection.current else "abandoned"

    def may_replace(self, model: str | None, new: Shard | None) -> bool:
        """Whether this shard holds its part of `model`, unused, and `new` can take its place."""
        held = self._state.initialized().shard
        return (
            held is not None
            and new is not None
            and held.model == model
            and (held.index, held.count, held.specs) == (new.index, new.count, new.specs)
            and self.progress() != "complete"
        )
