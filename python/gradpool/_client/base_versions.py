"""Which version of each tensor a worker holds. A server judges a push's staleness by it."""

from itertools import repeat
from typing import TypeAlias

from .._tensors.layout import Indices, Layout

# What a pull delivered: for each server its run, which of its tensors, and their version.
Pulled: TypeAlias = list[tuple[bytes, Indices, int]]
# A point in a model's history: the version on each server, by that server's run.
VersionVector: TypeAlias = dict[bytes, int]


class BaseVersions:
    """The versions handed to one caller: a public client's user, or a wrapper.

    They are kept by the server's run, since each shard counts its own versions, and those from
    before a restart mean nothing after it.
    """

    __slots__ = ("_runs",)

    def __init__(self) -> None:
        # The version of the last whole model, and those of the tensors pulled by name since.
        self._runs: dict[bytes, tuple[int | None, dict[int, int]]] = {}

    def record(self, pulled: Pulled) -> None:
        """Call it once the caller has the tensors, and not before."""
        for run, indices, version in pulled:
            if indices is None:
                self._runs[run] = version, {}
            else:
                whole, named = self._runs.get(run, (None, {}))
                self._runs[run] = whole, named | dict.fromkeys(indices, version)

    def record_initial(self, runs: list[bytes]) -> None:
        """The caller has offered a model of its own, which counts as version 0 until it pulls."""
        for run in runs:
            whole, named = self._runs.get(run, (None, {}))
            self._runs[run] = whole or 0, named

    def oldest(self, run: bytes, layout: Layout, indices: Indices) -> int | None:
        """The base of a push of these tensors, or None if one of them was never pulled."""
        whole, named = self._runs.get(run, (None, None))
        if not named:
            return whole
        pushed = range(len(layout)) if indices is None else indices
        if layout.buffers:  # whose values are never damped, so their age does not count
            pushed = [index for index in pushed if index not in layout.buffers]
        if not pushed:
            return max(named.values())
        oldest = min(map(named.get, pushed, repeat(-1 if whole is None else whole)))
        return None if oldest < 0 else oldest


class WholeVersions(BaseVersions):
    """For a wrapper, whose every pull counts as the whole model: it skips only frozen tensors."""

    __slots__ = ("version",)

    def __init__(self) -> None:
        super().__init__()
        self.version: int | None = None  # of the last pull; among shards, the lowest

    def record(self, pulled: Pulled) -> None:
        lowest = None
        for run, _, version in pulled:
            self._runs[run] = version, {}
            if lowest is None or version < lowest:
                lowest = version
        self.version = lowest

    def rewind(self, versions: VersionVector) -> None:
        self._runs = {run: (version, {}) for run, version in versions.items()}

    def vector(self) -> VersionVector:
        return {run: whole for run, (whole, _) in self._runs.items() if whole is not None}


class ProvisionalVersions(BaseVersions):
    """A copy for a call whose result may never reach its caller, as when a task is cancelled."""

    __slots__ = ("_initial", "_original", "_pulled")

    def __init__(self, original: BaseVersions) -> None:
        self._runs = original._runs.copy()
        self._original = original
        self._initial: list[bytes] = []
        self._pulled: Pulled = []

    def record(self, pulled: Pulled) -> None:
        self._pulled += pulled

    def record_initial(self, runs: list[bytes]) -> None:
        self._initial += runs

    def confirm(self) -> None:
        """The result has reached the caller."""
        self._original.record_initial(self._initial)
        self._original.record(self._pulled)
