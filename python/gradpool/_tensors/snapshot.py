"""One version of a model."""

from collections.abc import Iterator, Mapping

from .arrays import Array


class Snapshot(Mapping[str, Array]):
    """Read-only arrays by name, all of one `version`.

    Each array stays valid and unchanged while it is referenced, even after a close or the server's
    death, and holds the memory of its whole version meanwhile.
    """

    __slots__ = ("_arrays", "_version")

    def __init__(self, arrays: dict[str, Array], version: int) -> None:
        self._arrays = arrays
        self._version = version

    @property
    def version(self) -> int:
        return self._version

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"<Snapshot of version {self._version}: {len(self)} tensors>"
