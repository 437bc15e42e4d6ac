"""When a wait has lasted long enough to be logged."""

FIRST_SECONDS = 30.0


class LongWait:
    """One wait, which is logged after 30 s and at each doubling of that.

    `waited` is for a wait that is made in spells: how long the earlier ones took.
    """

    __slots__ = ("_next",)

    def __init__(self, waited: float = 0.0) -> None:
        self._next = FIRST_SECONDS
        self.is_due(waited)

    def is_due(self, waited: float) -> bool:
        """Whether to log now, after this many seconds. True once for each doubling."""
        due = waited >= self._next
        while waited >= self._next < float("inf"):
            self._next *= 2
        return due
