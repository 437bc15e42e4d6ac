"""What a row of the table is: gradpool and its peers, the work they are given, and a target."""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any, Literal

from .work import Sweep, Work

GRADPOOL = "gradpool"


@dataclasses.dataclass(frozen=True)
class Contestant:
    """gradpool or a peer, on some work.

    `measure(work, *options)` starts its jobs, which check their own results, and ends them. Given
    a sweep, it returns a list with an entry for each of the sweep's works.
    """

    name: str
    measure: Callable[..., Any]
    work: Work | Sweep
    options: tuple[Any, ...] = ()
    simd: str | None = None  # the instruction set to use, on a processor with AVX-512
    is_bound: bool = False  # it shows what the hardware allows, and does less than the work

    @property
    def is_gradpool(self) -> bool:
        return self.name.startswith(GRADPOOL)


@dataclasses.dataclass(frozen=True)
class Row:
    """One line of the table: gradpool beside its peers, of which the best counts.

    A peer may be gradpool itself, on other work.

    `kind` says what `target` bounds: "gain" is at least peer / gradpool, "cost" at most
    gradpool / peer, "limit" at most gradpool's own figure, and "evenness" at least the bytes a
    second of a sweep's slowest size over those of its fastest. A row within a tenth of its `floor`
    has met its target too.
    """

    name: str  # "group/row"
    title: str
    subject: Contestant
    peers: tuple[Contestant, ...] = ()
    target: float | None = None
    kind: Literal["gain", "cost", "limit", "evenness"] = "gain"
    unit: str = "s"
    figure: Callable[[Any], float] = statistics.median  # of what `measure` returned
    floor: Contestant | None = None  # the least time in which this machine could do the work

    @property
    def contestants(self) -> tuple[Contestant, ...]:
        return (self.subject, *self.peers, *filter(None, [self.floor]))

    @property
    def has_rival(self) -> bool:
        """Whether a peer is another library on the same work. Only to one can gradpool lose."""
        return any(not (peer.is_gradpool or peer.is_bound) for peer in self.peers)

    @property
    def is_timed(self) -> bool:
        """Whether the figure is a time or a rate. Only those vary enough to be repeated."""
        return self.unit.endswith("s")

    def beside_avx2(self) -> "Row":
        """The row that sets this one's gradpool on AVX-512 against itself on AVX2."""
        wide = dataclasses.replace(self.subject, simd="avx512")
        narrow = dataclasses.replace(self.subject, name=f"{GRADPOOL}, AVX2", simd="avx2")
        return Row(f"{self.name}-avx2", f"{self.title}, on AVX-512", wide, (narrow,))
